"""The operators over time. Each keeps one or two numbers of state, whatever its window.

The state starts as zeros. `count` and `total` also need what leaves the window. The shield keeps
that apart from the state, which it copies for each call: see `kernel/windows.py`.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import casadi as ca

from shieldkit.errors import suggest
from shieldkit.graphs import is_nan
from shieldkit.rules.words.syntax import Unusable
from shieldkit.rules.words.terms import Algebra, Term
from shieldkit.time_units import SECONDS_IN

#: The longest window of `held`, in steps.
MAX_HELD = 10**12
#: The most steps in the windows of one rule's `count` and `total` together. Each takes 16 bytes.
MAX_SUMMED = 2**22

_SECONDS = SECONDS_IN | dict.fromkeys(("week", "weeks"), 604800.0)
_PART = re.compile(r"\s*+([0-9]++(?:\.[0-9]++)?)\s*+([A-Za-z]++)\s*+")


def steps_in(duration: str, step_seconds: float | None) -> int:
    """Return how many steps make a duration such as `'15 min'` or `'1 h 30 min'`."""
    parts = _PART.findall(duration)
    if not parts or _PART.sub("", duration):
        raise Unusable(f"{duration!r} is not a duration; write one like '15 min' or '1.5 h'")
    for _, unit in parts:
        if unit not in _SECONDS:
            hint = "did you mean 'min'?" if unit == "m" else suggest(unit, _SECONDS)
            raise Unusable(f"unknown unit of time {unit!r}; {hint}")
    if step_seconds is None:
        raise Unusable(
            f"{duration!r} needs the length of a step; give step_seconds, or a number of steps"
        )
    steps = sum(float(amount) * _SECONDS[unit] for amount, unit in parts) / step_seconds
    if steps > MAX_HELD:
        raise Unusable(f"{duration!r} is over the limit of {MAX_HELD:,} steps")
    if not math.isclose(steps, round(steps), rel_tol=1e-14, abs_tol=0):
        raise Unusable(
            f"{duration!r} is {steps:.15g} steps of {step_seconds:g} s; a window must be a whole "
            f"number of steps, such as {math.ceil(steps)}"
        )
    return round(steps)


class History:
    """One rule's state.

    Each operator takes its operand at this step, and the `doubt` that the operand holds a NaN.

    Attributes:
        state: A symbol for each number in the state.
        following: What each of them is once this step's action has been executed.
        windows: Each sum's place in the state and its length, as `Constraint.window_sums` says.
        looks_back: How many steps back its operators look, one within another.
    """

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self.state: list[Any] = []
        self.following: list[Any] = []
        self.windows: dict[int, int] = {}
        self.looks_back = 0
        self._begun: Any = None

    def previous(self, now: Term, doubt: Any, first: Term, first_doubt: Any) -> Term:
        """`first` is the operand's value before an episode's first step."""
        algebra = self._algebra
        if self._begun is None:
            self._begun = self._slot(ca.SX(1.0))
        kept = self._slot(algebra.spoilt(now.value, doubt))
        value = algebra.where(self._begun, kept, algebra.spoilt(first.value, first_doubt))
        algebra.require_number(value)
        term = Term(value, whole=now.whole and first.whole, unit=now.unit)
        return algebra.truth(term) if now.holds else term

    def held(self, now: Term, doubt: Any, steps: int) -> Term:
        algebra, raw = self._algebra, self._algebra.raw
        # How long it has held, and for how many more steps a NaN is in the window.
        run, unknown = self._slot(None), self._slot(None)
        longer = raw(ca.OP_FMIN, raw(ca.OP_ADD, run, 1.0), float(steps))
        fading = raw(ca.OP_FMAX, raw(ca.OP_SUB, unknown, 1.0), 0.0)
        self.following[-2:] = (
            algebra.where(now.value, longer, 0.0),
            algebra.where(doubt, float(steps), fading),
        )
        algebra.doubt(raw(ca.OP_NE, unknown, 0.0))
        algebra.doubt(is_nan(run))
        term = algebra.flag(raw(ca.OP_LE, float(steps), run))
        return replace(term, parts=("held", Term(run), steps))

    def total(self, now: Term, doubt: Any, steps: int) -> Term:
        algebra = self._algebra
        algebra.doubt(doubt)
        earlier = ca.SX(0.0)
        if steps > 1:
            self.windows[len(self.state)] = steps - 1
            if sum(self.windows.values()) + len(self.windows) > MAX_SUMMED:
                raise Unusable(
                    f"the windows of count and total are over the limit of {MAX_SUMMED:,} steps "
                    "in one rule"
                )
            self._slot(algebra.spoilt(now.value, doubt))
            # The shield fills the sum in. If nothing does, the rule blocks every action.
            earlier = self._slot(ca.SX(math.nan))
        return replace(algebra.apply(ca.OP_ADD, Term(earlier, whole=now.whole), now), unit="")

    def _slot(self, following: Any) -> Any:
        self.state.append(ca.SX.sym(f"state_{len(self.state)}"))
        self.following.append(following)
        return self.state[-1]
