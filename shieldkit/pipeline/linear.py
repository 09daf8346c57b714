"""Linear constraints, verified by a compiled loop that shares nothing with any solver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from shieldkit.constraint import Context, LinearConstraint
from shieldkit.errors import ComponentError, ConfigError
from shieldkit.pipeline.checks import Check
from shieldkit.spaces import BoxActions, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

Halfspaces = tuple[Array, Array]

_DOUBLE = np.dtype(np.float64)


@numba.njit(cache=True, inline="always")
def _worst_in_row(normals: Array, offsets: Array, row: int, actions: Array, start: int) -> float:
    g = row if len(normals) > 1 else 0
    h = row if len(offsets) > 1 else 0
    worst, unknown = -np.inf, False
    for i in range(normals.shape[1]):
        total = 0.0
        for j in range(normals.shape[2]):
            total += normals[g, i, j] * actions[start + j]
        excess = total - offsets[h, i]
        unknown |= excess != excess
        worst = max(worst, excess)
    return np.nan if unknown else worst


def _signatures(result: Any, *outputs: Any) -> list[Any]:
    """Fixed signatures compile on import and never again. Writable arrays fit them too."""

    def readonly(kind: Any, rank: int) -> Any:
        return numba.types.Array(kind, rank, "C", readonly=True)

    rows = readonly(numba.float64, 3), readonly(numba.float64, 2)
    return [result(*rows, readonly(kind, 1), *outputs) for kind in (numba.float32, numba.float64)]


@numba.njit(_signatures(numba.float64), cache=True)
def _worst_one(normals: Array, offsets: Array, action: Array) -> float:
    return _worst_in_row(normals, offsets, 0, action, 0)


@numba.njit(_signatures(numba.void, numba.float64[::1]), cache=True)
def _worst(normals: Array, offsets: Array, actions: Array, worst: Array) -> None:
    for row in range(len(worst)):
        worst[row] = _worst_in_row(normals, offsets, row, actions, row * normals.shape[2])


def _copied(values: Any, dtype: Any) -> Array:
    return np.array(values, dtype, order="C")


class LinearCheck(Check):
    """Its frame is G [B or 1, m, n] and h [B or 1, m], where 1 stands for all rows."""

    constraint: LinearConstraint
    actions: BoxActions

    def __init__(self, constraint: LinearConstraint, context: Context) -> None:
        if not isinstance(context.actions, BoxActions):
            raise ConfigError(
                f"constraint {constraint.name!r} is linear in a Box action, but the action space "
                f"is {context.actions.space}"
            )
        super().__init__(constraint, context)
        self.linear = True
        # Another constraint may fill the very buffers that this one returned.
        self._doubles: Callable[[Any, Any], Array]
        self._doubles = _copied if len(context.constraints) > 1 else np.ascontiguousarray
        self._shapes: tuple[Any, ...] = ()  # the last that were found right for one row

    def frame(self, observations: Any, rows: Array) -> Halfspaces:
        return self.call(
            rows, self._halfspaces, trees.copy(super().frame(observations, rows)), len(rows)
        )

    def frame_one(self, observation: Any, row: int) -> Halfspaces:
        observations = self.observations.lift(trees.copy(observation))
        if self.device is not None:
            observations = trees.moved(observations, self.device)
        return self.call(row, self._halfspaces, observations, 1)

    def lift(self, frame: Halfspaces) -> Halfspaces:
        return frame

    def take(self, frame: Halfspaces, index: Array) -> Halfspaces:
        normals, offsets = (part if len(part) == 1 else part.take(index, axis=0) for part in frame)
        return normals, offsets

    def worst(self, frame: Halfspaces, actions: Array, rows: Array) -> Array:
        worst = np.empty(len(actions))
        _worst(*frame, actions.ravel(), worst)
        return worst

    def worst_one(self, frame: Halfspaces, action: Array, row: int) -> float:
        return _worst_one(frame[0], frame[1], action.ravel())

    def _halfspaces(self, observations: Any, size: int) -> Halfspaces:
        result = self.constraint.halfspaces(observations)
        try:
            normals, offsets = result
        except (TypeError, ValueError):
            raise ComponentError(
                f"{self.label} returned {show(result)}; expected a pair (G, h)"
            ) from None
        if self.device is not None:
            normals, offsets = trees.moved((normals, offsets), None)
        normals, offsets = self._doubles(normals, _DOUBLE), self._doubles(offsets, _DOUBLE)
        shapes = normals.shape, offsets.shape
        if shapes == self._shapes:
            return normals, offsets
        if normals.ndim == 2:
            normals = normals[None]
        if offsets.ndim <= 1:
            offsets = offsets.reshape(1, -1)
        # The compiled loops trust these shapes.
        if (
            normals.shape[2:] != (self.actions.size,)
            or offsets.shape[1:] != normals.shape[1:2]
            or not {len(normals), len(offsets)} <= {1, size}
        ):
            raise ComponentError(
                f"{self.label} returned G of shape {shapes[0]} and h of shape {shapes[1]}; "
                f"expected ({size}, m, {self.actions.size}) and ({size}, m)"
            )
        if size == 1:
            self._shapes = normals.shape, offsets.shape
        return normals, offsets
