"""The heat map of the places where the shield intervened."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
from matplotlib.ticker import MaxNLocator

from shieldkit.audit.page.charts import LARGEST, Chart
from shieldkit.audit.page.positions import Axis, Plane
from shieldkit.audit.page.samples import VIOLATIONS, Samples
from shieldkit.spaces.trees import Array

_WIDTH, _HEIGHT = 470, 300
_WHOLE_CELLS = 64  # up to this many whole numbers get a cell each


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
    (across, columns), (up, rows) = _bins(xs, plane.x, 47), _bins(ys, plane.y, 30)
    width, height = min(_WIDTH, 60 * len(columns)), min(_HEIGHT, 50 * len(rows))
    chart = Chart("", width, height, plane.x.label, plane.y.label)
    for axis, edges in ((chart.axes.xaxis, across), (chart.axes.yaxis, up)):
        if (edges % 1 == 0.5).all():  # the cells are of whole numbers
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    cells = np.digitize(ys, up[1:-1]) * len(columns) + np.digitize(xs, across[1:-1])
    counts, crosses = _counts(cells, violated, len(rows), len(columns))
    chart.heat_map(across, up, counts, crosses, lambda r, c: f"{columns[c]}, {rows[r]}")
    return chart


def _bins(values: Array, axis: Axis, most: int) -> tuple[Array, list[str]]:
    """Return the edges of the cells along an axis, and each cell's name."""
    low, high = float(values.min()), float(values.max())
    if axis.span and axis.span[1] - axis.span[0] < _WHOLE_CELLS:
        low, high = min(low, axis.span[0]), max(high, axis.span[1])
    if (values == np.round(values)).all() and max(-low, high) < 1e9:
        each = 1 if high - low < _WHOLE_CELLS else math.ceil((high - low + 1) / most)
        edges = np.arange(low - 0.5, high + each, each)
        ranges = [(first + 0.5, last - 0.5) for first, last in pairwise(edges)]
    else:
        locator = MaxNLocator(most)
        edges = np.asarray(locator.tick_values(*locator.nonsingular(low, high)))
        digits = 1 - math.floor(math.log10(edges[1] - edges[0]))
        ranges = list(pairwise(round(edge, digits) + 0.0 for edge in edges.tolist()))
    return edges, [f"{axis.label} {a:,.15g}" + f" to {b:,.15g}" * int(a != b) for a, b in ranges]


def _states(plane: Plane, xs: Array, ys: Array, violated: Array) -> Chart:
    assert plane.columns and plane.x.span
    columns, (first, last) = plane.columns, plane.x.span
    rows = (last - first) // columns + 1
    side = min(_WIDTH / columns, _HEIGHT / rows, 56)
    labels = ("column", "row") if plane.is_grid else ("plus", "state")
    chart = Chart("", side * columns, side * rows, *labels)
    every = math.ceil(22 / side)
    named = range(rows) if plane.is_grid else range(first, last + 1, columns)
    chart.axes.set_xticks(range(0, columns, every))
    chart.axes.set_yticks(range(0, rows, every), map(str, named[::every]))
    across, down = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    counts, crosses = _counts((xs - first).astype(np.int64), violated, rows, columns)
    chart.heat_map(across, down, counts, crosses, lambda r, c: f"state {first + r * columns + c}")
    chart.axes.invert_yaxis()
    return chart


def _counts(cells: Array, violated: Array, rows: int, columns: int) -> Array:
    """Return the interventions and the violations in each cell, [2, rows, columns]."""
    size = rows * columns
    return np.bincount(cells + size * violated, minlength=2 * size).reshape(2, rows, columns)
