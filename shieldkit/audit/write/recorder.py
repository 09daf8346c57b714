"""Turns a shield's decisions into audit records."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from shieldkit.audit.encoding import STATUSES, Record
from shieldkit.audit.observations import ObservationWriter
from shieldkit.audit.options import Audit
from shieldkit.audit.write.header import describe_shield
from shieldkit.audit.write.run import Run, now
from shieldkit.audit.write.sinks import open_sink
from shieldkit.constraint import offers
from shieldkit.decision import Decision, Decisions, Status
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.pipeline.release import Gate

_DETAILS = attrgetter("details")
_CORRECTED = int(Status.CORRECTED)
_FEW = 2  # records, which cost less made one by one than by columns
_REMEMBERED = 2**16  # explanations


class Recorder:
    """Writes one shield's records. Every method but `reset` raises `AuditError` if it cannot."""

    def __init__(
        self, audit: Any, parts: Parts, gate: Gate, env: Any, metadata: Mapping[str, Any] | None
    ) -> None:
        audit = audit if isinstance(audit, Audit) else Audit(audit)
        self.every_step = audit.every_step
        repeats = _explanations_repeat(parts)
        self._details = audit.details
        self._known_details: dict[tuple[int, int], Any] | None = {} if repeats else None
        self._clock = parts.clock
        self._shadow = gate.shadow
        self._observations = ObservationWriter(parts.observations.space, audit)
        header = {"every_step": audit.every_step} | describe_shield(parts, gate, env, metadata)
        self._run = Run(open_sink(audit), parts.clock, header, [])
        weakref.finalize(self, self._run.abandon)

    def start(self) -> None:
        self._run.write([])

    def decision(self, case: Case, decision: Decision) -> None:
        """Log a decision that is about to be committed, or was refused."""
        self._run.write([self._single(case, decision)])
        if decision.action is None:  # the clock will not count it
            offsets = self._run.offsets
            offsets[case.row] = offsets.get(case.row, 0) + 1

    def decisions(self, batch: Batch, decisions: Decisions) -> None:
        """Log a batch that is about to be committed, in one write."""
        logged = np.arange(len(decisions)) if self.every_step else decisions.status.nonzero()[0]
        if len(logged) <= _FEW:
            if rows := logged.tolist():
                self._run.write([self._single(batch.case(i), decisions[i]) for i in rows])
        else:
            self._run.write(self._batched(batch, decisions, logged))

    def outcome(self, rows: Array | int, next_observation: Any, reward: Any, done: Any) -> None:
        """Log what constraints were told of the last decision, so that a replay can tell them."""
        dtype = self._observations.dtype(next_observation)
        if isinstance(rows, int):
            told = [(rows, self._observations.shrunk(next_observation), reward, done)]
        else:
            after = self._observed(next_observation, np.arange(len(rows)))
            told = list(zip(rows.tolist(), after, reward.tolist(), done.tolist(), strict=True))
        keys, more = ("next_observation", "reward", "done"), {"dtype": dtype} if dtype else {}
        self._run.write(
            self._event("outcome", row, dict(zip(keys, fields, strict=True), **more))
            for row, *fields in told
        )

    def event(self, name: str, row: int, fields: Mapping[str, Any]) -> None:
        """Log something about the environment's last committed step."""
        record = self._event(name, row, fields)
        for key in record.keys() & {"observation", "next_observation"}:
            record[key] = self._observations.shrunk(record[key])
        self._run.write([record])

    def reset(self, rows: Array, seeded: bool) -> None:
        """Note that these environments' episodes end. Call it before the clock is reset."""
        self._run.reset(rows, seeded)

    def close(self) -> None:
        self._run.close()

    def _single(self, case: Case, decision: Decision) -> Record:
        run, clock, row, status = self._run, self._clock, case.row, decision.status
        costs, reasons = {}, []
        for index, cost in enumerate(decision._costs):
            if cost is not None:
                costs[name := decision._names[index]] = cost
                if not cost <= 0:
                    reasons.append({"constraint": name, "cost": cost})
        run.logged.add(row)
        episode, step = clock.position(row)
        observation, proposed, executed = case.observation, decision.proposal, decision.action
        record = {
            "event": "intervention" if status else "step",
            "time": now(),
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
            "scores": decision._scores or {},
            "multipliers": decision._multipliers or {},
        }
        if case.draw is not None or clock.drawn:
            record["draw"] = clock.draw(row) if case.draw is None else case.draw
        if decision._details and self._details:
            self._add_details(record, _DETAILS, decision)
        if type(observation) is not int:
            self._observations.enter(record)
        if decision.error is not None:
            record["error"] = str(decision.error)
        if self._shadow:
            record["would_execute"] = decision.would_execute
        if case.values is not None:
            record["values"] = case.values
        if case.metric is not None:
            record["metric"] = case.metric
        if case.mask is not None:
            record["mask"] = case.mask
        return record

    def _batched(self, batch: Batch, decisions: Decisions, logged: Array) -> Iterator[Record]:
        """As `_single` for the rows `logged`, turning each array into a list only once.

        A record is written out before the next is made, or the garbage collector would take over.
        """
        run, clock, rows = self._run, self._clock, batch.rows.take(logged)
        time, names, alone = now(), list(decisions.costs), decisions._alone
        explain = decisions._details if self._details else None
        dtype = self._observations.dtype(batch.observations)
        optional = {
            "would_execute": decisions.would_execute,
            "values": batch.values,
            "metric": batch.metric,
            "mask": batch.masks,
        }
        extras = [(k, _rows(array, logged)) for k, array in optional.items() if array is not None]
        extras += [("draw", clock.draws(rows).tolist())] if clock.drawn else []
        extras += [("dtype", [dtype] * len(rows))] if dtype else []
        envs, observations = rows.tolist(), self._observed(batch.observations, logged)
        run.logged.update(envs)
        episodes, steps = (array.tolist() for array in clock.positions(rows))
        statuses, proposals, actions = (
            _rows(array, logged)
            for array in (decisions.status, decisions.proposal, decisions.action)
        )
        costs, scores, multipliers = (
            _rows(table, logged)
            for table in (decisions.costs, decisions.scores, decisions.multipliers)
        )
        for at, index in enumerate(logged.tolist()):
            if index in alone or statuses[at] > _CORRECTED:
                yield self._single(batch.case(index), decisions[index])
                continue
            row, status, cost, reasons = envs[at], statuses[at], costs[at], []
            for name in names:
                if not cost[name] <= 0:
                    reasons.append({"constraint": name, "cost": cost[name]})
            record = {
                "event": "intervention" if status else "step",
                "time": time,
                "run": run.id,
                "env": row,
                "episode": episodes[at],
                "step": steps[at],
                "decision": clock.tick[row] + run.offsets.get(row, 0),
                "status": STATUSES[status],
                "observation": observations[at],
                "proposed": proposals[at],
                "executed": actions[at],
                "reasons": reasons,
                "costs": cost,
                "scores": scores[at] if status else {},
                "multipliers": multipliers[at] if status else {},
            }
            for key, column in extras:
                record[key] = column[at]
            if explain and status:
                self._add_details(record, explain, index)
            yield record

    def _observed(self, observations: Any, index: Array) -> list[Any]:
        if not self._observations.shrinks:
            return _rows(observations, index)
        return [self._observations.shrunk(trees.row(observations, at)) for at in index.tolist()]

    def _add_details(self, record: Record, explain: Callable[[Any], Any], subject: Any) -> None:
        known = self._known_details
        if known is None or record["status"] != "corrected":
            details = explain(subject)
        elif (details := known.get(key := (record["observation"], record["proposed"]))) is None:
            if len(known) == _REMEMBERED:
                known.clear()
            details = known[key] = explain(subject)
        if details:
            record["details"] = details

    def _event(self, name: str, row: int, fields: Mapping[str, Any]) -> Record:
        run = self._run
        run.logged.add(row)
        episode, step = self._clock.position(row)
        place = {"env": row, "episode": episode, "step": step - 1, "decision": run.count(row) - 1}
        record = run.record(name, place)
        record.update((key, value) for key, value in fields.items() if key not in record)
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


def _explanations_repeat(parts: Parts) -> bool:
    """Return whether the same state and action always get the same words, and come up again."""
    explaining = [check for check in parts.checks if offers(check.constraint, "explain")]
    return all(check.constraint.static and check.states is None for check in explaining) and all(
        isinstance(side.space, spaces.Discrete) for side in (parts.observations, parts.actions)
    )
