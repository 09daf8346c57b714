"""The nearest real numbers, once the switches and the whole numbers are settled."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from shieldkit import Constraint, Problem
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array

_WHOLE_IN_FLOAT32 = 2**24


class RealNumbers:
    """Solves for the elements of float `Box` parts, as `Lagrangian` does for a whole action."""

    def __init__(self, space: MixedActions, constraints: Sequence[Constraint]) -> None:
        self._space = space
        large = np.fmax(-space.low, space.high) > _WHOLE_IN_FLOAT32
        # The solver rounds all elements to one dtype, and float32 does not suit these.
        self._fine = ~space.single & (~space.whole | large)
        self._solvers = {}
        if not space.whole.all():
            from shieldkit_plugins.solvers.nearest import Nearest  # loads numba

            for dtype in {space.precision, *([space.dtype] if self._fine.any() else [])}:
                box = copy.copy(space)
                box.precision = dtype
                self._solvers[dtype.type] = Nearest(box, constraints)

    def nearest(self, problem: Problem, actions: Array) -> tuple[Array, Array]:
        """Return flat actions [B, n] with their real numbers solved for, and which are safe."""
        space = self._space
        if not self._solvers:
            return actions, problem.is_safe(actions)
        if len(self._solvers) == 1:
            return self._solved(problem, actions, space.whole, space.precision.type)
        # With both dtypes, the float32 elements are settled first and the others then follow them.
        coarse, found = self._solved(problem, actions, space.whole, np.float32)
        best, improved = self._solved(problem, coarse, space.whole | space.single, np.float64)
        best, found = np.where(improved[:, None], best, coarse), found | improved
        if len(rows := np.flatnonzero(~found)):  # the set may be too thin for float32
            exact, _ = self._solved(problem.take(rows), actions[rows], space.whole, np.float64)
            for rounded in (exact, *_float32_around(exact)):
                start = space.settle(np.where(space.single, rounded, exact), None)[0]
                fixed = space.whole | space.single
                tried, safe = self._solved(problem.take(rows), start, fixed, np.float64)
                safe &= ~found[rows]
                best[rows[safe]], found[rows[safe]] = tried[safe], True
        return best, found

    def _solved(
        self, problem: Problem, actions: Array, fixed: Array, dtype: type
    ) -> tuple[Array, Array]:
        """Return the solution, or else `actions`, and which of these solutions are safe."""
        space = self._space
        low, high = np.where(fixed, actions, space.low), np.where(fixed, actions, space.high)
        points, solved, _ = self._solvers[dtype].solve(problem, low, high)
        found = np.ones(len(actions), bool) if solved is None else np.asarray(solved, bool)
        points = np.where(found[:, None] & ~fixed, points, actions)
        return points, found & problem.is_safe(points)


def _float32_around(values: Array) -> tuple[Array, Array]:
    """Return the nearest float32 numbers at or below, and at or above, in float64."""
    with np.errstate(over="ignore"):
        cast = values.astype(np.float32)
        below = np.where(cast > values, np.nextafter(cast, np.float32(-np.inf)), cast)
        above = np.where(cast < values, np.nextafter(cast, np.float32(np.inf)), cast)
    return below.astype(np.float64), above.astype(np.float64)
