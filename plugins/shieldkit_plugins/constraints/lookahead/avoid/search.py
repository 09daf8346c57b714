"""Searching for a plan that makes an action safe. It only proposes, and it draws nothing anew."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shieldkit.deadline import time_is_up, was_cut
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.plans import (
    FOR_EVER,
    STAGES,
    plan_size,
    policy_alone,
)
from shieldkit_plugins.constraints.lookahead.executable import Executable

#: `trial(rows, plans [R, C, size], first actions [R, m] or None for each plan's own, room)` gives
#: [R, C], where `<= 0` is safe and less is better.
Trial = Callable[[Array, Array, Array | None, bool], Array]

_SCALES = np.array([0.15, 0.5, 1.5])
_DRAWS, _MOST_LISTED = 1021, 16
_FEW = 2  # real elements, each of which is also tried alone


class Effort(NamedTuple):
    """How much a search may try.

    Attributes:
        held: How many plans that hold one action.
        varied: How many variations of the best plan, in each round.
        rounds: How many such rounds. A search for the last way out has `last_rounds`.
        at_once: How many plans are rolled out before it looks whether one is safe.
        spare_rounds: How many more rounds a search for a way out with room has, before the last.
        halvings: How often the way from a safe action to the proposal is halved.
    """

    held: int = 24
    varied: int = 24
    rounds: int = 2
    last_rounds: int = 12
    at_once: int = 24
    spare_rounds: int = 0
    halvings: int = 5


class Search:
    """Tries the stored plan, then held actions, then variations of the best so far.

    Args:
        longest: The most steps that a plan may take before its policy acts.
        endless: Whether a plan may also hold its last action for ever.
    """

    def __init__(self, space: Executable, longest: int, endless: bool, effort: Effort) -> None:
        self._space, self._longest, self._endless, self._effort = space, longest, endless, effort
        self._reals = int((~space.whole).sum())
        self._draws = np.random.default_rng(0).normal(size=(_DRAWS, plan_size(space)))
        durations = FOR_EVER if endless else longest, max(2, longest // 4)
        held = [
            np.append(np.tile(action, STAGES), [steps] * STAGES)
            for steps in durations
            for action in _extremes(space)
        ]
        self._held = np.array([policy_alone(space), *held[: effort.held]])

    def __call__(
        self, trial: Trial, states: Array, stored: Array, targets: Array
    ) -> tuple[Array, Array, Array]:
        """Return a plan for each row, whether it makes the target safe, and the rows that are lost.

        In any other row, the plan's own first action is safe, unless time ran out.
        """
        effort, rows = self._effort, np.arange(len(stored))
        plans, scores = self._best(trial, states, rows, [stored], targets, True, effort.rounds)
        passed = scores <= 0
        with_room = effort.rounds + effort.spare_rounds
        for room, rounds in (True, with_room), (False, effort.last_rounds):
            if len(rows := rows[scores[rows] > 0]) and not time_is_up():
                # What came nearest to saving the target is likely to leave a correction near it.
                known = [plans[rows], stored[rows]]
                found = self._best(trial, states, rows, known, None, room, rounds)
                plans[rows], scores[rows] = found
        if was_cut():  # the stored plan is the way out that the last decision counted on
            return np.where((scores > 0)[:, None], stored, plans), passed, rows[:0]
        return plans, passed, np.flatnonzero(scores > 0)

    def least_harmful(self, trial: Trial, states: Array, rows: Array, plans: Array) -> Array:
        """Return the best plans for rows that are lost, by a trial that goes on past the harm."""
        known = [np.tile(policy_alone(self._space), (len(rows), 1)), plans]
        return self._best(trial, states, rows, known, None, False, self._effort.rounds)[0]

    def nearest(
        self, trial: Trial, rows: Array, plans: Array, safe: Array, targets: Array
    ) -> Array:
        """Move safe actions toward the targets: each whole number, then the real ones together."""
        space, safe = self._space, safe.copy()

        def take(goals: Array) -> Array:
            taken = np.zeros(len(rows), bool)
            if len(at := np.flatnonzero((goals != safe).any(axis=1))) and not time_is_up():
                taken[at] = trial(rows[at], plans[at, None], goals[at], True)[:, 0] <= 0
                safe[taken] = goals[taken]
            return taken

        for element in np.flatnonzero(space.whole):
            take(np.where(np.arange(space.size) == element, targets, safe))
        beyond = np.where(space.whole, safe, targets)
        if space.whole.any():
            take(beyond)
        for _ in range(self._effort.halvings):
            middle = space((safe + beyond) / 2)
            beyond = np.where(take(middle)[:, None], beyond, middle)
        for element in np.flatnonzero(~space.whole) if 1 < self._reals <= _FEW else ():
            take(np.where(np.arange(space.size) == element, targets, safe))
        return safe

    def _best(
        self,
        trial: Trial,
        states: Array,
        rows: Array,
        known: list[Array],
        firsts: Array | None,
        room: bool,
        rounds: int,
    ) -> tuple[Array, Array]:
        """Try the known plans, then held actions, then variations, until each row is safe."""
        live, best = np.arange(len(rows)), known[0].copy()
        scores = trial(rows, best[:, None], firsts, room)[:, 0]

        def candidates() -> Iterator[Array]:
            for plans in known[1:]:
                yield plans[:, None]
            yield np.broadcast_to(self._held, (len(rows), *self._held.shape))
            seeds = np.array([zlib.crc32(states[row].tobytes()) for row in rows.tolist()])
            for turn in range(rounds):
                yield self._varied(best, seeds + turn * self._effort.varied)

        stages = candidates()
        while len(live := live[scores[live] > 0]) and (plans := next(stages, None)) is not None:
            for start in range(0, plans.shape[1], self._effort.at_once):
                if not len(live := live[scores[live] > 0]) or time_is_up():
                    return best, scores
                tried = plans[live, start : start + self._effort.at_once]
                found = trial(rows[live], tried, None if firsts is None else firsts[live], room)
                at = np.arange(len(live)), found.argmin(axis=1)
                better = found[at] < scores[live]
                best[live[better]], scores[live[better]] = tried[at][better], found[at][better]
        return best, scores

    def _varied(self, plans: Array, seeds: Array) -> Array:
        """Return variations of each plan at several scales, [R, C, size]."""
        space, turns, longest = self._space, np.arange(self._effort.varied), self._longest
        draws = self._draws[(seeds[:, None] + turns) % _DRAWS] * _SCALES[turns % len(_SCALES), None]
        shape = *draws.shape[:2], STAGES, space.size
        actions = plans[:, None, :-STAGES].reshape(-1, 1, *shape[2:])
        actions = space(actions + space.reach * draws[..., :-STAGES].reshape(shape))
        ends = np.minimum(plans[:, None, -STAGES:], longest) + draws[..., -STAGES:] * longest / 2
        # An end that falls outside is folded back, so that equal stages come apart.
        ends = np.sort(np.rint(abs(longest - abs(longest - abs(ends)))).clip(max=longest), axis=2)
        if self._endless:
            ends[:, ::2, -1] = FOR_EVER
        return np.concatenate([actions.reshape(*shape[:2], -1), ends], axis=2)


def _extremes(space: Executable) -> Array:
    """Return actions worth holding: every mix of rest and the ends, or else each end by itself."""
    low, high = space.middle - space.reach, space.middle + space.reach
    if space.size == 1 and space.whole[0] and high[0] - low[0] < _MOST_LISTED:
        return np.arange(low[0], high[0] + 1)[:, None]
    rest = np.where(space.whole, space.neutral, space.rest)
    if space.size <= 2:
        actions: list[Any] = list(itertools.product(*zip(rest, low, high, strict=True)))
    else:
        alone = np.eye(space.size, dtype=bool)[:_MOST_LISTED]
        ends = np.where(space.whole, high, rest), low, high
        singly = [np.where(one, end, rest) for one in alone for end in (low, high)]
        actions = [rest, *ends, *singly]
    return np.array(list(dict.fromkeys(map(tuple, space(np.array(actions))))))
