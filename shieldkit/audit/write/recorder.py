"""Turns a shield's decisions into audit records."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shieldkit.audit.chain import KEYS, read_key
from shieldkit.audit.encoding import Record, plain
from shieldkit.audit.observations import ObservationWriter
from shieldkit.audit.options import Audit
from shieldkit.audit.redaction import redacted
from shieldkit.audit.write.decisions import DecisionRecords
from shieldkit.audit.write.header import describe_names, describe_setup, describe_shield
from shieldkit.audit.write.run import Run, now
from shieldkit.audit.write.sinks import FileSink, open_sink
from shieldkit.decision import Decision, Decisions
from shieldkit.errors import AuditError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.clock import Clock
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.kernel.monitors import Report
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


class Recorder:
    """Writes one shield's records. Every method but `reset` raises `AuditError` if it cannot."""

    def __init__(
        self,
        audit: Any,
        blueprint: Blueprint,
        clock: Clock,
        env: Any,
        metadata: Mapping[str, Any] | None,
        running: Mapping[str, Any],
    ) -> None:
        audit = audit if isinstance(audit, Audit) else Audit(audit)
        self.every_step, self._deadline = audit.every_step, running["deadline"]
        sink = open_sink(audit)
        self.path = sink.file.path if isinstance(sink, FileSink) else None
        self.options = replace(audit, to=self.path or "a logger")  # which may not pickle
        self._clock = clock
        self._refusals: dict[int, tuple[int, int]] = {}  # by row, a tick and how many it had
        self._shadow = blueprint.shadow
        self._observations = ObservationWriter(blueprint.spaces.observations.space, audit)
        header = describe_shield(blueprint, clock.seed, env, metadata)
        header = {"every_step": audit.every_step} | header
        header |= {key: running[key] for key in ("deadline", "history") if running[key]}
        key = read_key(audit.key_file, audit.key_env)
        self._run = Run(sink, clock, header, key, [])
        self._describe(blueprint, {})
        weakref.finalize(self, self._run.abandon)

    @property
    def head(self) -> str | None:
        head = self._run.head
        return None if head is None else str(head)

    def start(self) -> None:
        self._run.write([])

    def decision(self, case: Case, decision: Decision) -> None:
        """Log a decision that is about to be committed, or was refused."""
        self._run.write((self._records.of_case(case, decision, now()),))
        if decision.action is None:
            self._count_refusal(case.row)

    def decisions(self, batch: Batch, decisions: Decisions, index: Array) -> None:
        """As `decision` for some rows of a batch, in one write."""
        self._run.write(self._records.of_batch(batch, decisions, index, now()))
        if decisions._unverified and not self._shadow:
            for row in batch.row[decisions._refused()].tolist():
                self._count_refusal(row)

    def outcomes(self, rows: Any, followed: tuple[Any, ...], reports: list[Report]) -> None:
        """Log what constraints were told, for a replay to tell them, and what they reported."""
        records = []
        if self.every_step:
            after, reward, done = followed
            more = {"dtype": dtype} if (dtype := self._observations.dtype(after)) else {}
            told: Any = [(rows, *followed)]
            if not isinstance(rows, int):
                told = zip(
                    rows.tolist(), trees.rows(after), reward.tolist(), done.tolist(), strict=True
                )
            for row, *values in told:
                fields = dict(zip(("next_observation", "reward", "done"), values, strict=True))
                records.append(self._event("outcome", row, fields | more))
        for constraint, position, message, covered in reports:
            fields = {"constraint": constraint.name, "message": message, "covered": covered}
            records.append(self._event("model_error", np.ravel(rows).item(position), fields))
        self._run.write(records)

    def event(self, name: str, row: int, fields: Mapping[str, Any]) -> None:
        """Log something about the environment's last committed step."""
        self._run.write([self._event(name, row, fields)])

    def override(self, case: Case) -> None:
        """Log a step that someone else took, before the clock counts it."""
        run, row, space = self._run, case.row, case.spaces.actions
        episode, step = self._clock.position(row)
        place = {"env": row, "episode": episode, "step": step, "decision": run.count(row)}
        executed = plain(space.value_one(case.proposal))
        record = run.record("override", place, observation=case.observation, executed=executed)
        self._observations.enter(record)
        run.logged.add(row)
        run.write([record])

    def update(self, blueprint: Blueprint, metadata: Any, changes: Mapping[str, Any]) -> None:
        """Log an update that is about to take effect. Later start records describe its result."""
        self._change("update", blueprint, describe_setup(blueprint, metadata), {"changes": changes})

    def restored(self, blueprint: Blueprint, fields: Mapping[str, Any]) -> None:
        self._change("restored", blueprint, describe_names(blueprint), fields)

    def note(self, name: str, fields: Mapping[str, Any]) -> None:
        """Log something about the whole shield."""
        self._run.write([self._run.record(name, plain(fields))])

    def counts(self) -> list[int]:
        return self._run.counts()

    def follow(self, clock: Clock) -> None:
        """Go on counting from where the run is, under a clock that was restored."""
        self._clock, self._refusals = clock, {}
        self._run.follow(clock)

    def reset(self, rows: Array, seeded: bool) -> None:
        """Note that these environments' episodes end. Call it before the clock is reset."""
        self._run.reset(rows, seeded)
        for row in rows.tolist() if self._refusals else ():
            self._refusals.pop(row, None)

    def close(self) -> None:
        self._run.close()

    def _change(
        self, event: str, blueprint: Blueprint, setup: Record, fields: Mapping[str, Any]
    ) -> None:
        header = self._run.header
        news = {key: value for key, value in setup.items() if header.get(key) != value}
        try:
            self.note(event, {"decisions": self.counts(), **fields, **news})
        except AuditError:
            if self._shadow:  # where the change is made all the same
                self._describe(blueprint, news)
            raise
        self._describe(blueprint, news)

    def _describe(self, blueprint: Blueprint, news: Record) -> None:
        self._run.header = self._run.header | news
        self._records = DecisionRecords(
            blueprint, self._run, self._observations, self.options.details, self._deadline
        )

    def _count_refusal(self, row: int) -> None:
        """The clock will not count it."""
        run, tick = self._run, self._clock.tick[row]
        at, count = self._refusals.get(row, (tick, 0))
        self._refusals[row] = tick, 1 + (count if at == tick else 0)
        run.offsets[row] = run.offsets.get(row, 0) + 1

    def _event(self, name: str, row: int, fields: Mapping[str, Any]) -> Record:
        run = self._run
        run.logged.add(row)
        episode, step = self._clock.position(row)
        at, refusals = self._refusals.get(row, (0, 0))
        number = run.count(row) - 1 - (refusals if at == self._clock.tick[row] else 0)
        place = {"env": row, "episode": episode, "step": step - 1, "decision": number}
        record = run.record(name, place)
        for key, value in fields.items():
            record.setdefault(f"given_{key}" if key in KEYS else key, value)
        for key in record.keys() & {"error", "message"}:  # which may quote an exception
            record[key] = redacted(record[key])
        for key in record.keys() & {"observation", "next_observation"}:
            record[key] = self._observations.shrunk(record[key])
        return record

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        weakref.finalize(self, self._run.abandon)
