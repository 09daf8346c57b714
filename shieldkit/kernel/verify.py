"""The one function that can call an action safe."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.decision import Status
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case, Index

_REFUSED = Status.REFUSED


def verify(
    blueprint: Blueprint, inputs: Case | Batch, index: Index, offered: Any, claim: Status
) -> tuple[Any, dict[str, Any], Any]:
    """Judge a finite action, or one for each of a batch's rows `index`, as it would be executed.

    That is after the cast to the space's dtype and bounds. Safe means that `cost <= 0` is true, so
    NaN is unsafe.

    Returns:
        The cast action; its worst costs by name; and `claim` where all of them are safe, or else
        `REFUSED`. For a batch, each of these is an array.
    """
    space, mask = blueprint.spaces.actions, inputs.mask
    if isinstance(inputs, Case):
        action, excess = space.settle_one(offered, mask)
    else:
        action, excess = space.settle(
            offered, mask if mask is None or index is None else mask[index]
        )
    costs = {} if excess is None else {space.limit: excess}
    for constraint in blueprint.constraints:
        if isinstance(inputs, Case):
            costs[constraint.name] = constraint.form.worst_one(inputs, action)
        else:
            costs[constraint.name] = constraint.form.worst(inputs, index, action)
    safe: Any = True
    for cost in costs.values():
        safe = safe & (cost <= 0.0)
    if isinstance(inputs, Case):
        return action, costs, claim if safe else _REFUSED
    status = np.full(len(action), int(_REFUSED), np.int8)
    np.copyto(status, int(claim), where=safe)
    return action, costs, status
