"""From a rule's syntax trees to its graphs: the costs, the next state, and figures to quote."""

from __future__ import annotations

import ast
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import casadi as ca
import numpy as np

from shieldkit.constraint import Context
from shieldkit.correction.alternatives import MAX_COMBINATIONS
from shieldkit.errors import suggest
from shieldkit.graphs import Graph, exact, structure
from shieldkit.graphs.expressions import vector
from shieldkit.rules.words import functions
from shieldkit.rules.words.functions import FUNCTIONS, OPERATORS, Terms, each, single
from shieldkit.rules.words.history import MAX_HELD, History, steps_in
from shieldkit.rules.words.syntax import Source, Unusable
from shieldkit.rules.words.terms import Algebra, Term, number
from shieldkit.rules.words.vocabulary import Reference, Vocabulary
from shieldkit.rules.words.wording import Wording
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The operators over time, and how many arguments each takes.
OVER_TIME = {"prev": 1, "rose": 1, "fell": 1, "held": 2, "count": 2, "total": 2}

_COMPARISONS = {
    **{ast.LtE: "<=", ast.Lt: "<", ast.GtE: ">=", ast.Gt: ">"},
    **{ast.Eq: "==", ast.NotEq: "!="},
}


@dataclass(frozen=True)
class Compiled:
    """A rule for one shield. Its graphs' `extra` is the state, then parameters, then signals.

    Attributes:
        costs: The definition.
        alternatives: As `Constraint.alternatives`.
        following: The state after a step, which starts as zeros. None if the rule keeps none.
        windows: As `Constraint.window_sums`.
        looks_back: As `Constraint.looks_back`.
        parameters: Which elements of `Parameters.flat` it reads.
        signals: As `Vocabulary.signals`.
        acts: Whether the candidate action can change the verdict.
    """

    costs: Graph
    alternatives: tuple[Graph, ...]
    following: Graph | None
    windows: dict[int, int]
    looks_back: int
    parameters: Array
    signals: tuple[Hashable, ...]
    graded: bool
    acts: bool
    wording: Wording
    observations: Layout


def compile_rule(
    holds: Source, when: Source | None, context: Context, outcome: bool = False
) -> Compiled:
    """Raise `ConfigError` for anything in the rule that does not suit the shield's names."""
    with exact():
        vocabulary = Vocabulary(context, holds.label, outcome)
        algebra = Algebra(vocabulary.tolerance)
        history = History(algebra)
        reader = partial(_Reader, vocabulary, algebra, history, context.names.step_seconds)
        try:
            with algebra.apart() as doubts:
                truths = reader(holds).condition()
                if when is not None:
                    truths = each(algebra.implies, reader(when).condition(), truths)
                rule = algebra.both(list(truths.flat))
            if any(doubt.is_one() for doubt in doubts):
                raise Unusable("part of it is never a number, so it would block every action")
            valid = ca.logic_not(algebra.any_of(doubts))
        except Unusable as error:
            raise holds.error(holds.tree, str(error)) from None
        extra = [*history.state, *vocabulary.parameters.values(), *vocabulary.signals.values()]
        inputs = vocabulary.observation, vector(extra), vocabulary.action
        ways = _ways(rule.holds, vocabulary.numbers()) if rule.moves and not outcome else []
        return Compiled(
            Graph(inputs, rule.holds if rule.graded else [1.0 - rule.value], valid),
            tuple(Graph(inputs, costs, valid) for costs in ways),
            Graph(inputs, history.following) if history.state else None,
            history.windows,
            history.looks_back,
            np.array([*vocabulary.parameters], np.intp),
            tuple(vocabulary.signals),
            rule.graded,
            rule.acts,
            Wording(rule, inputs),
            vocabulary.layouts["observation"],
        )


def _ways(costs: tuple[Any, ...], numbers: Any) -> list[tuple[Any, ...]]:
    """Return the costs of each way to satisfy them, where one is the least of several pieces."""
    if len(costs) > MAX_COMBINATIONS:
        return []
    choices = [[-piece for piece in structure.pieces(-cost, numbers)] for cost in costs]
    several = 1 < math.prod(map(len, choices)) <= MAX_COMBINATIONS
    return list(product(*choices)) if several else []


