"""Which rows are one step apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit.transitions.tables.cells import BLANK, Column
from shieldkit.transitions.tables.dates import Times
from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.table import Table

#: By how much an interval may differ from the step, as a share of it.
JITTER = 0.1
#: Rows further apart than this many steps have a gap between them.
GAP = 1.5
_ROUNDING = 1e-6
_REGULAR = "if the rows come at uneven times, set resample, or allow more jitter"


class Runs(NamedTuple):
    """Rows in order of run and time, whether each leads to the next, and how long a step is."""

    order: Array
    joined: Array
    step_seconds: float | None


def in_order(labels: Array, times: Array) -> Array:
    """Return the rows that have a run and a time, sorted by those."""
    rows = np.flatnonzero((labels >= 0) & ~np.isnan(times))
    return rows[np.lexsort((times[rows], labels[rows]))]


def untimed_runs(labels: Array, step_seconds: float | None) -> Runs:
    order = in_order(labels, np.zeros(len(labels)))
    # A row with no label may belong to any run that spans it.
    unlabelled = np.cumsum(labels < 0)[order]
    return Runs(order, (np.diff(labels[order]) == 0) & (np.diff(unlabelled) == 0), step_seconds)


def timed_runs(
    table: Table,
    labels: Array,
    times: Times,
    columns: Sequence[Column],
    actions: Sequence[Column],
    options: Options,
) -> Runs:
    name, every = options.time[0], in_order(labels, times.values)
    kept = _without_repeats(table, name, every, labels, times.values, columns)

    def intervals_of(rows: Array) -> Array:
        return np.where(np.diff(labels[rows]) == 0, np.diff(times.values[rows]), np.inf)

    intervals = intervals_of(every[kept])
    if not (within := np.isfinite(intervals)).any():
        return Runs(every[kept], within, options.step_seconds)
    jitter = _ROUNDING + (_jitter(intervals[within]) if options.jitter is None else options.jitter)
    step = options.step_seconds if times.in_seconds else None
    step = step or _usual(intervals[within], jitter)
    seconds = step if times.in_seconds else options.step_seconds
    if options.next_observation:  # each row is a whole step, whenever the next one comes
        return Runs(every[kept], intervals <= GAP * step, seconds)

    if (intervals < (1 - jitter) * step).any():
        between = np.flatnonzero(kept)[_between_steps(intervals / step, jitter)]
        table.leave_out(name, every[between], "is off the time grid", _REGULAR)
        kept[between] = False
    order = every[kept]
    lengths = intervals_of(order) / step
    joined = np.abs(lengths - 1) <= jitter
    length = f"{step:.6g}{' s' * times.in_seconds}"
    uneven = order[:-1][~joined & (lengths <= GAP)]
    table.leave_out(name, uneven, f"is not one step of {length} before the next row", _REGULAR)
    table.note(name, order[:-1][(lengths > GAP) & (lengths < np.inf)], "is followed by a gap")
    if not kept.all():
        changed = joined & _changed_between(every, kept, actions)
        reason = "starts a step during which the action changed"
        table.leave_out(name, order[:-1][changed], reason, _REGULAR)
        joined &= ~changed
    return Runs(order, joined, seconds)


def _without_repeats(
    table: Table, name: str, order: Array, labels: Array, times: Array, columns: Sequence[Column]
) -> Array:
    """Return which rows to keep: one of several that are alike, and none of any that disagree."""
    again = np.zeros(len(order), bool)
    again[1:] = (np.diff(labels[order]) == 0) & (np.diff(times[order]) == 0)
    if not again.any():
        return ~again
    at = np.flatnonzero(again)
    values = np.hstack([column.known() for column in columns])
    moments = np.cumsum(~again)
    disputed = np.isin(moments, moments[at[_differ(values[order[at]], values[order[at - 1]])]])
    table.note(name, order[again & ~disputed], "repeats an earlier row")
    remedy = "name the column that tells the runs apart as episode, or set resample"
    table.leave_out(name, order[disputed], "occurs twice, with different values", remedy)
    return ~again & ~disputed


def _differ(first: Array, second: Array) -> Array:
    return np.asarray(((first != second) & ~(np.isnan(first) & np.isnan(second))).any(axis=1))


def _jitter(intervals: Array) -> float:
    """Return `JITTER`, or more for a clock that is loose throughout, like a loop that sleeps."""
    if intervals.min() == intervals.max():
        return JITTER
    errors = np.abs(intervals / np.median(intervals) - 1)
    scatter = float(np.median(errors))
    if scatter > 0.2 or _crowds(np.sort(intervals), 0.01).max() > len(intervals) / 4:
        return JITTER  # there is no clock at all, or an exact one with other rows in between
    return min(max(4 * scatter, JITTER), GAP - 1)


def _crowds(ascending: Array, share: float) -> Array:
    """Return how many of the intervals are near each one."""
    ends = np.searchsorted(ascending, ascending * (1 + share), "right")
    return np.asarray(ends - np.searchsorted(ascending, ascending * (1 - share)))


def _usual(intervals: Array, jitter: float) -> float:
    """Return the commonest interval, as the roundest period or rate that agrees with it."""
    near = intervals
    if intervals.max() > (1 + jitter) * intervals.min():
        ascending = np.sort(intervals)
        centre = ascending[_crowds(ascending, jitter).argmax()]
        centre = np.median(intervals[np.abs(intervals / centre - 1) <= jitter])
        near = intervals[np.abs(intervals / centre - 1) <= jitter]
    mean = float(near.mean())
    error = 3 * float(near.std()) / len(near) ** 0.5 + 1e-9 * mean
    for digits in range(1, 10):
        for rounded in (float(f"{mean:.{digits}g}"), 1 / float(f"{1 / mean:.{digits}g}")):
            if abs(rounded - mean) <= min(error, jitter * mean / 4):
                return rounded
    return mean


def _between_steps(intervals: Array, jitter: float) -> Array:
    """Return which rows lie inside a step of a longer chain of rows that are one step apart.

    Chains, and not one fixed grid, since a logger's clock drifts, and restarts at any phase.
    """
    times = np.concatenate([[0], np.cumsum(np.minimum(intervals, 3))])
    rows = np.arange(len(times))

    def nearest(targets: Array) -> Array:
        above = np.clip(np.searchsorted(times, targets), 1, len(times) - 1)
        return np.where(targets - times[above - 1] <= times[above] - targets, above - 1, above)

    after = nearest(times + 1)
    linked = (np.abs(times[after] - times - 1) <= jitter) & (nearest(times - 1)[after] == rows)
    last = np.where(linked, after, rows)
    while (last[last] != last).any():
        last = last[last]
    lengths = np.bincount(last)[last]
    starts = np.flatnonzero(linked & (after > rows + 1))
    between, settled = np.zeros(len(times), bool), np.zeros(len(times), bool)
    for start in starts[np.lexsort((last[starts], -lengths[starts]))].tolist():
        inside = slice(start + 1, after[start])
        if not (between[start] or between[after[start]] or settled[inside].any()):
            between[inside] = settled[start] = settled[after[start]] = True
    return between


def _changed_between(every: Array, kept: Array, actions: Sequence[Column]) -> Array:
    """Return whether a dropped row between each kept row and the next shows another action."""
    before = np.maximum.accumulate(np.where(kept, np.arange(len(kept)), 0))
    changed = np.zeros(len(kept), bool)
    for column in actions:
        values = column.known()[every]
        changed |= _differ(values, values[before]) & (column.faults[every] != BLANK)
    return np.asarray(np.diff(np.cumsum(changed)[kept]) > 0)
