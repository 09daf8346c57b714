"""The filters that `summary`, `explain` and `report` share."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from shieldkit.audit.encoding import STATUSES, Record, stamp
from shieldkit.audit.read.log import Log
from shieldkit.decision import Status
from shieldkit.errors import InvalidInput, suggest
from shieldkit.spaces.numbers import show


@dataclass(slots=True)
class Selection:
    """Which records count, by the filters that `summary` describes. None lets all through."""

    constraint: str | None = None
    status: Any = None
    env: int | None = None
    episode: int | None = None
    run: str | None = None
    since: Any = None
    until: Any = None

    @classmethod
    def of(cls, filters: dict[str, Any]) -> Selection:
        valid = [field.name for field in fields(cls)]
        for name in filters.keys() - valid:
            raise InvalidInput(f"there is no filter {name!r}; {suggest(name, valid)}")
        return cls(**filters)

    def __post_init__(self) -> None:
        if self.status is not None:
            given = self.status.name if isinstance(self.status, Status) else str(self.status)
            self.status = given.strip().lower()
            if self.status not in STATUSES:
                raise InvalidInput(f"unknown status {given!r}; {suggest(given, STATUSES)}")
        for name in ("env", "episode"):
            if (value := getattr(self, name)) is not None and not hasattr(value, "__index__"):
                raise InvalidInput(f"the filter {name} is a whole number; received {show(value)}")
        self.since, self.until = _stamp(self.since, "since"), _stamp(self.until, "until")

    def given(self) -> dict[str, Any]:
        named = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in named.items() if value is not None}

    def covers(self, record: Record) -> bool:
        """Return whether the record lies in the chosen environment, episode and time."""
        return (
            (self.env is None or record["env"] == self.env)
            and (self.episode is None or record["episode"] == self.episode)
            and self.spans(record)
        )

    def spans(self, record: Record) -> bool:
        """Return whether the record lies in the chosen time."""
        time = record["time"]
        return (self.since is None or time >= self.since) and (
            self.until is None or time < self.until
        )

    def matches(self, record: Record) -> bool:
        """Return whether a decision has the chosen status and constraint."""
        return (self.status is None or record["status"] == self.status) and (
            self.constraint is None
            or any(reason["constraint"] == self.constraint for reason in record["reasons"])
        )

    def require_known(self, log: Log, seen: Iterable[str] = ()) -> None:
        """Raise if the constraint is misspelt, which would pass for one that never blocked."""
        known = {*seen, *log.constraints, "bounds", "action_mask"}
        if self.constraint is not None and self.constraint not in known:
            hint = suggest(self.constraint, known)
            raise InvalidInput(f"{log} has no constraint {self.constraint!r}; {hint}")


def _stamp(time: Any, name: str) -> str | None:
    try:
        return None if time is None else stamp(time)
    except (ValueError, OverflowError):
        raise InvalidInput(
            f"{name} must be a time such as 2026-03-01 or 2026-03-01T14:30; received {show(time)}"
        ) from None
