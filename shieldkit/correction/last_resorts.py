"""What is offered where the deadline has stopped a search before it had any action.

These are the actions that constraints call safe, and then the one nearest to zero. Where soft
constraints may give way, which the claim `RELAXED` says, the proposal comes first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shieldkit.correction import hints
from shieldkit.decision import Status
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.kernel.verify import verify
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


def last_resort(blueprint: Blueprint, case: Case, claim: Status) -> Any:
    """Return the first action that the kernel would accept under this claim, or None."""
    for actions in _candidates(blueprint, case.as_batch(), np.zeros(1, int), claim):
        action = trees.row(actions, 0)
        if verify(blueprint, case, None, action, claim)[2] is not Status.REFUSED:
            return action
    return None


def last_resorts(
    blueprint: Blueprint, batch: Batch, index: Array, claim: Status
) -> Iterator[tuple[Array, Array]]:
    """As `last_resort`. Yield some of the rows `index`, with an action for each."""
    left = np.arange(len(index))
    for actions in _candidates(blueprint, batch, index, claim) if len(left) else ():
        status = verify(blueprint, batch, index[left], actions[left], claim)[2]
        if len(taken := left[status != int(Status.REFUSED)]):
            yield index[taken], actions[taken]
        if not len(left := left[status == int(Status.REFUSED)]):
            return


def _candidates(blueprint: Blueprint, batch: Batch, index: Array, claim: Status) -> Iterator[Array]:
    space = blueprint.spaces.actions
    if claim is Status.RELAXED:
        yield space.parse(space.settle(batch.proposal[index], None)[0], len(index), "the action")
    for constraint in blueprint.constraints:
        actions = hints.safe_action(constraint, batch, index)
        if actions is not None and trees.is_finite(actions):
            yield actions
    yield space.parse(space.neutral()[None].repeat(len(index), axis=0), len(index), "the action")
