"""Floor plans: the three layouts at any size, and text maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shieldkit.envs.text_maps import MapSource, read_map
from shieldkit.errors import ConfigError, suggest
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

FLOOR, RACK, PICKUP, DELIVERY = ".", "#", "P", "D"
LEGEND = {FLOOR: "floor", RACK: "rack", PICKUP: "pickup point", DELIVERY: "delivery point"}
#: The most rows, and the most columns. Up to here, float32 holds every position exactly.
MAX_SIDE = 1000
_MIN_PRESET_SIDE = 5

#: Where each layout has racks, given the row, the column, and the cells left to the nearest edge.
LAYOUTS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "grid": lambda row, column, inset: np.zeros(inset.shape, bool),
    "aisle": lambda row, column, inset: (inset >= 2) & (column % 3 == 2) & (row % 10 >= 2),
    "shuttle": lambda row, column, inset: (inset >= 1) & (row % 2 == 1) & (column % 5 != 0),
}


@dataclass(frozen=True)
class Floor:
    """A floor plan, as rows of text. Cells are (row, column), counted from 0 at the top left."""

    rows: tuple[str, ...]

    @cached_property
    def cells(self) -> Array:
        """The plan's characters, [rows, columns]."""
        return np.array(self.rows).view("U1").reshape(self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0])

    @cached_property
    def racks(self) -> Array:
        """Bools [rows, columns]."""
        racks: Array = self.cells == RACK
        return racks

    @cached_property
    def pickups(self) -> Array:
        """The pickup points, [count, 2]."""
        return np.argwhere(self.cells == PICKUP)

    @cached_property
    def deliveries(self) -> Array:
        """The delivery points, [count, 2]."""
        return np.argwhere(self.cells == DELIVERY)

    @cached_property
    def reachable(self) -> Array:
        """Bools [rows, columns]: where a taxi can drive to from the first pickup point."""
        if not self.racks.any():
            return ~self.racks
        from scipy.ndimage import label

        regions = label(~self.racks)[0]
        reachable: Array = regions == regions[tuple(self.pickups[0])]
        return reachable

    def rack_totals(self, border: int = 0) -> Array:
        """Return how many racks lie above and left of each corner, with a border of empty cells.

        Four look-ups in it count the racks in any rectangle.
        """
        padded = np.pad(self.racks, (border + 1, border))
        return padded.cumsum(axis=0).cumsum(axis=1).astype(np.int32)


def preset(size: int | Sequence[int], layout: str) -> Floor:
    """Return a layout at a size: one number, or (rows, columns). No layout has a dead end."""
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ConfigError(f"layout {show(layout)} is unknown; {suggest(str(layout), LAYOUTS)}")
    sides: Any = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(
        isinstance(side, int | np.integer) and _MIN_PRESET_SIDE <= side <= MAX_SIDE
        for side in sides
    ):
        raise ConfigError(
            f"size must be a whole number from {_MIN_PRESET_SIDE} to {MAX_SIDE:,}, or two of them "
            f"for rows and columns; received {show(size)}"
        )
    row, column = np.indices(sides)
    to_end = np.minimum(row, sides[0] - 1 - row)
    inset = np.minimum(to_end, np.minimum(column, sides[1] - 1 - column))
    cells = np.where(LAYOUTS[layout](row, column, inset), RACK, FLOOR)
    cells[(to_end == 0) & (column % 2 == 1)] = DELIVERY
    spots = np.flatnonzero((cells == FLOOR) & (to_end >= 2) & (row % 2 == 0) & (column % 2 == 1))
    kept = np.linspace(0, len(spots) - 1, min(len(spots), 2 * sum(sides))).round().astype(int)
    cells.flat[spots[kept]] = PICKUP
    return Floor(tuple(map("".join, cells)))


def from_map(source: MapSource) -> Floor:
    """Read a text map, and check that every order on it can be carried out."""
    text = read_map(source, LEGEND)
    if max(text.cells.shape) > MAX_SIDE:
        raise text.error(f"a warehouse has at most {MAX_SIDE:,} rows and columns")
    floor = Floor(tuple(map("".join, text.cells)))
    for mark in (PICKUP, DELIVERY):
        if not (floor.cells == mark).any():
            raise text.error(f"it has no {LEGEND[mark]}; mark one with {mark!r}")
    cut_off = np.argwhere(np.isin(floor.cells, [PICKUP, DELIVERY]) & ~floor.reachable)
    if len(cut_off):
        row, column = cut_off[0].tolist()
        problem = (
            f"racks cut this {LEGEND[floor.rows[row][column]]} off from the first pickup point; "
            "open a way between them (taxis cannot squeeze between corners)"
        )
        raise text.error(problem, row, column)
    return floor
