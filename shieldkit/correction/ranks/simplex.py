"""Minimising sums of positive linear costs, one sum after another, by the simplex method.

A cost is the largest of one or more rows `g @ a - h`, and has a level. The bounds come first, then
the required rows, and then each ranked constraint. A ranked cost of several rows gets a variable of
its own, which the rows may not exceed. The tableau gives every row's value in terms of n others,
the columns, each of which is a row held at zero or a variable. Once a level's sum is least, each of
its rows is kept on its side of zero, and the columns that would raise the sum are frozen. What is
left is exactly the set on which the sum is least, and the next level moves within it.

Every tolerance is relative to the terms that were summed, so scaling a constraint changes nothing.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from shieldkit.compiling import njit
from shieldkit.spaces.trees import Array

#: What became of a problem: it is solved, its required rows conflict, or it holds NaN or overflows.
SOLVED, CONFLICTING, FAILED = range(3)

_BOUNDS, REQUIRED, _IDLE = -1, 0, 2**30  # levels; an idle row binds nothing
CANCELLED = 1e-12  # what is left of a difference below this share of its terms is rounding
NOISE = 1e-14
_FLAT = 1e-10  # a slope below this share of its terms is none


class _Tableau(NamedTuple):
    """The rows of G; the upper bounds, lower bounds and elements of `a`; the costs' variables."""

    slopes: Array  # by row and column
    values: Array
    levels: Array
    weights: Array  # what a row was divided by
    sides: Array  # 1 where a row is kept at or above zero, and -1 at or below
    owners: Array  # by column: its row, or -1 for a variable
    frozen: Array


