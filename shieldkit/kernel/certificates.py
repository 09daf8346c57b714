"""Letting constraints search for a certificate, such as a plan, where a proposal is blocked.

The search is not trusted. It can write only to the certificate's place in a decision's own copy of
the state, where the constraint's definition verifies it. Only a commit stores it.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.kernel.inputs import Batch
from shieldkit.spaces.trees import Array


def search(constraint: BoundConstraint, batch: Batch, rows: Array, actions: Array) -> None:
    """Write into the batch's state one constraint's certificates for an action in some rows."""
    form, state = constraint.form, batch.states[constraint.name][rows]
    arguments = batch.observed(rows), form.argument(actions)
    form.call(state, partial(_write, constraint, state), *arguments)
    batch.states[constraint.name][rows] = state


def _write(constraint: BoundConstraint, state: Array, *arguments: object) -> None:
    assert constraint.certificate is not None and constraint.initial is not None
    end = len(constraint.initial)
    found = np.asarray(constraint.certificate(*arguments), np.float64)
    state[:, end - constraint.source.certificate_size : end] = found
