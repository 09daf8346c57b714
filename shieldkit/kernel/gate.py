"""The one exit. Under one lock, an action is decided, logged, counted and committed."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from shieldkit.decision import Decision, Decisions, Status
from shieldkit.errors import AuditError, ComponentError, ShieldError, ShieldWarning
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.decide import Doubts, decide_batch, decide_one
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.kernel.monitors import Report, States, after_commit, after_outcome
from shieldkit.kernel.standing import Standing
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit.stats import Stats

_PASSED, _CORRECTED, _FALLBACK, _REFUSED = Status
_INTERRUPTED = "the last call was interrupted, so the state may not match the plant; call reset()"


class Log(Protocol):
    """The audit log. Every method but `reset` raises `AuditError` if it cannot write."""

    every_step: bool

    def decisions(self, rows: Sequence[tuple[Case, Decision]]) -> None: ...
    def outcomes(self, rows: Any, followed: tuple[Any, ...], reports: list[Report]) -> None: ...
    def event(self, name: str, row: int, fields: Mapping[str, Any]) -> None: ...
    def reset(self, rows: Array, seeded: bool) -> None: ...
    def close(self) -> None: ...


class Gate:
    """Holds what a shield is and where it stands. A decision that raises commits nothing."""

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        self.blueprint = blueprint
        self.standing = Standing(blueprint, seed)
        self.stats = Stats(constraint.name for constraint in blueprint.constraints)
        self.log: Log | None = None
        self._commits = any(constraint.commit for constraint in blueprint.constraints)
        self.observes = any(constraint.observe for constraint in blueprint.constraints)
        self._log_failure: AuditError | None = None
        self._quiet = set() if all(c.explained is not None for c in blueprint.constraints) else None
        self._warned: set[str] = set()
        self.lock = threading.RLock()

    def release(self, inputs: Case | Batch, commit: bool) -> Any:
        """Return the `Decision` of a case or the `Decisions` of a batch, or raise a refusal."""
        standing = self.standing
        with self.lock:
            width = standing.locate(inputs)
            doubts = standing.doubts_about(inputs.row) if standing.doubts else {}
            decided, refused = self._decide(inputs, doubts)
            states: States = {}
            while commit and self._commits and not refused:
                states, failures = after_commit(self.blueprint, inputs, decided.action)
                if failures.keys() <= doubts.keys():
                    break
                doubts = failures | doubts  # a row whose state cannot follow is not verified
                decided, refused = self._decide(inputs, doubts)
            if refused:
                raise self._refuse(inputs, decided, commit)
            if commit:
                try:
                    self._commit(inputs, decided, states, doubts)
                except BaseException as error:
                    self._doubt_if_interrupted(inputs, error)
                    raise
                standing.width = width or standing.width
        return decided

    def observe(self, row: int | None, after: Any, reward: Any, done: Any) -> None:
        """Tell the monitors what followed an awaited decision, and act on what they report."""
        standing = self.standing
        with self.lock:
            if (awaited := standing.take_outcome(row, after, reward, done)) is None:
                return
            inputs, followed = awaited
            if self._quiet is not None and type(inputs) is Case and (inputs.observation, followed) in self._quiet:
                return
            try:
                before = standing.states_of(inputs.row)
                states, failures, reports = after_outcome(self.blueprint, inputs, before, followed)
                if states or failures or reports:
                    wrong = {r.position: r.error() for r in reversed(reports) if not r.covered}
                    standing.update(inputs.row, states, wrong | failures)
            except BaseException as error:
                self._doubt_if_interrupted(inputs, error)
                raise
            if self._quiet is not None and type(inputs) is Case and not (failures or reports):
                self._quiet.add((inputs.observation, followed))
            self.stats.model_errors += len(reports)
            if self.log is not None and (self.log.every_step or reports):
                self.write(self.log.outcomes, inputs.row, followed[1:], reports)
            for failure in failures.values():
                self.tolerate(failure)
            for report in reports:
                self._warn_once(f"model {report.constraint.name}", report.warning())

    def reset(self, rows: Array | None, seed: int | None) -> None:
        with self.lock:
            if rows is not None:
                self.standing.grow(int(rows.max(initial=0)) + 1)
            if self.log is not None:
                ending = np.arange(self.standing.clock.size) if rows is None else rows
                self.log.reset(ending, seed is not None)
            self.standing.reset(rows, seed)

    def close(self) -> None:
        with self.lock:
            if self.log is not None:
                self.write(self.log.close)
            failure, self._log_failure = self._log_failure, None
        if failure is not None:
            raise failure

    def tolerate(self, error: ShieldError) -> None:
        """Raise a fault that arose outside a decision, unless the shield is to carry on."""
        if self.blueprint.fallback is None and not self.blueprint.shadow:
            raise error.reworded(str(error))
        self._warn_of(error)

    def write(self, method: Callable[..., None], *arguments: Any, of: Any = None) -> None:
        """Call a method of the log, about the decision `of`. Only shadow mode outlives failure."""
        try:
            method(*arguments)
        except AuditError as error:
            error.decision = of
            if not self.blueprint.shadow:
                raise
            self._log_failure = self._log_failure or error
            self._warn_once("audit", str(error))

    def _decide(self, inputs: Case | Batch, doubts: Doubts) -> tuple[Any, bool]:
        """Return what is to be executed, and whether the call must be refused instead."""
        decided: Decision | Decisions
        if type(inputs) is Case:
            decided = decide_one(self.blueprint, inputs, doubts)
            if decided.error is None and not self.blueprint.shadow:
                return decided, False
            errors, refused = decided.error and [decided.error], decided.status is _REFUSED
        else:
            decided = decide_batch(self.blueprint, inputs, doubts)
            errors, refused = list(decided._errors.values()), len(decided._refused()) > 0
        if self.blueprint.shadow:
            decided.would_execute, decided.action = decided.action, trees.copy(decided.proposal)
            refused = False
        for error in errors if errors and not refused else ():
            self._warn_of(error)
        return decided, refused

    def _commit(
        self, inputs: Case | Batch, decided: Any, states: States, doubts: Doubts
    ) -> None:
        """Log the decision, and only then count it and adopt the states that follow it."""
        if (log := self.log) is not None:
            least = _PASSED if log.every_step else _CORRECTED
            if rows := _rows_with_status(inputs, decided, least):
                self.write(log.decisions, rows, of=decided)
        self.stats.add(decided)
        self.standing.clock.advance(inputs.row)
        if states or doubts:
            self.standing.update(inputs.row, states, doubts)
        if self.observes:
            self.standing.await_outcome(inputs, decided.action)

    def _refuse(self, inputs: Case | Batch, decided: Any, commit: bool) -> ShieldError:
        """Return the error to raise. No row is executed, so only the refusals get a record."""
        rows = _rows_with_status(inputs, decided, _REFUSED)
        if commit:
            if self.log is not None:
                self.write(self.log.decisions, rows, of=decided)
            for _, decision in rows:
                self.stats.add(decision)
        first, where = rows[0][1].error, ""
        assert first is not None
        if isinstance(decided, Decisions):
            others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
            where = f"row {decided._refused()[0]}{others}: "
        error = first.reworded(f"{where}{first}")
        error.decision = decided
        return error

    def _doubt_if_interrupted(self, inputs: Case | Batch, error: BaseException) -> None:
        """An error that is not ours, such as `KeyboardInterrupt`, may have cut an update short."""
        if (self._commits or self.observes) and not isinstance(error, ShieldError | ShieldWarning):
            doubts = dict.fromkeys(range(inputs.size), ShieldError(_INTERRUPTED))
            self.standing.update(inputs.row, {}, doubts)

    def _warn_of(self, error: ShieldError) -> None:
        if isinstance(error, ComponentError):
            self._warn_once(
                error.component, f"{error} (further failures of it are not warned about)"
            )

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, ShieldWarning, stacklevel=5)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"lock": threading.RLock()}


def _rows_with_status(
    inputs: Case | Batch, decided: Any, least: Status
) -> list[tuple[Case, Decision]]:
    """Return the rows whose status is `least` or worse."""
    if isinstance(inputs, Case):
        return [(inputs, decided)] if decided.status >= least else []
    index = (decided.status >= int(least)).nonzero()[0]
    return list(zip(inputs.cases(index), decided._rows(index), strict=True)) if len(index) else []
