"""Operations on observations, which may nest dicts and tuples.

Every leaf of a *batch* is an array with the rows on its first axis. Values that are not numbers
(text, graphs, sequences) sit in arrays of objects. A batch's leaves may be torch tensors; single
values and indices are never.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from math import isfinite, isnan, prod
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from shieldkit.spaces import tensors

Array = NDArray[Any]

# Up to this many elements, a Python loop beats the fixed cost of a NumPy reduction.
SMALL = 24


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf, keeping the structure."""
    if type(tree) is dict:
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if type(tree) is tuple:
        return tuple([map_leaves(function, branch) for branch in tree])
    return function(tree)


def map_pairs(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """Apply `function` to the corresponding leaves of two values of one structure."""
    others = iter(leaves(second))
    return map_leaves(lambda leaf: function(leaf, next(others)), first)


def leaves(tree: Any) -> list[Any]:
    """Return the leaves in order."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def copy(tree: Any) -> Any:
    """Return a value that shares no memory with `tree`."""
    kind = type(tree)
    if kind is ndarray and not tree.dtype.hasobject:
        return tree.copy()
    if kind is int or kind is float or kind is bool or tree is None:
        return tree
    if kind is dict:
        return {key: copy(branch) for key, branch in tree.items()}
    if kind is tuple:
        return tuple([copy(branch) for branch in tree])
    return tensors.detached(tree).clone() if tensors.is_tensor(tree) else deepcopy(tree)


def device_of(tree: Any) -> Any:
    """Return the device of the first tensor in `tree`, or None if it holds none."""
    if type(tree) is ndarray or type(tree) is int:
        return None
    if type(tree) is not dict and type(tree) is not tuple:
        return tree.device if tensors.is_tensor(tree) else None
    for branch in tree.values() if type(tree) is dict else tree:
        if (device := device_of(branch)) is not None:
            return device
    return None


def moved(tree: Any, device: Any) -> Any:
    """Return `tree` with its arrays on a torch device, or in NumPy for None."""
    if device is None and type(tree) is ndarray:
        return tree
    if type(tree) is tuple:
        return tuple([moved(branch, device) for branch in tree])
    if type(tree) is dict:
        return {key: moved(branch, device) for key, branch in tree.items()}
    return tensors.moved(tree, device)


def take(batch: Any, rows: Array) -> Any:
    """Return the batch of the rows with these indices."""
    if type(batch) is ndarray:
        return batch.take(rows, axis=0)
    if type(batch) is dict:
        return {key: take(branch, rows) for key, branch in batch.items()}
    if type(batch) is tuple:
        return tuple([take(branch, rows) for branch in batch])
    if tensors.is_tensor(batch):
        return batch[tensors.beside(rows, batch)]
    return np.asarray(batch).take(rows, axis=0)


def pick(batch: Any, rows: Array | None) -> Any:
    """Return a private copy of the rows with these indices, or for None of all rows."""
    if rows is None:
        return copy(batch)
    if type(batch) is ndarray and not batch.dtype.hasobject:
        return batch.take(rows, axis=0)
    taken = take(batch, rows)  # objects are still shared
    return map_leaves(lambda leaf: deepcopy(leaf) if tensors.kind(leaf) == "O" else leaf, taken)


def row(batch: Any, index: int) -> Any:
    """Return one row as a single value. A lone integer is a Python int; a lone float an array."""
    if type(batch) is ndarray:
        if batch.ndim == 1 and batch.dtype.kind != "f":
            return batch.item(index)
        return batch[index, ...]
    if tensors.is_tensor(batch):
        return row(tensors.moved(batch[index][None], None), 0)
    return map_leaves(lambda leaf: row(tensors.as_array(leaf), index), batch)


def rows(batch: Any) -> list[Any]:
    """Return every row, as `row` gives it."""
    if type(batch) is ndarray and batch.ndim > 1:
        return list(batch)
    if type(batch) is ndarray and batch.dtype.kind != "f":
        listed: list[Any] = batch.tolist()
        return listed
    if type(batch) is dict and batch:
        return [dict(zip(batch, parts)) for parts in zip(*map(rows, batch.values()), strict=True)]  # noqa: B905
    if type(batch) is tuple and batch:
        return list(zip(*map(rows, batch), strict=True))
    return [row(batch, index) for index in range(size(batch))]


def figures(batch: Any, index: int) -> Any:
    """As `row`, for costs, rewards and the like: a lone float is a Python float too."""
    if type(batch) is ndarray:
        return batch.item(index) if batch.ndim == 1 else batch[index]
    if tensors.is_tensor(batch):
        return figures(tensors.moved(batch[index][None], None), 0)
    return map_leaves(lambda leaf: figures(tensors.as_array(leaf), index), batch)


def plain_rows(batch: Any) -> list[Any]:
    """As `rows`, but a lone float is a Python float."""
    listed: list[Any] = (
        batch.tolist() if type(batch) is ndarray and batch.ndim == 1 else rows(batch)
    )
    return listed


def size(batch: Any) -> int:
    """Return the number of rows."""
    return len(batch if type(batch) is ndarray else leaves(batch)[0])


def flat_rows(batch: Any) -> Array:
    """Return a NumPy batch of numbers as rows [B, n], leaf after leaf. It may share memory."""
    if type(batch) is ndarray:
        return batch.reshape(len(batch), prod(batch.shape[1:]))
    return np.concatenate([flat_rows(leaf) for leaf in leaves(batch)], axis=1)


def has_nan(value: Any) -> bool:
    """Return whether NaN occurs anywhere in a single value."""
    kind = type(value)
    if kind is int:
        return False
    if kind is ndarray:
        if value.dtype.kind != "f":
            return value.dtype.hasobject and any(map(has_nan, value.flat))
        return value.size > 0 and isnan(value.item(value.argmax()))  # which finds the first NaN
    if isinstance(value, (dict, tuple, list)):
        for part in value.values() if isinstance(value, dict) else value:
            if has_nan(part):
                return True
    return isinstance(value, (float, np.floating)) and isnan(value)


def is_finite(value: Any) -> bool:
    """Return whether a number or a NumPy array holds neither NaN nor infinity."""
    if type(value) is not ndarray:
        return type(value) is int or isfinite(value)
    if value.dtype.kind != "f" or (value.size <= SMALL and isfinite(sum(value.ravel().tolist()))):
        return True
    return bool(np.count_nonzero(np.isfinite(value)) == value.size)


def nan_rows(batch: Any) -> Array | None:
    """Return which rows hold NaN, as bools of shape [B], or None if none does."""
    found: Array | None = None
    if type(batch) is dict or type(batch) is tuple:
        for branch in batch.values() if type(batch) is dict else batch:
            if (here := nan_rows(branch)) is not None:
                found = here if found is None else found | here
    elif type(view := tensors.viewed(batch)) is ndarray and not has_nan(view):
        return None
    elif tensors.kind(batch) == "O":
        found = np.array([has_nan(item) for item in batch])
    elif tensors.kind(batch) == "f" and (unknown := batch != batch).any():
        found = tensors.moved(unknown.reshape(len(batch), -1).any(1), None)
    return found
