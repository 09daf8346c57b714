"""Whether `G @ a - h <= 0` holds in float64 however the products are summed.

In any order, with or without fused multiply-adds, a sum of n products is within about
n 2^-53 sum|g_j a_j| of the true value. A row with twice that much slack here therefore holds
for everyone. A row with less holds for everyone if every order gives the same sum.
"""

from __future__ import annotations

import math

import numpy as np

from shieldkit.compiling import inlined, subroutine
from shieldkit_plugins.solvers.quadratic.machine import (
    EPSILON,
    Pointer,
    advance,
    dot_and_size,
    multiply_add,
    not_unrolled,
    power_of_two,
)
from shieldkit_plugins.solvers.quadratic.problem import Problem, Workspace

# Covers products that underflow, whose error is not relative to their size.
UNDERFLOW = 2.0**-1022


@inlined
def error_bound(size: float, n: int) -> float:
    """Return how far two evaluations can differ, for n terms whose magnitudes sum to `size`."""
    return (n + 1) * EPSILON * size + UNDERFLOW


@subroutine
def _order_free(row: Pointer, point: Pointer, n: int, size: float) -> bool:
    """Return whether every order of summation gives the same inner product.

    One term is rounded once, and so is the sum of two exact ones. More exact terms add up without
    rounding if all are multiples of the last place of `size`, which bounds every partial sum.
    """
    terms, exact, aligned = 0, True, True
    place = power_of_two(size) * EPSILON
    for j in range(not_unrolled(n)):
        if row[j] != 0.0 and point[j] != 0.0:
            term = row[j] * point[j]
            terms += 1
            # The error of a product near the underflow threshold is itself rounded away.
            exact &= abs(term) > 2.0**-900 and multiply_add(row[j], point[j], -term) == 0.0
            aligned &= term / place == np.floor(term / place)
    return terms <= 1 or (exact and (terms == 2 or aligned))


@inlined
def holds(row: Pointer, level: float, point: Pointer, n: int) -> bool:
    """Return whether `row @ point - level <= 0` is certain."""
    value, size = dot_and_size(row, point, n)
    if not size < math.inf:
        return False
    slack = level - value
    return slack >= error_bound(size, n) or (slack >= 0.0 and _order_free(row, point, n, size))


@subroutine
def first_doubtful(problem: Problem, work: Workspace) -> int:
    """Return the first inequality row that is not certain at `work.rounded`, or -1.

    The solver's last scan clears most rows: a score is a slack over |row|_1, so it changes by no
    more than the largest change in a coordinate.
    """
    n = problem.n
    distance = size = 0.0
    for j in range(not_unrolled(n)):
        distance = max(distance, abs(work.rounded[j] - work.scanned[j]))
        size = max(size, abs(work.rounded[j]))
    # A weight is at most 2^1000, so the last term covers products that underflow.
    clear = -2.0 * (distance + 2.0 * error_bound(size + distance, n)) - n * 2.0**-70
    for i in range(problem.m):
        if (-math.inf < work.score[i] < clear) or problem.equal[i] or problem.h[i] == math.inf:
            continue
        if not holds(advance(problem.G, i * n), problem.h[i], work.rounded, n):
            return i
    return -1
