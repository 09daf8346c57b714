"""Following the backup controller through the model, for many states at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shieldkit import InvalidInput
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import BadResult, Model

# Costs are asked for a stretch of steps at once, of about this many elements: enough to spread
# the cost of a call, and few enough to stay in the cache.
_STRETCH_ELEMENTS = 2**14
# Most rollouts that can end early end soon, so stretches start short and grow.
_FIRST_STRETCH = 4

#: A compiled rollout may differ from the real one by this share of the allowance for rounding, at
#: each step. The allowance is larger by as much.
RESIDUAL_SHARE = 2.0**-10


class Peaks(NamedTuple):
    """The worst moments of rollouts. For discrete actions, `steps` and `states` are the first.

    Attributes:
        costs: The highest of each cost, [B, k].
        away: The terminal set's cost at the horizon, [B]; -inf if the rollout ended sooner.
        steps: When each cost was highest, counted from 1, [B, k].
        states: Where the highest of all was, [B, n].
    """

    costs: Array
    away: Array
    steps: Array
    states: Array


class Rollouts:
    """Rollouts of `horizon` states, which end early where they reach the terminal set."""

    def __init__(
        self,
        model: Model,
        backup: Callable[[Any], Any],
        terminal: Callable[[Any], Any] | None,
        horizon: int,
    ) -> None:
        self.model, self.backup, self.terminal, self.horizon = model, backup, terminal, horizon
        self._smooth = isinstance(model.actions, BoxActions)
        self._kinds = "fiu" if self._smooth else "iub"

    def peaks(self, states: Array) -> Peaks:
        """Roll out from these states, which count as the first step."""
        live, path, costs = np.arange(len(states)), states[None], self.model.costs(states)[None]
        shape = costs.shape[1:]
        peaks = Peaks(
            np.full(shape, -np.inf), np.full(len(states), -np.inf), np.ones(shape), states.copy()
        )
        left = self.horizon - 1
        stretch = _FIRST_STRETCH
        if self._smooth and self.terminal is None:
            stretch = left
        while True:
            states = path[-1]
            ends = self._ends(path, costs, left, peaks.away, live)
            if ends is not None:
                costs[1:][ends[:-1]] = -np.inf
            before = peaks.costs[live]
            peaks.costs[live] = highest = _highest(before, costs)
            if self._smooth and (rose := highest > before).any():
                _locate(peaks, live, path, costs == highest, rose, self.horizon - left - len(path))
            if ends is not None:
                live, states = live[~ends[-1]], states[~ends[-1]]
            if not (left and len(live)):
                break
            count = min(left, stretch, max(1, _STRETCH_ELEMENTS // states.size))
            left, stretch = left - count, 2 * stretch
            path = self.follow(states, count)
            costs = self.model.costs(path.reshape(-1, path.shape[2])).reshape(count, len(live), -1)
        if (unknown := np.isnan(peaks.away)).any():
            peaks.away[unknown & (peaks.costs > 0).any(axis=1)] = -np.inf
        return peaks

    def _ends(self, path: Array, costs: Array, left: int, away: Array, live: Array) -> Array | None:
        """Return which rollouts have ended by each step of a stretch, [T, B], or None if none has.

        It edits `costs` and `away` to what the endings make them.
        """
        ends = None
        if self.terminal is not None:
            distances = self.away(path.reshape(-1, path.shape[2])).reshape(len(path), -1)
            ends = distances <= 0
        if not self._smooth and (over := costs > 0).any():
            # With no slope to find, harm ends a rollout. Harm that comes sooner ranks as worse.
            costs += over * np.arange(left + len(path) - 1, left - 1, -1)[:, None, None]
            harmed = _across(np.logical_or, over)
            ends = harmed if ends is None else ends | harmed
        if ends is not None:
            ends = np.logical_or.accumulate(ends)
            if self.terminal is not None and not left:
                away[live] = np.where(ends[:-1].any(axis=0), -np.inf, distances[-1])
        return ends

    def follow(self, states: Array, count: int) -> Array:
        """Return the next `count` states under the backup, [count, B, n]."""
        model, start = self.model, states
        path = np.empty((count, *states.shape))
        taken = np.empty((count, len(states), *model.actions.shape), model.actions.argument_dtype)
        for index in range(count):
            taken[index] = actions = self.asked(states)
            path[index] = states = model.advance(states, actions)
        if not self._smooth:
            flat = taken.reshape(-1, *taken.shape[2:])
            if not np.isfinite(path).all():  # where the model has diverged, any action will do
                before = np.concatenate([start[None], path[:-1]])
                flat = taken[np.isfinite(before).all(axis=2)]
            self._require_members(flat)
        return path

    def trace(self, state: Array) -> tuple[Array, bool]:
        """Return one rollout's costs [T, k] at least to its first harm, and whether it arrived."""
        stretches, path, done = [], state, 0
        while True:
            inside = np.flatnonzero(self.terminal is not None and self.away(path) <= 0)
            stretches.append(self.model.costs(path[: inside[0] + 1] if len(inside) else path))
            done += len(path)
            if len(inside) or done == self.horizon or (stretches[-1] > 0).any():
                return np.concatenate(stretches), bool(len(inside))
            path = self.follow(path[-1:], min(self.horizon - done, _FIRST_STRETCH * done))[:, 0]

    def actions(self, states: Array) -> Array:
        """Return the backup's actions as they would be executed."""
        actions = self.asked(states)
        self._require_members(actions)
        return actions

    def away(self, states: Array) -> Array:
        """Return the terminal set's worst cost, [B]; `<= 0` is inside."""
        assert self.terminal is not None
        result = self.model.call("terminal", self.terminal, states)
        if np.asarray(result).dtype == bool:
            result = np.where(result, -np.inf, 1.0)
        return _across(np.maximum, self.model.columns("terminal", result, states))

    def asked(self, states: Array) -> Array:
        """As `actions`, with no check that a discrete action is in the space."""
        model = self.model
        result = model.call("backup", self.backup, states)
        actions, shape = np.asarray(result), (len(states), *model.actions.shape)
        if actions.shape != shape or actions.dtype.kind not in self._kinds:
            expected = f"expected shape {shape}, an action of {model.actions.space} for each row"
            raise model.bad("backup", result, expected)
        return model.executable(actions.copy())

    def _require_members(self, actions: Array) -> None:
        if not self._smooth:
            try:
                self.model.actions.parse(actions, len(actions), "each")
            except InvalidInput as error:
                label = self.model.label
                raise BadResult(f"{label} returned a wrong action from backup: {error}") from None


