"""NumPy's array functions on symbols. Importing this fills the tables of `arrays.py`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from shieldkit.tracing.arrays import ARRANGING, COMPUTING, Traced, call, lifted, promoted
from shieldkit.tracing.recorder import Recorder

Rule = Callable[..., Any]

# NumPy adds up fewer numbers than this one after another.
_IN_TURN = 8


def rule_for(table: dict[Any, Rule], *functions: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(functions, rule))
        return rule

    return register


def rule_for_each(table: dict[Any, Rule], names: str) -> Callable[[Rule], Rule]:
    """Register `rule(function, recorder, ...)` for each of NumPy's functions of these names."""

    def register(rule: Rule) -> Rule:
        for function in (getattr(np, name) for name in names.split()):
            table[function] = functools.partial(rule, function)
        return rule

    return register


# Moving elements


@rule_for_each(
    ARRANGING,
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to tile repeat flip "
    "fliplr flipud roll copy atleast_1d atleast_2d diagonal split array_split hsplit vsplit delete "
    "take_along_axis matrix_transpose",
)
def _moved(function: Any, r: Recorder, array: Any, *given: Any, **options: Any) -> Any:
    array = lifted(r, array)
    given = tuple(np.asarray(each) if isinstance(each, Traced) else each for each in given)
    moved = function(array.registers, *given, **options)
    return list(map(array.like, moved)) if isinstance(moved, list) else array.like(moved)


@rule_for_each(ARRANGING, "concatenate stack hstack vstack dstack column_stack")
def _joined(function: Any, r: Recorder, arrays: Any, *given: Any, **options: Any) -> Any:
    parts, dtype = [lifted(r, array) for array in arrays], options.pop("dtype", None)
    registers = function([part.registers for part in parts], *given, **options)
    joined = Traced(r, registers, np.result_type(*(part.dtype for part in parts)))
    return joined if dtype is None else joined.astype(dtype)


@rule_for_each(ARRANGING, "diag triu tril")
def _with_zeros(function: Any, r: Recorder, array: Any, k: int = 0) -> Any:
    array = lifted(r, array)
    shifted = function(array.registers + 1, k)
    return array.like(np.where(shifted, shifted - 1, r.constants(0.0)))


@rule_for_each(ARRANGING, "shape ndim size")
def _measured(function: Any, r: Recorder, array: Any, *given: Any) -> Any:
    return function(lifted(r, array).registers, *given)


@rule_for(ARRANGING, np.array)
def array_of(r: Recorder, value: Any, dtype: Any = None, copy: Any = True, ndmin: int = 0) -> Any:
    array = lifted(r, value)
    array = array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
    return array.reshape((1,) * (ndmin - array.ndim) + array.shape)


@rule_for(ARRANGING, np.asarray, np.asanyarray, np.ascontiguousarray)
def _as_array(r: Recorder, value: Any, dtype: Any = None) -> Any:
    return array_of(r, value, dtype, copy=False)


