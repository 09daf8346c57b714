"""Continuous actions."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from shieldkit.errors import InvalidInput
from shieldkit.spaces.actions import Actions
from shieldkit.spaces.numbers import numbers
from shieldkit.spaces.trees import SMALL, Array


class BoxActions(Actions):
    """`Box` actions of `size` elements. `low` and `high` are flat, in float64.

    Constraints are asked about the action that would really be executed: cast to the space's
    dtype, clipped to its bounds, and then widened to float64 so that they add no rounding.
    """

    limit = "bounds"
    default_projector = "lagrangian"
    argument_dtype = np.dtype(np.float64)

    def __init__(self, space: spaces.Box[Any]) -> None:
        super().__init__(space)
        self.low = space.low.astype(np.float64).ravel()
        self.high = space.high.astype(np.float64).ravel()
        self.size = self.low.size
        #: A typical magnitude for each element, which sets step sizes and tolerances.
        self.unit: Array = np.minimum(1.0, np.maximum(np.abs(self.low), np.abs(self.high)))
        #: The coarsest floating-point type in which an element is executed.
        self.precision = self.dtype
        #: The same for probes, which need longer steps on a wide axis. A vast one tells nothing.
        widest = np.maximum(np.abs(self.low), np.abs(self.high))
        self.typical: Array = np.where(widest < 1e7, np.sqrt(widest).clip(1, 100), 1) * self.unit
        # Bounds that the dtype can hold, so that a cast of a clipped action never overflows.
        largest = float(np.finfo(self.dtype).max)
        self._floor = np.maximum(self.low, -largest).reshape(self.shape)
        self._ceiling = np.minimum(self.high, largest).reshape(self.shape)
        # The range that every element may take, which settles most actions at a glance.
        self._shared = float(self._floor.max()), float(self._ceiling.min())

    def parse(self, actions: Any, size: int | None, what: str) -> Array:
        array = numbers(actions, self._shape_for(size), what)
        return array if array.dtype.kind == "f" else array.astype(np.float64)

    def parse_one(self, action: Any, what: str) -> Any:
        if type(action) is ndarray and action.shape == self.shape and action.dtype.kind == "f":
            return action.copy()
        return self.parse(action, None, what)

    def settle(self, proposals: Array, masks: Array | None) -> tuple[Array, Array | None]:
        floor, ceiling = self._shared
        if floor <= proposals.item(proposals.argmin()) and (
            proposals.item(proposals.argmax()) <= ceiling
        ):
            return proposals.astype(self.dtype), None
        with np.errstate(over="ignore"):
            cast = proposals.astype(self.dtype)
        inside = (cast >= self._floor) & (cast <= self._ceiling)
        if inside.all():
            return cast, None
        clipped = np.minimum(np.maximum(proposals, self._floor), self._ceiling)
        excess = np.where(inside, 0.0, np.abs(proposals - clipped))
        return clipped.astype(self.dtype), excess.reshape(len(cast), -1).max(axis=1)

    def settle_one(self, proposal: Any, mask: Array | None) -> tuple[Any, float | None]:
        if self.size <= SMALL:
            floor, ceiling = self._shared
            for element in proposal.ravel().tolist():
                if not floor <= element <= ceiling:
                    break
            else:
                return proposal.astype(self.dtype), None
        return super().settle_one(proposal, None)

    def parse_metric(self, metric: Any, size: int | None) -> Array:
        """Return [n, n] for one row and [B, n, n] for a batch. A vector is a diagonal."""
        n = self.size
        array = numbers(metric, None, "metric").astype(np.float64, copy=False)
        shapes = [(n,), (n, n)] + ([] if size is None else [(size, n, n)])
        if array.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            raise InvalidInput(f"metric must have shape {expected}; received shape {array.shape}")
        if array.ndim == 1:
            array = np.diag(array)
        if np.isfinite(array).all():
            array = _positive_definite(array)
        return array if size is None else np.broadcast_to(array, (size, n, n))


def _positive_definite(metric: Array) -> Array:
    """Return the symmetric part, which alone counts in a distance, if it is positive definite."""
    symmetric: Array = (metric + metric.swapaxes(-1, -2)) / 2
    try:
        np.linalg.cholesky(symmetric)
    except np.linalg.LinAlgError:
        raise InvalidInput("metric must be positive definite") from None
    return symmetric
