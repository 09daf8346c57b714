"""Where one descent stands, the memory in which it works, and the ways in which it can end.

Rows are numbered 0 to m - 1 for the linear constraints, then k for the costs, and then `kept` for
the cuts. Nothing here is allocated, and every loop over it has a bound that is known beforehand.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from shieldkit.compiling import inlined
from shieldkit_plugins.solvers.quadratic.machine import Pointer, advance

#: It waits for the costs at its trial point.
RUNNING: Final = 0
#: The point is safe, and no safe point close to it is nearer.
NEAREST: Final = 1
#: So it is, but it lies at a gap in the safe set, and the other side may be nearer.
AT_GAP: Final = 2
#: The point is the nearest safe one that was met, and may be far from the best.
SAFE: Final = 3
#: No safe point was met.
STUCK: Final = 4
#: The linear constraints and the bounds cannot be met, whatever the costs are.
IMPOSSIBLE: Final = 5

# What a running descent does next: plan, or take in the costs at one of four kinds of point.
NEW, PLAN, START, STEP, PROBE, FAR_SIDE = range(6)

#: A step below this share of every element's size is no step.
TOLERANCE: Final = 5e-7
#: Steps aim this far inside each cost, as a share of the action, to leave room for rounding.
ROOM: Final = 1e-10

_COUNTS = (
    "status",
    "phase",
    "steps",
    "rejections",  # in a row
    "setbacks",  # rejections since the curvature was last measured
    "close_steps",  # those whose gain was lost in rounding
    "eased_steps",  # those that could not meet the linearised costs
    "settling",  # steps that only looked for safety; 0 until that begins
    "easing",  # how many times the present step's programme has been eased
    "measured_at",  # the step at which the curvature was last measured
    "straight_axes",  # those along which the last probes found no curvature
    "axis",  # the one being probed
    "cuts",
    "verdict",  # the status to give once settling succeeds
)
_FLAGS = (
    "begun",  # there is a point, with its costs
    "safe",  # that point is safe
    "has_best",
    "learnt",  # the curvature differs from the metric
    "trusted",  # the curvature was measured close to here
    "eased",
    "whole_step",
    "refuted",  # a cut has proved wrong
    "cut_again",  # so all were dropped, once
)
_NUMBERS = (
    "radius",  # the longest step to try, as a share of each element's size
    "length",  # that of the step being tried
    "gain",  # the fall in the merit that it promises
    "noise",  # what rounding can do to the merit
    "room",
    "deferred",  # the share of each violation that this step leaves to later ones
    "damping",  # the share by which failed steps have raised the curvature's diagonal
)
#: One descent's scalars. All are zero at first.
PROGRESS: Final = np.dtype(
    [(name, np.int64) for name in _COUNTS]
    + [(name, np.float64) for name in _NUMBERS]
    + [(name, np.bool_) for name in _FLAGS],
    align=True,
)
Progress: TypeAlias = Any


class Descent(NamedTuple):
    """One problem and its memory. The distance is `(a - target) @ metric @ (a - target) / 2`."""

    m: int
    k: int
    kept: int
    n: int
    #: The spacing of the action's dtype at 1.
    epsilon: float
    # What the caller gave.
    low: Pointer
    high: Pointer
    unit: Pointer  # the size of an element that is near zero
    typical: Pointer  # the same for probes, where wide axes need longer steps
    metric: Pointer
    equal: Pointer  # by row
    # What the caller reads.
    trial: Pointer  # where the costs are wanted, and at the end the answer
    prices: Pointer  # the multipliers of the linear rows, the costs and the bounds
    # By element.
    target: Pointer
    point: Pointer
    best: Pointer  # the nearest safe point so far
    scale: Pointer  # each element's size at `point`
    slope: Pointer  # the distance's gradient at `point`
    step: Pointer
    first: Pointer  # scratch
    second: Pointer
    # By cost.
    costs: Pointer  # at `point`
    weights: Pointer  # of each violation in the merit
    reflected: Pointer  # the multipliers that `curvature` goes with
    new_costs: Pointer  # at `trial`
    new_gradients: Pointer  # [k, n]
    # By cut.
    owners: Pointer  # the cost that it came from
    levels: Pointer  # its right-hand side when it was made
    # The quadratic programme.
    offsets: Pointer
    duals: Pointer  # by row, and then by element
    normals: Pointer  # [rows, n]
    gradients: Pointer  # the costs' part of `normals`
    curvature: Pointer  # [n, n], an estimate of the Lagrangian's


def memory_size(m: int, k: int, kept: int, n: int) -> int:
    """Return how many numbers `lay_out` divides."""
    return (9 + k + n) * n + 4 * k + 2 * kept + (m + k + kept) * (n + 2)


@inlined
def lay_out(sizes: Any, given: Any, memory: Pointer) -> Descent:
    """Return a descent with these `sizes`, the pointers up to `prices`, and this memory."""
    m, k, kept, n, epsilon = sizes
    rows = m + k + kept
    by_cost = advance(memory, 8 * n)
    by_cut = advance(by_cost, (4 + n) * k)
    by_row = advance(by_cut, 2 * kept)
    normals = advance(by_row, 2 * rows + n)
    return Descent(
        m,
        k,
        kept,
        n,
        epsilon,
        low=given[0],
        high=given[1],
        unit=given[2],
        typical=advance(given[2], n),
        metric=given[3],
        equal=given[4],
        trial=given[5],
        prices=given[6],
        target=memory,
        point=advance(memory, n),
        best=advance(memory, 2 * n),
        scale=advance(memory, 3 * n),
        slope=advance(memory, 4 * n),
        step=advance(memory, 5 * n),
        first=advance(memory, 6 * n),
        second=advance(memory, 7 * n),
        costs=by_cost,
        weights=advance(by_cost, k),
        reflected=advance(by_cost, 2 * k),
        new_costs=advance(by_cost, 3 * k),
        new_gradients=advance(by_cost, 4 * k),
        owners=by_cut,
        levels=advance(by_cut, kept),
        offsets=by_row,
        duals=advance(by_row, rows),
        normals=normals,
        gradients=advance(normals, m * n),
        curvature=advance(normals, rows * n),
    )
