"""The machine operations that numba does not offer: raw pointers and exact float tricks.

The solver's loops are a few elements long, so an array's reference count and its handling of
negative indices would cost more than the arithmetic. The kernels take pointers instead, and
`batch` checks every shape once before it makes them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, cast

from numba import types
from numba.extending import intrinsic

from shieldkit.compiling import inlined

Pointer: TypeAlias = Any
"""The address of a run of numbers, indexed from 0. Matrices are stored row after row."""

EPSILON = 2.0**-52


def operation(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function by its signature and the instructions that it emits."""
    return cast("Callable[..., Any]", intrinsic(definition))


@operation
def address(_: Any, array: Any) -> Any:
    """Return a pointer to the first element of a C-contiguous array."""
    if array.layout != "C":
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    # numba cannot load a bool through a pointer, and stores one as a byte.
    element = types.uint8 if array.dtype == types.boolean else array.dtype
    return types.CPointer(element)(array), emit


@operation
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """Return the pointer `count` elements further on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), emit


@operation
def reinterpret(_: Any, pointer: Any, dtype: Any) -> Any:
    """Return the same address as a pointer to `dtype`."""
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, dtype), emit


@operation
def is_null(_: Any, pointer: Any) -> Any:
    """Return whether `allocate` failed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.icmp_unsigned("==", args[0], args[0].type(None))

    return types.boolean(pointer), emit


@operation
def power_of_two(_: Any, value: Any) -> Any:
    """Return the largest power of two that is at most |value|, or 0 below the normal range."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        exponent = context.get_constant(types.int64, 0x7FF << 52)
        bits = builder.and_(builder.bitcast(args[0], exponent.type), exponent)
        return builder.bitcast(bits, args[0].type)

    return types.float64(types.float64), emit


@operation
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Any:
    """Return x * y + z with a single rounding."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(types.float64, types.float64, types.float64), emit


@operation
def not_unrolled(_: Any, count: Any) -> Any:
    """Return `count`, and keep LLVM from unrolling or vectorising the calling function's loops.

    Written as `range(not_unrolled(n))`. Those transformations are repeated at every level of
    calls, so they multiply the compile time, and on loops of a few elements they also lose speed.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noimplicitfloat")
        return args[0]

    return types.intp(types.intp), emit


allocate: Any = types.ExternalFunction("malloc", types.CPointer(types.float64)(types.intp))
release: Any = types.ExternalFunction("free", types.void(types.CPointer(types.float64)))


@inlined
def dot(x: Pointer, y: Pointer, n: int) -> float:
    """Return the inner product of two runs of `n` numbers."""
    total = 0.0
    for j in range(not_unrolled(n)):
        total += x[j] * y[j]
    return total


@inlined
def dot_and_size(x: Pointer, y: Pointer, n: int) -> tuple[float, float]:
    """Return the inner product, and the sum of its terms' sizes, which bounds its error."""
    total = size = 0.0
    for j in range(not_unrolled(n)):
        term = x[j] * y[j]
        total += term
        size += abs(term)
    return total, size


@inlined
def largest(x: Pointer, n: int) -> float:
    """Return the largest magnitude among `n` numbers, ignoring NaN."""
    result = 0.0
    for j in range(not_unrolled(n)):
        size = abs(x[j])
        result = size if size > result else result
    return result
