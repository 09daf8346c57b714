"""The set on which linear violations are least, as half-spaces in the action alone."""

from __future__ import annotations

import math

import numba
import numpy as np

from shieldkit.compiling import njit
from shieldkit.correction.ranks.simplex import (
    CANCELLED,
    NOISE,
    REQUIRED,
    ROWS,
    VECTORS,
    excess,
    read_only,
)
from shieldkit.spaces.trees import Array

_SOLUTION = ROWS[2], VECTORS, read_only(numba.int64, 2)


@njit([(*ROWS, *_SOLUTION, VECTORS, VECTORS, numba.boolean)], error_model="numpy")
def best_sets(
    G: Array,
    h: Array,
    levels: Array,
    variables: Array,
    points: Array,
    leads: Array,
    targets: Array,
    room: Array,
    widen_all: bool,
) -> tuple[Array, Array, Array, Array]:
    """Describe the best points of `least_violations`, for the constraints that are broken there.

    A cost that is above zero equals its lead throughout that set. So the lead is turned round, the
    cost's other rows stay below it, and one more row bounds the sum of the leads. Row i, of level
    l, becomes row i + l - 1, and that sum follows its level. The levels must be ascending.

    Args:
        targets: The proposals as they would be executed, [B, n].
        room: How far each element may need to move when it is rounded, [B, n].
        widen_all: Whether the constraints that can hold count as broken too, and so make that room.

    Returns:
        G and h; whether each level is broken, [B, levels]; and whether the targets break those
        levels no more than the best points do, [B].
    """
    size, n = points.shape
    m = len(levels)
    last = levels[m - 1] if m else 0
    normals, offsets = np.zeros((size, m + last, n)), np.zeros((size, m + last))
    broken, as_good = np.zeros((size, last), np.bool_), np.zeros(size, np.bool_)
    for b in range(size):
        rows, limits, point, end = G[b % len(G)], h[b % len(h)], points[b], 0
        as_good[b] = True
        while end < m and levels[end] == REQUIRED:
            end += 1
        for level in range(1, last + 1):
            begin, least, noise, theirs, counted = end, 0.0, 0.0, 0.0, 0.0
            while end < m and levels[end] == level:
                end += 1
            total, infinite = end + level - 1, False
            for row in range(begin, end):
                place, lead = row + level - 1, leads[b, row]
                if not abs(limits[row]) < math.inf:  # no action changes this row's verdict
                    offsets[b, place] = math.inf
                    infinite |= limits[row] < 0.0
                    continue
                if row == begin or variables[row] < 0 or variables[row] != variables[row - 1]:
                    counted = 0.0  # another cost begins
                more = max(excess(rows, limits, row, targets[b])[0] - counted, 0.0)
                theirs, counted = theirs + more, counted + more
                own = 0.0 if lead == row else 1.0
                offsets[b, place] = own * limits[row] - (limits[lead] if lead >= 0 else 0.0)
                for k in range(n):
                    normals[b, place, k] = own * rows[row, k] - (rows[lead, k] if lead >= 0 else 0)
                    offsets[b, place] += abs(normals[b, place, k]) * room[b, k]
                if lead == row:
                    over, terms = excess(rows, limits, row, point)
                    least, noise = least + over, noise + NOISE * terms
                    for k in range(n):
                        both = normals[b, total, k] + rows[row, k]
                        cancels = abs(both) <= CANCELLED * abs(rows[row, k])
                        normals[b, total, k] = 0.0 if cancels else both
            for k in range(n):
                slope = normals[b, total, k]
                offsets[b, total] += slope * point[k] + abs(slope) * room[b, k]
            if least > noise or infinite or widen_all:
                broken[b, level - 1] = True
                as_good[b] &= theirs <= least + noise
    return normals, offsets, broken, as_good
