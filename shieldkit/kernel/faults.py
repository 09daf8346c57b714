"""The reasons why nothing could be verified, found and worded."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from shieldkit.errors import NoSafeAction, NotANumber, ShieldError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show

Costs = Mapping[str, float]

_REMEDY = (
    "; a constraint must block the step that leads here (see Avoid and Reachability), or "
    "declare a fallback"
)
_LATE_REMEDY = "; allow more time, give the constraint a safe_action, or declare a fallback"


def not_a_number(case: Case) -> NotANumber | None:
    """Return the error for NaN among the inputs, or infinity in the proposal or the metric."""
    if type(case.observation) is type(case.proposal) is int and case.values is None:
        return None
    if trees.has_nan(case.observation):
        return NotANumber(f"NaN in the observation: {_observed(case)}")
    if not trees.is_finite(case.proposal):
        what = "NaN" if trees.has_nan(case.proposal) else "an infinite value"
        return NotANumber(f"{what} in the proposal: {_shown(case, case.proposal)}")
    if case.values is not None and trees.has_nan(case.values):
        return NotANumber(f"NaN in values: {show(case.values)}")
    if case.metric is not None and not trees.is_finite(case.metric):
        return NotANumber(f"metric is not finite: {show(case.metric)}")
    return None


def rows_not_numbers(batch: Batch) -> dict[int, ShieldError]:
    """As `not_a_number`, by position in a batch."""
    given = batch.observation if batch.values is None else (batch.observation, batch.values)
    bad = trees.nan_rows(given)
    for array in (batch.proposal, batch.metric):
        if array is not None and not trees.is_finite(array):
            here = ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
            bad = here if bad is None else bad | here
    if bad is None:
        return {}
    batch.holds_nan = True
    rows = bad.nonzero()[0]
    errors: Any = map(not_a_number, batch.cases(rows))
    return dict(zip(rows.tolist(), errors, strict=True))


def costs_of(blueprint: Blueprint, error: ShieldError) -> dict[str, float]:
    """Return the costs of a proposal that was not judged: NaN for the constraint at fault."""
    return {c.name: math.nan for c in blueprint.constraints if c.form.label == error.component}


def nan_cost(case: Case, costs: Costs) -> NotANumber:
    name = next(name for name, cost in costs.items() if math.isnan(cost))
    return NotANumber(f"constraint {name!r} gave a cost of NaN for {_place(case)}")


def none_found(blueprint: Blueprint, cut: bool, case: Case, costs: Costs) -> NoSafeAction:
    if cut:
        return NoSafeAction(
            f"no safe action in time: {_rejecting(costs)} blocked {_place(case)}, and the deadline "
            f"stopped the search{'' if blueprint.fallback else _LATE_REMEDY}"
        )
    error = NoSafeAction(
        f"no safe action: {_rejecting(costs)} blocked {_place(case)}, and projector "
        f"{blueprint.corrector.name!r} found no other{'' if blueprint.fallback else _REMEDY}"
    )
    error._conflict = partial(blueprint.looking_back, blueprint.relaxer.conflict, blueprint, case)
    return error


def rejected_offer(blueprint: Blueprint, case: Case, offered: Any, costs: Costs) -> NoSafeAction:
    return NoSafeAction(
        f"no safe action: for {_place(case)}, projector {blueprint.corrector.name!r} offered "
        f"{_shown(case, offered)}, which {_rejecting(costs)} rejects"
    )


def fallback_failed(first: ShieldError | None, second: ShieldError) -> ShieldError:
    assert first is not None
    error = first.reworded(f"{first}; and the fallback failed: {second}")
    error.__cause__ = second.__cause__ or first.__cause__
    return error


def _rejecting(costs: Costs) -> str:
    return " and ".join([f"{n!r} (cost {cost:g})" for n, cost in costs.items() if not cost <= 0])


def _place(case: Case) -> str:
    return f"the proposal {_shown(case, case.proposal)} at observation {_observed(case)}"


def _shown(case: Case, action: Any) -> str:
    return case.spaces.names.acted(case.spaces.actions.value_one(action))


def _observed(case: Case) -> str:
    return case.spaces.names.observed(case.observation)
