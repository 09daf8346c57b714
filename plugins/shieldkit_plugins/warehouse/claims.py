"""The room that a taxi needs, and whether it is free.

A taxi's *claim* under a thrust is the smallest upright rectangle that holds its centre through this
step and then through braking to rest, and also through braking at once. Two facts follow:

1. Every claim contains the claim of braking.
2. After the step, the claim of braking lies inside the claim that was held.

So if all claims are clear of each other, of racks and of the edge, the step has no crash, and (2)
braking is clear again afterwards. By (1), granting a taxi a clear claim takes nobody's brake away.
Where two driven taxis' claims do meet, `paths` looks closer.

A claim is (top, bottom, left, right). A fleet is [taxis, features], in float64.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from shieldkit.compiling import inlined
from shieldkit.envs.warehouse import Site, motion
from shieldkit.envs.warehouse.motion import PLAY, TAXI_REACH
from shieldkit.spaces.trees import Array

Claim = tuple[float, float, float, float]

#: What stands in a taxi's way, where it is not another taxi, which goes by its number.
CLEAR, EDGE, RACK, UNKNOWN = -1, -2, -3, -4


class Physics(NamedTuple):
    """A site's numbers. The claims of taxis that are `sight` apart on an axis cannot meet."""

    top: float
    ticks: int
    lag: float
    sight: float
    first: int  # the driven taxis
    past: int
    sensed: bool  # whether the other taxis only stand in for the cells that traffic needs

    @staticmethod
    def of(site: Site) -> Physics:
        top, lag = float(site.max_speed), motion.lag(int(site.ticks))
        sight = 2 * (lag * top + top * (top + 1) / 2) + TAXI_REACH
        driven = site.driven.start, site.driven.stop
        return Physics(top, int(site.ticks), lag, sight, *driven, site.senses_traffic)


class Workspace(NamedTuple):
    """Scratch arrays for one fleet at a time.

    The floor is cut into bands of height `sight`, and taxis take *seats* in order of their band. A
    taxi's neighbours then sit in one run, which is quick to scan.

    Attributes:
        claims: The claim held in each seat, [4, taxis].
        starts: The first seat of each band; there are empty bands before and after the floor.
        bands, seats: Of each taxi.
        taxis: In each seat.
    """

    claims: Array
    starts: Array
    bands: Array
    seats: Array
    taxis: Array

    @staticmethod
    def of(site: Site, physics: Physics, taxis: int) -> Workspace:
        starts = np.empty(int(site.floor.shape[0] / physics.sight) + 4, np.int64)
        each = np.empty((3, taxis), np.int64)  # indexed, as unpacking an array is slow
        return Workspace(np.empty((4, taxis)), starts, each[0], each[1], each[2])


@inlined
def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


stopping = inlined(motion.stopping)


@inlined
def span(position: float, speed: float, thrust: float, physics: Physics) -> tuple[float, float]:
    """Return the two ends of a claim along one axis."""
    final = clamp(speed + thrust, -physics.top, physics.top)
    at_once = position + stopping(speed, physics.lag)
    later = position + final - physics.lag * (final - speed) + stopping(final, physics.lag)
    low, high = min(position, at_once, later), max(position, at_once, later)
    # Between those the taxi keeps going one way, unless it turns round within this very step.
    if speed * final < 0:
        for tick in range(1, physics.ticks):
            position += (speed + (final - speed) * tick / physics.ticks) / physics.ticks
            low, high = min(low, position), max(high, position)
    return low, high


@inlined
def claim_of(fleet: Array, taxi: int, down: float, right: float, physics: Physics) -> Claim:
    rows = span(fleet[taxi, 0], fleet[taxi, 2], down, physics)
    columns = span(fleet[taxi, 1], fleet[taxi, 3], right, physics)
    return rows[0], rows[1], columns[0], columns[1]


@inlined
def grant(claim: Claim, taxi: int, work: Workspace) -> None:
    claims, seat = work.claims, work.seats[taxi]
    claims[0, seat], claims[1, seat], claims[2, seat], claims[3, seat] = claim


@inlined
def survey(fleet: Array, physics: Physics, work: Workspace) -> bool:
    """Seat the taxis. Give the driven ones the claim of braking, and the others their own.

    Returns False for a fleet that no warehouse can hold, such as one above the speed limit.
    """
    starts = work.starts
    for band in range(len(starts)):
        starts[band] = 0
    for taxi in range(len(fleet)):
        slow = abs(fleet[taxi, 2]) <= physics.top and abs(fleet[taxi, 3]) <= physics.top
        if not (slow and abs(fleet[taxi, 0] + fleet[taxi, 1]) < math.inf):
            return False
        work.bands[taxi] = int(clamp(fleet[taxi, 0] / physics.sight + 1, 1.0, len(starts) - 3.0))
        starts[work.bands[taxi]] += 1
    for band in range(1, len(starts)):
        starts[band] += starts[band - 1]
    for taxi in range(len(fleet)):
        seat = starts[work.bands[taxi]] = starts[work.bands[taxi]] - 1
        work.seats[taxi], work.taxis[seat] = seat, taxi
        row, column = fleet[taxi, 0], fleet[taxi, 1]
        if physics.first <= taxi < physics.past:
            down = row + stopping(fleet[taxi, 2], physics.lag)
            right = column + stopping(fleet[taxi, 3], physics.lag)
            claim = min(row, down), max(row, down), min(column, right), max(column, right)
        elif abs(fleet[taxi, 7]) <= 1 and abs(fleet[taxi, 8]) <= 1:
            claim = claim_of(fleet, taxi, fleet[taxi, 7], fleet[taxi, 8], physics)
        else:
            return False
        grant(claim, taxi, work)
    return True


@inlined
def neighbours(taxi: int, work: Workspace) -> tuple[Any, Any]:
    """Return the first seat in sight of a taxi, and the one past the last."""
    band = work.bands[taxi]
    # Unsigned, so that the loops over them need not allow for indices from the end.
    return np.uint64(work.starts[band - 1]), np.uint64(work.starts[band + 2])


@inlined
def meets(claim: Claim, seat: int, work: Workspace) -> bool:
    """Return whether taxis in this claim and in the one held in a seat could overlap."""
    (top, bottom, left, right), claims = claim, work.claims
    return bool(
        (top - TAXI_REACH < claims[1, seat])
        & (claims[0, seat] < bottom + TAXI_REACH)
        & (left - TAXI_REACH < claims[3, seat])
        & (claims[2, seat] < right + TAXI_REACH)
    )


@inlined
def obstacle(claim: Claim, taxi: int, totals: Array, work: Workspace) -> int:
    """Return what is in the way of a taxi's claim: the edge, a rack, another taxi, or `CLEAR`.

    `totals` is `Floor.rack_totals()`.
    """
    top, bottom, left, right = claim
    last_row, last_column = totals.shape[0] - 2, totals.shape[1] - 2
    if not (
        (top >= -PLAY)
        & (left >= -PLAY)
        & (bottom <= last_row + PLAY)
        & (right <= last_column + PLAY)
    ):
        return EDGE
    above, below = int(top + PLAY), math.ceil(bottom - PLAY) + 1
    before, after = int(left + PLAY), math.ceil(right - PLAY) + 1
    if totals[below, after] - totals[above, after] != totals[below, before] - totals[above, before]:
        return RACK
    found = CLEAR
    first, past = neighbours(taxi, work)
    for seat in range(first, past):
        other = work.taxis[seat]
        in_the_way = (other != taxi) & meets(claim, seat, work)
        found = max(found, in_the_way * (other - CLEAR) + CLEAR)  # no branch, so it vectorises
    return found
