"""How a shield lends a constraint its state, as `self.state`, for the length of one call.

The loan lives in a context variable and not in the constraint. So one constraint can serve many
shields and threads, and may be frozen.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array


@dataclass(slots=True)
class Loan:
    """`borrowers` are a constraint, and those that it holds and shares its state with."""

    borrowers: tuple[object, ...]
    state: Any


LOAN: ContextVar[Loan | None] = ContextVar("shieldkit_loan", default=None)
_ASKED: ContextVar[list[tuple[object, Any]] | None] = ContextVar("shieldkit_asked", default=None)


def loan_to(constraint: object) -> Loan | None:
    """Return the running call's loan, if this constraint is one of its borrowers."""
    loan = LOAN.get()
    for borrower in () if loan is None else loan.borrowers:
        if borrower is constraint:
            return loan
    return None


def noted(initial_state: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a class's `initial_state`, so that `first_state` can tell who was asked."""

    @wraps(initial_state)
    def asked(self: object) -> Any:
        return _note(self, initial_state(self))

    return asked


def _note(constraint: object, state: Any) -> Any:
    # Apart from `asked`, which is pickled by value with a script's class: a ContextVar cannot be.
    if (answers := _ASKED.get()) is not None:
        answers.append((constraint, state))
    return state


def first_state(constraint: Any) -> tuple[Array | None, tuple[Any, ...]]:
    """Return a constraint's initial state, and those that it holds whose own it passed on."""
    answers: list[tuple[object, Any]] = []
    token = _ASKED.set(answers)
    try:
        state = constraint.initial_state()
    finally:
        _ASKED.reset(token)
    held = tuple(one for one, given in answers if given is state and one is not constraint)
    return (None, ()) if state is None else (np.array(state, np.float64), held)
