"""What a traced copy finds in place of NumPy's functions, `math` and some builtins.

The originals insist on real numbers, as in `np.zeros(2)[0] = x`, `math.sin(x)` and `float(x)`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit.graphs import machine
from shieldkit.tracing import algebra  # noqa: F401 (it registers its rules)
from shieldkit.tracing.arrays import Traced, call, holds_symbols, is_python, lifted, promoted
from shieldkit.tracing.recorder import Recorder

_SAME = "sin cos tan sinh cosh tanh exp expm1 log log1p log2 log10 sqrt fabs copysign fmod pow "
_SAME += "asin acos atan atan2 asinh acosh atanh hypot radians degrees isnan isinf isfinite"


class NumpyFunction:
    """Sends a call to the tracer even if its symbols are hidden in a list, or are yet to come."""

    def __init__(self, recorder: Recorder, function: Any) -> None:
        self._recorder, self._function = recorder, function

    def __call__(self, *given: Any, **options: Any) -> Any:
        if isinstance(self._function, np.ufunc) and "out" in options:
            return self._function(*given, **options)
        return call(self._recorder, self._function, given, options)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._function, name)
        return NumpyFunction(self._recorder, member) if callable(member) else member


class _Cast(type):
    """A number's type, such as `float`, that also converts symbols."""

    original: Any
    dtype: np.dtype[Any]

    def __call__(cls, *given: Any) -> Any:
        if len(given) != 1 or not isinstance(value := given[0], Traced):
            return cls.original(*given)
        return (value.astype if issubclass(cls.original, np.generic) else value.item)(cls.dtype)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    __hash__ = type.__hash__


class _Joiner:
    """`np.r_`, for arrays and numbers."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getitem__(self, parts: Any) -> Any:
        listed = parts if type(parts) is tuple else (parts,)
        return np.concatenate([np.atleast_1d(part) for part in promoted(self._recorder, listed)])


def substitutes(recorder: Recorder) -> dict[int, Any]:
    """Return the substitutes by the `id` of what they replace."""
    table: dict[int, Any] = {
        id(kind): _Cast(kind.__name__, (), {"original": kind, "dtype": np.dtype(kind)})
        for kind in (float, int, bool, np.float64, np.float32, np.int64, np.bool_)
    }
    table[id(np.r_)] = _Joiner(recorder)

    def replace(original: Callable[..., Any], on_symbols: Callable[..., Any]) -> None:
        table[id(original)] = lambda *given, **options: (
            on_symbols if holds_symbols(given) else original
        )(*given, **options)

    for name in _SAME.split():
        replace(getattr(math, name), functools.partial(_mathematical, recorder, name))
    for name in ("floor", "ceil", "trunc"):
        replace(getattr(math, name), functools.partial(_whole, recorder, name))
    replace(
        math.erf, lambda x: Traced(recorder, recorder.apply(machine.ERF, x.item().registers)).item()
    )
    replace(math.dist, functools.partial(_distance, recorder))
    for original, ufunc in ((max, np.maximum), (min, np.minimum)):
        table[id(original)] = functools.partial(_extreme, recorder, original, ufunc)
    return table


def _mathematical(recorder: Recorder, name: str, *given: Any) -> Any:
    ufunc = getattr(np, name)
    numbers = [lifted(recorder, each).item(float) for each in given]
    if len(numbers) != ufunc.nin and name != "hypot":
        recorder.refuse(f"math.{name} cannot be traced with {len(numbers)} arguments")
    result = functools.reduce(ufunc, numbers) if len(numbers) > 2 else ufunc(*numbers)
    if name in ("log", "log1p", "log2", "log10", "exp", "expm1", "sinh", "cosh", "pow", "atanh"):
        recorder.require(lifted(recorder, np.isfinite(result)).registers)  # `math` would raise
    elif name in ("sqrt", "asin", "acos", "acosh", "fmod", "sin", "cos", "tan"):
        recorder.require(lifted(recorder, result == result).registers)
    return lifted(recorder, result).item()


def _whole(recorder: Recorder, name: str, x: Any) -> Any:
    return lifted(recorder, getattr(np, name)(x)).item(int)


def _distance(recorder: Recorder, p: Any, q: Any) -> Any:
    gaps = lifted(recorder, p).astype(float) - lifted(recorder, q)
    return lifted(recorder, np.linalg.norm(gaps)).item()


def _extreme(
    recorder: Recorder, original: Any, ufunc: np.ufunc, *given: Any, **options: Any
) -> Any:
    """`max` or `min`, with no branch. Python's may drop a NaN, so here a NaN voids the result."""
    values = list(given[0] if len(given) == 1 else given)
    if options or not holds_symbols(values) or any(np.ndim(value) for value in values):
        return original(values, **options)
    # The result is one of the values, with its own type.
    dtypes, pythons = {lifted(recorder, v).dtype for v in values}, set(map(is_python, values))
    if len(dtypes) > 1 and np.dtype(np.float32) in dtypes:
        return original(values)
    result = lifted(recorder, functools.reduce(ufunc, values)).copy()
    recorder.require(lifted(recorder, result == result).registers)
    result.python = pythons.pop() if len(pythons) == len(dtypes) == 1 else None
    return result
