"""Giving way exactly, where the actions are few enough to list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from shieldkit.correction.corrector import Corrector
from shieldkit.correction.problem import Problem
from shieldkit.correction.ranks import stand_ins
from shieldkit.correction.ranks.ranking import Ranking, accepted_offers
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch
from shieldkit.kernel.violations import violation
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array

# Violations this close are equal, or scaling a constraint could turn a tie into a win.
_TIE = 1e-12


def best_mask(
    blueprint: Blueprint, ranking: Ranking, batch: Batch
) -> tuple[Array, dict[str, Array]]:
    """Return which actions are among the best, and their worst costs by name, each [B, count]."""
    space, rows = cast(DiscreteActions, blueprint.spaces.actions), np.arange(len(batch))
    costs = {c.name: c.form.worst_all(batch, rows) for c in blueprint.constraints}
    best = np.ones((len(batch), space.count), bool)
    if batch.mask is not None:
        best &= space.joint(batch.mask, np.logical_and)
    for constraint in ranking.required:
        best &= costs[constraint.name] <= 0.0
    for constraint in ranking.ranked:
        best &= ~np.isnan(costs[constraint.name])
    broken = {}
    for constraint in ranking.ranked:
        holds = best & (costs[constraint.name] <= 0.0)
        broken[constraint.name] = ~holds.any(axis=1, keepdims=True)
        best = holds | _least(constraint, batch, best & broken[constraint.name])
    for name, tie_break in ranking.tie_breaks.items():
        best = (best & ~broken[name]) | _least(tie_break, batch, best & broken[name])
    return best, costs


def best_listed(
    blueprint: Blueprint, ranking: Ranking, batch: Batch, correctors: Sequence[Corrector]
) -> tuple[Array, Array]:
    """Return actions [B, ...], and which rows have one.

    Among the best actions the proposal wins, else the projector's choice, else the first of those
    that change the fewest axes. An action with a cost of NaN is never among them.
    """
    space, rows = cast(DiscreteActions, blueprint.spaces.actions), np.arange(len(batch))
    best, costs = best_mask(blueprint, ranking, batch)
    found, chosen = np.asarray(best.any(axis=1)), space.index(batch.proposal).astype(np.int64)
    actions = batch.proposal.astype(space.dtype)
    if not len(rest := np.flatnonzero(found & ~best[rows, chosen])):
        return actions, found
    every = space.every.reshape(space.count, -1)
    changes = np.zeros((len(rest), space.count), np.int32)
    for axis, proposed in enumerate(batch.proposal[rest].reshape(len(rest), -1).T):
        changes += every[:, axis] != proposed[:, None]
    actions[rest] = space.every[np.where(best[rest], changes, every.shape[1] + 1).argmin(axis=1)]

    if correctors and len(rest := rest[best[rest].sum(axis=1) > 1]):
        for name in ranking.names[len(ranking.required) :]:
            costs[name] = np.where(best, np.minimum(costs[name], 0.0), np.maximum(costs[name], 1.0))
        narrowed = tuple(stand_ins.listed(c, costs[c.name]) for c in blueprint.constraints)
        problem = Problem(replace(blueprint, constraints=narrowed), batch, rest)
        for at, offers in accepted_offers(correctors, problem):
            actions[rest[at]] = offers
    return actions, found


def _least(constraint: BoundConstraint, batch: Batch, among: Array) -> Array:
    """Return those of the actions `among` [B, count] whose violation is least in their row."""
    if not (constraint.graded and (among.sum(axis=1) > 1).any()):
        return among
    space = cast(DiscreteActions, batch.spaces.actions)
    rows, actions = among.nonzero()
    amounts = np.full(among.shape, np.inf)
    amounts[rows, actions] = np.fmin(
        violation(constraint, batch, rows, space.every[actions]), np.inf
    )
    least: Array = among & (amounts * (1 - _TIE) <= amounts.min(axis=1, keepdims=True))
    return least
