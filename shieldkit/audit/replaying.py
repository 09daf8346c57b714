"""Deciding logged steps again, under another config.

The environment is never stepped. Each step is judged where the logged run really was, so a
constraint's state follows the action that was really executed, whatever the new config prefers.
"""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass
from math import nan
from typing import Any

import numpy as np

from shieldkit.audit.changes import Change, Replay
from shieldkit.audit.encoding import STATUSES, Record, describe_space, plain
from shieldkit.audit.observations import NotWhole, restored
from shieldkit.audit.reading import Log, Progress, Source
from shieldkit.audit.wording import mapping, verdict
from shieldkit.constraint import offers
from shieldkit.decision import Decision
from shieldkit.errors import AuditError, InvalidInput, ShieldWarning
from shieldkit.spaces import DiscreteActions
from shieldkit.wrappers import wrap

_NOT_WHOLE = "the observation was not logged whole"
_NO_HISTORY = "a constraint keeps state, and earlier steps of the episode are not in the log"
# A batch and a single step may round differently, which is no change of mind.
_CLOSE = {"rtol": 1e-6, "atol": 1e-9}


def replay(
    log: Source,
    config: Any,
    env: Any,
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
        env: An environment like the logged one, for its spaces and for constraints to read.
        run: Only this run: the start of its id, or `"last"`.
        top: How many changes of each kind to list. None lists all.
        progress: Called now and then with the fraction that has been read.
        **options: Options of `wrap`, such as `fallback`.
    """
    records = Log(log, run, progress)
    # In shadow mode a shield gives its verdict, and then lets state follow what it was handed.
    wrapped = wrap(env, config, **options | {"audit": None, "shadow": True})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShieldWarning)  # each shows as a change, with its error
        return _Replayer(records, wrapped, top).run()


@dataclass(slots=True)
class _Step:
    """A logged decision, with its values as the shield takes them."""

    record: Record
    where: tuple[str, int]
    observation: Any
    proposed: Any
    executed: Any
    options: dict[str, Any]
    violated: bool = False


@dataclass(slots=True)
class _Track:
    """One logged environment. A step waits here for the records that say what followed it."""

    row: int
    episode: int | None = None
    next_step: int = 0
    waiting: _Step | None = None

    def expects(self, record: Record) -> bool:
        return (record["episode"], record["step"]) == (self.episode, self.next_step)


class _Replayer:
    def __init__(self, log: Log, wrapped: Any, top: int | None) -> None:
        self._log, self._top = log, top
        self._shield = shield = wrapped.shield
        self._env_id = getattr(wrapped.env.spec, "id", None)
        self._masked = wrapped._recipe.env_mask
        stateful = [c for c in shield.constraints if c.initial_state() is not None]
        self._stateful = bool(stateful)
        self._observes = any(offers(constraint, "observe") for constraint in stateful)
        self._tracks: dict[tuple[str, int], _Track] = {}
        self._guessed = self._strayed = False
        self._blocked_by: Counter[str] = Counter()
        self._allowed_by: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._result = Replay()

    def run(self) -> Replay:
        for record in self._log:
            event = record["event"]
            if event == "start":
                self._require_spaces(record)
            elif event in ("step", "intervention"):
                self._read_decision(record)
            elif event in ("outcome", "violation"):
                self._read_aftermath(record)
        for track in self._tracks.values():
            self._decide(track, None)
        return self._finished()

    def _read_decision(self, record: Record) -> None:
        key = record["run"], record["env"]
        track = self._tracks.get(key) or self._tracks.setdefault(key, _Track(len(self._tracks)))
        step = self._restored(record)
        guess = None
        if (
            step
            and track.expects(record)
            and self._observes
            and not self._logs_outcomes(record["run"])
        ):
            guess, self._guessed = (step.observation, nan, False), True
        self._decide(track, guess)
        if step is None:
            return
        if self._stateful and not track.expects(record):
            if record["step"]:
                self._skipped[_NO_HISTORY] += 1
                return
            self._shield.reset([track.row])
        track.episode, track.waiting = record["episode"], step
        track.next_step = record["step"] + (step.executed is not None)

    def _read_aftermath(self, record: Record) -> None:
        self._result.violations += record["event"] == "violation"
        track = self._tracks.get((record["run"], record["env"]))
        if not (track and track.waiting and track.waiting.record["decision"] == record["decision"]):
            return
        if record["event"] == "violation":
            track.waiting.violated = True
        elif self._observes:
            try:
                after = self._observation(record, "next_observation")
                outcome = after, float(record["reward"]), bool(record["done"])
            except (NotWhole, AttributeError, LookupError, TypeError, ValueError, OverflowError):
                self._log.pass_over("its outcome cannot be rebuilt")
                track.episode, outcome = None, None  # the state is unknown from here on
            self._decide(track, outcome)

    def _restored(self, record: Record) -> _Step | None:
        actions = self._shield._actions
        options: dict[str, Any] = {}
        try:
            observation = self._observation(record, "observation")
            proposed, executed = (self._action(record[key]) for key in ("proposed", "executed"))
            if "draw" in record:
                options["draw"] = float(record["draw"])
            if "values" in record and isinstance(actions, DiscreteActions):
                options["values"] = np.array(record["values"], float).reshape(actions.sizes)
            if "metric" in record:
                options["metric"] = np.array(record["metric"], float)
            if "mask" in record and self._masked:
                options["mask"] = np.array(record["mask"], bool)
        except NotWhole:
            self._skipped[_NOT_WHOLE] += 1
            return None
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            self._log.pass_over(f"its values do not fit the environment's spaces: {error}")
            return None
        where = str(self._log.file), self._log.line
        return _Step(record, where, observation, proposed, executed, options)

    def _observation(self, record: Record, key: str) -> Any:
        value = restored(record[key], self._shield.observation_space, record.get("dtype"))
        return self._shield._observations.one(value)

    def _action(self, value: Any) -> Any:
        if value is None:
            return None
        actions = self._shield._actions
        array = np.array(value)
        if array.dtype.kind == "U":  # it holds "NaN" or "Infinity"
            array = np.array(value, float)
        elif isinstance(actions, DiscreteActions):
            array = array.astype(np.int64)
        return actions.parse_one(array, "the action")

    def _decide(self, track: _Track, outcome: tuple[Any, float, bool] | None) -> None:
        step, track.waiting = track.waiting, None
        if step is None:
            return
        shield, record = self._shield, step.record
        row = track.row if self._stateful else None
        commit = self._stateful and record["proposed"] == record["executed"]
        try:
            decision = shield.filter(
                step.observation, step.proposed, commit=commit, row=row, **step.options
            )
            if self._stateful and step.executed is not None:
                if not commit:
                    shield.filter(step.observation, step.executed, row=row)
                if outcome is not None:
                    shield.observe(*outcome)
        except InvalidInput as error:
            self._log.pass_over(str(error), step.where)
            track.episode = None
            return
        self._compare(step, decision)

    def _compare(self, step: _Step, decision: Decision) -> None:
        result, record = self._result, step.record
        result.replayed += 1
        before, after = record["status"], STATUSES[decision.status]
        if step.violated or (self._stateful and not self._strayed):
            strays = not _same(decision.would_execute, record["executed"])
            result.violations_blocked += step.violated and strays
            self._strayed |= strays
        if before == after and (
            after == "passed" or _same(decision.would_execute, verdict(record))
        ):
            return
        if before == "passed":
            kind = "newly_blocked"
            self._blocked_by.update(name for name, _ in decision.reasons)
        elif after == "passed":
            kind = "newly_allowed"
            self._allowed_by.update(reason["constraint"] for reason in record["reasons"])
        else:
            kind = "replaced_differently"
        setattr(result, kind, getattr(result, kind) + 1)
        if self._top is None or getattr(result, kind) <= self._top:
            reasons = [reason._asdict() for reason in decision.reasons]
            keys = "run", "env", "episode", "step", "observation", "proposed"
            change = Change(
                kind,
                *step.where,
                **{key: record[key] for key in keys},
                before=_side(before, verdict(record), record["reasons"], record.get("error")),
                after=_side(after, decision.would_execute, reasons, decision.error),
            )
            result.changes.append(change)

    def _require_spaces(self, start: Record) -> None:
        for key in ("observation_space", "action_space"):
            space = getattr(self._shield, key)
            if _layout(start[key]) != _layout(describe_space(space)):
                raise AuditError(
                    f"run {start['run']} was logged in {start.get('env_id') or 'an environment'} "
                    f"with another {key.replace('_', ' ')} than {space}; replay it in that "
                    "environment, or choose another run"
                )

    def _logs_outcomes(self, run: str) -> bool:
        start = self._log.starts.get(run)
        return start is None or any(c.get("observes") for c in start["config"]["constraints"])

    def _finished(self) -> Replay:
        result, starts = self._result, self._log.starts
        runs = {run for run, _ in self._tracks} | starts.keys()
        partial = not all(starts.get(run, {}).get("every_step") for run in runs)
        others = {str(start.get("env_id") or self._env_id) for start in starts.values()}
        others -= {str(self._env_id)}
        result.blocked_by = dict(self._blocked_by.most_common())
        result.allowed_by = dict(self._allowed_by.most_common())
        result.skipped, result.damage = dict(self._skipped), self._log.damage
        result.complete = not (partial or result.skipped or result.damage.count or self._guessed)
        notes = {
            "The log holds interventions only, so it cannot show what would be newly blocked. "
            "Log with every_step for a complete replay.": partial,
            "A constraint keeps state, and the config would have executed something else at some "
            "steps. State followed the actions that were really executed, so each step is judged "
            "after the logged history, not after the config's own choices.": self._strayed,
            "A constraint learns from outcomes, and the logged shield had none that did. It was "
            "given each next observation of the episode, with a reward of NaN.": self._guessed,
            f"The log was written in {', '.join(sorted(others))}.": others and self._env_id,
        }
        result.notes = [note for note, applies in notes.items() if applies]
        result.notes += [f"{n:,} step(s) were skipped: {why}." for why, n in result.skipped.items()]
        return result


def _same(action: Any, logged: Any) -> bool:
    if action is None or logged is None or type(action) is int:
        return bool(action is logged or (type(action) is int and action == logged))
    if action.tolist() == logged if isinstance(action, np.ndarray) else action == logged:
        return True
    try:
        floating = np.asarray(action).dtype.kind == "f"
        return floating and np.allclose(action, np.array(logged, float), equal_nan=True, **_CLOSE)
    except (TypeError, ValueError):
        return False


def _side(status: str, action: Any, reasons: Any, error: Any) -> dict[str, Any]:
    side: dict[str, Any] = plain(
        {"status": status, "action": action, "reasons": reasons, "error": error}
    )
    return side


def _layout(space: Any) -> Any:
    """Return what two described spaces must share for values to pass from one to the other."""
    space = mapping(space)
    parts = space.get("spaces")
    nested = enumerate(parts) if isinstance(parts, list) else mapping(parts).items()
    sizes = [space.get(key) for key in ("type", "shape", "n", "nvec", "start")]
    return sizes, {key: _layout(part) for key, part in nested}
