"""One shield's time in one process: its start record, its count of decisions, and its end."""

from __future__ import annotations

import os
import threading
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from time import time_ns
from typing import Any

from shieldkit.audit.chain import Head, Key
from shieldkit.audit.encoding import FORMAT, Record
from shieldkit.audit.write.sealing import Chain
from shieldkit.audit.write.sinks import FileSink, Sink
from shieldkit.errors import AuditError
from shieldkit.kernel.clock import Clock
from shieldkit.spaces.trees import Array

_RUNS: weakref.WeakSet[Run] = weakref.WeakSet()
# How often one write follows its file to a new one before it gives up.
_MOST_MOVES = 100


_second = 0, ""  # the microsecond at which the latest second began, and its text


def now() -> str:
    """Return the time as the log has it: always with its fraction, as pandas wants one format."""
    global _second
    time, (began, pattern) = time_ns() // 1000, _second
    if not 0 <= time - began < 1_000_000:
        began = time - time % 1_000_000
        pattern = f"{datetime.fromtimestamp(began // 1_000_000, UTC):%Y-%m-%dT%H:%M:%S}.%06d+00:00"
        _second = began, pattern
    return pattern % (time - began)


class Run:
    """Writes records, preceded by whatever a reader needs to make sense of them.

    A copy, by pickling or by a fork, is a new run that counts from zero.

    Attributes:
        header: What its start records say of the shield.
        offsets: By environment, its decisions in this run minus the clock's ticks.
        logged: The environments whose current episode has a record.
    """

    _ready: bool  # whether records can go straight out
    _ended_at: list[int] | None  # the counts in the latest end record

    def __init__(
        self, sink: Sink, clock: Clock, header: Record, key: Key | None, ticks: list[int]
    ) -> None:
        self._sink = sink
        self.clock = clock
        self.header = header
        self._key = key
        self._begin(ticks)
        _RUNS.add(self)

    @property
    def head(self) -> Head | None:
        """The last record that is known to be in the log."""
        with self._lock:
            hashes = self._chain.hashes
            seq = self._chain.next - len(hashes)
            return Head(self.id, seq, hashes[0].decode()) if hashes[0] else None

    def write(self, records: Iterable[Record]) -> None:
        # The gate's lock does not cover the end record that is written at exit.
        with self._lock:
            try:
                if self._ready:
                    self._ready = False
                    if (again := self._sink.write(records, self._chain)) is None:
                        self._ready = True
                        return
                    records, self._introduced = again, False
                self._deliver(records)
            except BaseException as error:
                self._ready = self._introduced = False
                if isinstance(error, Exception):
                    raise self._failure(error) from error
                raise

    def reset(self, rows: Array, seeded: bool) -> None:
        """Note that episodes are about to end. Their records go out with the next write."""
        if self.logged:
            for row in sorted(self.logged.intersection(rows.tolist())):
                episode, steps = self.clock.position(row)
                if steps:  # else the episode goes on, under the same number
                    self.logged.remove(row)
                    place = {"env": row, "episode": episode, "steps": steps}
                    self._queued.append(self.record("episode", place, decision=self.count(row)))
                    self._ready = False
        if seeded:  # the ticks are about to start over
            self.offsets.update({row: self.count(row) for row in rows.tolist()})

    def count(self, row: int) -> int:
        """Return how many decisions this environment has had."""
        return self.clock.tick[row] + self.offsets.get(row, 0)

    def counts(self) -> list[int]:
        return [self.count(row) for row in range(self.clock.size)]

    def follow(self, clock: Clock) -> None:
        counts = dict(enumerate(self.counts()))
        clock.grow(len(counts))
        self.offsets = {row: counts.get(row, 0) - clock.tick[row] for row in range(clock.size)}
        self.clock, self.header = clock, self.header | {"seed": clock.seed}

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
                if isinstance(self._sink, FileSink):
                    self._ready = self._introduced = False
                self._sink.close()
            except OSError as error:
                raise self._failure(error) from error

    def abandon(self) -> None:
        """As `close`, for a shield that is collected or left at exit, where nobody can be told."""
        sink = self._sink
        # This may interrupt any code at all, so it stays away from a logger and its locks.
        if isinstance(sink, FileSink) and self._lock.acquire(timeout=1):
            try:
                with suppress(AuditError, OSError):
                    sink.file.close_with(self.close)
            finally:
                self._ready = self._introduced = False
                self._lock.release()

    def _begin(self, ticks: list[int]) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.offsets = {row: -count for row, count in enumerate(ticks) if count}
        self.logged: set[int] = set()
        self._lock = threading.RLock()
        self._chain = Chain(self._key)
        self._queued: list[Record] = []
        self._started = False
        self._introduced = False  # whether the open file has this run's start record
        self._ready = False
        self._admitted: bytes | None = None  # the hash of the latest start record with `failed`
        self._ended_at = None

    def _deliver(self, records: Iterable[Record]) -> None:
        """Write records after those that are owed, in as many files as it takes."""
        queued, self._queued = self._queued, []
        owed: Iterable[Record] = chain(queued, records)
        try:
            for _ in range(_MOST_MOVES):
                if len(self._chain.hashes) > 1:
                    self._introduced = self._admit_failure()
                    continue
                first = [] if self._introduced else [self._start(self._sink.open())]
                again = self._sink.write(chain(first, owed), self._chain)
                self._introduced = self._ready = again is None
                if again is None:
                    self._started = True
                    return
                owed = [record for record in again if record["event"] != "start"]
            raise OSError(f"it was moved {_MOST_MOVES} times during one write")
        except BaseException:
            self._queued = queued  # a reader takes no harm from an episode that ends twice
            raise

    def _admit_failure(self) -> bool:
        """Write a start record that lists the records in doubt. Return whether it arrived.

        It goes alone and is sealed once, so that the list does not grow while the disk stays full.
        """
        hashes, sink = self._chain.hashes, self._sink
        sink.open()
        if self._admitted != hashes[-1]:
            sink.hold(self._start(None) | {"failed": True}, self._chain)
            self._admitted = hashes[-1]
        if arrived := sink.send_held():
            self._chain.confirm()
        return arrived

    def _start(self, last: Head | None) -> Record:
        fields: Record = {"format": FORMAT, "process": os.getpid()}
        if self._started:
            fields["decisions"] = self.counts()
        if self._chain.next:
            fields["previous"] = [digest.decode() for digest in self._chain.hashes]
        if last is not None and last.run != self.id:
            fields["follows"] = str(last)
        return self.record("start", fields | self.header)

    def _ending(self) -> list[Record]:
        counts = self.counts()
        if counts == self._ended_at or not (self._started or any(counts)):
            return []
        return [self.record("end", {"decisions": counts})]

    def _failure(self, error: Exception) -> AuditError:
        why = getattr(error, "strerror", None) or error
        return AuditError(f"cannot write the audit log to {self._sink}: {why}")

    def _forked(self) -> None:
        # The inherited file shares its position with the parent's, so the child opens its own.
        if isinstance(self._sink, FileSink):
            with suppress(OSError):
                self._sink.file.close(sync=False)
        self._begin(self.clock.ticks.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._sink, self.clock, self.header, self._key, self.clock.ticks.tolist())


def _after_fork() -> None:
    for run in _RUNS:
        run._forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
