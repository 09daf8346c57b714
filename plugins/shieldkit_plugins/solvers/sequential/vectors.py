"""Small operations on runs of numbers."""

from __future__ import annotations

from shieldkit.compiling import subroutine
from shieldkit_plugins.solvers.quadratic.machine import Pointer, not_unrolled


@subroutine
def copy(source: Pointer, into: Pointer, count: int) -> None:
    for j in range(not_unrolled(count)):
        into[j] = source[j]


@subroutine
def fill(into: Pointer, value: float, count: int) -> None:
    for j in range(not_unrolled(count)):
        into[j] = value


@subroutine
def subtract(x: Pointer, y: Pointer, into: Pointer, n: int) -> None:
    for j in range(not_unrolled(n)):
        into[j] = x[j] - y[j]


@subroutine
def reach(gradient: Pointer, scale: Pointer, n: int) -> float:
    """Return how far a cost can move if each element moves by its `scale`."""
    total = 0.0
    for j in range(not_unrolled(n)):
        total += abs(gradient[j]) * scale[j]
    return total


@subroutine
def times(matrix: Pointer, vector: Pointer, into: Pointer, n: int) -> float:
    """Write `matrix @ vector`, and return its inner product with `vector`."""
    square = 0.0
    for i in range(not_unrolled(n)):
        total = 0.0
        for j in range(n):
            total += matrix[i * n + j] * vector[j]
        into[i] = total
        square += total * vector[i]
    return square
