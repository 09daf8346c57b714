"""The dual active-set method of Goldfarb and Idnani, for one problem.

The point is always the projection of the target onto the active constraints, with multipliers
that are not negative. Each round takes the most violated constraint and moves toward it along
the active ones, dropping any whose multiplier reaches zero. If its normal is a combination of
active normals and none of them can be dropped, that combination proves the problem infeasible.

Every tolerance is relative to the terms that were summed, so scaling a row changes nothing.
"""

from __future__ import annotations

import math

from shieldkit.compiling import inlined, subroutine
from shieldkit_plugins.solvers.quadratic.factors import (
    meet_active,
    move,
    orthogonalise,
    remove,
    whiten,
)
from shieldkit_plugins.solvers.quadratic.lanes import (
    LANES,
    if_greater,
    load,
    minus,
    plus,
    repeat,
    store,
    times,
)
from shieldkit_plugins.solvers.quadratic.machine import (
    EPSILON,
    advance,
    dot,
    dot_and_size,
    largest,
    not_unrolled,
    power_of_two,
)
from shieldkit_plugins.solvers.quadratic.problem import (
    INFEASIBLE,
    SOLVED,
    STALLED,
    Problem,
    Workspace,
    normal,
    padded,
)

# A violation below this share of its terms is rounding error.
NOISE = 8 * EPSILON
# A normal this close to the span of the active ones lies in it.
DEPENDENT = 64 * EPSILON
# Each pass of `meet_active` gains about 16 digits, and float64 spans about 600.
MOST_PASSES = 48


@inlined
def _start(problem: Problem, work: Workspace) -> int:
    """Activate the bounds that the target breaks, where that needs no solving; return how many."""
    m, n = problem.m, problem.n
    for i in range(0, not_unrolled(m + n), LANES):
        store(work.open, i, repeat(1.0))
    count, width = 0, padded(n)
    if problem.has_metric:
        return count
    for j in range(n):
        value = work.point[j]
        clipped = min(max(value, problem.low[j]), problem.high[j])
        if clipped != value:
            sign = math.copysign(1.0, value - clipped)
            for k in range(0, width, LANES):
                store(work.basis, count * width + k, repeat(0.0))
                store(work.triangle, count * n + k, repeat(0.0))
            work.basis[count * width + j] = sign
            work.index[count] = m + j
            work.factor[count] = sign
            work.level[count] = work.point[j] = clipped
            work.dual[count] = abs(value - clipped)
            work.square[count] = 1.0
            work.open[m + j] = 0.0
            count += 1
    return count


@inlined
def _most_violated(problem: Problem, work: Workspace, moved: bool) -> int:
    """Return the most violated open constraint, or -1. Rows are scored anew if the point moved."""
    m, n, rows = problem.m, problem.n, padded(problem.m)
    highests = starts = repeat(0.0)
    for i in range(0, not_unrolled(rows), LANES):
        if moved:
            values = repeat(0.0)
            for j in range(n):
                column = load(work.columns, j * rows + i)
                values = plus(values, times(column, repeat(work.point[j])))
            scores = times(minus(values, load(work.limit, i)), load(work.weight, i))
            mirrored = times(scores, load(work.mirror, i))
            scores = if_greater(mirrored, scores, mirrored, scores)
            store(work.score, i, scores)
        else:
            scores = load(work.score, i)
        scores = times(scores, load(work.open, i))
        starts = if_greater(scores, highests, repeat(i), starts)
        highests = if_greater(scores, highests, scores, highests)
    store(work.step, 0, highests)
    store(work.shift, 0, starts)
    worst, highest = -1, 0.0
    for j in range(n):
        value = work.scanned[j] = work.point[j]
        score = max(value - problem.high[j], problem.low[j] - value) * work.open[m + j]
        worst = m + j if score > highest else worst
        highest = score if score > highest else highest
    for lane in range(LANES):
        score, row = work.step[lane], int(work.shift[lane]) + lane
        worst = row if score > highest else worst
        highest = score if score > highest else highest
    return worst


@inlined
def _load_normal(problem: Problem, work: Workspace, count: int, sign: float, weight: float) -> None:
    """Put the entering normal in the basis, whitened and scaled to about unit length."""
    n, index = problem.n, work.index[count]
    row, entering = normal(problem, work, index), advance(work.basis, count * padded(n))
    factor = sign * power_of_two(weight)
    store(entering, padded(n) - LANES, repeat(0.0))
    for j in range(not_unrolled(n)):
        entering[j] = factor * row[j]
    if problem.has_metric:
        whiten(work.cholesky, entering, n)
        rescale = 1.0 / power_of_two(largest(entering, n))
        if rescale < math.inf:
            factor *= rescale
            for j in range(n):
                entering[j] *= rescale
    work.factor[count] = factor


