"""Turning what a caller passed into arrays of a known shape, or saying what was expected."""

from __future__ import annotations

import reprlib
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from shieldkit.errors import InvalidInput
from shieldkit.spaces import tensors
from shieldkit.spaces.trees import Array


def show(value: Any) -> str:
    """Describe a value in one short line, for an error message."""
    if type(value) is int and abs(value) < 2**63:
        return str(value)
    if isinstance(value, FunctionType | type):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
    value = tensors.moved(value, None)
    if isinstance(value, ndarray) and value.size > 8:
        return f"an array of {value.dtype} with shape {value.shape}"
    if type(value) is ndarray and value.ndim == 1 and value.size <= 6 and value.dtype.kind == "f":
        return str(value.tolist())  # as below, but a batch may log thousands of these
    return reprlib.repr(value.tolist() if isinstance(value, ndarray | np.generic) else value)


def numbers(value: Any, shape: tuple[int, ...] | None, what: str) -> Array:
    """Return `value` as a new C-ordered NumPy array of numbers, with `shape` if that is given."""
    try:
        array: Array = np.asarray(
            value if type(value) is ndarray else tensors.moved(value, None)
        ).copy()
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"{what} must be numbers; received {show(value)} ({error})") from None
    if array.dtype.kind not in "fiub":
        raise InvalidInput(f"{what} must be numbers; received {show(value)}")
    if shape is not None and array.shape != shape:
        raise InvalidInput(f"{what} must have shape {shape}; received shape {array.shape}")
    return array


def has_masked(value: Any) -> bool:
    """Return whether a masked array hides elements, which `np.asarray` would silently uncover."""
    return type(value) is not ndarray and bool(np.ma.is_masked(value))


def kept_on_device(value: Any, shape: tuple[int, ...], kinds: str, within: Any = None) -> Any:
    """Return a copy of a tensor that plainly has this shape, a dtype of these kinds and this range.

    Return None for anything else, which `numbers` then examines in NumPy.
    """
    if tensors.device_of(value) is None or value.shape != shape or tensors.kind(value) not in kinds:
        return None
    if within is not None:
        low, high = (tensors.beside(np.asarray(bound), value) for bound in within)
        wide = value.long()  # or a narrow dtype would wrap the bounds around
        if not ((wide >= low) & (wide <= high)).all():
            return None
    return value.detach().clone()


def outside(array: Array, low: Array | int, high: Array | int) -> Array | None:
    """Return which elements are not whole numbers from `low` to `high`, or None if all are."""
    if array.dtype.kind == "f":
        wrong = ~((array >= low) & (array <= high) & (array == np.floor(array)))
    elif type(low) is int and array.size and _within(array, low, int(high)):
        return None
    else:
        wrong = (array < low) | (array > high)
    return wrong if wrong.any() else None


def _within(array: Array, low: int, high: int) -> bool:
    # argmin and argmax have a third of the fixed cost of min and max.
    return bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)
