"""One problem from start to finish: take in its parts, solve it, and round the solution."""

from __future__ import annotations

import math

import numpy as np

from shieldkit.compiling import inlined, subroutine
from shieldkit_plugins.solvers.quadratic.active_set import solve_active_set
from shieldkit_plugins.solvers.quadratic.factors import meet_active
from shieldkit_plugins.solvers.quadratic.machine import Pointer, largest, not_unrolled, power_of_two
from shieldkit_plugins.solvers.quadratic.problem import (
    BAD_CONSTRAINT,
    BAD_TARGET,
    INFEASIBLE,
    NOT_REPRESENTABLE,
    SOLVED,
    STALLED,
    Problem,
    Workspace,
    padded,
)
from shieldkit_plugins.solvers.quadratic.rounding import make_representable

FLOAT32_MAX = float(np.finfo(np.float32).max)
# Targets are brought within about 1e100, which leaves room to multiply without overflow.
FARTHEST = 2.0**333
# Coordinates below about 1e30 are left alone when that happens.
FAR = 2.0**100


@inlined
def take_rows(G: Pointer, work: Workspace, m: int, n: int) -> bool:
    """Transpose and weigh the rows; return whether all are finite."""
    finite, rows = True, padded(m)
    for i in range(not_unrolled(m)):
        length = 0.0
        for j in range(n):
            value = work.columns[j * rows + i] = G[i * n + j]
            length += abs(value)
        finite &= length < math.inf
        work.weight[i] = 1.0 / max(length, 2.0**-1000) if length > 0.0 else 1.0
    return finite


@inlined
def take_bounds(low: Pointer, high: Pointer, work: Workspace, n: int, single: bool) -> int:
    """Copy the bounds, cut to the dtype's range; return the status that they decide, or SOLVED."""
    top = FLOAT32_MAX if single else 1.7976931348623157e308
    numbers = ordered = True
    for j in range(not_unrolled(n)):
        numbers &= not (math.isnan(low[j]) or math.isnan(high[j]))
        work.low[j], work.high[j] = max(low[j], -top), min(high[j], top)
        ordered &= work.low[j] <= work.high[j]
    return BAD_CONSTRAINT if not numbers else SOLVED if ordered else INFEASIBLE


@inlined
def bring_near(target: Pointer, into: Pointer, n: int) -> None:
    """Copy a finite target, and shrink it along its own direction if it is beyond `FARTHEST`."""
    size = largest(target, n)
    for j in range(not_unrolled(n)):
        into[j] = target[j]
    if size > FARTHEST:
        shrink = FARTHEST / power_of_two(size)
        for j in range(n):
            size = abs(target[j])
            into[j] = math.copysign(max(size * shrink, min(size, FAR)), target[j])


@inlined
def take_target(problem: Problem, work: Workspace, target: Pointer) -> int:
    """Copy the target and h; return the status that they alone decide, or SOLVED."""
    n = problem.n
    finite = numbers = possible = True
    for j in range(not_unrolled(n)):
        finite &= abs(target[j]) < math.inf
    for i in range(problem.m):
        level = work.limit[i] = problem.h[i]
        work.mirror[i] = -1.0 if problem.equal[i] and level < math.inf else 1.0
        numbers &= not math.isnan(level)
        possible &= level > -math.inf
    if not (finite and numbers and possible):
        return BAD_TARGET if not finite else INFEASIBLE if numbers else BAD_CONSTRAINT
    bring_near(target, work.point, n)
    return SOLVED


@subroutine
def project_one(
    problem: Problem, work: Workspace, multipliers: Pointer, rounds: bool, single: bool
) -> int:
    """Turn the target in `work.point` into the action in `work.rounded`; return the status."""
    status, count = solve_active_set(problem, work)
    for k in range(not_unrolled(count)):
        index, dual = work.index[k], work.dual[k]
        signed = index < problem.m and problem.equal[index]
        multipliers[index] = (dual if signed else max(dual, 0.0)) * work.factor[k]
    if status != SOLVED:
        return status
    if not single:
        # This removes the last few ulps of error, which a cast to float32 would hide.
        meet_active(problem, work, count)
    for j in range(problem.n):
        work.rounded[j] = min(max(work.point[j], problem.low[j]), problem.high[j])
    if rounds and not make_representable(problem, work, count, single):
        status = NOT_REPRESENTABLE
    for j in range(problem.n):
        if not (abs(work.point[j]) < math.inf and abs(work.rounded[j]) < math.inf):
            return STALLED
    return status
