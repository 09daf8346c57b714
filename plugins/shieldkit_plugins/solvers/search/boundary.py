"""Finding the edge of a safe set with nothing but yes and no."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit import time_is_up
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction, stop_if_late

#: `holds(rows, points)` says which points are on the safe side.
Test = Callable[[Array, Array], Array]

_HALVINGS = 24
# Enough to come in from 1e30, where 24 halvings would not leave the start.
_MOST_HALVINGS = 128
# For a few rays a call costs more than its points do, so several halvings share one.
_FEW_RAYS, _AT_ONCE = 8, 3
# A probe this far along the edge and this little beyond it notices a tilt of two degrees.
_ALONG, _BEYOND = 0.05, 0.002


def crossing(holds: Test, rows: Array, inside: Array, outside: Array, unit: Array) -> Array:
    """Return the last point that holds on each ray from `inside` to `outside`, [R, n]."""
    depth = _AT_ONCE if len(rows) <= _FEW_RAYS else 1
    marks = np.arange(1, 2**depth)
    ends, live = inside.copy(), np.arange(len(rows))
    near, step, each = inside, outside - inside, rows.repeat(len(marks))
    for done in range(0, _MOST_HALVINGS, depth):
        if done >= _HALVINGS:
            wide = (np.abs(step) > 1e-6 * np.maximum(np.abs(near), unit)).any(axis=1)
            ends[live] = near
            live, near, step = live[wide], near[wide], step[wide]
            each = rows[live].repeat(len(marks))
        if not len(live) or time_is_up():
            break
        step = step / 2**depth
        points = near[:, None] + marks[:, None] * step[:, None]
        verdicts = holds(each, points.reshape(-1, len(unit))).reshape(len(live), -1)
        near = near + np.maximum.reduce(verdicts * marks, axis=1, keepdims=True) * step
    ends[live] = near
    return ends


def approach(task: Correction, rows: Array, goals: Array) -> None:
    """Move the best actions toward the goals: whole axes where that is safe, then by bisection."""
    n = goals.shape[1]
    for again in range(min(n, 2)):
        moved = np.zeros(len(rows), bool)
        for axis in range(n if n > 1 else 0):
            stop_if_late()
            trials = task.best[rows]
            apart = trials[:, axis] != goals[:, axis]
            trials[:, axis] = goals[:, axis]
            moved[apart] |= task.offer(rows[apart], trials[apart])
        if again:
            # With no axis moved, the second ray would be the rest of the first.
            rows, goals = rows[moved], goals[moved]
            if not len(rows):
                return
        task.offer(rows, crossing(task.accepts, rows, task.best[rows], goals, task.box.unit))


def may_slide(task: Correction, rows: Array, goals: Array, first: bool) -> Array:
    """Return in which rows sliding along the edge would lead nearer, as far as probes can tell."""
    stop_if_late()
    best, (size, n) = task.best[rows], goals.shape
    rest = goals - best
    length = np.linalg.norm(rest, axis=1)[:, None, None]
    ahead = rest[:, None] / length
    along = np.eye(n) - ahead.swapaxes(1, 2) * ahead
    sideways = _ALONG * length * np.concatenate([along, -along], axis=1)
    probes = ((best + _BEYOND * rest)[:, None] + sideways).reshape(-1, n)
    probes[np.isnan(probes)] = 0.0
    each = rows.repeat(2 * n)
    gains = task.nearer(each, task.executable(each, probes), 1e-6)
    gains[gains] = task.offer(each[gains], probes[gains])
    slides: Array = np.any(gains.reshape(size, -1), axis=1)
    if first and (task.linear or task.smooth):
        # What the rule takes from one axis may be of use to another, if a limit ties them.
        slides |= (goals != task.executable(rows, task.targets[rows])).sum(axis=1) > 1
    return slides
