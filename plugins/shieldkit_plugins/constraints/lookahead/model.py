"""The user's `step` and `cost`: called with copies, their results checked, their error bounded."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import ComponentError, Context
from shieldkit.spaces import BoxActions
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import largest, show
from shieldkit.spaces.trees import Array

# Rounding is allowed for as this many units in the last place, since a step amplifies it.
_ULPS = 32
# A cost's slopes are probed along at most this many directions; longer states share them.
_PROBES = 32


class BadResult(ComponentError):
    """One of the user's functions returned something of the wrong shape or type."""


class Model:
    """A dynamics function and a cost, over states [B, n].

    Attributes:
        rounding: The relative error of an observation that is put down to floating point.
    """

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        context: Context,
        label: str,
        rounding: float | None,
        width: int,
    ) -> None:
        self._width = width  # how many costs the margins and labels are for
        self.step, self.cost, self.label = step, cost, label
        self.actions = context.actions
        self.layout = layout = Layout(context.observations.space, label)
        # A typical magnitude for each element, at most 1.
        self.unit = np.where(layout.real, np.minimum(np.abs(layout.bounds).max(axis=0), 1.0), 1.0)
        if rounding is None:
            dtypes = [
                *(np.dtype(leaf.dtype) for leaf in layout.leaves.values()),
                self.actions.dtype,
            ]
            coarsest = max((float(np.finfo(d).eps) for d in dtypes if d.kind == "f"), default=0.0)
            rounding = min(max(_ULPS * coarsest, 1e-9), 4e-3)
        self.rounding = rounding
        count = min(layout.size, _PROBES)
        # The first probe moves nothing.
        chosen = np.arange(layout.size) % count == np.arange(-1, count * bool(rounding))[:, None]
        self._probes = (rounding * (chosen & layout.real))[:, None]

    def call(self, name: str, function: Callable[..., Any], states: Array, *more: Array) -> Any:
        """Call a function of the user's on the observations that these states stand for."""
        try:
            return function(self.layout.unflatten(states), *more)
        except Exception as error:
            raise ComponentError(
                f"{self.label} raised {type(error).__name__} in {name}, which is given a batch "
                f"of {len(states)} observations: {error}"
            ) from error

    def bad(self, name: str, result: Any, expected: object) -> BadResult:
        shape = getattr(result, "shape", None)
        got = show(result) if shape is None else f"{result.dtype} of shape {tuple(shape)}"
        return BadResult(f"{self.label} returned {got} from {name}; {expected}")

    def advance(self, states: Array, actions: Array) -> Array:
        """Return the states that follow these actions, which `step` is free to edit."""
        result = self.call("step", self.step, states, actions)
        try:
            return self.layout.flatten(result, len(states))
        except ValueError as error:
            raise self.bad("step", result, f"{error}, the next observations") from None

    def costs(self, states: Array) -> Array:
        """Return [B, k]. A state that holds NaN has costs of NaN, whatever `cost` says."""
        return self.columns("cost", self.call("cost", self.cost, states), states)

    def columns(self, name: str, result: Any, states: Array) -> Array:
        """Return a function's result as new costs [B, k]."""
        array, size = np.asarray(result), len(states)
        if (
            array.dtype.kind not in "fiu"
            or array.shape[:1] != (size,)
            or array.ndim > 2
            or (result is not array and np.ma.is_masked(result))
        ):
            expected = f"expected numbers of shape ({size},) or ({size}, k), where <= 0 is safe"
            raise self.bad(name, result, expected)
        if not array.size:  # there is nothing to keep clear of
            array = np.full((size, self._width), -np.inf)
        costs = array.astype(np.float64).reshape(size, -1)
        if math.isnan(largest(states)):
            costs[np.isnan(states).any(axis=1)] = np.nan
        return costs

    def costs_and_rounding(self, states: Array) -> tuple[Array, Array]:
        """Return the costs, and how far rounding of the states could move them, each [B, k].

        It is measured, so that it suits any unit of cost.
        """
        probes = self.probes(states)
        costs = self.costs(probes.reshape(-1, states.shape[1]))
        costs = costs.reshape(len(probes), len(states), -1)
        return costs[0], rounding_of(costs)

    def probes(self, states: Array) -> Array:
        """Return the states, and then copies of them with elements rounded, [P, B, n]."""
        nudged = states + self._probes * np.maximum(np.abs(states), self.unit)
        return np.where(self._probes != 0, nudged, states)

    def amplified_rounding(self, state: Array, action: Array) -> Array:
        """Return how far rounding of one state could move each element of the next, [n].

        Stiff dynamics, and a switch such as a contact, make far more of it than `rounding`.
        """
        nudges = self._probes[:, 0] * np.maximum(np.abs(state), self.unit)
        probes = state + np.concatenate([nudges, -nudges])
        following = self.advance(probes, np.repeat([action], len(probes), axis=0))
        moved = np.abs(following - following[0]).reshape(2, -1, len(state)).max(axis=0).sum(axis=0)
        return np.where(moved < np.inf, moved, 0.0)

    def executable(self, actions: Array) -> Array:
        """Return actions as the environment would receive them, in float64 or int64."""
        space = self.actions
        if isinstance(space, BoxActions):
            low, high = space.low.reshape(space.shape), space.high.reshape(space.shape)
            actions = np.minimum(np.maximum(actions, low), high).astype(space.dtype, copy=False)
        return actions.astype(space.argument_dtype, copy=False)


def rounding_of(probed: Array) -> Array:
    """Return how far the costs of `Model.probes`, [P, ..., k], lie from the first, in all."""
    moved = np.abs(probed[1:] - probed[0]).sum(axis=0)
    return np.where(moved < np.inf, moved, 0.0)
