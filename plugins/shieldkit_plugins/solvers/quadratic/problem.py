"""One problem, the memory in which it is solved, and the ways in which that can end.

Constraints are numbered 0 to m - 1 for the rows of G, and m to m + n - 1 for the coordinates'
bounds. The active ones occupy *slots* 0 to count - 1, and the one being added the slot after.
"""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np

from shieldkit.compiling import inlined
from shieldkit_plugins.solvers.quadratic.lanes import LANES
from shieldkit_plugins.solvers.quadratic.machine import (
    Pointer,
    advance,
    not_unrolled,
    reinterpret,
)

SOLVED: Final = 0
INFEASIBLE: Final = 1
NOT_REPRESENTABLE: Final = 2
BAD_CONSTRAINT: Final = 3
BAD_METRIC: Final = 4
BAD_TARGET: Final = 5
STALLED: Final = 6

EXPLANATIONS: Final[dict[int, str]] = {
    SOLVED: "solved",
    INFEASIBLE: "no action satisfies the constraints and the bounds together",
    NOT_REPRESENTABLE: "the safe set is too thin: no point of the action's dtype was found in it",
    BAD_CONSTRAINT: "G holds NaN or an infinity, or h or a bound holds NaN",
    BAD_METRIC: "the metric is not finite, symmetric and positive definite",
    BAD_TARGET: "the proposal holds NaN or an infinity",
    STALLED: "the solver overflowed or did not converge",
}
"""What each status means."""


class Problem(NamedTuple):
    """The constraints G a <= h and low <= a <= high, and whether a metric is in use."""

    m: int
    n: int
    G: Pointer
    h: Pointer
    equal: Pointer
    low: Pointer
    high: Pointer
    has_metric: bool


class Workspace(NamedTuple):
    """Scratch memory, allocated once for a batch. No problem reads what another one left."""

    # By coordinate.
    point: Pointer  # the iterate, and then the solution
    scanned: Pointer  # the point at which `score` was computed
    rounded: Pointer  # the candidate in the output's dtype
    origin: Pointer  # the exact solution, kept while rounding moves `point`
    step: Pointer
    low: Pointer  # the bounds, cut to the dtype's range
    high: Pointer
    # By slot.
    index: Pointer  # the constraint's number
    factor: Pointer  # the signed power of two that makes it a <= row of about unit length
    level: Pointer  # its right-hand side, before that factor
    dual: Pointer  # its multiplier, after that factor
    square: Pointer  # the squared length of its row of `basis`
    share: Pointer  # its coefficient in the normal being added
    shift: Pointer
    # By constraint.
    open: Pointer  # 1 if it may be added, 0 if it is active or is violated only by rounding
    # By row of G, padded to whole lanes.
    weight: Pointer  # 1 / |row|_1
    limit: Pointer  # h, less any margin for rounding
    mirror: Pointer  # -1 for an equality, which is violated on either side, and otherwise 1
    score: Pointer  # the violation times the weight
    pinned: Pointer  # 1 if the set has no room for its margin
    # Matrices.
    unit: Pointer  # 2n numbers with a single 1, whose windows are the bounds' normals
    cholesky: Pointer  # [n, n]
    triangle: Pointer  # [n + 1, n]
    basis: Pointer  # [n + 1, padded(n)]
    columns: Pointer  # G transposed, [n, padded(m)]


@inlined
def padded(count: int) -> int:
    """Return `count` rounded up to whole lanes."""
    return (count + LANES - 1) & -LANES


@inlined
def workspace_size(m: int, n: int) -> int:
    """Return the number of 8-byte words that `lay_out` divides."""
    return (17 + 3 * (n + 1)) * padded(n + 1) + (6 + n) * padded(m)


@inlined
def lay_out(memory: Pointer, m: int, n: int) -> Workspace:
    """Divide `memory` into a workspace."""
    slots, rows = padded(n + 1), padded(m)
    by_row = advance(memory, 15 * slots + rows)
    unit = advance(by_row, 5 * rows)
    matrices, matrix = advance(unit, 2 * slots), (n + 1) * slots
    for j in range(not_unrolled(2 * n)):
        unit[j] = 1.0 if j == n else 0.0
    work = Workspace(
        point=memory,
        scanned=advance(memory, slots),
        rounded=advance(memory, 2 * slots),
        origin=advance(memory, 3 * slots),
        step=advance(memory, 4 * slots),
        low=advance(memory, 5 * slots),
        high=advance(memory, 6 * slots),
        index=reinterpret(advance(memory, 7 * slots), np.intp),
        factor=advance(memory, 8 * slots),
        level=advance(memory, 9 * slots),
        dual=advance(memory, 10 * slots),
        square=advance(memory, 11 * slots),
        share=advance(memory, 12 * slots),
        shift=advance(memory, 13 * slots),
        open=advance(memory, 14 * slots),
        weight=by_row,
        limit=advance(by_row, rows),
        mirror=advance(by_row, 2 * rows),
        score=advance(by_row, 3 * rows),
        pinned=advance(by_row, 4 * rows),
        unit=unit,
        cholesky=matrices,
        triangle=advance(matrices, matrix),
        basis=advance(matrices, 2 * matrix),
        columns=advance(matrices, 3 * matrix),
    )
    # The padding is the row 0 <= 0, which is never violated.
    for i in range(m, rows):
        work.weight[i] = work.limit[i] = work.mirror[i] = 0.0
        for j in range(n):
            work.columns[j * rows + i] = 0.0
    return work


@inlined
def normal(problem: Problem, work: Workspace, index: int) -> Pointer:
    """Return the coefficients of constraint `index`: a row of G or a unit vector."""
    row = advance(problem.G, index * problem.n)
    bound = advance(work.unit, problem.n + problem.m - index)
    return row if index < problem.m else bound
