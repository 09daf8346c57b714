"""The nearest action whose integer `Box` elements are whole, once the switches are settled.

Branch and bound on half-spaces finds it, and each point is put to the real constraints. Those that
are not known to be linear are linearised, again wherever the last planes prove wrong. If any turns
out curved, or says only yes or no, the whole points round the proposal are also tried one by one,
and a safe action that is further off is moved along the edge of the safe set.
"""

from __future__ import annotations

import math
from itertools import combinations, product

import numpy as np

from shieldkit import Problem, time_is_up
from shieldkit.deadline import was_cut
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.mixed.branching import whole_points
from shieldkit_plugins.solvers.mixed.distance import distances
from shieldkit_plugins.solvers.mixed.pieces import Pieces
from shieldkit_plugins.solvers.mixed.real_numbers import RealNumbers
from shieldkit_plugins.solvers.quadratic.batch import warm

#: The most whole points that are tried one by one, without real numbers to solve for and with.
MAX_TRIED, MAX_TRIED_WITH_REALS = 2**12, 2**8
_LINEARIZATIONS = 24
_REJECTIONS = 32  # of points that the planes allow, before they are taken to miss something
_SAMPLES, _FAR_SEEDS = 64, 3
_FEW_BITS = 8
_AXES = 16  # the most that are moved one or two at a time

Planes = tuple[Array, Array]


class WholeNumbers:
    """Solves for all the numbers of an action that has whole ones, row by row."""

    def __init__(
        self, space: MixedActions, reals: RealNumbers, pieces: Pieces, ungraded: set[str]
    ) -> None:
        self.space, self.reals, self.pieces, self.ungraded = space, reals, pieces, ungraded
        self.columns = np.flatnonzero(space.whole & ~space.switches)
        self.trades = _trades(min(len(self.columns), _AXES))
        warm(np.float64)

    def nearest(self, problem: Problem, actions: Array) -> tuple[Array, Array]:
        """Return flat actions [B, n] with their numbers solved for, and which are safe."""
        warm(np.float64)  # at once, unless this copy was unpickled in a new process
        best, found = actions.copy(), np.zeros(len(actions), bool)
        for row, start in enumerate(actions):
            if row and time_is_up():
                break
            search = _Search(self, problem.take(np.array([row])), start)
            if not (search.by_planes() or time_is_up()):
                search.one_by_one()
                search.from_afar()
                search.along_the_edge()
            if search.action is not None:
                best[row], found[row] = search.action, True
        return best, found