def _highest(so_far: Array, costs: Array) -> Array:
    """Return the highest of `so_far` [B, k] and `costs` [T, B, k].

    A model may diverge once things have gone wrong, so NaN counts only before the first harm.
    """
    highest: Array = np.maximum(so_far, costs.max(axis=0))
    if np.isnan(highest).any():
        harmed = np.logical_or.accumulate((costs > 0).any(axis=2)) | (so_far > 0).any(axis=1)
        costs = np.where(np.isnan(costs) & harmed[..., None], -np.inf, costs)
        highest = np.maximum(so_far, costs.max(axis=0))
    return highest


def _locate(peaks: Peaks, live: Array, path: Array, top: Array, rose: Array, done: int) -> None:
    """Note where the costs that `rose` [B, k] in this stretch were at their `top` [T, B, k]."""
    steps = top.argmax(axis=0)
    peaks.steps[live] = np.where(rose, done + 1 + steps, peaks.steps[live])
    column = peaks.costs[live].argmax(axis=1)
    rows = np.flatnonzero(rose[np.arange(len(live)), column])
    peaks.states[live[rows]] = path[steps[rows, column[rows]], rows]


def _across(combine: np.ufunc, values: Array) -> Array:
    """Reduce the last axis. NumPy is slow at a short last axis, and quick at the first."""
    combined: Array = combine.reduce(values.T.copy()).T
    return combined
