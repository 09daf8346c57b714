"""The one exit. Under one lock, an action is decided, logged, counted and committed."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shieldkit.decision import Decision, Decisions, Status
from shieldkit.errors import AuditError, ComponentError, ShieldError, ShieldWarning
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.clock import Clock
from shieldkit.kernel.decide import decide_batch, decide_one
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.kernel.monitors import Monitors, Report
from shieldkit.kernel.standing import Standing
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit.stats import Stats

_REFUSED = int(Status.REFUSED)
_NOTHING: dict[Any, Any] = {}
_INTERRUPTED = "the last call was interrupted, so the state may not match the plant; call reset()"


class Log(Protocol):
    """The audit log. Every method but `reset` raises `AuditError` if it cannot write."""

    every_step: bool
    path: Path | None
    options: Any

    @property
    def head(self) -> str | None: ...
    def decision(self, case: Case, decision: Decision) -> None: ...
    def decisions(self, batch: Batch, decisions: Decisions, index: Array) -> None: ...
    def outcomes(self, rows: Any, followed: tuple[Any, ...], reports: list[Report]) -> None: ...
    def event(self, name: str, row: int, fields: Mapping[str, Any]) -> None: ...
    def override(self, case: Case) -> None: ...
    def update(self, blueprint: Blueprint, metadata: Any, changes: Mapping[str, Any]) -> None: ...
    def restored(self, blueprint: Blueprint, fields: Mapping[str, Any]) -> None: ...
    def note(self, name: str, fields: Mapping[str, Any]) -> None: ...
    def counts(self) -> list[int]: ...
    def follow(self, clock: Clock) -> None: ...
    def reset(self, rows: Array, seeded: bool) -> None: ...
    def close(self) -> None: ...


class Gate:
    """Holds what a shield is and where it stands. A decision that raises commits nothing."""

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        self.id = os.urandom(8).hex()
        self.blueprint = blueprint
        self.standing = Standing(blueprint, seed)
        self.stats = Stats(constraint.name for constraint in blueprint.constraints)
        self.log: Log | None = None
        self.monitors = Monitors(blueprint)
        self._log_failure: AuditError | None = None
        self._warned: set[str] = set()
        self.lock = threading.RLock()

    def release(self, inputs: Case | Batch, commit: bool) -> Any:
        """Return the `Decision` of a case or the `Decisions` of a batch, or raise a refusal."""
        decide: Any = decide_one if type(inputs) is Case else decide_batch
        with self.lock:
            blueprint, standing = self.blueprint, self.standing
            width = standing.locate(inputs)
            doubts = standing.doubts_about(inputs.row) if standing.doubts else _NOTHING
            states = _NOTHING
            # This repeats only if some row's state cannot follow its action. That row is then in
            # doubt, and the call is decided again, so it falls back or is refused.
            while True:
                decided = decide(blueprint, inputs, doubts)
                if blueprint.shadow:
                    decided.would_execute, decided.action = (
                        decided.action,
                        trees.copy(inputs.proposal),
                    )
                if decided._unverified:
                    self._refuse_or_warn(inputs, decided, commit)
                if not commit:
                    return decided
                if not self.monitors.committers:
                    break
                states, failures = self.monitors.after_commit(inputs, decided.action)
                if failures.keys() <= doubts.keys():
                    break
                doubts = failures | doubts

            # The commit. The log comes first, so that an action that it lacks is not released.
            try:
                if (log := self.log) is not None:
                    self._log(log, inputs, decided, decided.status >= (0 if log.every_step else 1))
                self.stats.add(decided)
                standing.advance(inputs, decided.action, width)
                if states or doubts:
                    standing.slide(inputs.row, states)
                    standing.update(inputs.row, states, doubts)
            except BaseException as error:
                self._doubt_if_interrupted(inputs, error)
                raise
        return decided

    def override(self, case: Case) -> None:
        """Commit an action that someone else executed. Nothing is verified, or released."""
        with self.lock:
            standing = self.standing
            width = standing.locate(case)
            states, failures = self.monitors.after_commit(case, case.proposal)
            try:
                if self.log is not None:
                    self.write(self.log.override, case)
            finally:  # the plant has moved, whatever becomes of the record
                try:
                    standing.advance(case, case.proposal, width)
                    standing.slide(case.row, states)
                    standing.update(case.row, states, failures)
                except BaseException as error:
                    self._doubt_if_interrupted(case, error)
                    raise
                self.stats.overrides += 1
            for failure in failures.values():
                self.tolerate(failure)

    def observe(self, row: int | None, after: Any, reward: Any, done: Any) -> None:
        """Tell the monitors what followed an awaited decision, and act on what they report."""
        with self.lock:
            inputs, outcome = self.standing.take_outcome(row, after, reward, done)
            if inputs is None:
                return
            logged = self.log is not None and self.log.every_step
            try:
                if not logged and self.monitors.have_let_pass(outcome):
                    return
                # New inputs, as the decision's own keep the states that it was made in.
                inputs = type(inputs)(inputs.spaces, inputs.observation, outcome[1], inputs.row)
                self.standing.locate(inputs)
                states, failures, reports = self.monitors.after_outcome(inputs, outcome)
                wrong = {r.position: r.error() for r in reversed(reports) if not r.covered}
                self.standing.update(inputs.row, states, wrong | failures)
            except BaseException as error:
                self._doubt_if_interrupted(inputs, error)
                raise
            self.stats.model_errors += len(reports)
            if self.log is not None and (logged or reports):
                self.write(self.log.outcomes, inputs.row, outcome[2:], reports)
            for failure in failures.values():
                self.tolerate(failure)
            for report in reports:
                self._warn_once(f"model {report.constraint.name}", str(report.error()))

    def reset(self, rows: Array | None, seed: int | None) -> None:
        with self.lock:
            if rows is not None:
                self.standing.make_room(rows)
            if self.log is not None:
                ending = np.arange(self.standing.clock.size) if rows is None else rows
                self.log.reset(ending, seed is not None)
            self.standing.reset(rows, seed)

    def swap(self, blueprint: Blueprint, recalled: Mapping[str, Standing] = _NOTHING) -> None:
        """Decide by another blueprint from now on.

        Each constraint takes the state of its name in `recalled`, or else keeps the one it had.
        """
        with self.lock:
            standing, monitors = self.standing.under(blueprint, recalled), Monitors(blueprint)
            monitors.harmless = self.monitors.harmless  # wrappers hold this set
            monitors.harmless.clear()
            for constraint in blueprint.constraints:
                self.stats.by_constraint.setdefault(constraint.name, 0)
            self.blueprint, self.standing, self.monitors = blueprint, standing, monitors
            blueprint.spaces.names.parameters.in_force = blueprint.parameters

    def is_busy_here(self) -> bool:
        """Return whether this thread is in the middle of a decision or an outcome."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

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

    def write(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call a method of the log."""
        try:
            method(*arguments)
        except AuditError as error:
            self._survive(error)

    def _refuse_or_warn(self, inputs: Case | Batch, decided: Any, commit: bool) -> None:
        """Raise if a row is refused. No row is then executed, so only the refusals are recorded."""
        refused = [] if self.blueprint.shadow else _refusals(decided)
        if not refused:
            for error in [decided.error] if type(inputs) is Case else decided._errors.values():
                self._warn_of(error)
            return
        if commit:
            if self.log is not None:
                self._log(self.log, inputs, decided, decided.status == _REFUSED)
            for decision in refused:
                self.stats.add(decision)
        first, where = refused[0].error, ""
        assert first is not None
        if isinstance(decided, Decisions):
            others = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
            where = f"row {decided._refused()[0]}{others}: "
        refusal = first.reworded(f"{where}{first}")
        refusal.decision = decided
        raise refusal

    def _log(self, log: Log, inputs: Any, decided: Any, chosen: Any) -> None:
        """Write the decision if it is chosen, or a batch's rows that are."""
        try:
            if type(inputs) is not Case:
                if len(index := chosen.nonzero()[0]):
                    log.decisions(inputs, decided, index)
            elif chosen:
                log.decision(inputs, decided)
        except AuditError as error:
            error.decision = decided
            self._survive(error)

    def _survive(self, error: AuditError) -> None:
        """Only shadow mode outlives a failure of the log."""
        if not self.blueprint.shadow:
            raise error
        self._log_failure = self._log_failure or error
        self._warn_once("audit", str(error))

    def _doubt_if_interrupted(self, inputs: Case | Batch, error: BaseException) -> None:
        """An error that is not ours, such as `KeyboardInterrupt`, may have cut an update short."""
        followed = self.monitors.committers or self.monitors.observers
        if followed and not isinstance(error, ShieldError | ShieldWarning):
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


def _refusals(decided: Decision | Decisions) -> list[Decision]:
    if isinstance(decided, Decision):
        return [decided] if decided.status == _REFUSED else []
    return decided._rows(index) if len(index := decided._refused()) else []
