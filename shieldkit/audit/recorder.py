"""Turns a shield's decisions into audit records."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit.audit.encoding import describe_space, plain
from shieldkit.audit.options import Audit
from shieldkit.audit.sinks import AppendedFile, logger_for, open_sink
from shieldkit.decision import Decision, Decisions
from shieldkit.errors import AuditError
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.pipeline.release import Gate

FORMAT = 1


class Recorder:
    """Writes one shield's records. Every method raises `AuditError` if it cannot.

    A *run* is one shield in one process: a copy in a worker begins its own, with a start record.
    """

    def __init__(
        self, audit: Any, parts: Parts, gate: Gate, env: Any, metadata: Mapping[str, Any] | None
    ) -> None:
        audit = audit if isinstance(audit, Audit) else Audit(audit)
        self.every_step = audit.every_step
        self._clock = parts.clock
        self._shadow = gate.shadow
        self._sink = open_sink(audit.to)
        self._header = _header(parts, gate, env, metadata) | {"every_step": audit.every_step}
        self._logger: Any = None
        self._process: int | None = None
        self._run = ""

    def start(self) -> None:
        self._logger = logger_for(self._sink)
        self._run = uuid.uuid4().hex[:12]
        self._emit("start", {"format": FORMAT, **self._header})
        self._process = os.getpid()

    def decision(self, case: Case, decision: Decision) -> None:
        """Log a decision that is about to be committed, or was refused."""
        episode, step = self._clock.position(case.row)
        record = {
            "env": case.row,
            "episode": episode,
            "step": step,
            "observation": case.observation,
            "proposed": decision.proposal,
            "executed": decision.action,
            "status": decision.status.name.lower(),
            "reasons": [{"constraint": name, "cost": cost} for name, cost in decision.reasons],
            "costs": decision.costs,
            "details": decision.details,
            "scores": decision.scores,
            "multipliers": decision.multipliers,
            "draw": self._clock.draw(case.row) if case.draw is None else case.draw,
        }
        optional = {"values": case.values, "metric": case.metric, "mask": case.mask}
        record |= {key: value for key, value in optional.items() if value is not None}
        if self._shadow:
            record["would_execute"] = decision.would_execute
        if decision.error is not None:
            record["error"] = str(decision.error)
        self._write("intervention" if decision.status else "step", record)

    def decisions(self, batch: Batch, decisions: Decisions) -> None:
        logged = np.arange(len(decisions)) if self.every_step else np.flatnonzero(decisions.status)
        for index in logged.tolist():
            self.decision(batch.case(index), decisions[index])

    def outcome(self, rows: Array | int, next_observation: Any, reward: Any, done: Any) -> None:
        """Log what constraints were told of the last decision, so that a replay can tell them."""
        fields = {"next_observation": next_observation, "reward": reward, "done": done}
        if isinstance(rows, int):
            self.event("outcome", rows, fields)
        else:
            for index, row in enumerate(rows.tolist()):
                self.event("outcome", row, trees.row(fields, index))

    def event(self, name: str, row: int, fields: Mapping[str, Any]) -> None:
        """Log something about the environment's last committed step."""
        episode, step = self._clock.position(row)
        self._write(name, {"env": row, "episode": episode, "step": step - 1, **fields})

    def close(self) -> None:
        if isinstance(self._sink, AppendedFile):
            self._sink.close()

    def _write(self, event: str, record: dict[str, Any]) -> None:
        if self._process != os.getpid():
            self.start()
        self._emit(event, record)

    def _emit(self, event: str, record: dict[str, Any]) -> None:
        try:
            now = datetime.now(UTC).isoformat()
            self._logger.warning(event, time=now, run=self._run, **plain(record))
        except Exception as error:
            where = getattr(self._sink, "path", "its logger")
            raise AuditError(f"cannot write the audit log to {where}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_logger": None, "_process": None}


def _header(parts: Parts, gate: Gate, env: Any, metadata: Any) -> dict[str, Any]:
    fallback = gate.faults.fallback and gate.faults.fallback.declared
    return {
        "env_id": getattr(getattr(env, "spec", None), "id", None),
        "seed": parts.clock.seed,
        "config": {
            "constraints": [
                {
                    "name": check.name,
                    "class": type(check.constraint).__name__,
                    "stateful": check.states is not None,
                }
                for check in parts.checks
            ],
            "projector": parts.projector.name,
            "scorers": [scorer.name for scorer in parts.scorers],
            "fallback": getattr(fallback, "__name__", "a callable")
            if callable(fallback)
            else fallback,
            "shadow": gate.shadow,
        },
        "observation_space": describe_space(parts.observations.space),
        "action_space": describe_space(parts.actions.space),
        "versions": {name: version(name) for name in ("shieldkit", "gymnasium", "numpy")},
        "metadata": plain(metadata or {}),
    }
