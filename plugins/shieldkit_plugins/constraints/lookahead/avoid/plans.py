"""The recovery that `Avoid` finds: a few held actions, and then a linear policy."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.executable import Executable
from shieldkit_plugins.constraints.lookahead.model import Model
from shieldkit_plugins.constraints.lookahead.pace import Pace

#: How many actions a plan holds, one after another.
STAGES = 3
#: The end of a stage that never ends.
FOR_EVER = 2.0**40


class Policy(NamedTuple):
    """Wishes `rest + reach * (gains[:, :-1] @ state[columns] + gains[:, -1])`."""

    columns: Array
    gains: Array


class Holding(NamedTuple):
    """A box that the policy keeps safe for ever, once it has stayed there for `dwell` steps."""

    columns: Array
    centre: Array
    radius: Array
    dwell: int


def plan_size(space: Executable) -> int:
    """A plan is each stage's action, and then the step at which each stage ends."""
    return STAGES * (space.size + 1)


def policy_alone(space: Executable) -> Array:
    """Return the plan that holds no action."""
    return np.append(np.tile(space.neutral, STAGES), np.zeros(STAGES))


class Planned:
    """A `Recovery`. With no gains it reads them from the end of each plan, to try them out."""

    def __init__(
        self,
        space: Executable,
        columns: Array,
        gains: Array | None,
        holding: Holding | None = None,
        latest: float = math.inf,
        sure: float = math.inf,
        pace: Pace | None = None,
    ) -> None:
        self._space, self._columns, self._gains, self._holding = space, columns, gains, holding
        self._ends = slice(STAGES * space.size, plan_size(space))
        self.plan_size = plan_size(space) + (gains is None) * space.size * (len(columns) + 1)
        self.dwell, self.latest, self.sure = 0 if holding is None else holding.dwell, latest, sure
        self.pace = pace

    def wanted(self, model: Model, states: Array, plans: Array, turns: Array) -> Array:
        space, m, gains = self._space, self._space.size, self._gains
        if gains is None:
            gains = plans[:, self._ends.stop :].reshape(len(plans), m, -1)
        wishes = np.zeros((len(states), m)) + gains[..., -1]
        if len(self._columns):  # not by `@`, whose rounding depends on the size of the batch
            wishes = wishes + (states[:, None, self._columns] * gains[..., :-1]).sum(axis=2)
        wishes = np.clip(space.rest + space.reach * wishes, *space.usual)
        for stage in reversed(range(STAGES)):
            lasting = turns < plans[:, self._ends.start + stage, None]
            wishes = np.where(lasting, plans[:, stage * m : (stage + 1) * m], wishes)
        return space(np.where(wishes == wishes, wishes, space.neutral))

    def distance(self, model: Model, states: Array) -> Array:
        assert self._holding is not None
        columns, centre, radius, _ = self._holding
        if not len(columns):
            return np.zeros_like(states[:, 0]) - np.inf
        distances: Array = (abs(states[:, columns] - centre) - radius).max(axis=1)
        return distances

    def busy(self, plans: Array) -> Array:
        ends = plans[:, self._ends]  # one that is NaN has passed, as it has for `wanted`
        steps: Array = np.where(ends > 0, ends, 0.0).max(axis=1, keepdims=True)
        return steps
