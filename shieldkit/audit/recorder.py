"""Turns a shield's decisions into audit records."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache
from importlib.metadata import version
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from shieldkit.audit.encoding import STATUSES, describe_space, plain
from shieldkit.audit.observations import ObservationWriter
from shieldkit.audit.options import Audit
from shieldkit.audit.run import Run, now
from shieldkit.audit.sinks import Record, open_sink
from shieldkit.constraint import offers
from shieldkit.decision import Decision, Decisions
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.pipeline.release import Gate


class Recorder:
    """Writes one shield's records. Every method but `reset` raises `AuditError` if it cannot."""

    def __init__(
        self, audit: Any, parts: Parts, gate: Gate, env: Any, metadata: Mapping[str, Any] | None
    ) -> None:
        audit = audit if isinstance(audit, Audit) else Audit(audit)
        self.every_step = audit.every_step
        self._details = audit.details
        self._clock = parts.clock
        self._shadow = gate.shadow
        self._observations = ObservationWriter(parts.observations.space, audit)
        header = {"every_step": audit.every_step} | _header(parts, gate, env, metadata)
        self._run = Run(open_sink(audit), parts.clock, header, [])
        weakref.finalize(self, self._run.abandon)

    def start(self) -> None:
        self._run.write([])

    def decision(self, case: Case, decision: Decision) -> None:
        """Log a decision that is about to be committed, or was refused."""
        self._run.write([self._single(now(), case, decision)])
        if decision.action is None:  # the clock will not count it
            offsets = self._run.offsets
            offsets[case.row] = offsets.get(case.row, 0) + 1

    def decisions(self, batch: Batch, decisions: Decisions) -> None:
        """Log a batch that is about to be committed, in one write."""
        logged = np.arange(len(decisions)) if self.every_step else decisions.status.nonzero()[0]
        if not len(logged):
            return
        time, indices = now(), logged.tolist()
        records = self._batched(time, batch, decisions, logged)
        explain = decisions._details if self._details else None
        if explain or decisions._alone:
            for at, index in enumerate(indices):
                if index in decisions._alone:
                    records[at] = self._single(time, batch.case(index), decisions[index])
                elif explain and records[at]["reasons"] and (details := explain(index)):
                    records[at]["details"] = details
        self._run.write(records)

    def outcome(self, rows: Array | int, next_observation: Any, reward: Any, done: Any) -> None:
        """Log what constraints were told of the last decision, so that a replay can tell them."""
        fields = {"next_observation": next_observation, "reward": reward, "done": done}
        dtype = self._observations.dtype(next_observation)
        more = {"dtype": dtype} if dtype else {}
        if isinstance(rows, int):
            self.event("outcome", rows, fields | more)
        elif len(rows):
            each = zip(rows.tolist(), _rows(fields, np.arange(len(rows))), strict=True)
            self._run.write([self._event("outcome", row, one | more) for row, one in each])

    def event(self, name: str, row: int, fields: Mapping[str, Any]) -> None:
        """Log something about the environment's last committed step."""
        self._run.write([self._event(name, row, fields)])

    def reset(self, rows: Array, seeded: bool) -> None:
        """Note that these environments' episodes end. Call it before the clock is reset."""
        self._run.reset(rows, seeded)

    def close(self) -> None:
        self._run.close()

    def _single(self, time: datetime, case: Case, decision: Decision) -> Record:
        row = case.row
        record = self._record(
            time,
            row,
            case.observation,
            decision.proposal,
            decision.action,
            decision.status,
            decision._names,
            decision._costs,
            self._clock.draw(row) if case.draw is None else case.draw,
        )
        if decision.status:
            record["scores"] = decision._scores or {}
            record["multipliers"] = decision._multipliers or {}
            if self._details and decision._details and (details := decision.details):
                record["details"] = details
            if decision.error is not None:
                record["error"] = str(decision.error)
        if self._shadow:
            record["would_execute"] = decision.would_execute
        if dtype := self._observations.dtype(case.observation):
            record["dtype"] = dtype
        if case.values is not None:
            record["values"] = case.values
        if case.metric is not None:
            record["metric"] = case.metric
        if case.mask is not None:
            record["mask"] = case.mask
        return record

    def _batched(
        self, time: datetime, batch: Batch, decisions: Decisions, logged: Array
    ) -> list[Record]:
        """As `_single` for the rows `logged`, turning each array into a list only once."""
        rows = batch.rows.take(logged)
        if self._observations.shrinks:
            observations = [trees.row(batch.observations, index) for index in logged.tolist()]
        else:
            observations = _rows(batch.observations, logged)
        draws = self._clock.draws(rows) if batch.draws is None else batch.draws[logged]
        columns: list[Iterable[Any]] = [
            repeat(time),
            rows.tolist(),
            observations,
            _rows(decisions.proposal, logged),
            _rows(decisions.action, logged),
            _rows(decisions.status, logged),
            repeat(list(decisions.costs)),
            _rows(tuple(decisions.costs.values()), logged),
            draws.tolist(),
        ]
        records = list(map(self._record, *columns))
        scores, multipliers = _rows(decisions.scores, logged), _rows(decisions.multipliers, logged)
        for record, score, multiplier in zip(records, scores, multipliers, strict=True):
            if record["event"] != "step":
                record["scores"], record["multipliers"] = score, multiplier
        optional = {
            "would_execute": decisions.would_execute,
            "values": batch.values,
            "metric": batch.metric,
            "mask": batch.masks,
        }
        for key, array in optional.items():
            if array is not None:
                for record, value in zip(records, _rows(array, logged), strict=True):
                    record[key] = value
        if dtype := self._observations.dtype(batch.observations):
            for record in records:
                record["dtype"] = dtype
        return records

    def _record(
        self,
        time: datetime,
        row: int,
        observation: Any,
        proposed: Any,
        executed: Any,
        status: int,
        names: Sequence[str],
        listed: Sequence[float | None],
        draw: float,
    ) -> Record:
        costs, reasons = {}, []
        for index, cost in enumerate(listed):
            if cost is not None:
                costs[names[index]] = cost
                if not cost <= 0:
                    reasons.append({"constraint": names[index], "cost": cost})
        run = self._run
        run.logged.add(row)
        episode, step = self._clock.position(row)
        if self._observations.shrinks:
            observation = self._observations.shrunk(observation)
        return {
            "event": "intervention" if status else "step",
            "time": time,
            "run": run.id,
            "env": row,
            "episode": episode,
            "step": step,
            "decision": run.count(row),
            "status": STATUSES[status],
            "observation": observation,
            "proposed": proposed,
            "executed": executed,
            "reasons": reasons,
            "costs": costs,
            "draw": draw,
        }

    def _event(self, name: str, row: int, fields: Mapping[str, Any]) -> Record:
        run = self._run
        run.logged.add(row)
        episode, step = self._clock.position(row)
        place = {"env": row, "episode": episode, "step": step - 1, "decision": run.count(row) - 1}
        record = run.record(name, place)
        record.update((key, value) for key, value in fields.items() if key not in record)
        for key in ("observation", "next_observation"):
            if key in record:
                record[key] = self._observations.shrunk(record[key])
        return record

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        weakref.finalize(self, self._run.abandon)


