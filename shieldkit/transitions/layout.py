"""The spaces of a log: guessing them, holding arrays to them, and reading them from JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from operator import index, length_hint
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.errors import InvalidInput
from shieldkit.spaces.layout import Space, bounds_of, from_parts, parts_of
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array

#: Whole numbers that span more than this are taken for measurements, and not for choices.
MAX_GUESSED_ACTIONS = 32
MAX_GUESSED_STATES = 2**16
#: The most elements that a space in a file may have.
MAX_ELEMENTS = 2**26


def batched(values: Any, size: int) -> Any:
    """Return observations that were gathered step by step, as by `zip(*steps)`, as one batch."""
    if not isinstance(values, list | tuple) or len(values) != size:
        return values
    if all(isinstance(row, dict) and row.keys() == values[0].keys() for row in values):
        return {key: batched([row[key] for row in values], size) for key in values[0]}
    are_parts = all(isinstance(row, Mapping) or length_hint(row) == size for row in values)
    return values if are_parts else list(values)


def guess_observation_space(before: Any, after: Any) -> Space:
    """Return `Discrete` for one integer a row, and otherwise unbounded `Box`es."""
    if isinstance(before, Mapping) and isinstance(after, Mapping) and before.keys() == after.keys():
        return spaces.Dict([(k, guess_observation_space(before[k], after[k])) for k in before])
    if isinstance(before, tuple) and isinstance(after, tuple) and len(before) == len(after):
        return spaces.Tuple(map(guess_observation_space, before, after))
    first, second = _rows(before, "observations"), _rows(after, "next_observations")
    if first.ndim == 1 and first.dtype.kind != "f" and second.dtype.kind != "f":
        low, high = int(min(first.min(), second.min())), int(max(first.max(), second.max()))
        if high - low < MAX_GUESSED_STATES:
            return spaces.Discrete(high - low + 1, start=low)
    return _unbounded(first)


def guess_action_space(actions: Any) -> Space:
    """Return `Discrete` or `MultiDiscrete` for a few integers, and otherwise an unbounded `Box`."""
    if isinstance(actions, Mapping) and actions:
        return spaces.Dict([(key, guess_action_space(part)) for key, part in actions.items()])
    array = _rows(actions, "actions")
    if array.dtype.kind != "f":
        low = array.min(axis=0).astype(np.int64)
        choices = array.max(axis=0).astype(np.int64) - low + 1
        if choices.max() <= MAX_GUESSED_ACTIONS:
            if low.size == 1:
                return spaces.Discrete(choices.item(), start=low.item())
            return spaces.MultiDiscrete(choices, start=low)
    return _unbounded(array)


def _rows(values: Any, what: str) -> Array:
    array = numbers(values, None, what)
    if not array.ndim or not array.size:
        raise InvalidInput(f"{what} must have one row for each step; received {show(values)}")
    return array


def _unbounded(array: Array) -> Space:
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return spaces.Box(-np.inf, np.inf, array.shape[1:] or (1,), dtype)


def conform(values: Any, space: Space, size: int, what: str) -> Any:
    """Return a read-only copy of `size` finite values, shaped as the space says."""
    if (parts := parts_of(space)) is not None:
        keys = list(parts)
        if isinstance(space, spaces.Dict):
            if not isinstance(values, Mapping) or set(values) != set(keys):
                raise InvalidInput(
                    f"{what} must be a dict with keys {keys}; received {show(values)}"
                )
        elif not isinstance(values, tuple) or len(values) != len(keys):
            raise InvalidInput(
                f"{what} must be a tuple of {len(keys)} arrays; received {show(values)}"
            )
        held = {k: conform(values[k], part, size, f"{what}[{k!r}]") for k, part in parts.items()}
        return from_parts(space, held)
    array, shape = numbers(values, None, what), (size, *(space.shape or ()))
    if 1 <= array.ndim <= 2 and len(array) == size and array.size == np.prod(shape):
        array = array.reshape(shape)  # a table's columns have no shape of their own
    if array.shape != shape:
        raise InvalidInput(f"{what} must have shape {shape}; received shape {array.shape}")
    if np.ma.is_masked(values):
        array = np.where(np.ma.getmaskarray(values).reshape(shape), np.nan, array)
    require_rows(np.isfinite(array), array, f"{what} must be finite")
    if not isinstance(space, spaces.Box):
        if (wrong := outside(array, *bounds_of(space))) is not None:
            require_rows(~wrong, array, f"{what} must be in {space}")
        array = array.astype(np.int64)
    elif array.dtype.kind != "f" and np.issubdtype(space.dtype, np.floating):
        array = array.astype(np.float64)
    return frozen(array)


def require_rows(holds: Array, values: Array, rule: str) -> None:
    """Raise, naming the first row in which `holds` is not all true."""
    if not holds.all():
        row = int(np.nonzero(~holds)[0][0])
        raise InvalidInput(f"{rule}; received {show(values[row])} in row {row}")


def flags(values: Any, size: int, what: str) -> Array:
    """Return [size] read-only bools, which are all false for None."""
    array = np.zeros(size, bool) if values is None else numbers(values, (size,), what)
    require_rows((array == 0) | (array == 1), array, f"{what} must be True or False")
    return frozen(array.astype(bool))


def frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


def stack(values: list[Any]) -> Any:
    """Return validated single values as one batch."""
    return _leafwise(np.array, values)


def concatenate(batches: list[Any]) -> Any:
    return _leafwise(np.concatenate, batches)


def _leafwise(join: Any, values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _leafwise(join, [value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(_leafwise(join, list(parts)) for parts in zip(*values, strict=True))
    return join(values)


def space_from(described: Mapping[str, Any], most: int = MAX_ELEMENTS) -> Space:
    """Return the space that `describe_space` described, if it has at most `most` elements."""
    if _elements(described) > most:
        raise InvalidInput(f"it describes a space of more than {most:,} elements")
    return _space(described)


def _elements(described: Mapping[str, Any]) -> int:
    parts = described.get("spaces", ())
    own = math.prod(abs(index(side)) for side in described.get("shape", [0]))
    return own + sum(map(_elements, parts.values() if isinstance(parts, dict) else parts))


def _space(described: Mapping[str, Any]) -> Space:
    match described:  # by its fields, since a subclass of a space has a type name of its own
        case {"n": choices, "start": start}:
            return spaces.Discrete(choices, start=start)
        case {"nvec": choices, "start": start}:
            return spaces.MultiDiscrete(choices, start=start)
        case {"shape": shape, "dtype": name, "low": low, "high": high}:
            if (dtype := np.dtype(name)).kind not in "fiub":
                raise ValueError(f"it has a Box of {dtype}, which is not a number")
            low, high = (np.full(shape, np.array(bound, dtype)) for bound in (low, high))
            return spaces.Box(low, high, tuple(shape), dtype.type)
        case {"shape": shape}:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case {"spaces": dict(parts)}:
            return spaces.Dict([(key, _space(part)) for key, part in parts.items()])
        case {"spaces": parts}:
            return spaces.Tuple(map(_space, parts))
    raise ValueError(f"it has a space of the unknown type {described['type']!r}")
