"""Interventions over time, stacked by constraint."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
from matplotlib import dates
from matplotlib.ticker import MaxNLocator

from shieldkit.audit.page.charts import Chart
from shieldkit.audit.page.samples import VIOLATIONS, Samples
from shieldkit.spaces.trees import Array

_WIDTH, _HEIGHT, _BARS = 470, 130, 60
# Bar widths in seconds at which a clock's readings stay round.
_SUBSECOND_STEPS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_CLOCK_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200)
_DAY = 86400
_UNITS = ((_DAY, "day(s)"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))
_LAST_TIME = 2e11  # short of the year 9999

#: For each style, its name in tips and the series that it gathers.
Layers = dict[str, tuple[str, list[int]]]


def by_decision(found: Samples, layers: Layers, longest: int) -> Chart:
    """Return the bars along each environment's count of decisions, up to at least `longest`."""
    values = np.maximum(np.asarray(found.decisions), 0)
    end = max(float(values.max()) + 1, longest)
    edges = np.asarray(MaxNLocator(_BARS, steps=[1, 2, 5, 10], integer=True).tick_values(0, end))
    chart = Chart("Over the run", _WIDTH, _HEIGHT, "decision number", f"per {edges[1]:,.0f}")
    chart.axes.locator_params("x", integer=True, nbins=6)
    chart.axes.xaxis.set_major_formatter("{x:,.0f}")

    def when(bar: int) -> str:
        return f"decisions {edges[bar]:,.0f} to {edges[bar + 1] - 1:,.0f}"

    return _stacked(chart, edges, values // edges[1], np.asarray(found.series), layers, when)


def by_clock(found: Samples, layers: Layers) -> Chart | None:
    times = np.asarray(found.times)
    known = (times >= 0) & (times < _LAST_TIME)
    if not known.any():
        return None
    first, last = float(times[known].min()), float(times[known].max())
    least = (last - first) / _BARS
    steps = (*_SUBSECOND_STEPS, *_CLOCK_STEPS, _DAY * math.ceil(least / _DAY))
    width = next(step for step in steps if step >= least)
    origin = first if width < 1 else first // width * width
    bins = (times[known] - origin) // width
    seconds = edges = width * np.arange(bins.max() + 2)
    size, unit = next(each for each in _UNITS if width >= each[0])
    label = f"seconds after {_clock(origin)} UTC" if width < 1 else f"UTC, from {_clock(origin)}"
    chart = Chart("By the clock", _WIDTH, _HEIGHT, label, f"per {width / size:g} {unit}")
    if width >= 1:
        edges = dates.date2num((origin + seconds).astype("datetime64[s]"))
        locator = dates.AutoDateLocator(UTC, minticks=3)
        chart.axes.xaxis.set_major_locator(locator)
        formatter = dates.ConciseDateFormatter(locator, UTC, show_offset=False)
        chart.axes.xaxis.set_major_formatter(formatter)

    def when(bar: int) -> str:
        return f"from {seconds[bar]:.3f} s" if width < 1 else _clock(origin + seconds[bar])

    return _stacked(chart, edges, bins, np.asarray(found.series)[known], layers, when)


def _stacked(
    chart: Chart,
    edges: Array,
    bins: Array,
    series: Array,
    layers: Layers,
    when: Callable[[int], str],
) -> Chart:
    """Draw a bar between each two edges. `bins` and `series` have a number for each record."""
    axes, middles, width = chart.axes, (edges[:-1] + edges[1:]) / 2, 0.86 * (edges[1] - edges[0])
    bins, base = np.minimum(bins, len(middles) - 1).astype(np.int64), np.zeros(len(middles))
    for style, (name, members) in layers.items():
        counts = np.bincount(bins[np.isin(series, members)], minlength=len(middles))
        at = np.flatnonzero(counts).tolist()
        for bar, patch in zip(at, axes.bar(middles[at], counts[at], width, base[at]), strict=True):
            chart.style(patch, style, f"{name}: {counts[bar]:,}, {when(bar)}")
        base += counts
    top = 1.12 * max(1, base.max())
    for bar, count in Counter(bins[series == VIOLATIONS].tolist()).items():
        chart.cross(middles[bar], 0.96 * top, f"real violations: {count:,}, {when(bar)}")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, top))
    axes.locator_params("y", integer=True, nbins=5)
    axes.grid(axis="y")
    return chart


def _clock(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
