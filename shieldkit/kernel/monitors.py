"""Working out the states that follow an executed action or an outcome. No state is stored here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.constraint import Outcome
from shieldkit.errors import ComponentError, WrongModel
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.kernel.isolation import Failures, failing_rows
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import has_masked, show
from shieldkit.spaces.trees import Array

States = dict[str, Array]

_REMEMBERED = 2**16  # harmless outcomes


class Report(NamedTuple):
    """A constraint says that the outcome of the row at `position` contradicts its model."""

    constraint: BoundConstraint
    position: int
    message: str
    covered: bool

    def error(self) -> WrongModel:
        label = self.constraint.form.label
        cure = "has covered the error" if self.covered else "verifies nothing there until a reset"
        error = WrongModel(f"{label} has a wrong model, and {cure}: {self.message}")
        error.component = label
        return error


class Monitors:
    """The constraints that follow an episode.

    Attributes:
        harmless: The outcomes that every observer has let pass. They are kept only if none of the
            observers learns and both spaces are `Discrete`, as a table keeps costs.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.committers = [(c, c.commit) for c in blueprint.constraints if c.commit]
        self._graphs: list[Any] = [c.form for c, _ in self.committers if c.form.follows]
        self.observers = [(c, c.observe) for c in blueprint.constraints if c.observe]
        self.harmless: set[tuple[Any, ...]] = set()
        self._spaces = spaces = blueprint.spaces
        self._remembers = not any(constraint.learns for constraint, _ in self.observers) and all(
            isinstance(side.space, Discrete) for side in (spaces.observations, spaces.actions)
        )

    def after_commit(self, inputs: Case | Batch, action: Any) -> tuple[States, Failures]:
        """Return the states once this action is executed, and by position the rows that failed."""
        states: States = {}
        # A graph fails on no row, so there is none to isolate. Its `commit` is for other cases.
        if len(self._graphs) == len(self.committers) and trees.is_finite(action):
            for form in self._graphs:
                states[form.name] = form.state_after(inputs, action)
            return states, {}
        batch = inputs.as_batch()
        actions = np.array([action]) if type(inputs) is Case else action

        def attempt(index: Index) -> None:
            part, executed = batch.part(index), actions if index is None else actions[index]
            if not trees.is_finite(executed):  # only in shadow mode
                raise ComponentError("state cannot follow an executed action that is not finite")
            for constraint, commit in self.committers:
                given = part.observed(None), constraint.form.argument(executed)
                follow(constraint, batch, index, states, commit, given)

        return states, failing_rows(attempt, None, len(actions))

    def have_let_pass(self, outcome: tuple[Any, ...]) -> bool:
        """Return whether every row of an outcome is known to be harmless."""
        return bool(self.harmless) and self.harmless.issuperset(_keys(outcome))

    def after_outcome(
        self, inputs: Case | Batch, outcome: tuple[Any, ...]
    ) -> tuple[States, Failures, list[Report]]:
        """As `after_commit`, for the five fields of an `Outcome`; and the reports on it."""
        batch, reports, news = inputs.as_batch(), [], None
        states: States = {}
        observations = self._spaces.observations
        _, action, after, reward, done = outcome
        if type(inputs) is Case:
            after = observations.lift(after)
            action, reward, done = np.array([action]), np.array([reward]), np.array([done])
        if self._remembers:
            keys = _keys(outcome)
            news = np.array([at for at, key in enumerate(keys) if key not in self.harmless], int)

        def attempt(index: Index) -> None:
            positions, heard, changed = (
                range(len(done)) if index is None else index.tolist(),
                [],
                False,
            )
            for constraint, observe in self.observers:
                did, reached, paid, ended = trees.pick((action, after, reward, done), index)
                if index is not None:  # integers that were held as floats beside NaN
                    reached = observations.many(reached, len(index))
                did = constraint.form.argument(did) if self._spaces.actions.mixed else did
                given = Outcome(batch.part(index).observed(None), did, reached, paid, ended)
                changed |= follow(constraint, batch, index, states, observe, (given,))
                for at, message, covered in given.reports:
                    heard.append(Report(constraint, positions[at], message, covered))
            reports.extend(heard)
            if self._remembers and not (heard or changed) and len(self.harmless) < _REMEMBERED:
                self.harmless.update(keys[at] for at in positions)

        return states, failing_rows(attempt, news, len(done)), reports


def _keys(outcome: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Return the rows of an outcome on `Discrete` spaces, as `harmless` holds them."""
    # An unknown reward becomes None, since NaN would never equal itself.
    before, action, after, reward, done = outcome
    if type(done) is bool:
        return [(before, action, after, reward if reward == reward else None, done)]
    if trees.has_nan(reward):
        reward = np.where(np.isnan(reward), np.array(None), reward)
    return list(
        zip(*[part.tolist() for part in (before, action, after, reward, done)], strict=True)
    )


def follow(
    constraint: BoundConstraint,
    batch: Batch,
    index: Index,
    states: States,
    method: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> bool:
    """Call `commit` or `observe` on some rows, and write their next state into `states`.

    Returns:
        Whether the method gave a state, or changed the one that it was lent.
    """
    name, before = constraint.name, batch.state(constraint.name, index)

    def store() -> bool:
        state = method(*arguments)
        if before is None:
            return False
        # A method that returns nothing may have edited or assigned `self.state`.
        if state is None and np.array_equal(state := constraint.source.state, before):
            return False
        if (given := np.asarray(state)).dtype.kind not in "fiub" or has_masked(state):
            raise TypeError(f"its state must be numbers, and not {show(state)}")
        if len(before) > 1 and given.shape != before.shape:
            raise ValueError(f"its state must have shape {before.shape}, not {given.shape}")
        if name not in states:
            states[name] = batch.states[name].copy()
        states[name][... if index is None else index] = given
        return True

    return constraint.form.call(before, store)
