"""The form `G @ action <= h`, judged by a compiled loop that shares nothing with any solver."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from shieldkit.compiling import njit
from shieldkit.constraint import LinearConstraint
from shieldkit.errors import ComponentError
from shieldkit.kernel.forms import Form
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.spaces import BoxActions, trees
from shieldkit.spaces.numbers import has_masked, show
from shieldkit.spaces.trees import Array

#: G [B or 1, m, n] and h [B or 1, m], where 1 stands for all rows.
Halfspaces = tuple[Array, Array]

_UNREAD = np.empty(1)


def _any_array(kind: Any, rank: int) -> Any:
    return numba.types.Array(kind, rank, "C", readonly=True)  # writable arrays fit it too


# Fixed signatures compile on import, and so never in a decision.
@njit(
    [
        (_any_array(numba.float64, 3), _any_array(numba.float64, 2), actions, numba.float64[::1])
        for actions in (_any_array(numba.float32, 1), _any_array(numba.float64, 1))
    ]
)
def _fill_worst(normals: Array, offsets: Array, actions: Array, worst: Array) -> tuple[float, int]:
    """Write each row's largest `G @ action - h`, or NaN if any is NaN.

    Returns:
        That of the last row, and which of its half-spaces gave it.
    """
    (_, count, width), last, which = normals.shape, np.nan, 0
    for row in range(len(worst)):
        g = row if len(normals) > 1 else 0
        h = row if len(offsets) > 1 else 0
        largest, unknown = -np.inf, False
        for i in range(count):
            total = 0.0
            for j in range(width):
                total += normals[g, i, j] * actions[row * width + j]
            excess = total - offsets[h, i]
            unknown |= excess != excess
            if excess > largest:
                largest, which = excess, i
        worst[row] = last = np.nan if unknown else largest
    return last, which


class HalfspaceForm(Form):
    """Asks a `LinearConstraint` for G and h once, and keeps them with the decision's inputs."""

    _constraint: LinearConstraint
    _actions: BoxActions

    def halfspaces(self, batch: Batch, index: Index) -> Halfspaces:
        if self.name not in batch.halfspaces:
            self._ask(batch, batch.observed(None, self.on_device), len(batch))
        normals, offsets = batch.halfspaces[self.name]
        if index is not None:
            normals = normals if len(normals) == 1 else normals.take(index, axis=0)
            offsets = offsets if len(offsets) == 1 else offsets.take(index, axis=0)
        return normals, offsets

    def worst(self, batch: Batch, index: Index, actions: Array) -> Array:
        worst = np.empty(len(actions))
        normals, offsets = self.halfspaces(batch, index)
        _fill_worst(normals, offsets, actions.ravel(), worst)
        return worst

    def worst_one(self, case: Case, action: Array) -> float:
        if self.name not in case.halfspaces:
            self._ask(case, self._observations.lift(trees.copy(case.observation)), 1)
        normals, offsets = case.halfspaces[self.name]
        return _fill_worst(normals, offsets, action.ravel(), _UNREAD)[0]

    def explain(self, case: Case, action: Array) -> str | None:
        normals, offsets = case.halfspaces.get(self.name) or self.halfspaces(case.as_batch(), None)
        worst, which = _fill_worst(normals, offsets, action.ravel(), _UNREAD)
        return f"row {which} of G @ action <= h fails by {worst:g}"

    def _ask(self, inputs: Case | Batch, observations: Any, size: int) -> None:
        state = inputs.states.get(self.name)
        inputs.halfspaces[self.name] = self.call(state, self._checked, observations, size)

    def _checked(self, observations: Any, size: int) -> Halfspaces:
        result = self._constraint.halfspaces(observations)
        try:
            given, limits = result
        except (TypeError, ValueError):
            raise ComponentError(
                f"{self.label} returned {show(result)}; expected a pair (G, h)"
            ) from None
        if not (type(given) is type(limits) is np.ndarray):
            if has_masked(given) or has_masked(limits):
                raise ComponentError(
                    f"{self.label} returned masked values, where numbers are needed"
                )
            given, limits = trees.moved(given, None), trees.moved(limits, None)
        # These are copies, since the constraint may fill the same buffers again.
        normals = np.array(given, np.float64, order="C", ndmin=3)
        offsets = np.array(limits, np.float64, order="C", ndmin=2)
        # The compiled loop trusts these shapes.
        if (
            normals.shape[1:] != (*offsets.shape[1:], self._actions.size)
            or offsets.ndim != 2
            or len(normals) not in (1, size)
            or len(offsets) not in (1, size)
        ):
            raise ComponentError(
                f"{self.label} returned G of shape {tuple(np.shape(given))} and h of shape "
                f"{tuple(np.shape(limits))}; expected ({size}, m, {self._actions.size}) and "
                f"({size}, m)"
            )
        return normals, offsets
