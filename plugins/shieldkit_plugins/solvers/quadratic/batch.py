"""The entry points: check the inputs, then solve and round each problem of a batch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types
from numpy.typing import DTypeLike, NDArray

from shieldkit.compiling import entry_point
from shieldkit.errors import InvalidInput
from shieldkit_plugins.solvers.compilation import compile_for
from shieldkit_plugins.solvers.quadratic.factors import factor_metric
from shieldkit_plugins.solvers.quadratic.machine import (
    address,
    advance,
    allocate,
    is_null,
    not_unrolled,
    release,
)
from shieldkit_plugins.solvers.quadratic.problem import (
    BAD_CONSTRAINT,
    BAD_METRIC,
    SOLVED,
    Problem,
    lay_out,
    workspace_size,
)
from shieldkit_plugins.solvers.quadratic.single import (
    project_one,
    take_bounds,
    take_rows,
    take_target,
)

Doubles = NDArray[np.float64]


def _batch_solver(rounds: bool) -> Any:
    """Return the compiled loop over a batch. Without `rounds`, it holds no rounding code."""

    @entry_point
    def run(
        G: Doubles,
        h: Doubles,
        equal: NDArray[np.bool_],
        low: Doubles,
        high: Doubles,
        targets: Doubles,
        metric: Doubles,
        actions: NDArray[np.floating[Any]],
        multipliers: Doubles,
        status: NDArray[np.int8],
    ) -> int:
        batch, n = targets.shape
        m = G.shape[1]
        if not (
            (G.shape[2] == n and (len(G) == 1 or len(G) == batch))
            and (h.shape[1] == m and (len(h) == 1 or len(h) == batch))
            and (len(equal) == m and len(low) == n and len(high) == n)
            and (metric.shape[1] == n and metric.shape[2] == n)
            and (len(metric) <= 1 or len(metric) == batch)
            and (len(actions) == batch and actions.shape[1] == n and len(status) == batch)
            and (len(multipliers) == batch and multipliers.shape[1] == m + n)
        ):
            raise InvalidInput(
                "the projection expects G [B or 1, m, n], h [B or 1, m], equal [m], low [n], "
                "high [n], targets [B, n], metric [0, 1 or B, n, n], actions [B, n], "
                "multipliers [B, m + n] and status [B]"
            )
        memory = allocate(8 * workspace_size(m, n))
        if is_null(memory):
            raise MemoryError("no memory for the projection's workspace")
        work = lay_out(memory, m, n)
        single = rounds and actions.itemsize == 4
        bounds_status = take_bounds(address(low), address(high), work, n, single)
        rows_finite = metric_valid = True
        failures = 0
        for b in range(not_unrolled(batch)):
            rows = advance(address(G), b * m * n if len(G) > 1 else 0)
            levels = advance(address(h), b * m if len(h) > 1 else 0)
            problem = Problem(
                m, n, rows, levels, address(equal), work.low, work.high, len(metric) > 0
            )
            if b < len(G):
                rows_finite = take_rows(rows, work, m, n)
            if b < len(metric):
                metric_valid = factor_metric(advance(address(metric), b * n * n), work.cholesky, n)
            duals = advance(address(multipliers), b * (m + n))
            for i in range(m + n):
                duals[i] = 0.0
            if not rows_finite:
                outcome = BAD_CONSTRAINT
            elif not metric_valid:
                outcome = BAD_METRIC
            elif bounds_status != SOLVED:
                outcome = bounds_status
            else:
                outcome = take_target(problem, work, advance(address(targets), b * n))
            if outcome == SOLVED:
                outcome = project_one(problem, work, duals, rounds, single)
            action = advance(address(actions), b * n)
            for j in range(n):
                action[j] = work.rounded[j] if outcome == SOLVED else math.nan
            address(status)[b] = outcome
            failures += outcome != SOLVED
        release(memory)
        return failures

    return run


project = _batch_solver(rounds=True)
"""Project a batch of targets, and round each result to the dtype of `actions`.

Call it as `project(G, h, equal, low, high, targets, metric, actions, multipliers, status)`. It
minimises `(a - target) @ M @ (a - target) / 2` subject to `G @ a <= h` and `low <= a <= high`,
and returns how many problems are not `SOLVED`. Every array is in C order, and is float64 unless
it says otherwise. A leading 1 is shared by the batch.

The inputs:

- `G` [B or 1, m, n] and `h` [B or 1, m]. A row whose h is +inf is off.
- `equal` [m], bool: the rows that mean `G @ a == h`.
- `low` and `high` [n], which the dtype of `actions` can hold. They may be infinite or equal.
- `targets` [B, n]. One beyond 1e100 is first brought that near, along its own direction.
- `metric` [0, 1 or B, n, n]: M, symmetric and positive definite. With none it is the identity.

The outputs, which the caller allocates:

- `actions` [B, n], float32 or float64, and NaN on failure. Every inequality holds in any order of
  summation, and equalities hold to rounding.
- `multipliers` [B, m + n]: (u, v), with `M @ (a - target) + G.T @ u + v == 0` before rounding.
  For `INFEASIBLE` they weigh the constraints that conflict, so that `G.T @ u + v == 0`. They are
  zero if an infinite h or crossed bounds are the cause.
- `status` [B], int8: a key of `EXPLANATIONS`.
"""

solve = _batch_solver(rounds=False)
"""`project` without the rounding. Its actions are float64, and meet the rows to rounding."""


def _signature(dtype: Any) -> tuple[Any, ...]:
    """Return the argument types of `project`. Writable inputs convert to these read-only ones."""
    double = types.float64
    rows = (double, 3), (double, 2), (types.boolean, 1)
    inputs = (*rows, (double, 1), (double, 1), (double, 2), (double, 3))
    return (
        *(types.Array(kind, rank, "C", readonly=True) for kind, rank in inputs),
        types.Array(dtype, 2, "C"),
        types.Array(double, 2, "C"),
        types.Array(types.int8, 1, "C"),
    )


_SIGNATURES = _signature(types.float32), _signature(types.float64)


def warm(dtype: DTypeLike) -> None:
    """Make `project` ready for actions of `dtype`, by compiling it or loading numba's cache.

    Afterwards no call compiles: arguments of any other dtype or layout raise TypeError.
    """
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InvalidInput(f"the projection expects float32 or float64, received {np.dtype(dtype)}")
    compile_for(project, _SIGNATURES, "the solver for linear constraints")
