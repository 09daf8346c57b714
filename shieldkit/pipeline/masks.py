"""Which discrete actions are safe, asked without deciding anything."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.errors import ComponentError, NotANumber
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.problem import Problem, SingleProblem
from shieldkit.pipeline.release import Gate
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array

# Up to this many actions, lists are quicker than arrays.
_FEW = 32


def safe_mask(gate: Gate, observation: Any, own: Array | None, row: int) -> Array:
    """As `safe_masks`, for one observation: bools [count]."""
    parts = gate.parts
    assert isinstance(parts.actions, DiscreteActions)
    if row in gate.memory.lost or trees.has_nan(observation) or parts.actions.count > _FEW:
        lifted = parts.observations.lift(observation), None if own is None else own[None]
        return safe_masks(gate, *lifted, np.array([row])).reshape(-1)
    safe = np.zeros(parts.actions.count, bool)
    case = Case(observation, None, row, mask=own)
    try:
        for index in SingleProblem(parts, case, [observation] * len(parts.checks)).safe_indices():
            safe[index] = True
    except ComponentError as error:
        gate.tolerate(error)
    return safe


def safe_masks(gate: Gate, observations: Any, own: Array | None, rows: Array) -> Array:
    """Return bools [B, count]. A row that meets a fault raises, or else allows nothing."""
    parts = gate.parts
    assert isinstance(parts.actions, DiscreteActions)

    def only(index: Array) -> Array:
        subset = parts.observations.many(trees.take(observations, index), len(index))
        safe = safe_masks(gate, subset, None if own is None else own[index], rows[index])
        return np.asarray(tensors.moved(safe, None))

    bad = trees.nan_rows(observations)
    if bad is not None:
        gate.tolerate(NotANumber("NaN in the observation"))
    elif lost := gate.memory.lost:
        here = np.isin(rows, list(lost))
        if here.any():
            bad = here
            gate.tolerate(lost[int(rows[here][0])])
    if bad is None and len(rows):
        try:
            # Nothing is proposed, so the rows stand in: they only say where the answer belongs.
            batch = Batch(observations, tensors.moved(rows, parts.device), rows, masks=own)
            return Problem(parts, batch, parts.frames(observations, rows)).safe
        except ComponentError as error:
            gate.tolerate(error)

    safe = np.zeros((len(rows), parts.actions.count), bool)
    if bad is not None:
        safe[~bad] = only(np.flatnonzero(~bad))
    elif len(rows) > 1:
        for index in range(len(rows)):
            safe[index] = only(np.array([index]))[0]
    return safe
