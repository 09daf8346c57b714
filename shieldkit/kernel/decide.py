"""From inputs to decisions. Every row starts as refused, and nothing here changes any state.

`decide_one` and `decide_batch` take the same steps: verify the proposal, search for a certificate
and verify it again, ask for a replacement, verify that, ask for one that lets soft constraints give
way, verify that, and give what is still refused to the fallback. A refusal is returned, not raised.
`doubts` are the rows in which nothing may be verified.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shieldkit.deadline import was_cut
from shieldkit.decision import Decision, Decisions, Status, refused_rows
from shieldkit.errors import ShieldError
from shieldkit.kernel import faults, violations
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.certificates import search
from shieldkit.kernel.explanations import explain
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.kernel.isolation import Failures, failing_rows
from shieldkit.kernel.verify import verify
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

# An enum's members are slow to look up.
_PASSED, _CORRECTED, _FALLBACK, _REFUSED, _RELAXED = Status


def decide_one(blueprint: Blueprint, case: Case, doubts: Failures) -> Decision:
    costs: dict[str, float] = {}
    try:
        if (error := doubts[0] if doubts else faults.not_a_number(case)) is None:
            action, costs, status = verify(blueprint, case, None, case.proposal, _PASSED)
            if status is not _PASSED and blueprint.searching:
                for constraint in blueprint.searching:
                    search(constraint, case.as_batch(), np.zeros(1, int), np.array([action]))
                case.judged = None
                action, costs, status = verify(blueprint, case, None, case.proposal, _PASSED)
            if status is _PASSED:
                return Decision(action, status, case.proposal, costs)
            decision = _correct_one(blueprint, case, costs)
    except ShieldError as raised:
        error = raised
    if error is not None:
        decision = _fall_back_one(
            blueprint, case, costs or faults.costs_of(blueprint, error), error
        )
    decision._details = partial(explain, blueprint, case, costs)
    return decision


def _correct_one(blueprint: Blueprint, case: Case, costs: dict[str, float]) -> Decision:
    """Return a verified replacement, or raise."""
    for cost in costs.values():
        if cost != cost:
            raise faults.nan_cost(case, costs)
    offered, multipliers = blueprint.corrector.offer_one(blueprint, case)
    status = _REFUSED
    if offered is not None:
        action, verified, status = verify(blueprint, case, None, offered, _CORRECTED)
    if status is _REFUSED and blueprint.soft:
        offered, multipliers = blueprint.relaxer.offer_one(blueprint, case, costs), None
        if offered is not None:
            action, verified, status = verify(blueprint, case, None, offered, _RELAXED)
    if offered is None:
        raise faults.none_found(blueprint, was_cut(), case, costs)
    if status is _REFUSED:
        raise faults.rejected_offer(blueprint, case, offered, verified)
    decision = Decision(action, status, case.proposal, costs)
    if status is _RELAXED:
        decision._broken = violations.of_case(blueprint, case, action, verified)
        cast, excess = blueprint.spaces.actions.settle_one(case.proposal, None)
        decision._unchanged = (
            not excess and np.asarray(cast).tolist() == np.asarray(action).tolist()
        )
    if multipliers:
        decision.multipliers = multipliers
    if blueprint.corrector.ranks:
        decision.scores = blueprint.corrector.scores(case, None, action, verified)
    return decision


def _fall_back_one(
    blueprint: Blueprint, case: Case, costs: dict[str, float], error: ShieldError
) -> Decision:
    decision = Decision(None, _REFUSED, case.proposal, costs)
    decision.error, decision._unverified = error, True
    if blueprint.fallback is not None:
        try:
            decision.action = trees.row(blueprint.fallback(blueprint, case.as_batch()), 0)
            decision.status = _FALLBACK
            chosen = trees.copy(decision.action)
            decision._broken = partial(_judge(blueprint), case, chosen)
        except ShieldError as second:
            decision.error = faults.fallback_failed(error, second)
    return decision


def _judge(blueprint: Blueprint) -> Callable[..., dict[str, float]]:
    """Return what finds a fallback's violations when they are first read."""
    return partial(blueprint.looking_back, violations.of_case, blueprint)


def decide_batch(blueprint: Blueprint, batch: Batch, doubts: Failures) -> Decisions:
    parts: list[tuple[Any, Decisions]] = []

    def attempt(rows: Index) -> None:
        parts.append((rows, _verify_and_correct(blueprint, part := batch.part(rows))))
        for constraint in () if rows is None else blueprint.searching:
            batch.states[constraint.name][rows] = part.states[constraint.name]

    errors = failing_rows(attempt, None, batch.size, faults.rows_not_numbers(batch) | doubts)
    decisions = parts[0][1] if len(parts) == 1 and not errors else _joined(batch, parts)
    decisions._cases, decisions._explain = batch.cases, partial(explain, blueprint)
    decisions._none_found = partial(faults.none_found, blueprint, was_cut())
    for row, error in errors.items():
        decisions._refuse(row, error, faults.costs_of(blueprint, error))

    refused = refused_rows(decisions.status)
    decisions._unverified = len(refused) > 0
    if blueprint.fallback is not None and len(refused):
        fall_back = partial(_fall_back, blueprint, batch, decisions)
        for row, second in failing_rows(fall_back, refused, batch.size).items():
            decisions._refuse(row, faults.fallback_failed(decisions[row].error, second))
        decisions._fallbacks = decisions.action.copy(), _judge(blueprint)
    return decisions


