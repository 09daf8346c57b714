"""Letting constraints search for a certificate, such as a plan, before they judge.

The search is not trusted. It can write only to the certificate's place in a decision's own copy of
the state, where the constraint's definition verifies it. Only a commit stores it.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from shieldkit.kernel import faults
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.kernel.isolation import Failures, failing_rows
from shieldkit.spaces.trees import Array


def certify(blueprint: Blueprint, inputs: Case | Batch, doubts: Failures) -> Failures:
    """Write certificates for the proposals into the inputs. Return the doubts and the failures."""
    batch = inputs.as_batch()

    def attempt(index: Index) -> None:
        part = batch.part(index)
        proposals = blueprint.spaces.actions.settle(part.proposal, None)[0]
        for constraint in blueprint.searching:
            search(constraint, part, proposals)
            if index is not None:
                batch.states[constraint.name][index] = part.states[constraint.name]

    return failing_rows(attempt, None, len(batch), faults.rows_not_numbers(batch) | doubts)


def search(constraint: BoundConstraint, batch: Batch, actions: Array) -> None:
    """Write one constraint's certificates for these actions into the batch's state."""
    state, form = batch.states[constraint.name], constraint.form
    arguments = batch.observed(None), form.argument(actions)
    form.call(state, partial(_write, constraint, state), *arguments)


def _write(constraint: BoundConstraint, state: Array, *arguments: object) -> None:
    assert constraint.certificate is not None and constraint.initial is not None
    end = len(constraint.initial)
    found = np.asarray(constraint.certificate(*arguments), np.float64)
    state[:, end - constraint.source.certificate_size : end] = found
