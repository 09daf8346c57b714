"""One decision, with no batch axis to pay for."""

from __future__ import annotations

from math import nan
from typing import Any

import numpy as np

from shieldkit.decision import Decision, Status
from shieldkit.errors import ComponentError, ShieldError, blame
from shieldkit.pipeline.faults import Faults
from shieldkit.pipeline.inputs import Case
from shieldkit.pipeline.parts import Parts
from shieldkit.pipeline.problem import SingleProblem
from shieldkit.spaces.trees import has_nan

_PASSED, _CORRECTED = Status.PASSED, Status.CORRECTED


def decide(parts: Parts, faults: Faults, case: Case) -> Decision:
    """Decide one case. Nothing is committed, and a refusal is returned, not raised."""
    observation, action, row = case.observation, case.proposal, case.row
    if type(observation) is type(action) is int and case.values is case.mask is None:
        costs: list[float | None] = [None]  # validated integers need no second look
        safe = True
    else:
        action, excess = parts.actions.settle_one(action, case.mask)
        costs, safe = [excess], not excess
        if (
            action is None
            or has_nan(observation)
            or (case.values is not None and has_nan(case.values))
            or (case.metric is not None and not np.isfinite(case.metric).all())
        ):
            return faults.resolve(case, costs, faults.bad_input(case))
    frames = []
    try:
        for check in parts.checks:
            frame = check.frame_one(observation, row) if check.linear else observation
            frames.append(frame)
            costs.append(cost := check.worst_one(frame, action, row))
            if not cost <= 0.0:
                safe = False
    except ComponentError as error:
        return faults.resolve(case, [*costs, nan], error)
    if safe:
        return Decision(action, _PASSED, case.proposal, parts.names, costs)
    try:
        return _correct(parts, faults, case, frames, costs)
    except ShieldError as error:
        return faults.resolve(case, costs, error)


def _correct(
    parts: Parts, faults: Faults, case: Case, frames: list[Any], costs: list[float | None]
) -> Decision:
    for cost in costs:
        if cost != cost:
            raise faults.nan_cost(case, costs)
    try:
        offered, multipliers = parts.projector.project_one(SingleProblem(parts, case, frames))
        if offered is not None:
            offered = parts.actions.parse_one(offered, "its action")
        multipliers = dict(multipliers) if multipliers else None
    except Exception as error:
        raise blame(f"projector {parts.projector.name!r}", error)  # noqa: B904 (sets the cause)
    if offered is None:
        raise faults.none_found(case, costs)

    action, excess = parts.actions.settle_one(offered, case.mask)
    if action is None:
        raise faults.unverified(case, offered, [])
    verified = [excess]
    safe = not excess
    for index, check in enumerate(parts.checks):
        cost = check.worst_one(frames[index], action, case.row)
        verified.append(cost)
        if not cost <= 0.0:
            safe = False
    if not safe:
        raise faults.unverified(case, offered, verified)

    decision = Decision(action, _CORRECTED, case.proposal, parts.names, costs)
    decision._multipliers = multipliers
    if parts.scorers:
        scores = parts.scores(
            parts.observations.lift(case.observation),
            np.array([action]),
            {n: np.array([c]) for n, c in zip(parts.names, verified, strict=True) if c is not None},
        )
        decision._scores = {name: score.item() for name, score in scores.items()}
    return decision
