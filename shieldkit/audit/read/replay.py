"""Deciding logged steps again, under another config.

The environment is never stepped. Each step is judged where the logged run really was, so a
constraint's state follows the action that was really executed, whatever the new config prefers.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from math import nan
from pathlib import Path
from typing import Any

from shieldkit.audit.encoding import Record
from shieldkit.audit.observations import NotWhole
from shieldkit.audit.read.changes import Replay
from shieldkit.audit.read.comparison import Comparison
from shieldkit.audit.read.log import Log, Progress
from shieldkit.audit.read.naming import Naming, logged_options
from shieldkit.audit.read.phrases import mapping
from shieldkit.audit.read.sources import Source
from shieldkit.audit.read.spaces import GIVE_ENV, LoggedSpaces, require_spaces
from shieldkit.audit.read.steps import MISFITS, LoggedStep, rebuilt_outcome, rebuilt_step
from shieldkit.config.shield_config import ShieldConfig, read_toml
from shieldkit.constraint import offered
from shieldkit.decision import Decision, unpack
from shieldkit.errors import ComponentError, ConfigError, InvalidInput, ShieldWarning
from shieldkit.kernel.decide import decide_one
from shieldkit.kernel.inputs import Case
from shieldkit.wrappers import wrap

_NOT_WHOLE = "the observation was not logged whole"
_NO_HISTORY = "a constraint keeps state, and earlier steps or outcomes are not in the log"
_MISSING = "their records are missing from these files"


def replay(
    log: Source,
    config: Any,
    env: Any = None,
    *,
    run: str | None = None,
    top: int | None = 10,
    progress: Progress | None = None,
    **options: Any,
) -> Replay:
    """Decide a log's steps again, and compare. Nothing is written, whatever the config says.

    Args:
        log: Files, folders or gzip files.
        config: The new shield, as `wrap` takes it: a TOML file, a `ShieldConfig` or constraints.
        env: An environment like the logged one, for constraints that read from it. Without one,
            the spaces are those of the log's first run.
        run: Only this run: the start of its id, or `"last"`.
        top: How many changes of each kind to list. None lists all.
        progress: Called now and then with the fraction that has been read.
        **options: Options of `wrap`, such as `fallback`. Constraints get the logged run's names and
            parameters, unless these say otherwise.
    """
    if isinstance(config, str | os.PathLike):
        tables = read_toml(Path(config))
        tables.pop("violation", None)  # nothing is stepped, so its module need not be at hand
        config = ShieldConfig(tables, Path(config))
    source = Log(log, run, progress)
    records = iter(source)
    first = next(records)
    where = LoggedSpaces(first) if env is None else env
    if not isinstance(config, ShieldConfig) and first["event"] == "start":
        options = logged_options(first) | options
    try:
        # In shadow mode a shield gives its verdict, and then lets state follow what it was handed.
        wrapped = wrap(where, config, **options | {"audit": None, "shadow": True})
    except (ConfigError, ComponentError) as error:
        if env is None:
            raise type(error)(f"{error}. If it reads the environment, {GIVE_ENV}") from error
        raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShieldWarning)  # each shows as a change, with its error
        return _Replayer(source, wrapped, top).run(chain([first], records))


@dataclass(slots=True)
class _Track:
    """One logged environment. A step waits here for the records that say what followed it."""

    row: int
    episode: int | None = None
    next_step: int = 0
    next_decision: int = 0
    waiting: LoggedStep | None = None
    doubted: int | None = None  # the last episode in which a model error stopped verification

    def expects(self, record: Record) -> bool:
        return (record["episode"], record["step"]) == (self.episode, self.next_step)


class _Replayer:
    def __init__(self, log: Log, wrapped: Any, top: int | None) -> None:
        self._log = log
        self._shield = shield = wrapped.shield
        self._env_id = getattr(wrapped.env.spec, "id", None)
        self._masked = wrapped._recipe.env_mask
        stateful = [c for c in shield.constraints if c.initial_state() is not None]
        self._stateful = frozenset(constraint.name for constraint in stateful)
        self._observes = any(offered(constraint, "observe") for constraint in stateful)
        self._follows = bool(stateful) or shield.observes
        self._tracks: dict[tuple[str, int], _Track] = {}
        self._guessed = False
        self._skipped: Counter[str] = Counter()
        self._result = Replay(naming=Naming(shield.names.observation, shield.names.action))
        self._comparison = Comparison(self._result, top, bool(stateful))

    def run(self, records: Iterable[Record]) -> Replay:
        for record in records:
            event = record["event"]
            if event == "start":
                require_spaces(record, self._shield)
            elif event in ("step", "intervention"):
                self._read_decision(record)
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
        key = run, env
        return self._tracks.get(key) or self._tracks.setdefault(key, _Track(len(self._tracks)))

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
        step = self._rebuilt(record)
        if step and self._observes and track.expects(record):
            self._find_outcome(track, step)
        self._decide(track)
        if step is None:
            return
        if self._follows and not track.expects(record):
            if record["step"] and (self._stateful or track.doubted == record["episode"]):
                self._skipped[_NO_HISTORY] += 1
                self._result.allowed_if_unchanged += self._would_pass(step, track.row)
                return
            self._shield.reset([track.row])
        track.episode, track.waiting = record["episode"], step
        track.next_step = record["step"] + (step.executed is not None)

    def _would_pass(self, step: LoggedStep, row: int) -> bool:
        """Return whether a blocked step now passes. Stateful constraints keep their logged cost."""
        logged = mapping(step.record.get("costs"))
        if step.record["status"] == "passed" or not set() < self._stateful <= logged.keys():
            return False
        try:
            costs = self._shield.filter(
                step.observation, step.proposed, commit=False, row=row, **step.options
            ).costs | {name: float(logged[name]) for name in self._stateful}
        except MISFITS:
            return False
        asked = all(constraint.name in costs for constraint in self._shield.constraints)
        return asked and all(cost <= 0 for cost in costs.values())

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
        if not (track and track.waiting and track.waiting.record["decision"] == record["decision"]):
            return
        if record["event"] == "violation":
            track.waiting.violated = True
        elif self._shield.observes:
            try:
                track.waiting.outcome = rebuilt_outcome(self._shield, record)
            except (NotWhole, *MISFITS):
                self._log.pass_over("its outcome cannot be rebuilt")
                track.episode = None  # the state is unknown from here on

    def _rebuilt(self, record: Record) -> LoggedStep | None:
        where = str(self._log.file), self._log.line
        try:
            return rebuilt_step(self._shield, record, where, self._masked)
        except NotWhole:
            self._skipped[_NOT_WHOLE] += 1
        except MISFITS as error:
            self._log.pass_over(f"its values do not fit the environment's spaces: {error}")
        return None

    def _decide(self, track: _Track) -> None:
        step, track.waiting = track.waiting, None
        if step is None:
            return
        shield, record = self._shield, step.record
        row, follows = track.row if self._follows else None, bool(self._stateful or step.outcome)
        commit = follows and record["proposed"] == record["executed"]
        try:
            decision = shield.filter(
                step.observation, step.proposed, commit=commit, row=row, **step.options
            )
            if follows and not commit:
                decision = self._tried(step, decision, track.row)
                if step.executed is not None:
                    shield.filter(step.observation, step.executed, row=row)
            if step.outcome is not None:
                shield.observe(*step.outcome, row=row)
        except InvalidInput as error:
            self._log.pass_over(str(error), step.where)
            track.episode = None
            return
        self._comparison.add(step, decision)

    def _tried(self, step: LoggedStep, decision: Decision, row: int) -> Decision:
        """Return what a live shield makes of a decision once it has tried to commit it."""
        gate = self._shield._gate
        space, proposed, chosen = self._shield.actions, step.proposed, decision.would_execute
        if space.mixed:
            proposed = space.flatten(proposed, None, "the action")
            chosen = None if chosen is None else space.flatten(chosen, None, "the action")
        case = Case(gate.blueprint.spaces, step.observation, proposed, row)
        gate.standing.locate(case)
        if chosen is not None and (failures := gate.monitors.after_commit(case, chosen)[1]):
            decision = decide_one(gate.blueprint, case, failures)
            decision.would_execute = decision.action
            unpack(decision, space)
            if step.record["status"] == "fallback":  # the logged run went on without its state
                gate.standing.update(row, {}, failures)
        return decision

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
            f"The log was written in {', '.join(sorted(others))}.": others and self._env_id,
        }
        result.notes = self._log.verification.warnings()
        result.notes += [note for note, applies in notes.items() if applies]
        result.notes += [f"{n:,} step(s) were skipped: {why}." for why, n in result.skipped.items()]
        if result.allowed_if_unchanged:
            result.notes.append(
                f"{result.allowed_if_unchanged:,} of the skipped steps would be newly allowed, "
                f"going by the logged costs of {', '.join(map(repr, sorted(self._stateful)))}. "
                "That holds if you have changed no constraint that keeps state."
            )
        return result
