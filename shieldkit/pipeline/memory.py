"""The per-episode state of constraints, and the outcomes that they learn from."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from shieldkit.constraint import Outcome, offers
from shieldkit.errors import ComponentError, InvalidInput, blame
from shieldkit.pipeline.checks import Check
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

Staged = list[tuple[Check, Array]]
Report = tuple[int, str, str]  # environment, constraint, message

_NOT_FINITE = "state cannot follow an executed action that is not finite"  # shadow mode only


class Memory:
    """Advances state in two moves, `stage` and `apply`, so that a failure between changes nothing.

    Attributes:
        lost: The environments whose state a constraint failed to advance, with the error. Nothing
            can be verified for them until they are reset.
    """

    def __init__(self, parts: Parts) -> None:
        self._observations = parts.observations
        self._actions = parts.actions
        self.stateful = [check for check in parts.checks if check.states is not None]
        self._committers = [
            (check, offers(check.constraint, "commit_one", "commit"))
            for check in self.stateful
            if offers(check.constraint, "commit")
        ]
        self.observers = [
            (check, offers(check.constraint, "observe_one", "observe"))
            for check in parts.checks
            if offers(check.constraint, "observe")
        ]
        self.foresights = [check.constraint.foresees for check, _ in self.observers]
        if not all(offers(check.constraint, "foresees", "observe") for check, _ in self.observers):
            self.foresights = []
        self.size: int | None = None
        self.lost: dict[int, ComponentError] = {}

    def require_size(self, size: int) -> None:
        """Raise if row i of a batch of this size could not be environment i."""
        if self.size is not None and size != self.size:
            raise InvalidInput(
                f"constraint {self.stateful[0].name!r} keeps state for {self.size} environment(s), "
                f"but this call has {size}; name them with rows=, or call reset() first"
            )

    def grow(self, size: int) -> None:
        for check in self.stateful:
            assert check.states is not None and check.initial is not None
            if size > len(check.states):
                fresh = np.repeat(check.initial[None], size - len(check.states), axis=0)
                check.states = np.concatenate([check.states, fresh])

    def reset(self, rows: Array) -> None:
        self.apply([(check, _replaced(check, rows, check.initial)) for check in self.stateful])
        if self.lost:
            for row in rows.tolist():
                self.lost.pop(row, None)

    def stage(
        self, observations: Any, actions: Array, rows: Array
    ) -> tuple[Staged, dict[int, ComponentError]]:
        """Return the states that follow these executed actions, and by index the rows that fail."""
        try:
            return self._stage_all(observations, actions, rows), {}
        except ComponentError as error:
            everyone = dict.fromkeys(range(len(rows)), error)
        failures = {}
        for index in range(len(rows)):
            try:
                self._stage_all(*trees.take((observations, actions, rows), np.array([index])))
            except ComponentError as error:
                failures[index] = error
        if 0 < len(failures) < len(rows):
            others = np.delete(np.arange(len(rows)), list(failures))
            with suppress(ComponentError):
                return self._stage_all(*trees.take((observations, actions, rows), others)), failures
        return [], everyone

    def _stage_all(self, observations: Any, actions: Array, rows: Array) -> Staged:
        staged = []
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise ComponentError(_NOT_FINITE)
        for check, _ in self._committers:
            arguments = trees.copy(observations), actions.astype(self._actions.argument_dtype)
            state = check.call(rows, check.constraint.commit, *arguments)
            if state is not None:
                staged.append((check, _replaced(check, rows, state)))
        return staged

    def stage_one(self, observation: Any, action: Any, row: int) -> Staged:
        staged = []
        if type(action) is not int and not np.isfinite(action).all():
            raise ComponentError(_NOT_FINITE)
        for check, single in self._committers:
            rows: Any = row
            if single:
                state = check.call(
                    row,
                    check.constraint.commit_one,
                    observation if type(observation) is int else trees.copy(observation),
                    action if type(action) is int else self._actions.argument_one(action),
                )
            else:
                rows = np.array([row])
                actions = np.array([action], self._actions.argument_dtype)
                observations = self._observations.lift(trees.copy(observation))
                state = check.call(rows, check.constraint.commit, observations, actions)
            if state is not None:
                staged.append((check, _replaced(check, rows, state)))
        return staged

    def apply(self, staged: Staged) -> None:
        for check, states in staged:
            check.states = states

    def foreseen(self, before: int, action: int, after: int, reward: float, done: bool) -> bool:
        """Return whether every observer says that it has nothing to learn from this outcome."""
        try:
            for foresees in self.foresights:
                if not foresees(before, action, after, reward, done):
                    return False
        except Exception:
            return False  # only a shortcut failed: `observe` itself has the last word
        return True

    def observe(
        self, outcome: tuple[Any, ...], rows: Array | int
    ) -> tuple[list[Report], ComponentError | None]:
        """Deliver the fields of an `Outcome`. Return the reports, and any failure.

        An environment whose outcome a constraint cannot take is lost; the others go on.
        """
        try:
            return self._observe_all(outcome, rows), None
        except ComponentError as error:
            failure = error
        if np.size(rows) == 1:
            self.lost[int(np.ravel(rows)[0])] = failure
            return [], failure
        reports = []
        for index in np.arange(np.size(rows))[:, None]:
            reports += self.observe(trees.take(outcome, index), np.asarray(rows)[index])[0]
        return reports, failure

    def _observe_all(self, outcome: tuple[Any, ...], rows: Array | int) -> list[Report]:
        reports: list[Report] = []
        staged = []
        for check, single in self.observers:
            where: Any = rows
            if isinstance(rows, int) and single:
                given = Outcome(*map(trees.copy, outcome))
                state = check.call(rows, check.constraint.observe_one, given)
            else:
                fields = self._lift(*outcome) if isinstance(rows, int) else outcome
                where = np.atleast_1d(rows)
                given = Outcome(*map(trees.copy, fields))
                state = check.call(where, check.constraint.observe, given)
            if state is not None and check.states is not None:
                staged.append((check, _replaced(check, where, state)))
            for index, message in given.reports:
                reports.append((int(np.atleast_1d(where)[index]), check.name, str(message)))
        self.apply(staged)
        return reports

    def _lift(
        self, before: Any, action: Any, after: Any, reward: Any, done: Any
    ) -> tuple[Any, ...]:
        lift = self._observations.lift
        return lift(before), np.array([action]), lift(after), np.array([reward]), np.array([done])


def _replaced(check: Check, rows: Array | int, state: Any) -> Array:
    """Return a copy of the check's states, with those of `rows` replaced."""
    assert check.states is not None
    states = check.states.copy()
    try:
        states[rows] = state
    except (TypeError, ValueError) as error:
        raise blame(f"storing the state of {check.label}", error)  # noqa: B904 (sets the cause)
    return states
