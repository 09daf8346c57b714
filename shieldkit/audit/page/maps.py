"""The heat map of the places where the shield intervened."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from shieldkit.audit.page.canvas import LARGEST, Chart, number, shaded, ticks, widened
from shieldkit.audit.page.positions import Axis, Plane
from shieldkit.audit.page.samples import VIOLATIONS, Samples
from shieldkit.spaces.trees import Array

_WIDTH, _HEIGHT = 470, 300
_WHOLE_CELLS = 64  # up to this many whole numbers get a cell each


@dataclass(frozen=True)
class _Bins:
    low: float
    high: float
    count: int
    whole: bool

    @classmethod
    def over(cls, values: Array, axis: Axis, count: int) -> _Bins:
        low, high = float(values.min()), float(values.max())
        if axis.span and axis.span[1] - axis.span[0] < _WHOLE_CELLS:
            low, high = min(low, axis.span[0]), max(high, axis.span[1])
        if (values == np.round(values)).all() and max(-low, high) < 1e9:
            each = 1 if high - low < _WHOLE_CELLS else math.ceil((high - low + 1) / count)
            count = math.ceil((high - low + 1) / each)
            return cls(low - 0.5, low - 0.5 + count * each, count, True)
        return cls(*widened(low, high, 0.03), count, False)

    def of(self, values: Array) -> Array:
        index = (values - self.low) / (self.high - self.low) * self.count
        return np.minimum(index.astype(np.int64), self.count - 1)

    def name(self, index: int) -> str:
        width = (self.high - self.low) / self.count
        low = self.low + index * width
        if self.whole and width == 1:
            return number(low + 0.5)
        if self.whole:
            return f"{number(low + 0.5)} to {number(low + width - 0.5)}"
        return f"{number(low, width / 2)} to {number(low + width, width / 2)}"


def places(found: Samples) -> Chart | None:
    """Return the heat map, with real violations marked on it."""
    plane, xs, ys = found.plane, np.asarray(found.xs), np.asarray(found.ys)
    known = (np.abs(xs) < LARGEST) & (np.abs(ys) < LARGEST)
    if plane is not None and plane.columns and plane.x.span:
        known &= (xs >= plane.x.span[0]) & (xs <= plane.x.span[1])
    if plane is None or not known.any():
        return None
    violated = np.asarray(found.series)[known] == VIOLATIONS
    draw = _states if plane.columns else _plane
    chart = draw(plane, xs[known], ys[known], violated)
    missing = len(known) - int(known.sum())
    left_out = f" {missing:,} record(s) have no place on these axes." if missing else ""
    chart.caption = plane.caption + left_out
    return chart


def _plane(plane: Plane, xs: Array, ys: Array, violated: Array) -> Chart:
    across, up = _Bins.over(xs, plane.x, 47), _Bins.over(ys, plane.y, 30)
    height = min(_HEIGHT, 50 * up.count)
    width = min(_WIDTH, 60 * across.count)
    chart = Chart("", width, height, plane.x.label, plane.y.label)
    chart.x_ticks = ticks(across.low, across.high, width, least_step=across.whole)
    chart.y_ticks = ticks(up.low, up.high, height, upward=True, least_step=up.whole)
    cells = (up.count - 1 - up.of(ys)) * across.count + across.of(xs)

    def name(row: int, column: int) -> str:
        x, y = across.name(column), up.name(up.count - 1 - row)
        return f"{plane.x.label} {x}, {plane.y.label} {y}"

    return shaded(chart, (up.count, across.count), _count(cells, violated), name)


def _states(plane: Plane, xs: Array, ys: Array, violated: Array) -> Chart:
    assert plane.columns and plane.x.span
    columns, (first, last) = plane.columns, plane.x.span
    rows = (last - first) // columns + 1
    side = min(_WIDTH / columns, _HEIGHT / rows, 56)
    labels = ("column", "row") if plane.is_grid else ("plus", "state")
    chart = Chart("", side * columns, side * rows, *labels)
    every = math.ceil(22 / side)
    chart.x_ticks = [((at + 0.5) * side, str(at)) for at in range(0, columns, every)]
    for row in range(0, rows, every):
        label = row if plane.is_grid else first + row * columns
        chart.y_ticks.append(((row + 0.5) * side, str(label)))
    counts = _count((xs - first).astype(np.int64), violated)
    return shaded(chart, (rows, columns), counts, lambda r, c: f"state {first + r * columns + c}")


def _count(cells: Array, violated: Array) -> dict[int, tuple[int, int]]:
    """Return the interventions and the violations in each cell that has any."""
    every = np.bincount(cells)
    bad = np.bincount(cells[violated], minlength=len(every))
    return {at: (int(every[at] - bad[at]), int(bad[at])) for at in np.flatnonzero(every).tolist()}
