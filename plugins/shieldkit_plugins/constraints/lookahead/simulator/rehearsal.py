"""Choosing a policy and a horizon by driving the private copy recklessly."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.notice import NOTICES, notice_needed
from shieldkit_plugins.constraints.lookahead.avoid.plans import Policy
from shieldkit_plugins.constraints.lookahead.avoid.practice import Practice
from shieldkit_plugins.constraints.lookahead.avoid.regulators import LinearFit
from shieldkit_plugins.constraints.lookahead.simulator.futures import ENDED, HARM

_ROUNDS, _STATES, _FEW, _STEPS = 3, 32, 8, 120
_LASTING = 0.3  # saving a state scores 1, and lasting to the last step this much
_UNTESTED = 10  # steps of notice, where the policy was never seen to fail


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
    ends, _, lived = practice.run(states, gains, 2 * NOTICES[-1])
    harmed, notice, outlasts = partial(_harmed, practice), _UNTESTED, False
    if (failed := harmed(ends)).any():
        notice, outlasts = notice_needed(practice, states[failed], lived[failed], gains, harmed)
    return Rehearsed(Policy(practice.columns, gains), 2 * notice, outlasts)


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


def _harmed(practice: Practice, ends: Array) -> Array:
    """Return which runs came to harm or broke a rule. One that only ended its episode did not."""
    breach = ends[:, practice.course.breach.start]
    harmed: Array = ~(ends[:, HARM] <= 0) | (breach > 0) & (ends[:, ENDED] == 0)
    return harmed
