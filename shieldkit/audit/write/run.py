"""One shield's time in one process: its start record, its count of decisions, and its end."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from time import time_ns
from typing import Any

from shieldkit.audit.encoding import FORMAT, Record
from shieldkit.audit.write.sinks import FileSink, Sink
from shieldkit.errors import AuditError
from shieldkit.kernel.clock import Clock
from shieldkit.spaces.trees import Array

_RUNS: weakref.WeakSet[Run] = weakref.WeakSet()


def now() -> str:
    """Return the time as the log has it: always with its fraction, as pandas wants one format."""
    digits = str(time_ns()).zfill(10)
    return f"{_second(digits[:-9])}.{digits[-9:-3]}+00:00"


@lru_cache(1)
def _second(digits: str) -> str:
    return f"{datetime.fromtimestamp(int(digits), UTC):%Y-%m-%dT%H:%M:%S}"


class Run:
    """Writes records, preceded by whatever a reader needs to make sense of them.

    A copy, by pickling or by a fork, is a new run that counts from zero.

    Attributes:
        offsets: By environment, its decisions in this run minus the clock's ticks.
        logged: The environments whose current episode has a record.
    """

    _ended_at: list[int] | None  # the counts in the latest end record

    def __init__(self, sink: Sink, clock: Clock, header: Record, ticks: list[int]) -> None:
        self._sink = sink
        self._clock = clock
        self._header = header
        self._begin(ticks)
        _RUNS.add(self)

    def write(self, records: Iterable[Record]) -> None:
        try:
            if self._sink.prepare():
                self._introduced = False
            if self._introduced and not self._queued:
                self._sink.write(records)
            else:
                self._deliver(records)
        except Exception as error:
            raise self._failure(error) from error

    def reset(self, rows: Array, seeded: bool) -> None:
        """Note that episodes are about to end. Their records go out with the next write."""
        if self.logged:
            for row in sorted(self.logged.intersection(rows.tolist())):
                episode, steps = self._clock.position(row)
                if steps:  # else the episode goes on, under the same number
                    self.logged.remove(row)
                    place = {"env": row, "episode": episode, "steps": steps}
                    self._queued.append(self.record("episode", place, decision=self.count(row)))
        if seeded:  # the ticks are about to start over
            self.offsets.update({row: self.count(row) for row in rows.tolist()})

    def count(self, row: int) -> int:
        """Return how many decisions this environment has had."""
        return self._clock.tick[row] + self.offsets.get(row, 0)

    def record(self, event: str, fields: Record, **more: Any) -> Record:
        return {"event": event, "time": now(), "run": self.id, **fields, **more}

    def close(self) -> None:
        """Write the final counts. A shield that is used again carries on with the same run."""
        try:
            if ending := self._ending():
                self.write(ending)
                self._ended_at = ending[0]["decisions"]
        finally:
            try:
                self._sink.close()
            except OSError as error:
                raise self._failure(error) from error

    def abandon(self) -> None:
        """As `close`, for a shield that is collected or left at exit, where nobody can be told."""
        sink = self._sink
        # This may interrupt any code at all, so it takes no lock: neither a logger's nor a file's.
        if isinstance(sink, FileSink):
            with suppress(OSError):
                if (ending := self._ending()) and (sink.file.is_open or sink.file.path.is_file()):
                    if not sink.file.is_open:
                        sink.file.open()
                    self._deliver(ending)
                sink.close()

    def _begin(self, ticks: list[int]) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.offsets = {row: -count for row, count in enumerate(ticks) if count}
        self.logged: set[int] = set()
        self._queued: list[Record] = []
        self._started = self._introduced = False
        self._ended_at = None

    def _deliver(self, records: Iterable[Record]) -> None:
        first = []
        if not self._introduced:
            continued = {"decisions": self._counts()} if self._started else {}
            fields = {"format": FORMAT, "process": os.getpid(), **continued, **self._header}
            first = [self.record("start", fields)]
        self._sink.write(chain(first, self._queued, records))
        self._started = self._introduced = True
        self._queued = []

    def _counts(self) -> list[int]:
        return [self.count(row) for row in range(self._clock.size)]

    def _ending(self) -> list[Record]:
        counts = self._counts()
        if counts == self._ended_at or not (self._started or any(counts)):
            return []
        return [self.record("end", {"decisions": counts})]

    def _failure(self, error: Exception) -> AuditError:
        why = getattr(error, "strerror", None) or error
        return AuditError(f"cannot write the audit log to {self._sink}: {why}")

    def _forked(self) -> None:
        # The inherited file shares its position with the parent's, so the child opens its own.
        with suppress(OSError):
            self._sink.close()
        self._begin(self._clock.ticks.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._sink, self._clock, self._header, self._clock.ticks.tolist())


def _after_fork() -> None:
    for run in _RUNS:
        run._forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
