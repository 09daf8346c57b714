"""The Lagrangian's curvature, without which a distant proposal would make the steps diverge.

Each step teaches a little of it (BFGS with Powell's damping), which is enough for most problems.
When steps fail or crawl it is measured outright, by one probe along each axis. That makes the
method Newton's, to which the axes' units make no difference.

The costs' share of the curvature is proportional to their multipliers, which may grow a
trillionfold on the way in from a distant proposal, so that share is rescaled as they change.
"""

from __future__ import annotations

import math

from shieldkit.compiling import subroutine
from shieldkit_plugins.solvers.quadratic.factors import factor_metric
from shieldkit_plugins.solvers.quadratic.machine import Pointer, advance, dot, not_unrolled
from shieldkit_plugins.solvers.sequential.state import PLAN, PROBE, Descent, Progress
from shieldkit_plugins.solvers.sequential.vectors import copy, fill, reach, times

_PROBE_STEP = 1e-4
# An axis wider than this says nothing of its unit.
_WIDEST = 1e6
_GROWTH = 3.0
_MANY_AXES, _MANY_CUTS = 8, 3
# A probe that changes the slopes by less than this share of them has seen only rounding.
_STRAIGHT = 1e-8
MOST_DEFERRED = 0.999
# A measured curvature may fall short of positive definite by its own error, of about these sizes.
_NOISES = (1e-8, 1e-5, 1e-2, 0.0)


@subroutine
def _bend(d: Descent, into: Pointer) -> None:
    """Write how the costs' gradients, weighed by their multipliers, differ at the trial."""
    n = d.n
    fill(into, 0.0, n)
    for i in range(not_unrolled(d.k)):
        price = d.prices[d.m + i]
        if price != 0.0:
            for j in range(n):
                into[j] += price * (d.new_gradients[i * n + j] - d.gradients[i * n + j])


@subroutine
def factor(d: Descent, s: Progress, lower: Pointer) -> None:
    """Write the damped curvature's Cholesky factor. If it has none, go back to the metric."""
    n, share = d.n, 1.0 + s.damping
    for attempt in range(not_unrolled(4 if s.learnt else 0)):
        for j in range(n):
            d.curvature[j * n + j] *= share
        s.learnt = factor_metric(d.curvature, lower, n)
        for j in range(n):
            d.curvature[j * n + j] /= share
        if s.learnt:
            return
        share += _NOISES[attempt]
    copy(d.metric, d.curvature, n * n)
    s.damping = 0.0


@subroutine
def diagonal_square(d: Descent) -> float:
    total = 0.0
    for j in range(not_unrolled(d.n)):
        total += d.curvature[j * d.n + j] * d.step[j] * d.step[j]
    return total


@subroutine
def damp(d: Descent, s: Progress) -> None:
    """Raise the damping until it would have foreseen how the costs rose along a failed step.

    This is Marquardt's remedy. A shorter step would run into the next wall that the curvature has
    not seen, and in many axes there is always another.
    """
    rise = times(d.metric, d.step, d.first, d.n) - times(d.curvature, d.step, d.first, d.n)
    for i in range(not_unrolled(d.k)):
        if d.prices[d.m + i] != 0.0:
            foreseen = d.costs[i] + dot(advance(d.gradients, i * d.n), d.step, d.n)
            rise += 2.0 * d.prices[d.m + i] * (d.new_costs[i] - foreseen)
    needed = rise / diagonal_square(d)
    s.damping = min(needed, 10.0 * s.damping + 10.0) if needed > s.damping else 2.0 * s.damping


@subroutine
def rescale(d: Descent, s: Progress, credible: float) -> None:
    """Make the costs' share of the curvature go with the present multipliers.

    Multipliers that mostly push against the curvature would raise it, and it them, without end.
    So beyond the share that is `credible` they may only grow gradually, and steps ask for less.
    """
    n, now, before = d.n, 0.0, 0.0
    for i in range(not_unrolled(d.k if s.learnt else 0)):
        if d.prices[d.m + i] != 0.0 or d.reflected[i] != 0.0:
            size = reach(advance(d.gradients, i * n), d.scale, n)
            now += abs(d.prices[d.m + i]) * size
            before += abs(d.reflected[i]) * size
    if credible < 1.0 and now > _GROWTH * before:
        credible = max(credible, _GROWTH * before / now)
        s.deferred = min(1.0 - 0.5 * (1.0 - s.deferred), MOST_DEFERRED)
        now *= credible
        for i in range(d.k):
            d.prices[d.m + i] *= credible
    copy(advance(d.prices, d.m), d.reflected, d.k)
    s.learnt = now > 0.0 and before > 0.0
    s.trusted &= 0.5 * before <= now <= 2.0 * before
    ratio = now / before if s.learnt else 0.0
    for j in range(n * n):
        d.curvature[j] = d.metric[j] + ratio * (d.curvature[j] - d.metric[j])


