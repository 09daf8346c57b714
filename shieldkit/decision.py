"""What a shield decided, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shieldkit.errors import ShieldError
from shieldkit.spaces import Actions, trees
from shieldkit.spaces.trees import Array


class Status(IntEnum):
    """What became of a proposal. In shadow mode, what would have become of it.

    Attributes:
        PASSED: 0. It satisfied every constraint.
        CORRECTED: 1. A verified action replaced it.
        FALLBACK: 2. Nothing was verified, and the declared fallback replaced it.
        REFUSED: 3. Nothing was verified, and the shield raised.
        RELAXED: 4. Not every constraint could hold. The hard ones do, and soft ones gave way.
    """

    PASSED = 0
    CORRECTED = 1
    FALLBACK = 2
    REFUSED = 3
    RELAXED = 4


_STATUSES = tuple(Status)
_REFUSED = int(Status.REFUSED)  # NumPy is slow to convert an enum's member
_NO_ROWS = np.zeros(0, int)


class Reason(NamedTuple):
    """A constraint that rejected a proposal. The cost is positive, or NaN if it gave none."""

    constraint: str
    cost: float


class Decision:
    """One proposal's fate.

    Attributes:
        action: The action to execute. None in a refused decision.
        status: What became of the proposal.
        proposal: The action that the policy asked for.
        costs: The proposal's worst cost under each constraint that was asked; `<= 0` is safe.
        scores: Each risk scorer's score for the replacement, if there was one.
        multipliers: The projector's Lagrange multipliers by constraint, if it has any.
        would_execute: In shadow mode, the action that a live shield would have released.
        error: Why nothing was verified, if the status is `FALLBACK` or `REFUSED`.
        late: Whether the shield's deadline stopped a search, or passed before the call ended.
    """

    late = False
    would_execute: Any = None
    error: ShieldError | None = None
    _unverified = _unchanged = False
    _broken: dict[str, float] | Callable[[], dict[str, float]] | None = None
    _details: dict[str, str] | Callable[[], dict[str, str]] | None = None

    def __init__(self, action: Any, status: Status, proposal: Any, costs: dict[str, float]) -> None:
        self.action = action
        self.status = status
        self.proposal = proposal
        self.costs = costs

    @cached_property
    def scores(self) -> dict[str, float]:
        return {}

    @cached_property
    def multipliers(self) -> dict[str, Any]:
        return {}

    @property
    def reasons(self) -> tuple[Reason, ...]:
        """The constraints that rejected the proposal, in the shield's order."""
        return tuple([Reason(name, cost) for name, cost in self.costs.items() if not cost <= 0.0])

    @property
    def details(self) -> dict[str, str]:
        """Why each constraint that can explain itself rejected the proposal, in words.

        The constraints are asked when this is first read, so read it before outside values change.
        """
        if callable(self._details):
            self._details = self._details()
        return self._details or {}

    @property
    def broken(self) -> dict[str, float]:
        """The violation of each constraint that a `RELAXED` or `FALLBACK` action breaks.

        That is the sum of its positive costs, 1 for a yes/no rule, or NaN if it cannot tell. For a
        fallback the constraints are asked when this is first read, as with `details`.
        """
        if callable(self._broken):
            self._broken = self._broken()
        return self._broken or {}

    @property
    def replaced(self) -> bool:
        """Whether the proposal was turned down. A `RELAXED` one stands if nothing is better."""
        return bool(self.status) and not self._unchanged

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_details": self.details, "_broken": self.broken}

    def __repr__(self) -> str:
        return (
            f"Decision(action={self.action!r}, status={self.status.name}, "
            f"proposal={self.proposal!r}, reasons={list(self.reasons)})"
        )


_ARRAYS = ("action", "status", "proposal", "costs", "scores", "multipliers", "would_execute")


