"""Turning what a caller passed into arrays of a known shape, or saying what was expected."""

from __future__ import annotations

import reprlib
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from shieldkit.errors import ComponentError, InvalidInput
from shieldkit.spaces import tensors
from shieldkit.spaces.trees import Array


def show(value: Any) -> str:
    """Describe a value in one short line, for an error message."""
    if type(value) is int and abs(value) < 2**63:
        return str(value)
    if isinstance(value, FunctionType | type):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
    if type(value) in (dict, tuple) and len(value) <= 8 and _holds_arrays(value):
        if type(value) is tuple:
            return f"({', '.join(map(show, value))}{',' * (len(value) == 1)})"
        return "{" + ", ".join(f"{key!r}: {show(part)}" for key, part in value.items()) + "}"
    value = tensors.moved(value, None)
    if isinstance(value, ndarray) and value.size > 8:
        return f"an array of {value.dtype} with shape {value.shape}"
    if type(value) is ndarray and value.ndim == 1 and value.size <= 6 and value.dtype.kind == "f":
        return str(value.tolist())  # as below, but a batch may log thousands of these
    return reprlib.repr(value.tolist() if isinstance(value, ndarray | np.generic) else value)


def _holds_arrays(value: Any, depth: int = 4) -> bool:
    """Return whether a value is dicts and tuples of numbers, a few levels deep at most."""
    if type(value) in (dict, tuple):
        parts = value.values() if type(value) is dict else value
        return depth > 0 and all(_holds_arrays(part, depth - 1) for part in parts)
    return isinstance(value, ndarray | np.generic | int | float)


def numbers(value: Any, shape: tuple[int, ...] | None, what: str) -> Array:
    """Return `value` as a new C-ordered NumPy array of numbers, with `shape` if that is given."""
    array: Array = value if type(value) is ndarray else _as_numpy(value, what)
    if array.dtype.kind not in "fiub":
        raise InvalidInput(f"{what} must be numbers; received {show(value)}")
    if shape is not None and array.shape != shape:
        raise InvalidInput(f"{what} must have shape {shape}; received shape {array.shape}")
    return array.copy()


def _as_numpy(value: Any, what: str) -> Array:
    try:
        if has_masked(value):  # what a masked array hides is unknown
            value = value.astype(np.float64).filled(np.nan)
        return np.asarray(tensors.moved(value, None))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"{what} must be numbers; received {show(value)} ({error})") from None


def has_masked(value: Any) -> bool:
    """Return whether a masked array hides elements, which `np.asarray` would silently uncover."""
    return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))


def returned_numbers(result: Any, lead: tuple[int, ...], label: str, columns: bool = True) -> Array:
    """Return what a component gave as float64 with shape `lead`, or `(*lead, k)` if `columns`."""
    wide_already = type(result) is ndarray and result.dtype.char == "d"
    if wide_already and (result.shape == lead or (columns and result.shape[:-1] == lead)):
        copy: Array = result.copy()
        return copy
    array = tensors.as_array(result)
    if (kind := tensors.kind(array)) not in "fiu" or has_masked(result):
        hint = "; for True or False, use sk.allow" if kind == "b" else ""
        raise ComponentError(f"{label} returned {show(result)}, where numbers are needed{hint}")
    if array.shape[: len(lead)] != lead or array.ndim > len(lead) + columns:
        wider = f" or ({''.join(f'{size}, ' for size in lead)}k)" if columns else ""
        raise ComponentError(f"{label} returned shape {tuple(array.shape)}; expected {lead}{wider}")
    wide: Array = tensors.cast(array, np.float64)
    return wide


def largest(costs: Array) -> float:
    """Return the worst of some costs, as `worst_of` does. `argmax` is several times as quick."""
    return float(costs.item(costs.argmax())) if costs.size else -np.inf


def worst_of(costs: Array, ndim: int) -> Array:
    """Reduce a trailing axis of several costs, if there is one. NaN wins, and none is safe."""
    if costs.ndim == ndim:
        return costs
    worst: Array = costs[..., 0] if costs.shape[-1] == 1 else costs.max(-1, initial=-np.inf)
    return worst


def stacked(rows: list[Any]) -> Array:
    """Return floats or vectors of costs as one array. Short rows are filled up with safe costs."""
    if ndarray not in set(map(type, rows)):
        return np.array(rows, np.float64)
    width = max(map(np.size, rows))
    if all(np.shape(row) == (width,) for row in rows):
        return np.array(rows)
    costs = np.full((len(rows), width), -np.inf)
    for filled, row in zip(costs, rows, strict=True):
        filled[: np.size(row)] = row
    return costs


def kept_on_device(value: Any, shape: tuple[int, ...]) -> Any:
    """Return a copy of a tensor of numbers with this shape, or None for anything else."""
    if not tensors.is_tensor(value) or value.shape != shape or value.dtype.is_complex:
        return None
    return tensors.detached(value).clone()


def outside(array: Array, low: Array | int, high: Array | int) -> Array | None:
    """Return which elements are not whole numbers from `low` to `high`, or None if all are."""
    if array.dtype.kind == "f":
        wrong = ~((array >= low) & (array <= high) & (array == np.floor(array)))
    elif (  # argmin and argmax have a third of the fixed cost of min and max
        type(low) is int
        and array.size
        and low <= array.item(array.argmin())
        and array.item(array.argmax()) <= high
    ):
        return None
    else:
        wrong = (array < low) | (array > high)
    return wrong if np.count_nonzero(wrong) else None
