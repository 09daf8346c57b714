"""Saying why a rollout is not safe."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.pace import too_fast
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.models.dynamics import UNKNOWN

_STRAYS = "after it, {} would go too far from what the model's log and the outcomes have shown"
_HASTY = "after it, {} would move faster than in any state on which the horizon was tested"


def why_blocked(
    rollouts: Rollouts,
    path: Array,
    strict: Callable[[], tuple[Array, Array]],
    label: Callable[[int, int], str],
    rescuer: str,
) -> str | None:
    """Return the first thing that goes wrong along a path of states.

    Args:
        strict: Gives the rollout's costs in the worst case, and its reserves.
        label: Names one of so many costs.
    """
    course = rollouts.course
    costs = course.costs(path)
    width, verb, excess = costs.shape[1] - course.further_costs, "is violated", costs
    if not (costs > 0).any():
        if rollouts.ends and not course.away(path[-1:])[0] <= 0:
            return f"{rescuer} does not reach the terminal set within {rollouts.horizon} steps"
        worst, reserve = (each[0, : costs.shape[1]] for each in strict())
        if course.known and worst[width] > 0:
            return _STRAYS.format(rescuer)
        if course.erring and (worst > 0).any():
            what = label(at, width) if (at := int(worst.argmax())) < width else "another constraint"
            return (
                f"{what} could be violated, by an estimate of the worst that the disturbance and "
                f"the noise can do, even if {rescuer} takes over after this step"
            )
        verb, excess = "is nearer than its margin", costs + reserve
        if course.erring:
            excess += np.nan_to_num(worst - costs.max(axis=0))
    if not len(steps := np.flatnonzero((excess > 0).any(axis=1))):
        return None
    step = int(steps[0])
    if (column := int(np.nanargmax(excess[step]))) == width and course.fenced:
        if (too_fast(path[step, course.haste]) > 0).any():
            return _HASTY.format(rescuer)
        return _STRAYS.format(rescuer) if step else UNKNOWN
    if column >= width:
        return f"in {step} steps, {rescuer} would have to break {_broken(rollouts, path, step)}"
    when = f"in {step + 1} steps, even if {rescuer} takes over after this one"
    return (
        f"{label(column, width)} {verb} {when if step else 'at the next step'} "
        f"(cost {costs[step, column]:.3g})"
    )


def _broken(rollouts: Rollouts, path: Array, step: int) -> str:
    course, before = rollouts.course, path[step - 1 : step]
    m, rules = course.model.executable.size, course.rules
    action = (
        path[step : step + 1, course.recent][:, -m:] if course.remembers else course.asked(before)
    )
    seen = course.model.observed(before[:, course.plant])
    names = rules.broken(seen, before[:, course.memory], action)
    return " and ".join(map(repr, names)) or "another constraint"
