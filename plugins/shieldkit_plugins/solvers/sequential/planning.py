"""From the point to the next trial: pose a quadratic programme, and follow its solution."""

from __future__ import annotations

import math

import numpy as np

from shieldkit.compiling import subroutine
from shieldkit_plugins.solvers.quadratic.factors import unwhiten, whiten
from shieldkit_plugins.solvers.quadratic.machine import EPSILON, Pointer, advance, not_unrolled
from shieldkit_plugins.solvers.sequential.curvature import (
    diagonal_square,
    factor,
    may_measure,
    rescale,
)
from shieldkit_plugins.solvers.sequential.cuts import drop_doubtful_cuts, pose_cuts
from shieldkit_plugins.solvers.sequential.state import (
    NEAREST,
    ROOM,
    SAFE,
    STEP,
    TOLERANCE,
    Descent,
    Progress,
)
from shieldkit_plugins.solvers.sequential.vectors import copy, reach, subtract, times

#: Where the linearised costs cannot be met, the cuts and the room for rounding go first, and then
#: these shares of each violation are forgiven in turn.
FORGIVEN = (0.0, 0.0, 1e-5, 0.03, 0.5, 0.9, 0.99)
#: A descent may take this many steps, and two more for each axis.
MOST_STEPS = 160
MOST_EASED_STEPS = 24
MOST_SETTLING_STEPS = 12
# Smooth problems converge in this many steps once their gain is lost in rounding. At a kink,
# more only circle.
_CLOSE_STEPS = 5
_EARLY_STEPS = 3
# The square of the angle by which the optimality conditions may be missed.
_ASKEW = 1e-7

# What `follow` asks its caller to do, besides going on.
GO_ON, MEASURE, CONCLUDE = range(3)


@subroutine
def pose(d: Descent, s: Progress, lower: Pointer) -> None:
    """Write the programme's right-hand sides, its target to `d.first`, and any factor."""
    n, forgiven = d.n, FORGIVEN[s.easing]
    s.eased = forgiven > 0.0
    for i in range(not_unrolled(d.k)):
        gradient, cost, equal = advance(d.gradients, i * n), d.costs[i], d.equal[d.m + i]
        here = size = least = most = 0.0
        for j in range(n):
            slope = gradient[j]
            here += slope * d.point[j]
            size += abs(slope) * d.scale[j]
            if slope != 0.0:
                least += slope * (d.low[j] if slope > 0.0 else d.high[j])
                most += slope * (d.high[j] if slope > 0.0 else d.low[j])
        level = here - cost
        if equal or cost > 0.0:
            level += max(forgiven, 0.0 if s.settling else s.deferred) * cost
        # No cost is asked for more than the bounds can give.
        s.eased |= level < least or (equal and most < level < math.inf)
        if equal:
            level = min(level, most)
        elif s.easing == 0:
            # A cost that holds may stay where it is, and one that misses by a hair moves a hair.
            needed = 4.0 * cost + EPSILON * size if cost > 0.0 else -cost
            level -= min(s.room * size, math.inf if s.settling else needed)
        d.offsets[d.m + i] = max(level, least)
    pose_cuts(d, s)

    factor(d, s, lower)
    copy(d.point if s.settling else d.slope if s.learnt else d.target, d.first, n)
    if s.learnt and not s.settling:
        whiten(lower, d.first, n)
        unwhiten(lower, d.first, n)
        subtract(d.point, d.first, d.first, n)