@dataclass(eq=False)
class Decisions:
    """A batch of decisions as arrays. `decisions[i]` is row i as a `Decision`.

    The arrays are tensors if the shield was given tensors. A `Decision` never holds one.

    Attributes:
        action: The actions to execute, [B, ...]. A refused row holds no action, only zeros.
        status: `Status` values as int8, [B].
        proposal: The actions that the policy asked for, [B, ...].
        costs: The proposals' worst costs by constraint, each [B]; 0 where it was not asked.
        scores: The replacements' risk scores by scorer, each [B], and 0 in other rows.
        multipliers: The projector's multipliers by constraint, each [B] or [B, k].
        would_execute: In shadow mode, what a live shield would have released, likewise.
        late: Whether the call was late, as in a `Decision`. That holds for all its rows.
    """

    action: Array
    status: Array
    proposal: Array
    costs: dict[str, Array] = field(default_factory=dict)
    scores: dict[str, Array] = field(default_factory=dict)
    multipliers: dict[str, Array] = field(default_factory=dict)
    would_execute: Array | None = None
    late: bool = False

    def __post_init__(self) -> None:
        self._unverified = False  # whether any row fell back or was refused
        self._errors: dict[int, ShieldError] = {}
        self._unjudged: dict[int, dict[str, float]] = {}  # the costs of such rows
        self._broken: dict[str, Array] = {}  # by soft constraint, in the relaxed rows
        self._unchanged: list[int] = []  # the relaxed rows whose proposal stands
        self._fallbacks: Any = None  # the actions, and what finds the violations of one
        self._unpickled: list[Decision] = []
        self._value_one: Callable[[Any], Any] | None = None  # set once mixed actions are unpacked
        # Words cost time, so a row's are only found when it is read, from its inputs and costs.
        self._cases: Callable[[Array], list[Any]]
        self._none_found: Callable[[Any, Mapping[str, float]], ShieldError]
        self._explain: Callable[[Any, Mapping[str, float]], dict[str, str]]

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator[Decision]:
        return iter(self._rows(np.arange(len(self))) if len(self) else ())

    def __getitem__(self, index: int) -> Decision:
        return self._rows(np.array([range(len(self))[index]]))[0]

    @property
    def reasons(self) -> list[tuple[Reason, ...]]:
        """Each row's reasons."""
        return [decision.reasons for decision in self]

    @property
    def broken(self) -> list[dict[str, float]]:
        """The constraints that each row's action breaks, with their violations."""
        return [decision.broken for decision in self]

    @property
    def replaced(self) -> Array:
        """Which proposals were turned down, as bools [B]."""
        replaced: Array = self.status != 0
        replaced[self._unchanged] = False
        return replaced

    def move(self, device: Any) -> None:
        """Put the arrays on a torch device, or into NumPy for None."""
        for name in _ARRAYS:
            if (arrays := getattr(self, name)) is not None:
                setattr(self, name, trees.moved(arrays, device))

    def _rows(self, index: Array, cases: list[Any] | None = None) -> list[Decision]:
        """Return some rows one by one, converting each array only once."""
        if self._unpickled:
            return [self._unpickled[row] for row in index.tolist()]

        def column(array: Array) -> Array:
            taken: Array = trees.moved(trees.take(array, index), None)
            return taken

        actions, statuses = trees.rows(column(self.action)), column(self.status).tolist()
        shadowed = None if self.would_execute is None else trees.rows(column(self.would_execute))
        costs, scores, multipliers = [
            [(name, trees.plain_rows(column(array))) for name, array in table.items()]
            for table in (self.costs, self.scores, self.multipliers)
        ]
        cases = cases or self._cases(index)
        decisions, unchanged = [], set(self._unchanged)
        for at, (row, case) in enumerate(zip(index.tolist(), cases, strict=True)):
            status = _STATUSES[statuses[at]]
            cost = self._unjudged[row] if row in self._unjudged else {n: c[at] for n, c in costs}
            decision = Decision(actions[at], status, case.proposal, cost)
            if self.late:
                decision.late = True
            if self._value_one is not None:
                decision.proposal = self._value_one(case.proposal)
            if shadowed is not None:
                decision.would_execute = None if status is Status.REFUSED else shadowed[at]
            if status:
                decision._details = partial(self._explain, case, cost)
                if status is Status.CORRECTED:
                    decision.scores = {name: listed[at] for name, listed in scores}
                    decision.multipliers = {name: listed[at] for name, listed in multipliers}
                elif status is Status.RELAXED:
                    decision.scores = {name: listed[at] for name, listed in scores}
                    amounts = {name: each.item(row) for name, each in self._broken.items()}
                    decision._broken = {n: amounts[n] for n in cost if amounts.get(n)}
                    decision._unchanged = row in unchanged
                else:
                    decision.error = self._errors.get(row) or self._none_found(case, cost)
                    if status is Status.FALLBACK:
                        chosen, judge = self._fallbacks
                        decision._broken = partial(judge, case, trees.row(chosen, row))
                    if status is Status.REFUSED and shadowed is None:
                        decision.action = None
            decisions.append(decision)
        return decisions

    # The kernel fills a batch in through the methods below.

    def _refused(self) -> Array:
        return refused_rows(self.status)

    def _refuse(self, row: int, error: ShieldError, costs: dict[str, float] | None = None) -> None:
        """Take back whatever a row was given. `costs` are those of a row that was not judged."""
        self.action[row], self.status[row], self._errors[row] = 0, Status.REFUSED, error
        if self._unchanged:
            self._unchanged = [other for other in self._unchanged if other != row]
        if costs is not None:
            self._unjudged[row] = costs
            for name in self.costs.keys() | costs.keys():
                self.costs.setdefault(name, np.zeros(len(self)))[row] = costs.get(name, 0.0)

    def _set(self, rows: Array, action: Array, status: Array, **tables: dict[str, Array]) -> None:
        """Write what was decided for some rows."""
        self.action[rows], self.status[rows] = action, status
        for table, columns in tables.items():
            whole = getattr(self, table)
            for name, some in columns.items():
                whole[name] = _with_rows(whole.get(name), rows, some, len(self))

    def __getstate__(self) -> dict[str, Any]:
        unworded = dict.fromkeys(("_cases", "_none_found", "_explain", "_value_one", "_fallbacks"))
        return self.__dict__ | unworded | {"_unpickled": list(self)}


def refused_rows(status: Array) -> Array:
    """Return the positions of `REFUSED` among int8 statuses. Their bytes are quicker to search."""
    return (status == _REFUSED).nonzero()[0] if _REFUSED in status.tobytes() else _NO_ROWS


def _with_rows(whole: Array | None, rows: Array, some: Array, size: int) -> Array:
    """Return `whole`, or zeros, with these rows set. Groups of rows may differ in width."""
    if whole is None:
        whole = np.zeros((size, *some.shape[1:]))
    elif whole.shape[1:] != some.shape[1:]:
        whole, some = whole.reshape(size, -1), some.reshape(len(rows), -1)
        width = max(whole.shape[1], some.shape[1])
        whole, some = (np.pad(a, ((0, 0), (0, width - a.shape[1]))) for a in (whole, some))
    whole[rows] = some
    return whole


def unpack(decided: Decision | Decisions, space: Actions) -> None:
    """Put a decision's mixed actions, which the kernel holds flat, into the space's own form."""
    value: Callable[[Any], Any] = space.value_one
    if isinstance(decided, Decisions):
        decided._value_one, value = value, space.value
    decided.action, decided.proposal = value(decided.action), value(decided.proposal)
    if decided.would_execute is not None:
        decided.would_execute = value(decided.would_execute)
