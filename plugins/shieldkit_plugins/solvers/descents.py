"""Driving the compiled loop: its memory, its graphs, and the costs that only Python can give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shieldkit import Linearization
from shieldkit.correction.graphs import OfferedGraph
from shieldkit.graphs import Graph
from shieldkit.graphs.graph import link
from shieldkit.graphs.tape import NO_EXTRA, Tape
from shieldkit.spaces import BoxActions, MixedActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.rows import Halfspaces, by_name, side_by_side
from shieldkit_plugins.solvers.sequential import loop
from shieldkit_plugins.solvers.sequential.state import PROGRESS, RUNNING, memory_size

#: `linearize(rows, points [b, n])` gives the costs and gradients there, by constraint.
Linearize = Callable[[Array, Array], Mapping[str, Linearization]]

_MOST_CUTS = 16
_LARGEST = float(np.finfo(np.float32).max)
# Retracing makes new graphs, and a search adds rows, so what is kept for the old must be dropped.
_MOST_KEPT = 32


class Programmes(NamedTuple):
    """B problems: the point nearest to each target, within bounds and half-spaces.

    Attributes:
        targets: [B, n]. All arrays are float64, in C order.
        low, high: [B or 1, n], with values of the action's dtype.
        metric: [B or 1, n, n], or None for the identity.
    """

    targets: Array
    low: Array
    high: Array
    halfspaces: Halfspaces
    metric: Array | None


class Reached(NamedTuple):
    """Where descents ended.

    Attributes:
        points: [B, n], in float64 and with values of the action's dtype.
        status: [B], as in `sequential.state`.
        prices: The multipliers of the half-spaces, then of the `counts`, then of the bounds.
        counts: The name of each constraint that is not linear, and how many costs it has.
    """

    points: Array
    status: Array
    prices: Array
    counts: Sequence[tuple[str, int]]

    def multipliers(self, linear: Sequence[tuple[str, int]], limit: str) -> dict[str, Array]:
        return by_name(self.prices, [*linear, *self.counts], limit)


class Linked:
    """The smooth pieces of several graphs, on one tape.

    Attributes:
        equal: Which pieces are equalities.
        linear: Whether all are linear, so that a descent that finds no point proves there is none.
    """

    def __init__(self, graphs: Sequence[Graph], fixed: Array | None) -> None:
        split = [(graph if fixed is None else graph.with_fixed(fixed)).smooth for graph in graphs]
        pieces = [graph for graph, _ in split]
        self.tape = link(pieces, True) if graphs else Tape(np.zeros(1), np.zeros(1), (0, 0, 0), 0)
        self.equal = [graph.equality for graph in pieces for _ in range(graph.count)]
        self.linear = all(graph.linear.all() for graph in pieces)
        self.counts = [graph.count for graph in graphs]
        origins = [origin for _, origin in split]
        self._firsts = [
            i == 0 or at != each[i - 1] for each in origins for i, at in enumerate(each)
        ]
        self._split = not all(self._firsts)

    def folded(self, prices: Array, m: int) -> Array:
        """Add up the multipliers of each cost's pieces, which follow the first `m`."""
        if not self._split:
            return prices
        firsts = np.ones(prices.shape[1], bool)
        firsts[m : m + len(self._firsts)] = self._firsts
        return np.add.reduceat(prices, firsts.nonzero()[0], axis=1)


