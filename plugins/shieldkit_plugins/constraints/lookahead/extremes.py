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
# A fitted bound holds the noise too, and counts in full only at a rollout's first step. Where there
# is no later step, neither matters, and it is widened as a disturbance is.
_FITTED_WITH_ROOM = 1.5
_MOST_COMBINED, _PRESSING = 3, 3


def worst_case(
    course: Course, errors: Errors, starts: Array, actions: Array, judged: Judged, guide: Judged
) -> tuple[Array, Array]:
    """Return the highest costs of any case, and the reserves. Only the exact one must arrive.

    `guide` may stand in for `judged` where it only chooses the directions.
    """
    erring = np.flatnonzero(errors.disturbance + errors.noise + bool(course.known))

    def tried(how: Judged, signs: Array) -> tuple[Array, Array]:
        """Judge the exact case and then those with these signs. Each result is [B, cases, k]."""
        signs = np.concatenate([np.zeros((len(starts), 1, len(erring))), signs], axis=1)
        cases, shape = in_error(course, errors, starts, erring, signs), (*signs.shape[:2], -1)
        # Only the exact case must keep to what is known and tested.
        cases[:, 1:, course.haste] = -np.inf
        if known := course.known:
            cases[:, 1:, course.knowledge] = known.unfenced(cases[:, 1:, course.knowledge])
        costs, reserves = how(cases.reshape(-1, course.size), actions.repeat(shape[1], 0))
        return costs.reshape(shape), reserves.reshape(shape)

    every_row, singly = np.zeros((len(starts), 1, 1)), None
    if len(erring) <= _MOST_COMBINED:
        signs = every_row + list(itertools.product((-1.0, 1.0), repeat=len(erring)))
    else:
        singly = tried(guide, _both_ways(every_row + np.eye(len(erring))))[0]
        harms = singly.shape[2] - course.further_costs - bool(course.recovery.dwell)
        signs = _both_ways(_worst_directions(np.nan_to_num(singly[..., :harms])))
    costs, reserves = tried(judged, signs)
    if course.recovery.dwell:
        costs[:, 1:, -1] = -np.inf
    costs = costs.max(axis=1)
    if singly is not None:  # these cases are within the bounds too, and the guide can only block
        costs[:, :harms] = np.maximum(costs[:, :harms], singly[..., :harms].max(axis=1))
    return costs, reserves.max(axis=1)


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
        wider = np.where(room, _FITTED_WITH_ROOM, 1.0) if course.recovery.latest > 1 else scale
        cases[..., course.sway] = directions * wider
    return cases


def _both_ways(signs: Array) -> Array:
    return np.concatenate([signs, -signs], axis=1)


def _worst_directions(singly: Array) -> Array:
    """Return the directions [B, few, e] that raise the most pressing costs.

    An error toward safety may overshoot to the opposite limit. Directions that are found one at a
    time may then cancel, so those of the most pressing cost also come with the strongest reversed.
    Nothing is sorted or indexed by a result, so that this runs on symbols too.

    Args:
        singly: The costs [B, 1 + 2e, k] with no error, each element upward, and each downward.
    """
    count, costs = singly.shape[1] // 2, singly.swapaxes(1, 2)
    exact, upward, downward = costs[..., :1], costs[..., 1 : 1 + count], costs[..., 1 + count :]
    rises = np.maximum(upward, downward) - exact
    pressure = exact[..., 0] + abs(rises).sum(axis=2)
    first = _highest(pressure)[..., None]
    strongest, signs = _highest(np.where(first, rises, -np.inf).max(axis=1)), []
    for _ in range(min(_PRESSING, pressure.shape[1])):
        top = _highest(pressure)
        signs.append(np.where(((upward < downward) & top[..., None]).any(axis=1), -1.0, 1.0))
        pressure = np.where(top, -np.inf, pressure)
    return np.stack([*signs, np.where(strongest, -signs[0], signs[0])], axis=1)


def _highest(values: Array) -> Array:
    """Return which column of each row is the highest, as bools."""
    chosen: Array = values.argmax(axis=1)[:, None] == np.arange(values.shape[1])
    return chosen
