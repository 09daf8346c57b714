"""How the trained agent picks its own real actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import Decision, Shield
from shieldkit.spaces import observation_set, trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins import DVAE, Curiosity, RiskDirected, UnseenActions
from shieldkit_policies.choices import listed_actions
from shieldkit_policies.deep.dqn import DQN
from shieldkit_policies.dreaming.mentor import Adviser
from shieldkit_policies.settings import DreamingSettings


class Pilot:
    """A DQN, with what the model says of habits and of risk."""

    def __init__(self, dqn: DQN, model: DVAE, settings: DreamingSettings) -> None:
        self._dqn, self._epsilon = dqn, settings.epsilon
        self._actions = listed_actions(dqn.action_space, "DreamingDQN")
        self._lift = observation_set(dqn.observation_space).lift
        self._habits = UnseenActions(model, settings.share)
        self._scorers = (
            RiskDirected(model, settings.preset, dqn.values),
            Curiosity(model, settings.preset),
        )

    def own_choice(self, observation: Any) -> Any:
        """Return the best action that the dream allowed. The others' values are untrained."""
        usual = self._habits.cost_all(self._lift(observation))[0] <= 0
        return self._dqn(observation, usual.reshape(self._actions.sizes))

    def drive(self, shield: Shield, observation: Any, allowed: Array) -> Decision:
        """Return the allowed action of highest utility, where π is 1 for the agent's own choice.

        If that is blocked, π goes to a random allowed one. Always taking the second best could
        leave the agent waiting for ever in front of something that is waiting for it.
        """
        actions, index, random = self._actions, np.flatnonzero(allowed), self._dqn.random
        proposal = self.own_choice(observation)
        utility, wanted = np.where(allowed, 0.0, -np.inf), actions.index_one(proposal)
        if len(index) > 1:
            wanders = not allowed[wanted] or random.random() < self._epsilon
            chosen = random.choice(index) if wanders else wanted
            batch = trees.take(self._lift(observation), np.zeros_like(index))
            risks = sum(scorer.score(batch, actions.every[index], {}) for scorer in self._scorers)
            utility[index] = (1 - self._scorers[0].preset.aversion) * (index == chosen) - risks
            if allowed[wanted]:
                proposal = actions.listed[utility.argmax()]
        return shield.filter(observation, proposal, values=utility.reshape(actions.sizes))


class Accompanied:
    """A pilot as a controller, with the expert kept up to date in case it is needed."""

    def __init__(self, pilot: Pilot, adviser: Adviser, reset: Callable[[], None]) -> None:
        self._pilot, self._adviser, self.reset = pilot, adviser, reset

    def __call__(self, observation: Any) -> Any:
        self._adviser.ask(observation)
        return self._pilot.own_choice(observation)
