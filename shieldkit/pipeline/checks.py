"""The only place that calls a constraint: with private arguments, and distrusting the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shieldkit.constraint import Constraint, Context, Linearization, offers
from shieldkit.errors import ComponentError, ConfigError, blame
from shieldkit.spaces import BoxActions, DiscreteActions, tensors, trees
from shieldkit.spaces.differences import differentiate
from shieldkit.spaces.numbers import has_masked, show
from shieldkit.spaces.trees import Array

T = TypeVar("T")

# Observations are repeated once for each action to be judged; this bounds the copy.
_REPEATED_BYTES = 2**24
# Up to this many actions, asking about each in turn beats building a batch.
_FEW_ACTIONS = 16


def returned_numbers(result: Any, lead: tuple[int, ...], label: str, columns: bool = True) -> Array:
    """Return what a component gave as float64 with shape `lead`, or `(*lead, k)` if `columns`."""
    array = tensors.as_array(result)
    if (kind := tensors.kind(array)) not in "fiu" or has_masked(result):
        hint = "; for True or False, use sk.allow" if kind == "b" else ""
        raise ComponentError(f"{label} returned {show(result)}, where numbers are needed{hint}")
    if array.shape[: len(lead)] != lead or array.ndim > len(lead) + columns:
        wider = f" or ({''.join(f'{size}, ' for size in lead)}k)" if columns else ""
        raise ComponentError(f"{label} returned shape {tuple(array.shape)}; expected {lead}{wider}")
    numbers: Array = tensors.cast(array, np.float64)
    return numbers


def worst_of(costs: Array, ndim: int) -> Array:
    """Reduce a trailing axis of several costs, if there is one. NaN wins, and none is safe."""
    if costs.ndim == ndim:
        return costs
    if costs.shape[-1] <= 1:
        return costs[..., 0] if costs.shape[-1] else costs.sum(-1) - np.inf
    worst: Array = tensors.namespace(costs).max(costs, axis=-1)
    return worst


def _initial_state(constraint: Constraint, label: str) -> Array | None:
    try:
        initial = constraint.initial_state()
        return None if initial is None else np.array(initial, np.float64)
    except Exception as error:
        raise ConfigError(
            f"{label}: initial_state must give an array of numbers: {error}"
        ) from error


class Check:
    """One constraint inside one shield.

    A *frame* is what the constraint needs to know of the observations. It is worked out once in a
    decision and serves every action that is tried. Here it is the observations themselves.
    """

    def __init__(self, constraint: Constraint, context: Context) -> None:
        self.name = constraint.name
        self.linear = False
        #: Where the constraint is to work in the current call: a torch device, or None for NumPy.
        self.device: Any = None
        self.label = f"constraint {self.name!r}"
        self.observations = context.observations
        self.actions = context.actions
        self.initial = _initial_state(constraint, self.label)
        #: Each environment's state. It is replaced and never edited, so a reference is a snapshot.
        self.states: Array | None = None if self.initial is None else self.initial[None]
        self.constraint = constraint
        if self.initial is not None:
            # A view with a `state` of its own, which still sees every change to the user's object.
            self.constraint = object.__new__(type(constraint))
            self.constraint.__dict__ = constraint.__dict__
        self.on_device = constraint.on_device
        self._has_one = offers(constraint, "cost_one", "cost")
        self._has_each = offers(constraint, "cost_each", "cost")
        self._has_all = offers(constraint, "cost_all", "cost")

    def call(self, rows: Array | int, method: Callable[..., T], *arguments: Any) -> T:
        """Run code of the constraint's with the state of these rows. Pass it copies only."""
        if self.states is not None:
            states = self.states
            if type(rows) is not int:
                self.constraint.state = states.take(rows, axis=0)
            else:
                self.constraint.state = (states if len(states) == 1 else states[rows, None]).copy()
        try:
            return method(*arguments)
        except Exception as error:
            raise blame(self.label, error)  # noqa: B904 (`blame` sets the cause)

    def frame(self, observations: Any, rows: Array) -> Any:
        return trees.moved(observations, self.device)

    def frame_one(self, observation: Any, row: int) -> Any:
        return observation

    def lift(self, frame: Any) -> Any:
        """Return a single row's frame as the frame of a batch of one."""
        return trees.moved(self.observations.lift(frame), self.device)

    def take(self, frame: Any, index: Array) -> Any:
        return trees.take(frame, index)

    def costs(self, frame: Any, actions: Array, rows: Array) -> Array:
        """Return all the costs, [B] or [B, k], where the constraint worked them out."""
        actions = tensors.moved(tensors.cast(actions, self.actions.argument_dtype), self.device)
        return self.call(rows, self._checked_costs, trees.copy(frame), actions)

    def worst(self, frame: Any, actions: Array, rows: Array) -> Array:
        """Return each row's worst cost, [B], where the actions are."""
        worst: Array = tensors.beside(worst_of(self.costs(frame, actions, rows), 1), actions)
        return worst

    def worst_one(self, frame: Any, action: Any, row: int) -> float:
        if not self._has_one or self.device is not None:
            return float(self.worst(self.lift(frame), np.array([action]), np.array([row])).item())
        if self.states is not None:
            states = self.states
            self.constraint.state = (states if len(states) == 1 else states[row, None]).copy()
        try:
            cost = self.constraint.cost_one(
                frame if type(frame) is int else trees.copy(frame),
                action if type(action) is int else self.actions.argument_one(action),
            )
            if type(cost) is float:
                return cost
            return float(worst_of(returned_numbers(cost, (), self.label), 0))
        except Exception as error:
            raise blame(self.label, error)  # noqa: B904

    def worst_all(self, frame: Any, rows: Array) -> Array:
        """Return the worst cost of every discrete action, [B, count]."""
        if self._has_all:
            return self.call(rows, self._checked_all, trees.copy(frame))
        return self.worst_by_cost(frame, rows)

    def worst_by_cost(self, frame: Any, rows: Array) -> Array:
        """As `worst_all`, by asking `cost` about each pair of a row and an action."""
        assert isinstance(self.actions, DiscreteActions)
        size, every = len(rows), self.actions.every
        total, parts = size * len(every), []
        every = tensors.moved(every, self.device)
        row_bytes = sum(leaf.nbytes for leaf in trees.leaves(frame)) // size + every[:1].nbytes
        stride = max(1, _REPEATED_BYTES // row_bytes)
        for start in range(0, total, stride):
            which, action = np.divmod(np.arange(start, min(start + stride, total)), len(every))
            actions = trees.take(every, action)
            parts.append(self.worst(self.take(frame, which), actions, rows[which]))
        costs: Array = tensors.namespace(parts[0]).concat(parts).reshape(size, -1)
        return costs

    def worst_each(self, frame: Any, row: int) -> list[float]:
        """As `worst_all`, for one row."""
        assert isinstance(self.actions, DiscreteActions)
        # `cost_each` only guides the projector: `cost_one` verifies the choice.
        if self._has_each and self.device is None:
            return self.call(row, self._checked_each, trees.copy(frame))
        if self._has_one and self.actions.count <= _FEW_ACTIONS:
            return [self.worst_one(frame, action, row) for action in self.actions.listed]
        costs: list[float] = self.worst_all(self.lift(frame), np.array([row]))[0].tolist()
        return costs

    def linearize(self, frame: Any, actions: Array, rows: Array) -> Linearization:
        assert isinstance(self.actions, BoxActions)
        if offers(self.constraint, "linearize", "cost"):
            given = tensors.moved(actions.copy(), self.device)
            return self.call(rows, self._checked_linearization, trees.copy(frame), given)

        def costs_at(index: Array, points: Array) -> Array:
            costs: Array = self.costs(self.take(frame, index), points, rows[index])
            return np.asarray(tensors.moved(costs, None))

        return Linearization(*differentiate(costs_at, actions, self.actions))

    def safe_action(self, observations: Any, rows: Array) -> Array | None:
        def checked(observations: Any) -> Array | None:
            actions = self.constraint.safe_action(observations)
            if actions is None:
                return None
            return self.actions.parse(actions, len(rows), "its safe action")

        return self.call(rows, checked, trees.copy(trees.moved(observations, self.device)))

    def explain(self, observation: Any, action: Any, row: int, states: Array | None) -> str | None:
        """Ask why, under the states of the time. A failure here must not undo a decision."""
        if states is not None:
            self.constraint.state = states[row : row + 1].copy()
        try:
            text = self.constraint.explain(
                trees.copy(observation), self.actions.argument_one(action)
            )
        except Exception as error:
            return f"no explanation: {blame(self.label, error)}"
        return None if text is None else str(text)

    def _checked_costs(self, observations: Any, actions: Array) -> Array:
        lead = (len(actions),)
        return returned_numbers(self.constraint.cost(observations, actions), lead, self.label)

    def _checked_each(self, observation: Any) -> list[float]:
        assert isinstance(self.actions, DiscreteActions)
        costs = list(map(float, self.constraint.cost_each(observation)))
        if len(costs) != self.actions.count:
            raise ComponentError(
                f"{self.label} returned {len(costs)} costs; expected {self.actions.count}"
            )
        return costs

    def _checked_all(self, observations: Any) -> Array:
        assert isinstance(self.actions, DiscreteActions)
        lead = (trees.size(observations), self.actions.count)
        costs = returned_numbers(self.constraint.cost_all(observations), lead, self.label)
        return worst_of(costs, 2)

    def _checked_linearization(self, observations: Any, actions: Array) -> Linearization:
        size, width = len(actions), math.prod(actions.shape[1:])
        costs, gradients, equality = Linearization(
            *self.constraint.linearize(observations, actions)
        )
        costs = returned_numbers(costs, (size,), self.label).reshape(size, -1)
        gradients = returned_numbers(gradients, (*costs.shape, width), self.label, columns=False)
        costs, gradients = trees.moved((costs, gradients), None)
        return Linearization(costs, gradients, bool(equality))
