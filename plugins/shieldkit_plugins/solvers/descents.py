"""Driving the compiled loop: its memory, its graphs, and the costs that only Python can give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shieldkit import Linearization
from shieldkit.correction.graphs import OfferedGraph
from shieldkit.deadline import COUNTDOWN, time_is_up
from shieldkit.graphs import Graph
from shieldkit.graphs.cases import Cases, cases_of
from shieldkit.graphs.graph import link
from shieldkit.graphs.machine import REPEAT
from shieldkit.graphs.tape import NO_EXTRA, Tape
from shieldkit.spaces import BoxActions, MixedActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.rows import Halfspaces, by_name, side_by_side
from shieldkit_plugins.solvers.sequential import loop
from shieldkit_plugins.solvers.sequential.state import PROGRESS, RUNNING, TOLERANCE, memory_size

#: `linearize(rows, points [b, n])` gives the costs and gradients there, by constraint.
Linearize = Callable[[Array, Array], Mapping[str, Linearization]]

_run: Callable[..., int] = loop.run

_MOST_CUTS = 64
# Under a deadline, the loop returns after this many plans and evaluations of each row, or after
# as many as run this many instructions. A tape with a loop may be of any length.
_SLICE, _INSTRUCTIONS_IN_SLICE = 12, 40_000
_UNTIL_COSTS_ARE_NEEDED = 2**62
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
        program: The tape as `loop.run` takes it.
        slice: How many passes of the loop to make between two looks at the time.
        chooses: Whether some graph has cases.
        linear: Whether all are linear, so that a descent that finds no point proves there is none.
    """

    def __init__(self, graphs: Sequence[Graph], fixed: Array | None, chooses: bool) -> None:
        self.chooses = chooses
        split = [(graph if fixed is None else graph.with_fixed(fixed)).smooth for graph in graphs]
        pieces = [graph for graph, _ in split]
        tape = link(pieces, True) if graphs else Tape(np.zeros(1), np.zeros(1), (0, 0, 0), 0)
        self.program: tuple[Array, ...] = *tape.staged(), tape.registers
        loops = REPEAT in tape.code[1 : 1 + 4 * len(tape) : 4]
        self.slice = 2 if loops else min(_SLICE, 2 + _INSTRUCTIONS_IN_SLICE // (1 + len(tape)))
        self.equal = [graph.equality for graph in pieces for _ in range(graph.count)]
        self.linear = all(graph.linear.all() for graph in pieces)
        self.counts = [graph.count for graph in graphs]
        origins = [origin for _, origin in split]
        self._firsts = [
            i == 0 or at != each[i - 1] for each in origins for i, at in enumerate(each)
        ]
        self._split = not all(self._firsts)
        self._folds: dict[tuple[int, int], Array] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.program = tuple(map(np.copy, self.program))  # those in shared memory are read-only

    def folded(self, prices: Array, m: int) -> Array:
        """Add up the multipliers of each cost's pieces, which follow the first `m`."""
        if not self._split:
            return prices
        if (starts := self._folds.get(key := (m, prices.shape[1]))) is None:
            firsts = np.ones(prices.shape[1], bool)
            firsts[m : m + len(self._firsts)] = self._firsts
            starts = firsts.nonzero()[0]
            self._folds = {key: starts}
        return np.add.reduceat(prices, starts, axis=1)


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
        self._whole = box.whole if isinstance(box, MixedActions) else np.zeros(n, bool)
        self._cases: dict[Graph, Cases | None] = {}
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
            chooses = any(map(self.cases, graphs))
            linked = self._linked[graphs] = Linked(graphs, self._fixed, chooses)
        return linked

    def cases(self, graph: Graph) -> Cases | None:
        if graph not in self._cases:
            if len(self._cases) >= _MOST_KEPT:
                self._cases.clear()
            self._cases[graph] = cases_of(graph, self._whole)
        return self._cases[graph]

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
        linked, observations, extras = self.prepared(graphs)
        counts, kinds = list(zip(graphs, linked.counts, strict=True)), linked.equal
        status, own = np.empty(size, np.int8), []
        given: Mapping[str, Linearization] = {}
        if linearize is None:
            points = np.empty((size, n))
        else:
            if m or metric is not None:
                points = self.run(programmes, starts, {}).points
            else:
                points = self.representable(np.minimum(np.maximum(starts, low), high))
            given = linearize(live := np.arange(size), points)
            own = [(name, each.costs.shape[1]) for name, each in given.items()]
            counts += own
            kinds = kinds + [e.equality for e in given.values() for _ in range(e.costs.shape[1])]
        asks = len(kinds) > len(linked.equal)
        if not asks and (COUNTDOWN.get() is None or linked.linear):
            read = observations, extras
            _, prices = self.finish(linked, *programmes, *read, starts, points, status)
            return Reached(points, status, prices, counts)
        prices = np.empty((size, m + len(kinds) + n))
        weights = self._identity if metric is None else metric
        fixed: tuple[Any, ...] = targets, starts, low, high, self._units, weights, normals, offsets
        fixed += *linked.program, observations, extras
        rest: tuple[Any, ...] = *self._memory(kinds, m, n, size), points, prices, status
        rest += metric is not None, self._single
        costs, passes = self._no_costs, _UNTIL_COSTS_ARE_NEEDED if asks else linked.slice
        while True:
            costs = _joined(given, own) if asks else costs
            if _run(*fixed, *costs, *rest, passes) != RUNNING:
                break
            if time_is_up():
                _run(*fixed, *costs, *rest, loop.STOP)
                break
            if linearize is not None and asks:
                live = (status == RUNNING).nonzero()[0] if size > 1 else live
                given = linearize(live, points.take(live, axis=0))
        return Reached(points, status, linked.folded(prices, m), counts)

    def prepared(self, graphs: Mapping[str, OfferedGraph]) -> tuple[Linked, Array, Array]:
        """Return the graphs on one tape, and its observations and extras."""
        key: tuple[Graph, ...] = ()
        observations = extras = NO_EXTRA
        for graph, observations, extra, _ in graphs.values():  # noqa: B007 (all read the same)
            key += (graph,)
            extras = extra if extras is NO_EXTRA else side_by_side([extras, extra])
        return self._linked.get(key) or self.linked(key), observations, extras

    def finish(
        self,
        linked: Linked,
        targets: Array,
        low: Array,
        high: Array,
        halfspaces: Halfspaces,
        metric: Array | None,
        observations: Array,
        extras: Array,
        starts: Array,
        points: Array,
        status: Array,
    ) -> tuple[int, Array]:
        """Fill `points` and `status` in one call. Return the least status, and the multipliers."""
        (size, n), (normals, offsets) = targets.shape, halfspaces
        m = offsets.shape[1]
        # Nothing lets go of the interpreter's lock in this call, so threads may share its memory.
        if (shared := self._memories.get((linked, m))) is None:
            if len(self._memories) >= _MOST_KEPT:
                self._memories.clear()
            shared = self._memories[linked, m] = self._memory(linked.equal, m, n, 2)
        prices = np.empty((size, m + len(linked.equal) + n))
        weights = self._identity if metric is None else metric
        least = _run(
            targets, starts, low, high, self._units, weights, normals, offsets, *linked.program,
            observations, extras, *self._no_costs, *shared, points, prices, status,
            metric is not None, self._single, loop.TO_THE_END,
        )  # fmt: skip
        return least, linked.folded(prices, m)

    def representable(self, points: Array) -> Array:
        """Return the nearest points that the action's dtype can hold, in float64."""
        if self._single:
            points = np.minimum(np.maximum(points, -_LARGEST), _LARGEST)
            return points.astype(np.float32).astype(np.float64)
        return np.minimum(np.maximum(points, -1e100), 1e100)

    def nudged(self, points: Array, targets: Array, low: Array, high: Array) -> Array:
        """Move each element that was corrected a hair further, within the bounds.

        A function that works in float32 may be that far off its graph.
        """
        asked = self.representable(np.minimum(np.maximum(targets, low), high))
        hair = TOLERANCE * np.maximum(np.abs(points), self._units[0]) * np.sign(points - asked)
        return self.representable(np.minimum(np.maximum(points + hair, low), high))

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
