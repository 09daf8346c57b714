"""One problem, the memory in which it is solved, and the ways in which that can end.

Constraints are numbered 0 to m - 1 for the rows of G, and m to m + n - 1 for the coordinates'
bounds. The active ones occupy *slots* 0 to count - 1, and the one being added the slot after.
"""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np

from shieldkit_plugins.qp.machine import Pointer, advance, inlined, reinterpret, short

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
    weight: Pointer  # 1 / |row|_1
    score: Pointer  # the violation times the weight
    open: Pointer  # 1 if it may be added, 0 if it is active or is violated only by rounding
    tightened: Pointer  # h less the rounding margins
    pinned: Pointer  # 1 if the set has no room for its margin
    # Matrices with n columns.
    unit: Pointer  # 2n numbers with a single 1, whose windows are the bounds' normals
    cholesky: Pointer
    basis: Pointer
    triangle: Pointer


@inlined
def workspace_size(m: int, n: int) -> int:
    """Return the number of 8-byte words that `carve` divides."""
    return (16 + 3 * n) * (n + 1) + 5 * (m + n)


@inlined
def carve(memory: Pointer, m: int, n: int) -> Workspace:
    """Divide `memory` into a workspace."""
    slots, constraints, matrix = n + 1, m + n, n * (n + 1)
    by_constraint = advance(memory, 14 * slots)
    unit = advance(by_constraint, 5 * constraints)
    matrices = advance(unit, 2 * slots)
    for j in range(short(2 * n)):
        unit[j] = 1.0 if j == n else 0.0
    return Workspace(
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
        weight=by_constraint,
        score=advance(by_constraint, constraints),
        open=advance(by_constraint, 2 * constraints),
        tightened=advance(by_constraint, 3 * constraints),
        pinned=advance(by_constraint, 4 * constraints),
        unit=unit,
        cholesky=matrices,
        basis=advance(matrices, matrix),
        triangle=advance(matrices, 2 * matrix),
    )


@inlined
def normal(problem: Problem, work: Workspace, index: int) -> Pointer:
    """Return the coefficients of constraint `index`: a row of G or a unit vector."""
    row = advance(problem.G, index * problem.n)
    bound = advance(work.unit, problem.n + problem.m - index)
    return row if index < problem.m else bound
