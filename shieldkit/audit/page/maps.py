"""The heat map of places, and proposed against executed actions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shieldkit.audit.page.canvas import LARGEST, Box, Chart, number, ticks, widened
from shieldkit.audit.page.collecting import VIOLATIONS, Collector
from shieldkit.audit.page.positions import Axis, Plane
from shieldkit.spaces.trees import Array

_WIDTH, _HEIGHT = 470, 300
_WHOLE_CELLS = 64  # up to this many whole numbers get a cell each
_MOST_CHOICES, _MOST_ELEMENTS, _MOST_DOTS = 12, 4, 1500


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


def places(found: Collector) -> Chart | None:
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

    return _shaded(chart, (up.count, across.count), _count(cells, violated), name)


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
    return _shaded(chart, (rows, columns), counts, lambda r, c: f"state {first + r * columns + c}")


def actions(found: Collector, verb: str) -> list[Chart]:
    """Return a table of counts for each discrete axis, or a plot for each continuous one."""
    if found.pairs:
        return [_choices("", found.pairs, verb, 230)]
    try:
        pairs = np.array(found.sample, float).reshape(len(found.sample), 2, -1)
    except (TypeError, ValueError):  # there are none, or they were edited
        return []
    usable = np.asarray((np.abs(pairs) < LARGEST).all(axis=1))
    space = found.start["action_space"] if found.start else {"type": "Box"}
    continuous = space.get("type") == "Box"
    alike = not continuous and len(np.unique(space.get("nvec", 2))) == 1
    if alike and pairs.shape[2] > _MOST_ELEMENTS:  # a fleet, whose members one table can pool
        changed = pairs.swapaxes(1, 2)[usable & (pairs[:, 0] != pairs[:, 1])].astype(int)
        title = f"the changes on all {pairs.shape[2]} axes"
        title += f", in a sample of {len(pairs):,}" * (len(pairs) < found.replaced)
        return [_choices(title, Counter(map(tuple, changed)), verb, 290)] if len(changed) else []
    changes = np.abs(np.diff(np.where(usable[:, None], pairs, 0.0), axis=1))[:, 0].sum(axis=0)
    shown_elements = min(_MOST_ELEMENTS, max(1, int(np.count_nonzero(changes))))
    elements = sorted(np.argsort(-changes, kind="stable")[:shown_elements].tolist())
    side = 260 if len(elements) == 1 else 200
    charts = []
    for element in elements:
        points, title = pairs[usable[:, element], :, element], f"action[{element}]"
        if len(points) and continuous:
            shown = np.linspace(0, len(points) - 1, min(len(points), _MOST_DOTS)).astype(int)
            charts.append(_scatter(title, points[shown], verb, side))
        elif len(points):
            charts.append(_choices(title, Counter(map(tuple, points.astype(int))), verb, side))
    shown_most = min(len(pairs), _MOST_DOTS) if continuous else len(pairs)
    notes = {
        f"A sample of {shown_most:,} out of {found.replaced:,}.": shown_most < found.replaced,
        f"The {len(elements)} of {pairs.shape[2]} elements that changed most.": len(elements)
        < pairs.shape[2],
        "On the dashed line, an element was left as proposed.": continuous,
    }
    for chart in charts[-1:]:
        chart.caption = " ".join(note for note, applies in notes.items() if applies)
    return charts


def _choices(title: str, pairs: Mapping[Any, int], verb: str, side: float) -> Chart:
    totals: Counter[int] = Counter()
    for pair, count in pairs.items():
        totals.update(dict.fromkeys(pair, count))
    shown = sorted(choice for choice, _ in totals.most_common(_MOST_CHOICES))
    size = len(shown)
    cell = min(40.0, max(side / size, 25.0))
    chart = Chart(title, cell * size, cell * size, verb, "proposed")
    chart.x_ticks = chart.y_ticks = [((at + 0.5) * cell, str(c)) for at, c in enumerate(shown)]
    if size < len(totals):
        chart.caption = f"The {size} most frequent of {len(totals):,} actions."
    counts = {
        row * size + column: (pairs[proposed, released], 0)
        for row, proposed in enumerate(shown)
        for column, released in enumerate(shown)
        if (proposed, released) in pairs
    }
    _shaded(chart, (size, size), counts, lambda r, c: f"proposed {shown[r]}, {verb} {shown[c]}")
    chart.scale = None  # each cell shows its count
    return chart


def _scatter(title: str, points: Array, verb: str, side: float) -> Chart:
    low, high = widened(float(points.min()), float(points.max()), 0.05)
    chart = Chart(title, side, side, "proposed", verb, diagonal=True)
    chart.x_ticks, chart.y_ticks = ticks(low, high, side), ticks(low, high, side, upward=True)
    chart.dots = [(x, side - y) for x, y in ((points - low) / (high - low) * side).tolist()]
    return chart


def _count(cells: Array, violated: Array) -> dict[int, tuple[int, int]]:
    """Return the interventions and the violations in each cell that has any."""
    every = np.bincount(cells)
    bad = np.bincount(cells[violated], minlength=len(every))
    return {at: (int(every[at] - bad[at]), int(bad[at])) for at in np.flatnonzero(every).tolist()}


def _shaded(
    chart: Chart,
    shape: tuple[int, int],
    counts: Mapping[int, tuple[int, int]],
    name: Callable[[int, int], str],
) -> Chart:
    """Fill in the cells. The shade grows with the square root, so that rare places still show."""
    rows, columns = shape
    width, height = chart.width / columns, chart.height / rows
    roomy = width >= 25 and height >= 14
    gap = 1.0 if roomy else 0.0
    most = max(count for count, _ in counts.values())
    chart.scale = (1, most) if most > 1 else None
    if not roomy:
        chart.boxes.append(Box(0, 0, chart.width, chart.height, "empty"))
    for cell in range(rows * columns) if roomy else counts:
        row, column = divmod(cell, columns)
        count, violations = counts.get(cell, (0, 0))
        x, y = column * width, row * height
        area = x + gap, y + gap, width - 2 * gap, height - 2 * gap
        if roomy:
            chart.boxes.append(Box(*area, "empty", name(row, column)))
        if count:
            shade = 0.16 + 0.84 * math.sqrt(count / most)
            tip = f"{name(row, column)}: {count:,}"
            chart.boxes.append(Box(*area, "heat", tip, shade, _short(count) if roomy else ""))
        if violations:
            at = (x + width - 7, y + 7) if roomy and count else (x + width / 2, y + height / 2)
            chart.crosses.append((*at, f"{name(row, column)}: {violations:,} real violation(s)"))
    return chart


def _short(count: int) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.{int(count < 9.95 * size)}f}{suffix}"
    return str(count)
