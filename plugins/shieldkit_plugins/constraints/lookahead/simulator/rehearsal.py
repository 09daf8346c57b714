"""Choosing a policy and a horizon by driving the private copy recklessly."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.plans import FOR_EVER, STAGES, Policy
from shieldkit_plugins.constraints.lookahead.avoid.practice import Practice
from shieldkit_plugins.constraints.lookahead.avoid.regulators import LinearFit
from shieldkit_plugins.constraints.lookahead.simulator.futures import ENDED, HARM

_ROUNDS, _STATES, _FEW, _STEPS = 3, 32, 8, 120
_LASTING = 0.3  # saving a state scores 1, and lasting to the last step this much
#: How many steps of warning the shield may need. The horizon is twice that.
_WARNINGS = 5, 10, 20, 40, 80
_UNTESTED = 10
_CLOSE_CALLS, _PLANS, _RESCUED = 24, 24, 0.95


class Rehearsed(NamedTuple):
    """What a rehearsal found.

    Attributes:
        outlasts: Whether the policy, where it lasted half the horizon, was never harmed later.
        ends: Whether some episode ended without harm.
    """

    policy: Policy
    horizon: int
    outlasts: bool
    ends: bool = False


def rehearse(practice: Practice, starts: Array, fits: list[LinearFit], gains: Array) -> Rehearsed:
    """Improve on these gains with the fits' regulators, and find how far ahead to look."""
    gains, states = _improved(practice, starts, fits, gains)
    ends, _, lived = practice.run(states, gains, 2 * _WARNINGS[-1])
    failed = _harmed(practice, ends)
    warning, outlasts = _warning_needed(practice, states[failed], lived[failed], gains)
    return Rehearsed(Policy(practice.columns, gains), 2 * warning, outlasts)


def _improved(
    practice: Practice, starts: Array, fits: list[LinearFit], gains: Array
) -> tuple[Array, Array]:
    """Return the policy that saves the most states, and the states that were explored.

    Each round explores with the best so far, and so gets further.
    """
    states = starts[:_FEW]
    for turn in range(_ROUNDS):
        rounds = 1 if fits and not turn else 2  # the first gains may not be worth more
        reached = practice.explored(starts, gains, _STATES, rounds)[len(starts) :]
        states = np.concatenate([states, reached])
        if not fits:
            break
        drawn, before = practice.drawn(states[-len(reached) - _FEW :], _STATES), gains
        score = _score(practice, drawn, gains)
        for tried in (each for fit in fits for each in fit.regulators(states)):
            if score < 1 + _LASTING and (its := _score(practice, drawn, tried)) > score:
                gains, score = tried, its
        if gains is before:
            break
    return gains, states


def _score(practice: Practice, states: Array, gains: Array) -> float:
    _, saved, lived = practice.run(states, gains, _STEPS)
    return float((saved + _LASTING * lived / _STEPS).mean())


def _warning_needed(
    practice: Practice, failing: Array, lived: Array, gains: Array
) -> tuple[int, bool]:
    """Return the fewest steps of warning with which a plan could put off the policy's failures.

    The second result is True if the policy has no failure that is further off than that.
    """
    if not len(failing):
        return _UNTESTED, False
    for warning in _WARNINGS:
        if not len(late := np.flatnonzero(lived > warning)[-_CLOSE_CALLS:]):
            return warning, True
        close = practice.run(failing[late], gains, (lived[late] - warning)[:, None])[0]
        if _rescued(practice, close, gains, 2 * warning) >= _RESCUED:
            return warning, False
    return _WARNINGS[-1], False


def _rescued(practice: Practice, states: Array, gains: Array, steps: int) -> float:
    """Return the share of the states from which some held actions stay unharmed this long."""
    space, draw, count = practice.space, practice.generator, len(states)
    for _ in range(_PLANS):
        shape = len(states), STAGES, space.size
        actions = space(space.middle + space.reach * draw.normal(size=shape))
        ends = np.sort(draw.integers(1, steps + 1, shape[:2]), axis=1).astype(float)
        ends[:, -1] = FOR_EVER
        plans = np.hstack([actions.reshape(len(states), -1), ends])
        if not len(
            states := states[_harmed(practice, practice.run(states, gains, steps, plans)[0])]
        ):
            break
    return 1 - len(states) / count


def _harmed(practice: Practice, ends: Array) -> Array:
    """Return which runs came to harm or broke a rule. One that only ended its episode did not."""
    breach = ends[:, practice.course.breach.start]
    harmed: Array = ~(ends[:, HARM] <= 0) | (breach > 0) & (ends[:, ENDED] == 0)
    return harmed
