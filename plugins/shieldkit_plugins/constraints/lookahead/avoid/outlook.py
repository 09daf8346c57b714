"""How far ahead to look, and whether the policy can hold some set for ever."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.plans import Holding
from shieldkit_plugins.constraints.lookahead.avoid.practice import LONGEST, Practice

_STATES, _FEWEST_SAVED = 256, 32
_DWELL, _SHORTEST, _USUAL = 3, 20, 40
#: A rollout that must have room is to arrive within this share of the horizon.
PUNCTUAL = 0.9


class Outlook(NamedTuple):
    """What `Avoid` can promise.

    Attributes:
        longest: The most steps that a plan may take before the policy acts.
        tested: From how many states the policy reached the set, and then kept it.
    """

    horizon: int
    longest: int
    holding: Holding | None = None
    tested: int = 0

    @property
    def guarantee(self) -> str:
        if self.holding is None:
            return (
                f"every action that it allows has a safe continuation of {self.horizon} steps; it "
                "found no set that it can hold for ever, so harm beyond that may become unavoidable"
            )
        return (
            f"every action that it allows has a safe way, within {self.horizon} steps, into a set "
            f"that its policy holds for ever; that was tested from {self.tested:,} states for "
            f"{LONGEST} steps, and is not proved"
        )


def outlook_of(practice: Practice, starts: Array, gains: Array, horizon: int | None) -> Outlook:
    """Test the policy, and return the first set that it holds, or else a finite horizon."""
    practice.generator = np.random.default_rng(1)
    states = practice.in_error(practice.explored(starts, gains, _STATES, 4))
    midway, saved, lived = practice.run(states, gains, LONGEST // 2)
    ends, still, more = practice.run(midway[saved], gains, LONGEST // 2)
    lived[saved] += more
    settled = np.concatenate([midway[saved][still], ends[still]])
    saved[saved] = still
    if saved.sum() >= _FEWEST_SAVED:
        last_failure = int(lived[~saved].max(initial=0))
        for holding in _sets(practice, states[saved], settled, last_failure):
            there, arrived, steps = practice.run(
                states, gains, LONGEST, None, practice.towards(holding)
            )
            arrived &= steps < LONGEST
            if arrived[saved].mean() < 0.95 or (arrived & ~saved).any():
                continue
            if not practice.run(there[arrived], gains, LONGEST)[1].all():
                continue
            needed = float(np.quantile(steps[arrived], 0.99 if horizon is None else 0.9)) / PUNCTUAL
            longest = max(10, int(needed) // 4)
            if horizon is None or needed <= horizon:
                horizon = horizon or math.ceil(needed) + longest
                return Outlook(horizon, min(longest, horizon), holding, int(arrived.sum()))
    horizon = horizon or _finite_horizon(lived, saved)
    return Outlook(horizon, horizon)


def _sets(
    practice: Practice, starts: Array, settled: Array, last_failure: int
) -> Iterator[Holding]:
    """Yield boxes around where the policy settles, the quickest to reach first."""
    model, columns = practice.course.model, practice.columns
    spread = np.ptp(starts[:, columns], axis=0)
    low, high = settled[:, columns].min(axis=0), settled[:, columns].max(axis=0)
    drawn_in = high - low < spread / 2
    centre, dwell = (low + high) / 2, _DWELL + practice.course.delay
    rounding = model.rounding * np.maximum(abs(centre), model.unit[columns])
    radius = np.maximum(0.75 * (high - low), rounding)
    # Where an element may be anywhere, as a position, only true rest keeps it from creeping.
    if len(columns) and drawn_in.all():
        yield Holding(columns, centre, np.maximum(radius, spread / 20), dwell)
    if drawn_in.any():
        yield Holding(columns[drawn_in], centre[drawn_in], radius[drawn_in], dwell)
    # With nothing drawn in, as when it circles, outlasting every failure may be enough.
    if last_failure < LONGEST // 3:
        yield Holding(columns[:0], centre[:0], radius[:0], dwell + math.ceil(1.5 * last_failure))


def _finite_horizon(lived: Array, saved: Array) -> int:
    """Return twice the time in which the failures come that were already on their way.

    Those are the ones beyond the steady rate at which a restless world goes on causing more.
    """
    alive = (saved[:, None] | (lived[:, None] > np.arange(LONGEST))).mean(axis=0)
    hazard = -np.log(alive[alive > 0.1])
    if (half := len(hazard) // 2) < _SHORTEST:
        return _USUAL
    early = hazard[:half] - (hazard[-1] - hazard[half]) / half * np.arange(half)
    return max(_SHORTEST, 2 * int((early >= 0.9 * early.max()).argmax()))
