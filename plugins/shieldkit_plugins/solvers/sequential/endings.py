"""How a descent ends: with its point, with the best one that it met, or with none."""

from __future__ import annotations

from shieldkit.compiling import subroutine
from shieldkit_plugins.solvers.quadratic.machine import Pointer, advance, dot, not_unrolled
from shieldkit_plugins.solvers.sequential.state import (
    AT_GAP,
    FAR_SIDE,
    NEAREST,
    RUNNING,
    SAFE,
    STUCK,
    Descent,
    Progress,
)
from shieldkit_plugins.solvers.sequential.vectors import copy, fill, subtract, times


@subroutine
def gain_over(d: Descent, new: Pointer, old: Pointer) -> float:
    """Return how much nearer `new` is than `old`, without subtracting a huge target twice."""
    subtract(old, new, d.first, d.n)
    times(d.metric, d.first, d.second, d.n)
    gain = 0.0
    for j in range(not_unrolled(d.n)):
        gain += d.second[j] * (0.5 * (old[j] + new[j]) - d.target[j])
    return gain


@subroutine
def _only_axis(d: Descent, row: int) -> int:
    """Return the one free axis that an active row depends on, -1 if several, or else -2."""
    axis = -2
    for j in range(not_unrolled(d.n if d.prices[row] != 0.0 else 0)):
        if d.normals[row * d.n + j] != 0.0 and d.low[j] < d.high[j]:
            axis = j if axis == -2 else -1
    return axis


@subroutine
def conclude(d: Descent, s: Progress, verdict: int) -> None:
    """Put the answer in `d.trial`, and end, or first ask for the costs on the far side.

    A cost that holds one element back may allow it again further on, as "off, or at least 6" does.
    If another active row ties that element to the rest, crossing the gap may free them.
    """
    n = d.n
    copy(d.point, d.trial, n)
    subtract(d.point, d.target, d.step, n)
    if s.has_best and (
        not s.safe or gain_over(d, d.best, d.point) > 1e-3 * dot(d.step, d.slope, n)
    ):
        copy(d.best, d.trial, n)
        verdict = SAFE
    s.status = verdict if s.has_best else STUCK
    if s.status != NEAREST:
        fill(d.prices, 0.0, d.m + d.k + n)
        return
    for row in range(not_unrolled(d.m), d.m + d.k):
        axis = _only_axis(d, row)
        for other in range(d.m + d.k if axis >= 0 and not d.equal[row] else 0):
            if d.normals[other * n + axis] != 0.0 and _only_axis(d, other) == -1:
                end = d.high[axis] if d.normals[row * n + axis] > 0.0 else d.low[axis]
                if abs(end) < 1e30:
                    d.trial[axis], s.status, s.phase = end, RUNNING, FAR_SIDE


@subroutine
def look_across(d: Descent, s: Progress) -> None:
    """End, having seen whether a cost that holds an element back falls again on the far side."""
    s.status = NEAREST
    subtract(d.trial, d.point, d.step, d.n)
    for i in range(not_unrolled(d.k)):
        if _only_axis(d, d.m + i) >= 0:
            rise = dot(advance(d.gradients, i * d.n), d.step, d.n)
            if rise > 0.0 and d.new_costs[i] < 0.25 * rise:
                s.status = AT_GAP
    copy(d.point, d.trial, d.n)
