"""Observations as *states*: rows of float64, whatever the structure of the space."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit import ConfigError
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


class Layout:
    """Converts between a batch of observations and states [B, size].

    Attributes:
        flat: True if the observations are vectors of floats, and so are states already.
        real: Which elements are floats, [size].
        unit: A typical magnitude for each element, at most 1, [size].
    """

    def __init__(self, space: spaces.Space[Any], label: str) -> None:
        self._tree = _tree(space, label)
        self._leaves = leaves = trees.leaves(self._tree)
        self._edges = np.cumsum([0, *(math.prod(leaf.shape) for leaf in leaves)]).tolist()
        self.size: int = self._edges[-1]
        self.dtypes = [leaf.dtype for leaf in leaves]
        self.real = np.repeat([dtype.kind == "f" for dtype in self.dtypes], np.diff(self._edges))
        self.unit = np.concatenate([_unit(leaf) for leaf in leaves])
        self.flat = space.shape == (self.size,) and bool(self.real.all())

    def states(self, observations: Any, size: int) -> Array:
        """Return new states. Raises `ValueError` if the observations are not a batch of `size`."""
        if self.flat:
            return _floats(observations, (size, self.size))
        parts = zip(_parts(self._tree, observations), self._leaves, strict=True)
        return np.hstack([_floats(p, (size, *leaf.shape)).reshape(size, -1) for p, leaf in parts])

    def observations(self, states: Array) -> Any:
        """Return new observations, in float64 and int64."""
        if self.flat:
            return states.copy()
        columns = iter(np.split(states, self._edges[1:-1], axis=1))

        def restored(leaf: spaces.Space[Any]) -> Array:
            part = next(columns).reshape(len(states), *(leaf.shape or ()))
            if np.issubdtype(leaf.dtype, np.floating):
                return part.copy()
            whole: Array = np.rint(np.nan_to_num(part))
            return whole.astype(np.int64)

        return trees.map_leaves(restored, self._tree)


def _tree(space: spaces.Space[Any], label: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _tree(part, label) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_tree(part, label) for part in space.spaces)
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    raise ConfigError(
        f"{label} predicts observations, so they must be numbers, not {space}; drop that part with "
        "an observation wrapper"
    )


def _parts(tree: Any, value: Any) -> list[Any]:
    """Return the value's leaves in the order of the tree's."""
    if not isinstance(tree, dict | tuple):
        return [value]
    keys = list(tree) if isinstance(tree, dict) else list(range(len(tree)))
    try:
        branches = [value[key] for key in keys]
    except (LookupError, TypeError):
        raise ValueError(f"expected the parts {keys}") from None
    return [
        p for key, branch in zip(keys, branches, strict=True) for p in _parts(tree[key], branch)
    ]


def _floats(value: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind not in "fiub":
        raise ValueError(f"expected numbers of shape {shape}")
    return array.astype(np.float64, order="C")


def _unit(leaf: spaces.Space[Any]) -> Array:
    if not isinstance(leaf, spaces.Box):
        return np.ones(math.prod(leaf.shape or ()))
    bounds = np.abs(np.array([leaf.low, leaf.high], np.float64))
    unit: Array = np.minimum(bounds.max(axis=0), 1.0).ravel()
    return unit
