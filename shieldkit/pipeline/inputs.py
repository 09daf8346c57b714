"""The validated inputs of one decision, and of a batch. Components only ever see copies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array

#: Environments are numbered below this.
MAX_ENVIRONMENTS = 2**24


def environment_numbers(rows: Any, size: int) -> Array:
    """Validate the `rows` argument: the environment of each of `size` rows."""
    index = numbers(rows, (size,), "rows")
    if size and (
        index.dtype.kind not in "iu"
        or outside(index, 0, MAX_ENVIRONMENTS - 1) is not None
        or len(set(index.tolist())) < size
    ):
        raise InvalidInput(
            f"rows must be distinct integers from 0 to {MAX_ENVIRONMENTS - 1:,}; received "
            f"{show(index)}"
        )
    return index.astype(np.int64)


@dataclass(slots=True)
class Case:
    """The inputs of one decision for environment `row`."""

    observation: Any
    proposal: Any
    row: int
    values: Array | None = None
    metric: Array | None = None
    mask: Array | None = None
    draw: float | None = None

    def lift(self, observations: Any) -> Batch:
        """Return this case as a batch of one, given its observation as such a batch."""
        return Batch(
            observations,
            np.asarray(self.proposal)[None],
            np.array([self.row]),
            None if self.values is None else self.values[None],
            None if self.metric is None else self.metric[None],
            None if self.mask is None else self.mask[None],
            None if self.draw is None else np.array([self.draw]),
        )


@dataclass(slots=True)
class Batch:
    """The inputs of several decisions. Row i belongs to environment `rows[i]`.

    The observations may be tensors. So may the proposals and values, if the projector takes them.
    """

    observations: Any
    proposals: Array
    rows: Array
    values: Array | None = None
    metric: Array | None = None
    masks: Array | None = None
    draws: Array | None = None

    def take(self, index: Array) -> Batch:
        return Batch(
            trees.take(self.observations, index),
            trees.take(self.proposals, index),
            self.rows.take(index),
            None if self.values is None else trees.take(self.values, index),
            None if self.metric is None else self.metric[index],
            None if self.masks is None else self.masks[index],
            None if self.draws is None else self.draws[index],
        )

    def in_numpy(self) -> Batch:
        observations, proposals, values = trees.moved(
            (self.observations, self.proposals, self.values), None
        )
        return replace(self, observations=observations, proposals=proposals, values=values)

    def case(self, index: int) -> Case:
        return Case(
            trees.row(self.observations, index),
            trees.row(self.proposals, index),
            self.rows.item(index),
            None if self.values is None else trees.row(self.values, index),
            None if self.metric is None else self.metric[index],
            None if self.masks is None else self.masks[index],
            None if self.draws is None else self.draws.item(index),
        )