@subroutine
def _implied(problem: Problem, work: Workspace, count: int, spread: float) -> bool:
    """Return whether the active constraints imply the entering one, which depends on them.

    Their own residuals are subtracted from its violation, so the point's error cancels.
    """
    gap = noise = 0.0
    for k in range(not_unrolled(count + 1)):
        value, size = dot_and_size(normal(problem, work, work.index[k]), work.point, problem.n)
        share = work.share[k] if k < count else -1.0
        residual = work.factor[k] * (value - work.level[k])
        gap -= share * residual
        noise += NOISE * abs(share * work.factor[k]) * size + DEPENDENT * spread * abs(residual)
    return gap <= noise


@inlined
def _blocking(problem: Problem, work: Workspace, count: int, floor: float) -> tuple[int, float]:
    """Return the slot whose multiplier reaches zero first (or -1), and the step that does it."""
    slot, length = -1, math.inf
    for k in range(not_unrolled(count)):
        index, share = work.index[k], work.share[k]
        droppable = index >= problem.m or not problem.equal[index]
        ratio = work.dual[k] / share
        sooner = droppable & (share > floor) & (ratio < length)
        slot = k if sooner else slot
        length = ratio if sooner else length
    return slot, max(length, 0.0)


@subroutine
def _regain_digits(problem: Problem, work: Workspace, count: int, reach: float) -> float:
    """Remove the error left by coming from `reach` away; return the point's new magnitude.

    What remains lies along the active constraints, and equals a rounding error in the target.
    """
    n = problem.n
    if count == n:
        # A vertex does not depend on the target, and from here the vertex 0 comes out as 0.
        for j in range(not_unrolled(n)):
            work.point[j] = 0.0
    for _ in range(MOST_PASSES):
        meet_active(problem, work, count)
        size = largest(work.point, n)
        if not 16.0 * size < reach:
            break
        reach = size
    return largest(work.point, n)


@subroutine
def solve_active_set(problem: Problem, work: Workspace) -> tuple[int, int]:
    """Replace `work.point` by its projection; return the status and the slots in use.

    The right-hand sides are `work.limit`. That, `weight`, `mirror`, `columns` and any `cholesky`
    must be ready. After INFEASIBLE the slots' multipliers are the proof: they combine the
    constraints into 0 <= a negative number.
    """
    m, n = problem.m, problem.n
    count = _start(problem, work)
    reach = largest(work.point, n)
    patience = 4 * (m + n) + 16
    moved, excused, rounds = True, False, 0
    while rounds < 16 * patience:
        index = _most_violated(problem, work, moved)
        moved = False
        if index < 0:
            return SOLVED, count
        work.open[index] = 0.0
        row = normal(problem, work, index)
        value, size = dot_and_size(row, work.point, n)
        if index < m:
            level, weight = work.limit[index], work.weight[index]
        else:
            level = min(max(value, problem.low[index - m]), problem.high[index - m])
            weight = 1.0
        if rounds > patience:
            # Only rounding error at a degenerate vertex lasts this long, so demand less.
            size = (size + reach / weight) * 2.0 ** (rounds / patience)
        if not size < math.inf:
            break
        if abs(value - level) <= NOISE * size:
            excused = True
            continue
        work.index[count], work.level[count], work.dual[count] = index, level, 0.0
        sign = math.copysign(1.0, value - level)

        while True:
            _load_normal(problem, work, count, sign, weight)
            excess = max(work.factor[count] * (value - level), 0.0)
            square = orthogonalise(work, n, count)
            spread = 1.0
            for k in range(not_unrolled(count)):
                spread += abs(work.share[k])
            floor = DEPENDENT * spread
            dependent = not square > floor * floor
            if dependent and work.dual[count] == 0.0:
                doubtful = abs(value - level) * weight <= 1e-9 * spread * reach
                if (doubtful or problem.has_metric) and _implied(problem, work, count, spread):
                    excused = True
                    break

            slot, length = _blocking(problem, work, count, floor if dependent else 0.0)
            if dependent and slot < 0:
                for k in range(count):
                    work.dual[k] = -work.share[k] if abs(work.share[k]) > floor else 0.0
                work.dual[count] = 1.0
                return INFEASIBLE, count + 1
            if not dependent and (slot < 0 or excess / square <= length):
                slot, length = -1, excess / square
            for k in range(count):
                work.dual[k] -= length * work.share[k]
            work.dual[count] += length
            if not dependent:
                move(problem, work, advance(work.basis, count * padded(n)), -length)
            moved = True
            if slot < 0:
                work.square[count] = square
                count += 1
                break
            work.open[work.index[slot]] = 1.0
            remove(work, n, count, slot)
            count -= 1
            value = dot(row, work.point, n)
            reach = max(reach, largest(work.point, n))

        if moved:
            rounds += 1
            size = largest(work.point, n)
            if 256.0 * size < reach:
                reach = _regain_digits(problem, work, count, reach)
            else:
                reach = max(reach, size)
            if excused:
                excused = False
                for i in range(m + n):
                    work.open[i] = 1.0
                for k in range(count):
                    work.open[work.index[k]] = 0.0
    return STALLED, 0
