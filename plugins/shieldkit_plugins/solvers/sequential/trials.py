"""Taking in the costs at a trial: is it safe, is it better, and what does it teach?

A trial is better if it lowers the merit, which is the distance plus each violation times a weight
that exceeds its multiplier. Trials are points of the action's dtype, so a safe one can be released.
"""

from __future__ import annotations

import math

from shieldkit.compiling import subroutine
from shieldkit_plugins.solvers.quadratic.machine import advance, dot, not_unrolled
from shieldkit_plugins.solvers.sequential.curvature import MOST_DEFERRED, damp, learn, may_measure
from shieldkit_plugins.solvers.sequential.cuts import cut_kink
from shieldkit_plugins.solvers.sequential.endings import gain_over
from shieldkit_plugins.solvers.sequential.planning import (
    CONCLUDE,
    GO_ON,
    MEASURE,
    MOST_SETTLING_STEPS,
)
from shieldkit_plugins.solvers.sequential.state import PLAN, ROOM, START, Descent, Progress
from shieldkit_plugins.solvers.sequential.vectors import copy, subtract, times

# A convex cost rises by no more than its final slope says; one that rose by this many times more
# has levelled off.
_PLATEAU = 4.0
# From a safe point, a cost may rise by this many times what was foreseen.
_WILD = 100.0


@subroutine
def inspect(d: Descent) -> tuple[bool, bool]:
    """Return whether the trial's costs are usable, and whether it is safe.

    A slope that is not a number, as at the tip of a norm, becomes zero.
    """
    n, usable, safe = d.n, True, True
    for i in range(not_unrolled(d.k)):
        cost, gradient, size = d.new_costs[i], advance(d.new_gradients, i * n), 0.0
        for j in range(n):
            if not (abs(gradient[j]) < math.inf and cost > -math.inf):
                gradient[j] = 0.0
        if d.equal[d.m + i]:
            for j in range(n):
                size += abs(gradient[j]) * max(abs(d.trial[j]), d.unit[j])
            cost = abs(cost) - max(d.epsilon, 5e-14) * size if cost > -math.inf else cost
        usable &= cost < math.inf
        safe &= cost <= 0.0
    for i in range(d.m if safe else 0):
        safe &= dot(advance(d.normals, i * n), d.trial, n) <= d.offsets[i]
    return usable, safe


@subroutine
def _excess_merit(d: Descent, s: Progress) -> float:
    """Return how much worse the trial is than the point. At or below zero, it is better."""
    before = after = priced = 0.0
    for i in range(not_unrolled(d.k)):
        rise = d.new_costs[i] - max(d.costs[i], 0.0)
        if rise > 0.0 and s.length > 1e-4:
            # Do not step onto a plateau, which has no way back, or where the way back is long.
            foreseen = abs(dot(advance(d.gradients, i * d.n), d.step, d.n)) + abs(d.costs[i])
            if rise > _PLATEAU * abs(dot(advance(d.new_gradients, i * d.n), d.step, d.n)) and (
                rise > 1e-4 * foreseen and foreseen < math.inf
            ):
                return math.inf
            if s.safe and rise > _WILD * foreseen:
                return math.inf
        if d.weights[i] > 0.0:
            old, new, equal = d.costs[i], d.new_costs[i], d.equal[d.m + i]
            before += d.weights[i] * (abs(old) if equal else max(old, 0.0))
            after += d.weights[i] * (abs(new) if equal else max(new, 0.0))
            priced += d.prices[d.m + i] * (new - old) if d.prices[d.m + i] != 0.0 else 0.0
    further = -gain_over(d, d.trial, d.point)
    # A good step along the edge of a keep-out ends a little clear of it, and so further away.
    if s.whole_step and after <= before + s.noise and -s.gain < further + priced < 0.0:
        return 0.0
    excess: float = further + after - before - s.noise
    return excess


@subroutine
def judge(d: Descent, s: Progress, usable: bool, safe: bool) -> int:
    """Move to the trial or stay, and say what to do next."""
    n, first = d.n, s.phase == START
    s.phase = PLAN
    if safe and not (s.has_best and gain_over(d, d.trial, d.best) <= 0.0):
        copy(d.trial, d.best, n)
        s.has_best = True
    if first or s.settling:
        if not usable:
            return CONCLUDE
    else:
        s.steps += 1
        subtract(d.trial, d.point, d.step, n)
        excess = _excess_merit(d, s) if usable else math.inf
        better = excess <= 0.0
        s.rejections = 0 if better else s.rejections + 1
        s.room = max(s.room, ROOM)
        s.setbacks += not better
        if not (better or s.safe) and s.setbacks + s.measured_at > 2:
            # Following the path of less demanding problems keeps the multipliers meaningful.
            s.deferred = min(1.0 - 0.3 * (1.0 - s.deferred), MOST_DEFERRED)
        if better:
            s.deferred = max(0.0, 1.0 - 2.5 * (1.0 - s.deferred))
            s.damping *= 0.3 if s.whole_step else 0.7
        elif usable and s.learnt and not s.eased:
            damp(d, s)
        cut = usable and cut_kink(d, s, better)
        if usable and not (cut or s.eased) and s.length > 1e-7:
            learn(d, s)
        if not better:
            if not cut or s.rejections > 1:
                # A parabola through what was promised and what came has its low point here.
                share = 0.5 * s.gain / (excess + s.gain)
                s.radius = s.length * (min(share, 0.5) if share > 0.1 else 0.1)
            stale = s.measured_at < s.steps - s.rejections and may_measure(d, s)
            return MEASURE if s.setbacks > 2 and stale and usable and not s.eased else GO_ON
        s.radius = max(s.radius, 4.0 * s.length)

    copy(d.trial, d.point, n)
    copy(d.new_costs, d.costs, d.k)
    copy(d.new_gradients, d.gradients, d.k * n)
    for j in range(not_unrolled(n)):
        d.scale[j] = max(abs(d.point[j]), d.unit[j])
    subtract(d.point, d.target, d.first, n)
    times(d.metric, d.first, d.slope, n)
    s.begun, s.safe = True, safe
    if s.settling:
        s.settling += 1
        s.room = max(4.0 * s.room, 0.25 * d.epsilon)
        return CONCLUDE if safe or s.settling > MOST_SETTLING_STEPS else GO_ON
    return GO_ON
