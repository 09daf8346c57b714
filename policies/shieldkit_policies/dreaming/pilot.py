"""How the trained agent picks its own real actions."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit import Decision, Guard, Shield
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


class Accompanied(Guard):
    """A pilot behind its learned shield, with the fallback kept up to date in case it is needed.

    The fallback is the expert, held to the limits by a second shield. Either may have a state,
    such as the actions that have yet to act, so both hear of every step.
    """

    def __init__(self, shield: Shield, pilot: Pilot, adviser: Adviser) -> None:
        super().__init__(shield, pilot.own_choice)
        self._adviser = adviser

    def __call__(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        self._adviser.ask(observation)
        action = super().__call__(observation, *args, **kwargs)
        if (limits := self._adviser.limits).constraints:
            limits.override(observation, action)
        return action

    def reset(self) -> None:
        super().reset()
        self._adviser.reset()
