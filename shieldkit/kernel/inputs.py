"""The validated inputs of one decision, and of a batch. Components only ever see copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit.constraint import Context
from shieldkit.errors import InvalidInput
from shieldkit.kernel.clock import Clock
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array

#: Some of a batch's rows, by position, which may repeat. None means all of them.
Index = Array | None

_OPTIONAL = ("values", "metric", "mask", "draw")
_NO_STATES: Mapping[str, Array] = {}
_COPIED_BYTES = 2**24


class Inputs:
    """What the caller gave, and then what `Standing.locate` adds: `row`, `states` and `clock`.

    Attributes:
        row: The environment's number. It is None until located, unless the caller named it.
        states: A copy of each stateful constraint's state by name, always with a batch axis.
        halfspaces: G and h of the linear constraints by name, so that each is asked only once.
    """

    clock: Clock

    def __init__(self, spaces: Context, observation: Any, proposal: Any, row: Any = None) -> None:
        self.spaces = spaces
        self.observation = observation
        self.proposal = proposal
        self.row = row
        self.values: Any = None
        self.metric: Any = None
        self.mask: Any = None
        self.draw: Any = None
        self.states: Mapping[str, Array] = _NO_STATES
        self.halfspaces: dict[str, tuple[Array, Array]] = {}

    def _given(self) -> list[tuple[str, Any]]:
        if self.values is self.metric is self.mask is self.draw is None:
            return []
        return [(name, value) for name in _OPTIONAL if (value := getattr(self, name)) is not None]


class Case(Inputs):
    """The inputs of one decision, with no batch axis to pay for."""

    size = 1
    #: What `Form.worst_once` has found, by form and action.
    judged: dict[tuple[Any, bytes], float] | None = None
    #: What else each defining graph reads, by name, once it has been asked.
    extras: dict[str, Array] | None = None
    #: The observation as a vector, once a graph has needed it.
    flat_observation: Array | None = None

    def as_batch(self) -> Batch:
        observations = self.spaces.observations.lift(self.observation)
        batch = Batch(self.spaces, observations, np.array([self.proposal]), np.array([self.row]))
        batch.states, batch.clock, batch.halfspaces = self.states, self.clock, self.halfspaces
        for name, value in self._given():
            setattr(batch, name, np.asarray(value)[None])
        return batch

    def outcome(self, action: Any, after: Any, reward: Any, done: Any) -> tuple[Any, ...]:
        after = self.spaces.observations.one(after)
        try:
            return self.observation, action, after, float(reward), bool(done)
        except (TypeError, ValueError):
            raise InvalidInput(
                f"observe needs a number and a bool; received {show(reward)} and {show(done)}"
            ) from None


class Batch(Inputs):
    """The inputs of several decisions. Only the observations may be tensors; the rest is NumPy.

    Attributes:
        holds_nan: Whether some row is not a number. Integers beside it are then held as floats.
    """

    holds_nan = False
    _host_observation: Any = None

    def __len__(self) -> int:
        return len(self.proposal)

    size = property(__len__)

    def as_batch(self) -> Batch:
        return self

    def outcome(self, action: Any, after: Any, reward: Any, done: Any) -> tuple[Any, ...]:
        size = len(self)
        return (
            self.observation,
            action,
            self.spaces.observations.many(after, size),
            numbers(reward, (size,), "the rewards").astype(np.float64, copy=False),
            numbers(done, (size,), "done").astype(bool, copy=False),
        )

    def observed(self, index: Index, on_device: bool = False) -> Any:
        """Return a copy of some observations: in NumPy, or with `on_device` where they came."""
        if on_device or type(self.observation) is np.ndarray:
            return trees.pick(self.observation, index)
        if self._host_observation is None:
            self._host_observation = trees.moved(self.observation, None)
        return trees.pick(self._host_observation, index)

    def rows_at_once(self) -> int:
        """Return how many observations to copy at a time, as a search repeats each many times."""
        size = sum(leaf.nbytes for leaf in trees.leaves(self.observation))
        return max(1, int(_COPIED_BYTES * len(self) // max(size, 1)))

    def state(self, name: str, index: Index) -> Array | None:
        """Return a constraint's state in some rows, or None if it has none."""
        state = self.states.get(name)
        return state if state is None or index is None else state.take(index, axis=0)

    def part(self, index: Index) -> Batch:
        """Return some rows as a batch of their own, to be judged afresh."""
        if index is None:
            return self
        part = Batch(self.spaces, *trees.take((self.observation, self.proposal, self.row), index))
        part.states, part.clock = trees.take(dict(self.states), index), self.clock
        for name, value in self._given():
            setattr(part, name, value[index])
        if self.holds_nan:
            observations, actions = self.spaces.observations, self.spaces.actions
            part.observation = observations.many_in_place(part.observation, len(index))
            if isinstance(actions, DiscreteActions) and np.isfinite(part.proposal).all():
                part.proposal = part.proposal.astype(actions.dtype)
        return part

    def cases(self, index: Array) -> list[Case]:
        """Return some rows one by one, in NumPy."""
        if self.holds_nan:
            return [self.part(alone).cases(np.zeros(1, int))[0] for alone in index[:, None]]
        observations = trees.rows(trees.moved(trees.take(self.observation, index), None))
        proposals, given, cases = trees.rows(self.proposal.take(index, axis=0)), self._given(), []
        for position, seen, proposal in zip(index.tolist(), observations, proposals, strict=True):
            cases.append(case := Case(self.spaces, seen, proposal, self.row.item(position)))
            case.clock = self.clock
            if self.states:
                case.states = {name: state[position, None] for name, state in self.states.items()}
            for name, (normals, offsets) in self.halfspaces.items():  # either may have just one row
                g, h = position % len(normals), position % len(offsets)
                case.halfspaces[name] = normals[g : g + 1], offsets[h : h + 1]
            for name, value in given:
                setattr(case, name, value[position])
        return cases
