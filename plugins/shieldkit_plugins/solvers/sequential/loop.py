"""The one loop, for single calls and batches, and for graphs and Python functions alike.

Graphs are evaluated inside it. If other costs take part, it returns whenever it needs them, and
the caller comes back with their values: each descent's memory holds all that it needs to go on.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import from_dtype, types

from shieldkit.compiling import entry_point, subroutine
from shieldkit.graphs.machine import execute
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.compilation import compile_for
from shieldkit_plugins.solvers.quadratic import problem as programme
from shieldkit_plugins.solvers.quadratic import single as exact
from shieldkit_plugins.solvers.quadratic.factors import factor_metric
from shieldkit_plugins.solvers.quadratic.machine import (
    EPSILON,
    Pointer,
    address,
    advance,
    allocate,
    is_null,
    not_unrolled,
    release,
)
from shieldkit_plugins.solvers.sequential.curvature import measure
from shieldkit_plugins.solvers.sequential.endings import conclude, look_across
from shieldkit_plugins.solvers.sequential.planning import (
    CONCLUDE,
    FORGIVEN,
    GO_ON,
    MEASURE,
    follow,
    pose,
)
from shieldkit_plugins.solvers.sequential.state import (
    FAR_SIDE,
    IMPOSSIBLE,
    NEAREST,
    NEW,
    PLAN,
    PROBE,
    PROGRESS,
    ROOM,
    RUNNING,
    SAFE,
    START,
    Descent,
    Progress,
    lay_out,
)
from shieldkit_plugins.solvers.sequential.trials import inspect, judge
from shieldkit_plugins.solvers.sequential.vectors import copy, fill

#: In place of a count of passes: finish every descent; end each with the best point so far.
TO_THE_END, STOP = 0, -1


@subroutine
def _row(array: Pointer, rows: int, row: int, width: int) -> Pointer:
    """Return one row of an array, whose only row may stand for all."""
    return advance(array, row * width if rows > 1 else 0)


@subroutine
def _begin(d: Descent, s: Progress, target: Pointer, normals: Pointer, offsets: Pointer) -> None:
    """Clear the memory and take in the problem. Until there is a point, the costs' rows are off."""
    m, k, n = d.m, d.k, d.n
    fill(d.weights, 0.0, 2 * k)
    fill(d.scale, 0.0, 2 * n)
    fill(d.gradients, 0.0, (k + d.kept) * n)
    fill(advance(d.offsets, m), math.inf, k + d.kept)
    fill(d.prices, 0.0, m + k + n)
    copy(normals, d.normals, m * n)
    copy(offsets, d.offsets, m)
    exact.bring_near(target, d.target, n)
    s.radius = math.inf


@subroutine
def _take_solution(d: Descent, s: Progress, outcome: int, goal: Pointer) -> int:
    """Go on from the programme's outcome. A goal that rounding left in doubt is worth a trial."""
    solved = outcome == programme.SOLVED or outcome == programme.NOT_REPRESENTABLE
    if s.phase == NEW:
        copy(goal, d.trial, d.n)
        copy(goal, d.point, d.n)
        s.phase = START
        if d.k == 0 and outcome == programme.SOLVED:
            copy(d.duals, d.prices, d.m)
            copy(advance(d.duals, d.m + d.kept), advance(d.prices, d.m), d.n)
            s.status = NEAREST
        elif d.k == 0 or not solved:
            for j in range(d.n):
                d.trial[j] = min(max(0.0, d.low[j]), d.high[j])
            s.status = IMPOSSIBLE
        return GO_ON
    if solved:
        return follow(d, s, goal)
    s.easing += 1
    if s.easing < (2 if s.settling else len(FORGIVEN)):
        return GO_ON
    s.verdict = SAFE
    return CONCLUDE


