"""The factorisations behind the active-set method.

With the metric M = L L', distances are Euclidean in y = L'a, where a row g becomes L^-1 g. The
active normals in those coordinates are kept as N = T Z: the rows of Z (`basis`) are orthogonal,
and T (`triangle`) is unit lower triangular. Z is not normalised. That saves every square root,
and problems in small integers and halves are solved without any rounding.
"""

from __future__ import annotations

import math

from shieldkit.compiling import inlined, subroutine
from shieldkit_plugins.solvers.quadratic.lanes import (
    LANES,
    load,
    minus,
    plus,
    repeat,
    store,
    times,
    total,
)
from shieldkit_plugins.solvers.quadratic.machine import (
    EPSILON,
    Pointer,
    advance,
    dot,
    not_unrolled,
)
from shieldkit_plugins.solvers.quadratic.problem import Problem, Workspace, normal, padded

# A metric that was computed in float32 is symmetric only to about this.
ASYMMETRY = 1e-5


@subroutine
def factor_metric(metric: Pointer, lower: Pointer, n: int) -> bool:
    """Write the Cholesky factor of `metric` [n, n] to `lower`; return whether it has one."""
    for i in range(not_unrolled(n)):
        for j in range(i + 1):
            below, above = metric[i * n + j], metric[j * n + i]
            scale = math.sqrt(metric[i * n + i]) * math.sqrt(metric[j * n + j])
            if not abs(below - above) <= ASYMMETRY * scale:
                return False
            rest = 0.5 * below + 0.5 * above - dot(advance(lower, i * n), advance(lower, j * n), j)
            if j < i:
                lower[i * n + j] = rest / lower[j * n + j]
            elif rest > n * EPSILON * below:
                lower[i * n + i] = math.sqrt(rest)
            else:
                return False
    return True


@subroutine
def whiten(lower: Pointer, vector: Pointer, n: int) -> None:
    """Replace a normal g by L^-1 g."""
    for i in range(not_unrolled(n)):
        vector[i] = (vector[i] - dot(advance(lower, i * n), vector, i)) / lower[i * n + i]


@subroutine
def unwhiten(lower: Pointer, vector: Pointer, n: int) -> None:
    """Replace a step in y by the same step in a, L'^-1 y."""
    for i in range(n - 1, -1, -1):
        rest = vector[i]
        for j in range(i + 1, n):
            rest -= lower[j * n + i] * vector[j]
        vector[i] = rest / lower[i * n + i]


@inlined
def _padded_dot(x: Pointer, y: Pointer, width: int) -> float:
    sums = repeat(0.0)
    for j in range(0, not_unrolled(width), LANES):
        sums = plus(sums, times(load(x, j), load(y, j)))
    return float(total(sums))


@inlined
def orthogonalise(work: Workspace, n: int, count: int) -> float:
    """Split the normal in row `count` of the basis into active normals and a remainder.

    The remainder stays in that row, and its squared length is returned. The coefficients go to
    `triangle` for the basis, and to `share` for the active normals themselves.
    """
    width = padded(n)
    remainder = advance(work.basis, count * width)
    along = advance(work.triangle, count * n)
    square = _padded_dot(remainder, remainder, width)
    for attempt in range(not_unrolled(3)):
        before = square
        for k in range(count):
            shift = _padded_dot(advance(work.basis, k * width), remainder, width) / work.square[k]
            work.shift[k] = shift
            work.share[k] = along[k] = shift if attempt == 0 else along[k] + shift
        if count == n:
            square = 0.0
            break
        squares = repeat(0.0)
        for j in range(0, width, LANES):
            rest = load(remainder, j)
            for k in range(count):
                rest = minus(rest, times(repeat(work.shift[k]), load(work.basis, k * width + j)))
            store(remainder, j, rest)
            squares = plus(squares, times(rest, rest))
        square = total(squares)
        # Cancellation leaves the remainder askew, and another pass straightens it.
        if 16.0 * square >= before:
            break
    for k in range(count - 1, 0, -1):
        share = work.share[k]
        for earlier in range(k):
            work.share[earlier] -= share * work.triangle[k * n + earlier]
    return square


@inlined
def remove(work: Workspace, n: int, count: int, slot: int) -> None:
    """Take `slot` out of the `count` active ones, and move the rest and the entering one down.

    Rotations without square roots carry its basis row to the end, where it is dropped.
    """
    width = padded(n)
    for k in range(slot, count - 1):
        first, second = advance(work.basis, k * width), advance(work.basis, (k + 1) * width)
        overlap = work.triangle[(k + 1) * n + k]
        square = work.square[k + 1] + overlap * overlap * work.square[k]
        cosine, sine = work.square[k + 1] / square, overlap * work.square[k] / square
        work.square[k + 1] = cosine * work.square[k]
        work.square[k] = square
        for j in range(0, not_unrolled(width), LANES):
            x, y = load(first, j), load(second, j)
            store(first, j, plus(y, times(repeat(overlap), x)))
            store(second, j, minus(times(repeat(cosine), x), times(repeat(sine), y)))
        for j in range(k):
            work.triangle[k * n + j] = work.triangle[(k + 1) * n + j]
        for later in range(k + 2, count):
            pair = advance(work.triangle, later * n + k)
            x, y = pair[0], pair[1]
            pair[0], pair[1] = sine * x + cosine * y, x - overlap * y
    for k in range(slot, count):
        work.index[k] = work.index[k + 1]
        work.factor[k] = work.factor[k + 1]
        work.level[k] = work.level[k + 1]
        work.dual[k] = work.dual[k + 1]


@inlined
def move(problem: Problem, work: Workspace, direction: Pointer, length: float) -> None:
    """Add `length` times a direction in y to the point."""
    n = problem.n
    if problem.has_metric:
        for j in range(not_unrolled(n)):
            work.step[j] = direction[j]
        direction = work.step
        unwhiten(work.cholesky, direction, n)
    for j in range(n):
        value = work.point[j] + length * direction[j]
        # What is left of a coordinate that cancels is rounding error, and 0 is as near the truth.
        work.point[j] = 0.0 if abs(value) < 2.0 * EPSILON * abs(work.point[j]) else value


@subroutine
def meet_active(problem: Problem, work: Workspace, count: int) -> None:
    """Move the point by the shortest step that puts it on the level of every active constraint."""
    n = problem.n
    for k in range(not_unrolled(count)):
        value = dot(normal(problem, work, work.index[k]), work.point, n)
        gap = work.factor[k] * (work.level[k] - value)
        work.shift[k] = gap - dot(advance(work.triangle, k * n), work.shift, k)
    for k in range(count):
        work.shift[k] /= work.square[k]
    width = padded(n)
    for j in range(0, width, LANES):
        step = repeat(0.0)
        for k in range(count):
            step = plus(step, times(repeat(work.shift[k]), load(work.basis, k * width + j)))
        store(work.step, j, step)
    move(problem, work, work.step, 1.0)
    for k in range(count):
        if work.index[k] >= problem.m:
            work.point[work.index[k] - problem.m] = work.level[k]
