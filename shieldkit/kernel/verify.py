"""The one function that can call an action safe."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.decision import Status
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Case, Index
from shieldkit.spaces import trees

_CORRECTED, _REFUSED, _RELAXED = Status.CORRECTED, Status.REFUSED, Status.RELAXED


def verify(
    blueprint: Blueprint, inputs: Any, index: Index, offered: Any, claim: Status
) -> tuple[Any, dict[str, Any], Any]:
    """Judge a `Case`'s finite action, or one for each row `index` of a `Batch`, as executed.

    That is after the cast to the space's dtype and bounds. Safe means that `cost <= 0` is true, so
    NaN is unsafe. Only the claim `RELAXED` lets a soft constraint's cost be above zero, and it
    becomes `CORRECTED` where none is.

    Returns:
        The cast action; its worst costs by name; and `claim` where all of them are safe, or else
        `REFUSED`. For a batch, each of these is an array.
    """
    space: Any = blueprint.spaces.actions
    mask = inputs.mask
    if single := type(inputs) is Case:
        action, excess = space.settle_one(offered, mask)
    else:
        action, excess = space.settle(offered, None if mask is None else trees.pick(mask, index))
    safe: Any
    cost: Any
    costs, safe = ({}, True) if excess is None else ({space.limit: excess}, excess <= 0.0)
    for constraint in blueprint.constraints:
        form = constraint.form
        if not single:
            cost = form.worst(inputs, index, action)
        elif constraint.graph is None:
            cost = form.worst_one(inputs, action)
        else:
            cost = form.worst_once(inputs, action)
        costs[constraint.name] = cost
        safe &= cost <= 0.0
    relaxed: Any = claim is _RELAXED
    if relaxed:
        claim = _CORRECTED
        for name, cost in costs.items():
            relaxed &= cost == cost if name in blueprint.soft else cost <= 0.0
    if single:
        return action, costs, claim if safe else _RELAXED if relaxed else _REFUSED
    status = np.empty(len(action), np.int8)
    status.fill(int(_REFUSED))
    if relaxed is not False:
        status[relaxed] = int(_RELAXED)
    status[safe] = int(claim)
    return action, costs, status