def _rows(batch: Any, index: Array) -> list[Any]:
    """Return these rows of a nested batch, each as plain dicts, tuples and lists."""
    if type(batch) is np.ndarray:
        listed: list[Any] = batch.take(index, axis=0).tolist()
        return listed
    if not batch:
        return [batch] * len(index)
    if type(batch) is tuple:
        return list(zip(*[_rows(part, index) for part in batch], strict=True))
    rows: list[dict[Any, Any]] = [{} for _ in range(len(index))]
    for key, part in batch.items():
        for row, value in zip(rows, _rows(part, index), strict=True):
            row[key] = value
    return rows


def _header(parts: Parts, gate: Gate, env: Any, metadata: Any) -> Record:
    fallback = gate.faults.fallback and gate.faults.fallback.declared
    if callable(fallback):
        fallback = getattr(fallback, "__name__", "a callable")
    constraints = [
        {
            "name": check.name,
            "class": type(check.constraint).__name__,
            "stateful": check.states is not None,
            "observes": offers(check.constraint, "observe"),
        }
        for check in parts.checks
    ]
    header = {
        "env_id": getattr(getattr(env, "spec", None), "id", None),
        "seed": parts.clock.seed,
        "config": {
            "constraints": constraints,
            "projector": parts.projector.name,
            "scorers": [scorer.name for scorer in parts.scorers],
            "fallback": fallback,
            "shadow": gate.shadow,
        },
        "observation_space": describe_space(parts.observations.space),
        "action_space": describe_space(parts.actions.space),
        "grid": _grid(env, parts.observations.space),
        "versions": _versions(),
        "metadata": metadata or {},
    }
    described: Record = plain(header)
    return described


def _grid(env: Any, space: spaces.Space[Any]) -> tuple[int, ...] | None:
    """Return the rows and columns, if the environment's states are the cells of a grid."""
    inner = getattr(env, "unwrapped", None)
    inner = getattr(getattr(inner, "envs", [inner])[0], "unwrapped", None)
    shape: Any = getattr(inner, "shape", (getattr(inner, "nrow", 0), getattr(inner, "ncol", 0)))
    fits = isinstance(space, spaces.Discrete) and np.shape(shape) == (2,)
    return tuple(shape) if fits and np.prod(shape) == getattr(space, "n", None) else None


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("shieldkit", "gymnasium", "numpy")}
