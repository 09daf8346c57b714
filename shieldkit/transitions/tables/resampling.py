"""Steps of one length from rows that come at any times, with cells only where a value changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.spaces.trees import Array
from shieldkit.transitions.tables.cells import BLANK, GOOD, Column
from shieldkit.transitions.tables.grid import JITTER, in_order
from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.table import Table

#: The most steps that resampling may make.
MAX_STEPS = 2**24


class Resampled(NamedTuple):
    """Columns with a row for each point of the grid, and the points at which a step starts."""

    observations: list[Column]
    actions: list[Column]
    rewards: Array | None
    starts: Array


def resample(
    table: Table,
    labels: Array,
    times: Array,
    observations: Sequence[Column],
    actions: Sequence[Column],
    reward: Column | None,
    options: Options,
) -> Resampled:
    order = in_order(labels, times)
    if len(order) < 2:
        table.require_enough(0, 0)
    grid = _Grid(table, order, labels[order], times[order], options)
    for column in (*observations, *actions, *([] if reward is None else [reward])):
        column.usable(table, order[column.faults[order] != BLANK])
    sampled = [grid.sample(column) for column in observations]
    usable = grid.stretches[grid.rows[1:]] == grid.stretches[grid.rows[:-1]]
    for column in sampled:
        known = (column.faults[:-1] == GOOD) & (column.faults[1:] == GOOD)
        grid.report(column.name, usable & ~known, "starts a step with no reading near one end")
        usable &= known
    averaged = [grid.average(column) for column in actions]
    for column in averaged:
        known = column.faults[:-1] == GOOD
        changes = ", or changes" * _is_switch(column)
        grid.report(column.name, usable & ~known, f"starts a step in which it is unknown{changes}")
        usable &= known
    rewards = None if reward is None else grid.total(reward)
    if rewards is not None:
        usable &= ~np.isnan(rewards[:-1])
    return Resampled(sampled, averaged, rewards, np.flatnonzero(usable))


def _is_switch(column: Column) -> bool:
    return column.choices is not None or column.values.dtype.kind == "b"


class _Grid:
    """Rows on one axis, on which a step is 1 long. Stretches without a gap lie end to end.

    Attributes:
        at: Where each row is.
        stretches: Each row's stretch.
        points: The whole numbers that lie within a stretch.
        rows: The last row at or before each point.
    """

    def __init__(
        self, table: Table, order: Array, labels: Array, times: Array, options: Options
    ) -> None:
        self._table, self._order = table, order
        step = options.resample
        self._reach = (1 + JITTER if options.max_gap is None else options.max_gap / step) + 1e-6
        at = times / step
        at = np.where(np.abs(at - np.rint(at)) < 1e-5, np.rint(at), at)
        same = np.diff(labels) == 0
        gaps = same & (np.diff(at) > self._reach)
        reason = f"is followed by a gap of more than max_gap, {self._reach * step:.4g} s"
        table.note(options.time[0], order[:-1][gaps], reason)
        opens = np.append(True, gaps | ~same)
        self.stretches = np.cumsum(opens) - 1
        first, last = np.ceil(at[opens]), np.floor(at[np.append(opens[1:], True)])
        if (counts := last - first + 1).sum() > MAX_STEPS:
            raise InvalidInput(f"resample would make over the limit of {MAX_STEPS:,} steps")
        counts = counts.astype(np.int64)
        spaced = np.cumsum(counts + 2) - counts
        self.at = at + (spaced - first)[self.stretches]
        self.points = np.arange(counts.sum()) + 2.0 * np.repeat(np.arange(len(counts)) + 1, counts)
        self.rows = np.searchsorted(self.at, self.points, "right") - 1

    def report(self, name: str, steps: Array, reason: str) -> None:
        """Report every row of these steps, so that the share which is left out is true."""
        if steps.any():
            rows = np.isin(np.floor(self.at), self.points[:-1][steps])
            rows[self.rows[:-1][steps]] = True
            remedy = "resample to another step, or raise max_gap"
            self._table.leave_out(name, self._order[rows], reason, remedy)

    def sample(self, column: Column) -> Column:
        """Return the value at each point: between two readings, or for a state the last one."""
        if _is_switch(column):
            values = self._held(column)[self.rows]
        else:
            known, before, after = self._known(column), *self._neighbours(column)
            before, after = before[self.rows], after[np.minimum(self.rows + 1, len(after) - 1)]
            after = np.where(self.at[before] == self.points, before, after)
            width = self.at[after] - self.at[before]
            share = (self.points - self.at[before]) / np.where(width > 0, width, 1)
            values = known[before] + share[:, None] * (known[after] - known[before])
            around = (self.at[before] <= self.points) & (self.points <= self.at[after])
            near = (width <= self._reach) & (self.stretches[before] == self.stretches[after])
            values[~(around & near)] = np.nan
        return _as_column(column, values)

    def average(self, column: Column) -> Column:
        """Return the mean over the step from each point. A state must not change within it."""
        if not len(self.points):
            return _as_column(column, self._known(column)[:0])
        # Each piece is the time for which one row's value holds within one step.
        edges = np.union1d(self.at, np.append(self.points, self.points[-1] + 1))
        edges = edges[(edges >= self.points[0]) & (edges <= self.points[-1] + 1)]
        pieces = self._held(column)[np.searchsorted(self.at, edges[:-1], "right") - 1]
        firsts = np.searchsorted(edges, self.points)
        low, high = np.minimum.reduceat(pieces, firsts), np.maximum.reduceat(pieces, firsts)
        if _is_switch(column):
            return _as_column(column, np.where(low == high, low, np.nan))
        means = np.add.reduceat(pieces * np.diff(edges)[:, None], firsts)
        return _as_column(column, np.clip(means, low, high))

    def total(self, column: Column) -> Array:
        """Return the sum over the step from each point."""
        values = np.where(column.faults[self._order] == BLANK, 0, self._known(column)[:, 0])
        sums = np.bincount(self.at.astype(np.int64), values)
        return np.asarray(sums[self.points.astype(np.int64)])

    def _known(self, column: Column) -> Array:
        return column.known()[self._order].astype(np.float64)

    def _neighbours(self, column: Column) -> tuple[Array, Array]:
        """Return the nearest row that is not blank, at or before each row, and at or after it."""
        written, rows = column.faults[self._order] != BLANK, np.arange(len(self._order))
        before = np.maximum.accumulate(np.where(written, rows, 0))
        return before, np.minimum.accumulate(np.where(written, rows, rows[-1])[::-1])[::-1]

    def _held(self, column: Column) -> Array:
        """Return each row's value, where a blank is the value before it in its stretch."""
        before = self._neighbours(column)[0]
        same = self.stretches[before] == self.stretches
        return np.where(same[:, None], self._known(column)[before], np.nan)


def _as_column(column: Column, values: Array) -> Column:
    faults = np.where(np.isnan(values).any(axis=1), BLANK, GOOD)
    values = np.nan_to_num(values).reshape(len(values), *column.values.shape[1:])
    real = column.values.dtype if column.values.dtype.kind == "f" else np.float64
    return column._replace(
        values=values.astype(np.int64 if _is_switch(column) else real), faults=faults
    )