class Descents:
    """Runs descents in one action space. It keeps nothing that could change a later answer."""

    def __init__(self, box: BoxActions) -> None:
        n = box.size
        self._fixed = box.switches if isinstance(box, MixedActions) and box.switches.any() else None
        self.dtype = box.precision if isinstance(box, MixedActions) else box.dtype
        self._single = bool(self.dtype == np.float32)
        self._units = np.maximum([box.unit, box.typical], 1e-300)
        self._identity = np.eye(n)[None]
        self._cuts = min(n + 1, _MOST_CUTS)
        self._no_costs = np.empty((0, 0)), np.empty((0, 0, n))
        self._linked: dict[tuple[Graph, ...], Linked] = {}
        self._memories: dict[tuple[Linked, int], tuple[Array, ...]] = {}
        loop.warm()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_memories": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        loop.warm()

    def linked(self, graphs: tuple[Graph, ...]) -> Linked:
        if (linked := self._linked.get(graphs)) is None:
            if len(self._linked) >= _MOST_KEPT:
                self._linked.clear()
            linked = self._linked[graphs] = Linked(graphs, self._fixed)
        return linked

    def run(
        self,
        programmes: Programmes,
        starts: Array,
        graphs: Mapping[str, OfferedGraph],
        linearize: Linearize | None = None,
    ) -> Reached:
        """Descend from the `starts` [B, n], under the `graphs` and the costs of `linearize`."""
        targets, low, high, (normals, offsets), metric = programmes
        (size, n), m = targets.shape, offsets.shape[1]
        key: tuple[Graph, ...] = ()
        observations = extras = NO_EXTRA
        for graph, observations, extra, _ in graphs.values():  # noqa: B007 (all read the same)
            key += (graph,)
            extras = extra if extras is NO_EXTRA else side_by_side([extras, extra])
        linked = self._linked.get(key) or self.linked(key)
        tape, counts = linked.tape, list(zip(graphs, linked.counts, strict=True))
        status, flags = np.zeros(size, np.int8), (metric is not None, self._single)
        weights = self._identity if metric is None else metric
        fixed: tuple[Any, ...] = targets, starts, low, high, self._units, weights, normals, offsets
        fixed += tape.code, tape.registers, observations, extras
        run: Callable[..., int] = loop.run
        if linearize is not None:
            if m or metric is not None:
                points = self.run(programmes, starts, {}).points
            else:
                points = self.representable(np.minimum(np.maximum(starts, low), high))
            live = np.arange(size)
            given = linearize(live, points)
            own = [(name, each.costs.shape[1]) for name, each in given.items()]
            counts += own
            if kinds := [e.equality for e in given.values() for _ in range(e.costs.shape[1])]:
                memory = self._memory(linked.equal + kinds, m, n, size)
                prices = np.empty((size, m + len(linked.equal) + len(kinds) + n))
                rest = *memory, points, prices, status, *flags
                while running := run(*fixed, *_joined(given, own), *rest):
                    if running < len(live):
                        live = (status == RUNNING).nonzero()[0]
                    given = linearize(live, points.take(live, axis=0))
                return Reached(points, status, linked.folded(prices, m), counts)
        # Nothing lets go of the interpreter's lock in this call, so threads may share its memory.
        if (shared := self._memories.get((linked, m))) is None:
            if len(self._memories) >= _MOST_KEPT:
                self._memories.clear()
            shared = self._memories[linked, m] = self._no_costs + self._memory(
                linked.equal, m, n, 2
            )
        points, prices = np.empty((size, n)), np.empty((size, m + len(linked.equal) + n))
        run(*fixed, *shared, points, prices, status, *flags)
        return Reached(points, status, linked.folded(prices, m), counts)

    def representable(self, points: Array) -> Array:
        """Return the nearest points that the action's dtype can hold, in float64."""
        if self._single:
            points = np.minimum(np.maximum(points, -_LARGEST), _LARGEST)
            return points.astype(np.float32).astype(np.float64)
        return np.minimum(np.maximum(points, -1e100), 1e100)

    def _memory(self, kinds: list[bool], m: int, n: int, size: int) -> tuple[Array, Array, Array]:
        equal = np.array([False] * m + kinds + [False] * self._cuts)
        numbers = memory_size(m, len(kinds), self._cuts, n)
        return equal, np.zeros(size, PROGRESS), np.empty((size, numbers))


def _joined(given: Mapping[str, Linearization], counts: list[tuple[str, int]]) -> Halfspaces:
    """Return all the costs and gradients, with as many for each constraint as at first."""
    if len(counts) == 1:  # the usual case, without the cost of lists
        values, slopes, _ = given[counts[0][0]]
        if values.shape[1] == counts[0][1]:
            return np.ascontiguousarray(values), np.ascontiguousarray(slopes)
    costs, gradients = [], []
    for name, count in counts:
        values, slopes, _ = given[name]
        if (missing := count - values.shape[1]) > 0:
            values = np.pad(values, [(0, 0), (0, missing)], constant_values=-np.inf)
            slopes = np.pad(slopes, [(0, 0), (0, missing), (0, 0)])
        elif missing:  # the worst of the last ones stands for them all
            order = np.tile(np.arange(count), (len(values), 1))
            order[:, -1:] += values[:, max(count - 1, 0) :].argmax(axis=1)[:, None]
            values = np.take_along_axis(values, order, 1)
            slopes = np.take_along_axis(slopes, order[..., None], 1)
        costs.append(values)
        gradients.append(slopes)
    return side_by_side(costs), side_by_side(gradients)
