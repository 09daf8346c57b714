"""The records of decisions. One method builds each, from a decision or from a batch's columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from numpy import ndarray

from shieldkit.audit.encoding import STATUSES, Record, plain
from shieldkit.audit.observations import ObservationWriter
from shieldkit.audit.redaction import redacted_text
from shieldkit.audit.write.run import Run
from shieldkit.deadline import COUNTDOWN
from shieldkit.decision import Decision, Decisions, Status
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.explanations import explain
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

_CORRECTED, _FALLBACK = int(Status.CORRECTED), Status.FALLBACK
_NOTHING: Record = {}
_REMEMBERED = 2**16  # explanations


class DecisionRecords:
    """Builds the records of one blueprint's decisions.

    Args:
        details: Whether to ask the constraints for explanations.
        deadline: The shield's. Nothing bounds the time of other people's code, so under a deadline
            only the core's own explanations are asked for, and only with half the time to spare.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        run: Run,
        observations: ObservationWriter,
        details: bool,
        deadline: float | None,
    ) -> None:
        self._blueprint, self._run, self._observations = blueprint, run, observations
        self._deadline, self._actions = deadline, blueprint.spaces.actions
        self._plain = not (blueprint.shadow or self._actions.mixed)
        asked = [c for c in blueprint.constraints if details and (c.explain or c.linear)]
        foreign = {c.name for c in asked if c.explain and not _is_ours(c.explain)}
        if deadline is not None:
            asked = [c for c in asked if c.name not in foreign]
        self._foreign = bool(foreign)  # whose words may quote a secret
        self._asked = frozenset(constraint.name for constraint in asked)
        # A table's words depend on the observation and the action alone.
        self._known: dict[tuple[int, int], dict[str, str]] | None = None
        if all(c.tabled for c in asked) and not self._actions.shape:
            self._known = {}

    def of_case(self, case: Case, decision: Decision, time: str) -> Record:
        status, observation, costs = decision.status, case.observation, decision.costs
        proposed, executed = decision.proposal, decision.action
        given = decision.__dict__  # asking for a table that is not there would make one
        prices = given.get("multipliers", _NOTHING)
        if type(executed) is not int:
            proposed, executed = self._listed(proposed), self._listed(executed)
        scores = given.get("scores", _NOTHING)
        record = self._record(
            time, case.row, status, observation, proposed, executed, costs, scores, prices
        )
        if (draw := case.draw) is not None:
            record["draw"] = draw
        elif case.clock.drawn:
            record["draw"] = case.clock.draw(case.row)
        if self._asked and status:
            self._explain(record, case, decision)
        if type(observation) is not int:
            self._observations.enter(record)
        if status > _CORRECTED:
            self._add_faults(record, decision)
        if not self._plain and self._blueprint.shadow:
            record["would_execute"] = self._listed(decision.would_execute)
        if not (case.values is case.metric is case.mask is None):
            record |= {key: value for key, value in case._given() if key != "draw"}
        return record

    def of_batch(
        self, batch: Batch, decisions: Decisions, index: Array, time: str
    ) -> Iterator[Record]:
        """Yield the records of some rows. Each array becomes a list once, and not row by row.

        A record is encoded before the next is made, or the garbage collector would take over.
        """
        statuses = decisions.status.take(index).tolist()
        seen = self._observations.listed(batch.observed(index)) if self._plain else None
        if seen is None or max(statuses) > _CORRECTED:
            cases = batch.cases(index)
            yield from map(self.of_case, cases, decisions._rows(index, cases), repeat(time))
            return
        rows, clock = batch.row.take(index), batch.clock
        actions = (each.take(index, 0).tolist() for each in (batch.proposal, decisions.action))
        tables = (decisions.costs, decisions.scores, decisions.multipliers)
        columns = rows.tolist(), statuses, seen, *actions, *(_rows(t, index) for t in tables)
        extras = [("draw", clock.draws(rows).tolist())] if clock.drawn else []
        extras += [(key, value.take(index, 0).tolist()) for key, value in batch._given()]
        cases, known = [], self._known
        for at, record in enumerate(map(self._record, repeat(time), *columns)):
            for key, column in extras:
                record[key] = column[at]
            if not statuses[at]:
                record["scores"] = record["multipliers"] = _NOTHING
            elif self._asked:
                if known and (words := known.get((seen[at], record["proposed"]))) is not None:
                    if words:
                        record["details"] = words
                else:
                    cases = cases or batch.cases(index)
                    self._explain(record, cases[at], None)
            yield record

    def _record(
        self,
        time: str,
        row: int,
        status: int,
        observation: Any,
        proposed: Any,
        executed: Any,
        costs: Mapping[str, float],
        scores: Mapping[str, float],
        multipliers: Mapping[str, Any],
    ) -> Record:
        run, reasons = self._run, []
        for name, cost in costs.items():
            if not cost <= 0.0:
                reasons.append({"constraint": name, "cost": cost})
        run.logged.add(row)
        clock = run.clock
        tick = clock.tick[row]
        record = {
            "event": "intervention" if status else "step",
            "time": time,
            "run": run.id,
            "env": row,
            "episode": clock.episode[row],
            "step": tick - clock.start[row],
            "decision": tick + run.offsets.get(row, 0),
            "status": STATUSES[status],
            "observation": observation,
            "proposed": proposed,
            "executed": executed,
            "reasons": reasons,
            "costs": costs,
            "scores": scores,
            "multipliers": multipliers,
        }
        if self._deadline and (countdown := COUNTDOWN.get()) and countdown.is_late():
            record["late"], countdown.logged = True, countdown.logged + 1
        return record

    def _explain(self, record: Record, case: Case, decision: Decision | None) -> None:
        known, costs = self._known, record["costs"]
        if record["status"] != "corrected":  # some constraints may not have been asked
            known = None
        if known is None or (words := known.get((case.observation, case.proposal))) is None:
            if self._deadline is not None:
                countdown = COUNTDOWN.get()
                if countdown and (countdown.cut or countdown.left() < self._deadline / 2):
                    return
                costs = {name: cost for name, cost in costs.items() if name in self._asked}
            words = explain(self._blueprint, case, costs)
            if decision is not None and self._deadline is None:  # so that nobody is asked twice
                decision._details = words if known is None else words.copy()
            if self._foreign:
                words = {name: redacted_text(text) for name, text in words.items()}
            if known is not None and len(known) < _REMEMBERED:
                known[case.observation, case.proposal] = words
        if words:
            record["details"] = words

    def _add_faults(self, record: Record, decision: Decision) -> None:
        falls_back = decision.status is _FALLBACK
        if decision.error is not None:
            # Naming a conflict takes a search, which a fallback must not wait for.
            record["error"] = redacted_text(
                decision.error.brief if falls_back else str(decision.error)
            )
        if not (falls_back and self._deadline) and (broken := decision.broken):
            record["broken"] = broken

    def _listed(self, action: Any) -> Any:
        if self._actions.mixed:
            return plain(self._actions.value_one(action))
        return action.tolist() if type(action) is ndarray else action


def _rows(table: Mapping[str, Array], index: Array) -> Any:
    """Return a table of arrays as one dict of plain values for each of these rows."""
    if not table:
        return repeat(_NOTHING)
    rows: list[Record] = [{} for _ in range(len(index))]
    for name, array in table.items():
        for row, value in zip(rows, trees.take(array, index).tolist(), strict=True):
            row[name] = value
    return rows


def _is_ours(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("shieldkit.")
