"""Keeping what was traced up to date with functions that read values that change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from shieldkit.tracing.reports import Compilation

T = TypeVar("T")

#: Tracing is given up after this many retraces in a row that last fewer than `LONG_LIFE` uses.
MAX_RETRACES = 3
LONG_LIFE = 1000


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
_CHANGING = Stop("its trace kept disagreeing with it, as when it reads a value that keeps changing")


class Upkeep(Generic[T]):
    """Builds something from traces when it is first asked for, and again once it is stale.

    Args:
        functions: The parts that the functions play, for the reports.
        build: Returns what is built, or raises `Untraceable`.
        off: Why nothing is to be traced, if so.

    Attributes:
        built: What `current` last returned, unless it has been discarded.
    """

    def __init__(self, functions: Sequence[str], build: Callable[[], T], off: Stop | None) -> None:
        self._functions, self._build = functions, build
        self._stops = dict.fromkeys(functions, off) if off else {}
        self._off = off is not None
        self.built: T | None = None
        self._uses = self._retraces = 0

    def current(self) -> T | None:
        if self.built is None and not (self._off or self._stops):
            try:
                self.built, self._uses = self._build(), 0
            except Untraceable as error:
                self._stops = error.stops
        self._uses += 1
        return self.built

    def discard(self) -> None:
        """Drop what was built, as it has disagreed with the real functions."""
        if self.built is not None:
            self.built = None
            self._retraces = 1 + self._retraces * (self._uses < LONG_LIFE)
            if self._retraces > MAX_RETRACES:
                self._stops = dict.fromkeys(self._functions, _CHANGING)

    def reports(self, constraint: str, defines: bool) -> list[Compilation]:
        if self.current() is not None:
            return [Compilation(constraint, part, True, defines) for part in self._functions]
        waiting = Stop(f"it could be, but only together with its {' and '.join(self._stops)}")
        return [
            Compilation(constraint, part, False, False, *self._stops.get(part, waiting))
            for part in self._functions
        ]
