"""Taking a log's records through the shields that stand in for its runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import nan
from typing import Any

from shieldkit.audit.encoding import Record
from shieldkit.audit.observations import NotWhole
from shieldkit.audit.read.changes import Replay
from shieldkit.audit.read.comparison import Comparison, same
from shieldkit.audit.read.log import Log
from shieldkit.audit.read.naming import Naming
from shieldkit.audit.read.phrases import mapping, moment, verdict
from shieldkit.audit.read.spaces import require_spaces
from shieldkit.audit.read.stand_ins import StandIn, StandIns
from shieldkit.audit.read.steps import MISFITS, LoggedStep, rebuilt_outcome, rebuilt_step
from shieldkit.decision import Decision
from shieldkit.errors import InvalidInput

_NOT_WHOLE = "the observation was not logged whole"
_NO_HISTORY = "a constraint keeps state, and earlier steps or outcomes are not in the log"
_MISSING = "their records are missing from these files"
_UNLOGGED = "they are not replayable, as a constraint reads a simulator's state, which no log holds"
_LATE = "they were late, and how far a search gets by a deadline cannot be repeated"
_CORRECTED_OTHERWISE = "an update changed how a blocked action is replaced, which is not followed"
_CORRECTING = "projector", "scorers", "fallback"


@dataclass(slots=True)
class _Track:
    """One logged environment. A step waits here for the records that say what followed it."""

    row: int
    whole: bool = False  # whether the stand-in has had every step of the episode
    told: int | None = None  # a decision that was taken before its outcome could be read
    episode: int | None = None
    next_step: int = 0
    next_decision: int = 0
    waiting: LoggedStep | None = None
    doubted: int | None = None  # the last episode in which a model error stopped verification

    def expects(self, record: Record) -> bool:
        return (record["episode"], record["step"]) == (self.episode, self.next_step)


class Replayer:
    def __init__(
        self, log: Log, wrapped: Any, stand_ins: StandIns, top: int | None, updates: bool
    ) -> None:
        self._log, self._stand_ins, self._updates = log, stand_ins, updates
        self._env_id = getattr(wrapped.env.spec, "id", None)
        self._masked = wrapped._recipe.env_mask
        self._tracks: dict[tuple[str, int], _Track] = {}
        self._rows = 0
        self._guessed = False
        self._skipped: Counter[str] = Counter()
        self._lost: dict[str, str] = {}  # why a run cannot be followed any further
        self._correcting_otherwise: set[str] = set()  # runs with a new projector or fallback
        names = wrapped.shield.names
        self._result = Replay(naming=Naming(names.observation, names.action))
        self._comparison = Comparison(self._result, top)

    def run(self, records: Iterable[Record]) -> Replay:
        for record in records:
            event = record["event"]
            if event == "start":
                require_spaces(record, self._stand_ins.shared.shield)
                if self._log.starts[record["run"]] is record:  # its parameters may be its own
                    self._read_change(record)
            elif event in ("step", "intervention", "override"):
                self._read_decision(record)
            elif event in ("update", "restored"):
                self._read_change(record)
            elif event in ("outcome", "violation"):
                self._read_aftermath(record)
            elif event == "model_error" and record.get("covered") is False:
                self._track(record["run"], record["env"]).doubted = record["episode"]
            elif event == "end":
                for env, count in enumerate(record["decisions"]):
                    self._reached(record["run"], env, count)
        for track in self._tracks.values():
            self._decide(track)
        return self._finished()

    def _track(self, run: str, env: int) -> _Track:
        if (track := self._tracks.get((run, env))) is None:
            track = self._tracks[run, env] = _Track(self._rows)
            self._rows += 1
        return track

    def _reached(self, run: str, env: int, decision: int) -> _Track:
        """Return an environment's track, having counted the decisions that it jumps over."""
        track = self._track(run, env)
        if decision > track.next_decision and self._log.logs_passes(run):
            self._skipped[_MISSING] += decision - track.next_decision
        track.next_decision = decision
        return track

    def _read_decision(self, record: Record) -> None:
        track = self._reached(record["run"], record["env"], record["decision"])
        track.next_decision += 1
        if record["run"] in self._lost:
            self._skipped[self._lost[record["run"]]] += 1
            return
        stand_in = self._stand_ins.of(record["run"])
        if any(constraint.reads_environment for constraint in stand_in.shield.constraints):
            self._skipped[_UNLOGGED] += 1
            return
        step = self._rebuilt(stand_in, record)
        if step and stand_in.observes and track.expects(record):
            self._find_outcome(track, step)
        self._decide(track)
        if step is None:
            return
        if not track.expects(record):
            track.whole = not record["step"]
            if record["step"] and (stand_in.stateful or track.doubted == record["episode"]):
                if record["event"] != "override":
                    self._skipped[_NO_HISTORY] += 1
                    self._result.allowed_if_unchanged += _would_pass(stand_in, step, track.row)
                return
            if stand_in.follows:
                stand_in.shield.reset([track.row])
        track.episode, track.waiting = record["episode"], step
        track.next_step = record["step"] + (step.executed is not None)

    def _read_change(self, record: Record) -> None:
        run, earlier = record["run"], record.get("from")
        tracks = {env: t for (owner, env), t in self._tracks.items() if owner in (run, earlier)}
        for track in tracks.values():
            self._decide(track, early=True)
        if isinstance(earlier, str) and earlier != run:  # it goes on where that run stopped
            self._stand_ins.hand_over(earlier, run)
            self._lost |= {run: self._lost[earlier]} if earlier in self._lost else {}
            for env, track in tracks.items():
                self._tracks.pop((earlier, env), None)
                self._tracks[run, env] = track
                track.next_decision = sum(record["decisions"][env : env + 1])
                track.told = track.next_decision - 1  # its outcome may have been awaited
        if not self._updates or run in self._lost or run not in self._log.setups:
            return
        first, latest = self._log.starts[run]["config"], self._log.setups[run]["config"]
        if any(first.get(key) != latest.get(key) for key in _CORRECTING):
            self._correcting_otherwise.add(run)
        before = self._stand_ins.of(run)
        # Without every step, a row may have been committed to and still have missed the latest.
        complete = before.remembers and self._log.logs_passes(run)
        live = {t.row for t in tracks.values() if t.whole and (complete or before.stateful)}
        try:
            self._stand_ins.update(record, self._log.setups[run], live, self._rows)
        except Exception as error:  # from any constraint's code, or from copying it
            self._lost[run] = f"the update at {moment(record['time'])} cannot be made ({error})"
            return
        self._result.updates += record["event"] == "update"
        if self._stand_ins.of(run).stateful:
            for track in tracks.values():
                track.episode = track.episode if track.row in live else None

    def _find_outcome(self, track: _Track, following: LoggedStep) -> None:
        """Deal with a waiting step that was executed, and has no outcome in the log."""
        step, run = track.waiting, following.record["run"]
        if step is None or step.executed is None or step.outcome is not None:
            return
        start = self._log.starts.get(run)
        if start and not any(c.get("observes") for c in start["config"]["constraints"]):
            step.outcome, self._guessed = (following.observation, nan, False), True
        elif self._log.damage.count or not self._log.logs_passes(run):
            track.episode = None  # the logged shield may have had it, so the state is unknown

    def _read_aftermath(self, record: Record) -> None:
        self._result.violations += record["event"] == "violation"
        track = self._tracks.get((record["run"], record["env"]))
        if track is None:
            return
        step, shield = track.waiting, self._stand_ins.of(record["run"]).shield
        if record["decision"] != (track.told if step is None else step.record["decision"]):
            return
        if record["event"] == "violation":
            if step is not None:
                step.violated = True
        elif shield.observes:
            try:
                outcome = rebuilt_outcome(shield, record)
            except (NotWhole, *MISFITS):
                self._log.pass_over("its outcome cannot be rebuilt")
                track.episode = None  # the state is unknown from here on
                return
            if step is None:
                shield.observe(*outcome, row=track.row)
            else:
                step.outcome = outcome

    def _rebuilt(self, stand_in: StandIn, record: Record) -> LoggedStep | None:
        where = str(self._log.file), self._log.line
        try:
            return rebuilt_step(stand_in.shield, record, where, self._masked)
        except NotWhole:
            self._skipped[_NOT_WHOLE] += 1
        except MISFITS as error:
            self._log.pass_over(f"its values do not fit the environment's spaces: {error}")
        return None

    def _decide(self, track: _Track, early: bool = False) -> None:
        """Decide the waiting step. If that is `early`, its outcome may be still to come."""
        step, track.waiting = track.waiting, None
        if step is None:
            return
        record, stand_in = step.record, self._stand_ins.of(step.record["run"])
        shield, row = stand_in.shield, track.row if stand_in.follows else None
        follows = stand_in.remembers or bool(step.outcome) or (early and shield.observes)
        track.told, decision = record["decision"] if early else None, None
        try:
            if record["event"] == "override":
                shield.override(step.observation, step.executed, row=track.row)
            elif follows and record["proposed"] != record["executed"]:
                decision = shield.rehearse(step.observation, step.proposed, row=row, **step.options)
                _execute(stand_in, step, decision, track.row)
            else:
                given = step.observation, step.proposed
                decision = shield.filter(*given, commit=follows, row=row, **step.options)
            if step.outcome is not None:
                shield.observe(*step.outcome, row=row)
        except InvalidInput as error:
            self._log.pass_over(str(error), step.where)
            track.episode = None
            return
        if decision is None:
            return
        unfollowed = record["run"] in self._correcting_otherwise and record["status"] != "passed"
        if record.get("late"):
            self._skipped[_LATE] += 1
        elif unfollowed and decision.status and not same(decision.would_execute, verdict(record)):
            self._skipped[_CORRECTED_OTHERWISE] += 1
        else:
            self._comparison.add(step, decision, bool(stand_in.stateful))

    def _finished(self) -> Replay:
        result, starts = self._result, self._log.starts
        runs = {run for run, _ in self._tracks} | starts.keys()
        partial = not all(map(self._log.logs_passes, runs))
        others = {str(start.get("env_id") or self._env_id) for start in starts.values()}
        others -= {str(self._env_id)}
        result.blocked_by = dict(self._comparison.blocked_by.most_common())
        result.allowed_by = dict(self._comparison.allowed_by.most_common())
        result.skipped, result.damage = dict(self._skipped), self._log.damage
        result.complete = not (partial or result.skipped or result.damage.count or self._guessed)
        result.chain = self._log.verification.status
        result.complete &= result.chain != "broken"
        strayed = self._comparison.strayed
        notes = {
            "The log holds interventions only, so it cannot show what would be newly blocked. "
            "Log with every_step for a complete replay.": partial,
            "A constraint keeps state, and the config would have executed something else at some "
            "steps. State followed the actions that were really executed, so each step is judged "
            "after the logged history, not after the config's own choices.": strayed,
            "A constraint learns from outcomes, and the logged shield had none that did. It was "
            "given each next observation of the episode, with a reward of NaN.": self._guessed,
            f"{result.updates:,} logged update(s) were made to the new shield too, each at its own "
            "step. Turn that off to judge the whole log by one config.": result.updates,
            f"The log was written in {', '.join(sorted(others))}.": others and self._env_id,
        }
        result.notes = self._log.verification.warnings()
        result.notes += [note for note, applies in notes.items() if applies]
        result.notes += [f"{n:,} step(s) were skipped: {why}." for why, n in result.skipped.items()]
        if result.allowed_if_unchanged:
            stateful = sorted(self._stand_ins.shared.stateful)
            result.notes.append(
                f"{result.allowed_if_unchanged:,} of the skipped steps would be newly allowed, "
                f"going by the logged costs of {', '.join(map(repr, stateful))}. "
                "That holds if you have changed no constraint that keeps state."
            )
        return result


