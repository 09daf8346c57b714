"""The forms that a constraint's one definition can take.

Each form evaluates its definition in one way, and derives the others from that: the worst cost of
one action, of a batch of actions, and of every discrete action.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shieldkit.constraint import Constraint, Context, RowConstraint
from shieldkit.errors import blame
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.lent_state import LOAN, Loan
from shieldkit.spaces import DiscreteActions, precision, tensors, trees
from shieldkit.spaces.numbers import largest, returned_numbers, stacked, worst_of
from shieldkit.spaces.trees import Array

T = TypeVar("T")

# Up to this many actions, asking a row function about each in turn beats building a batch.
FEW_ACTIONS = 16


class Form:
    """A batched function, `cost`. The other forms are faster cases of it."""

    #: Whether it has `state_after(inputs, actions)`, which then stands in for `commit`.
    follows = False
    #: Whether it judges single rows at no loss, so that a few of them are not worth a batch.
    by_row = False

    def __init__(self, constraint: Constraint, spaces: Context, held: tuple[Any, ...] = ()) -> None:
        self.name = constraint.name
        self.label = f"constraint {self.name!r}"
        self.on_device = constraint.on_device
        self._constraint = constraint
        self._borrowers = constraint, *held
        self._observations, self._actions = spaces.observations, spaces.actions
        flat = spaces.actions.mixed and constraint.flat_actions
        #: These copy a batch of actions, and one action, into the form that the constraint takes.
        self.argument: Callable[[Any], Any] = np.array if flat else spaces.actions.argument
        self.argument_one: Callable[[Any], Any] = np.array if flat else spaces.actions.argument_one

    def call(self, state: Array | None, method: Callable[..., T], *arguments: Any) -> T:
        """Run code of the constraint's, which sees a copy of `state`. Pass it copies only."""
        token = state is not None and LOAN.set(Loan(self._borrowers, state.copy()))
        try:
            if precision.is_reduced():  # a cost is judged at full precision
                return precision.in_full(method, *arguments)
            return method(*arguments)
        except Exception as error:
            raise blame(self.label, error)  # noqa: B904 (`blame` sets the cause)
        finally:
            if token:
                LOAN.reset(token)

    def costs(self, batch: Batch, index: Index, actions: Array) -> Array:
        """Return all the costs, [B] or [B, k], of one action for each of the rows `index`."""
        if index is not None and len(index) > len(batch) and len(index) > batch.rows_at_once():
            halves = zip(np.array_split(index, 2), np.array_split(actions, 2), strict=True)
            first, second = (self.costs(batch, *half) for half in halves)
            alike = first.shape[1:] == second.shape[1:]
            return np.concatenate([first, second]) if alike else stacked([*first, *second])
        observations = batch.observed(index, self.on_device)
        actions = self.argument(actions)
        if self.on_device:
            actions = trees.moved(actions, trees.device_of(observations))
        return self.call(batch.state(self.name, index), self._checked_costs, observations, actions)

    def worst(self, batch: Batch, index: Index, actions: Array) -> Array:
        return worst_of(self.costs(batch, index, actions), 1)

    def worst_one(self, case: Case, action: Any) -> float:
        observations = self._observations.lift(trees.copy(case.observation))
        actions = np.array([action], self._actions.argument_dtype)
        actions = self.argument(actions) if self._actions.mixed else actions
        costs = self.call(case.states.get(self.name), self._checked_costs, observations, actions)
        return largest(costs)

    def worst_once(self, case: Case, action: Array) -> float:
        """As `worst_one`, but a decision asks once about each action.

        A solver that a graph guides has its answer judged before the kernel does, and the user's
        functions are most of a correction's time.
        """
        judged = case.judged = case.judged or {}
        if (key := (self, action.tobytes())) not in judged:
            judged[key] = self.worst_one(case, action)
        return judged[key]

    def worst_all(self, batch: Batch, index: Array) -> Array:
        """Return the worst cost of every discrete action, [B, count]."""
        assert isinstance(self._actions, DiscreteActions)
        every = self._actions.every
        actions = np.tile(every, (len(index), *[1] * len(self._actions.shape)))
        return self.worst(batch, index.repeat(len(every)), actions).reshape(len(index), -1)

    def worst_each(self, case: Case) -> list[float]:
        costs: list[float] = self.worst_all(case.as_batch(), np.zeros(1, int))[0].tolist()
        return costs

    def explain(self, case: Case, action: Any) -> str | None:
        """Say what the form alone can tell of why an action is rejected."""
        return None

    def _checked_costs(self, observations: Any, actions: Array) -> Array:
        lead = (trees.size(actions),)
        costs = returned_numbers(self._constraint.cost(observations, actions), lead, self.label)
        return costs if type(costs) is np.ndarray else tensors.moved(costs, None)


class RowForm(Form):
    """A function of one row, `row_cost`, over which a `RowConstraint`'s `cost` is a loop."""

    by_row = True
    _constraint: RowConstraint

    def worst_one(self, case: Case, action: Any) -> float:
        seen, state = case.observation, case.states.get(self.name)
        if not (type(seen) is type(action) is int):  # which need no copies
            seen, action = trees.copy(seen), self.argument_one(action)
        cost = self.call(state, self._constraint.row_cost, seen, action)
        if type(cost) is float:
            return cost
        if type(cost) is np.ndarray and cost.ndim == 1 and cost.dtype.char == "d":
            return largest(cost)
        return largest(self.call(None, self._constraint._row, cost))

    def worst_each(self, case: Case) -> list[float]:
        assert isinstance(self._actions, DiscreteActions)
        if self._actions.count > FEW_ACTIONS:
            return super().worst_each(case)
        return [self.worst_one(case, action) for action in self._actions.listed]


class TableForm(Form):
    """The worst cost of every `Discrete` observation and discrete action, worked out by `cost`."""

    by_row = True
    _actions: DiscreteActions

    def __init__(self, constraint: Constraint, spaces: Context) -> None:
        super().__init__(constraint, spaces)
        space: Any = spaces.observations.space
        self._first, self._low = int(space.start), self._actions.low.item(0)
        index = np.arange(space.n)
        every = Batch(spaces, index + self._first, index)
        self._table = Form(constraint, spaces).worst_all(every, index)
        self._width = np.array(self._actions.count)  # NumPy is slow to convert an int
        self._rows: dict[int, list[float]] = {}  # those met singly, which are quicker as lists

    def worst(self, batch: Batch, index: Index, actions: Array) -> Array:
        place = self._table_rows(batch, index) * self._width + self._actions.index(actions)
        worst: Array = self._table.take(place)
        return worst

    def worst_one(self, case: Case, action: Any) -> float:
        costs = self._rows.get(case.observation) or self.worst_each(case)
        return costs[action - self._low if type(action) is int else self._actions.index_one(action)]

    def worst_all(self, batch: Batch, index: Array) -> Array:
        costs: Array = self._table.take(self._table_rows(batch, index), axis=0)
        return costs

    def worst_each(self, case: Case) -> list[float]:
        if case.observation not in self._rows:
            self._rows[case.observation] = self._table[case.observation - self._first].tolist()
        return self._rows[case.observation]

    def _table_rows(self, batch: Batch, index: Index) -> Array:
        observed: Array = batch.observed(index)
        return observed - self._first if self._first else observed