class _Search:
    """One row under one combination of switches, and the best safe `action` so far."""

    def __init__(self, solver: WholeNumbers, problem: Problem, start: Array) -> None:
        self.solver, self.space, self.problem, self.start = solver, solver.space, problem, start
        self.action: Array | None = None
        self.distance = math.inf
        self.exhaustive = False
        space = self.space
        self.bounds = (
            np.where(space.switches, start, space.low),
            np.where(space.switches, start, space.high),
        )

    def by_planes(self) -> bool:
        """Search by branch and bound. Return whether that settles it: all behaved as planes."""
        exact, covered = self.solver.pieces.planes(self.problem, self.start)
        all_graded = self.solver.ungraded <= covered
        cuts = [self._linearized(self.start, covered)]
        target = np.where(self.space.switches, self.start, self.problem.proposals[0])
        for _ in range(_LINEARIZATIONS):
            planes = self._loosened(_joined([exact, *cuts]))
            metric, rejections, seen = self.problem.metric, 0, False
            points = whole_points(
                *planes, self.bounds, self.solver.columns, target, metric, self._distance
            )
            for bound, point in points:
                if bound >= self.distance - 1e-12 * abs(self.distance):
                    return len(cuts) == 1 and all_graded
                point = self.space.settle_one(point, None)[0]
                self._try(point[None])
                if time_is_up():
                    return False
                there, seen = self._linearized(point, covered), True
                if not any(_alike(there, cut) for cut in cuts):
                    cuts.append(there)
                    break
                if (rejections := rejections + 1) > _REJECTIONS:
                    return False
            else:
                if len(cuts) > 1 or was_cut():
                    return False
                if seen:
                    return self.action is not None and all_graded
                return not len(cuts[0][1]) or self._flat_all_over(cuts[0], covered)
        return False

    def _flat_all_over(self, planes: Planes, covered: set[str]) -> bool:
        """Return whether planes that leave nothing are to be believed, as they hold afar too."""
        space = self.space
        if space.whole.all() and np.log2(self.bounds[1] - self.bounds[0] + 1).sum() <= _FEW_BITS:
            return False  # so few points are quickly tried
        far = self._settled(self._seeds()[:_FAR_SEEDS])
        return all(_alike(self._linearized(point, covered), planes) for point in far)

    def one_by_one(self) -> None:
        """Try the whole points round the proposal, nearest first, until none left can be nearer."""
        space, columns = self.space, self.solver.columns
        pure, plain = space.whole.all(), self.problem.metric is None
        most = MAX_TRIED if pure else MAX_TRIED_WITH_REALS
        centre, low, high = self.start[columns], space.low[columns], space.high[columns]
        needed = (high - low).max()
        if plain and self.action is not None:
            needed = min(needed, math.floor(math.sqrt(max(self.distance, 0.0)) + 0.5))
        reach = needed
        while True:
            first, last = np.maximum(centre - reach, low), np.minimum(centre + reach, high)
            if np.log2(last - first + 1).sum() <= math.log2(4 * most):
                break
            reach = reach * 7 // 8
        free = first < last
        points = np.tile(self.start, (int(np.prod(last - first + 1)), 1))
        grid = np.indices((last - first + 1)[free].astype(int)).reshape(free.sum(), len(points))
        points[:, columns[free]] = first[free] + grid.T
        # With a metric that couples them, moving the real numbers may bring a point nearer.
        near = np.where(space.whole, points, self.problem.proposals.clip(space.low, space.high))
        least = distances(self.problem, space, near)
        order = np.argsort(least, kind="stable")
        done = 0
        while len(some := order[done : min(2 * done + 8, most)]) and not time_is_up():
            done += len(some)
            if (plain or pure) and not len(some := some[least[some] < self.distance]):
                done = len(order)
                break
            self._try(points[some])
        self.exhaustive = reach == needed and done == len(order)

    def from_afar(self) -> None:
        """Start from any safe action that can be found, and bisect toward the proposal."""
        if self.exhaustive or time_is_up():
            return
        space, start = self.space, self.start
        if self.action is None:
            seeds = np.vstack([*self.problem.safe_actions(), space.neutral(), self._seeds()])
            self._try(self._settled(seeds[np.isfinite(seeds).all(axis=1)]))
        everything = np.ones(space.size, bool)
        for moved in (
            everything,
            *(np.arange(space.size) == c for c in self.solver.columns[:_AXES]),
        ):
            if self.action is None or time_is_up():
                return
            blocked = np.where(moved, start, self.action)
            self._try(blocked[None])
            while np.abs(blocked - self.action)[self.solver.columns].max() > 1 and not time_is_up():
                middle = self._settled((self.action / 2 + blocked / 2)[None])
                if not self._try(middle):
                    blocked = middle[0]

    def along_the_edge(self) -> None:
        """Give some of one number for some of another while that leads nearer, in halving steps."""
        if self.exhaustive or self.action is None:
            return
        space, trades = self.space, self.solver.trades
        left = MAX_TRIED if space.whole.all() else MAX_TRIED_WITH_REALS
        stride = np.abs(self.start - self.action)[self.solver.columns].max() // 4 + 1
        while stride and left and len(trades) and not time_is_up():
            points = np.tile(self.action, (len(trades), 1))
            points[:, self.solver.columns[:_AXES]] += stride * trades
            points = self._settled(points)
            points = points[distances(self.problem, space, points) < self.distance][:left]
            left -= len(points)
            if not (len(points) and self._try(points)):
                stride //= 2

    def _seeds(self) -> Array:
        """Return two corners and a spread: the same every time, so that a decision replays."""
        space, reach = self.space, 2 * np.maximum(np.abs(self.start), 1e3)
        low, high = np.maximum(space.low, -reach), np.minimum(space.high, reach)
        spread = low + (high - low) * np.random.default_rng(0).random((_SAMPLES, space.size))
        return np.vstack([low, high, spread])

    def _try(self, points: Array) -> bool:
        """Solve the real numbers of whole points. Return whether one became the best so far."""
        each = self.problem.take(np.zeros(len(points), int))
        actions, found = self.solver.reals.nearest(each, points)
        far = np.where(found, distances(self.problem, self.space, actions), np.inf)
        if not far.min() < self.distance:
            return False
        self.action, self.distance = actions[far.argmin()], far.min()
        return True

    def _settled(self, points: Array) -> Array:
        return self.space.settle(np.where(self.space.switches, self.start, points), None)[0]

    def _distance(self, point: Array) -> float:
        distance: float = distances(self.problem, self.space, point).item()
        return distance

    def _linearized(self, point: Array, covered: set[str]) -> Planes:
        """Return the planes at a point of the graded constraints that are not known exactly."""
        planes = [(np.empty((0, self.space.size)), np.empty(0))]
        for costs, gradients, equality in self.problem.linearize(point[None], covered).values():
            normals = np.where(self.space.switches, 0.0, gradients[0])
            offsets = normals @ point - costs[0]
            planes += [(normals, offsets), *[(-normals, -offsets)] * equality]
        normals, offsets = _joined(planes)
        known = np.isfinite(offsets) & np.isfinite(normals).all(axis=1)
        return normals[known], offsets[known]

    def _loosened(self, planes: Planes) -> Planes:
        """Leave room for rounding, so that only the constraints themselves judge a close call."""
        normals, offsets = planes
        share = 1e-13 if self.space.whole.all() else 1e-10
        sizes = np.abs(normals) @ np.maximum(np.abs(self.start), 1.0) + np.abs(offsets)
        return normals, offsets + share * np.where(np.isfinite(sizes), sizes, 0.0)


def _trades(size: int) -> Array:
    """Return each way to move two of so many elements by a few units, [count, size]."""
    amounts = [(x, y) for x, y in product(range(-3, 4), repeat=2) if math.gcd(x, y) == 1]
    pairs = list(combinations(range(size), 2))
    trades = np.zeros((len(pairs), len(amounts), size))
    for trade, pair in zip(trades, pairs, strict=True):
        trade[:, pair] = amounts
    return np.unique(trades.reshape(-1, size), axis=0)


def _joined(planes: list[Planes]) -> Planes:
    return np.vstack([normals for normals, _ in planes]), np.hstack([h for _, h in planes])


def _alike(first: Planes, second: Planes) -> bool:
    if first[0].shape != second[0].shape:
        return False
    one, other = (np.column_stack(planes) for planes in (first, second))
    return bool((np.abs(one - other) <= 1e-7 * np.abs(one).sum(axis=1, keepdims=True)).all())
