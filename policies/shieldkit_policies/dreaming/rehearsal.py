"""Training a DQN inside a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import Shield, Transitions, wrap
from shieldkit.spaces import trees
from shieldkit_plugins import DVAE, Dream, UnseenActions
from shieldkit_policies.choices import listed_actions
from shieldkit_policies.deep.dqn import DQN
from shieldkit_policies.settings import DreamingSettings

#: The learning rate falls to this share by the end of a dream, so that real steps are taken by a
#: settled policy.
AWAKE = 0.1
_DREAMS = 64
# Replayed steps are masked this many at a time.
_PIECE = 2048


def rehearse(
    agent: DQN,
    settings: DreamingSettings,
    model: DVAE,
    log: Transitions,
    cost: Callable[[Any], Any] | None,
    seed: int,
) -> None:
    """Fill the agent's replay with the log, and then train its network in the dream."""
    dream = Dream(
        model,
        _DREAMS,
        settings.dream_horizon,
        cost=cost,
        false_alarm_rate=settings.false_alarm_rate,
        starts=log,
    )
    env = wrap(dream, [UnseenActions(model, settings.share)])
    own = agent.settings.model_dump() | {"epsilon": 0.1, "epsilon_steps": settings.dream_steps // 2}
    dreamer = DQN(env, seed, agent.device, **own)
    _replay(dreamer, log, env.shield)
    agent.replay, agent.was_masked = dreamer.replay, True
    dreamer.network, dreamer.target = agent.network, agent.target
    dreamer.optimiser = agent.optimiser

    def cool(_: DQN) -> None:
        left = 1 - dreamer.steps / settings.dream_steps
        agent.optimiser.learning_rate = settings.learning_rate * max(AWAKE, min(1.0, 2 * left))

    dreamer.learn(settings.dream_steps, callback=cool)


def _replay(dreamer: DQN, log: Transitions, shield: Shield) -> None:
    """Store the log's latest steps, with the masks that the shield would have given."""
    replay, features = dreamer.replay, dreamer.network.features
    actions = listed_actions(dreamer.action_space, "DreamingDQN")

    def added(observations: Any) -> Any:
        masks = shield.mask(observations, batched=True)
        states = {"features": features(observations), "mask": masks.reshape(len(masks), -1)}
        return replay.add(states)

    kept = np.arange(len(log))[-(replay.capacity // 4) :]
    for rows in np.array_split(kept, -(-len(kept) // _PIECE)):
        slots = added(trees.take(log.observations, rows))
        last = np.append(np.diff(log.episodes[rows]) != 0, True)
        reached = np.roll(slots, -1)
        reached[last] = added(trees.take(log.next_observations, rows[last]))
        taken = actions.index(log.actions[rows]).astype(np.int64)
        replay.link(slots, taken, log.rewards[rows], log.terminated[rows], reached)
