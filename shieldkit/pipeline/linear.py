"""Linear constraints, verified by a compiled loop that shares nothing with any solver."""

from __future__ import annotations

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


@numba.njit(cache=True)
def _worst_one(normals: Array, offsets: Array, action: Array) -> float:
    return _worst_in_row(normals, offsets, 0, action, 0)


@numba.njit(cache=True)
def _worst(normals: Array, offsets: Array, actions: Array, worst: Array) -> None:
    for row in range(len(worst)):
        worst[row] = _worst_in_row(normals, offsets, row, actions, row * normals.shape[2])


class LinearCheck(Check):
    """Its frame is G [B or 1, m, n] and h [B or 1, m], where 1 stands for all rows."""

    linear = True
    constraint: LinearConstraint
    actions: BoxActions

    def __init__(self, constraint: LinearConstraint, context: Context) -> None:
        if not isinstance(context.actions, BoxActions):
            raise ConfigError(
                f"constraint {constraint.name!r} is linear in a Box action, but the action space "
                f"is {context.actions.space}"
            )
        super().__init__(constraint, context)
        self._warm()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._warm()

    def _warm(self) -> None:
        """Compile now, so that no decision has to."""
        frame = np.zeros((1, 1, self.actions.size)), np.zeros((1, 1))
        action = np.zeros((1, *self.actions.shape), self.actions.dtype)
        self.worst(frame, action, np.zeros(1))
        self.worst_one(frame, action[0, ...], 0)

    def frame(self, observations: Any, rows: Array) -> Halfspaces:
        return self.call(rows, self._halfspaces, trees.copy(observations), len(rows))

    def frame_one(self, observation: Any, row: int) -> Halfspaces:
        return self.call(row, self._halfspaces, self.observations.lift(trees.copy(observation)), 1)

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
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ComponentError(f"{self.label} returned {show(result)}; expected a pair (G, h)")
        # Copies: their owner may reuse them, and the compiled loops take one layout only.
        normals = np.array(result[0], np.float64, order="C", ndmin=3)
        offsets = np.array(result[1], np.float64, order="C", ndmin=2)
        shape = normals.shape
        if (
            shape[2:] != (self.actions.size,)
            or offsets.shape[1:] != shape[1:2]
            or (shape[0] != size and shape[0] != 1)
            or (len(offsets) != size and len(offsets) != 1)
        ):
            raise ComponentError(
                f"{self.label} returned G of shape {np.shape(result[0])} and h of shape "
                f"{np.shape(result[1])}; expected ({size}, m, {self.actions.size}) and ({size}, m)"
            )
        return normals, offsets
