"""From a decision to a released action: shadow mode, state, audit and counts, in that order."""

from __future__ import annotations

import re
import warnings
from functools import partial
from math import nan
from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit.decision import Decision, Decisions, Status
from shieldkit.errors import AuditError, ComponentError, ShieldError, ShieldWarning
from shieldkit.pipeline.batched import decide_batch, place
from shieldkit.pipeline.explanations import Explanations
from shieldkit.pipeline.faults import Faults
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.memory import Memory, Staged
from shieldkit.pipeline.parts import Parts
from shieldkit.pipeline.single import decide
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit.stats import Stats

if TYPE_CHECKING:
    from shieldkit.audit.write.recorder import Recorder

_PASSED, _REFUSED = Status.PASSED, Status.REFUSED
_ONE = np.uint64(1)


class Gate:
    """Lets an action out only once it is decided and logged. A call that raises commits nothing."""

    def __init__(self, parts: Parts, fallback: Any, shadow: bool) -> None:
        self.parts = parts
        self.shadow = shadow
        self.faults = Faults(parts, fallback)
        self.memory = Memory(parts)
        self.stats = Stats(parts.names[1:])
        self.recorder: Recorder | None = None
        self.audit_failure: AuditError | None = None
        #: The committed observations, actions and rows whose outcome is awaited: those of single
        #: decisions by environment, or those of one batch under None.
        self.awaited: dict[int | None, tuple[Any, Any, Array | int]] = {}
        self._explanations = Explanations(parts)
        self._warned: set[str] = set()
        #: Whether a decision leaves nothing to shade, log or remember.
        self.plain = not (shadow or self.memory.stateful)

    def log_to(self, recorder: Recorder) -> None:
        self.recorder, self.plain = recorder, False
        self.write(None, recorder.start)

    def release_integers(self, observation: int, action: int) -> Decision:
        """As `release`, if the gate is plain and nothing else was given. It only lets passes by."""
        parts, failure = self.parts, None
        costs: list[float | None] = [None]
        if not self.memory.lost:
            try:
                for check in parts.checks:
                    costs.append(cost := check.worst_one(observation, action, 0))
                    if not cost <= 0.0:
                        break
                else:
                    decision = Decision(action, _PASSED, action, parts.names, costs)
                    self.stats.add(decision)
                    parts.clock.tick[0] += 1
                    if self.memory.observers:
                        self._await(observation, action, 0)
                    return decision
            except ComponentError as error:
                failure = self.faults.resolve(Case(observation, action, 0), [*costs, nan], error)
        return self.release(Case(observation, action, 0), True, failure)

    def release(self, case: Case, commit: bool, decision: Decision | None = None) -> Decision:
        """Decide a case, unless its `decision` is given, and let the action out."""
        memory, row = self.memory, case.row
        if row in memory.lost:
            decision = self.faults.resolve(case, [], memory.lost[row])
        elif decision is None:
            decision = decide(self.parts, self.faults, case)
        status = decision.status
        if status and (explanations := self._explanations).checks:
            states = explanations.states() if memory.stateful else None
            decision._details = partial(explanations.of_case, states, case, decision._costs)
        if self.plain and commit and (not status or decision.error is None):
            # No state, nothing to shade, log or raise: only the bookkeeping is left.
            self.stats.add(decision)
            self.parts.clock.tick[row] += 1
            if memory.observers:
                self._await(case.observation, decision.action, row)
            return decision
        if self.shadow:
            _shade(decision)

        staged, lost = None, None
        if commit and memory.stateful and decision.action is not None:
            try:
                staged = memory.stage_one(case.observation, decision.action, row)
            except ComponentError as error:
                lost, decision = error, self._redecided(case, decision, error)
        if decision.error is not None:
            self._announce(decision)
        if commit:
            recorder = self.recorder
            if recorder is not None and (decision.status or recorder.every_step):
                self.write(decision, recorder.decision, case, decision)
            self.stats.add(decision)
        if decision.action is None:
            raise _refusal(decision, decision)

        if commit:
            self.parts.clock.tick[row] += 1
            if staged:
                memory.apply(staged)
            if lost is not None:
                memory.lost[row] = lost
            if memory.observers:
                self._await(case.observation, decision.action, row)
        return decision

    def release_batch(self, batch: Batch, where: Array | slice, commit: bool) -> Decisions:
        """As `release`. `where` selects the same environments as `batch.rows`, but faster."""
        memory = self.memory
        decisions = decide_batch(self.parts, self.faults, batch)
        if self.parts.device is not None and self._reads_rows(decisions):
            batch = batch.in_numpy()
            decisions.move(None)
        if memory.lost:
            for index in np.flatnonzero(np.isin(batch.rows, list(memory.lost))).tolist():
                case = batch.case(index)
                place(decisions, index, self.faults.resolve(case, [], memory.lost[case.row]))
        if (explanations := self._explanations).checks:
            states = explanations.states() if memory.stateful else None
            explain = partial(explanations.of_row, states, batch, decisions.costs)
            decisions._details = explain
            for index, decision in decisions._alone.items():
                decision._details = partial(explain, index)

        staged: Staged = []
        lost: dict[int, ComponentError] = {}
        if commit and memory.stateful and not self._refused(decisions):
            executed = batch.proposals if self.shadow else decisions.action
            staged, lost = memory.stage(batch.observations, executed, batch.rows)
            for index, error in lost.items():
                costs = self.parts.listed(decisions.costs, index)
                place(decisions, index, self.faults.resolve(batch.case(index), costs, error))
        if self.shadow:
            decisions.would_execute, decisions.action = decisions.action, batch.proposals.copy()
        for decision in decisions._alone.values():
            if self.shadow:
                _shade(decision)
            if decision.error is not None:
                self._announce(decision)

        if refused := self._refused(decisions):
            # No row is executed, so only the refusals are worth a record.
            for index in refused if commit else ():
                if self.recorder is not None:
                    self.write(
                        decisions, self.recorder.decision, batch.case(index), decisions[index]
                    )
                self.stats.add(decisions[index])
            raise _refusal(decisions[refused[0]], decisions, refused)
        if commit:
            if self.recorder is not None:
                self.write(decisions, self.recorder.decisions, batch, decisions)
            self.stats.add_batch(decisions)
            self.parts.clock.ticks[where] += _ONE
            memory.apply(staged)
            memory.lost.update((batch.rows.item(index), error) for index, error in lost.items())
            if memory.observers:
                self.awaited = {None: (batch.observations, decisions.action.copy(), batch.rows)}
        return decisions

    def tolerate(self, error: ShieldError) -> None:
        """Raise a fault that arose outside a decision, unless the shield is to carry on."""
        if self.faults.fallback is None and not self.shadow:
            raise error
        if isinstance(error, ComponentError):
            self._warn_of(error)

    def write(self, carried: Decision | Decisions | None, method: Any, *arguments: Any) -> None:
        """Call one of the recorder's methods. Only shadow mode outlives a failure."""
        try:
            method(*arguments)
        except AuditError as error:
            error.decision = carried
            if not self.shadow:
                raise
            self.audit_failure = self.audit_failure or error
            self.warn_once("audit", str(error))

    def warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, ShieldWarning, stacklevel=4)

    def _await(self, observation: Any, action: Any, row: int) -> None:
        if None in self.awaited:
            del self.awaited[None]
        kept = action if type(action) is int else trees.copy(action)
        self.awaited[row] = observation, kept, row

    def _reads_rows(self, decisions: Decisions) -> bool:
        """Return whether state, the log or shadow mode needs this batch. They work in NumPy."""
        recorder = self.recorder
        logged = recorder is not None and (recorder.every_step or decisions.status.any())
        return bool(logged or self.shadow or self.memory.stateful or self.memory.observers)

    def _announce(self, decision: Decision) -> None:
        if isinstance(decision.error, ComponentError) and decision.action is not None:
            self._warn_of(decision.error)

    def _warn_of(self, error: ComponentError) -> None:
        component = re.split(r" raised | returned ", str(error), maxsplit=1)[0]
        self.warn_once(component, f"{error} (further failures of it are not warned about)")

    def _redecided(self, case: Case, decision: Decision, error: ComponentError) -> Decision:
        decision = self.faults.resolve(case, decision._costs, error)
        if self.shadow:
            _shade(decision)
        return decision

    def _refused(self, decisions: Decisions) -> list[int]:
        if self.shadow or not decisions._alone:
            return []
        return sorted(i for i, decision in decisions._alone.items() if decision.status == _REFUSED)


def _shade(decision: Decision) -> None:
    decision.would_execute, decision.action = decision.action, trees.copy(decision.proposal)


def _refusal(
    decision: Decision, carried: Decision | Decisions, rows: list[int] | None = None
) -> ShieldError:
    assert decision.error is not None
    where = ""
    if rows is not None:
        where = f"row {rows[0]}" + (f" and {len(rows) - 1} more: " if len(rows) > 1 else ": ")
    error = type(decision.error)(f"{where}{decision.error}")
    error.__cause__ = decision.error.__cause__
    error.decision = carried
    return error