_inner = njit(cache=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inner
def _build(
    G: Array, h: Array, levels: Array, variables: Array, low: Array, high: Array, start: Array
) -> _Tableau:
    m, n = G.shape
    width = n
    for row in range(m):
        width = max(width, n + variables[row] + 1)
    size = m + 2 * n + width
    table = _Tableau(
        np.zeros((size, width)),
        np.zeros(size),
        np.full(size, _IDLE),
        np.zeros(size),
        np.full(size, -1),
        np.full(width, -1),
        np.full(width, 0),
    )
    for k in range(width):
        table.slopes[m + 2 * n + k, k] = 1.0
        table.values[m + 2 * n + k] = start[k] if k < n else -math.inf
    for k in range(n):
        table.frozen[k] = not low[k] < high[k]
        for block, sign, value in ((0, 1.0, start[k] - high[k]), (1, -1.0, low[k] - start[k])):
            if value > -math.inf:
                row = m + block * n + k
                table.levels[row], table.slopes[row, k], table.values[row] = _BOUNDS, sign, value
    for row in range(m):
        scaled = row if variables[row] < 0 else m + 3 * n + variables[row]
        for k in range(n):
            table.weights[scaled] = max(table.weights[scaled], abs(G[row, k]))
    for row in range(m):
        if abs(h[row]) < math.inf:
            scaled = row if variables[row] < 0 else m + 3 * n + variables[row]
            scale = table.weights[scaled] if table.weights[scaled] > 0.0 else 1.0
            table.weights[scaled], table.levels[scaled] = scale, levels[row]
            table.values[row] = excess(G, h, row, start)[0] / scale
            for k in range(n):
                table.slopes[row, k] = G[row, k] / scale
            if scaled != row:
                table.levels[row], table.slopes[row, n + variables[row]] = _BOUNDS, -1.0
                table.values[scaled] = max(table.values[scaled], table.values[row])
    for row in range(m):
        if variables[row] >= 0 and table.levels[row] == _BOUNDS:
            table.values[row] -= table.values[m + 3 * n + variables[row]]
    return table


@_inner
def _prices(table: _Tableau, level: int, k: int) -> tuple[float, float]:
    """Return how the level's sum grows as column k goes up, and down. Rounding counts as zero."""
    owner, slope, size = table.owners[k], 0.0, 0.0
    for row in range(len(table.values)):
        if table.levels[row] == level and table.sides[row] > 0 and row != owner:
            term = table.weights[row] * table.slopes[row, k]
            slope, size = slope + term, size + abs(term)
    up, down = slope, -slope
    if owner >= 0 and table.levels[owner] == level:
        up += table.weights[owner]
    elif owner >= 0:
        up, down = (up, math.inf) if table.sides[owner] > 0 else (math.inf, down)
    return (up if abs(up) > _FLAT * size else 0.0), (down if abs(down) > _FLAT * size else 0.0)


@_inner
def _pivot(table: _Tableau, row: int, k: int, step: float) -> None:
    """Move column k by `step`, which brings this row to zero, and let the row own the column."""
    slopes, values = table.slopes, table.values
    for other in range(len(values)):
        if other != row and slopes[other, k] != 0.0:
            value = values[other] + slopes[other, k] * step
            values[other] = value if abs(value) > NOISE * abs(values[other]) else 0.0
            share = slopes[other, k] / slopes[row, k]
            for j in range(slopes.shape[1]):
                slope = slopes[other, j] - share * slopes[row, j]
                slopes[other, j] = slope if abs(slope) > CANCELLED * abs(slopes[other, j]) else 0.0
            slopes[other, k] = share
    for j in range(slopes.shape[1]):
        slopes[row, j] = 1.0 if j == k else 0.0
    values[row], table.owners[k] = 0.0, row


@_inner
def _minimise(table: _Tableau, level: int) -> bool:
    """Make the level's sum least, and keep it so. Return False if rounding prevents that."""
    size, n = table.slopes.shape
    for row in range(size):
        if table.levels[row] == level and table.values[row] > 0.0:
            table.sides[row] = 1
    for turn in range(64 * size):
        # Taking the lowest row each time, which is Bland's rule, is slower but cannot cycle.
        careful = turn > 4 * size
        column, sign, best = -1, 0, math.inf
        for k in range(n):
            if not table.frozen[k]:
                up, down = _prices(table, level, k)
                key = float(table.owners[k]) if careful else min(up, down)
                if min(up, down) < 0.0 and key < best:
                    column, sign, best = k, 1 if up < 0.0 else -1, key
        if column < 0:
            for k in range(n):
                up, down = _prices(table, level, k)
                if min(up, down) > 0.0:
                    table.frozen[k] = True
                elif table.owners[k] >= 0 and table.levels[table.owners[k]] == level:
                    table.sides[table.owners[k]] = -1 if down == 0.0 else 1
            return True
        if table.owners[column] >= 0:
            table.sides[table.owners[column]] = sign
        blocking, step, steepest = -1, math.inf, 0.0
        for row in range(size):
            rate = -sign * table.sides[row] * table.slopes[row, column]
            if table.levels[row] <= level and rate > 0.0:
                room = max(table.sides[row] * table.values[row], 0.0) / rate
                if room < step or (room == step and rate > steepest and not careful):
                    blocking, step, steepest = row, room, rate
        if blocking < 0:
            break
        _pivot(table, blocking, column, sign * step)
    return False


@_inner
def excess(G: Array, h: Array, row: int, point: Array) -> tuple[float, float]:
    """Return `g @ point - h`, and the size of its terms."""
    total = size = 0.0
    for k in range(len(point)):
        total += G[row, k] * point[k]
        size += abs(G[row, k] * point[k])
    return total - h[row], size + abs(h[row])


@_inner
def _lead(table: _Tableau, variables: Array, n: int, row: int) -> int:
    """Return the row that equals this row's cost at every best point, or -1 if it is kept <= 0."""
    m, lead = len(variables), -1
    if variables[row] < 0:
        return row if table.sides[row] > 0 else -1
    if table.sides[m + 3 * n + variables[row]] > 0:
        for k in range(len(table.owners)):
            owner = table.owners[k]
            if table.frozen[k] and 0 <= owner < m and variables[owner] == variables[row]:
                lead = owner
    return lead


def read_only(kind: Any, rank: int) -> Any:
    return numba.types.Array(kind, rank, "C", readonly=True)  # writable arrays fit it too


VECTORS = read_only(numba.float64, 2)
ROWS = read_only(numba.float64, 3), VECTORS, read_only(numba.int64, 1)


# Fixed signatures compile on import, and so never in a decision.
@njit([(*ROWS, ROWS[2], VECTORS, VECTORS, VECTORS, numba.int64)], error_model="numpy")
def least_violations(
    G: Array,
    h: Array,
    levels: Array,
    variables: Array,
    low: Array,
    high: Array,
    starts: Array,
    size: int,
) -> tuple[Array, Array, Array]:
    """Solve `size` problems. A leading 1 stands for all of them.

    Args:
        G, h: The rows, [B or 1, m, n] and [B or 1, m].
        levels: Each row's, [m]: 0 if it is required, and else its constraint's rank, from 1.
        variables: For each row, [m], -1 if it is a cost by itself. The ranked costs of several rows
            are numbered from 0.
        low, high, starts: The bounds, and a point within them, each [B or 1, n]. An element that
            no sum depends on stays as it starts.

    Returns:
        A best point [B, n]; each row's lead, as `_lead` gives it, [B, m]; and the outcomes [B].
    """
    _, m, n = G.shape
    points, leads = np.zeros((size, n)), np.full((size, m), -1)
    outcomes = np.full(size, FAILED)
    for b in range(size):
        normals, offsets = G[b % len(G)], h[b % len(h)]
        floor, ceiling, start = low[b % len(low)], high[b % len(high)], starts[b % len(starts)]
        sound, possible, last = True, True, 0
        for row in range(m):
            sound &= not math.isnan(offsets[row])
            last = max(last, levels[row])
            for k in range(n):
                sound &= abs(normals[row, k]) < math.inf
        table = _build(normals, offsets, levels, variables, floor, ceiling, start)
        for level in range(last + 1):
            sound = sound and _minimise(table, level)
        for k in range(n):
            value = min(max(table.values[m + 2 * n + k], floor[k]), ceiling[k])
            if table.levels[m + k] == _BOUNDS and table.values[m + k] == 0.0:
                value = ceiling[k]
            elif table.levels[m + n + k] == _BOUNDS and table.values[m + n + k] == 0.0:
                value = floor[k]
            points[b, k] = value
            sound &= abs(value) < math.inf
        for row in range(m):
            leads[b, row] = _lead(table, variables, n, row)
            if levels[row] == REQUIRED and table.sides[row] > 0 and table.values[row] > 0.0:
                over, terms = excess(normals, offsets, row, points[b])
                possible &= over <= 1e-9 * terms
        if sound:
            outcomes[b] = SOLVED if possible else CONFLICTING
    return points, leads, outcomes
