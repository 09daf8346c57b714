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
from shieldkit_plugins.constraints.lookahead.rollouts import RESIDUAL_SHARE, Rollouts

CONFIRMED, INEXACT, STALE = range(3)

# Libraries round `tanh` and long sums differently, by a few units in the last place.
_RESIDUAL = 16 * float(np.finfo(np.float64).eps)
# A difference of this share is no rounding: the function has changed.
_GROSS = 1e-7
# With more operations than this in one step of all the rows, NumPy's batches are the quicker.
_MOST_OPERATIONS = 60_000
_MOST_ROWS = 200  # past which NumPy is the quicker, however light the model
_FIRST_NOTES, _MOST_NOTES = 2**13, 2**22


class Certificates:
    """Judges actions by a tape that notes its steps, as `symbolic.roll` lays them out.

    Args:
        tape: Gives the costs, the rounding of each, the states that probed it and their costs.
        width: How many columns `cost` has.
    """

    def __init__(self, rollouts: Rollouts, tape: Tape, width: int, weight: int) -> None:
        self._rollouts, self._tape, self._width = rollouts, tape, width
        self._most_rows = min(_MOST_ROWS, max(2, _MOST_OPERATIONS // weight))
        model = rollouts.model
        n, m = tape.sizes[::2]
        self._count = width + (rollouts.terminal is not None)
        probes = (tape.outputs - self._count - width) // (n + width)
        self._probes = slice(self._count + width, self._count + width + probes * n)
        self._state, self._action = slice(1, 1 + n), slice(1 + n + m, 1 + n + 2 * m)
        self._next = slice(self._action.stop, self._action.stop + n)
        self._columns = self._next.stop + width + 1
        # What is let pass stays within the share of the reserve that is set aside for it.
        self._residual = min(_RESIDUAL, RESIDUAL_SHARE * model.rounding)
        self._units = np.concatenate([model.unit, getattr(model.actions, "unit", np.zeros(m))])

    def costs(self, states: Array, actions: Array) -> tuple[Array | None, bool]:
        """Return the costs if they are confirmed, and whether the trace has proved stale."""
        if not 0 < len(states) <= self._most_rows:
            return None, False
        given = states, NO_EXTRA, np.ascontiguousarray(actions, float).reshape(len(states), -1)
        outputs, count = self._tape.noting(*given, notes := np.empty(_FIRST_NOTES))
        if count > _MOST_NOTES or _holds_nan(outputs, self._count):
            return None, False  # the real functions will say what is wrong, if anything is
        if count > len(notes):
            self._tape.noting(*given, notes := np.empty(count))
        steps = notes[:count].reshape(-1, self._columns)
        rollouts, model = self._rollouts, self._rollouts.model
        before, after = steps[:, self._state], steps[:, self._next]
        taken = steps[:, self._action].astype(model.actions.argument_dtype)
        probes = outputs[:, self._probes].reshape(-1, before.shape[1])
        try:
            following = model.advance(before, taken.reshape(-1, *model.actions.shape))
            asked = rollouts.asked(before).astype(np.float64).reshape(taken.shape)
            costs = model.costs(np.concatenate([after, probes]))
            away = steps[:, -1].copy() if rollouts.terminal is None else rollouts.away(after)
        except ComponentError:
            return None, False
        if costs.shape[1] != self._width:
            return None, True
        real = following, asked, costs, away
        verdict = _compare(steps, outputs, self._count, *real, self._units, self._residual)
        return (outputs[:, : self._count] if verdict == CONFIRMED else None), verdict == STALE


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
            noted, real, taken = step[1 + n + i], asked[at, i], step[1 + n + m + i]
            if step[0]:  # only the backup's very own action may spend the reserve
                verdict = max(verdict, int((noted == taken) != (real == taken)))
            elif units[n + i]:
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
                noted = outputs[row, count + k + probes * n + probe * k + i]
                real = costs[len(steps) + row * probes + probe, i]
                allowed = RESIDUAL_SHARE * outputs[row, count + i] + residual * abs(real)
                verdict = max(verdict, _gap(noted, real, allowed, 1.0 + abs(real)))
    return verdict
