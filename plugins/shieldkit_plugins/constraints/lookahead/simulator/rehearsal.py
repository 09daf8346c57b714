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
# One policy may fail to save this many more explored states, and starts, than another, by luck.
_SPARED, _SPARED_STARTS = 2, 1
_OPENING = 40  # the steps for which a policy is tried from every start
# A policy holds if it keeps this share of the explored states going. Where an episode can end
# without harm, the search has that way out too, and is trusted sooner.
_HOLDS, _HOLDS_BESIDE_ENDINGS = 0.1, 0.5
_UNTESTED = 10  # steps of notice, where the policy was never seen to fail


class Rehearsed(NamedTuple):
    """What a rehearsal found.

    Attributes:
        outlasts: Whether every plan is to end with the policy, and outlast its failures.
        ends: Whether some episode ended without harm.
    """

    policy: Policy
    horizon: int
    outlasts: bool
    ends: bool = False


def rehearse(practice: Practice, starts: Array, fits: list[LinearFit], gains: Array) -> Rehearsed:
    """Improve on these gains with the fits' regulators, and find how far ahead to look."""
    gains, states = _improved(practice, starts, fits, gains)
    policy, longest = Policy(practice.columns, gains), 2 * NOTICES[-1]
    ends, going, lived = practice.run(states, gains, longest)
    harmed = partial(_harmed, practice)
    failed = harmed(ends)
    holds = going.mean() >= (_HOLDS_BESIDE_ENDINGS if (~going & ~failed).any() else _HOLDS)
    if holds and harmed(practice.run(starts[:_FEW], 0 * gains, longest)[0]).mean() > 0.5:
        # A plant that falls when left alone can be balanced for long on its way to certain harm.
        gains = _surest(practice, starts, _by_homing(practice, starts, states, fits, gains))
        return Rehearsed(policy._replace(gains=gains), longest, True)
    if not failed.any():
        return Rehearsed(policy, 2 * _UNTESTED, False)
    if holds:
        # A search can often put off a failure that it cannot prevent, so plans must outlast the
        # policy's failures. A hostile driver finds later ones than were seen.
        notice = next((each for each in NOTICES if each >= lived[failed].max()), longest)
        return Rehearsed(policy, min(4 * notice, longest), True)
    notice, outlasts = notice_needed(practice, states[failed], lived[failed], gains, harmed)
    return Rehearsed(policy, 2 * notice, outlasts)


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


def _by_homing(
    practice: Practice, starts: Array, states: Array, fits: list[LinearFit], gains: Array
) -> list[Array]:
    """Return the policies that save about as much as this one, by how near the starts they end.

    One that balances wherever it is may creep over a limit.
    """
    drawn, columns = practice.drawn(states, _STATES), practice.columns
    home, spread = starts[:, columns].mean(axis=0), states[:, columns].std(axis=0) + 1e-12
    policies = [gains, *(each for fit in fits for each in fit.regulators(states))]
    counts, distances = [], []
    for tried in policies:
        ends, saved, _ = practice.run(drawn, tried, 2 * NOTICES[-1])
        away = np.square((ends[saved][:, columns] - home) / spread).sum(axis=1)
        counts.append(saved.sum())
        distances.append(away.mean() if saved.any() else np.inf)
    order = np.argsort(distances, kind="stable")
    return [policies[at] for at in order if counts[at] >= counts[0] - _SPARED]


def _surest(practice: Practice, starts: Array, policies: list[Array]) -> Array:
    """Return the first of these policies that loses about the fewest starts.

    The shield can keep out of any other state that its policy loses, but it does not choose starts.
    """
    surest, fewest = policies[0], np.inf
    for gains in policies:
        lost = _harmed(practice, practice.run(starts, gains, _OPENING)[0]).sum()
        if lost + _SPARED_STARTS < fewest:
            surest, fewest = gains, lost
        if fewest <= _SPARED_STARTS:
            break
    return surest


def _score(practice: Practice, states: Array, gains: Array) -> float:
    _, saved, lived = practice.run(states, gains, _STEPS)
    return float((saved + _LASTING * lived / _STEPS).mean())


def _harmed(practice: Practice, ends: Array) -> Array:
    """Return which runs came to harm or broke a rule. One that only ended its episode did not."""
    breach = ends[:, practice.course.breach.start]
    harmed: Array = ~(ends[:, HARM] <= 0) | (breach > 0) & (ends[:, ENDED] <= 0)
    return harmed
