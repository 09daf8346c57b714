"""Action values for a finite set of observations, made as they are met."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit import ConfigError, InvalidInput
from shieldkit.spaces.layout import Layout, bounds_of
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The most entries in the whole table as one array. Learning has no such limit.
MAX_DENSE = 2**28


class Row:
    """One state. Lists, since a NumPy call costs more than a whole update.

    Attributes:
        values: Each action's value.
        visits: How often each action was executed here.
        options: The actions that were open at the last visit.
    """

    __slots__ = ("options", "values", "visits")

    def __init__(self, values: list[float], visits: list[int], options: list[int]) -> None:
        self.values, self.visits, self.options = values, visits, options

    def tried(self, among: Any) -> list[int]:
        return [action for action in among if self.visits[action]]


class Table:
    """Rows by state. A state is the observation's place in its space, counted from 0 in C order."""

    def __init__(self, space: spaces.Space[Any], actions: int, initial: float) -> None:
        self._space, self._layout = space, Layout(space, "a table")
        if self._layout.real.any():
            raise ConfigError(f"a table needs observations of whole numbers, not {space}; use DQN")
        # The first value and the number of values of each element.
        lows, highs = map(
            _elements, zip(*map(bounds_of, self._layout.leaves.values()), strict=True)
        )
        self._axes = [(low, high - low + 1) for low, high in zip(lows, highs, strict=True)]
        self.states = math.prod(size for _, size in self._axes)
        if self.states >= 2**63:
            raise ConfigError(f"a table cannot number the observations of {space}; use DQN")
        self._first = int(space.start) if isinstance(space, spaces.Discrete) else None
        self.actions = list(range(actions))
        self._initial = initial
        self.rows: dict[int, Row] = {}

    def state(self, observation: Any) -> int:
        if self._first is not None and 0 <= observation - self._first < self.states:
            return int(observation - self._first)
        state, digits = 0, _elements(self._layout.split(observation))
        for digit, (first, size) in zip(digits, self._axes, strict=True):
            if not 0 <= digit - first < size:
                raise InvalidInput(f"the observation {show(observation)} is not in {self._space}")
            state = state * size + int(digit) - first
        return state

    def blank(self) -> Row:
        return Row([self._initial] * len(self.actions), [0] * len(self.actions), self.actions)

    def row(self, observation: Any) -> Row:
        state = self.state(observation)
        return self.rows.get(state) or self.rows.setdefault(state, self.blank())

    def dense(self) -> Array:
        if self.states * len(self.actions) > MAX_DENSE:
            raise InvalidInput(
                f"q would have {self.states:,} rows, and more than {MAX_DENSE:,} entries; save the "
                "agent, whose file holds the visited rows alone"
            )
        values = np.full((self.states, len(self.actions)), self._initial)
        for state, row in self.rows.items():
            values[state] = row.values
        return values

    def arrays(self) -> dict[str, Array]:
        rows, shape = self.rows.values(), (len(self.rows), len(self.actions))
        options = np.zeros(shape, bool)
        for line, row in zip(options, rows, strict=True):
            line[row.options] = True
        return {
            "states": np.array(list(self.rows), np.int64),
            "values": np.array([row.values for row in rows], np.float64).reshape(shape),
            "visits": np.array([row.visits for row in rows], np.int64).reshape(shape),
            "options": options,
        }

    def restore(self, arrays: dict[str, Array]) -> None:
        states = arrays["states"].tolist()
        values, visits, options = (
            arrays[name].reshape(len(states), len(self.actions))
            for name in ("values", "visits", "options")
        )
        self.rows = {
            state: Row(values[at].tolist(), visits[at].tolist(), options[at].nonzero()[0].tolist())
            for at, state in enumerate(states)
        }


def _elements(leaves: Iterable[Any]) -> list[int]:
    """Return Python's integers, since a float64 would round large ones."""
    return [element for leaf in leaves for element in np.ravel(leaf).tolist()]