@subroutine
def _take_prices(d: Descent, s: Progress) -> bool:
    """Keep the multipliers, and weigh the merit by them. Return whether they balance the slope.

    That is the condition for a nearest point. This also works out `s.gain` and `s.noise`.
    """
    m, k, n, force = d.m, d.k, d.n, d.first
    rows = m + k + d.kept
    copy(d.duals, d.prices, m + k)
    copy(advance(d.duals, rows), advance(d.prices, m + k), n)
    copy(advance(d.duals, rows), force, n)
    for i in range(not_unrolled(rows)):
        if d.duals[i] != 0.0:
            if i >= m + k:
                d.prices[m + int(d.owners[i - m - k])] += d.duals[i]
            for j in range(n):
                force[j] += d.duals[i] * d.normals[i * n + j]
    pushed = pulled = askew = size = 0.0
    for j in range(n):
        weight, slope = d.metric[j * n + j], d.slope[j]
        pushed += force[j] * force[j] / weight
        pulled += slope * slope / weight + d.step[j] * d.step[j] * weight
        askew += (force[j] + slope) * (force[j] + slope) / weight
        size += abs(slope) * d.scale[j] if d.step[j] != 0.0 else 0.0
    credible = 2.0 * math.sqrt(pulled / pushed) if pushed > 4.0 * pulled else 1.0
    gain = times(d.curvature, d.step, d.second, n) + s.damping * diagonal_square(d)
    for i in range(k):
        price = abs(d.prices[m + i])
        # Weights that kept falling would let two points each seem better than the other.
        if s.rejections == 0 and (s.steps <= _EARLY_STEPS or price > 0.0):
            d.weights[i] *= 0.25
        weight = d.weights[i] = max(1.2 * price, d.weights[i])
        if weight > 0.0:
            violation = abs(d.costs[i]) if d.equal[m + i] else max(d.costs[i], 0.0)
            gain += (1.0 - s.deferred) * weight * violation
            size += min(weight, 4.0 * price) * reach(advance(d.gradients, i * n), d.scale, n)
    s.gain, s.noise = gain, (d.epsilon + 2.0 * s.room) * size
    rescale(d, s, credible)
    return askew <= _ASKEW * pulled


@subroutine
def follow(d: Descent, s: Progress, goal: Pointer) -> int:
    """Choose the next trial on the way to the programme's solution, or say what to do instead."""
    n, length = d.n, 0.0
    subtract(goal, d.point, d.step, n)
    copy(goal, d.trial, n)
    for j in range(not_unrolled(n)):
        if d.step[j] != 0.0:
            length = max(length, abs(d.step[j]) / d.scale[j])
    s.easing = 0
    if s.settling:
        s.phase, s.verdict = STEP, SAFE if length > 1e-3 else s.verdict
        return CONCLUDE if s.eased else GO_ON

    balanced = _take_prices(d, s)
    share = min(1.0, s.radius / length)
    s.length, s.gain, s.whole_step = share * length, share * s.gain, share == 1.0
    if s.gain <= 4.0 * s.noise:
        s.close_steps += 1
    elif s.gain > 1e3 * s.noise:
        s.trusted = False
    s.eased_steps += s.eased
    still = s.length <= TOLERANCE
    s.verdict = NEAREST if s.steps < MOST_STEPS + 2 * n else SAFE
    # Where only a bound itself is safe, the last hair's breadth to it is still worth a trial.
    if s.eased and ((still and (s.safe or length == 0.0)) or s.eased_steps > MOST_EASED_STEPS):
        return CONCLUDE
    if (still and s.safe) or s.close_steps > _CLOSE_STEPS + 2 * (not s.safe) or s.verdict == SAFE:
        # Short steps prove nothing if the curvature is overrated.
        doubted = s.verdict != SAFE and drop_doubtful_cuts(d, s)
        if doubted or (s.verdict != SAFE and not (balanced or s.trusted) and may_measure(d, s)):
            s.damping = 0.0
            return MEASURE
        s.settling = not s.safe
        return CONCLUDE if s.safe else GO_ON
    if still:
        s.close_steps += s.gain > 4.0 * s.noise
        s.room = max(2.0 * s.room, ROOM)
    if (
        s.steps - s.measured_at > 8 + n // 8
        and not (s.eased or s.close_steps)
        and may_measure(d, s)
    ):
        return MEASURE
    if share < 1.0:
        for j in range(n):
            at = min(max(d.point[j] + share * d.step[j], d.low[j]), d.high[j])
            d.trial[j] = np.float32(at) if d.epsilon > 1e-10 else at
    s.phase = STEP
    return GO_ON
