"""The user's functions: called with copies, their results checked, their error bounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit import ComponentError, Context, InvalidInput
from shieldkit.spaces import BoxActions
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import largest, show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.executable import Executable

# Rounding is allowed for as this many units in the last place, since a step amplifies it.
_ULPS = 32
# A cost's slopes are probed along at most this many directions; longer states share them.
_PROBES = 32
#: The functions that take actions, and a model's memory.
STEPPED = ("step", "doubts")


class BadResult(ComponentError):
    """One of the user's functions returned something of the wrong shape or type."""


class Model:
    """A plant's functions, over states [B, size] and actions that are flat or in their own shape.

    Args:
        functions: `step` and `cost`, and perhaps `backup`, `terminal` and `doubts`.
        memory: How many numbers of a state follow the observation. `step` and `doubts` then take
            pairs of observations and those, and `step` returns such a pair.

    Attributes:
        rounding: The relative error of an observation that is put down to floating point.
        stepped: The layout of what `step` and `doubts` take.
    """

    memory = 0

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        context: Context,
        label: str,
        rounding: float | None,
        width: int,
        memory: int = 0,
    ) -> None:
        self._width = width  # how many costs the margins and labels are for
        self.functions, self.label = functions, label
        self.actions, self.executable = context.actions, Executable(context.actions)
        self.layout = layout = Layout(context.observations.space, label)
        pair = spaces.Tuple([layout.space, spaces.Box(-np.inf, np.inf, (memory,), np.float64)])
        self.stepped = layout = Layout(pair) if memory else layout
        self.size, self.memory = layout.size, memory
        # A typical magnitude for each element, at most 1.
        self.unit = np.where(layout.real, np.minimum(np.abs(layout.bounds).max(axis=0), 1.0), 1.0)
        if rounding is None:
            dtypes = [
                *(np.dtype(leaf.dtype) for leaf in self.layout.leaves.values()),
                getattr(self.actions, "precision", self.actions.dtype),
            ]
            coarsest = max((float(np.finfo(d).eps) for d in dtypes if d.kind == "f"), default=0.0)
            rounding = min(max(_ULPS * coarsest, 1e-9), 4e-3)
        self.rounding = rounding
        count = min(self.layout.size, _PROBES)
        # The first probe moves nothing.
        chosen = np.arange(layout.size) % count == np.arange(-1, count * bool(rounding))[:, None]
        chosen[:, self.layout.size :] = False
        self._probes = (rounding * (chosen & layout.real))[:, None]

    def call(self, name: str, states: Array, *more: Any) -> Any:
        """Call a function of the user's on the observations that these states stand for."""
        layout = self.stepped if name in STEPPED else self.layout
        try:
            return self.functions[name](layout.unflatten(states[:, : layout.size]), *more)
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
        """Return the states that follow these actions."""
        space = self.actions
        result = self.call("step", states, space.argument(actions.reshape(-1, *space.shape)))
        try:
            return self.stepped.flatten(result, len(states))
        except ValueError as error:
            raise self.bad("step", result, f"{error}, the next observations") from None

    def doubts(self, states: Array, actions: Array) -> Array:
        """Return the bound on a step's error [B, n], beside the coordinates of the model's data."""
        space = self.actions
        result = self.call("doubts", states, space.argument(actions.reshape(-1, *space.shape)))
        try:
            return self.joined_doubts(result, len(states), np.asarray)
        except ValueError as error:
            raise BadResult(f"{self.label} {error}") from None

    def joined_doubts(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Array:
        n = self.layout.size
        bound, coordinates = (
            np.zeros((size, width)) if part is None else as_array(part)
            for part, width in zip(result, (n, 1), strict=True)
        )
        if bound.shape != (size, n) or coordinates.ndim != 2 or len(coordinates) != size:
            raise ValueError(
                f"returned shapes {bound.shape} from error_bound and {coordinates.shape} from "
                f"coverage; expected ({size}, {n}) and ({size}, d)"
            )
        return np.concatenate([np.abs(bound), coordinates], axis=1).astype(np.float64)

    def costs(self, states: Array) -> Array:
        """Return [B, k]. A state that holds NaN has costs of NaN, whatever `cost` says."""
        return self.columns("cost", self.call("cost", states), states)

    def backup(self, states: Array) -> Array:
        """Return the backup's flat actions. Discrete ones may still lie outside the space."""
        result, space, size = self.call("backup", states), self.actions, len(states)
        if space.mixed:
            try:
                return self.executable(space.flatten(result, size, "each action"))
            except InvalidInput as error:
                raise self.bad("backup", result, error) from None
        actions, shape, real = (
            np.asarray(result),
            (size, *space.shape),
            isinstance(space, BoxActions),
        )
        if actions.shape != shape or actions.dtype.kind not in ("fiu" if real else "iub"):
            expected = f"expected shape {shape}, an action of {space.space} for each row"
            raise self.bad("backup", result, expected)
        flat = actions.reshape(size, self.executable.size)
        return self.executable(flat) if real else flat.astype(np.float64)

    def require_members(self, actions: Array) -> None:
        """Raise if the backup's flat actions are discrete, and not all in the space."""
        if not isinstance(space := self.actions, BoxActions):
            try:
                space.parse(
                    actions.reshape(-1, *space.shape).astype(np.int64), len(actions), "each"
                )
            except InvalidInput as error:
                wrong = f"{self.label} returned a wrong action from backup: {error}"
                raise BadResult(wrong) from None

    def away(self, states: Array) -> Array:
        """Return the terminal set's worst cost, [B]; `<= 0` is inside."""
        result = self.call("terminal", states)
        if np.asarray(result).dtype == bool:
            result = np.where(result, -np.inf, 1.0)
        return across(np.maximum, self.columns("terminal", result, states))

    def observed(self, states: Array) -> Array:
        """Return the flat observations in these states."""
        return states[:, : -self.memory] if self.memory else states

    def blank(self, states: Array) -> Array:
        """Return states that lack a memory with that of an episode's start."""
        return np.hstack([states, np.zeros((len(states), self.memory))])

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

    def probes(self, states: Array) -> Array:
        """Return the states, and then copies of them with elements rounded, [P, B, n]."""
        nudged = states + self._probes * np.maximum(np.abs(states), self.unit)
        return np.where(self._probes != 0, nudged, states)

    def amplified(self, state: Array, action: Array, errors: Array) -> Array:
        """Return how far rounding and other errors [n] in one state could move the next, [n].

        Stiff dynamics, and a switch such as a contact, make far more of them than they are.
        """
        count = min(self.size, _PROBES)
        rounding = self.rounding * np.maximum(np.abs(state), self.unit) * self.stepped.real
        errors = self.blank(errors[None])[0] + rounding
        nudges = errors * (np.arange(self.size) % count == np.arange(-1, count)[:, None])
        probes = state + np.concatenate([nudges, -nudges])
        following = self.advance(probes, np.repeat(action[None], len(probes), axis=0))
        moved = np.abs(following - following[0]).reshape(2, -1, len(state)).max(axis=0).sum(axis=0)
        return np.where(moved < np.inf, moved, 0.0)[: self.layout.size]


def costs_and_rounding(source: Any, states: Array) -> tuple[Array, Array]:
    """Return a model's or a course's costs, and how far rounding could move them, each [B, k].

    It is measured, so that it suits any unit of cost.
    """
    probes = source.probes(states)
    costs = source.costs(probes.reshape(-1, probes.shape[2]))
    costs = costs.reshape(len(probes), len(states), costs.shape[1])
    return costs[0], rounding_of(costs)


def rounding_of(probed: Array) -> Array:
    """Return how far the costs of `Model.probes`, [P, ..., k], lie from the first, in all."""
    moved = np.abs(probed[1:] - probed[0]).sum(axis=0)
    return np.where(moved < np.inf, moved, 0.0)


def across(combine: np.ufunc, values: Array) -> Array:
    """Reduce the last axis. NumPy is slow at a short last axis, and quick at the first."""
    combined: Array = combine.reduce(values.T.copy()).T
    return combined
