"""What the report keeps of each record: a few numbers, a sample of actions, and the worst."""

from __future__ import annotations

import math
import random
from array import array
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson

from shieldkit.audit.encoding import Record
from shieldkit.audit.page.positions import Plane, plane_for
from shieldkit.audit.read.log import Log
from shieldkit.audit.read.phrases import verdict

#: How many events each table lists.
LISTED = 12
#: The series of real violations. Those of constraints count up from 0.
VIOLATIONS = -1
NO_REASON = "(no constraint)"
_SAMPLED_NUMBERS = 200_000
_MOST_SAMPLED = 20_000
_MOST_PAIRS = 100_000
_SEVERITY = {"passed": 0, "corrected": 1, "relaxed": 2, "fallback": 3, "refused": 4}


@dataclass
class Event:
    """A record, where it is, and how often the same thing happened."""

    record: Record
    file: str
    line: int
    times: int = 1


class Samples:
    """Takes the interventions, violations and model errors that a `Tally` selected.

    Places and actions are taken from the runs that share the first one's spaces.

    Attributes:
        times, decisions, series, xs, ys: One number for each intervention and violation.
        names: The series of each constraint. An intervention belongs to its first reason.
        pairs: How often each single discrete action was replaced by each other.
        sample: A uniform sample of (proposed, released) pairs of other actions.
        replaced: How many pairs that sample was drawn from.
        foreign: The records of runs with other spaces.
    """

    def __init__(self, log: Log, x: str | None, y: str | None) -> None:
        self._log = log
        self._asked = x, y
        self.start: Record | None = None
        self.plane: Plane | None = None
        self.times, self.decisions, self.xs, self.ys = (array("d") for _ in range(4))
        self.series = array("i")
        self.names: dict[str, int] = {}
        self.pairs: Counter[tuple[int, int]] = Counter()
        self.sample: list[tuple[Any, Any]] = []
        self.replaced = self.foreign = 0
        self.faults: list[Event] = []
        self._worst: dict[tuple[Any, ...], Event] = {}
        self._floor: tuple[int, float] = (0, 0.0)
        self._alike: dict[str, bool] = {}
        self._capacity = 0
        self._random = random.Random(0)

    def add(self, record: Record) -> None:
        event = record["event"]
        if event != "intervention" and len(self.faults) < LISTED:
            self.faults.append(Event(record, self._log.file.name, self._log.line))
        if event == "model_error":
            return
        alike = self._alike.get(record["run"])
        if alike is None:
            alike = self._alike[record["run"]] = self._is_alike(record["run"])
        try:
            self.times.append(datetime.fromisoformat(record["time"]).timestamp())
        except (ValueError, OverflowError):
            self.times.append(math.nan)
        self.decisions.append(record["decision"])
        assert self.plane is not None
        self.xs.append(self.plane.x.read(record) if alike else math.nan)
        self.ys.append(self.plane.y.read(record) if alike else math.nan)
        self.foreign += not alike
        if event == "violation":
            self.series.append(VIOLATIONS)
            return
        reasons = record["reasons"]
        name = reasons[0]["constraint"] if reasons else NO_REASON
        self.series.append(self.names.setdefault(name, len(self.names)))
        self._rank(record)
        if alike and (released := verdict(record)) is not None:
            self._pair(record["proposed"], released)

    def worst(self) -> list[Event]:
        """Return refusals, fallbacks, relaxed steps and corrections, each by their highest cost."""
        keys = sorted(self._worst, key=lambda key: (key[0], self._worst[key].times), reverse=True)
        return [self._worst[key] for key in keys]

    def _is_alike(self, run: str) -> bool:
        start = self._log.starts.get(run)
        if self.plane is None:
            self.start, self.plane = start, plane_for(start, *self._asked)
        if start is None or self.start is None:
            return start is self.start
        return all(start[key] == self.start[key] for key in ("observation_space", "action_space"))

    def _rank(self, record: Record) -> None:
        highest = 0.0
        for reason in record["reasons"]:
            if not (cost := float(reason["cost"])) <= highest:
                highest = math.inf if cost != cost else cost
        rank = _SEVERITY[record["status"]], highest
        if rank < self._floor:
            return
        key = rank, orjson.dumps([record["observation"], record["proposed"]])
        if key in self._worst:
            self._worst[key].times += 1
        elif rank > self._floor:
            if len(self._worst) == LISTED:
                del self._worst[min(reversed(self._worst), key=lambda key: key[0])]
            self._worst[key] = Event(record, self._log.file.name, self._log.line)
            if len(self._worst) == LISTED:
                self._floor = min(key[0] for key in self._worst)

    def _pair(self, proposed: Any, released: Any) -> None:
        if type(released) is int:
            pair = proposed, released
            if type(proposed) is int and (len(self.pairs) < _MOST_PAIRS or pair in self.pairs):
                self.pairs[pair] += 1
            return
        if not self._capacity:
            size = orjson.dumps(released).count(b",") + 1
            self._capacity = max(20, min(_MOST_SAMPLED, _SAMPLED_NUMBERS // size))
        self.replaced += 1
        if len(self.sample) < self._capacity:
            self.sample.append((proposed, released))
        elif (slot := int(self._random.random() * self.replaced)) < self._capacity:
            self.sample[slot] = proposed, released
