"""Single numbers and truths as expressions, and the costs that say how far a truth is from holding.

A truth carries two lists of costs: `holds`, all `<= 0` exactly where it is true, and `fails`,
likewise where it is false. So `not` swaps them, `and` joins the first kind, and `or` the second.
The other list needs a choice. Where one side cannot be changed by moving the action's numbers, it
only switches the other side's costs off, and these stay as linear as they were.

Arithmetic keeps a NaN by itself. Whatever could drop one notes a *doubt* instead, and the rule's
costs are NaN wherever any doubt is true.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import casadi as ca

from shieldkit.graphs import is_nan, where
from shieldkit.rules.words.syntax import Unusable
from shieldkit.rules.words.units import require_alike

#: The most operations that one rule may compile to.
MAX_OPERATIONS = 50_000

# The least positive number that no processor flushes to zero. Added to a difference, it changes
# nothing but a tie.
_TIE = sys.float_info.min
# The cost of what is true with no margin to speak of, or is switched off.
_IDLE = -1.0
_MOST_CASES = 8
_KEEP_WHOLE = {
    *(ca.OP_ADD, ca.OP_SUB, ca.OP_MUL, ca.OP_NEG, ca.OP_SQ),
    *(ca.OP_FABS, ca.OP_FMAX, ca.OP_FMIN, ca.OP_FMOD),
}
_MAKE_WHOLE = {ca.OP_FLOOR, ca.OP_CEIL, ca.OP_SIGN}
_KEEP_UNIT = {ca.OP_ADD, ca.OP_SUB, ca.OP_NEG, ca.OP_FABS, ca.OP_FMAX, ca.OP_FMIN, ca.OP_HYPOT}
_DROP_NAN = {ca.OP_POW, ca.OP_HYPOT}
OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "==": "!=", "!=": "=="}


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """One number. A truth is 0 or 1, and has costs.

    Attributes:
        whole: It is a whole number, if it is finite.
        acts: It depends on the candidate action.
        moves: It depends on the action's numbers, as opposed to its switches.
        digits: If it is one floating-point element of the action, the bits in its significand.
        unsigned: It is one element of the action, and its bounds keep it from being negative.
        graded: The costs tell how far, and not just whether.
        cases: If it moves only by jumping: a truth, and its values where that is true and false.
        parts: How a truth was made, for explanations: an operator, then its operands.
    """

    value: Any
    whole: bool = False
    acts: bool = False
    moves: bool = False
    digits: int = 0
    holds: tuple[Any, ...] = ()
    fails: tuple[Any, ...] = ()
    graded: bool = False
    cases: tuple[Term, Term, Term] | None = None
    parts: tuple[Any, ...] = ()
    unsigned: bool = False
    text: str = ""
    unit: str = ""

    @property
    def constant(self) -> float | None:
        return float(self.value) if self.value.is_constant() else None


def number(value: float) -> Term:
    return Term(ca.SX(float(value)), whole=float(value).is_integer())


class Algebra:
    """Builds terms, counts the operations and collects the doubts. Use it inside `exact()`.

    Args:
        tolerance: Given a difference that moves, and its two sides, how near to zero is equal.
    """

    def __init__(self, tolerance: Callable[[Any, Any, Any], Any]) -> None:
        self._tolerance = tolerance
        self._doubts: list[Any] = []
        self._operations = 0

    # Bare expressions

    def spend(self, operations: int) -> None:
        self._operations += operations
        if self._operations > MAX_OPERATIONS:
            raise Unusable(
                f"it takes more than the limit of {MAX_OPERATIONS:,} operations; split it into "
                "several rules, or write it as a function for sk.limit"
            )

    def raw(self, operation: int, *operands: Any) -> Any:
        self.spend(1)
        return (ca.SX.unary if len(operands) == 1 else ca.SX.binary)(operation, *operands)

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        self.spend(4)
        return where(condition, chosen, otherwise)

    def folded(self, operation: int, values: Sequence[Any]) -> Any:
        result, *rest = values
        for value in rest:
            result = self.raw(operation, result, value)
        return result

    # Doubts

    def doubt(self, condition: Any) -> None:
        if not condition.is_zero():
            self._doubts.append(condition)

    def require_number(self, value: Any) -> None:
        self.spend(1)
        self.doubt(is_nan(value))

    @contextmanager
    def apart(self) -> Iterator[list[Any]]:
        """Collect the doubts of what is built inside, and keep them from the rest of the rule."""
        outer, self._doubts = self._doubts, []
        try:
            yield self._doubts
        finally:
            self._doubts = outer

    def any_of(self, doubts: Sequence[Any]) -> Any:
        return self.folded(ca.OP_OR, doubts) if doubts else ca.SX(0.0)

    def spoilt(self, value: Any, doubt: Any) -> Any:
        """Return the value, or NaN where the doubt is true."""
        return value if doubt.is_zero() else self.where(doubt, math.nan, value)

    # Numbers

    def apply(self, operation: int, *operands: Term) -> Term:
        if operation in (ca.OP_ADD, ca.OP_SUB, ca.OP_FMAX, ca.OP_FMIN):
            require_alike(*(operand.unit for operand in operands))
        value = self.raw(operation, *(operand.value for operand in operands))
        for operand in operands:
            # CasADi works constants out itself, and its own `fmax` and `fmin` drop a NaN.
            if operation in _DROP_NAN or operand.value.is_constant():
                self.require_number(operand.value)
        whole = operation in _KEEP_WHOLE and all(operand.whole for operand in operands)
        return Term(
            value,
            whole=whole or operation in _MAKE_WHOLE,
            acts=any(operand.acts for operand in operands),
            moves=any(operand.moves for operand in operands),
            cases=self._by_cases(lambda *each: self.apply(operation, *each), operands),
            unit=_shared_unit(operands) if operation in _KEEP_UNIT else "",
        )

    def choose(self, condition: Term, chosen: Term, otherwise: Term) -> Term:
        condition, both = self.truth(condition), (chosen, otherwise)
        if chosen.holds and otherwise.holds:
            first = self.either([self.negation(condition), chosen])
            return self.both([first, self.either([condition, otherwise])])
        for branch in both:
            self.require_number(branch.value)
        jumps = condition.moves and not (chosen.moves or otherwise.moves)
        return Term(
            self.where(condition.value, chosen.value, otherwise.value),
            whole=chosen.whole and otherwise.whole,
            acts=any(term.acts for term in (condition, *both)),
            moves=any(term.moves for term in (condition, *both)),
            cases=(condition, *both) if jumps else None,
            unit=_shared_unit(both),
        )

    def _by_cases(
        self, function: Callable[..., Term], operands: Sequence[Term]
    ) -> tuple[Term, Term, Term] | None:
        """Work `count(power > 0, 9)` out for both answers, as it has no slope to follow."""
        moving = [(at, _cases_of(term)) for at, term in enumerate(operands) if term.moves]
        if not moving or not all(cases for _, cases in moving):
            return None
        if math.prod(map(_count_cases, operands)) > _MOST_CASES:
            return None
        at, cases = moving[0]
        assert cases is not None
        with self.apart():  # the real value has its own doubts
            yes, no = (function(*operands[:at], case, *operands[at + 1 :]) for case in cases[1:])
        return cases[0], yes, no

    # Truths

    def flag(self, value: Any, acts: bool = False) -> Term:
        """Return a truth with no margin."""
        holds = self.where(value, _IDLE, 1.0)
        return Term(value, True, acts, holds=(holds,), fails=(self.raw(ca.OP_NEG, holds),))

    def truth(self, term: Term) -> Term:
        """Return a number as Python would judge it: true unless it is zero."""
        if term.holds:
            return term
        if term.moves:
            return replace(self.compare("!=", term, number(0)), text=term.text)
        self.require_number(term.value)
        return replace(self.flag(self.raw(ca.OP_NE, term.value, 0.0), term.acts), text=term.text)

    def negation(self, term: Term) -> Term:
        term = self.truth(term)
        value = self.raw(ca.OP_NOT, term.value)
        return replace(term, value=value, holds=term.fails, fails=term.holds, parts=("not", term))

    def both(self, terms: Sequence[Term]) -> Term:
        terms = [self.truth(term) for term in terms]
        if len(terms) == 1:
            return terms[0]
        value, parts = self.folded(ca.OP_AND, [term.value for term in terms]), ("and", *terms)
        acts, moves = any(term.acts for term in terms), any(term.moves for term in terms)
        if not any(term.graded for term in terms):
            return replace(self.flag(value, acts), parts=parts)
        holds = [cost for term in terms if term.graded for cost in term.holds]
        if plain := [term.value for term in terms if not term.graded]:
            holds.append(self.where(self.folded(ca.OP_AND, plain), _IDLE, 1.0))
        self.spend(len(holds))

        # It fails as soon as one part does, so the cost of that is the least of the parts'.
        ways = [term for term in terms if (term.moves if moves else term.graded)]
        fails = ways[0].fails
        if len(ways) > 1:
            fails = (self.folded(ca.OP_FMIN, [self.folded(ca.OP_FMAX, w.fails) for w in ways]),)
        if given := [term.value for term in terms if not (term.moves if moves else term.graded)]:
            needed = self.folded(ca.OP_AND, given)
            fails = tuple(self.where(needed, cost, _IDLE) for cost in fails)
        return Term(value, True, acts, moves, 0, tuple(holds), fails, graded=True, parts=parts)

    def either(self, terms: Sequence[Term]) -> Term:
        terms = [self.truth(term) for term in terms]
        if len(terms) == 1:
            return terms[0]
        neither = self.both([self.negation(term) for term in terms])
        return replace(self.negation(neither), parts=("or", *terms))

    def implies(self, condition: Term, term: Term) -> Term:
        """Return `not condition or term`, with the term's own costs wherever that is possible."""
        condition = self.truth(condition)
        if not condition.moves:
            plain = self.flag(condition.value, condition.acts)
            condition = replace(plain, parts=condition.parts, text=condition.text)
        return self.either([term, self.negation(condition)])

    def compare(self, operator: str, left: Term, right: Term) -> Term:
        require_alike(left.unit, right.unit)
        if operator in ("<", ">", "!="):
            found = self.negation(self.compare(OPPOSITE[operator], left, right))
        elif cases := self._by_cases(lambda *sides: self.compare(operator, *sides), (left, right)):
            self.require_number(self.raw(ca.OP_SUB, left.value, right.value))
            found = self.choose(*cases)
        else:
            found = self._unstrict(
                operator, *((right, left) if operator == ">=" else (left, right))
            )
        return replace(found, parts=(operator, left, right), text="")

    def _unstrict(self, operator: str, low: Term, high: Term) -> Term:
        """A rounded difference has the sign of the true one, so these costs are never wrong."""
        moves, whole = low.moves or high.moves, low.whole and high.whole
        if operator == "==" and not low.moves:
            low, high = high, low
        lone = operator == "==" and low.digits and not high.moves
        target = self._rounded(high.value, low.digits) if lone else high.value
        gap = self.raw(ca.OP_SUB, low.value, target)
        self.require_number(gap)
        holds = [gap, self.raw(ca.OP_NEG, gap)] if operator == "==" else [gap]
        if operator == "==" and moves and not (whole or lone):
            tolerance = self._tolerance(gap, low.value, high.value)
            holds = [self.raw(ca.OP_SUB, cost, tolerance) for cost in holds]
        worst = self.folded(ca.OP_FMAX, holds)
        value, acts = self.raw(ca.OP_LE, worst, 0.0), low.acts or high.acts
        if operator == "==" and low.unsigned and high.constant == 0:
            holds, worst = [gap], gap  # so that `flow != 0` is linear too
        fails = self.raw(ca.OP_SUB, 1.0 if whole else _TIE, worst)
        return Term(value, True, acts, moves, 0, tuple(holds), (fails,), graded=True)

    def _rounded(self, value: Any, digits: int) -> Any:
        """Return the nearest number that an action can hold, by Veltkamp's splitting."""
        if digits >= sys.float_info.mant_dig:
            return value
        scaled = self.raw(ca.OP_MUL, value, 2.0 ** (sys.float_info.mant_dig - digits) + 1)
        nearest = self.raw(ca.OP_SUB, scaled, self.raw(ca.OP_SUB, scaled, value))
        return self.where(is_nan(nearest), value, nearest)  # the product may overflow


def _cases_of(term: Term) -> tuple[Term, Term, Term] | None:
    return (term, number(1), number(0)) if term.holds and term.moves else term.cases


def _count_cases(term: Term) -> int:
    cases = _cases_of(term)
    return 1 if cases is None else _count_cases(cases[1]) + _count_cases(cases[2])


def _shared_unit(terms: Sequence[Term]) -> str:
    units = {term.unit for term in terms} - {""}
    return units.pop() if len(units) == 1 else ""