@rule_for(ARRANGING, np.full)
def _full(r: Recorder, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    value = array_of(r, fill_value, dtype)
    return value.like(np.broadcast_to(value.registers, shape).copy())


@rule_for(ARRANGING, np.empty)
def _empty(r: Recorder, shape: Any, dtype: Any = float) -> Any:
    return _full(r, shape, math.nan if np.dtype(dtype).kind == "f" else 0, dtype)


@rule_for_each(ARRANGING, "zeros_like ones_like empty_like full_like")
def _alike(function: Any, r: Recorder, array: Any, *given: Any, **options: Any) -> Any:
    array = lifted(r, array)
    options = {"shape": array.shape, "dtype": array.dtype} | options
    if given and function is not np.full_like:
        options["dtype"], given = given[0], ()
    maker = getattr(np, function.__name__.removesuffix("_like"))
    return call(r, maker, (options.pop("shape"), *given), options)


@rule_for(COMPUTING, np.append)
def _append(r: Recorder, array: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([lifted(r, array), lifted(r, values)], axis=axis)


@rule_for(COMPUTING, np.take)
def _take(r: Recorder, array: Any, indices: Any, axis: int | None = None) -> Any:
    array = lifted(r, array)
    if axis is None:
        return array.ravel()[indices]
    return array[(*[slice(None)] * (axis % array.ndim), indices)]


# Choosing


@rule_for(COMPUTING, np.where)
def chosen_by(r: Recorder, condition: Any, chosen: Any, otherwise: Any) -> Traced:
    one, other = promoted(r, (chosen, otherwise))
    return one.like(r.where(lifted(r, condition).registers, one.registers, other.registers))


@rule_for(COMPUTING, np.select)
def _select(r: Recorder, conditions: Any, choices: Any, default: Any = 0) -> Any:
    *choices, default = promoted(r, [*choices, default])
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = chosen_by(r, condition, choice, default)
    return default


@rule_for(COMPUTING, np.clip)
def _clip(r: Recorder, array: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Any:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise TypeError(f"it is given {next(iter(named))}=")
    array = promoted(r, [array_of(r, array), *(end for end in (low, high) if end is not None)])[0]
    array = array if low is None else call(r, np.maximum, (array, low), {})
    return array if high is None else call(r, np.minimum, (array, high), {})


@rule_for(COMPUTING, np.nan_to_num)
def _nan_to_num(
    r: Recorder, array: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if (x := lifted(r, array)).dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return _select(r, [x != x, x == math.inf, x == -math.inf], [nan, *ends], x)


@rule_for(COMPUTING, np.round, np.around)
def _round(r: Recorder, array: Any, decimals: int = 0) -> Any:
    x: Any = lifted(r, array)
    if decimals < 0:
        raise ValueError("its decimals are negative")
    return np.rint(x * 10.0**decimals) / 10.0**decimals if x.dtype.kind == "f" else x.copy()


@rule_for(COMPUTING, np.interp)
def _interp(r: Recorder, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (array_of(r, each, float) for each in (x, xp, fp))
    result = fp[0] if left is None else left
    for at in range(len(xp) - 1):
        slope = (fp[at + 1] - fp[at]) / (xp[at + 1] - xp[at])
        result = chosen_by(r, x >= xp[at], slope * (x - xp[at]) + fp[at], result)
    ends = [x, fp[-1] if right is None else right, fp[-1]]
    return _select(r, [x != x, x > xp[-1], x == xp[-1]], ends, result)


# Reducing


def _slices(r: Recorder, ufunc: np.ufunc, array: Any, axis: Any) -> tuple[Traced, tuple[int, ...]]:
    """Return the array with the axes to reduce as its first, and those axes."""
    array = lifted(r, array)
    if ufunc in (np.logical_and, np.logical_or):
        array = array.astype(bool)
    elif array.dtype == bool and ufunc in (np.add, np.multiply):
        array = array.astype(np.int64)
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    moved = np.moveaxis(array.registers, axes, range(len(axes)))
    count = math.prod(moved.shape[: len(axes)])
    return array.like(moved.reshape(count, *moved.shape[len(axes) :]).copy()), axes


@rule_for(COMPUTING, "reduce")
def _reduce(
    r: Recorder,
    ufunc: Any,
    array: Any,
    axis: Any = 0,
    *,
    keepdims: bool = False,
    initial: Any = None,
) -> Any:
    slices, axes = _slices(r, ufunc, array, axis)
    in_turn = r.nearly or (len(slices) < _IN_TURN and len(axes) < 2 and initial is None)
    if slices.dtype == np.float32 and ufunc in (np.add, np.multiply) and not in_turn:
        r.refuse(f"the order in which NumPy combines {len(slices)} float32 numbers is not known")
    start = [] if initial is None else [_full(r, slices.shape[1:], initial, slices.dtype)]
    result = lifted(r, functools.reduce(ufunc, [*start, *slices]))
    return np.expand_dims(result, axes) if keepdims else result


@rule_for(COMPUTING, "accumulate")
def _accumulate(r: Recorder, ufunc: Any, array: Any, axis: int = 0) -> Any:
    steps: Any = lifted(r, list(itertools.accumulate(_slices(r, ufunc, array, axis)[0], ufunc)))
    return np.moveaxis(steps, 0, axis)


_REDUCERS: dict[str, Any] = {"sum": np.add, "prod": np.multiply}
_REDUCERS |= {"all": np.logical_and, "any": np.logical_or}
_REDUCERS |= {"max": np.maximum, "amax": np.maximum, "min": np.minimum, "amin": np.minimum}


@rule_for_each(COMPUTING, " ".join(_REDUCERS))
def _reduced(function: Any, r: Recorder, array: Any, axis: Any = None, **options: Any) -> Any:
    return _reduce(r, _REDUCERS[function.__name__], array, axis, **options)


@rule_for_each(COMPUTING, "cumsum cumprod")
def _accumulated(function: Any, r: Recorder, array: Any, axis: int | None = None) -> Any:
    array = lifted(r, array).ravel() if axis is None else array
    return _accumulate(r, _REDUCERS[function.__name__[3:]], array, axis or 0)


@rule_for(COMPUTING, np.mean)
def _mean(r: Recorder, array: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _reduce(r, np.add, array, axis, keepdims=keepdims)
    return total / (lifted(r, array).size // total.size)


@rule_for_each(COMPUTING, "var std")
def _spread(function: Any, r: Recorder, array: Any, axis: Any = None, **options: Any) -> Any:
    squares = (lifted(r, array) - _mean(r, array, axis, keepdims=True)) ** 2
    variance = _mean(r, squares, axis, **options)
    return variance if function is np.var else np.sqrt(variance)


@rule_for_each(COMPUTING, "argmax argmin")
def _position(function: Any, r: Recorder, array: Any, axis: int | None = None) -> Any:
    best, *others = _slices(r, np.maximum, array, axis)[0]
    position = _full(r, best.shape, 0)
    for at, other in enumerate(others, 1):  # the first NaN wins
        better = ~(other <= best if function is np.argmax else other >= best) & (best == best)
        best, position = chosen_by(r, better, other, best), chosen_by(r, better, at, position)
    return position


@rule_for(COMPUTING, np.linalg.norm)
def _norm(r: Recorder, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if (x := lifted(r, x)).dtype != np.float32:
        x = x.astype(float)
    elif ord in (None, 2) and axis is None and not r.nearly:
        r.refuse("NumPy's norm in float32 cannot be reproduced to the last bit")
    if ord is not None and (x.ndim != 1 if axis is None else np.ndim(axis)):
        raise ValueError("it is a matrix norm")
    if ord in (None, 2):
        return np.sqrt(_reduce(r, np.add, x * x, axis, keepdims=keepdims))
    ufunc = {1: np.add, math.inf: np.maximum, -math.inf: np.minimum}[ord]
    return _reduce(r, ufunc, abs(x), axis, keepdims=keepdims)
