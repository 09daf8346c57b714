"""Manhattan distances from cells to hazards."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.option_checks import OptionChecks
from shieldkit.spaces.trees import Array

#: The most cells for which distances to fixed hazards are precomputed.
MAX_MAP_CELLS = 2**24
_PAIRS_AT_ONCE = 2**22


class FixedHazards:
    """Hazards that stay put, with the distance to them from each cell of their bounding box."""

    def __init__(self, hazards: Iterable[ArrayLike], check: OptionChecks) -> None:
        cells = check.numbers(
            "hazards",
            list(hazards) if np.iterable(hazards) and not isinstance(hazards, str) else hazards,
            "one or more cells, such as [(3, 1), (3, 2)], or a function",
            lambda x: x.size and x.ndim in (1, 2) and np.isfinite(x),
        )
        self.cells = cells.reshape(len(cells), -1)
        self._low, self._high = self.cells.min(axis=0), self.cells.max(axis=0)
        extent = self._high - self._low + 1
        self._map = None
        if (self.cells == np.floor(self.cells)).all() and extent.prod() <= MAX_MAP_CELLS:
            self._map = _distance_map((self.cells - self._low).astype(int), extent.astype(int))

    def distances(self, cells: Array) -> Array:
        """Return the distance from each of the cells [N, d] to the nearest hazard."""
        if self._map is None or not (cells == np.floor(cells)).all():
            return nearest(cells[:, None], self.cells[None])[:, 0]
        # Every shortest path from outside enters the box at the cell's nearest point of it.
        inside = cells.clip(self._low, self._high)
        within = self._map[tuple((inside - self._low).astype(int).T)]
        distances: Array = within + np.abs(cells - inside).sum(axis=1)
        return distances


def _distance_map(cells: Array, shape: Array) -> Array:
    """Return the Manhattan distance transform: one sweep each way along each axis."""
    distances = np.full(shape, shape.sum(), np.int32)
    distances[tuple(cells.T)] = 0
    for axis, length in enumerate(shape):
        along = np.moveaxis(distances, axis, -1)
        steps = np.arange(length, dtype=np.int32)
        for view in (along, along[..., ::-1]):
            view[...] = np.minimum.accumulate(view - steps, axis=-1) + steps
    return distances


def nearest(cells: Array, hazards: Array) -> Array:
    """Return [B, k] distances from cells [B, k, d] to the nearest of hazards [B or 1, h, d]."""
    distances = np.full(cells.shape[:2], np.inf)
    stride = max(1, _PAIRS_AT_ONCE // cells.size)
    for start in range(0, hazards.shape[1], stride):
        gaps = np.abs(cells[:, :, None] - hazards[:, None, start : start + stride]).sum(axis=-1)
        distances = np.minimum(distances, gaps.min(axis=-1))
    return distances
