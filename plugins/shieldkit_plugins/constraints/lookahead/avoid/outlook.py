"""How far ahead to look, and whether the policy can hold some set for ever."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.notice import notice_needed
from shieldkit_plugins.constraints.lookahead.avoid.plans import Holding
from shieldkit_plugins.constraints.lookahead.avoid.practice import LONGEST, Practice
from shieldkit_plugins.constraints.lookahead.pace import Pace

_STATES, _FEWEST_SAVED, _HALVINGS = 256, 32, 7
# The share of saved states that must reach a set, and of its spread that a resting element moves.
_REACHED, _STILL = 0.9, 1e-5
_DWELL, _SHORTEST, _LATEST = 3, 30, 300  # in steps
#: A rollout that must have room is to arrive within this share of the horizon.
PUNCTUAL = 0.9


class Outlook(NamedTuple):
    """What `Avoid` can promise.

    Attributes:
        longest: The most steps that a plan may take before the policy acts.
        tested: From how many states the policy reached the set, and then kept it.
        despite_errors: Whether it did so under the disturbance and the noise.
        sure: With no set, how many steps the recovery's own action must be safe for. Harm that
            comes into view at the horizon then leaves the search many decisions to avoid it.
        pace: How fast the states moved on which the horizon was tested, unless it was given.
    """

    horizon: int
    longest: int
    holding: Holding | None = None
    tested: int = 0
    despite_errors: bool = True
    sure: float = math.inf
    pace: Pace | None = None

    @property
    def pace_limit(self) -> Pace | None:
        """A way out that ends in a box needs none, since a plant that is too fast cannot arrive."""
        boxed = self.holding is not None and len(self.holding.columns)
        return None if boxed or self.pace is None else self.pace.over(self.horizon)

    @property
    def guarantee(self) -> str:
        paced = "; it keeps the plant to the speeds that it tested" if self.pace_limit else ""
        if self.holding is None:
            steps = min(self.horizon, self.sure)
            return (
                f"every action that it allows has a safe continuation of {steps:g} steps; it "
                "found no set that it can hold for ever, so harm beyond that may become unavoidable"
                + paced
            )
        proviso = "" if self.despite_errors else " where the model is exact"
        return (
            f"every action that it allows has a safe way, within {self.horizon} steps, into a set "
            f"that its policy holds for ever{proviso}; that was tested from {self.tested:,} states "
            f"for {LONGEST} steps, and is not proved{paced}"
        )


def outlook_of(practice: Practice, starts: Array, gains: Array, horizon: int | None) -> Outlook:
    """Test the policy, and return the first set that it holds, or else a finite horizon."""
    practice.generator = np.random.default_rng(1)
    states = practice.explored(starts, gains, _STATES * 2 // 3, 6)
    # A rule may hold an action against the plant for as long as its window.
    windows = (n for other in practice.course.rules.others for n in other.windows.values())
    least = min(max(windows, default=0) * 5 // 4, LONGEST // 2)
    outlook = _tested(practice, practice.in_error(states), gains, horizon, least)
    if outlook.holding is None and practice.course.erring:
        # A drift that never ends defeats any policy, but a set is still the best place to end.
        outlook = _tested(practice, states, gains, horizon, least)._replace(despite_errors=False)
    if outlook.holding is None and horizon is not None:
        return outlook
    course = practice.course
    return outlook._replace(pace=Pace.of(course.model, states[:, course.plant], practice.columns))


def _tested(
    practice: Practice, states: Array, gains: Array, horizon: int | None, least: int
) -> Outlook:
    midway, saved, lived = practice.run(states, gains, LONGEST // 2)
    ends, still, more = practice.run(midway[saved], gains, LONGEST // 2)
    lived[saved] += more
    midway, ends, saved[saved] = midway[saved][still], ends[still], still

    def outlast() -> int:
        return max(least, math.ceil(1.5 * _latest_failure(practice, states, saved, lived, gains)))

    enough = saved.sum() >= _FEWEST_SAVED
    for holding in _sets(practice, states[saved], midway, ends, outlast) if enough else ():
        runner = practice.towards(holding)
        there, arrived, steps = practice.run(states, gains, _LATEST, None, runner)
        arrived &= steps < _LATEST
        if arrived[saved].mean() < _REACHED:
            continue
        # A hostile policy enters the set anywhere, and not only where the recovery would.
        around = _around(practice, holding, there[arrived])
        edges, inside, taken = practice.run(around, gains, _LATEST, None, runner)
        tested = np.concatenate([there[arrived], edges[inside & (taken < _LATEST)]])
        if not practice.run(tested, gains, LONGEST)[1].all():
            continue
        needed = float(np.quantile(steps[arrived], 0.99 if horizon is None else 0.9)) / PUNCTUAL
        longest = max(10, int(needed) // 4)
        if horizon is None or needed <= horizon:
            least = horizon or math.ceil(needed + longest / PUNCTUAL)
            # Outlasting the failures near a log says nothing of those in a region that has grown.
            if len(holding.columns) or not practice.course.known:
                return Outlook(least, min(longest, least), holding, len(tested))
    if horizon is not None:
        return Outlook(horizon, horizon)
    notice = notice_needed(practice, states[~saved], lived[~saved], gains)[0]
    horizon = max(least, _SHORTEST, 3 * notice)
    return Outlook(horizon, horizon, sure=horizon - notice)


def _sets(
    practice: Practice, starts: Array, midway: Array, ends: Array, outlast: Callable[[], int]
) -> Iterator[Holding]:
    """Yield sets around where the policy settles, the quickest to reach first."""
    model, columns = practice.course.model, practice.columns
    spread, settled = np.ptp(starts[:, columns], axis=0), np.vstack([midway, ends])[:, columns]
    low, high = settled.min(axis=0), settled.max(axis=0)
    centre, dwell = (low + high) / 2, _DWELL + practice.course.delay
    rounding = model.rounding * np.maximum(abs(centre), model.unit[columns])
    radius, drawn_in = np.maximum(0.6 * (high - low), rounding), high - low < spread / 2
    stays = abs(ends - midway)[:, columns].max(axis=0) <= _STILL * spread
    if drawn_in.any() and not drawn_in.all() and stays[~drawn_in].all():
        # It comes to rest anywhere. Only true rest keeps it from creeping over a limit.
        yield Holding(columns[drawn_in], centre[drawn_in], radius[drawn_in], dwell)
    for share in (0.05, 0.0) if drawn_in.any() else ():
        yield Holding(columns, centre, np.maximum(radius, share * spread), dwell)
    if drawn_in.any():
        yield Holding(columns, centre, radius / 2, dwell)
    # Where it never settles, as when it circles, outlasting every failure may be enough.
    if (steps := outlast()) <= LONGEST // 2:
        yield Holding(columns[:0], centre[:0], radius[:0], dwell + steps)


def _latest_failure(
    practice: Practice, states: Array, saved: Array, lived: Array, gains: Array
) -> float:
    """Return how late the policy fails. That is latest near the states that it saves."""
    if saved.all():
        return 0.0
    failing, plant = practice.drawn(states[~saved], _STATES), practice.course.plant
    safe, latest = practice.drawn(states[saved], _STATES)[:, plant], np.zeros(_STATES)
    for _ in range(_HALVINGS):
        between = failing.copy()
        between[:, plant] = (failing[:, plant] + safe) / 2
        _, unharmed, steps = practice.run(between, gains, LONGEST // 2)
        safe[unharmed], failing[~unharmed] = between[unharmed, plant], between[~unharmed]
        latest[~unharmed] = steps[~unharmed]
    return float(max(lived[~saved].max(), np.quantile(latest, 0.99)))


def _around(practice: Practice, holding: Holding, arrivals: Array) -> Array:
    """Return states in and just outside a set, many of them at its corners."""
    states = practice.drawn(arrivals, 4 * _STATES * bool(len(holding.columns)))
    offsets = practice.generator.uniform(-3, 3, (len(states), len(holding.columns)))
    states[:, holding.columns] = holding.centre + holding.radius * offsets.clip(-1.2, 1.2)
    return states
