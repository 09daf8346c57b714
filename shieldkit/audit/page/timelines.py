"""Interventions over time, stacked by constraint."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np

from shieldkit.audit.page.canvas import Box, Chart, number, round_step, ticks
from shieldkit.audit.page.samples import VIOLATIONS, Samples
from shieldkit.spaces.trees import Array

_WIDTH, _HEIGHT, _BARS = 470, 130, 60
# Bar widths in seconds at which a clock's readings stay round.
_CLOCK_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)
_UNITS = ((86400, "day(s)"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))
_LAST_TIME = 2e11  # short of the year 9999

#: For each style, its name in tips and the series that it gathers.
Layers = dict[str, tuple[str, list[int]]]


def by_decision(found: Samples, layers: Layers, longest: int) -> Chart:
    """Return the bars along each environment's count of decisions, up to at least `longest`."""
    values = np.maximum(np.asarray(found.decisions), 0)
    end = max(float(values.max()) + 1, longest)
    width = round_step(max(1.0, end / _BARS))
    count = math.ceil(end / width)
    chart = Chart("Over the run", _WIDTH, _HEIGHT, "decision number", f"per {number(width, width)}")
    chart.x_ticks = ticks(0, count * width, _WIDTH, least_step=1)

    def when(bar: int) -> str:
        return f"decisions {bar * width:,.0f} to {(bar + 1) * width - 1:,.0f}"

    return _stacked(chart, values // width, np.asarray(found.series), count, layers, when)


def by_clock(found: Samples, layers: Layers) -> Chart | None:
    times = np.asarray(found.times)
    known = (times >= 0) & (times < _LAST_TIME)
    if not known.any():
        return None
    first, last = float(times[known].min()), float(times[known].max())
    least = max((last - first) / _BARS, 1e-3)
    width = round_step(least) if least < 1 else 86400 * math.ceil(least / 86400)
    width = min([width, *(step for step in _CLOCK_STEPS if step >= least)])
    origin = first if width < 1 else first // width * width
    count = int((last - origin) // width) + 1
    span = count * width
    size, unit = next(each for each in _UNITS if width >= each[0] * 0.999)
    label = f"seconds after {_clock(origin, '%Y-%m-%d %H:%M:%S')} UTC"
    chart = Chart("By the clock", _WIDTH, _HEIGHT, label, f"per {width / size:g} {unit}")
    form = "%Y-%m-%d" if span > 5 * 86400 else "%d %b %H:%M" if span > 86400 else "%H:%M:%S"
    if width < 1:
        chart.x_ticks = ticks(0, span, _WIDTH)
    else:
        chart.x_label = f"UTC, from {_clock(origin, '%Y-%m-%d')}"
        bars = range(0, count, math.ceil(count / 5))
        chart.x_ticks = [(bar / count * _WIDTH, _clock(origin + bar * width, form)) for bar in bars]

    def when(bar: int) -> str:
        time = origin + bar * width
        return f"from {bar * width:.3f} s" if width < 1 else _clock(time, "%Y-%m-%d %H:%M:%S")

    bins = (times[known] - origin) // width
    return _stacked(chart, bins, np.asarray(found.series)[known], count, layers, when)


def _stacked(
    chart: Chart, bins: Array, series: Array, count: int, layers: Layers, when: Callable[[int], str]
) -> Chart:
    bins = np.minimum(bins, count - 1).astype(np.int64)
    heights = {
        style: np.bincount(bins[np.isin(series, members)], minlength=count)
        for style, (_, members) in layers.items()
    }
    top = 1.12 * max(1, int(np.bincount(bins[series != VIOLATIONS]).max(initial=0)))
    chart.y_ticks, chart.rules = ticks(0, top, _HEIGHT, upward=True, least_step=1), True
    width, base = _WIDTH / count, np.zeros(count)
    for style, counts in heights.items():
        base += counts
        for bar in np.flatnonzero(counts).tolist():
            y, height = _HEIGHT * (1 - base[bar] / top), _HEIGHT * counts[bar] / top
            tip = f"{layers[style][0]}: {counts[bar]:,}, {when(bar)}"
            chart.boxes.append(Box((bar + 0.07) * width, y, 0.86 * width, height, style, tip))
    violations = np.bincount(bins[series == VIOLATIONS])
    for bar in np.flatnonzero(violations).tolist():
        tip = f"real violations: {violations[bar]:,}, {when(bar)}"
        chart.crosses.append(((bar + 0.5) * width, 5, tip))
    return chart


def _clock(seconds: float, form: str) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(form)
