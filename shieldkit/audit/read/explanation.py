"""One logged decision in plain words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shieldkit.audit.encoding import Record
from shieldkit.audit.read.log import Damage, Log, Progress
from shieldkit.audit.read.naming import Naming
from shieldkit.audit.read.phrases import brief, change, harms_in, mapping, moment, place, verdict
from shieldkit.audit.read.selection import Selection
from shieldkit.audit.read.setups import described
from shieldkit.audit.read.sources import Source, named
from shieldkit.errors import AuditError, InvalidInput, printable

_DECISIONS = ("intervention", "step")
_STEPS = (*_DECISIONS, "override")
_AFTERMATH = ("violation", "model_error")
_LIVE = {
    "passed": "Every constraint allowed it, so it was executed.",
    "corrected": "The shield blocked it, and executed {action} instead.",
    "relaxed": "Not every constraint could hold. The hard ones did, and {action} was executed.",
    "fallback": "No action was verified as safe, so the shield executed the fallback, {action}.",
    "refused": "No action was verified as safe, so the shield raised and nothing was executed.",
}
_SHADOW = {
    "passed": "Every constraint allowed it.",
    "corrected": "A live shield would have blocked it, and executed {action} instead.",
    "relaxed": "Not every constraint could hold. A live shield would have executed {action}.",
    "fallback": "A live shield would have verified no action, and executed the fallback, {action}.",
    "refused": "A live shield would have verified no action, and raised.",
}


@dataclass
class Explanation:
    """A decision and what came of it. `str()` gives it in words that are safe for a terminal.

    Attributes:
        record: The decision's record. For a pass that was not logged, the violation's or the
            model error's.
        aftermath: The violations and model errors of the same step.
        file: The file that holds the record.
        line: Its line there, from 1.
        damage: The damaged lines that were met on the way.
        cut: Whether the step's decision may be in a part of the log that was not read.
        constraints: What each constraint was at that step, by name.
        naming: The run's names and units, and its parameters at that step.
        updated: The record of the latest update before it, if there was one.
    """

    record: Record
    file: str
    line: int
    aftermath: list[Record] = field(default_factory=list)
    damage: Damage = field(default_factory=Damage)
    cut: bool = False
    constraints: dict[str, str] = field(default_factory=dict)
    naming: Naming = field(default_factory=Naming)
    updated: Record | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` prints it."""
        fields = {key: value for key, value in asdict(self).items() if key != "naming"}
        return fields | {"text": str(self)}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        record = self.record
        yield f"Run {record['run']}, {place(record)}, at {moment(record['time'])}"
        yield f"({self.file} line {self.line})"
        yield ""
        if record["event"] in _DECISIONS:
            yield from _decision(record, self.constraints, self.naming, self.updated)
        elif record["event"] == "override":
            yield f"At observation {self.naming.observed(record['observation'])}"
            yield f"someone else executed {self.naming.acted(record['executed'])}, unjudged."
        elif self.cut:
            yield "This step's decision is not here. Look in an earlier file, or on a damaged line."
        else:
            yield "No intervention is logged for this step, so the proposal was executed."
        for event in self.aftermath:
            yield ""
            yield aftermath(event, self.naming)


def explain(
    log: Source,
    *,
    line: int | None = None,
    step: int | None = None,
    progress: Progress | None = None,
    **filters: Any,
) -> Explanation:
    """Explain the first intervention, violation or model error that the filters select.

    Args:
        log: Files, folders or gzip files.
        line: The record on this line of the file.
        step: This step of an episode. With `line` or `step`, a logged pass is found too.
        progress: Called now and then with the fraction that has been read.
        **filters: As for `summary`.
    """
    selection = Selection.of(filters)
    records = Log(log, selection.run, progress)
    if line is not None:
        records.keep_to(_one_file(log, records))
    picky = selection.status is not None or selection.constraint is not None
    passes = line is not None or step is not None or selection.status == "passed"
    latest: dict[tuple[str, int], tuple[Explanation, Record | None]] = {}
    found = found_setup = None
    for record in records:
        event = record["event"]
        if event not in _STEPS and event not in _AFTERMATH:
            continue
        track = record["run"], record["env"]
        known, setup = latest.get(track, (None, None))
        if event in _STEPS or known is None or known.record["decision"] != record["decision"]:
            if found is not None and found is known:
                break
            known = Explanation(record, str(records.file), records.line)
            latest[track] = known, (setup := records.setups.get(record["run"]))
        if event in _AFTERMATH:
            known.aftermath.append(record)
        if (
            found is None
            and line in (None, records.line)
            and step in (None, record["step"])
            and selection.covers(record)
            and (passes or event not in ("step", "override"))
            and (selection.matches(record) if event in _DECISIONS else not picky)
        ):
            found, found_setup = known, setup
    if found is None:
        selection.require_known(records)
        raise AuditError(_none_found(records, selection.given() | {"line": line, "step": step}))
    found.damage, found.cut = records.damage, _is_cut(records, found.record)
    if setup := found_setup or records.starts.get(found.record["run"]):
        found.constraints, found.naming = described(setup), Naming.of(setup)
        found.updated = setup.get("updated")
    return found


