"""What a run's names and rules give the report to draw: variables, expressions and their limits.

A rule's text is taken apart at its comparisons, and each side is put through the rules' own
compiler, so that a chart cannot read it in another way than the shield did.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shieldkit.audit.encoding import Record, restored_action
from shieldkit.audit.observations import NotWhole, restored
from shieldkit.audit.read.naming import logged_options, logged_rule
from shieldkit.audit.read.phrases import mapping
from shieldkit.audit.read.spaces import LoggedSpaces
from shieldkit.audit.read.steps import MISFITS
from shieldkit.constraint import Context
from shieldkit.errors import ShieldError
from shieldkit.rules.words.rule import Rule
from shieldkit.spaces import action_set, observation_set, trees
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.names import Names, locate
from shieldkit.spaces.trees import Array

#: The most variables that are drawn, and the most expressions.
MOST_CHARTS = 8
_MOST_RULES, _MOST_ELEMENTS, _WIDEST = 32, 4, 256


class Limit(NamedTuple):
    """One side of a rule: `quantity` must keep to one side of `text`, whose value this is."""

    quantity: str
    rule: str
    text: str
    value: float
    soft: bool


class Quantities:
    """The quantities of the runs that have one start record's spaces and names.

    Attributes:
        titles: The title of each variable, and of each expression that a rule has limited so far.
    """

    def __init__(self, start: Record) -> None:
        logged = LoggedSpaces(start)
        self._spaces = logged.observation_space, logged.action_space
        self._layouts = observed, _ = Layout(self._spaces[0]), Layout(self._spaces[1])
        self._names = Names(*self._spaces, **logged_options(start))
        self._columns: dict[str, int] = {}  # in an observation and an action side by side
        self._graphs: dict[tuple[str, Any], Any] = {}
        self.titles: dict[str, str] = {}
        if observed.size > _WIDEST:
            raise NotWhole
        sides = (self._names.observation, 0), (self._names.action, observed.size)
        for layout, (labels, first) in zip(self._layouts, sides, strict=True):
            for label in labels:
                found = locate(layout, label.place)
                if found is not None and found[1].size <= _MOST_ELEMENTS:
                    for index, column in np.ndenumerate(found[1]):
                        name = label.name + str(list(index)) * (found[1].size > 1)
                        self._columns[name] = first + int(column)
                        self.titles[name] = label._replace(name=name).title

    def follow(self, setup: Record) -> list[Limit]:
        """Take the rules and parameters that are in force from now on, and return their limits."""
        self._names = Names(*self._spaces, **logged_options(setup))
        limits = []
        for rule, soft in list(_rules(setup))[:_MOST_RULES]:
            for quantity, text, sign in self._comparisons(rule):
                value = sign * self._value(text, self._nothing()).item()
                if np.isfinite(value) and self._admit(quantity):
                    limits.append(Limit(quantity, rule.name, "-" * (sign < 0) + text, value, soft))
        return limits

    def row(self, observation: Any, action: Any, dtype: Any) -> Array:
        """Return a logged observation and action side by side, with NaN for what is unknown."""
        row, split = np.full(self._nothing().size, np.nan), self._layouts[0].size
        with suppress(NotWhole, *MISFITS):
            row[:split] = self._layouts[0].flatten_one(
                restored(observation, self._spaces[0], dtype)
            )
        if action is not None:
            with suppress(*MISFITS):
                leaves = trees.leaves(restored_action(action, self._spaces[1]))
                row[split:] = np.concatenate(leaves, axis=None)
        return row

    def values(self, quantity: str, rows: Array) -> Array:
        if quantity in self._columns:
            return rows[:, self._columns[quantity]]
        return self._value(quantity, rows)

    def is_variable(self, quantity: str) -> bool:
        return quantity in self._columns

    def _admit(self, quantity: str) -> bool:
        room = len(self.titles) < len(self._columns) + MOST_CHARTS
        if quantity not in self.titles and room and self._graph(quantity) is not None:
            self.titles[quantity] = quantity
        return quantity in self.titles

    def _comparisons(self, rule: Rule) -> Iterator[tuple[str, str, int]]:
        """Yield what is compared with a fixed number wherever the rule applies, and that number."""
        fixed, pending = {*self._names.parameters, "pi", "step_seconds"}, [rule._sources()[0].tree]
        while pending:
            match pending.pop(0):
                case ast.BoolOp(ast.And(), parts):
                    pending += parts
                case ast.Compare(left, operators, others):
                    for operator, pair in zip(operators, pairwise([left, *others]), strict=True):
                        varying, limit = sorted(pair, key=lambda side: _names_in(side) <= fixed)
                        ordered = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
                        if ordered and _names_in(limit) <= fixed and _names_in(varying) - fixed:
                            yield from self._sides(varying, ast.unparse(limit))

    def _sides(self, varying: ast.expr, limit: str) -> list[tuple[str, str, int]]:
        match varying:
            case ast.Call(ast.Name("abs"), [inner]) if ast.unparse(inner) in self._columns:
                return [(ast.unparse(inner), limit, sign) for sign in (1, -1)]
        return [(ast.unparse(varying), limit, 1)]

    def _value(self, text: str, rows: Array) -> Array:
        """Return an expression in each row, or NaN unless it is one number that needs no past."""
        if (graphs := self._graph(text)) is None:
            return np.full(len(rows), np.nan)
        seen, acted = map(np.ascontiguousarray, np.split(rows, [self._layouts[0].size], axis=1))
        above, below = (
            compiled.costs.costs(
                seen, self._names.parameters.flat[None, compiled.parameters], acted
            )
            for compiled in graphs
        )
        value = above.max(axis=1)
        return np.where(value == -below.max(axis=1), value, np.nan)

    def _graph(self, text: str) -> Any:
        key = text, tuple(self._names.parameters)
        if key not in self._graphs:
            sides = observation_set(self._spaces[0]), action_set(self._spaces[1])
            self._graphs[key] = None
            with suppress(ShieldError):
                rules = (Rule(f"({text}) {operator} 0") for operator in ("<=", ">="))
                both = [rule.compiled(Context(*sides, names=self._names)) for rule in rules]
                if all(compiled.following is None and compiled.graded for compiled in both):
                    self._graphs[key] = both
        return self._graphs[key]

    def _nothing(self) -> Array:
        return np.zeros((1, self._layouts[0].size + self._layouts[1].size))


def _rules(setup: Record) -> Iterator[tuple[Rule, bool]]:
    """Yield the rules that always apply, a config's `violation` too, and whether each is soft."""
    harms = mapping(mapping(setup.get("metadata")).get("config")).get("violation")
    entries = list(setup["config"]["constraints"])
    for table in map(mapping, harms if isinstance(harms, list) else [harms]):
        entries.append({"class": "BoundRule", "name": table.get("name"), "settings": table})
    for entry in entries:
        with suppress(ShieldError):
            if (rule := logged_rule(entry)) is not None and rule.when is None:
                yield rule, bool(entry.get("soft"))


def _names_in(node: ast.expr) -> set[str]:
    called = {id(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)}
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and id(n) not in called}
