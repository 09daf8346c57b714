"""Random rules, each with its text and a brute-force reading of the whole history.

A reading is `value(history, step)`, where a history lists each step's values by name. Step -1 is
the one before the first. It shares no code with the compiler, and raises `Unknown` for a NaN.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from hypothesis import strategies as st

INITIAL = {"a": 1, "b": 2}
COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt},
    **{">=": operator.ge, "==": operator.eq, "!=": operator.ne},
}


class Unknown(Exception):
    pass


class Reading(NamedTuple):
    text: str
    value: Callable

    def __repr__(self):
        return repr(self.text)

    def verdict(self, history):
        """Return whether it holds at the last step, or None for a NaN."""
        try:
            return bool(self.value(history, len(history) - 1))
        except Unknown:
            return None


def known(value):
    if value != value:
        raise Unknown
    return value


def name(text):
    def value(history, step):
        return known(history[step][text] if step >= 0 else (history[0] | INITIAL)[text])

    return Reading(text, value)


def literal(number):
    return Reading(f"({number})", lambda history, step: number)


def applied(template, function, *operands):
    # Every operand is read, since a NaN in any of them counts.
    return Reading(
        f"({template.format(*(operand.text for operand in operands))})",
        lambda history, step: known(function(*[each.value(history, step) for each in operands])),
    )


def previous(operand):
    return Reading(f"prev({operand.text})", lambda h, step: operand.value(h, max(step - 1, -1)))


def edge(word, operand):
    def value(history, step):
        now, before = (bool(operand.value(history, max(at, -1))) for at in (step, step - 1))
        return step >= 0 and now != before and now == (word == "rose")

    return Reading(f"{word}({operand.text})", value)


def held(operand, steps):
    def value(history, step):
        seen = [operand.value(history, at) for at in range(max(step - steps, 0), step)]
        return len(seen) == steps and all(seen)

    return Reading(f"held({operand.text}, {steps})", value)


def summed(word, operand, steps):
    def value(history, step):
        seen = [operand.value(history, at) for at in range(max(step - steps + 1, 0), step + 1)]
        return sum(map(bool, seen)) if word == "count" else sum(seen)

    return Reading(f"{word}({operand.text}, '{15 * steps} min')", value)


def _root(value):
    return math.floor(math.sqrt(value)) if value >= 0 else math.nan


_UNARY = [("-{}", operator.neg), ("abs({})", abs), ("floor(sqrt({}))", _root)]
_BINARY = [
    *[("{} + {}", operator.add), ("{} - {}", operator.sub), ("{} * {}", operator.mul)],
    *[("min({}, {})", min), ("max({}, {})", max), ("sum([{}, {}])", operator.add)],
    ("{} % 3 + {} // -2", lambda x, y: x % 3 + y // -2),
]
_LOGIC = [
    ("{} and {}", lambda x, y: bool(x and y)),
    ("{} or {}", lambda x, y: bool(x or y)),
    ("any([{}, not {}])", lambda x, y: bool(x or not y)),
]


@st.composite
def numbers(draw, depth, timed):
    """All values are small multiples of a power of two, so no sum of them is ever rounded."""
    kinds = ["name", "literal"] + ["unary", "binary", "binary", "choice", "truth"] * (depth > 0)
    kind = draw(st.sampled_from(["prev", "count", "total"] * (timed and depth > 0) + kinds))
    number, truth = numbers(depth - 1, timed), truths(depth - 1, timed)
    match kind:
        case "name":
            return name(draw(st.sampled_from("abxy")))
        case "literal":
            return literal(draw(st.sampled_from([0, 1, 2, 3, 0.5, 4.5])))
        case "unary":
            return applied(*draw(st.sampled_from(_UNARY)), draw(number))
        case "binary":
            return applied(*draw(st.sampled_from(_BINARY)), draw(number), draw(number))
        case "choice":
            parts = draw(number), draw(truth), draw(number)
            return applied("{} if {} else {}", lambda x, c, y: x if c else y, *parts)
        case "truth":
            return applied("1 * {}", int, draw(truth))
        case "prev":
            return previous(draw(number))
    return summed(kind, draw(truth if kind == "count" else number), draw(st.integers(1, 7)))


@st.composite
def truths(draw, depth, timed):
    kinds = ["compare", "compare", "name"] + ["not", "logic", "logic", "chain", "in"] * (depth > 0)
    kind = draw(st.sampled_from(["held", "rose", "fell", "prev"] * (timed and depth > 0) + kinds))
    number, truth = numbers(depth - 1, timed), truths(depth - 1, timed)
    match kind:
        case "compare":
            word = draw(st.sampled_from(list(COMPARISONS)))
            return applied(f"{{}} {word} {{}}", COMPARISONS[word], draw(number), draw(number))
        case "name":
            return applied("{} != 0", bool, name(draw(st.sampled_from("abxy"))))
        case "not":
            return applied("not {}", operator.not_, draw(truth | number))
        case "logic":
            return applied(*draw(st.sampled_from(_LOGIC)), draw(truth), draw(truth | number))
        case "chain":
            parts = draw(number), draw(number), draw(number)
            return applied("{} <= {} < {}", lambda x, y, z: x <= y < z, *parts)
        case "in":
            return applied(
                "{} not in (0, {})", lambda x, y: x not in (0, y), *draw(st.tuples(number, number))
            )
        case "held":
            return held(draw(truth), draw(st.integers(1, 4)))
        case "prev":
            return previous(draw(truth))
    return edge(kind, draw(truth))
