"""Many decisions as arrays. A row that meets a fault is handed to `Faults`, as a single one is."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy import ndarray

from shieldkit.decision import Decision, Decisions, Status
from shieldkit.errors import ComponentError, ShieldError, blame
from shieldkit.pipeline.checks import returned_numbers
from shieldkit.pipeline.faults import Faults
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.pipeline.problem import Problem, all_hold
from shieldkit.pipeline.single import decide
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.discrete import MAX_JOINT_ACTIONS
from shieldkit.spaces.trees import Array

# A projector may list every action for every row; this bounds what one call must hold.
_LISTED_AT_ONCE = 2**22
# Up to this many blocked rows, look-ups row by row cost less than NumPy's fixed overhead.
_FEW_BLOCKED = 5
_LARGE = 512  # rows
_CORRECTED = int(Status.CORRECTED)


def decide_batch(parts: Parts, faults: Faults, batch: Batch) -> Decisions:
    """Decide a batch. Nothing is committed, and refusals are returned, not raised."""
    size = len(batch.rows)
    if size >= _LARGE:
        _keep_freed_memory()
    bad = _not_numbers(batch)
    if size and bad is None:
        try:
            return _Together(parts, faults, batch).decide()
        except ComponentError as error:
            return _isolate(parts, faults, batch.in_numpy(), error)
    batch = batch.in_numpy()
    decisions = _blank(parts, batch)
    if bad is not None:
        good = np.flatnonzero(~bad)
        _scatter(decisions, good, decide_batch(parts, faults, _cleaned(parts, batch.take(good))))
        for index in np.flatnonzero(bad).tolist():
            place(decisions, index, decide(parts, faults, _case(parts, batch, index)))
    return decisions


def place(decisions: Decisions, index: int, decision: Decision) -> None:
    """Put a decision that was made by itself into its row."""
    decisions._alone[index] = decision
    decisions.status[index] = int(decision.status)
    action = 0 if decision.action is None else decision.action
    if type(action) is not int:
        action = tensors.beside(np.asarray(action), decisions.action)
    decisions.action[index] = action
    for name, cost in decision.costs.items():
        if name not in decisions.costs:
            decisions.costs[name] = np.zeros(len(decisions))
        decisions.costs[name][index] = cost


class _Together:
    """Decides a batch whose inputs are all numbers. Raises if a component does."""

    def __init__(self, parts: Parts, faults: Faults, batch: Batch) -> None:
        self.parts, self.faults, self.batch = parts, faults, batch
        self.problem = Problem(parts, batch, parts.frames(batch.observations, batch.rows))
        actions, costs = self.problem._verify(batch.proposals)
        self.decisions = Decisions(actions, np.zeros(len(actions), np.int8), batch.proposals, costs)

    def decide(self) -> Decisions:
        costs = self.decisions.costs
        blocked = (~_safe(costs, len(self.batch.rows))).nonzero()[0]
        if not len(blocked) or (len(blocked) <= _FEW_BLOCKED and self._correct_singly(blocked)):
            return self.decisions
        unknown = trees.nan_rows(trees.take(costs, blocked))
        if unknown is not None:
            for index, case, row_costs in self._cases(blocked[unknown]):
                self._fail(index, case, self.faults.nan_cost(case, row_costs))
            blocked = blocked[~unknown]
        actions = self.parts.actions
        stride = len(self.decisions)
        if isinstance(actions, DiscreteActions) and actions.count <= MAX_JOINT_ACTIONS:
            stride = max(1, _LISTED_AT_ONCE // actions.count)
        for start in range(0, len(blocked), stride):
            self._correct(blocked[start : start + stride])
        return self.decisions

    def _correct_singly(self, blocked: Array) -> bool:
        """Decide these rows one by one, if that is quicker. Return whether it was done."""
        parts, batch = self.parts, self.batch
        if not parts.quick_singly or parts.device is not None:
            return False
        alone = {i: decide(parts, self.faults, batch.case(i)) for i in blocked.tolist()}
        if any(decision._multipliers for decision in alone.values()):
            return False  # they would be missing from the batch's arrays
        for index, decision in alone.items():
            place(self.decisions, index, decision)
        return True

    def _correct(self, blocked: Array) -> None:
        problem = self.problem
        if len(blocked) < len(problem):
            problem = problem.take(blocked)
        # The projector gets an object of its own, so nothing that it sets reaches verification.
        offered, found, multipliers = self._project(
            Problem(self.parts, problem._batch, problem._frames)
        )
        kept = np.arange(len(blocked))
        if found is not None:
            self._give_up(blocked[~found])
            kept = np.flatnonzero(found)
            if not len(kept):
                return
            problem = problem.take(kept)

        actions, verified = problem._verify(offered)
        safe = _safe(verified, len(kept))
        if np.count_nonzero(safe) < len(safe):
            for at in np.flatnonzero(~safe).tolist():
                index = int(blocked[kept[at]])
                case, costs = self.batch.case(index), self.parts.listed(verified, at)
                self._fail(index, case, self.faults.unverified(case, trees.row(offered, at), costs))
            index_safe = np.flatnonzero(safe)
            if not len(index_safe):
                return
            problem, kept = problem.take(index_safe), kept[index_safe]
            actions, verified = trees.take((actions, verified), index_safe)

        if len(kept) < len(blocked):
            blocked, multipliers = blocked[kept], trees.take(multipliers, kept)
        scores = self.parts.scores(problem._batch.observations, actions, verified)
        decisions = self.decisions
        _put(decisions.action, blocked, actions)
        decisions.status[blocked] = _CORRECTED
        _put_named(decisions.scores, blocked, scores, len(decisions))
        _put_named(decisions.multipliers, blocked, multipliers, len(decisions))

    def _give_up(self, unsolved: Array) -> None:
        """Fall back or refuse in the rows for which the projector found nothing."""
        decisions, fallback, actions = self.decisions, self.faults.fallback, None
        if fallback is not None:
            problem = self.problem.take(unsolved)
            actions = fallback.actions(problem._batch, problem._frames)
        if actions is None:
            for index, case, costs in self._cases(unsolved):
                self._fail(index, case, self.faults.none_found(case, costs))
        else:
            _put(decisions.action, unsolved, tensors.beside(actions, decisions.action))
            decisions.status[unsolved] = Status.FALLBACK
            decisions._error = partial(self.faults.none_found_in, self.batch, decisions.costs)

    def _project(self, problem: Problem) -> tuple[Array, Array | None, dict[str, Array]]:
        """Return the finite actions that were found, which rows have one, and the multipliers."""
        size, space = len(problem), self.parts.actions
        label = f"projector {self.parts.projector.name!r}"
        try:
            actions, found, multipliers = self.parts.projector.project(problem)
            usable: Any = None
            if found is not None:
                usable = np.asarray(tensors.moved(found, None), bool).reshape(size)
            offered = tensors.as_array(actions)
            if tensors.kind(offered) == "f":
                offered = tensors.moved(offered, None)
                if not np.isfinite(offered).all():
                    finite = np.isfinite(offered).reshape(size, -1).all(axis=1)
                    usable = finite if usable is None else usable & finite
            if usable is not None and np.count_nonzero(usable) == size:
                usable = None
            if usable is not None:
                offered = offered[tensors.beside(usable, offered)]
            count = size if usable is None else len(offered)
            offered = space.parse_in_place(offered, count, "its actions")
            given = trees.moved(dict(multipliers), None).items() if multipliers else ()
            priced = {name: returned_numbers(m, (size,), label) for name, m in given}
            return tensors.beside(offered, self.batch.proposals), usable, priced
        except Exception as error:
            raise blame(label, error)  # noqa: B904 (`blame` sets the cause)

    def _cases(self, indices: Array) -> Iterator[tuple[int, Case, list[float | None]]]:
        for index in indices.tolist():
            yield index, self.batch.case(index), self.parts.listed(self.decisions.costs, index)

    def _fail(self, index: int, case: Case, error: ShieldError) -> None:
        costs = self.parts.listed(self.decisions.costs, index)
        place(self.decisions, index, self.faults.resolve(case, costs, error))


@cache
def _keep_freed_memory() -> None:
    """Free one large untouched block, after which glibc keeps twice its size for reuse.

    Otherwise it hands each batch's arrays back to the system, and page faults double the time.
    """
    np.empty(2**23, np.uint8)


def _safe(costs: dict[str, Array], size: int) -> Array:
    """Return which rows are safe, in NumPy, where the bookkeeping of rows is done."""
    safe: Array = tensors.moved(all_hold(costs, (size,)), None)
    return safe


def _isolate(parts: Parts, faults: Faults, batch: Batch, error: ComponentError) -> Decisions:
    """A component failed on the batch: find the rows that make it fail, and save the others."""
    cases = [batch.case(index) for index in range(len(batch.rows))]
    alone = [decide(parts, faults, case) for case in cases]
    if not any(isinstance(decision.error, ComponentError) for decision in alone):
        # No row is to blame, so the component cannot be trusted on any.
        alone = [faults.resolve(case, [], error) for case in cases]
    decisions = _blank(parts, batch)
    for index, decision in enumerate(alone):
        place(decisions, index, decision)
    return decisions


def _not_numbers(batch: Batch) -> Array | None:
    """Return which rows have NaN or a forbidden infinity in their inputs, or None if none has."""
    bad = trees.nan_rows(
        batch.observations if batch.values is None else (batch.observations, batch.values)
    )
    for array in (batch.proposals, batch.metric):
        if type(array) is ndarray and array.dtype.kind == "f" and not np.isfinite(array).all():
            here: Any = ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
            bad = here if bad is None else bad | here
    return bad


def _cleaned(parts: Parts, batch: Batch) -> Batch:
    """Integers that shared an array with NaN were held as floats: make them integers again."""
    batch.observations = parts.observations.many(batch.observations, len(batch.rows))
    if isinstance(parts.actions, DiscreteActions):
        batch.proposals = batch.proposals.astype(parts.actions.dtype)
    return batch


def _case(parts: Parts, batch: Batch, index: int) -> Case:
    """As `_cleaned`, for one row, of which a part is not a number."""
    case = batch.case(index)
    case.observation = parts.observations.one(case.observation)
    if isinstance(parts.actions, DiscreteActions) and np.isfinite(case.proposal).all():
        case.proposal = parts.actions.parse_one(np.asarray(case.proposal, np.int64), "the action")
    return case


def _blank(parts: Parts, batch: Batch) -> Decisions:
    size = len(batch.rows)
    actions = np.zeros((size, *parts.actions.shape), parts.actions.dtype)
    return Decisions(actions, np.zeros(size, np.int8), batch.proposals)


def _scatter(decisions: Decisions, rows: Array, part: Decisions) -> None:
    """Write the decisions of some rows into those of the whole batch."""
    _put(decisions.action, rows, part.action)
    decisions.status[rows] = part.status
    for field in ("costs", "scores", "multipliers"):
        _put_named(getattr(decisions, field), rows, getattr(part, field), len(decisions))
    if part._error is not None:
        part._alone |= {at: part[at] for at in np.flatnonzero(part.status > 1).tolist()}
    decisions._alone.update((int(rows[at]), one) for at, one in part._alone.items())


def _put_named(whole: dict[str, Array], rows: Array, some: dict[str, Array], size: int) -> None:
    """As `_put` for each name. An array that `whole` lacks starts as `size` rows of zeros."""
    for name, array in some.items():
        if len(rows) == size:
            whole[name] = array
        else:
            if name not in whole:
                whole[name] = np.zeros((size, *array.shape[1:]))
            _put(whole[name], rows, array)


def _put(whole: Array, rows: Array, some: Array) -> None:
    """`whole[rows] = some`, made several times quicker by viewing a row as one opaque item."""
    if type(whole) is not ndarray:
        rows = tensors.beside(rows, whole)
    elif whole.ndim > 1 and some.size and some.dtype == whole.dtype and whole.flags.c_contiguous:
        item = np.dtype((np.void, some[0].nbytes))
        whole = whole.reshape(len(whole), -1).view(item)[:, 0]
        some = np.ascontiguousarray(some).reshape(len(some), -1).view(item)[:, 0]
    whole[rows] = some