def _execute(stand_in: StandIn, step: LoggedStep, decision: Decision, row: int) -> None:
    """Let the state follow what was really executed, in place of the proposal."""
    shield, gate = stand_in.shield, stand_in.shield._gate
    if gate.blueprint.searching and _agrees(decision, step):
        # Only the search for the proposal leaves the plan that the logged shield went on with.
        in_shadow, gate.blueprint = gate.blueprint, replace(gate.blueprint, shadow=False)
        try:
            shield.filter(step.observation, step.proposed, row=row, **step.options)
        finally:
            gate.blueprint = in_shadow
        return
    if decision.error is not None and step.record["status"] == "fallback":
        # The logged run went on without its state, so this one has to meet the same failure.
        tried = shield.filter(
            step.observation, step.proposed, commit=False, row=row, **step.options
        )
        if tried.error is None:
            shield.override(step.observation, tried.would_execute, row=row)
            return
    if step.executed is not None and stand_in.stateful:  # which may search for a plan
        shield.filter(step.observation, step.executed, row=row)
    elif step.executed is not None:
        shield.override(step.observation, step.executed, row=row)


def _agrees(decision: Decision, step: LoggedStep) -> bool:
    return step.executed is not None and same(decision.would_execute, step.record["executed"])


def _would_pass(stand_in: StandIn, step: LoggedStep, row: int) -> bool:
    """Return whether a blocked step now passes. Stateful constraints keep their logged cost."""
    logged, shield = mapping(step.record.get("costs")), stand_in.shield
    if step.record["status"] == "passed" or not set() < stand_in.stateful <= logged.keys():
        return False
    try:
        costs = shield.filter(
            step.observation, step.proposed, commit=False, row=row, **step.options
        ).costs | {name: float(logged[name]) for name in stand_in.stateful}
    except MISFITS:
        return False
    asked = all(constraint.name in costs for constraint in shield.constraints)
    return asked and all(cost <= 0 for cost in costs.values())
