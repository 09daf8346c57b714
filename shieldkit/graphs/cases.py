"""Splitting a graph into cases where it chooses: at `min`, `where`, comparisons and logic.

A descent sees only the side of a choice that it starts on, and a comparison has no slope at all.
Each case is a set of rows that have slopes, so a solver can try the cases one by one. They only
guide a search: a logical operand that is not 0 or 1, for one, can make them wrong.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from shieldkit.graphs import machine as m
from shieldkit.graphs.assembler import Assembler, expressions_of
from shieldkit.graphs.expressions import exact, symbols, where
from shieldkit.graphs.graph import Graph
from shieldkit.spaces.trees import Array

#: The most cases of one group, and the most operations that are looked at to find them.
MAX_CASES = 64
_MOST_WORK = 300_000
# `x < y` is taken for `x - y + _STRICT * (1 + |y|) <= 0`.
_STRICT = 1e-12

#: Every group must hold. A group holds if some case does, and a case if all its rows are `<= 0`.
Formula = list[list[frozenset[int]]]
_TRUE: Formula = []
_FALSE: Formula = [[]]

_COMPARISONS = {m.LT, m.LE, m.EQ, m.NE}
#: 1 for what gives the larger of its operands, and -1 for the smaller.
_EXTREMES = {m.FMAX: 1, m.OR: 1, m.FABS: 1, m.FMIN: -1, m.AND: -1}
_RISING = {m.ADD, m.ASSIGN, m.TWICE, m.SINGLE, m.SQRT, m.EXP, m.EXPM1, m.LOG, m.LOG1P, m.TANH}
_RISING |= {m.ATAN, m.SINH, m.ASINH, m.ERF, m.FMAX, m.FMIN, m.AND, m.OR}


class Cases(NamedTuple):
    """The ways in which a graph's costs can all be at or below zero.

    Attributes:
        graph: Its costs are the R rows. Its `extra` is the original's and then a flag for each
            row, which turns that row on.
        required: The rows that every way needs, as bools [R].
        groups: The rows of each case of each group, as bools [cases, R].
    """

    graph: Graph
    required: Array
    groups: list[Array]


class _TooMany(Exception):
    pass


def cases_of(graph: Graph, fixed: Array) -> Cases | None:
    """Return a graph's cases, or None if it makes no choice by the action, or makes too many."""
    if graph.equality or graph.linear.all() or not hasattr(graph, "function"):
        return None
    splitter = _Splitter(graph, fixed)
    try:
        formula = [group for cost in splitter.costs for group in splitter.holds(cost)]
    except (_TooMany, RecursionError):
        return None
    rows = sorted({row for group in formula for case in group for row in case})
    if not (splitter.chose and rows and all(formula)):
        return None
    tape = splitter.tape(rows)
    observed, extra, acted = graph.sizes
    if len(tape) * min(len(rows), acted) > _MOST_WORK * 2:  # roughly what the gradients would take
        return None
    with exact():
        inputs = observation, extras, action = symbols(observed, extra + len(rows), acted)
        given = [observation, *(extras[at] for at in range(extra)), action]
        values = enumerate(expressions_of(tape, given), extra)
        flagged = Graph(inputs, [where(extras[at], value, -1.0) for at, value in values])
    _ = flagged.tape  # now, so that no decision has to write it
    groups = [np.array([[row in case for row in rows] for case in group]) for group in formula]
    required = np.any([group.all(axis=0) for group in groups], axis=0)
    return Cases(flagged, required, [group for group in groups if len(group) > 1])


def _either(*formulas: Formula) -> Formula:
    if _TRUE in formulas:
        return _TRUE
    if len(possible := [formula for formula in formulas if all(formula)]) == 1:
        return possible[0]
    if sum(math.prod(map(len, formula)) for formula in possible) > MAX_CASES:
        raise _TooMany
    products = (cases for formula in possible for cases in itertools.product(*formula))
    return [list(dict.fromkeys(frozenset[int]().union(*cases) for cases in products))]