def _joined(batch: Batch, parts: list[tuple[Array, Decisions]]) -> Decisions:
    """Return the decisions of a batch that was decided in parts. Any other row is refused."""
    space = batch.spaces.actions
    actions = np.zeros((batch.size, *space.shape), space.dtype)
    joined = Decisions(actions, np.full(batch.size, _REFUSED, np.int8), batch.proposal)
    for rows, part in parts:
        tables = {"costs": part.costs, "scores": part.scores, "multipliers": part.multipliers}
        joined._set(rows, part.action, part.status, _broken=part._broken, **tables)
        joined._unchanged += rows[part._unchanged].tolist()
        joined._errors.update((rows.item(at), error) for at, error in part._errors.items())
    return joined


def _verify_and_correct(blueprint: Blueprint, batch: Batch) -> Decisions:
    """Judge the proposals, and correct the blocked ones. Raise if they cannot be judged."""
    actions, costs, status = verify(blueprint, batch, None, batch.proposal, _PASSED)
    if blueprint.searching and len(rows := status.nonzero()[0]):
        for constraint in blueprint.searching:
            search(constraint, batch, rows, actions[rows])
        _, again, status[rows] = verify(blueprint, batch, rows, batch.proposal[rows], _PASSED)
        for constraint in blueprint.searching:
            costs[constraint.name][rows] = again[constraint.name]
    decisions = Decisions(actions, status, batch.proposal, costs)
    if len(blocked := status.nonzero()[0]):  # `PASSED` is zero
        actions[blocked] = 0
        if (unknown := trees.nan_rows(costs)) is not None:
            rows, blocked = unknown.nonzero()[0], blocked[~unknown[blocked]]
            for row, case in zip(rows.tolist(), batch.cases(rows), strict=True):
                decisions._refuse(row, faults.nan_cost(case, trees.figures(costs, row)))
        attempt = partial(_correct, blueprint, batch, decisions)
        for row, error in failing_rows(attempt, blocked, batch.size).items():
            decisions._refuse(row, error)
    return decisions


def _correct(blueprint: Blueprint, batch: Batch, decisions: Decisions, blocked: Array) -> None:
    for rows, offered, multipliers in blueprint.corrector.offer(blueprint, batch, blocked):
        _accept(blueprint, batch, decisions, rows, offered, multipliers, _CORRECTED)
    if blueprint.soft and len(rest := blocked[decisions.status[blocked] == int(_REFUSED)]):
        for row in decisions._errors.keys() & rest.tolist():
            del decisions._errors[row]
        for rows, offered in blueprint.relaxer.offer(blueprint, batch, rest):
            _accept(blueprint, batch, decisions, rows, offered, {}, _RELAXED)


def _accept(
    blueprint: Blueprint,
    batch: Batch,
    decisions: Decisions,
    rows: Array,
    offered: Array,
    multipliers: dict[str, Array],
    claim: Status,
) -> None:
    """Verify the offers for some rows, and write down those that stand."""
    actions, costs, status = verify(blueprint, batch, rows, offered, claim)
    if len(rejected := refused_rows(status)):
        for at, case in zip(rejected.tolist(), batch.cases(rows[rejected]), strict=True):
            offer = trees.row(offered, at), trees.figures(costs, at)
            decisions._refuse(rows.item(at), faults.rejected_offer(blueprint, case, *offer))
        kept = np.delete(np.arange(len(rows)), rejected)
        found = rows, actions, costs, status, multipliers
        rows, actions, costs, status, multipliers = trees.take(found, kept)
    if len(rows):
        tables = {"scores": blueprint.corrector.scores(batch, rows, actions, costs)}
        if claim is _RELAXED:
            tables["_broken"] = violations.of_rows(blueprint, batch, rows, actions, costs)
            decisions._unchanged += rows[
                _unchanged(blueprint, actions, batch.proposal[rows])
            ].tolist()
        decisions._set(rows, actions, status, multipliers=multipliers, **tables)


def _unchanged(blueprint: Blueprint, actions: Array, proposals: Array) -> Array:
    """Return which actions are their proposals, but for the cast."""
    cast, excess = blueprint.spaces.actions.settle(proposals, None)
    same: Array = (actions == cast).reshape(len(actions), -1).all(axis=1)
    return same if excess is None else same & (excess <= 0.0)


def _fall_back(blueprint: Blueprint, batch: Batch, decisions: Decisions, rows: Array) -> None:
    assert blueprint.fallback is not None
    decisions.action[rows] = blueprint.fallback(blueprint, batch.part(rows))
    decisions.status[rows] = int(_FALLBACK)
