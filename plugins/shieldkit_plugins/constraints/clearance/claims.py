"""The room that a taxi needs, and whether it is free.

A taxi's *claim* under a thrust is the smallest upright rectangle that holds its centre through this
step and then through braking to rest, and also through braking at once. Two facts follow:

1. Every claim contains the claim of braking.
2. After the step, the claim of braking lies inside the claim that was held.

So if all claims are clear of each other, of racks and of the edge, the step has no crash, and (2)
braking is clear again afterwards. By (1), granting a taxi a clear claim takes nobody's brake away.

A claim is a row (top, bottom, left, right). A fleet is [taxis, features], in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from shieldkit.envs.warehouse import Site, motion
from shieldkit.spaces.trees import Array

Function = TypeVar("Function", bound=Callable[..., Any])

#: What stands in a taxi's way, where it is not another taxi, which goes by its number.
CLEAR, EDGE, RACK, UNKNOWN = -1, -2, -3, -4
_PLAY = 1 - motion.RACK_REACH
_TAXI_REACH = motion.TAXI_REACH


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls, and that allocates nothing."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


class Physics(NamedTuple):
    """A site's numbers. Taxis further apart than `sight` on an axis cannot have claims in conflict."""

    top: float
    ticks: int
    lag: float
    sight: float
    first: int  # the driven taxis
    past: int

    @staticmethod
    def of(site: Site) -> Physics:
        top, lag = float(site.max_speed), motion.lag(int(site.ticks))
        sight = 2 * (lag * top + top * (top + 1) / 2) + _TAXI_REACH
        return Physics(top, int(site.ticks), lag, sight, site.driven.start, site.driven.stop)


class Workspace(NamedTuple):
    """Scratch arrays for one fleet at a time.

    Attributes:
        claims: What each taxi holds, [taxis, 4].
        heads: The floor in squares of side `sight`, with a border: the first taxi in each, or -1.
        links: The next taxi in the same square, or -1.
        near: Filled by `look_around`.
    """

    claims: Array
    heads: Array
    links: Array
    near: Array

    @staticmethod
    def of(site: Site, physics: Physics) -> Workspace:
        squares = [int(side / physics.sight) + 3 for side in site.floor.shape]
        links, near = np.empty((2, site.taxis + 1), np.int64)
        return Workspace(np.empty((site.taxis, 4)), np.empty(squares, np.int64), links, near)


@inner
def clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


stopping = inner(motion.stopping)


@inner
def span(position: float, speed: float, thrust: float, physics: Physics) -> tuple[float, float]:
    """Return the two ends of a claim along one axis."""
    final = clamp(speed + thrust, -physics.top, physics.top)
    low = high = position
    point = position + stopping(speed, physics.lag)
    for tick in range(1, physics.ticks + 3):
        low, high = point if point < low else low, point if point > high else high
        if tick <= physics.ticks:
            position += (speed + (final - speed) * tick / physics.ticks) / physics.ticks
            point = position
        else:
            point = position + stopping(final, physics.lag)
    return low, high


@inner
def square(position: float, count: int, physics: Physics) -> int:
    return int(clamp(position / physics.sight + 1, 1.0, count - 2.0))


@inner
def survey(fleet: Array, physics: Physics, work: Workspace) -> bool:
    """Sort the taxis into squares. Give the driven the claim of braking, and others their own.

    Returns False for a fleet that no warehouse can hold, such as one above the speed limit.
    """
    heads, claims = work.heads, work.claims
    for row in range(heads.shape[0]):
        for column in range(heads.shape[1]):
            heads[row, column] = -1
    for taxi in range(fleet.shape[0]):
        for axis in range(2):
            position, speed = fleet[taxi, axis], fleet[taxi, 2 + axis]
            thrust = -speed
            if not physics.first <= taxi < physics.past:
                thrust = fleet[taxi, 7 + axis]
            if not (math.isfinite(position + thrust) and abs(speed) <= physics.top):
                return False
            ends = span(position, speed, clamp(thrust, -1.0, 1.0), physics)
            claims[taxi, 2 * axis], claims[taxi, 2 * axis + 1] = ends
        row = square(fleet[taxi, 0], heads.shape[0], physics)
        column = square(fleet[taxi, 1], heads.shape[1], physics)
        work.links[taxi], heads[row, column] = heads[row, column], taxi
    return True


@inner
def look_around(fleet: Array, taxi: int, physics: Physics, work: Workspace) -> int:
    """List in `work.near` the other taxis in the nine squares around one, and count them."""
    row = square(fleet[taxi, 0], work.heads.shape[0], physics)
    column = square(fleet[taxi, 1], work.heads.shape[1], physics)
    count = np.int64(0)
    for place in range(9):
        other = work.heads[row - 1 + place // 3, column - 1 + place % 3]
        while other >= 0:
            work.near[count] = other
            count += other != taxi
            other = work.links[other]
    return int(count)


@inner
def obstacle(claim: tuple[float, ...], count: int, totals: Array, work: Workspace) -> int:
    """Return what is in the way of a claim: the edge, a rack, one of the near taxis, or `CLEAR`.

    `totals` is `Floor.rack_totals()`.
    """
    top, bottom, left, right = (
        claim[0] + _PLAY,
        claim[1] - _PLAY,
        claim[2] + _PLAY,
        claim[3] - _PLAY,
    )
    if not (top >= 0 <= left and bottom <= totals.shape[0] - 2 and right <= totals.shape[1] - 2):
        return EDGE
    above, below = int(top), math.ceil(bottom) + 1
    before, after = int(left), math.ceil(right) + 1
    if totals[below, after] - totals[above, after] != totals[below, before] - totals[above, before]:
        return RACK
    claims = work.claims
    for index in range(count):
        other = work.near[index]
        if (
            (claim[0] < claims[other, 1] + _TAXI_REACH)
            & (claims[other, 0] < claim[1] + _TAXI_REACH)
            & (claim[2] < claims[other, 3] + _TAXI_REACH)
            & (claims[other, 2] < claim[3] + _TAXI_REACH)
        ):
            return int(other)
    return CLEAR


@inner
def claim_of(
    fleet: Array, taxi: int, down: float, right: float, physics: Physics
) -> tuple[float, ...]:
    rows = span(fleet[taxi, 0], fleet[taxi, 2], down, physics)
    columns = span(fleet[taxi, 1], fleet[taxi, 3], right, physics)
    return rows[0], rows[1], columns[0], columns[1]


@inner
def grant(claim: tuple[float, ...], taxi: int, work: Workspace) -> None:
    for side in range(4):
        work.claims[taxi, side] = claim[side]
