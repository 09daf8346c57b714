"""Asking a constraint for its hints. They guide a search, and can never verify an action."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shieldkit.constraint import Linearization
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.kernel.inputs import Batch
from shieldkit.spaces import BoxActions, DiscreteActions, MixedActions, tensors, trees
from shieldkit.spaces.differences import Limits, differentiate
from shieldkit.spaces.numbers import returned_numbers, worst_of
from shieldkit.spaces.trees import Array

T = TypeVar("T")


def all_costs(constraint: BoundConstraint, batch: Batch, index: Array) -> Array:
    """Return the worst cost of every discrete action, [B, count]."""
    if (hint := constraint.cost_all) is None:
        return constraint.form.worst_all(batch, index)
    space = cast(DiscreteActions, batch.spaces.actions)

    def checked(observations: Any) -> Array:
        costs = tensors.moved(hint(observations), None)
        return worst_of(
            returned_numbers(costs, (len(index), space.count), constraint.form.label), 2
        )

    return _ask(constraint, batch, index, checked)


def linearize(
    constraint: BoundConstraint,
    batch: Batch,
    index: Array,
    actions: Array,
    limits: Limits | None = None,
) -> Linearization:
    """Return costs and gradients at float64 actions: its own, or by finite differences."""
    form = constraint.form
    box = cast(BoxActions, batch.spaces.actions)
    if (stand_in := getattr(form, "linearized", None)) is not None:
        return cast(Linearization, stand_in(batch, index, actions, limits))
    if (hint := constraint.linearize) is None:
        return Linearization(
            *differentiate(
                lambda rows, near: form.costs(batch, index[rows], near), actions, box, limits
            )
        )

    def checked(observations: Any) -> Linearization:
        given = trees.moved(form.argument(actions), trees.device_of(observations))
        costs, gradients, equality = Linearization(
            *trees.moved(tuple(hint(observations, given)), None)
        )
        costs = returned_numbers(costs, (len(index),), form.label)
        costs = costs.reshape(len(index), math.prod(costs.shape[1:]))
        gradients = returned_numbers(gradients, (*costs.shape, box.size), form.label, columns=False)
        return Linearization(costs, gradients, bool(equality))

    return _ask(constraint, batch, index, checked)


def safe_action(constraint: BoundConstraint, batch: Batch, index: Array) -> Array | None:
    """Return the actions [B, ...] that the constraint believes safe, if it knows any."""
    if (hint := constraint.safe_action) is None:
        return None

    def checked(observations: Any) -> Array | None:
        if (actions := hint(observations)) is None:
            return None
        space, what = batch.spaces.actions, "its safe action"
        if isinstance(space, MixedActions) and type(actions) is list:  # one action for each row
            return space.parse(space.flatten_each(actions, what), len(index), what)
        return space.flatten(actions, len(index), what)

    return _ask(constraint, batch, index, checked)


def _ask(constraint: BoundConstraint, batch: Batch, index: Array, hint: Callable[[Any], T]) -> T:
    observations = batch.observed(index, constraint.form.on_device)
    return constraint.form.call(batch.state(constraint.name, index), hint, observations)
