"""Rollouts on a tape, which count only once the real functions have confirmed every step.

A trajectory is its own certificate. Its states are known, so one batched call each of `step`,
`backup`, `cost` and `terminal` tells whether they would have led along it.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from shieldkit import ComponentError
from shieldkit.compiling import njit, subroutine
from shieldkit.graphs import Tape
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.loops import SymbolicCourse
from shieldkit_plugins.constraints.lookahead.rollouts import RESIDUAL_SHARE, Rollouts

CONFIRMED, INEXACT, STALE = range(3)

# Libraries round `tanh` and long sums differently, by a few units in the last place.
_RESIDUAL = 16 * float(np.finfo(np.float64).eps)
# A difference of this share is no rounding: the function has changed.
_GROSS = 1e-7
# With more operations than this in one step of all the rows, NumPy's batches are the quicker.
_MOST_OPERATIONS = 60_000
_MOST_ROWS = 200  # past which NumPy is the quicker, however light the model
_MOST_NOTES = 2**22


class Certificates:
    """Judges actions by a tape that notes its steps, as `loops.roll` lays them out.

    Args:
        tape: Gives the costs and their reserves, the rounding of each, the states that probed it
            and their costs.
        traced: What it was written from. Unless the recovery is the user's code, it is enough that
            the actions which the tape took are safe.
    """

    def __init__(self, rollouts: Rollouts, tape: Tape, traced: SymbolicCourse) -> None:
        self._rollouts, self._tape, self._asks = rollouts, tape, traced.asks
        self._course, self._width = course, width = traced.doubted, traced.width
        model, n, m = course.model, course.noted, tape.sizes[2]
        self._count = width + rollouts.ends
        self._columns = 2 * (n + m) + width + 2
        self._most_rows = min(_MOST_ROWS, max(2, _MOST_OPERATIONS // traced.weight))
        if not course.plain:  # NumPy is never the quicker there
            self._most_rows = max(1, _MOST_NOTES // (rollouts.horizon * self._columns))
        self._room = min(_MOST_NOTES, rollouts.horizon * self._columns)
        probes = (tape.outputs - 2 * self._count - width) // (course.judged + width)
        first = 2 * self._count + width
        self._probes = slice(first, first + probes * course.judged)
        self._state, self._asked = slice(1, 1 + n), slice(1 + n, 1 + n + m)
        self._action = slice(1 + n + m, 1 + n + 2 * m)
        self._next = slice(self._action.stop, self._action.stop + n)
        # What is let pass stays within the share of the reserve that is set aside for it.
        self._residual = min(_RESIDUAL, RESIDUAL_SHARE * model.rounding)
        real = getattr(model.actions, "unit", 0.0) * ~model.executable.whole
        self._units = np.concatenate([model.unit, np.ones(n - model.size), real])

    def path(self, start: Array, action: Array) -> Array:
        """Return the states that the tape notes in one rollout, unconfirmed and perhaps in part."""
        steps = self._noted(start, action)[1]
        return self._rollouts.path(start, action) if steps is None else steps[:, self._next]

    def judged(self, starts: Array, actions: Array) -> tuple[Array | None, bool]:
        """Return the costs beside their reserves if confirmed, and whether the trace is stale."""
        course, size = self._course, len(starts)
        if size > self._most_rows and not course.plain:
            cuts = range(0, size, most := self._most_rows)
            parts = [self.judged(starts[at : at + most], actions[at : at + most]) for at in cuts]
            if len(found := [costs for costs, _ in parts if costs is not None]) == len(parts):
                return np.concatenate(found), False
            return None, any(stale for _, stale in parts)
        if not 0 < size <= self._most_rows:
            return None, False
        outputs, steps = self._noted(starts, actions)
        if steps is None or _holds_nan(outputs, self._count):
            return None, False  # the real functions will say what is wrong, if anything is
        before, after = steps[:, self._state], steps[:, self._next]
        probes = outputs[:, self._probes].reshape(-1, course.judged)
        try:
            following = course.advance(before, steps[:, self._action])
            # It is our own sum over confirmed states, in which their last places loom large.
            following[:, course.haste] = after[:, course.haste]
            if course.rules and not course.follows_rules:
                following[:, course.breach] = after[:, course.breach]
            asked = course.asked(before) if self._asks else steps[:, self._asked]
            costs = course.costs(np.concatenate([after[:, : course.judged], probes]))
            away = course.away(after) if self._rollouts.ends else steps[:, -1]
        except ComponentError:
            return None, False
        if costs.shape[1] != self._width:
            return None, True
        real = following, asked, costs, away
        verdict = _compare(steps, outputs, 2 * self._count, *real, self._units, self._residual)
        return (outputs[:, : 2 * self._count] if verdict == CONFIRMED else None), verdict == STALE

    def _noted(self, starts: Array, actions: Array) -> tuple[Array, Array | None]:
        notes = np.empty(min(len(starts) * self._room, _MOST_NOTES))
        outputs, count = self._tape.noting(starts, NO_EXTRA, actions, notes)
        return outputs, notes[:count].reshape(-1, self._columns) if count <= len(notes) else None


@subroutine
def _gap(noted: float, real: float, allowed: float, scale: float) -> int:
    if noted == real or (noted != noted and real != real):
        return CONFIRMED
    if not (math.isfinite(noted) and math.isfinite(real)):
        return INEXACT
    gap = abs(noted - real)
    return CONFIRMED if gap <= allowed else STALE if gap > _GROSS * scale else INEXACT


@subroutine
def _cost_gap(noted: float, real: float, allowed: float) -> int:
    """A cost may be a little off, but never on the other side of zero."""
    return max(_gap(noted, real, allowed, 1.0 + abs(real)), int((noted <= 0) != (real <= 0)))


_ROWS, _ROW = numba.float64[:, :], numba.float64[:]


@njit([(_ROWS, numba.int64)], _nrt=False)
def _holds_nan(outputs: Array, count: int) -> bool:
    for row in range(len(outputs)):
        for column in range(count):
            if math.isnan(outputs[row, column]):
                return True
    return False


@njit([(_ROWS, _ROWS, numba.int64, _ROWS, _ROWS, _ROWS, _ROW, _ROW, numba.float64)], _nrt=False)
def _compare(
    steps: Array,
    outputs: Array,
    count: int,
    following: Array,
    asked: Array,
    costs: Array,
    away: Array,
    units: Array,
    residual: float,
) -> Any:
    """Return the worst verdict on what was noted, given what the real functions make of it."""
    n, m, k = following.shape[1], asked.shape[1], costs.shape[1]
    verdict, row = CONFIRMED, -1
    for at in range(len(steps)):
        step = steps[at]
        row += int(step[0])
        for i in range(n):
            scale = max(abs(step[1 + i]), abs(following[at, i]), units[i])
            noted = step[1 + n + 2 * m + i]
            verdict = max(verdict, _gap(noted, following[at, i], residual * scale, scale))
        for i in range(m):
            noted, real = step[1 + n + i], asked[at, i]
            if step[0]:  # the first action is given
                continue
            if units[n + i]:
                # One float32 may round to the next, which is no sign of a change.
                scale = max(abs(real), units[n + i])
                verdict = max(verdict, _gap(noted, real, residual * scale, 4 * scale))
            else:
                verdict = max(verdict, _gap(noted, real, 0.0, 0.0))
        for i in range(k):
            allowed = RESIDUAL_SHARE * outputs[row, count + i] + residual * abs(costs[at, i])
            verdict = max(verdict, _cost_gap(step[1 + 2 * (n + m) + i], costs[at, i], allowed))
        verdict = max(verdict, _cost_gap(step[-1], away[at], 1e-12 * (1.0 + abs(away[at]))))
    probes = (len(costs) - len(steps)) // len(outputs)
    for row in range(len(outputs)):
        for probe in range(probes):
            for i in range(k):
                noted = outputs[row, outputs.shape[1] - (probes - probe) * k + i]
                real = costs[len(steps) + row * probes + probe, i]
                allowed = RESIDUAL_SHARE * outputs[row, count + i] + residual * abs(real)
                verdict = max(verdict, _gap(noted, real, allowed, 1.0 + abs(real)))
    return verdict
