"""The options of `Transitions.from_table`, checked before anything is read."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from shieldkit.errors import InvalidInput, suggest
from shieldkit.spaces import action_set
from shieldkit.spaces.layout import Space
from shieldkit.spaces.numbers import show

_SINGLE = ("episode", "reward", "terminated", "truncated")


@dataclass
class Options:
    """Which columns hold what, and how to read them. `Transitions.from_table` explains each."""

    observation: Any
    action: Any
    episode: Any = None
    time: Any = None
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    next_observation: Any = None
    observation_space: Space | None = None
    action_space: Space | None = None
    decimal: str = "."
    thousands: str | None = None
    encoding: str = "utf-8-sig"
    states: Any = None
    sentinels: Any = None
    time_format: str | None = None
    timezone: str | None = None
    step_seconds: Any = None
    jitter: float | None = None
    resample: Any = None
    max_gap: Any = None
    max_left_out: float = 0.5

    def __post_init__(self) -> None:
        # A row that holds its own outcome is a whole step, whenever the next one comes.
        self.finds_time = self.time is None and not _listed(self.next_observation)
        self._check_columns()
        self._check_cells()
        self._check_times()
        if self.action_space is not None:
            action_set(self.action_space)  # raises for a space that no shield takes
        _require_share("max_left_out", self.max_left_out, 1)

    @property
    def columns(self) -> list[Any]:
        """Every column that is named, once each."""
        single = [name for key in _SINGLE if (name := getattr(self, key)) is not None]
        groups = (*self.observation, *self.action, *self.next_observation, *single, *self.time)
        return list(dict.fromkeys(groups))

    def require_time(self) -> None:
        """Raise if an option needs the times, and their column is neither named nor found."""
        for key in ("time_format", "timezone", "jitter", "resample"):
            if getattr(self, key) is not None and not self.time:
                raise InvalidInput(f"{key} needs the column of times; name it with time")

    def _check_columns(self) -> None:
        for key in ("observation", "action", "next_observation", "time"):
            setattr(self, key, _listed(getattr(self, key)))
        if not (self.observation and self.action):
            raise InvalidInput("name at least one observation column and one action column")
        if self.next_observation and len(self.next_observation) != len(self.observation):
            raise InvalidInput("next_observation must name as many columns as observation")
        if len(self.time) > 2:
            raise InvalidInput("time must name one column, or two: the date and the time of day")
        for key in _SINGLE:
            if (name := getattr(self, key)) is not None and _listed(name) != [name]:
                raise InvalidInput(f"{key} must name one column; received {show(name)}")

    def _check_cells(self) -> None:
        if self.decimal not in (".", ","):
            raise InvalidInput(f"decimal must be '.' or ','; received {show(self.decimal)}")
        if self.thousands not in (None, *".,' ") or self.thousands == self.decimal:
            raise InvalidInput(
                "thousands must be a comma, a point, an apostrophe or a space, and not the decimal "
                f"mark; received {show(self.thousands)}"
            )
        try:
            codecs.lookup(self.encoding)
        except (LookupError, TypeError):
            raise InvalidInput(
                f"unknown encoding {show(self.encoding)}; give one such as 'cp1252' or 'utf-16'"
            ) from None
        if self.sentinels is not None:
            self.sentinels = _listed(self.sentinels)
            if not all(map(_is_number, self.sentinels)):
                raise InvalidInput(f"sentinels must be numbers; received {show(self.sentinels)}")
        self.states = {} if self.states is None else self.states
        example = "as in {'mode': ['OFF', 'HEAT', 'COOL']} or {'fan': {'OFF': 0, 'FULL': 100}}"
        if not isinstance(self.states, Mapping) or not all(map(_are_states, self.states.values())):
            raise InvalidInput(f"states must be given {example}; received {show(self.states)}")
        for name in self.states:
            if name not in self.columns:
                hint = suggest(str(name), map(str, self.columns))
                raise InvalidInput(f"states names {name!r}, which is not a column in use; {hint}")

    def _check_times(self) -> None:
        for key in ("step_seconds", "resample", "max_gap"):
            if (given := getattr(self, key)) is not None:
                setattr(self, key, _seconds(key, given))
        if self.time_format is not None and "%" not in str(self.time_format):
            raise InvalidInput(
                f"time_format must be like '%d.%m.%Y %H:%M'; received {show(self.time_format)}"
            )
        if self.timezone is not None:
            try:
                ZoneInfo(self.timezone)
            except (LookupError, ValueError, TypeError, OSError):
                raise InvalidInput(
                    f"unknown timezone {show(self.timezone)}; give one such as 'Europe/Berlin'"
                ) from None
        if self.jitter is not None:
            _require_share("jitter", self.jitter, 0.5)
        if self.resample is None:
            if self.max_gap is not None:
                raise InvalidInput("max_gap applies only with resample")
            return
        for key in ("next_observation", "terminated", "truncated", "step_seconds", "jitter"):
            if getattr(self, key) not in (None, []):
                raise InvalidInput(f"resample makes steps of its own, so leave out {key}")


def _listed(names: Any) -> list[Any]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(names)
    return [] if names is None else [names]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _are_states(states: Any) -> bool:
    if isinstance(states, Mapping):
        return bool(states) and all(map(_is_number, states.values()))
    return isinstance(states, list | tuple) and 0 < len(set(map(str, states))) == len(states)


def _require_share(key: str, value: Any, most: float) -> None:
    if not (_is_number(value) and 0 <= value <= most):
        raise InvalidInput(f"{key} must be a share from 0 to {most}; received {show(value)}")


def _seconds(key: str, given: Any) -> float:
    seconds = given
    if isinstance(given, str | timedelta | np.timedelta64):
        try:  # pandas would take a bare number for nanoseconds
            bare = isinstance(given, str) and given.strip()[-1:].isdigit() and ":" not in given
            seconds = float(str(given)) if bare else pd.Timedelta(given).total_seconds()
        except ValueError:
            seconds = None
    if not (_is_number(seconds) and seconds > 0):
        raise InvalidInput(
            f"{key} must be seconds above 0, or a duration like '15 min'; received {show(given)}"
        )
    return float(seconds)
