"""Prioritised replay (Schaul et al. 2016): slots drawn in proportion to `|error| ** exponent`."""

from __future__ import annotations

import math

import numpy as np

from shieldkit.spaces.trees import Array

_FLOOR = 1e-3  # added to each error, so that every transition can be drawn again
_LEVELS = 3


class Priorities:
    """A sum tree that is wide and three levels deep, so that a batch takes few NumPy calls."""

    def __init__(self, capacity: int, exponent: float) -> None:
        self._exponent = exponent
        self._width = math.ceil(capacity ** (1 / _LEVELS) + 1e-6)
        # From the root down. Row i of a level holds the children of entry i of the level above.
        self._levels = [np.zeros((self._width**depth, self._width)) for depth in range(_LEVELS)]
        self._highest = 1.0

    def insert(self, slots: Array) -> None:
        """Give new transitions the highest priority so far, so that each is soon replayed."""
        self._set(slots, self._highest)

    def remove(self, slots: Array) -> None:
        self._set(slots, 0.0)

    def update(self, slots: Array, errors: Array) -> None:
        priorities = (np.abs(errors, dtype=np.float64) + _FLOOR) ** self._exponent
        self._highest = max(self._highest, float(priorities.max()))
        self._set(slots, priorities)

    def draw(
        self, count: int, generator: np.random.Generator, importance: float
    ) -> tuple[Array, Array]:
        """Return slots, and their importance weights over the largest in the batch."""
        nodes = np.zeros(count, np.int64)
        # A fresh draw in (0, 1] at each level cannot be rounded onto a child of no weight.
        for level, shares in zip(self._levels, 1 - generator.random((_LEVELS, count)), strict=True):
            sums = level[nodes].cumsum(axis=1)
            nodes = nodes * self._width + (sums >= (shares * sums[:, -1])[:, None]).argmax(axis=1)
        priorities = self._levels[-1].take(nodes)
        return nodes, ((priorities.min() / priorities) ** importance).astype(np.float32)

    def array(self, size: int) -> Array:
        """Return the first `size` priorities, and then the highest so far."""
        return np.append(self._levels[-1].ravel()[:size], self._highest)

    def restore(self, array: Array) -> None:
        self._levels[-1].ravel()[: len(array) - 1], self._highest = array[:-1], float(array[-1])
        for depth in range(_LEVELS - 1, 0, -1):
            self._levels[depth - 1].ravel()[:] = self._levels[depth].sum(axis=1)

    def _set(self, nodes: Array, priorities: Array | float) -> None:
        self._levels[-1].put(nodes, priorities)
        for depth in range(_LEVELS - 1, 0, -1):
            nodes = nodes // self._width
            self._levels[depth - 1].put(nodes, self._levels[depth][nodes].sum(axis=1))
