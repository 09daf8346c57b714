"""Counts and rates, in one pass and in memory that does not grow with the number of records."""

from __future__ import annotations

import heapq
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shieldkit.audit.encoding import STATUSES, Record
from shieldkit.audit.read.log import Damage, Log, Progress
from shieldkit.audit.read.phrases import harms_in
from shieldkit.audit.read.selection import Selection
from shieldkit.audit.read.sources import Source
from shieldkit.errors import InvalidInput
from shieldkit.stats import count_harms

_STEP_EVENTS = frozenset({"intervention", "step", "violation", "model_error", "override", "late"})


@dataclass(frozen=True)
class Summary:
    """What a log holds. A rate is a share of the decisions, and None where those are unknown.

    Attributes:
        decisions: Passes included, logged or not.
        interventions: The proposals that did not pass.
        rate: Their share of the decisions.
        exact: False if a run has not ended, so that it may have had more passes than are counted.
        by_status: The number of decisions with each status.
        by_constraint: For each, its `interventions`, `rate`, `worst_cost` and `model_errors`.
        broken: For each constraint that a relaxed action or a fallback broke: on how many `steps`,
            and its `worst` and `total` violation.
        by_env: For each environment, its `decisions`, `interventions`, `rate` and `violations`.
        by_run: The same for each run.
        by_episode: The same for the episodes with the most violations, and then interventions.
        violations: Steps that the `violation` function flagged.
        by_harm: How often each name was given to one, the most frequent first.
        violations_passed: The violations after a proposal that passed. Any at all mean that the
            constraints miss something.
        model_errors: The outcomes that contradicted a constraint's model.
        late: The decisions that a deadline cut short, or that missed it.
        overrides: The steps in which someone else acted. They do not count as decisions.
        updates: The changes to running shields.
        shadow_runs: How many runs were in shadow mode, where an intervention changes nothing.
        first: The time of the earliest record that was counted.
        last: The time of the latest.
        files: The files that were read.
        damage: The lines that could not be read.
        chain: The `status` of a `Verification` without a key, such as `"broken"`.
        notes: What limits these figures, in words.
    """

    decisions: int | None
    interventions: int
    rate: float | None
    exact: bool
    by_status: dict[str, int | None]
    by_constraint: dict[str, dict[str, Any]]
    broken: dict[str, dict[str, Any]]
    by_env: list[dict[str, Any]]
    by_run: list[dict[str, Any]]
    by_episode: list[dict[str, Any]]
    violations: int
    by_harm: dict[str, int]
    violations_passed: int
    model_errors: int
    late: int
    overrides: int
    updates: int
    shadow_runs: int
    first: str | None
    last: str | None
    files: list[str]
    damage: Damage
    chain: str
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` prints it."""
        return asdict(self)


def summary(
    log: Source, *, top: int | None = 10, progress: Progress | None = None, **filters: Any
) -> Summary:
    """Count a log's decisions by constraint, status, environment, run and episode.

    Memory does not grow with the number of records. Under the filters `episode`, `since` and
    `until`, a rate is known only if the log has `every_step`.

    Args:
        log: Files, folders or gzip files.
        top: How many episodes to list. None lists all that have a record.
        progress: Called now and then with the fraction that has been read.
        **filters: Any of these:

            - `constraint`: The interventions that this constraint gave a reason for.
            - `status`: `"corrected"`, `"relaxed"`, `"fallback"` or `"refused"`.
            - `env`, `episode`: By number, from 0 within each run.
            - `run`: The start of a run's id, or `"last"`.
            - `since`, `until`: ISO 8601 times, in UTC unless they have an offset.
    """
    selection = Selection.of(filters)
    records = Log(log, selection.run, progress)
    tally = Tally(records, selection, top)
    for record in records:
        tally.add(record)
    return tally.summary()


@dataclass(slots=True)
class _Track:
    """One environment of one run. Its decisions from `begin` up to `end` are in these files."""

    run: str
    env: int
    begin: int = 0
    end: int = 0
    covered: int = 0  # logged decisions that the filters on place and time let through
    interventions: int = 0
    violations: int = 0
    overrides: int = 0  # each takes a number, as a decision does
    blocked: int = -1  # the latest decision that was an intervention
    episode: int | None = None
    episode_begin: int = 0
    before: tuple[int, ...] = (0, 0, 0, 0)  # the four counts as the episode began


class Tally:
    """Takes records one by one, and gives a `Summary` of those that the filters select."""

    def __init__(self, log: Log, selection: Selection, top: int | None) -> None:
        if selection.status == "passed":
            raise InvalidInput(
                "status selects interventions: corrected, relaxed, fallback or refused"
            )
        if top is not None and top < 0:
            raise InvalidInput(f"top must be 0 or more; received {top}")
        self._log = log
        self._selection = selection
        self._top = top
        given = selection.given().keys()
        self._filters_time = bool(given & {"since", "until"})
        self._filters_episode_or_time = self._filters_time or "episode" in given
        self._filters_place_or_time = self._filters_episode_or_time or "env" in given
        self._filters_reason = bool(given & {"constraint", "status"})
        self._runs: dict[str, dict[int, _Track]] = {}
        self._ends: dict[str, Sequence[int]] = {}  # the counts at which each run's tracks closed
        self._by_env: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._by_run: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._statuses = dict.fromkeys(STATUSES[1:], 0)
        self._constraints: dict[str, list[Any]] = {}  # interventions, worst cost
        self._broken: dict[str, dict[str, Any]] = {}
        self._model_errors: Counter[str] = Counter()
        self._violations_passed = self._late = self._overrides = self._updates = 0
        self._harms: Counter[str] = Counter()
        self._episodes: list[tuple[Any, ...]] = []  # a heap of the worst
        self._finished = 0
        self._first, self._last = "~", ""  # after and before any time

    def add(self, record: Record) -> bool:
        """Count a record. Return whether it is a selected intervention or a fault of the model."""
        event = record["event"]
        if event not in _STEP_EVENTS:
            self._add_counts(event, record)
            return False
        try:
            track = self._runs[record["run"]][record["env"]]
        except KeyError:
            track = self._track(record["run"], record["env"])
        decision = record["decision"]
        if record["episode"] != track.episode:
            self._finish_episode(track)
            track.episode, track.episode_begin = record["episode"], decision - record["step"]
        if decision >= track.end:
            track.end = decision + 1
        if event == "intervention":
            track.blocked = decision
            if decision < track.begin:  # its files are out of order
                track.begin = decision
        elif event == "override":
            track.blocked, track.overrides = decision, track.overrides + 1
        if self._filters_place_or_time and not self._selection.covers(record):
            return False
        time = record["time"]
        if time > self._last:
            self._last = time
        if time < self._first:
            self._first = time
        if "late" in record and event != "violation":  # whose fields are the user's
            self._late += 1

        if event == "intervention":
            track.covered += 1
            if self._filters_reason and not self._selection.matches(record):
                return False
            track.interventions += 1
            self._statuses[record["status"]] += 1
            if "broken" in record:
                self._add_broken(record["broken"])
            for reason in record["reasons"]:
                try:
                    counts = self._constraints[reason["constraint"]]
                except KeyError:
                    counts = self._constraints[reason["constraint"]] = [0, 0.0]
                counts[0] += 1
                if (cost := float(reason["cost"])) > counts[1]:
                    counts[1] = cost
        elif event == "step":
            track.covered += 1
            return False
        elif event in ("override", "late"):
            self._overrides += event == "override"
            self._late += record["count"] if event == "late" else 0
            return False
        elif event == "violation":
            track.violations += 1
            count_harms(self._harms, harms_in(record))
            self._violations_passed += track.begin <= decision != track.blocked
        else:
            self._model_errors[record["constraint"]] += 1
        return True

    def summary(self) -> Summary:
        log, selection = self._log, self._selection
        selection.require_known(log, self._constraints)
        open_runs = [run for run in self._runs if not self._log.logs_passes(run)]
        for run in list(self._runs):
            self._close(run)
        without_start = len(self._by_run.keys() - log.starts.keys())
        shadow = sum(bool(start["config"].get("shadow")) for start in log.starts.values())
        total = _row(sum(self._by_run.values(), Counter()))
        decisions = total["decisions"]
        passed = (
            None
            if decisions is None or self._filters_reason
            else decisions - total["interventions"]
        )
        return Summary(
            **total,
            exact=not open_runs,
            by_status={"passed": passed, **self._statuses},
            by_constraint=self._by_constraint(decisions),
            broken=self._broken,
            by_env=[{"env": env, **_row(self._by_env[env])} for env in sorted(self._by_env)],
            by_run=[{"run": run, **_row(counts)} for run, counts in self._by_run.items()],
            by_episode=[entry[-1] for entry in sorted(self._episodes, reverse=True)],
            by_harm=dict(self._harms.most_common()),
            violations_passed=self._violations_passed,
            model_errors=self._model_errors.total(),
            late=self._late,
            overrides=self._overrides,
            updates=self._updates,
            shadow_runs=shadow,
            first=self._first if self._last else None,
            last=self._last or None,
            files=[str(file) for file in log.files],
            damage=log.damage,
            chain=log.verification.status,
            notes=log.verification.warnings()
            + _notes(len(open_runs), without_start, decisions is None, shadow, len(self._by_run)),
        )

    def _add_broken(self, broken: Any) -> None:
        for name, amount in broken.items() if isinstance(broken, dict) else ():
            if isinstance(amount, int | float) or amount == "Infinity":  # NaN means unknown
                row = self._broken.setdefault(name, {"steps": 0, "worst": 0.0, "total": 0.0})
                row["steps"] += 1
                row["worst"] = max(row["worst"], float(amount))
                row["total"] += float(amount)

    def _track(self, run: str, env: int) -> _Track:
        tracks = self._runs.setdefault(run, {})
        if env not in tracks:
            ends = self._ends.get(run, ())  # a shield may be used again after it was closed
            count = ends[env] if 0 <= env < len(ends) else 0
            tracks[env] = _Track(run, env, count, count)
        return tracks[env]

    def _close(self, run: str) -> None:
        """Add a run's tracks to the totals and forget them, so that many runs take little room."""
        for track in self._runs.pop(run).values():
            self._finish_episode(track)
            if self._selection.env in (None, track.env):
                counts = {
                    "decisions": track.covered
                    if self._filters_episode_or_time
                    else track.end - track.begin - track.overrides,
                    "unknown": run not in self._log.starts
                    or (self._filters_episode_or_time and not self._log.logs_passes(run)),
                    "interventions": track.interventions,
                    "violations": track.violations,
                }
                self._by_env[track.env].update(counts)
                self._by_run[run].update(counts)

    def _add_counts(self, event: str, record: Record) -> None:
        run = record["run"]
        if event == "episode":
            track = self._track(run, record["env"])
            track.end = max(track.end, record["decision"])
            if track.episode == record["episode"]:
                self._finish_episode(track)
        elif event in ("start", "end", "update", "saved"):
            self._updates += event == "update" and self._selection.spans(record)
            begins = event == "start" and run not in self._runs and run not in self._ends
            self._runs.setdefault(run, {})
            for env, count in enumerate(record.get("decisions", ())):
                if count:
                    track = self._track(run, env)
                    track.end = max(track.end, count)
                    track.begin = count if begins else track.begin
            if event == "end":
                self._close(run)
                self._ends[run] = array("Q", record["decisions"])

    def _finish_episode(self, track: _Track) -> None:
        counts = track.covered, track.interventions, track.violations, track.overrides
        episode, before, track.episode, track.before = track.episode, track.before, None, counts
        if episode is None or counts[:3] == before[:3] or self._top == 0:
            return
        self._finished += 1
        rank = counts[2] - before[2], counts[1] - before[1], -self._finished
        full = self._top is not None and len(self._episodes) >= self._top
        if full and rank < self._episodes[0]:
            return
        begin = max(track.begin, track.episode_begin)
        decisions: int | None = track.end - begin - (counts[3] - before[3])
        if self._filters_time:
            decisions = counts[0] - before[0] if self._log.logs_passes(track.run) else None
        place = {"run": track.run, "env": track.env, "episode": episode}
        entry = (*rank, place | _figures(decisions, rank[1], rank[0]))
        (heapq.heapreplace if full else heapq.heappush)(self._episodes, entry)

    def _by_constraint(self, decisions: int | None) -> dict[str, dict[str, Any]]:
        names = [*self._constraints, *self._log.constraints, *self._model_errors]
        rows: dict[str, dict[str, Any]] = {}
        for name in names:
            count, worst = self._constraints.get(name, (0, 0.0))
            rows[name] = {
                "interventions": count,
                "rate": count / decisions if decisions else None,
                "worst_cost": worst or None,
                "model_errors": self._model_errors[name],
            }
        return dict(sorted(rows.items(), key=lambda item: -item[1]["interventions"]))


def _row(counts: Counter[str]) -> dict[str, Any]:
    decisions = None if counts["unknown"] else counts["decisions"]
    return _figures(decisions, counts["interventions"], counts["violations"])


def _figures(decisions: int | None, interventions: int, violations: int) -> dict[str, Any]:
    return {
        "decisions": decisions,
        "interventions": interventions,
        "rate": interventions / decisions if decisions else None,
        "violations": violations,
    }


def _notes(open_runs: int, without_start: int, unknown: bool, shadow: int, runs: int) -> list[str]:
    notes = {
        "The log holds interventions only, so the number of decisions within these filters is "
        "unknown. Log every step to get it.": unknown and not without_start,
        f"{without_start:,} run(s) have no start record here, so the beginning of the log is "
        "missing and the number of decisions is unknown.": without_start,
        f"{open_runs:,} run(s) have no end record here: they are still going or were killed. "
        "Passes after their last record are not counted, so rates may be too high.": (
            open_runs and not unknown
        ),
        "In shadow mode nothing was blocked: an intervention is what the shield would have done.": (
            0 < shadow == runs
        ),
        f"{shadow:,} of the {runs:,} runs were in shadow mode, and their interventions blocked "
        "nothing. The others were live; choose one with --run.": 0 < shadow < runs,
    }
    return [note for note, applies in notes.items() if applies]