@entry_point
def run(
    targets: Array,
    starts: Array,
    low: Array,
    high: Array,
    units: Array,
    metric: Array,
    normals: Array,
    offsets: Array,
    prelude: Array,
    code: Array,
    registers: Array,
    observations: Array,
    extras: Array,
    costs: Array,
    gradients: Array,
    equal: Array,
    progress: Array,
    memory: Array,
    points: Array,
    prices: Array,
    status: Array,
    has_metric: bool,
    single: bool,
    passes: int,
) -> int:
    """Advance every running descent as far as it can go, and return the least status.

    Only `Descents` calls this, and it vouches for the shapes. A leading 1 is shared by the batch.

    Args:
        targets, starts: [B, n]. The first point is the start's projection on the linear rows.
        low, high: [B or 1, n].
        units: [2, n], as `Descent.unit` and `typical`.
        metric: [B or 1, n, n], which is the identity unless `has_metric`.
        normals, offsets: [B or 1, m, n] and [B or 1, m].
        equal: [m + k + kept]. The graphs' costs come before the caller's.
        prelude, code, registers: The graphs' tape, as `Tape.staged` gives it.
        observations, extras: Its inputs, [B or 1, size].
        costs, gradients: The caller's, [b, e] and [b, e, n], at `points` of the running rows.
        progress, memory: [B] and [B, size], blank at first. With `TO_THE_END` the rows take turns:
            then they are [2] and [1, size], and the second record is left blank.
        points, prices, status: The results, [B, n], [B, m + k + n] and [B].
        single: Whether actions are float32.
        passes: The most plans and evaluations for each row in this call, `TO_THE_END` or `STOP`.
    """
    size, n = targets.shape
    m, rows, given = normals.shape[1], len(equal), costs.shape[1]
    k = prices.shape[1] - m - n
    sizes = m, k, rows - m - k, n, 2.0**-23 if single else EPSILON
    traced, observed, extra = k - given, observations.shape[1], extras.shape[1]
    outputs, machine = advance(address(code), 1 + 4 * np.int64(code[0])), address(registers)
    scratch = allocate(8 * programme.workspace_size(rows, n))
    if is_null(scratch):
        raise MemoryError("no memory for the solver's workspace")
    work = programme.lay_out(scratch, rows, n)
    answered, least = 0, IMPOSSIBLE
    rounds = n > 0  # as a constant, it would compile the exact solver a second time
    for b in range(not_unrolled(size)):
        slot = 0 if passes == TO_THE_END else b
        if passes == TO_THE_END:
            progress[0] = progress[1]
        s = progress[slot]
        if s.status != RUNNING:
            least = min(least, s.status)
            continue
        pointers = (
            _row(address(low), len(low), b, n),
            _row(address(high), len(high), b, n),
            address(units),
            _row(address(metric), len(metric), b, n * n),
            address(equal),
            advance(address(points), b * n),
            advance(address(prices), b * (m + k + n)),
        )
        d = lay_out(sizes, pointers, advance(address(memory), slot * memory.shape[1]))
        bounds = exact.take_bounds(d.low, d.high, work, n, single)
        if s.phase == NEW:
            own = _row(address(normals), len(normals), b, m * n)
            target = advance(address(targets), b * n)
            _begin(d, s, target, own, _row(address(offsets), len(offsets), b, m))
            copy(advance(address(starts), b * n), d.first, n)
            # With exact gradients, a first step may land exactly on linear costs.
            s.room = ROOM if given else 0.0
        copy(_row(address(observations), len(observations), b, observed), machine, observed)
        copy(_row(address(extras), len(extras), b, extra), advance(machine, observed), extra)
        execute(prelude, registers)
        waiting, left = False, passes
        while s.status == RUNNING and (left > 0 or passes <= TO_THE_END):
            left -= 1
            if passes == STOP:
                s.verdict, wish = SAFE, CONCLUDE
            elif s.phase == NEW and k > 0 and m == 0 and not has_metric:
                for j in range(n):  # the projection on the bounds alone needs no programme
                    at = min(
                        max(d.first[j], work.low[j], -exact.FARTHEST), work.high[j], exact.FARTHEST
                    )
                    work.rounded[j] = np.float32(at) if single else at
                wish = _take_solution(d, s, bounds, work.rounded)
            elif s.phase <= PLAN:
                if s.phase == PLAN:
                    pose(d, s, work.cholesky)
                bent = s.learnt or has_metric
                problem = programme.Problem(
                    rows, n, d.normals, d.offsets, d.equal, work.low, work.high, bent
                )
                fill(d.duals, 0.0, rows + n)
                outcome = bounds
                if not exact.take_rows(d.normals, work, rows, n) or (
                    has_metric and not s.learnt and not factor_metric(d.metric, work.cholesky, n)
                ):
                    outcome = programme.BAD_CONSTRAINT
                if outcome == programme.SOLVED:
                    outcome = exact.take_target(problem, work, d.first)
                if outcome == programme.SOLVED:
                    outcome = exact.project_one(problem, work, d.duals, rounds, single)
                wish = _take_solution(d, s, outcome, work.rounded)
            elif waiting:
                break
            else:
                copy(d.trial, advance(machine, observed + extra), n if traced else 0)
                execute(code, registers)
                for i in range(traced):
                    d.new_costs[i] = machine[outputs[i]]
                for i in range(traced * n):
                    d.new_gradients[i] = machine[outputs[traced + i]]
                copy(advance(address(costs), answered * given), advance(d.new_costs, traced), given)
                own = advance(address(gradients), answered * given * n)
                copy(own, advance(d.new_gradients, traced * n), given * n)
                waiting = given > 0
                usable, safe = inspect(d)
                if s.phase == FAR_SIDE:
                    look_across(d, s)
                    break
                wish = MEASURE if s.phase == PROBE else judge(d, s, usable, safe)
            if wish == MEASURE:
                measure(d, s)
            elif wish == CONCLUDE:
                conclude(d, s, s.verdict)
        address(status)[b] = s.status
        answered += 1
        least = min(least, s.status)
    release(scratch)
    return least


def _signature() -> tuple[Any, ...]:
    """Return the argument types of `run`. Writable inputs convert to these read-only ones."""

    def read(*ranks: int) -> list[Any]:
        return [types.Array(types.float64, rank, "C", readonly=True) for rank in ranks]

    doubles = types.float64[:, ::1]
    return (
        *read(2, 2, 2, 2, 2, 3, 3, 2),
        *(types.uint32[::1], types.uint32[::1], types.float64[::1]),
        *read(2, 2, 2, 3),
        *(
            types.boolean[::1],
            from_dtype(PROGRESS)[::1],
            doubles,
            doubles,
            doubles,
            types.int8[::1],
        ),
        *(types.boolean, types.boolean, types.int64),
    )


_SIGNATURES = (_signature(),)


def warm() -> None:
    """Make `run` ready, by compiling it or loading numba's cache. Afterwards no call compiles."""
    compile_for(run, _SIGNATURES, "the solver for nonlinear constraints")
