"""Following a course in NumPy, for many states at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shieldkit.deadline import time_is_up
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.course import Course
from shieldkit_plugins.constraints.lookahead.model import across, costs_and_rounding

# Costs are asked for a stretch of steps at once, of about this many elements: enough to spread
# the cost of a call, and few enough to stay in the cache.
_STRETCH_ELEMENTS = 2**14
# Most rollouts that can end early end soon, so stretches start short and grow.
_FIRST_STRETCH = 4

#: A compiled rollout may differ from the real one by this share of the allowance for rounding, at
#: each step. The allowance is larger by as much.
RESIDUAL_SHARE = 2.0**-10
# Unstable dynamics amplify rounding along a rollout, so it gets this many more allowances.
_AMPLIFIED = 4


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
    """Rollouts of `horizon` states, which end early where they reach the terminal set.

    A *hasty* one also ends at its first harm, and 1 is added to that cost for each step that was
    left. With discrete actions, where there is no slope to find, all are hasty.

    Args:
        margins: Gives the margin of each of so many costs of the harm.
    """

    def __init__(self, course: Course, horizon: int, margins: Callable[[int], Array]) -> None:
        self.course, self.horizon, self._margins = course, horizon, margins
        self.smooth = isinstance(course.model.actions, BoxActions)
        self.ends = bool(course.recovery.dwell)

    def judged(self, starts: Array, actions: Array, hasty: bool = False) -> tuple[Array, Array]:
        """Return the costs of rollouts, and how far below zero they are to stay if they need room.

        The columns are those of `Course.costs`, and then the terminal set's if there is one.
        """
        peaks = self.peaks(self.course.advance(starts, actions), hasty or not self.smooth)
        reserve = self.reserve(peaks.steps, costs_and_rounding(self.course, peaks.states)[1])
        if not self.ends:
            return peaks.costs, reserve
        return np.concatenate([peaks.costs, peaks.away[:, None]], axis=1), reserve

    def reserve(self, steps: Array, rounding: Array) -> Array:
        # The allowance for rounding grows with each step ahead, so a continuous action that was
        # verified at the very edge leaves some room to the next one.
        allowances = (steps + _AMPLIFIED) * (1 + RESIDUAL_SHARE)
        margins = np.zeros(rounding.shape[-1])
        harms = len(margins) - self.course.further_costs
        margins[:harms] = self._margins(harms)
        reserve: Array = allowances * rounding + margins
        if not self.ends:
            return reserve
        return np.concatenate([reserve, np.zeros((*reserve.shape[:-1], 1))], axis=-1)

    def own(self, starts: Array) -> Array:
        """Return the recovery's own first actions."""
        actions = self.course.asked(starts)
        self.course.model.require_members(actions[np.isfinite(actions).all(axis=1)])
        return actions

    def allowed(self, starts: Array, wanted: Array) -> Array:
        return self.course.allowed(starts, wanted)

    def run(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Let the recovery act until harm, arrival or the turns `stops` [B, 1].

        Returns:
            The last states, and their worst costs.
        """
        states, worst = starts.copy(), np.zeros(len(starts))
        live, here = np.arange(len(starts)), starts
        while len(live):
            here, costs, goes_on = turn_of(self.course, here, stops[live])
            if not goes_on.all():
                states[live[~goes_on]], worst[live[~goes_on]] = here[~goes_on], costs[~goes_on]
                live, here = live[goes_on], here[goes_on]
        return states, worst

    def total_harm(self, starts: Array, actions: Array) -> Array:
        """Return the sum of the positive costs over the whole horizon, [B]."""
        states = self.course.advance(starts, actions)
        harm = harm_in(self.course, states)
        for _ in range(self.horizon - 1):
            if time_is_up():
                break
            states = self.follow(states, 1)[0]
            harm += harm_in(self.course, states)
        return harm

    def peaks(self, states: Array, hasty: bool) -> Peaks:
        """Roll out from these states, which count as the first step."""
        course = self.course
        live, path, costs = np.arange(len(states)), states[None], course.costs(states)[None]
        shape = costs.shape[1:]
        peaks = Peaks(
            np.full(shape, -np.inf), np.full(len(states), -np.inf), np.ones(shape), states.copy()
        )
        left = self.horizon - 1
        stretch = _FIRST_STRETCH
        if not (hasty or self.ends):
            stretch = left
        while True:
            states = path[-1]
            ends = self._ends(path, costs, left, peaks.away, live, hasty)
            if ends is not None:
                costs[1:][ends[:-1]] = -np.inf
            before = peaks.costs[live]
            peaks.costs[live] = highest = _highest(before, costs)
            if self.smooth and (rose := highest > before).any():
                _locate(peaks, live, path, costs == highest, rose, self.horizon - left - len(path))
            if ends is not None:
                live, states = live[~ends[-1]], states[~ends[-1]]
            if not (left and len(live)):
                break
            count = min(left, stretch, max(1, _STRETCH_ELEMENTS // states.size))
            left, stretch = left - count, 2 * stretch
            path = self.follow(states, count)
            costs = course.costs(path.reshape(-1, path.shape[2])).reshape(count, len(live), -1)
        if (unknown := np.isnan(peaks.away)).any():
            peaks.away[unknown & (peaks.costs > 0).any(axis=1)] = -np.inf
        return peaks

    def _ends(
        self, path: Array, costs: Array, left: int, away: Array, live: Array, hasty: bool
    ) -> Array | None:
        """Return which rollouts have ended by each step of a stretch, [T, B], or None if none has.

        It edits `costs` and `away` to what the endings make them.
        """
        ends = None
        if self.ends:
            distances = self.course.away(path.reshape(-1, path.shape[2])).reshape(len(path), -1)
            ends = distances <= 0
        if hasty and (over := costs > 0).any():
            costs += over * np.arange(left + len(path) - 1, left - 1, -1)[:, None, None]
            harmed = across(np.logical_or, over)
            ends = harmed if ends is None else ends | harmed
        if ends is not None:
            ends = np.logical_or.accumulate(ends)
            if self.ends and not left:
                away[live] = np.where(ends[:-1].any(axis=0), -np.inf, distances[-1])
        return ends

    def follow(self, states: Array, count: int) -> Array:
        """Return the next `count` states under the recovery, [count, B, size]."""
        course, start = self.course, states
        path = np.empty((count, *states.shape))
        taken = np.empty((count, len(states), course.model.executable.size))
        for index in range(count):
            taken[index] = actions = course.asked(states)
            path[index] = states = course.advance(states, actions)
        if not self.smooth:
            # Where the model has diverged, any action will do.
            before = np.concatenate([start[None], path[:-1]])[..., course.plant]
            course.model.require_members(taken[across(np.logical_and, np.isfinite(before))])
        return path

    def path(self, start: Array, action: Array) -> Array:
        """Return one rollout's states, [T, size], to its end or at least to its first harm."""
        course = self.course
        stretches, done = [path := course.advance(start, action)], 0
        while True:
            if len(inside := np.flatnonzero(self.ends and course.away(path) <= 0)):
                return np.concatenate(stretches)[: done + inside[0] + 1]
            done += len(path)
            if done == self.horizon or (course.costs(path) > 0).any():
                return np.concatenate(stretches)
            path = self.follow(path[-1:], min(self.horizon - done, _FIRST_STRETCH * done))[:, 0]
            stretches.append(path)


def turn_of(course: Course, states: Array, stops: Array) -> tuple[Array, Array, Array]:
    """Take one step of `Rollouts.run`. Return the states, their worst costs, and which go on."""
    states = course.advance(states, course.asked(states))
    worst = course.costs(states).max(axis=1)
    goes_on = (worst <= 0) & (states[:, course.turn] < stops)[:, 0]
    return states, worst, goes_on & (course.away(states) > 0) if course.recovery.dwell else goes_on


def harm_in(course: Course, states: Array) -> Array:
    costs = course.model.costs(states[:, course.plant])
    harm: Array = np.where(costs > 0, costs, 0.0).sum(axis=1)
    return harm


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
