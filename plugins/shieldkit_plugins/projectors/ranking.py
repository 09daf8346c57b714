"""How the discrete projectors rank actions, and how they break ties."""

from __future__ import annotations

import operator

import numpy as np

from shieldkit import ConfigError, Context, Problem
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array


def listed_actions(context: Context, projector: str) -> DiscreteActions:
    """Return the action space, if a projector that lists every action can serve it."""
    actions = context.actions
    if not isinstance(actions, DiscreteActions):
        raise ConfigError(f"projector {projector!r} needs discrete actions, not {actions.space}")
    actions.require_enumerable(f"projector {projector!r}")
    return actions


def preferences(problem: Problem) -> Array | None:
    """Return the caller's values, else the negated risks, [B, count]; None if there are neither."""
    if problem.values is not None:
        return problem.values
    risks = problem.risks()
    return None if risks is None else -risks


def changed_axes(problem: Problem, actions: DiscreteActions) -> Array:
    """Return on how many axes each action differs from the proposal, [B, count]."""
    proposed = problem.proposals.reshape(len(problem), -1)
    ranges = zip(actions.low.ravel().tolist(), actions.sizes, strict=True)
    choices = np.concatenate([np.arange(first, first + size) for first, size in ranges])
    axes = np.repeat(np.arange(len(actions.sizes)), actions.sizes)
    return actions.joint((proposed[:, axes] != choices).astype(np.int16), operator.add)


def best_safe(
    problem: Problem, actions: DiscreteActions, preference: Array | None
) -> tuple[Array, Array]:
    """Return the index of each row's best safe action, and whether the row has one.

    Ties go to the actions that change the fewest axes, and then to the row's seeded draw.
    """
    # With actions on the first axis, reductions run across whole rows, which is far quicker.
    best = problem.safe.T.copy()
    keys = [] if preference is None else [preference]
    if len(actions.sizes) > 1:
        keys.append(-changed_axes(problem, actions))
    for key in keys:
        ranked = np.where(best, key.T, -np.inf)
        best = best & (ranked == ranked.max(axis=0))
    counted = best.cumsum(0)
    found, drawn = counted[-1] > 0, (problem.draws * counted[-1]).astype(np.int64)
    return (counted <= drawn).sum(0) * found, found
