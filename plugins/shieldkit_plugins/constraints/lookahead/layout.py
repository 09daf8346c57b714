"""Observations as *states*: rows of float64, whatever the structure of the space."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.spaces import layout
from shieldkit.spaces.trees import Array


class Layout(layout.Layout):
    """A layout that also checks batches, since a user's `step` may return anything.

    Attributes:
        unit: A typical magnitude for each element, at most 1, [size].
    """

    observations = layout.Layout.unflatten

    def __init__(self, space: layout.Space, label: str) -> None:
        super().__init__(space, label)
        self.dtypes: list[Any] = [leaf.dtype for leaf in self.leaves.values()]
        self.unit = np.where(self.real, np.minimum(np.abs(self.bounds).max(axis=0), 1.0), 1.0)

    def states(self, observations: Any, size: int) -> Array:
        """Return new states. Raises `ValueError` if the observations are not a batch of `size`."""
        if self.flat:
            return self.flatten(_numbers(observations, (size, self.size)))
        pairs = zip(self.split(observations), self.leaves.values(), strict=True)
        return self.flatten_leaves(_numbers(p, (size, *(leaf.shape or ()))) for p, leaf in pairs)


def _numbers(value: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind not in "fiub":
        raise ValueError(f"expected numbers of shape {shape}")
    return array
