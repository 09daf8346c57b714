"""Which discrete actions are safe, asked without deciding anything."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.errors import ComponentError, NotANumber
from shieldkit.pipeline.inputs import Batch
from shieldkit.pipeline.problem import Problem
from shieldkit.pipeline.release import Gate
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.spaces.trees import Array


def safe_masks(gate: Gate, observations: Any, own: Array | None, rows: Array) -> Array:
    """Return bools [B, count]. A row that meets a fault raises, or else allows nothing."""
    parts = gate.parts
    assert isinstance(parts.actions, DiscreteActions)

    def only(index: Array) -> Array:
        subset = parts.observations.many(trees.take(observations, index), len(index))
        return safe_masks(gate, subset, None if own is None else own[index], rows[index])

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
            batch = Batch(observations, np.empty(len(rows)), rows, masks=own)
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
