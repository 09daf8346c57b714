"""Blocked rows as a solver works on them: what it may ask, and the best action verified so far."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from shieldkit import Linearization, Problem, time_is_up
from shieldkit.correction.graphs import OfferedGraph
from shieldkit.deadline import COUNTDOWN
from shieldkit.graphs.cases import Cases
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.descents import Descents, Programmes, Reached
from shieldkit_plugins.solvers.rows import Halfspaces, of_rows, stacked

_POINTS_AT_ONCE = 12  # for each row


class OutOfTime(Exception):
    """Ends a search wherever it is. What it has found so far is in `Correction.best`."""


def stop_if_late() -> None:
    if time_is_up():
        raise OutOfTime


class Correction:
    """B blocked rows. Methods take `rows`, which may repeat, and a flat point for each of them.

    Attributes:
        graphs: Those that guide the descents. Other graded costs are linearised in Python.
        chosen: The graphs that make choices, graded or not, with their cases.
        smooth: The names of the graded constraints that are not linear.
        best, found: The nearest action that the real functions have accepted, [B, n], and which
            rows have one. A search that is stopped at any moment may release these.
    """

    def __init__(
        self,
        problem: Problem,
        box: BoxActions,
        descents: Descents,
        smooth: frozenset[str],
        limits: tuple[Array, Array],
    ) -> None:
        self.problem, self.box, self.descents, self.smooth = problem, box, descents, smooth
        self.low, self.high = limits
        self.targets = problem.proposals.reshape(len(problem), -1).astype(np.float64)
        self.linear = problem.halfspaces()
        self.halfspaces = stacked(self.linear.values(), box.size)
        self.metric = None if problem.metric is None else np.ascontiguousarray(problem.metric)
        self.graphs: dict[str, OfferedGraph] = {}
        self.chosen: dict[str, tuple[OfferedGraph, Cases]] = {}
        self.best, self.found = np.zeros_like(self.targets), np.zeros(len(problem), bool)

    def limits(self, rows: Array) -> tuple[Array, Array]:
        """Return these rows' bounds, each [R, n]."""
        return self.low[rows % len(self.low)], self.high[rows % len(self.high)]

    def descend(
        self,
        rows: Array | None,
        starts: Array,
        limits: tuple[Array, Array] | None = None,
        cuts: Halfspaces | None = None,
        *,
        targets: Array | None = None,
        cases: Mapping[str, OfferedGraph] | None = None,
    ) -> Reached:
        """Descend in these rows or in all, perhaps with other bounds, half-spaces or targets.

        The graphs in `cases` take the place of those constraints' own.
        """
        if rows is not None:  # the first descent is always begun
            stop_if_late()
        programmes, graphs = self._programmes(rows), {**self._graphs(rows), **(cases or {})}
        problem = self.problem if rows is None else self.problem.take(rows)
        if limits is not None:
            programmes = programmes._replace(low=limits[0], high=limits[1])
        if targets is not None:
            programmes = programmes._replace(targets=targets)
        if cuts is not None:
            both = stacked([programmes.halfspaces, cuts], self.box.size)
            programmes = programmes._replace(halfspaces=both)

        within = programmes.low, programmes.high

        def linearize(live: Array, points: Array) -> dict[str, Linearization]:
            if len(live) == len(starts):
                return problem.linearize(points, graphs, within)
            theirs = of_rows(within[0], live), of_rows(within[1], live)
            return problem.take(live).linearize(points, graphs, theirs)

        untraced = not self.smooth <= graphs.keys()
        return self.descents.run(programmes, starts, graphs, linearize if untraced else None)

    def projected(self, rows: Array, points: Array) -> Array:
        """Return the nearest points that meet the bounds and the linear constraints."""
        stop_if_late()
        programmes = self._programmes(rows)._replace(targets=points)
        graphs = self._graphs(rows) if self.graphs_are_linear() else {}
        return self.descents.run(programmes, points, graphs).points

    def graphs_are_linear(self) -> bool:
        """Return whether they are half-spaces, which `a / x` is not where x is zero."""
        offers = self.graphs.values()
        return self.descents.linked(tuple(offer.graph for offer in offers)).linear and all(
            (graph.costs(observed, extras, self.targets) < np.inf).all()
            for graph, observed, extras, _ in offers
        )

    def executable(self, rows: Array, points: Array) -> Array:
        """Return the points within their bounds, as they would be executed."""
        points = np.clip(points, of_rows(self.low, rows), of_rows(self.high, rows))
        points = self.descents.representable(points)
        return self.box.settle(points, None)[0] if self.box.mixed else points

    def costs(self, rows: Array, points: Array) -> dict[str, Array]:
        """Return the real worst costs of executable points."""
        actions = points.reshape(-1, *self.box.shape)
        parts = [self.problem.take(rows[at]).costs(actions[at]) for at in self._shares(rows)]
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def allows(self, rows: Array, points: Array, smooth: bool = True) -> Array:
        """Return where the yes/no rules hold, and with `smooth` the other nonlinear ones too."""
        allowed = np.ones(len(rows), bool)
        for name, cost in self.costs(rows, self.executable(rows, points)).items():
            if name not in self.linear and (smooth or name not in self.smooth):
                allowed &= cost <= 0
        return allowed

    def accepts(self, rows: Array, points: Array) -> Array:
        """Return where every constraint holds."""
        actions = self.executable(rows, points).reshape(-1, *self.box.shape)
        return self.problem.take(rows).is_safe(actions)

    def offer(self, rows: Array, points: Array) -> Array:
        """Verify points, keep each row's nearest if it is the best so far, and say which hold."""
        if not len(rows):
            return np.zeros(0, bool)
        return np.concatenate([self._offer(rows[at], points[at]) for at in self._shares(rows)])

    def _shares(self, rows: Array) -> Iterator[slice]:
        """Under a deadline, the real functions get a few points at a time."""
        most = _POINTS_AT_ONCE * len(self.problem)
        if COUNTDOWN.get() is None or len(rows) <= most:
            yield slice(None)
            return
        for start in range(0, len(rows), most):
            stop_if_late()
            yield slice(start, start + most)

    def _offer(self, rows: Array, points: Array) -> Array:
        if (safe := self.accepts(rows, points)).any():
            rows, points = rows[safe], self.executable(rows[safe], points[safe])
            at = least_by_row(rows, self.distances(rows, points))
            rows, points = rows[at], points[at]
            better = ~self.found[rows] | self.nearer(rows, points)
            self.best[rows[better]], self.found[rows] = points[better], True
        return safe

    def nearer(self, rows: Array, points: Array, share: float = 0.0) -> Array:
        """Return which points are nearer than the best, by this share of its squared distance."""
        best, targets = self.best[rows], self.targets[rows]
        gain = self._inner(rows, best - points, best + points - 2 * targets)
        return gain > (share * self._inner(rows, best - targets, best - targets) if share else 0.0)

    def distances(self, rows: Array, points: Array) -> Array:
        """Return the squared distances, up to a term that is the same throughout a row."""
        # Expanded, since subtracting a huge target would round the points' differences away.
        return np.nan_to_num(self._inner(rows, points, points - 2 * self.targets[rows]))

    def _inner(self, rows: Array, x: Array, y: Array) -> Array:
        if self.metric is not None:
            x = np.einsum("bij,bj->bi", self.metric[rows], x)
        products: Array = np.einsum("bi,bi->b", x, y)
        return products

    def _graphs(self, rows: Array | None) -> Mapping[str, OfferedGraph]:
        if rows is None:
            return self.graphs
        return {
            name: OfferedGraph(graph, of_rows(observed, rows), of_rows(extras, rows), defines)
            for name, (graph, observed, extras, defines) in self.graphs.items()
        }

    def _programmes(self, rows: Array | None) -> Programmes:
        if rows is None:
            return Programmes(self.targets, self.low, self.high, self.halfspaces, self.metric)
        low, high, normals, offsets = (
            of_rows(array, rows) for array in (self.low, self.high, *self.halfspaces)
        )
        metric = None if self.metric is None else self.metric[rows]
        return Programmes(self.targets[rows], low, high, (normals, offsets), metric)


def least_by_row(rows: Array, values: Array) -> Array:
    """Return the position of the least value of each row that occurs. The first wins a tie."""
    order = np.lexsort((values, rows))
    firsts: Array = order[np.unique(rows[order], return_index=True)[1]]
    return firsts
