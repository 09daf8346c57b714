"""The one flattening of nested spaces into rows of numbers.

A *leaf* is a part of a space that is neither a `Dict` nor a `Tuple`. Leaves come in the order of
the space, whatever the order of a value's own keys, and a leaf's elements in C order. That is also
the order of `gymnasium.spaces.flatten`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.errors import ConfigError, ShieldError
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

Space = spaces.Space[Any]
#: The keys and indices that lead from a space to one of its leaves.
Path = tuple[Any, ...]

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: Space) -> dict[Any, Space] | None:
    """Return a `Dict`'s parts by key, a `Tuple`'s by index, and None for a leaf."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def from_parts(space: Space, parts: dict[Any, Any]) -> Any:
    """Return the value of a nested space, given its parts as `parts_of` orders them."""
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def leaves_of(space: Space, path: Path = ()) -> dict[Path, Space]:
    """Return the leaves in order, by their paths."""
    if (parts := parts_of(space)) is None:
        return {path: space}
    below = (leaves_of(part, (*path, key)) for key, part in parts.items())
    return {where: leaf for leaves in below for where, leaf in leaves.items()}


def from_leaves(space: Space, leaves: Iterator[Any]) -> Any:
    """Return the value whose leaves are the next ones of an iterator."""
    if (parts := parts_of(space)) is None:
        return next(leaves)
    return from_parts(space, {key: from_leaves(part, leaves) for key, part in parts.items()})


def numbered(name: str, batch: Any) -> dict[str, Array]:
    """Return a validated batch's leaves as `name.0`, `name.1` and so on, as files hold them."""
    return {f"{name}.{index}": leaf for index, leaf in enumerate(trees.leaves(batch))}


def from_numbered(space: Space, name: str, arrays: Mapping[str, Array]) -> Any:
    """Return the batch that `numbered` took apart."""
    return from_leaves(space, (arrays[f"{name}.{index}"] for index in itertools.count()))


def bounds_of(leaf: Space) -> tuple[Array, Array]:
    """Return the least and the greatest value of each element of a leaf of numbers."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiDiscrete):
        return leaf.start, leaf.start + leaf.nvec - 1
    if isinstance(leaf, spaces.Discrete):
        return np.asarray(leaf.start), np.asarray(leaf.start + leaf.n - 1)
    return np.zeros(leaf.shape or (), np.int64), np.ones(leaf.shape or (), np.int64)


def require_numbers(space: Space, user: str, error: type[ShieldError] = ConfigError) -> None:
    """Raise unless every leaf of an observation space is an array of numbers, as `user` needs."""
    for path, leaf in leaves_of(space).items():
        if not isinstance(leaf, _NUMERIC):
            raise error(
                f"{user} takes only numbers of a fixed shape, but the observation"
                f"{''.join(f'[{key!r}]' for key in path)} is {leaf}; leave that part out, as "
                "gymnasium.wrappers.FilterObservation does"
            )


class Layout:
    """Converts between a batch of a space's values and rows [B, size] of float64.

    Args:
        user: Who needs the rows, for the error if the space holds anything but numbers.
        one_hot: Whether a `Discrete` leaf has a column for each of its values, and not just one.

    Attributes:
        leaves: Each leaf's space, by its path.
        columns: Each leaf's place in a row, by its path.
        flat: Whether the values are vectors of floats, and so are rows already.
    """

    def __init__(self, space: Space, user: str = "a model", one_hot: bool = False) -> None:
        require_numbers(space, user)
        self.space, self.leaves = space, leaves_of(space)
        self._choices = {
            path: range(leaf.start, int(leaf.start) + int(leaf.n))
            for path, leaf in self.leaves.items()
            if one_hot and isinstance(leaf, spaces.Discrete)
        }
        self.columns: dict[Path, slice] = {}
        self.size = 0
        for path, leaf in self.leaves.items():
            width = len(self._choices.get(path, ())) or math.prod(leaf.shape or ())
            self.columns[path] = slice(self.size, self.size + width)
            self.size += width
        self.flat = space.shape == (self.size,) and _is_real(space)

    def per_column(self, values: Iterable[Any]) -> Array:
        """Return [size], given one value for each leaf."""
        return np.repeat(list(values), [c.stop - c.start for c in self.columns.values()])

    @cached_property
    def real(self) -> Array:
        """Which columns hold floats, [size]."""
        return self.per_column(map(_is_real, self.leaves.values()))

    @cached_property
    def bounds(self) -> Array:
        """The least and the greatest value of each column, [2, size]."""
        bounds = np.empty((2, self.size))
        for path, leaf in self.leaves.items():
            limits = (0, 1) if path in self._choices else bounds_of(leaf)
            bounds[:, self.columns[path]] = np.reshape(limits, (2, -1))
        return bounds

    def split(self, value: Any) -> list[Any]:
        """Return the leaves of one value or of a batch. Raises `ValueError` if one is missing."""
        found = []
        for path in self.leaves:
            part = value
            try:
                for key in path:
                    part = part[key]
            except (LookupError, TypeError):
                raise ValueError(f"expected the part {list(path)}") from None
            found.append(part)
        return found

    def flatten(self, batch: Any, size: int | None = None) -> Array:
        """Return new rows for a validated batch.

        With `size`, the batch may be anything, such as the result of a user's function. Then
        `ValueError` is raised unless it is `size` values of the space.
        """
        vectors = self.flat and type(batch) is np.ndarray and batch.dtype.kind == "f"
        if vectors and (size is None or batch.shape == (size, self.size)):
            copy: Array = batch.astype(np.float64, order="C")  # the usual case, in every rollout
            return copy
        blocks = []
        for (path, leaf), part in zip(self.leaves.items(), self.split(batch), strict=True):
            block = np.asarray(part)
            shape = (size, *(leaf.shape or ()))
            if size is not None and (block.shape != shape or block.dtype.kind not in "fiub"):
                raise ValueError(f"expected numbers of shape {shape}")
            if choices := self._choices.get(path):
                block = block[:, None] == np.arange(choices.start, choices.stop)
            width = self.columns[path].stop - self.columns[path].start
            blocks.append(block.reshape(len(block), width))
        return np.ascontiguousarray(np.concatenate(blocks, axis=1, dtype=np.float64))

    def flatten_one(self, value: Any) -> Array:
        """Return the row of one validated value, which has no one-hot leaf. It may share memory."""
        if () in self.leaves:
            return np.ascontiguousarray(value, np.float64).ravel()
        row: Array = np.concatenate(self.split(value), axis=None, dtype=np.float64)
        return row

    def unflatten(self, rows: Array) -> Any:
        """Return the nearest batch to NumPy rows, in new arrays of float64 and int64."""
        if self.flat:
            return rows.copy()
        return from_leaves(self.space, (self._leaf_in(rows, path) for path in self.leaves))

    def _leaf_in(self, rows: Array, path: Path) -> Any:
        block, leaf = rows[:, self.columns[path]], self.leaves[path]
        if path in self._choices:
            return block.argmax(axis=1) + self._choices[path].start
        block = block.reshape(len(rows), *(leaf.shape or ()))
        return block.copy() if _is_real(leaf) else np.rint(np.nan_to_num(block)).astype(np.int64)


def _is_real(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "f"