class _Splitter(Assembler):
    """Rewrites costs with their outermost choice made each way, until no choice is left."""

    def __init__(self, graph: Graph, fixed: Array) -> None:
        super().__init__(*graph.sizes)
        self.chose, self._work = False, 0
        self._made: dict[int, tuple[int, int, int]] = {}
        self._moving = set(itertools.compress(self.inputs[2], ~fixed))
        #: The registers at or below which the action meets a comparison or an extreme.
        self._switching: set[int] = set()
        self._formulas: dict[int, Formula] = {}
        self.costs = self.call(graph.function, *self.inputs)[0]

    def apply(self, operation: int, x: int, y: int) -> int:
        """As `Assembler.apply`, but what a choice has settled is folded, NaN or not."""
        left, right = self.constants.get(x), self.constants.get(y)
        if operation == m.IF_ELSE_ZERO and left is not None:
            return y if left else self.constant(0.0)
        if operation == m.NOT and left is not None:
            return self.constant(not left)
        if operation == m.MUL and 0 in (left, right):
            return self.constant(0.0)
        if operation in (m.AND, m.OR) and (left is not None or right is not None):
            known, other = (left, y) if left is not None else (right, x)
            return other if bool(known) == (operation == m.AND) else self.constant(bool(known))
        if operation in _COMPARISONS and (x == y or math.inf in (left, right)):
            left, right = left or 0.0, right or 0.0
        if operation in _COMPARISONS and left is not None and right is not None:
            verdicts = {m.LT: left < right, m.LE: left <= right, m.EQ: left == right}
            return self.constant(verdicts.get(operation, left != right))
        if (target := super().apply(operation, x, y)) > max(x, y) and target not in self.constants:
            self._made[target] = operation, x, y
            if x in self._moving or y in self._moving:
                self._moving.add(target)
                switch = operation in _COMPARISONS or operation in _EXTREMES
                if switch or x in self._switching or y in self._switching:
                    self._switching.add(target)
        return target

    def holds(self, cost: int) -> Formula:
        """Return the formula for `cost <= 0`."""
        if (value := self.constants.get(cost)) is not None:
            return _TRUE if value <= 0 else _FALSE
        if cost not in self._formulas:
            self._formulas[cost] = self._split(cost)
        return self._formulas[cost]

    def _split(self, cost: int) -> Formula:
        signs = self._signs(cost)
        if not any(self._is_choice(at, sign) for at, sign in signs.items()):
            return [[frozenset([cost])]]
        self.chose = True
        at = next(
            at for at in signs if self._is_choice(at, signs[at]) or self._is_fork(at, signs[at])
        )
        (operation, x, y), sign = self._made[at], signs[at]

        def given(old: int, new: int, guard: Formula = _TRUE) -> Formula:
            return guard + self.holds(self._replaced(cost, old, new)) if all(guard) else _FALSE

        if operation in _EXTREMES:
            y = self.apply(m.NEG, x, x) if operation == m.FABS else y
            if sign == _EXTREMES[operation]:
                return given(at, x) + given(at, y)
            if sign:
                return _either(given(at, x), given(at, y))
            low, high = (y, x) if _EXTREMES[operation] > 0 else (x, y)
            return _either(
                given(at, x, self._below(low, high)), given(at, y, self._below(high, low))
            )
        if operation == m.IF_ELSE_ZERO:
            made = self._made.get(x, (m.ASSIGN, x, x))
            at, sign = made[1] if made[0] == m.NOT else x, 0
        # The answer that raises the cost needs no guard: if it is safe, so is the other.
        true = _TRUE if sign > 0 else self._is(at, True)
        false = _TRUE if sign < 0 else self._is(at, False)
        return _either(given(at, self.constant(1), true), given(at, self.constant(0), false))

    def _is(self, condition: int, truth: bool) -> Formula:
        operation, x, y = self._made.get(condition, (m.ASSIGN, condition, condition))
        if operation in (m.LT, m.LE):
            strict = (operation == m.LT) == truth
            return self._below(x, y, strict) if truth else self._below(y, x, strict)
        if operation in (m.EQ, m.NE):
            if (operation == m.EQ) == truth:
                return self._below(x, y) + self._below(y, x)
            return _either(self._below(x, y, True), self._below(y, x, True))
        return self._below(self.constant(1), condition) if truth else self.holds(condition)

    def _below(self, x: int, y: int, strict: bool = False) -> Formula:
        gap = self.apply(m.SUB, x, y)
        if strict:
            size = next((side for side in (x, y) if side not in self._moving), self.constant(0))
            size = self.apply(m.ADD, self.apply(m.FABS, size, size), self.constant(1))
            gap = self.apply(m.ADD, gap, self.apply(m.MUL, size, self.constant(_STRICT)))
        return self.holds(gap)

    def _is_choice(self, at: int, sign: int) -> bool:
        """Return whether an operation may cut the safe set in two. A saturation seldom does."""
        operation, x, y = self._made[at]
        if operation not in _EXTREMES:
            return operation in _COMPARISONS
        return sign != _EXTREMES[operation] if sign else x != y and {x, y} <= self._moving

    def _is_fork(self, at: int, sign: int) -> bool:
        """Return whether taking an operation apart first keeps the choices below it apart."""
        operation, x, y = self._made[at]
        if operation == m.IF_ELSE_ZERO:
            return True
        return sign == _EXTREMES.get(operation) and not self._switching.isdisjoint((x, y))

    def _signs(self, cost: int) -> dict[int, int]:
        """Return the switching registers, outermost first, with the sign of the cost's slope."""
        signs, order = {cost: 1}, self._cone(cost)[::-1]
        for at in order:
            operation, x, y = self._made[at]
            for operand, sign in zip((x, y), self._directions(operation, x, y), strict=True):
                sign *= signs[at]
                signs[operand] = sign if signs.get(operand, sign) == sign else 0
        return {at: signs[at] for at in order}

    def _directions(self, operation: int, x: int, y: int) -> tuple[int, int]:
        if operation in (m.NEG, m.NOT):
            return -1, -1
        if operation in (m.SUB, m.LT, m.LE):
            return (1, -1) if operation == m.SUB else (-1, 1)
        if operation in (m.MUL, m.DIV):
            return self._sign(y), self._sign(x) * (operation == m.MUL)
        if operation in (m.SQ, m.FABS, m.HYPOT):
            return self._sign(x), self._sign(y)
        if operation == m.IF_ELSE_ZERO:
            return 0, 1
        return (1, 1) if operation in _RISING else (0, 0)

    def _sign(self, at: int) -> int:
        """Return the sign that a value is known to have, or 0."""
        if (value := self.constants.get(at)) is not None:
            return 1 if value >= 0 else -1
        operation, x, y = self._made.get(at, (m.ASSIGN, at, at))
        if operation == m.FMAX:
            return int(self._sign(x) > 0 or self._sign(y) > 0)
        return int(operation in {m.FABS, m.SQ, m.SQRT, m.EXP, m.HYPOT, *_COMPARISONS})

    def _replaced(self, cost: int, old: int, new: int) -> int:
        changed = {old: new}
        if (opposite := self._known.get((m.NOT, old, old))) is not None:  # it may not be switching
            changed[opposite] = self.apply(m.NOT, new, new)
        for at in self._cone(cost):
            operation, x, y = self._made[at]
            if at not in changed and (x in changed or y in changed):
                changed[at] = self.apply(operation, changed.get(x, x), changed.get(y, y))
        return changed.get(cost, cost)

    def _cone(self, cost: int) -> list[int]:
        """Return the switching registers that the cost rests on, in the order of their making."""
        found, pending = set[int](), [cost]
        while pending:
            if (at := pending.pop()) in self._switching and at not in found:
                found.add(at)
                pending += self._made[at][1:]
        self._work += len(found) + 10
        if self._work > _MOST_WORK:
            raise _TooMany
        return sorted(found)
