"""Static constraints on small discrete spaces, precomputed."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from shieldkit.constraint import Constraint, Context
from shieldkit.errors import ComponentError
from shieldkit.pipeline.checks import Check
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array

#: The most (observation, action) pairs for which a static constraint is precomputed.
MAX_TABLE_ENTRIES = 2**18


class TableCheck(Check):
    """Answers from a table of the worst cost of every observation and action."""

    actions: DiscreteActions

    def __init__(self, constraint: Constraint, context: Context, table: Array, first: int) -> None:
        super().__init__(constraint, context)
        self._table = np.ascontiguousarray(table)
        self._copies: dict[Any, Array] = {}  # by device
        self._lists: dict[int, list[float]] = {}  # the rows met singly, which are quicker as lists
        self._first = first
        self._first_action = self.actions.low.item(0)
        self.on_device = True
        self._explained: dict[tuple[Any, int], str | None] = {}

    def worst(self, frame: Any, actions: Array, rows: Array) -> Array:
        place: Array = (frame - self._first if self._first else frame) * self.actions.count
        place += tensors.beside(self.actions.index(actions), place)
        worst: Array = tensors.beside(self._table_beside(place).take(place), actions)
        return worst

    def worst_one(self, frame: Any, action: Any, row: int) -> float:
        index = (
            action - self._first_action if type(action) is int else self.actions.index_one(action)
        )
        return (self._lists.get(frame) or self.worst_each(frame, row))[index]

    def worst_all(self, frame: Any, rows: Array) -> Array:
        costs: Array = trees.take(self._table_beside(frame), frame - self._first)
        return costs

    def worst_each(self, frame: Any, row: int) -> list[float]:
        if frame not in self._lists:
            self._lists[frame] = self._table[frame - self._first].tolist()
        return self._lists[frame]

    def explain(self, observation: Any, action: Any, row: int, states: Array | None) -> str | None:
        key = observation, self.actions.index_one(action)
        if key not in self._explained:
            self._explained[key] = super().explain(observation, action, row, states)
        return self._explained[key]

    def _table_beside(self, frame: Any) -> Array:
        if type(frame) is ndarray:
            return self._table
        if frame.device not in self._copies:
            self._copies[frame.device] = tensors.moved(self._table, frame.device)
        return self._copies[frame.device]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_copies": {}, "_lists": {}}


def tabulated(check: Check, context: Context) -> Check:
    """Return a check that answers from a table, if that is both sound and cheap; else `check`."""
    space, actions = context.observations.space, context.actions
    if not (
        check.constraint.static
        and check.states is None
        and isinstance(space, spaces.Discrete)
        and isinstance(actions, DiscreteActions)
        and int(space.n) * actions.count <= MAX_TABLE_ENTRIES
    ):
        return check
    observations = np.arange(int(space.n)) + int(space.start)
    try:
        # The table also verifies, so it comes from `cost` itself and not from a shortcut.
        table = check.worst_by_cost(observations, np.zeros_like(observations))
    except ComponentError:
        # It may fail only on observations that never occur. If one does, that step will say so.
        return check
    return TableCheck(check.constraint, context, table, int(space.start))
