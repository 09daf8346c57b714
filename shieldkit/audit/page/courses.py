"""One environment's named variables over time, in memory that does not grow with the log."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

import numpy as np

from shieldkit.audit.encoding import Record
from shieldkit.audit.observations import NotWhole
from shieldkit.audit.page.quantities import Limit, Quantities
from shieldkit.audit.read.log import Log
from shieldkit.audit.read.phrases import change, mapping, moment
from shieldkit.audit.read.selection import Selection
from shieldkit.audit.read.steps import MISFITS
from shieldkit.errors import ShieldError
from shieldkit.spaces.trees import Array

#: How many stretches a long course is cut into. Each keeps its extremes, so no peak is lost.
BINS = 500
#: The most updates that are marked and listed, the latest ones.
MOST_UPDATES = 40
_AT_ONCE, _MOST_STAGES = 4096, 2000
_STEPS = ("step", "intervention", "override")


class Course:
    """Follows the first selected environment, through the runs that were restored from its own.

    A point is a step's number, then the least and the greatest value as executed, and the same
    for the proposals where the shield stepped in.

    Attributes:
        points: By quantity, [n, 5].
        stages: The step from which each set of limits was in force.
        marks: The step of each update, restart and override, its kind, and its words.
        updates: The records of the latest updates and restarts, of all runs.
        others: Whether the log has steps of other environments or runs too.
    """

    def __init__(self, log: Log, selection: Selection) -> None:
        self._log, self._selection = log, selection
        self.quantities: Quantities | None = None
        self.first: Record | None = None
        self.points: dict[str, Array] = {}
        self.stages: list[tuple[int, list[Limit]]] = []
        self.marks: deque[tuple[int, str, str]] = deque(maxlen=MOST_UPDATES)
        self.updates: deque[Record] = deque(maxlen=MOST_UPDATES)
        self.others = False
        self.end = self._offset = 0
        self._run, self._env = "", 0
        self._setup: Record | None = None
        self._waiting: list[tuple[int, Record]] = []

    def add(self, record: Record) -> None:
        event = record["event"]
        if event in _STEPS and self._selection.covers(record):
            if self.first is None:
                self._begin(record)
            if (record["run"], record["env"]) != (self._run, self._env):
                self.others = True
            elif self.quantities is not None:
                self._add_step(self._offset + record["decision"], record)
        elif event in ("update", "restored") and self._selection.spans(record):
            self.updates.append(record)
            count = sum(record["decisions"][self._env : self._env + 1])
            if event == "restored" and record.get("from") == self._run:
                self._run, self._offset = record["run"], self.end - count
            if record["run"] == self._run:
                self.end = self._offset + count
                self.marks.append(
                    (self.end, "update", f"{moment(record['time'])}: {change(record)}")
                )
        elif event in ("saved", "end") and record["run"] == self._run:
            with suppress(KeyError):
                self.end = self._offset + sum(record["decisions"][self._env : self._env + 1])

    def finish(self) -> None:
        self._flush()
        self.points = {name: _binned(points) for name, points in self.points.items()}

    def _begin(self, record: Record) -> None:
        self.first, self._run, self._env = record, record["run"], record["env"]
        start = self._log.starts.get(self._run, {})
        if {"observation", "action"} & mapping(start.get("names")).keys():
            with suppress(ShieldError, NotWhole, *MISFITS):  # it has spaces that cannot be drawn
                self.quantities = Quantities(start)

    def _add_step(self, step: int, record: Record) -> None:
        assert self.quantities is not None
        if (setup := self._log.setups.get(self._run)) is not self._setup and setup is not None:
            self._flush()
            self._setup, limits = setup, []
            with suppress(ShieldError, *MISFITS):  # its record was edited
                limits = self.quantities.follow(setup)
            if not self.stages or self.stages[-1][1] != limits:
                self.stages.append((min(step, self.end) if self.stages else step, limits))
            if len(self.stages) > _MOST_STAGES:  # far more than there are pixels
                del self.stages[1:-1:2]
        if record["event"] == "override":
            self.marks.append((step, "override", f"{moment(record['time'])}: someone else acted"))
        self._waiting.append((step, record))
        self.end = step + 1
        if len(self._waiting) == _AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, quantities = self._waiting, [], self.quantities
        if not waiting or quantities is None:
            return
        steps = np.array([step for step, _ in waiting], float)
        blocked = np.flatnonzero([record["event"] == "intervention" for _, record in waiting])
        cases = [(record, "executed") for _, record in waiting]
        cases += [(waiting[at][1], "proposed") for at in blocked]
        rows = np.array(
            [quantities.row(r["observation"], r[key], r.get("dtype")) for r, key in cases]
        )
        for name in quantities.titles:
            values, proposed = quantities.values(name, rows), np.full(len(steps), np.nan)
            proposed[blocked] = values[len(steps) :]
            new = np.column_stack([steps, *[values[: len(steps)]] * 2, proposed, proposed])
            points = np.concatenate([self.points.get(name, new[:0]), new])
            self.points[name] = _binned(points, 8 * BINS) if len(points) > 16 * BINS else points


def _binned(points: Array, bins: int = BINS) -> Array:
    if len(points) <= bins:
        return points
    points = points[np.argsort(points[:, 0], kind="stable")]
    edges = np.linspace(points[0, 0], points[-1, 0], bins, endpoint=False)
    firsts = np.unique(np.searchsorted(points[:, 0], edges))
    merges = np.fmin, np.fmin, np.fmax, np.fmin, np.fmax
    return np.column_stack([f.reduceat(c, firsts) for f, c in zip(merges, points.T, strict=True)])
