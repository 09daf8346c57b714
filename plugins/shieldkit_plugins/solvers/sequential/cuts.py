"""Planes that a descent keeps from the other side of a kink.

Where a cost has a kink, as a maximum over time has, the gradient at the point sees only one side,
and steps zigzag. Taken for curvature, the jump in the gradient would only make them tiny.
"""

from __future__ import annotations

import math

from shieldkit.compiling import subroutine
from shieldkit_plugins.solvers.quadratic.machine import advance, dot, not_unrolled
from shieldkit_plugins.solvers.sequential.state import Descent, Progress
from shieldkit_plugins.solvers.sequential.vectors import copy, fill, reach, subtract

# A smooth cost rises above the tangent at either end of a step by about the same.
_LOPSIDED = 3.0
# A cut that overstates its cost by this much came from a concave stretch, and hides safe actions.
_REFUTED = 1e-6


@subroutine
def cut_kink(d: Descent, s: Progress, accepted: bool) -> bool:
    """Keep the plane of the end of `d.step` that is left, if it crossed a kink. Say if so."""
    n, worst, depth = d.n, -1, 0.0
    for i in range(not_unrolled(d.k)):
        if d.new_costs[i] > 0.0 and not d.equal[d.m + i]:
            outside = d.new_costs[i] / reach(advance(d.new_gradients, i * n), d.scale, n)
            if depth < outside < math.inf:
                worst, depth = i, outside
    if worst < 0:
        return False
    old, new = advance(d.gradients, worst * n), advance(d.new_gradients, worst * n)
    rise = d.new_costs[worst] - d.costs[worst]
    there, here = rise - dot(old, d.step, n), dot(new, d.step, n) - rise
    subtract(new, old, d.first, n)
    if not (
        # A plane well above its cost at the other end comes from a concave cost, not a kink.
        min(there, here) > -0.5 * max(there, here)
        and (max(there, here) > _LOPSIDED * min(there, here) or s.rejections > 1)
        and reach(d.first, d.scale, n) > 1e-3 * reach(new, d.scale, n)
    ):
        return False
    slot = s.cuts % d.kept
    for _ in range(d.kept):  # the oldest that the last step did not lean on
        slot, s.cuts = s.cuts % d.kept, s.cuts + 1
        if d.duals[d.m + d.k + slot] == 0.0:
            break
    copy(old if accepted else new, advance(d.gradients, (d.k + slot) * n), n)
    d.owners[slot] = worst
    if accepted:
        d.levels[slot] = dot(old, d.point, n) - d.costs[worst]
    else:
        d.levels[slot] = dot(new, d.trial, n) - d.new_costs[worst]
    return True


@subroutine
def pose_cuts(d: Descent, s: Progress) -> None:
    """Write the cuts' right-hand sides. None says worse of the point than its own cost does."""
    for slot in range(not_unrolled(min(s.cuts, d.kept))):
        normal = advance(d.gradients, (d.k + slot) * d.n)
        here, size = dot(normal, d.point, d.n), reach(normal, d.scale, d.n)
        level = max(d.levels[slot], here - d.costs[int(d.owners[slot])])
        if level > d.levels[slot] + _REFUTED * size:
            level = d.levels[slot] = math.inf
            s.refuted = True
        level += 0.0 if s.settling else s.deferred * max(here - level, 0.0)
        level -= s.room * size
        # A programme that must be eased may owe that to the cuts, so they go first.
        d.offsets[d.m + d.k + slot] = math.inf if s.easing else level


@subroutine
def drop_doubtful_cuts(d: Descent, s: Progress) -> bool:
    """Drop the cuts, once, if the point leans on one and another has proved wrong. Say if so."""
    for slot in range(not_unrolled(d.kept if s.refuted and not s.cut_again else 0)):
        if d.duals[d.m + d.k + slot] > 0.0:
            fill(d.levels, math.inf, d.kept)
            s.cut_again, s.radius = True, max(s.radius, 1e-2)
            return True
    return False
