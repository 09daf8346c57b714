"""Why a proposal was blocked, in words. Nobody is asked until they are read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shieldkit.errors import ShieldError
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Case
from shieldkit.spaces import DiscreteActions, trees


def explain(blueprint: Blueprint, case: Case, costs: Mapping[str, float]) -> dict[str, str]:
    """Ask each constraint that rejected the proposal, under the state that it had then."""
    details, space = {}, blueprint.spaces.actions
    for constraint in blueprint.constraints:
        if (constraint.explain or constraint.linear) and costs.get(constraint.name, 0.0) > 0:
            action = space.settle_one(case.proposal, None)[0]
            if not constraint.tabled:
                text = blueprint.looking_back(_ask, constraint, case, action)
            else:
                assert isinstance(space, DiscreteActions)
                if (key := (case.observation, space.index_one(action))) not in constraint.explained:
                    constraint.explained[key] = blueprint.looking_back(
                        _ask, constraint, case, action
                    )
                text = constraint.explained[key]
            if text:
                details[constraint.name] = text
    return details


def _ask(constraint: BoundConstraint, case: Case, action: Any) -> str | None:
    form, state = constraint.form, case.states.get(constraint.name)
    try:
        if constraint.explain is None:
            return form.explain(case, action)
        given = trees.copy(case.observation), form.argument_one(action)
        text = form.call(state, constraint.explain, *given)
    except ShieldError as error:
        return f"no explanation: {error}"
    return None if text is None else str(text)
