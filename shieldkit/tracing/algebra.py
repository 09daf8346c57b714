"""NumPy's linear algebra on symbols. Importing this adds its rules to those of `functions.py`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from shieldkit.graphs import machine
from shieldkit.tracing.arrays import COMPUTING, Traced, lifted
from shieldkit.tracing.functions import array_of, chosen_by, rule_for, rule_for_each
from shieldkit.tracing.recorder import Recorder

# A fixed matrix of this many elements is taken for a layer of a network.
_LAYER_ELEMENTS, _MOST_LAYERS = 128, 12


class _Term:
    """One register, for the functions that NumPy can apply to any objects that add and multiply."""

    def __init__(self, recorder: Recorder, register: int) -> None:
        self.recorder, self.register = recorder, register

    def _with(self, operation: int, other: Any) -> _Term:
        r = self.recorder
        r.spend(1)
        second = other.register if type(other) is _Term else r.assembler.constant(other)
        return _Term(r, r.assembler.apply(operation, self.register, second))

    def __add__(self, other: Any) -> Any:
        return self if type(other) is int and not other else self._with(machine.ADD, other)

    def __sub__(self, other: Any) -> Any:
        return self._with(machine.SUB, other)

    def __mul__(self, other: Any) -> Any:
        return self._with(machine.MUL, other)

    def conjugate(self) -> _Term:
        return self

    __radd__, __rmul__ = __add__, __mul__


@rule_for_each(COMPUTING, "dot matmul vecdot inner outer tensordot einsum cross kron trace diff")
def _bilinear(function: Any, r: Recorder, *given: Any, **options: Any) -> Traced:
    first = int(function is np.einsum)
    end = len(given) if first else 1 if function in (np.trace, np.diff) else 2
    arrays = [lifted(r, each) for each in given[first:end]]
    dtype = np.result_type(*(array.dtype for array in arrays))
    if dtype == np.float32 and r.nearly:
        wide = *given[:first], *(array.astype(float) for array in arrays), *given[end:]
        rounded: Traced = _bilinear(function, r, *wide, **options).astype(dtype)
        return rounded
    if dtype != np.float64:
        raise TypeError("its result is not float64")
    if function in (np.dot, np.matmul) and _is_layer(r, *arrays):
        vector, matrix = arrays
        results = r.layer(vector.registers.ravel().tolist(), np.array(matrix.known(), float))
        return Traced(r, np.reshape(results, (*vector.shape[:-1], -1)))
    terms = np.frompyfunc(functools.partial(_Term, r), 1, 1)
    operands = [np.asarray(terms(array.registers), object) for array in arrays]
    result = np.asarray(function(*given[:first], *operands, *given[end:], **options), object)
    registers = [t.register if type(t) is _Term else r.assembler.constant(t) for t in result.flat]
    return Traced(r, np.reshape(registers, result.shape))


def _is_layer(r: Recorder, vector: Traced, matrix: Traced) -> bool:
    return bool(
        matrix.ndim == 2
        and matrix.size >= _LAYER_ELEMENTS
        and vector.shape[-1:] == (vector.size,) == matrix.shape[:1]
        and matrix.shape[1] <= len(r.spare)
        and len(r.layers) < _MOST_LAYERS
        and matrix.known() is not None
    )


@rule_for(COMPUTING, np.polyval)
def _polyval(r: Recorder, coefficients: Any, x: Any) -> Any:
    x = lifted(r, x)
    return functools.reduce(lambda y, c: y * x + c, lifted(r, coefficients), np.zeros_like(x))


@rule_for(COMPUTING, np.linalg.solve)
def _solve(r: Recorder, matrix: Any, right: Any) -> Any:
    """Gauss-Jordan elimination, with the largest pivot chosen as the tape runs."""
    if np.result_type(lifted(r, matrix).dtype, lifted(r, right).dtype) == np.float32:
        if not r.nearly:
            raise TypeError("its result is not float64")
        return _solve(r, array_of(r, matrix, float), right).astype(np.float32)
    matrix, right = array_of(r, matrix, float), array_of(r, right, float)
    if right.ndim == 1:
        return _solve(r, matrix, right[:, None])[..., 0]
    lead, size = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), matrix.shape[-1]
    sides = [np.broadcast_to(side, lead + side.shape[-2:]) for side in (matrix, right)]
    rows = list(np.moveaxis(np.concatenate(sides, axis=-1), -2, 0))
    for at in range(size):  # each turn drops the first column
        for other in range(at + 1, size):
            swap, pair = abs(rows[other][..., :1]) > abs(rows[at][..., :1]), (rows[at], rows[other])
            rows[other], rows[at] = chosen_by(r, swap, *pair), chosen_by(r, swap, *pair[::-1])
        r.require(lifted(r, abs(rows[at][..., 0]) > 0).registers)
        pivot = rows[at][..., 1:] / rows[at][..., :1]
        rows = [pivot if i == at else x[..., 1:] - x[..., :1] * pivot for i, x in enumerate(rows)]
    return np.stack(rows, axis=-2)


@rule_for(COMPUTING, np.linalg.inv)
def _inverse(r: Recorder, matrix: Any) -> Any:
    matrix = lifted(r, matrix)
    return _solve(r, matrix, np.eye(matrix.shape[-1], dtype=matrix.dtype))
