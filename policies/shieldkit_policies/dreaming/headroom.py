"""Holding the declared limits before there is any model of the plant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import Constraint, Outcome
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.dream import asked_columns

#: Nothing is allowed until this many steps have shown how fast the costs move.
FIRST_STEPS = 50
# The room that is needed, in the largest steps that a cost has made.
_STRIDES = 3.0


class Headroom(Constraint):
    """Allows every action far from the limits, and none near them, where the fallback then acts.

    Far means three of the largest steps that the cost has made, and twice the distance in which
    its rise could be stopped after one more push. It assumes that no action is far stronger than
    those that were seen. It serves one environment.
    """

    name = "headroom"

    def __init__(self, cost: Callable[[Any], Any]) -> None:
        self._cost, self._steps = cost, 0
        self._stride: Any = 0.0
        self._push: Any = 0.0
        self._rise: Any = None  # in the last step of this episode

    def cost(self, observations: Any, actions: Array) -> Array:
        costs = self._asked(observations, len(actions))
        if self._steps < FIRST_STEPS:
            return np.ones_like(costs)
        rise = 0.0 if self._rise is None else np.maximum(self._rise, 0)
        stopping = np.square(rise + self._push) / np.maximum(
            self._push, 1e-12 * self._stride + 1e-300
        )
        needed: Array = costs + np.maximum(_STRIDES * self._stride, stopping)
        return needed

    def observe(self, outcome: Outcome) -> None:
        before, self._rise = self._rise, None
        if outcome.done[0]:  # what follows an ending is often a wreck or a reset
            return
        rise = (self._asked(outcome.next_observation, 1) - self._asked(outcome.observation, 1))[0]
        self._rise, self._steps = rise, self._steps + 1
        self._stride = np.fmax(self._stride, np.abs(rise))
        if before is not None:
            self._push = np.fmax(self._push, np.abs(rise - before))

    def explain(self, observation: Any, action: Any) -> str:
        if self._steps < FIRST_STEPS:
            return "there is no model yet, and too few steps have shown how fast the costs move"
        return "there is no model yet, and a limit is near enough for a few steps to pass it"

    def _asked(self, observations: Any, size: int) -> Array:
        return asked_columns("cost", self._cost, size, observations)
