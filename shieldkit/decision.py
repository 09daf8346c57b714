"""What a shield decided, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from shieldkit.errors import ShieldError
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


class Status(IntEnum):
    """What became of a proposal. In shadow mode, what would have become of it."""

    PASSED = 0  #: it satisfied every constraint
    CORRECTED = 1  #: a verified action replaced it
    FALLBACK = 2  #: nothing was verified, and the declared fallback replaced it
    REFUSED = 3  #: nothing was verified, and the shield raised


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
        scores: Each risk scorer's score for the replacement, if there was one.
        multipliers: The projector's Lagrange multipliers by constraint, if it has any.
        would_execute: In shadow mode, the action that a live shield would have released.
        error: Why nothing was verified, if the status is `FALLBACK` or `REFUSED`.
    """

    # Class-level defaults keep a passing decision cheap to make.
    would_execute: Any = None
    error: ShieldError | None = None
    _scores: dict[str, float] | None = None
    _multipliers: dict[str, Any] | None = None
    _details: dict[str, str] | Callable[[], dict[str, str]] | None = None

    def __init__(
        self,
        action: Any,
        status: Status,
        proposal: Any,
        names: Sequence[str],
        costs: Sequence[float | None],
    ) -> None:
        self.action = action
        self.status = status
        self.proposal = proposal
        self._names = names
        self._costs = costs

    @property
    def costs(self) -> dict[str, float]:
        """The proposal's worst cost under each constraint that was asked; `<= 0` is safe."""
        return {n: c for n, c in zip(self._names, self._costs, strict=False) if c is not None}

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
    def scores(self) -> dict[str, float]:
        return self._scores or {}

    @property
    def multipliers(self) -> dict[str, Any]:
        return self._multipliers or {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_details": self.details}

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
        costs: The proposals' worst costs by constraint, each [B].
        scores: The replacements' risk scores by scorer, each [B], and 0 in other rows.
        multipliers: The projector's multipliers by constraint, each [B] or [B, k].
        would_execute: In shadow mode, what a live shield would have released, likewise.
    """

    action: Array
    status: Array
    proposal: Array
    costs: dict[str, Array] = field(default_factory=dict)
    scores: dict[str, Array] = field(default_factory=dict)
    multipliers: dict[str, Array] = field(default_factory=dict)
    would_execute: Array | None = None
    # The rows that were decided one by one, because of a fault.
    _alone: dict[int, Decision] = field(default_factory=dict, repr=False)
    _details: Callable[[int], dict[str, str]] | None = field(default=None, repr=False)
    # Words the error of a row that fell back together with others.
    _error: Callable[[int], ShieldError] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator[Decision]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Decision:
        index = range(len(self))[index]
        if index in self._alone:
            return self._alone[index]
        decision = Decision(
            trees.row(self.action, index),
            Status(trees.row(self.status, index)),
            trees.row(self.proposal, index),
            list(self.costs),
            list(trees.figures(self.costs, index).values()),
        )
        if self.would_execute is not None:
            decision.would_execute = trees.row(self.would_execute, index)
        if decision.status == Status.CORRECTED:
            decision._scores = trees.figures(self.scores, index)
            decision._multipliers = trees.figures(self.multipliers, index)
        elif decision.status and self._error is not None:
            decision.error = self._error(index)
        if decision.status and (details := self._details):
            decision._details = lambda: details(index)
        return decision

    @property
    def reasons(self) -> list[tuple[Reason, ...]]:
        """Each row's reasons."""
        return [
            self[index].reasons if status else ()
            for index, status in enumerate(self.status.tolist())
        ]

    def move(self, device: Any) -> None:
        """Put the arrays on a torch device, or into NumPy for None."""
        for name in _ARRAYS:
            setattr(self, name, trees.moved(getattr(self, name), device))

    def __getstate__(self) -> dict[str, Any]:
        blocked = {
            index: self[index] for index, status in enumerate(self.status.tolist()) if status
        }
        return self.__dict__ | {"_alone": blocked, "_details": None, "_error": None}
