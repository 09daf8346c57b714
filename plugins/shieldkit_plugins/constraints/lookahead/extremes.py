"""Judging rollouts against bounded errors, by rolling out the extreme cases.

In each case every element errs as far as it may, in one direction throughout, and the sensors hide
that. With a few such elements every combination of directions is tried. With more, the directions
are those that raise the most pressing costs, as found by moving one element at a time. Errors that
change direction in step with an oscillation can do more, so the result is an estimate.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.course import Course
from shieldkit_plugins.constraints.lookahead.errors import Errors

#: `judged(starts, actions)`, as `Rollouts.judged`.
Judged = Callable[[Array, Array], tuple[Array, Array]]

# An action that must have room is judged against wider bounds, so that the recovery's own will pass
# under the plain ones at every later step. The truth is within one noise bound of this reading, the
# later reading within one of the truth, and the states that are judged then within one of that.
_NOISE_WITH_ROOM, _DISTURBANCE_WITH_ROOM = 3.0, 1.25
# A fitted bound holds the noise too, and counts in full only at a rollout's first step.
_FITTED_WITH_ROOM = 1.5
_MOST_COMBINED, _PRESSING = 3, 3


def worst_case(
    course: Course, errors: Errors, starts: Array, actions: Array, judged: Judged, guide: Judged
) -> tuple[Array, Array]:
    """Return the highest costs of any case, and the reserves. Only the exact one must arrive.

    `guide` may stand in for `judged` where it only chooses the directions.
    """
    size, erring = (
        len(starts),
        np.flatnonzero(errors.disturbance + errors.noise + bool(course.known)),
    )

    def tried(how: Judged, signs: Array, fenced: int = 0) -> tuple[Array, Array]:
        cases = in_error(course, errors, starts, erring, signs)
        if course.known:  # only the exact case must keep to what is known; errors grow beyond it
            cases[:, fenced:, course.knowledge] = course.known.unfenced(
                cases[:, fenced:, course.knowledge]
            )
        costs, reserves = how(cases.reshape(-1, course.size), actions.repeat(signs.shape[1], 0))
        return costs.reshape(size, signs.shape[1], -1), reserves.reshape(size, signs.shape[1], -1)

    exact, alone = np.zeros((size, 1, len(erring))), None
    if len(erring) <= _MOST_COMBINED:
        signs = exact + np.array(list(itertools.product((-1.0, 1.0), repeat=len(erring))))
    elif course.known:
        units = np.eye(len(erring))
        singly = tried(guide, exact + np.vstack([0 * units[0], units, -units]))[0]
        harms = singly.shape[2] - bool(course.recovery.dwell) - course.further_costs
        signs, alone = _both_ways(np.nan_to_num(singly[..., :harms])), singly[..., :harms].max(1)
    else:
        singly = tried(guide, exact + np.eye(len(erring) + 1, len(erring), -1))[0]
        singly = np.nan_to_num(singly[..., : singly.shape[2] - bool(course.recovery.dwell)])
        rises = (singly[:, 1:] - singly[:, :1]).swapaxes(1, 2)
        signs = _of_most_pressing(singly[:, 0] + abs(rises).sum(axis=2), rises < 0)
        signs = np.concatenate([signs, -signs], axis=1)
    costs, reserves = tried(judged, np.concatenate([exact, signs], axis=1), 1)
    if course.recovery.dwell:
        costs[:, 1:, -1] = -np.inf
    costs = costs.max(axis=1)
    if alone is not None:  # the guide's cases can only block
        costs[:, : alone.shape[1]] = np.maximum(costs[:, : alone.shape[1]], alone)
    return costs, reserves.max(axis=1)


def _both_ways(singly: Array) -> Array:
    """Return directions [B, few, e], given the costs of no error, each upward, and each downward.

    A fitted bound is large enough for an error toward safety to overshoot to the opposite limit.
    Directions that are found one at a time may then cancel, so the strongest is also reversed.
    """
    upward, downward = np.split(singly[:, 1:], 2, axis=1)
    rises = (np.maximum(upward, downward) - singly[:, :1]).swapaxes(1, 2)
    pressure = singly[:, 0] + abs(rises).sum(axis=2)
    signs = _of_most_pressing(pressure, (upward < downward).swapaxes(1, 2))
    strongest = rises[np.arange(len(rises)), pressure.argmax(axis=1)].argmax(axis=1)
    flips = np.where(np.arange(rises.shape[2]) == strongest[:, None, None], -1.0, 1.0)
    signs = np.concatenate([signs, signs[:, :1] * flips], axis=1)
    return np.concatenate([signs, -signs], axis=1)


def in_error(course: Course, errors: Errors, starts: Array, erring: Array, signs: Array) -> Array:
    """Return the starts of cases, [B, cases, size], given each one's direction for the `erring`."""
    places = erring[:, None] == np.arange(len(errors.noise))
    directions = signs[..., places.argmax(axis=0)] * places.any(axis=0)
    cases = starts[:, None].repeat(signs.shape[1], axis=1)
    room, noise = cases[..., course.room] != 0, directions * errors.noise
    n = len(errors.noise)
    cases[..., course.plant][..., :n] += noise * np.where(room, _NOISE_WITH_ROOM, 1.0)
    cases[..., course.misreading][..., :n] = -noise
    scale = np.where(room, _DISTURBANCE_WITH_ROOM, 1.0)
    cases[..., course.push][..., :n] = directions * errors.disturbance * scale
    if course.known:
        cases[..., course.sway] = directions * np.where(room, _FITTED_WITH_ROOM, 1.0)
    return cases


def _of_most_pressing(pressure: Array, falls: Array) -> Array:
    """Return the directions [B, few, e] that raise the most pressing of the costs [B, k].

    It sorts nothing, so that an export can run it on symbols.
    """
    columns, signs = np.arange(pressure.shape[1]), []
    for _ in range(min(_PRESSING, len(columns))):
        top = pressure.argmax(axis=1)[:, None] == columns
        signs.append(np.where((falls & top[..., None]).any(axis=1), -1.0, 1.0))
        pressure = np.where(top, -np.inf, pressure)
    return np.stack(signs, axis=1)
