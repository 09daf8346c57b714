"""Saying why a rule is broken, in its own words and with the figures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from shieldkit.graphs import Graph
from shieldkit.rules.words.terms import OPPOSITE, Term
from shieldkit.spaces.labels import figure
from shieldkit.spaces.trees import Array

_MOST_CLAUSES = 4
# What is so of a number and a fixed limit, by the comparison that is true of them.
_RELATIONS = {">": "above", ">=": "not below", "<": "below", "<=": "not above", "!=": "not"}
_MIRRORED = {">": "<", ">=": "<=", "<": ">", "<=": ">="}


class _Note(NamedTuple):
    """A term without its expression. Its value is output `at` of the figures' graph."""

    at: int
    text: str
    unit: str
    verb: str
    literal: bool
    parts: tuple[Any, ...]


class Wording:
    """Explains a rule by the parts that decide it. It has no say in any verdict."""

    def __init__(self, rule: Term, inputs: Sequence[Any]) -> None:
        values: list[Any] = []

        @cache  # a conditional uses its condition twice
        def note(term: Term, truth: bool) -> _Note:
            values.append(term.value)
            at, (operator, *operands) = len(values) - 1, (truth and term.parts) or ("",)
            logical = operator in ("and", "or", "not")
            parts = [note(part, logical) if isinstance(part, Term) else part for part in operands]
            verb, literal = "would be" if term.acts else "is", term.constant is not None
            return _Note(at, term.text, term.unit, verb, literal, (operator, *parts))

        self._rule = note(rule, True)
        self._figures = Graph(inputs, values).tape

    def explain(self, observations: Array, extras: Array, actions: Array) -> str:
        """Take one row of each of the graph's inputs."""
        values = self._figures(observations, extras, actions)[0].tolist()
        clauses = list(islice(_clauses(self._rule, values), _MOST_CLAUSES + 1))
        more = ", and more" * (len(clauses) > _MOST_CLAUSES)
        return ", and ".join(dict.fromkeys(clauses[:_MOST_CLAUSES])) + more


def _clauses(note: _Note, values: list[float]) -> Iterator[str]:
    """Yield the facts that make a truth what it is."""
    (operator, *parts), true = note.parts, bool(values[note.at])
    if operator in ("and", "or", "not"):
        for part in parts:
            if operator == "not" or bool(values[part.at]) == true:
                yield from _clauses(part, values)
    elif operator in OPPOSITE:
        yield _comparison(operator if true else OPPOSITE[operator], parts[0], parts[1], values)
    elif operator == "in":
        yield _stated(parts[0], values)
    else:
        so_far = ""
        if operator == "held" and not true:
            so_far = f" ({values[parts[0].at]:,.0f} of {parts[1]:,} steps so far)"
        yield f"{note.text} {note.verb} {'true' if true else 'false'}{so_far}"


def _comparison(operator: str, left: _Note, right: _Note, values: list[float]) -> str:
    if left.literal or (right.verb, left.verb) == ("would be", "is"):
        operator, left, right = _MIRRORED.get(operator, operator), right, left
    x, y, digits = values[left.at], values[right.at], 6
    while x != y and digits < 17 and f"{x:.{digits}g}" == f"{y:.{digits}g}":
        digits += 1
    said = _stated(left, values, digits)
    if not right.literal:
        return f"{said}, and {_stated(right, values, digits)}"
    if operator == "==":
        return said
    return f"{said}, which is {_RELATIONS[operator]} {figure(y, '', digits)}"


def _stated(note: _Note, values: list[float], digits: int = 6) -> str:
    return f"{note.text} {note.verb} {figure(values[note.at], note.unit, digits)}"
