"""Working out the states that follow an executed action, or an outcome. Nothing is stored here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit.constraint import Outcome, SingleOutcome
from shieldkit.errors import ComponentError, ShieldError, WrongModel
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.kernel.isolation import failing_rows
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import has_masked, show
from shieldkit.spaces.trees import Array

States = dict[str, Array]
Failures = dict[int, ShieldError]


class Report(NamedTuple):
    """A constraint says that the outcome of the row at `position` contradicts its model."""

    position: int
    constraint: BoundConstraint
    message: str
    covered: bool

    def warning(self) -> str:
        cure = "has covered the error" if self.covered else "verifies nothing there until a reset"
        return f"{self.constraint.form.label} has a wrong model, and {cure}: {self.message}"

    def error(self) -> WrongModel:
        error = WrongModel(self.warning())
        error.component = self.constraint.form.label
        return error


def after_commit(
    blueprint: Blueprint, inputs: Case | Batch, action: Any
) -> tuple[States, Failures]:
    """Return the states once this action is executed, and by position the rows that failed."""
    batch, actions = inputs.as_batch(), np.array([action]) if isinstance(inputs, Case) else action
    states = {name: state.copy() for name, state in batch.states.items()}

    def attempt(index: Index) -> None:
        part = batch.part(index)
        executed = actions if index is None else actions[index]
        if not trees.is_finite(executed):  # only in shadow mode
            raise ComponentError("state cannot follow an executed action that is not finite")
        for constraint in blueprint.constraints:
            if constraint.commit is not None:
                given = part.observed(None), executed.astype(batch.spaces.actions.argument_dtype)
                _follow(constraint, batch.states, states, index, constraint.commit, *given)

    return states, failing_rows(attempt, None, len(batch))


def after_outcome(
    blueprint: Blueprint, inputs: Case | Batch, before: States, followed: tuple[Any, ...]
) -> tuple[States, Failures, list[Report]]:
    """As `after_commit`, for an action, a next observation, a reward and `done`; and any reports."""
    states, reports = trees.copy(before) if before else before, []

    def attempt(index: Index) -> None:
        heard = []
        for constraint in blueprint.constraints:
            if constraint.observe is not None:
                outcome = _outcome(inputs, index, followed)
                _follow(constraint, before, states, index, constraint.observe, outcome)
                for at, message, covered in outcome.reports:
                    position = at if index is None else index.item(at)
                    heard.append(Report(position, constraint, message, covered))
        reports.extend(heard)

    return states, failing_rows(attempt, None, inputs.size), reports


def _outcome(inputs: Case | Batch, index: Index, followed: tuple[Any, ...]) -> Outcome:
    """Return an outcome of private copies."""
    if isinstance(inputs, Case):
        return SingleOutcome(inputs.spaces, inputs.observation, followed)
    action, after, reward, done = trees.pick(followed, index)
    after = inputs.spaces.observations.many(after, len(done))  # integers again, if NaN is gone
    return Outcome(inputs.part(index).observed(None), action, after, reward, done)


def _follow(
    constraint: BoundConstraint,
    before: Mapping[str, Array],
    states: States,
    index: Index,
    method: Callable[..., Any],
    *arguments: Any,
) -> None:
    """Call `commit` or `observe` on the rows `index`, and write their next state into `states`."""
    if (state := before.get(constraint.name)) is None:
        constraint.form.call(None, method, *arguments)
        return

    def store() -> None:
        result = method(*arguments)
        # A method that returns nothing may have edited or assigned `self.state`.
        result = constraint.source.state if result is None else result
        if np.asarray(result).dtype.kind not in "fiub" or has_masked(result):
            raise TypeError(f"its state must be numbers, and not {show(result)}")
        states[constraint.name][slice(None) if index is None else index] = result

    constraint.form.call(state if index is None else state[index], store)