@subroutine
def learn(d: Descent, s: Progress) -> None:
    """Update the curvature from the gradients at both ends of `d.step`."""
    n, change, expected, curvature = d.n, d.first, d.second, d.curvature
    _bend(d, change)
    bend, plain = dot(change, d.step, n), times(d.metric, d.step, expected, n)
    if not (abs(bend) < math.inf and (s.learnt or abs(bend) > 1e-7 * plain)):
        return
    first, spread, s.learnt = not s.learnt, 0.0, True
    for j in range(not_unrolled(n)):
        change[j] += expected[j]
        # The best guess at a first sight is that the costs bend alike over every axis's width.
        width = min(d.high[j] - d.low[j], _WIDEST)
        expected[j] = 1.0 / (width * width) if width > 1e-100 else 0.0
        spread += expected[j] * d.step[j] * d.step[j]
    if first and bend > 0.0 and spread > 0.0:
        for j in range(n):
            curvature[j * n + j] += bend / spread * expected[j]

    predicted, seen = times(curvature, d.step, expected, n), bend + plain
    if not predicted > 0.0:
        return
    if seen < 0.2 * predicted:
        share = 0.8 * predicted / (predicted - seen)
        for j in range(n):
            change[j] = share * change[j] + (1.0 - share) * expected[j]
        seen = 0.2 * predicted
    for i in range(n):
        up, down = change[i] / seen, expected[i] / predicted
        for j in range(i + 1):
            curvature[i * n + j] += up * change[j] - down * expected[j]
            curvature[j * n + i] = curvature[i * n + j]


@subroutine
def may_measure(d: Descent, s: Progress) -> bool:
    """Return whether a probe along each axis is worth its price, as it is not between kinks."""
    return bool(d.n < _MANY_AXES or s.cuts < _MANY_CUTS or 2 * s.straight_axes < d.n)


@subroutine
def measure(d: Descent, s: Progress) -> None:
    """Begin to measure the curvature, or take in a probe. Ask for the next, or finish."""
    n, curvature = d.n, d.curvature
    if s.phase == PROBE:
        row, length = advance(curvature, s.axis * n), d.trial[s.axis] - d.point[s.axis]
        _bend(d, row)
        s.straight_axes += dot(row, row, n) < _STRAIGHT**2 * dot(d.slope, d.slope, n)
        for j in range(not_unrolled(n)):
            row[j] /= length
    else:
        fill(curvature, 0.0, n * n)
        s.straight_axes = 0
        copy(advance(d.prices, d.m), d.reflected, d.k)
        s.axis = -1 if dot(d.reflected, d.reflected, d.k) > 0.0 else n
    copy(d.point, d.trial, n)
    for j in range(s.axis + 1, n):
        at = d.point[j]
        length = _PROBE_STEP * max(abs(at), d.typical[j])
        upward = d.high[j] - at >= min(length, at - d.low[j])
        d.trial[j] = min(at + length, d.high[j]) if upward else max(at - length, d.low[j])
        if d.trial[j] != at:
            s.phase, s.axis = PROBE, j
            return
    for i in range(n):
        for j in range(i + 1):
            value = 0.5 * (curvature[i * n + j] + curvature[j * n + i])
            if not (d.low[i] < d.high[i] and d.low[j] < d.high[j]):
                value = 0.0
            curvature[i * n + j] = curvature[j * n + i] = d.metric[i * n + j] + value
    s.learnt = s.trusted = True
    s.setbacks = 0
    s.steps += 1  # which bounds how often it can be measured
    s.phase, s.measured_at, s.close_steps = PLAN, s.steps, min(s.close_steps, 1)