@dataclass(frozen=True)
class _Reader:
    """Walks one tree. With `before`, it gives values as of the step before an episode's first."""

    vocabulary: Vocabulary
    algebra: Algebra
    history: History
    step_seconds: float | None
    source: Source
    before: bool = False
    looks_back: int = 0  # how far back the operators around this node look

    def condition(self) -> Terms:
        tree = self.source.tree
        terms = self.read(tree)
        named = isinstance(tree, ast.Name | ast.Attribute | ast.Subscript | ast.Constant) or (
            isinstance(tree, ast.Call) and self.source.text_of(tree.func) == "prev"
        )
        if not (named or all(term.holds for term in terms.flat)):
            raise self.source.error(
                tree, "this is a number, and not a condition; compare it with something"
            )
        return terms

    def read(self, node: ast.expr) -> Terms:
        """Return a node's terms, each with the words that stand for it."""
        try:
            terms = self._numbers(self._value(node))
            self.algebra.spend(terms.size)
        except Unusable as error:
            raise self.source.error(node, str(error)) from None
        text = self.source.text_of(node)
        if isinstance(node, ast.List | ast.Tuple):
            return terms
        if terms.size == 1:
            return each(partial(replace, text=text), terms)
        text = f"({text})" if isinstance(node, ast.BinOp | ast.UnaryOp | ast.IfExp) else text
        worded = [replace(term, text=f"{text}{list(at)}") for at, term in np.ndenumerate(terms)]
        return np.array(worded, object).reshape(terms.shape)

    def _numbers(self, value: Reference | Terms) -> Terms:
        return self.vocabulary.terms(value, self.before) if isinstance(value, Reference) else value

    def _value(self, node: ast.expr) -> Reference | Terms:
        algebra, read = self.algebra, self.read
        match node:
            case ast.Constant(bool() as value):
                return single(algebra.flag(ca.SX(float(value))))
            case ast.Constant(int() | float() as value):
                if type(value) is int and abs(value) > 2**53:
                    raise Unusable("a whole number beyond 2**53 would be rounded; write a float")
                return single(number(value))
            case ast.Name(name):
                return self.vocabulary.find(name)
            case ast.Attribute(whole, key):
                return self._part(self._value(whole), key)
            case ast.Subscript(whole, index):
                return self._indexed(self._value(whole), index)
            case ast.List(items) | ast.Tuple(items):
                return self._list(items)
            case ast.UnaryOp(operator, operand):
                return OPERATORS[type(operator)].call(algebra, read(operand))
            case ast.BinOp(left, operator, right):
                return OPERATORS[type(operator)].call(algebra, read(left), read(right))
            case ast.BoolOp(operator, operands):
                join = algebra.both if isinstance(operator, ast.And) else algebra.either
                return self._joined(join, [read(operand) for operand in operands])
            case ast.IfExp(condition, chosen, otherwise):
                return each(algebra.choose, read(condition), read(chosen), read(otherwise))
            case ast.Compare(left, operators, others):
                pairs = pairwise([read(side) for side in (left, *others)])
                links = [self._link(op, *pair) for op, pair in zip(operators, pairs, strict=True)]
                return self._joined(algebra.both, links)
            case ast.Call(function, arguments):
                return self._call(self.source.text_of(function), arguments)
        raise Unusable(f"{show(self.source.text_of(node))} is not a number")

    def _list(self, items: list[ast.expr]) -> Terms:
        # A `Box` of one element, as a `Dict` often holds, counts as a single number.
        rows = [row.reshape(()) if row.size == 1 else row for row in map(self.read, items)]
        functions.require_size(sum(row.size for row in rows))
        if len({row.shape for row in rows}) > 1 or rows[0].ndim > 7:
            raise Unusable("the items of a list must have one shape, of at most 7 axes")
        return np.stack(rows)

    def _joined(self, join: Any, operands: list[Terms]) -> Terms:
        return each(lambda *terms: join(terms), *operands)

    def _link(self, operator: ast.cmpop, left: Terms, right: Terms) -> Terms:
        algebra = self.algebra
        if type(operator) in _COMPARISONS:
            return each(partial(algebra.compare, _COMPARISONS[type(operator)]), left, right)

        def among(term: Term) -> Term:
            found = algebra.either([algebra.compare("==", term, other) for other in right.flat])
            found = algebra.negation(found) if isinstance(operator, ast.NotIn) else found
            return replace(found, parts=("in", term))

        return each(among, left)

    def _part(self, whole: Reference | Terms, key: Any) -> Reference | Terms:
        if not isinstance(whole, Reference):
            raise Unusable(f"a number has no part {show(key)}")
        return self.vocabulary.part(whole, key)

    def _indexed(self, whole: Reference | Terms, index: ast.expr) -> Reference | Terms:
        if isinstance(index, ast.Constant) and isinstance(index.value, str):
            return self._part(whole, index.value)
        array = whole.columns if isinstance(whole, Reference) else whole
        key: Any
        if isinstance(index, ast.Tuple):
            key = tuple(map(self._axis, index.elts))
        elif isinstance(index, ast.Slice):
            key = self._axis(index)
        elif (term := self._lone(index)).constant is not None or array is None:
            key = _whole_number(term, "an index")
        elif term.moves and not term.whole:
            raise Unusable("an index cannot depend on a floating-point action; use floor()")
        elif not array.ndim:
            raise Unusable("a single number cannot be indexed")
        else:
            return functions.pick(self.algebra, self._numbers(whole), term)
        if array is None:
            return self._part(whole, key if type(key) is int else self.source.text_of(index))
        try:
            found = np.asarray(array[key], array.dtype)
        except (IndexError, ValueError):
            raise Unusable(f"the index does not fit the shape {array.shape}") from None
        functions.require_size(min(found.size, 1))
        return whole._replace(columns=found) if isinstance(whole, Reference) else found

    def _axis(self, index: ast.expr) -> int | slice:
        if not isinstance(index, ast.Slice):
            return _whole_number(self._lone(index), "an index among several")
        ends = index.lower, index.upper, index.step
        return slice(*(end and _whole_number(self._lone(end), "a slice's end") for end in ends))

    def _lone(self, node: ast.expr) -> Term:
        if (terms := self.read(node)).size != 1:
            raise self.source.error(node, f"one number is needed, and this has {terms.size}")
        term: Term = terms.item()
        return term

    def _call(self, name: str, arguments: list[ast.expr]) -> Terms:
        if name not in FUNCTIONS and name not in OVER_TIME:
            hint = suggest(name.rpartition(".")[2], [*FUNCTIONS, *OVER_TIME])
            raise Unusable(f"unknown function {show(name)}; {hint}")
        least, most = FUNCTIONS[name][1:] if name in FUNCTIONS else [OVER_TIME[name]] * 2
        if not least <= len(arguments) <= most:
            wanted = f"{least}{' or more' * (most > least)}"
            hint = f"; write {name}(..., 5) or {name}(..., '15 min')" * (OVER_TIME.get(name) == 2)
            raise Unusable(f"{name} takes {wanted} argument(s), and not {len(arguments)}{hint}")
        if name in FUNCTIONS:
            return FUNCTIONS[name].call(self.algebra, *map(self.read, arguments))
        steps = self._window(arguments[1]) if len(arguments) > 1 else 0
        return (self._before_first if self.before else self._over_time)(name, arguments[0], steps)

    def _over_time(self, name: str, operand: ast.expr, steps: int) -> Terms:
        algebra, history = self.algebra, self.history
        own = {"held": steps, "count": steps - 1, "total": steps - 1}.get(name, 1)
        inner = replace(self, looks_back=self.looks_back + own)
        history.looks_back = max(history.looks_back, inner.looks_back)
        now, doubt = inner._operand(name, operand)
        if name == "held":
            return each(partial(history.held, doubt=doubt, steps=steps), now)
        if name in ("count", "total"):
            return each(partial(history.total, doubt=doubt, steps=steps), now)
        first, first_doubt = replace(self, before=True)._operand(name, operand)
        last = each(
            lambda term, start: history.previous(term, doubt, start, first_doubt), now, first
        )
        if name == "prev":
            return last
        algebra.doubt(doubt)

        def edge(true: Term, false: Term) -> Term:
            return replace(algebra.both([true, algebra.negation(false)]), parts=())

        return each(edge, now, last) if name == "rose" else each(edge, last, now)

    def _before_first(self, name: str, operand: ast.expr, steps: int) -> Terms:
        """Nothing has changed, held or been counted yet."""
        if name == "prev":
            return self.read(operand)
        zero = number(0) if name in ("count", "total") else self.algebra.flag(ca.SX(0.0))
        return each(lambda _: zero, self._operand(name, operand)[0])

    def _operand(self, name: str, operand: ast.expr) -> tuple[Terms, Any]:
        """Return an operator's operand, and the doubt that it holds a NaN."""
        with self.algebra.apart() as doubts:
            terms = self.read(operand)
            if name not in ("prev", "total"):
                terms = each(self.algebra.truth, terms)
        return terms, self.algebra.any_of(doubts)

    def _window(self, node: ast.expr) -> int:
        try:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                steps = steps_in(node.value, self.step_seconds)
            else:
                steps = _whole_number(self._lone(node), "a window")
            if not 1 <= steps <= MAX_HELD:
                raise Unusable(f"a window must be from 1 to {MAX_HELD:,} steps, and not {steps:,}")
        except Unusable as error:
            raise self.source.error(node, str(error)) from None
        return steps


def _whole_number(term: Term, what: str) -> int:
    value = term.constant
    if value is None or not math.isfinite(value) or value != int(value) or abs(value) > 2**53:
        raise Unusable(f"{what} must be a fixed whole number, and {show(term.text)} is not")
    return int(value)
