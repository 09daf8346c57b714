"""Turns a shield's decisions into audit records."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
from numpy import ndarray

from shieldkit.audit.chain import KEYS, read_key
from shieldkit.audit.encoding import STATUSES, Record, plain
from shieldkit.audit.observations import ObservationWriter
from shieldkit.audit.options import Audit
from shieldkit.audit.write.header import describe_names, describe_setup, describe_shield
from shieldkit.audit.write.run import Run, now
from shieldkit.audit.write.sinks import FileSink, open_sink
from shieldkit.deadline import COUNTDOWN, Countdown
from shieldkit.decision import Decision, Status
from shieldkit.errors import AuditError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.clock import Clock
from shieldkit.kernel.explanations import can_explain, explain
from shieldkit.kernel.inputs import Case
from shieldkit.kernel.monitors import Report
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

_FALLBACK = Status.FALLBACK
_NOTHING: Record = {}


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
        self._describe(blueprint)
        self._clock = clock
        self._refusals: dict[int, tuple[int, int]] = {}  # by row, a tick and how many it had
        self._shadow = blueprint.shadow
        self._observations = ObservationWriter(blueprint.spaces.observations.space, audit)
        header = describe_shield(blueprint, clock.seed, env, metadata)
        header = {"every_step": audit.every_step} | header
        header |= {key: running[key] for key in ("deadline", "history") if running[key]}
        key = read_key(audit.key_file, audit.key_env)
        self._run = Run(sink, clock, header, key, [])
        weakref.finalize(self, self._run.abandon)

    @property
    def head(self) -> str | None:
        head = self._run.head
        return None if head is None else str(head)

    def start(self) -> None:
        self._run.write([])

    def decisions(self, rows: Sequence[tuple[Case, Decision]]) -> None:
        """Log, in one write, decisions that are about to be committed or were refused."""
        run, time = self._run, now()
        if self._deadline is not None and (countdown := COUNTDOWN.get()) is not None:
            self._hurry(rows, countdown)
        if len(rows) == 1:
            case, decision = rows[0]
            run.write((self._decision(case, decision, time),))
        else:  # each is encoded before the next is made, or the garbage collector would take over
            cases, decided = zip(*rows, strict=True)
            if self._clock.drawn and cases[0].draw is None:  # far quicker than one by one
                draws = self._clock.draws(np.array([case.row for case in cases]))
                for case, draw in zip(cases, draws.tolist(), strict=True):
                    case.draw = draw
            run.write(map(self._decision, cases, decided, repeat(time)))
        for case, decision in rows:
            if decision.action is None:  # the clock will not count it
                tick = self._clock.tick[case.row]
                at, count = self._refusals.get(case.row, (tick, 0))
                self._refusals[case.row] = tick, 1 + (count if at == tick else 0)
                run.offsets[case.row] = run.offsets.get(case.row, 0) + 1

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

    def _describe(self, blueprint: Blueprint, news: Record | None = None) -> None:
        if news:
            self._run.header = self._run.header | news
        self._blueprint = blueprint
        self._details = self.options.details and can_explain(blueprint)
        # Nothing bounds the time of other people's code.
        self._quick = {
            c.name
            for c in blueprint.constraints
            if getattr(c.explain, "__module__", "shieldkit.").startswith("shieldkit.")
        }

    def _hurry(self, rows: Sequence[tuple[Case, Decision]], countdown: Countdown) -> None:
        """Mark late decisions. Their words are left to whoever reads the `Decision` itself."""
        self._countdown = countdown
        if countdown.is_late():
            countdown.logged += len(rows)
            for _, decision in rows:
                decision.late = True

    def _words(self, case: Case, decision: Decision) -> dict[str, str]:
        """Under a deadline, return only quick explanations, and only with time to spare."""
        assert self._deadline is not None
        if decision.late or self._countdown.left() < self._deadline / 2:
            return {}
        costs = {name: cost for name, cost in decision.costs.items() if name in self._quick}
        return explain(self._blueprint, case, costs)

    def _decision(self, case: Case, decision: Decision, time: str) -> Record:
        """Build a decision's record. Nothing else does."""
        run, clock, row, status = self._run, self._clock, case.row, decision.status
        costs, reasons = decision.costs, []
        for name, cost in costs.items():
            if not cost <= 0.0:
                reasons.append({"constraint": name, "cost": cost})
        run.logged.add(row)
        episode, step = clock.position(row)
        observation, proposed, executed = case.observation, decision.proposal, decision.action
        space = case.spaces.actions
        if space.mixed:
            proposed, executed = plain((space.value_one(proposed), space.value_one(executed)))
        given = decision.__dict__  # asking for a table that is not there would make one
        record = {
            "event": "intervention" if status else "step",
            "time": time,
            "run": run.id,
            "env": row,
            "episode": episode,
            "step": step,
            "decision": clock.tick[row] + run.offsets.get(row, 0),
            "status": STATUSES[status],
            "observation": observation,
            "proposed": proposed.tolist() if type(proposed) is ndarray else proposed,
            "executed": executed.tolist() if type(executed) is ndarray else executed,
            "reasons": reasons,
            "costs": costs,
            "scores": given.get("scores", _NOTHING),
            "multipliers": given.get("multipliers", _NOTHING),
        }
        if case.draw is not None or clock.drawn:
            record["draw"] = clock.draw(row) if case.draw is None else case.draw
        timed = self._deadline is not None
        if self._details and status:
            details = self._words(case, decision) if timed else decision.details
            if details:
                record["details"] = details
        if timed and decision.late:
            record["late"] = True
        if type(observation) is not int:
            self._observations.enter(record)
        if decision.error is not None:
            # Naming a conflict takes a search, which a fallback must not wait for.
            record["error"] = decision.error.brief if status is _FALLBACK else str(decision.error)
        if status > 1 and not (timed and status is _FALLBACK) and (broken := decision.broken):
            record["broken"] = broken
        if self._shadow:
            chosen = decision.would_execute
            record["would_execute"] = plain(space.value_one(chosen)) if space.mixed else chosen
        if case.values is not None:
            record["values"] = case.values
        if case.metric is not None:
            record["metric"] = case.metric
        if case.mask is not None:
            record["mask"] = case.mask
        return record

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
        for key in record.keys() & {"observation", "next_observation"}:
            record[key] = self._observations.shrunk(record[key])
        return record

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        weakref.finalize(self, self._run.abandon)
