"""Four float64 numbers that are added or multiplied at once.

LLVM maps them to whatever vector registers the processor has. Each lane follows IEEE 754 as a
scalar would. They are explicit because automatic vectorising pays only on much longer loops.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from shieldkit_plugins.solvers.quadratic.machine import operation

LANES = 4

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDEX = ir.IntType(32)


class _LanesType(types.Type):
    """numba's name for the vector."""


_lanes = _LanesType("shieldkit_lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer())


@operation
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Return `pointer[index : index + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_at(builder, *args), align=8)

    return _lanes(pointer, types.intp), emit


@operation
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Set `pointer[index : index + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _at(builder, args[0], args[1]), align=8)
        return context.get_dummy_value()

    return types.void(pointer, types.intp, _lanes), emit


@operation
def repeat(_: Any, value: Any) -> Any:
    """Return `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _VECTOR(ir.Undefined)
        for lane in range(LANES):
            vector = builder.insert_element(vector, args[0], _INDEX(lane))
        return vector

    return _lanes(types.float64), emit


@operation
def total(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = (builder.extract_element(args[0], _INDEX(lane)) for lane in range(LANES))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(_lanes), emit


@operation
def if_greater(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """Return `then if x > y else otherwise`, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


def _arithmetic(instruction: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)

    return operation(lambda _, x, y: (_lanes(_lanes, _lanes), emit))


plus, minus, times = _arithmetic("fadd"), _arithmetic("fsub"), _arithmetic("fmul")
