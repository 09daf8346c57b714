"""NumPy's ufuncs in the machine's operations, with NumPy's answers for NaN and infinities."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from shieldkit.graphs import machine as m
from shieldkit.spaces.trees import Array
from shieldkit.tracing.recorder import Recorder

#: From here on, every float is a whole number; from twice this, not every whole number is a float.
WHOLE = 2.0**52

_DIRECT = {
    **{"add": m.ADD, "subtract": m.SUB, "multiply": m.MUL, "divide": m.DIV, "negative": m.NEG},
    **{"square": m.SQ, "reciprocal": m.INV, "absolute": m.FABS, "fabs": m.FABS, "sqrt": m.SQRT},
    **{"less": m.LT, "less_equal": m.LE, "equal": m.EQ, "not_equal": m.NE, "hypot": m.HYPOT},
    **{"logical_not": m.NOT, "logical_and": m.AND, "logical_or": m.OR, "arctan2": m.ATAN2},
    **{"maximum": m.FMAX, "minimum": m.FMIN, "sin": m.SIN, "cos": m.COS, "tan": m.TAN},
    **{"arcsin": m.ASIN, "arccos": m.ACOS, "arctan": m.ATAN, "exp": m.EXP, "expm1": m.EXPM1},
    **{"log": m.LOG, "log1p": m.LOG1P, "sinh": m.SINH, "cosh": m.COSH, "tanh": m.TANH},
    **{"arcsinh": m.ASINH, "arccosh": m.ACOSH, "arctanh": m.ATANH, "floor": m.FLOOR},
    **{"ceil": m.CEIL, "sign": m.SIGN, "copysign": m.COPYSIGN, "fmod": m.FMOD, "erf": m.ERF},
}
#: Rounding the float64 result of these to float32 gives just what NumPy computes in float32.
ROUNDED_ONCE = {
    *("add", "subtract", "multiply", "divide", "square", "reciprocal", "sqrt", "remainder"),
}
#: These give a float32 for float32 operands, with no rounding at all.
NEVER_ROUNDED = {
    *("negative", "positive", "absolute", "fabs", "maximum", "minimum", "fmax", "fmin", "clip"),
    *("floor", "ceil", "trunc", "rint", "sign", "copysign", "fmod"),
}
#: What these ufuncs mean for bools.
ON_BOOLS = {
    **{"add": "logical_or", "multiply": "logical_and", "bitwise_and": "logical_and"},
    **{"bitwise_or": "logical_or", "bitwise_xor": "logical_xor", "invert": "logical_not"},
}


def _power(r: Recorder, x: Array, y: Array) -> Array:
    if y.size == 1 and y.ndim <= x.ndim:  # NumPy's own short cuts
        exponent = r.assembler.constants.get(y.item())
        if exponent in (2, 0.5, -1):
            return r.apply(m.SQ if exponent == 2 else m.SQRT if exponent == 0.5 else m.INV, x)
        if exponent == 1:
            return x
    return r.apply(m.POW, x, y)


def _rint(r: Recorder, x: Array) -> Array:
    size = r.apply(m.FABS, x)
    # The sum rounds to even. The floor changes nothing but the derivative, which it makes zero.
    rounded = r.apply(m.FLOOR, r.apply(m.SUB, r.apply(m.ADD, size, WHOLE), WHOLE))
    return r.where(r.apply(m.LT, size, WHOLE), r.apply(m.COPYSIGN, rounded, x), x)


def _wraps(r: Recorder, rest: Array, y: Array) -> Array:
    """Return where C's remainder has the wrong sign for Python's."""
    return r.apply(m.AND, rest, r.apply(m.NE, r.apply(m.LT, y, 0.0), r.apply(m.LT, rest, 0.0)))


def _remainder(r: Recorder, x: Array, y: Array) -> Array:
    rest = r.apply(m.FMOD, x, y)
    signed = r.where(rest, rest, r.apply(m.COPYSIGN, 0.0, y))
    return r.where(_wraps(r, rest, y), r.apply(m.ADD, rest, y), signed)


def _floor_divide(r: Recorder, x: Array, y: Array) -> Array:
    rest, plain = r.apply(m.FMOD, x, y), r.apply(m.DIV, x, y)
    near = r.apply(m.SUB, r.apply(m.DIV, r.apply(m.SUB, x, rest), y), _wraps(r, rest, y))
    floor = r.apply(m.FLOOR, near)
    whole = r.apply(m.ADD, floor, r.apply(m.LT, 0.5, r.apply(m.SUB, near, floor)))
    return r.where(y, r.where(near, whole, r.apply(m.COPYSIGN, 0.0, plain)), plain)


def _without_nan(operation: int) -> Callable[..., Array]:
    return lambda r, x, y: r.where(
        r.apply(m.NE, x, x), y, r.where(r.apply(m.NE, y, y), x, r.apply(operation, x, y))
    )


def _logaddexp(r: Recorder, x: Array, y: Array) -> Array:
    gap = r.apply(m.NEG, r.apply(m.FABS, r.apply(m.SUB, x, y)))
    unequal = r.apply(m.ADD, r.apply(m.FMAX, x, y), r.apply(m.LOG1P, r.apply(m.EXP, gap)))
    return r.where(r.apply(m.EQ, x, y), r.apply(m.ADD, x, math.log(2)), unequal)


def _scaled(factor: float) -> Callable[..., Array]:
    return lambda r, x: r.apply(m.MUL, x, factor)


def _direct(operation: int) -> Callable[..., Array]:
    return lambda r, *operands: r.apply(operation, *operands)


#: By a ufunc's name, `rule(recorder, *registers) -> registers`.
UFUNCS: dict[str, Callable[..., Any]] = {name: _direct(op) for name, op in _DIRECT.items()} | {
    "positive": lambda r, x: x,
    "greater": lambda r, x, y: r.apply(m.LT, y, x),
    "greater_equal": lambda r, x, y: r.apply(m.LE, y, x),
    "logical_xor": lambda r, x, y: r.apply(m.NE, r.apply(m.NOT, x), r.apply(m.NOT, y)),
    "isnan": lambda r, x: r.apply(m.NE, x, x),
    "isinf": lambda r, x: r.apply(m.EQ, r.apply(m.FABS, x), math.inf),
    "isfinite": lambda r, x: r.apply(m.LT, r.apply(m.FABS, x), math.inf),
    "trunc": lambda r, x: r.apply(m.COPYSIGN, r.apply(m.FLOOR, r.apply(m.FABS, x)), x),
    "clip": lambda r, x, low, high: r.apply(m.FMIN, r.apply(m.FMAX, x, low), high),
    "exp2": lambda r, x: r.apply(m.POW, 2.0, x),
    "log2": lambda r, x: r.apply(m.DIV, r.apply(m.LOG, x), math.log(2)),
    "log10": lambda r, x: r.apply(m.DIV, r.apply(m.LOG, x), math.log(10)),
    "expit": lambda r, x: r.apply(m.INV, r.apply(m.ADD, 1.0, r.apply(m.EXP, r.apply(m.NEG, x)))),
    "power": _power,
    "float_power": _power,
    "rint": _rint,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "fmax": _without_nan(m.FMAX),
    "fmin": _without_nan(m.FMIN),
    "logaddexp": _logaddexp,
    **dict.fromkeys(("radians", "deg2rad"), _scaled(math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), _scaled(180 / math.pi)),
}