def aftermath(event: Record, naming: Naming) -> str:
    """Return a violation or a model error as a sentence."""
    if event["event"] == "model_error":
        return f"The outcome contradicted the model of '{event['constraint']}': {event['message']}"
    harms = f" ({', '.join(harms_in(event))})" if harms_in(event) else ""
    if not {"observation", "executed", "next_observation", "reward"} <= event.keys():
        return f"A real violation followed{harms}."
    before, after = map(naming.observed, (event["observation"], event["next_observation"]))
    return (
        f"A real violation followed{harms}: action {naming.acted(event['executed'])} led from "
        f"{before} to {after}, with reward {brief(event['reward'])}."
    )


def _decision(
    record: Record, constraints: dict[str, str], naming: Naming, updated: Record | None
) -> Iterator[str]:
    yield f"At observation {naming.observed(record['observation'])}"
    yield f"the policy proposed {naming.acted(record['proposed'])}."
    shadow = "would_execute" in record
    yield (_SHADOW if shadow else _LIVE)[record["status"]].format(
        action=naming.acted(verdict(record))
    )
    for name, amount in mapping(record.get("broken")).items():
        if amount == "NaN":
            yield f"Whether that action breaks {name} is not known."
        else:
            yield f"That action breaks {name} by {brief(amount)}."
    if shadow:
        yield "The shield was in shadow mode, so the proposal was executed."
    if record.get("late"):
        yield "The decision was late: the deadline stopped its search, or passed before it ended."
    if "error" in record:
        yield f"The cause: {record['error']}"
    blocking = {reason["constraint"]: reason["cost"] for reason in record["reasons"]}
    costs = {name: brief(cost) for name, cost in (mapping(record.get("costs")) | blocking).items()}
    if costs:
        yield ""
        yield "The proposal's cost under each constraint (0 or less is safe):"
        names, numbers = max(map(len, costs)), max(map(len, costs.values()))
        details = mapping(record.get("details"))
        for name, cost in costs.items():
            said = "blocks" if name in blocking else "allows"
            why = f": {details[name]}" if name in details else ""
            yield f"  {name:{names}}  {cost:>{numbers}}  {said}{why}"
    if known := [name for name in blocking if name in constraints]:
        yield ""
        since = f"since {moment(updated['time'])}" if updated else "when the run began"
        yield f"What blocked it, as set up {since}:"
        yield from (f"  {name}: {constraints[name]}" for name in known)
        if parameters := naming.settings():
            yield f"The parameters: {parameters}"
        if updated:
            yield f"The last update: {change(updated)}"
    labels = {
        "scores": "The replacement's risk scores",
        "multipliers": "The projector's multipliers",
        "values": "The policy's values",
        "mask": "The environment's mask",
    }
    if extras := [key for key in labels if record.get(key)]:
        yield ""
        yield from (f"{labels[key]}: {brief(record[key])}" for key in extras)


def _is_cut(log: Log, record: Record) -> bool:
    run, env = record["run"], record["env"]
    if record["event"] in _STEPS:
        return False
    if run not in log.starts or log.logs_passes(run) or log.damage.count:
        return True
    return bool(record["decision"] < sum(log.starts[run].get("decisions", [])[env : env + 1]))


def _one_file(source: Source, log: Log) -> Path:
    if len(paths := named(source)) == 1 and paths[0].is_file():
        return paths[0]
    if len(log.files) > 1:
        raise InvalidInput(f"a line number needs one file, and there are {len(log.files)}")
    return log.files[0]


def _none_found(log: Log, asked: dict[str, Any]) -> str:
    given = ", ".join(f"{key} {value}" for key, value in asked.items() if value is not None)
    if not given:
        return f"{log} holds no intervention to explain"
    for damaged in log.damage.lines:
        if damaged["line"] == asked["line"]:
            return "{file} line {line} is damaged: {problem}".format_map(damaged)
    partial = not all(map(log.logs_passes, log.starts))
    return f"{log} holds no decision with {given}" + "; passes were not logged" * partial
