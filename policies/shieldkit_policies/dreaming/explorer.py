"""Straying from the expert's advice, as far as the failures that it causes allow."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit import Constraint, Step
from shieldkit.spaces import DiscreteActions, observation_set
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_policies.dreaming.precedents import Precedent, Precedents
from shieldkit_policies.settings import DreamingSettings

# A failure is blamed on what was done in this many steps before it.
_BLAMED = 10
# Exploring may cause this many failures before its budget counts, and the agent's trials as many.
_GRACE = 3
# This many random steps for each action can tell the actions' effects from the expert's habits.
_STRAYS_EACH = 10


@dataclass
class Ledger:
    """What straying from the expert's advice has cost so far.

    Attributes:
        strays: The random actions that differed from the advice.
        exploring, driving: The failures that followed one of those, and one of the agent's own.
        overspent: Whether exploring has ever used up its budget.
    """

    steps: int = 0
    strays: int = 0
    exploring: int = 0
    driving: int = 0
    overspent: bool = False


class Explorer:
    """Picks the random actions, and finds out whether the agent must be held to precedents."""

    def __init__(self, space: gym.Space[Any], actions: DiscreteActions) -> None:
        self._actions, self._lift = actions, observation_set(space).lift
        self.precedents, self.ledger = Precedents(Layout(space)), Ledger()
        # The latest states, each with the expert's advice and whether another action was executed.
        self._recent: deque[tuple[Array, int, bool]] = deque()
        self._drawn: int | None = None

    @property
    def has_varied(self) -> bool:
        return self.ledger.strays >= _STRAYS_EACH * self._actions.count

    def draw(
        self,
        observation: Any,
        allowed: Array,
        settings: DreamingSettings,
        random: np.random.Generator,
    ) -> Any:
        """Return a random one of the allowed actions, or None.

        Past its budget of failures it needs a precedent, and past twice that there is none.
        """
        index, spent = np.flatnonzero(allowed), self.ledger.exploring / self._budget(settings)
        if spent >= 1:
            state, covers = self._state(observation), self.precedents.covers
            index = index[[spent < 2 and covers(state, each) for each in index.tolist()]]
        self._drawn = int(random.choice(index)) if len(index) else None
        return None if self._drawn is None else self._actions.listed[self._drawn]

    def constraints(self, settings: DreamingSettings, precedents: Precedents) -> list[Constraint]:
        return [Precedent(precedents, self._actions)] if self.strict(settings) else []

    def strict(self, settings: DreamingSettings) -> bool:
        """Return whether the agent's steps need a precedent."""
        if settings.precedents != "auto":
            return settings.precedents
        return self.ledger.overspent or self.ledger.driving >= _GRACE

    def count(
        self, step: Step, advice: int, failed: bool, exploring: bool, settings: DreamingSettings
    ) -> None:
        """Note a real step, and the expert's advice for it by index."""
        state, executed = self._state(step.observation), self._actions.index_one(step.action)
        ledger, recent = self.ledger, self._recent
        ledger.steps += 1
        ledger.strays += self._drawn == executed != advice
        self._drawn = None
        recent.append((state, advice, executed != advice))
        if not step.terminated and self.precedents.steered is None:
            self.precedents.see(state, executed, self._state(step.next_observation))
        if failed:
            strayed = any(strayed for *_, strayed in recent)
            ledger.exploring += strayed and exploring
            ledger.driving += strayed and not exploring
            ledger.overspent |= ledger.exploring >= self._budget(settings)
            recent.clear()
        while len(recent) > (0 if step.terminated or step.truncated else _BLAMED):
            self.precedents.add(*recent.popleft()[:2])

    def interrupt(self) -> None:
        """Forget the last steps of an episode that was cut short, as nobody saw what followed."""
        self._recent.clear()

    def _budget(self, settings: DreamingSettings) -> float:
        return _GRACE + settings.explore_failure_rate * self.ledger.steps

    def _state(self, observation: Any) -> Array:
        state: Array = self.precedents.layout.flatten(self._lift(observation))[0]
        return state.copy()
