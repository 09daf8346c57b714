"""Shortest routes to a floor's pickup and delivery points."""

from __future__ import annotations

import numpy as np

from shieldkit import ConfigError
from shieldkit.compiling import entry_point
from shieldkit.envs.warehouse import Floor
from shieldkit.spaces.trees import Array

#: The most distances that are kept at once; each takes 4 bytes.
MAX_DISTANCES = 2**28
#: The distance from a rack, or from beyond the edge.
NO_ROUTE = 2**30


class Routes:
    """Distances along rows and columns, each worked out when its target is first asked for.

    Cells are numbered row by row on the floor with a border of one, so that every cell has four
    neighbours.

    Attributes:
        width: The length of a row, with its border.
        distances: [targets, cells], filled in as `prepare` is called.
    """

    def __init__(self, floor: Floor) -> None:
        self.width = floor.shape[1] + 2
        self._open = np.pad(~floor.racks, 1).ravel()
        most = min(len(floor.pickups) + len(floor.deliveries), MAX_DISTANCES // self._open.size)
        self.distances = np.empty((most, self._open.size), np.int32)
        self._slots = np.full(self._open.size, -1, np.int64)
        self._used = 0
        self._queue = np.empty(self._open.size, np.int64)
        # Compile now, so that no step has to.
        _spread(self._open, self.width, self.width + 1, self.distances[0], self._queue)

    def prepare(self, targets: Array) -> Array:
        """Return the row of `distances` for each target cell [..., 2]."""
        cells = (targets[..., 0] + 1) * self.width + targets[..., 1] + 1
        missing = cells[self._slots[cells] < 0]
        if len(missing):
            missing = np.unique(missing)
            if self._used + len(missing) > len(self.distances):  # keep only those now in use
                self._slots[:], self._used, missing = -1, 0, np.unique(cells)
            if len(missing) > len(self.distances):
                raise ConfigError(
                    f"WarehouseExpert can keep routes to {len(self.distances):,} targets on this "
                    f"floor, but {len(missing):,} are in use; use fewer taxis or a smaller floor"
                )
            for cell in missing.tolist():
                _spread(self._open, self.width, cell, self.distances[self._used], self._queue)
                self._slots[cell], self._used = self._used, self._used + 1
        slots: Array = self._slots[cells]
        return slots


@entry_point
def _spread(is_open: Array, width: int, target: int, distances: Array, queue: Array) -> None:
    for cell in range(len(distances)):
        distances[cell] = NO_ROUTE
    queue[0], distances[target], head, tail = target, 0, 0, 1
    while head < tail:
        cell, head = queue[head], head + 1
        for neighbour in (cell - width, cell + 1, cell + width, cell - 1):
            if is_open[neighbour] and distances[neighbour] == NO_ROUTE:
                distances[neighbour], queue[tail], tail = distances[cell] + 1, neighbour, tail + 1
