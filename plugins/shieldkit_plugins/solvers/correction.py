"""Blocked rows as a solver works on them: what it may ask, and the best action verified so far."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from shieldkit import Linearization, Problem, time_is_up
from shieldkit.correction.graphs import OfferedGraph
from shieldkit.correction.masks import all_hold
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


def _in_time(shares: list[slice]) -> Iterator[slice]:
    for share in shares:
        stop_if_late()
        yield share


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
        points = np.minimum(np.maximum(points, of_rows(self.low, rows)), of_rows(self.high, rows))
        points = self.descents.representable(points)
        return self.box.settle(points, None)[0] if self.box.mixed else points

    def costs(self, rows: Array, points: Array) -> dict[str, Array]:
        """Return the real worst costs of executable points."""
        actions = points.reshape(-1, *self.box.shape)
        if len(shares := self._shares(rows)) == 1:
            return self.problem.take(rows).costs(actions)
        parts = [self.costs(rows[at], points[at]) for at in _in_time(shares)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def allows(self, rows: Array, points: Array, smooth: bool = True) -> Array:
        """Return where the yes/no rules hold, and with `smooth` the other nonlinear ones too."""
        costs = self.costs(rows, self.executable(rows, points))
        asked = (n for n in costs if n not in self.linear and (smooth or n not in self.smooth))
        return all_hold([costs[name] for name in asked], rows.shape)

    def accepts(self, rows: Array, points: Array) -> Array:
        """Return where every constraint holds."""
        actions = self.executable(rows, points).reshape(-1, *self.box.shape)
        return self.problem.take(rows).is_safe(actions)

    def offer(self, rows: Array, points: Array) -> Array:
        """Verify points, keep each row's nearest if it is the best so far, and say which hold."""
        if not len(rows):
            return np.zeros(0, bool)
        if len(shares := self._shares(rows)) > 1:
            return np.concatenate([self.offer(rows[at], points[at]) for at in _in_time(shares)])
        points = self.executable(rows, points)
        safe = self.problem.take(rows).is_safe(points.reshape(-1, *self.box.shape))
        if len(at := safe.nonzero()[0]):
            if len(at) > 1:
                at = at[least_by_row(rows[at], self.distances(rows[at], points[at]))]
            self._keep(rows[at], points[at])
        return safe

    def _keep(self, rows: Array, points: Array) -> None:
        """Take one verified point for each of these rows, where it is the best so far."""
        if np.count_nonzero(found := self.found[rows]):
            better = ~found | self.nearer(rows, points)
            rows, points = rows[better], points[better]
        self.best[rows], self.found[rows] = points, True

    def _shares(self, rows: Array) -> list[slice]:
        """Under a deadline, the real functions get a few points at a time."""
        most = _POINTS_AT_ONCE * len(self.targets)
        if len(rows) <= most or COUNTDOWN.get() is None:
            return [slice(None)]
        return [slice(start, start + most) for start in range(0, len(rows), most)]

    def nearer(self, rows: Array, points: Array, share: float = 0.0) -> Array:
        """Return which points are nearer than the best, by this share of its squared distance."""
        best, targets = self.best.take(rows, axis=0), self.targets.take(rows, axis=0)
        gain = self._inner(rows, best - points, best + points - 2 * targets)
        return gain > (share * self._inner(rows, best - targets, best - targets) if share else 0.0)

    def distances(self, rows: Array, points: Array) -> Array:
        """Return the squared distances, up to a term that is the same throughout a row."""
        # Expanded, since subtracting a huge target would round the points' differences away.
        return self._inner(rows, points, points - 2 * self.targets.take(rows, axis=0))

    def _inner(self, rows: Array, x: Array, y: Array) -> Array:
        if self.metric is not None:
            x = np.einsum("bij,bj->bi", self.metric[rows], x)
        products: Array = np.add.reduce(x * y, axis=1)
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
    ordered, first = rows[order], np.ones(len(rows), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return order[first]
