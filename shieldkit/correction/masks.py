"""Which discrete actions are safe, asked without deciding anything."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shieldkit.correction import hints
from shieldkit.errors import ShieldError
from shieldkit.kernel import faults
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.certificates import search
from shieldkit.kernel.gate import Gate
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.kernel.isolation import failing_rows
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array

# Up to this many actions, lists are quicker than arrays.
_FEW = 32


def safe_mask(gate: Gate, inputs: Case | Batch, best: bool = False) -> Array:
    """Return bools [count] or [B, count], from the hard constraints' definitions and never a hint.

    A row in which nothing can be verified raises, or else allows nothing. With `best`, only the
    actions that break the soft constraints least are allowed.
    """
    with gate.lock:
        blueprint, standing = gate.blueprint, gate.standing
        space: Any = blueprint.spaces.actions
        standing.locate(inputs)
        errors = standing.doubts_about(inputs.row) if standing.doubts else {}
        best = best and bool(blueprint.soft)
        if best or blueprint.searching or isinstance(inputs, Batch) or space.count > _FEW:
            safe = _of_batch(blueprint, space, inputs.as_batch(), errors, best)
            safe = safe if isinstance(inputs, Batch) else safe[0]
        else:
            safe = _of_case(blueprint, space, inputs, errors)
        for row in sorted(errors) if errors else ():
            gate.tolerate(errors[row])
    return safe


def safe_indices(blueprint: Blueprint, case: Case, hinted: bool) -> Sequence[int]:
    """Return the indices of the actions that the environment and every constraint allow.

    With `hinted` it answers a projector. Otherwise it gives a mask, which soft constraints leave.
    """
    space: Any = blueprint.spaces.actions
    indices: Sequence[int] = range(space.count)
    if case.mask is not None:
        indices = np.flatnonzero(space.joint(case.mask[None], np.logical_and)).tolist()
    for constraint in blueprint.constraints if hinted else blueprint.hard:
        if hinted and constraint.cost_all is not None:
            costs = hints.all_costs(constraint, case.as_batch(), np.zeros(1, int))[0].tolist()
        else:
            costs = constraint.form.worst_each(case)
        allowed = []
        for index in indices:
            if costs[index] <= 0.0:
                allowed.append(index)
        indices = allowed
    return indices


def all_hold(costs: Iterable[Array], shape: tuple[int, ...]) -> Array:
    """Return where every cost is `<= 0`, so that NaN is unsafe."""
    verdicts = [cost <= 0.0 for cost in costs]
    return reduce(operator.and_, verdicts) if verdicts else np.ones(shape, bool)


def _of_case(
    blueprint: Blueprint, space: DiscreteActions, case: Case, errors: dict[int, ShieldError]
) -> Array:
    safe = np.zeros(space.count, bool)
    if error := faults.not_a_number(case):
        errors.setdefault(0, error)
    try:
        for index in () if errors else safe_indices(blueprint, case, hinted=False):
            safe[index] = True
    except ShieldError as raised:
        errors[0] = raised
    return safe


def _of_batch(
    blueprint: Blueprint,
    space: DiscreteActions,
    batch: Batch,
    errors: dict[int, ShieldError],
    best: bool,
) -> Array:
    safe = np.zeros((len(batch), space.count), bool)

    def attempt(index: Index) -> None:
        part = batch.part(index)
        costs = (_worst_all(constraint, space, part) for constraint in blueprint.hard)
        safe[slice(None) if index is None else index] = (
            blueprint.relaxer.best_mask(blueprint, part)
            if best
            else all_hold(costs, (len(part), space.count))
        )

    errors |= failing_rows(attempt, None, len(batch), faults.rows_not_numbers(batch) | errors)
    if errors:
        safe[list(errors)] = False
    return safe if batch.mask is None else safe & space.joint(batch.mask, np.logical_and)


def _worst_all(constraint: BoundConstraint, space: DiscreteActions, batch: Batch) -> Array:
    """Return [B, count]. Each action gets the certificate that it would get as a proposal."""
    rows = np.arange(len(batch))
    if constraint.certificate is None:
        return constraint.form.worst_all(batch, rows)
    each = batch.part(rows.repeat(space.count))
    actions = space.every[np.tile(np.arange(space.count), len(batch))]
    costs = constraint.form.worst(each, None, actions)
    if len(blocked := np.flatnonzero(~(costs <= 0))):
        search(constraint, each, blocked, actions[blocked])
        costs[blocked] = constraint.form.worst(each, blocked, actions[blocked])
    return costs.reshape(len(batch), space.count)
