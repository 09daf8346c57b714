"""Finding the gaps along each axis, as in "off, or from 6 to 32", which cut a set into pieces."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction
from shieldkit_plugins.solvers.search.boundary import crossing
from shieldkit_plugins.solvers.search.starts import extent

_GRID = np.linspace(0, 1, 17)


class Pieces(NamedTuple):
    """The stretches between each axis's gaps, in order, [R, n, P]. Unused ones are at infinity."""

    low: Array
    high: Array

    def holding(self, points: Array) -> Array:
        """Return the number of the stretch that is nearest to each element, [R, n]."""
        points = points[..., None]
        away = np.maximum(self.low - points, points - self.high)
        nearest: Array = np.where(self.low < np.inf, away, np.inf).argmin(axis=2)
        return nearest


class Scan:
    """The verdicts along every axis through one point of each row.

    Attributes:
        base: That point, [R, n]. It is the action nearest to zero if that is allowed, since limits
            on a total leave the most room there, and otherwise the best action.
        split: The rows in which some axis has a gap.
    """

    def __init__(self, task: Correction, rows: Array, goals: Array) -> None:
        self._task, self._rows, self._goals = task, rows, goals
        size, n = goals.shape
        zero = task.executable(rows, np.zeros_like(goals))
        self.base = np.where(task.allows(rows, zero)[:, None], zero, task.best[rows])
        low, high = (bound[..., None] for bound in extent(task, rows, goals))
        special = np.stack([zero, self.base, goals], axis=2)
        self._values = np.sort(np.concatenate([low + _GRID * (high - low), special], axis=2))
        count = self._values.shape[2]
        points = self._lines(np.arange(size), self._values).reshape(-1, n)
        self._allowed = task.allows(rows.repeat(n * count), points).reshape(size, n, count)
        # A gap opens after an allowed value that has another further on, and closes before one.
        allowed, ends = self._allowed, self._allowed[..., :-1] != self._allowed[..., 1:]
        earlier = np.logical_or.accumulate(allowed, axis=2)[..., :-1]
        later = np.logical_or.accumulate(allowed[..., ::-1], axis=2)[..., ::-1][..., 1:]
        self._edges = ends & earlier & later
        self.split: Array = self._edges.any(axis=(1, 2))

    def pieces(self) -> Pieces:
        """Return the stretches of the rows that are `split`, with their ends found by bisection."""
        task = self._task
        at, axis, place = self._edges.nonzero()
        closes = self._allowed[at, axis, place + 1]
        each = np.arange(len(at))
        inside, outside = self.base[at], self.base[at]
        inside[each, axis] = self._values[at, axis, place + closes]
        outside[each, axis] = self._values[at, axis, place + ~closes]
        rows = self._rows[at]
        ends = task.executable(rows, crossing(task.allows, rows, inside, outside, task.box.unit))
        number = self._edges.cumsum(axis=2)[at, axis, place] // 2
        low = np.full((*self.base.shape, number.max() + 1), np.inf)
        least, most = task.limits(self._rows)
        high = np.repeat(most[..., None], low.shape[2], axis=2)
        low[..., 0] = least
        low[at[closes], axis[closes], number[closes]] = ends[each, axis][closes]
        high[at[~closes], axis[~closes], number[~closes]] = ends[each, axis][~closes]
        return Pieces(low[self.split], high[self.split])

    def inside(self, at: Array) -> Array:
        """Return points that are well inside the rules, from which to see the edge at the best."""
        task, rows, n = self._task, self._rows[at], self.base.shape[1]
        best, allowed = task.best[rows], self._allowed[at]
        along = (self._values[at] * allowed).sum(axis=2) / np.maximum(allowed.sum(axis=2), 1)
        middle = self.base[at] + (along - self.base[at]) / n
        back = best + (best - self._goals[at]) / 2
        choices = np.stack([(middle + back) / 2, back, middle, (middle + best) / 2], axis=1)
        each = rows.repeat(choices.shape[1])
        points = task.executable(each, choices.reshape(-1, n))
        first = task.allows(each, points).reshape(len(rows), -1).argmax(axis=1)
        chosen: Array = points.reshape(choices.shape)[np.arange(len(rows)), first]
        return chosen

    def _lines(self, at: Array, values: Array) -> Array:
        """Return the base with each element in turn set to each of its values, [R, n, count, n]."""
        moved = np.eye(values.shape[1], dtype=bool)[:, None]
        return np.where(moved, values[..., None], self.base[at, None, None])
