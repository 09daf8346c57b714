"""A chart for each named variable and each limited expression, over one environment's steps."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from shieldkit.audit.page.charts import LARGEST, Chart
from shieldkit.audit.page.courses import Course
from shieldkit.audit.page.quantities import MOST_CHARTS
from shieldkit.spaces.trees import Array

_WIDTH, _HEIGHT = 500, 110
# A proposal may be absurd. The axis stretches for proposals by at most this share of its span.
_STRETCH = 0.6


def charts(course: Course, every_step: bool) -> list[Chart]:
    """Return the variables first, those with limits before the rest, and then the expressions."""
    if (quantities := course.quantities) is None:
        return []
    limited = {limit.quantity for _, limits in course.stages for limit in limits}
    variables = [name for name in course.points if quantities.is_variable(name)]
    chosen = sorted(variables, key=lambda name: name not in limited)[:MOST_CHARTS]
    names = [n for n in course.points if n in chosen or n not in variables]
    drawn = (_chart(course, name, quantities.titles[name], every_step) for name in names)
    return [chart for chart in drawn if chart is not None]


def _chart(course: Course, name: str, title: str, every_step: bool) -> Chart | None:
    steps, *columns = course.points[name].T
    low, high, least, most = (np.where(abs(c) < LARGEST, c, np.nan) for c in columns)
    if np.isnan(low).all():
        return None
    chart = Chart(title, _WIDTH, _HEIGHT, "step", "")
    axes, first = chart.axes, min(stage for stage, _ in [*course.stages, (steps[0], None)])
    last = max(course.end, steps[-1] + 1)
    shown = [np.nanmin(low), np.nanmax(high), *_draw_limits(chart, course, name, last)]
    bottom, top = min(shown), max(shown)
    span = top - bottom or max(abs(top), 1.0)
    proposed = np.concatenate([least, most])
    bottom = max(np.nanmin([bottom, *proposed]), bottom - _STRETCH * span) - 0.06 * span
    top = min(np.nanmax([top, *proposed]), top + _STRETCH * span) + 0.06 * span

    xs, ys = steps.repeat(2), np.column_stack([low, high]).ravel()
    if (low == high)[~np.isnan(low)].all():
        xs, ys = steps, low
    style = {"linewidth": 1.1} if every_step else {"linestyle": "", "marker": "o", "markersize": 2}
    chart.style(axes.plot(xs, ys, zorder=4, **style)[0], "trace" if every_step else "trace-dots")
    blocked, foot = steps[~np.isnan(least)], bottom + 0.04 * (top - bottom)
    chart.style(axes.plot(*_strokes(blocked, bottom, foot), linewidth=1.2)[0], "stepped")
    differs = (least != low) | (most != high)
    apart = np.column_stack([least, np.where(most == least, np.nan, most)])[differs]
    if (apart < np.fmin(low, high)[differs, None]).any() or (apart > high[differs, None]).any():
        at, values = steps[differs].repeat(2), apart.clip(foot, top).ravel()
        chart.style(axes.plot(at, values, "o", markersize=1.8, markeredgewidth=0)[0], "proposed")
    for step, kind, tip in course.marks:
        chart.style(axes.plot([step, step], [bottom, top], linewidth=1.3, zorder=3)[0], kind, tip)
    axes.set(xlim=(first, last), ylim=(bottom, top))
    axes.locator_params("x", integer=True, nbins=7)
    axes.locator_params("y", nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="y")
    return chart


def _draw_limits(chart: Chart, course: Course, name: str, last: float) -> list[float]:
    """Draw each limit as a line with a stretch for each stage. Return the values."""
    lines: dict[tuple[str, str, bool], list[tuple[float, float]]] = {}
    for (begin, limits), (end, _) in pairwise([*course.stages, (last, [])]):
        for quantity, rule, text, value, soft in limits:
            if quantity == name and abs(value) < LARGEST:
                line = lines.setdefault((rule, text, soft), [])
                line += [(np.nan, np.nan)] * bool(line and line[-1][0] != begin)
                line += [(begin, value), (end, value)]
    for (rule, text, soft), line in lines.items():
        dashes = "--" if soft else "-"
        (drawn,) = chart.axes.plot(*np.array(line).T, linestyle=dashes, linewidth=1.2, zorder=3)
        chart.style(drawn, "limit", f"{rule}{' (soft)' * soft}: {text}")
    return [value for line in lines.values() for _, value in line if value == value]


def _strokes(xs: Array, bottom: float, top: float) -> tuple[Array, Array]:
    """Return upright strokes as one line with gaps, which is far smaller than a line for each."""
    return xs.repeat(3), np.tile([bottom, top, np.nan], len(xs))
