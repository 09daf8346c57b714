"""From the exact solution to a float32 or float64 point that certainly satisfies the rows.

The attempts run from nearest and cheapest to most general:

1. The nearest representable point, which keeps exact answers exact.
2. A step inside the active rows by what the cast can undo, using the solver's factors.
3. A second projection, onto all rows tightened by that margin. Rows that the solver proves to
   have no room for it, such as the two sides of x + y <= 1 <= x + y, are pinned instead. They
   are met by moving to a grid on which sums are exact, and by changing single coordinates.

The search is not exhaustive: a set thinner than the dtype's spacing may hold a point it misses.
"""

from __future__ import annotations

import numpy as np

from shieldkit.compiling import inlined, spliced, subroutine
from shieldkit_plugins.solvers.quadratic.active_set import solve_active_set
from shieldkit_plugins.solvers.quadratic.certain import error_bound, first_doubtful, holds
from shieldkit_plugins.solvers.quadratic.factors import meet_active
from shieldkit_plugins.solvers.quadratic.machine import (
    EPSILON,
    Pointer,
    advance,
    dot_and_size,
    largest,
    not_unrolled,
    power_of_two,
)
from shieldkit_plugins.solvers.quadratic.problem import INFEASIBLE, SOLVED, Problem, Workspace

# The margins of the second projection grow fourfold this many times.
WIDENINGS = 6


@inlined
def _spacing(value: float, single: bool) -> float:
    """Return the gap between representable numbers at `value`."""
    if single:
        return float(max(power_of_two(value) * 2.0**-23, 2.0**-149))
    return float(power_of_two(value) * EPSILON)


@inlined
def _nearest(problem: Problem, j: int, value: float, single: bool) -> float:
    """Return the representable value of coordinate `j` that is nearest within its bounds."""
    value = min(max(value, problem.low[j]), problem.high[j])
    return float(np.float64(np.float32(value))) if single else value


@inlined
def _cast(problem: Problem, work: Workspace, single: bool) -> None:
    for j in range(not_unrolled(problem.n)):
        work.rounded[j] = _nearest(problem, j, work.point[j], single)


@inlined
def _margin(row: Pointer, point: Pointer, n: int, single: bool) -> float:
    """Return the slack that leaves a row certain after `point` is cast."""
    size = loss = 0.0
    for j in range(not_unrolled(n)):
        size += abs(row[j] * point[j])
        loss += abs(row[j]) * _spacing(point[j], single)
    return 0.5 * loss + 2.0 * error_bound(size, n)


@subroutine
def _repair(problem: Problem, work: Workspace, single: bool) -> bool:
    """Try to mend `work.rounded` by moving one coordinate for each doubtful row.

    A move must make that row certain and spoil no earlier one, so the search ends.
    """
    n, point = problem.n, work.rounded
    limit = 16.0 * n * _spacing(largest(point, n), single)
    failing = first_doubtful(problem, work)
    while failing >= 0:
        row, mended = advance(problem.G, failing * n), False
        value, size = dot_and_size(row, point, n)
        excess = value - problem.h[failing]
        for trial in range(not_unrolled(3 * n)):
            j, kind = trial % n, trial // n
            kept = point[j]
            # Onto the row, then clear of doubt, then clear of the cast as well.
            change = (excess + (error_bound(size, n) if kind > 0 else 0.0)) / row[j]
            if kind == 2:
                change += np.copysign(0.5 * _spacing(kept, single), row[j])
            if not abs(change) <= limit:
                continue
            point[j] = _nearest(problem, j, kept - change, single)
            following = first_doubtful(problem, work)
            if following < 0 or following > failing:
                failing, mended = following, True
                break
            point[j] = kept
        if not mended:
            return False
    return True


@spliced
def _search(problem: Problem, work: Workspace, single: bool) -> bool:
    """Project `work.origin` onto ever tighter rows until a representable point satisfies them."""
    m, n = problem.m, problem.n
    # The step is a few ulps long, so the metric has nothing to add.
    plain = Problem(m, n, problem.G, problem.h, problem.equal, problem.low, problem.high, False)
    for i in range(not_unrolled(m)):
        work.pinned[i] = 1.0 if problem.equal[i] else 0.0
    widenings, thin = 0, False
    while widenings <= WIDENINGS:
        # A coordinate near zero may have to move as far as the others do.
        extent = _spacing(largest(work.origin, n), single) if widenings > 0 else 0.0
        for i in range(m):
            margin = _margin(advance(problem.G, i * n), work.origin, n, single)
            margin = (margin + extent / work.weight[i]) * (1 << 2 * widenings)
            work.limit[i] = problem.h[i] - (0.0 if work.pinned[i] else margin)
        for j in range(n):
            work.point[j] = work.origin[j]
        status, count = solve_active_set(plain, work)
        if status == INFEASIBLE:
            progress = False
            for k in range(count):
                i = work.index[k]
                if i < m and work.dual[k] != 0.0 and not work.pinned[i]:
                    work.pinned[i] = 1.0
                    progress = thin = True
            if progress:
                continue
        if status != SOLVED:
            return False
        meet_active(plain, work, count)
        _cast(problem, work, single)
        if first_doubtful(problem, work) < 0:
            return True
        if thin:
            if _repair(problem, work, single):
                return True
            grid = _spacing(largest(work.point, n), single) * (1 << 2 * widenings)
            if grid > 0.0:
                for j in range(n):
                    snapped = np.rint(work.point[j] / grid) * grid
                    work.rounded[j] = _nearest(problem, j, snapped, single)
                if _repair(problem, work, single):
                    return True
        widenings += 1
    return False


@spliced
def make_representable(problem: Problem, work: Workspace, count: int, single: bool) -> bool:
    """Write a certain point near `work.point` to `work.rounded`; return whether one was found.

    `count` slots are active, and `single` selects float32. The solver's state is used up.
    """
    m, n = problem.m, problem.n
    for k in range(count):
        if work.index[k] >= m:
            work.point[work.index[k] - m] = work.level[k]
    _cast(problem, work, single)
    certain = True
    for k in range(not_unrolled(count)):
        i = work.index[k]
        if i < m and not problem.equal[i]:
            row = advance(problem.G, i * n)
            certain = certain and holds(row, problem.h[i], work.rounded, n)
            work.level[k] -= _margin(row, work.point, n, single)
    for j in range(n):
        work.origin[j] = work.point[j]
    if not certain:
        meet_active(problem, work, count)
        _cast(problem, work, single)
    return first_doubtful(problem, work) < 0 or _search(problem, work, single)
