"""Keeping what was traced up to date with functions that read values that change."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from shieldkit.tracing.readings import Readings
from shieldkit.tracing.reports import Compilation

T = TypeVar("T")

#: Tracing is given up after this many retraces in a row that last fewer than `LONG_LIFE` uses.
MAX_RETRACES = 3
LONG_LIFE = 1000
_MOST_HARMLESS = 32


class Stop(NamedTuple):
    """Why a function has no trace, and at which `file:line`."""

    reason: str
    line: str | None = None


class Untraceable(Exception):
    """Holds the `Stop` of each function that has one, by its part in the constraint."""

    def __init__(self, stops: dict[str, Stop]) -> None:
        super().__init__(stops)
        self.stops = stops


TURNED_OFF = Stop("it has trace=False")
DISCRETE = Stop("on discrete actions a graph is of use only as the definition, with static=True")
_CHANGING = Stop("it kept parting from its trace, as when it reads a value that keeps changing")


class Upkeep(Generic[T]):
    """Builds something from traces when it is first asked for, and again once it is stale.

    Args:
        functions: The parts that the functions play, for the reports.
        build: Passes the readings to `trace`. Returns what is built, or raises `Untraceable`.
        off: Why nothing is to be traced, if so.

    Attributes:
        built: What `current` last returned, unless it has been discarded.
    """

    def __init__(
        self, functions: Sequence[str], build: Callable[[Readings], T], off: Stop | None
    ) -> None:
        self._functions, self._build = functions, build
        self._stops = dict.fromkeys(functions, off) if off else {}
        self._off = off is not None
        self.built: T | None = None
        self._readings: Readings | None = None
        self._harmless: set[Hashable] = set()
        self._uses = self._retraces = 0

    def __getstate__(self) -> dict[str, Any]:
        # Readings point into this process's modules, so a copy takes its own when it needs them.
        return self.__dict__ | {"_readings": None, "_harmless": set()}

    def current(self) -> T | None:
        """Return what is built, which may be stale, or None if nothing can be."""
        if self.built is None and not (self._off or self._stops):
            self._uses = 0
            self._rebuild()
        self._uses += 1
        return self.built

    def fresh(self) -> T | None:
        """As `current`, but trace again first if a value that the functions read has changed."""
        if self.built is None:
            return self.current()
        if (before := self._readings) is None:
            self._rebuild()
        elif changed := before.changed():
            kept = self.built
            self._rebuild()
            same = self._readings is not None and self._readings.fingerprint == before.fingerprint
            if self._readings is not None and same and len(self._harmless) < _MOST_HARMLESS:
                self._harmless.update(changed)  # such as a count of calls, or a buffer
                self._readings.forget(self._harmless)
                self.built = kept
            else:
                self._count_retrace()
        return self.current()

    def discard(self) -> None:
        """Drop what was built, as it has disagreed with the real functions."""
        if self.built is not None:
            self.built = None
            self._count_retrace()

    def _rebuild(self) -> None:
        self.built, self._readings, readings = None, None, Readings()
        try:
            self.built, self._readings = self._build(readings), readings
        except Untraceable as error:
            self._stops = error.stops
        readings.forget(self._harmless)

    def _count_retrace(self) -> None:
        self._retraces, self._uses = 1 + self._retraces * (self._uses < LONG_LIFE), 0
        if self._retraces > MAX_RETRACES:
            self.built = self._readings = None
            self._stops = dict.fromkeys(self._functions, _CHANGING)

    def reports(
        self, constraint: str, defines: bool, inexact: Stop | None = None
    ) -> list[Compilation]:
        if self.current() is not None:
            why = inexact or (None, None)
            return [Compilation(constraint, part, True, defines, *why) for part in self._functions]
        waiting = Stop(f"it could be, but only together with its {' and '.join(self._stops)}")
        return [
            Compilation(constraint, part, False, False, *self._stops.get(part, waiting))
            for part in self._functions
        ]
