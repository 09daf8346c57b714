"""The operators and functions of the language, over arrays of terms with NumPy's broadcasting."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from shieldkit.rules.words.syntax import Unusable
from shieldkit.rules.words.terms import Algebra, Term, number
from shieldkit.spaces.trees import Array

#: The most elements in any value within a rule.
MAX_ELEMENTS = 4_096

#: An array of `Term` objects. A single term has the shape ().
Terms = Array


def single(term: Term) -> Terms:
    return np.array(term, object)


def require_size(size: int) -> None:
    if not size:
        raise Unusable("this is empty")
    if size > MAX_ELEMENTS:
        raise Unusable(f"this has {size:,} elements; the limit is {MAX_ELEMENTS:,}")


def each(function: Callable[..., Any], *operands: Terms) -> Terms:
    """Apply a function of single terms to each element."""
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        shapes = " and ".join(str(operand.shape) for operand in operands)
        raise Unusable(f"the shapes {shapes} do not match") from None
    require_size(math.prod(shape))
    columns = [np.broadcast_to(operand, shape).flat for operand in operands]
    return np.array([function(*row) for row in zip(*columns, strict=True)], object).reshape(shape)


def _fold(algebra: Algebra, operation: int, terms: Sequence[Term]) -> Term:
    return reduce(partial(algebra.apply, operation), terms)


def _power(algebra: Algebra, base: Term, exponent: Term) -> Term:
    if exponent.constant == 1:
        return base
    if exponent.constant == 2:
        return algebra.apply(ca.OP_SQ, base)
    return algebra.apply(ca.OP_POW, base, exponent)


def _modulo(algebra: Algebra, x: Term, y: Term) -> Term:
    """Python's remainder has the divisor's sign, where C's has the dividend's."""
    rest, raw = algebra.apply(ca.OP_FMOD, x, y), algebra.raw
    opposed = raw(ca.OP_LT, raw(ca.OP_MUL, raw(ca.OP_SIGN, rest.value), y.value), 0.0)
    value = raw(ca.OP_ADD, rest.value, algebra.where(opposed, y.value, 0.0))
    return replace(rest, value=value, cases=None)


def _quotient(algebra: Algebra, x: Term, y: Term) -> Term:
    apply = algebra.apply
    nearly = apply(ca.OP_DIV, apply(ca.OP_SUB, x, _modulo(algebra, x, y)), y)
    return apply(ca.OP_FLOOR, apply(ca.OP_ADD, nearly, number(0.5)))


def _clip(algebra: Algebra, x: Term, low: Term, high: Term) -> Term:
    return algebra.apply(ca.OP_FMIN, algebra.apply(ca.OP_FMAX, x, low), high)


def _sum(algebra: Algebra, values: Terms) -> Terms:
    return single(_fold(algebra, ca.OP_ADD, list(values.flat)))


def _mean(algebra: Algebra, values: Terms) -> Terms:
    total = _sum(algebra, values).item()
    return single(replace(algebra.apply(ca.OP_DIV, total, number(values.size)), unit=total.unit))


def _norm(algebra: Algebra, values: Terms) -> Terms:
    squares = _sum(algebra, each(partial(algebra.apply, ca.OP_SQ), values)).item()
    units = {term.unit for term in values.flat}
    unit = units.pop() if len(units) == 1 else ""
    return single(replace(algebra.apply(ca.OP_SQRT, squares), unit=unit))


def _product(algebra: Algebra, left: Terms, right: Terms) -> Terms:
    if not (0 < left.ndim <= 2 and 0 < right.ndim <= 2 and left.shape[-1] == len(right)):
        raise Unusable(f"the shapes {left.shape} and {right.shape} have no matrix product")
    shape = left.shape[:-1] + right.shape[1:]
    require_size(math.prod(shape))
    sums = [
        _sum(algebra, each(partial(algebra.apply, ca.OP_MUL), row, column)).item()
        for row in left.reshape(-1, len(right))
        for column in right.reshape(len(right), -1).T
    ]
    return np.array(sums, object).reshape(shape)


def _extreme(operation: int, algebra: Algebra, *values: Terms) -> Terms:
    """Of one array, its least or greatest element; of several, that at each place."""
    if len(values) == 1:
        return single(_fold(algebra, operation, list(values[0].flat)))
    return reduce(partial(each, partial(algebra.apply, operation)), values)


def pick(algebra: Algebra, values: Terms, index: Term) -> Terms:
    """Index by a number that is known only at run time. One that fits no element is NaN."""

    def chosen(*candidates: Term) -> Term:
        result = candidates[0]
        for fits, candidate in zip(places[1:], candidates[1:], strict=True):
            result = algebra.choose(fits, candidate, result)
        return result

    places = [algebra.compare("==", index, number(at)) for at in range(len(values))]
    algebra.doubt(algebra.negation(algebra.either(places)).value)
    columns = values.reshape(len(values), -1).T
    return np.array([chosen(*column) for column in columns], object).reshape(values.shape[1:])


class Function(NamedTuple):
    """`call(algebra, *arrays)`, with the least and the most arguments that it takes."""

    call: Callable[..., Terms]
    least: int = 1
    most: float = 1


def _elementwise(function: Callable[..., Term] | int, arguments: int = 1) -> Function:
    def call(algebra: Algebra, *values: Terms) -> Terms:
        if isinstance(function, int):
            return each(partial(algebra.apply, function), *values)
        return each(partial(function, algebra), *values)

    return Function(call, arguments, arguments)


_SAME_NAME = "sqrt exp log sin cos tan asin acos atan sinh cosh tanh floor ceil sign"

FUNCTIONS: dict[str, Function] = {
    **{name: _elementwise(getattr(ca, f"OP_{name.upper()}")) for name in _SAME_NAME.split()},
    "abs": _elementwise(ca.OP_FABS),
    "atan2": _elementwise(ca.OP_ATAN2, 2),
    "hypot": _elementwise(ca.OP_HYPOT, 2),
    "clip": _elementwise(_clip, 3),
    "min": Function(partial(_extreme, ca.OP_FMIN), 1, math.inf),
    "max": Function(partial(_extreme, ca.OP_FMAX), 1, math.inf),
    "sum": Function(_sum),
    "mean": Function(_mean),
    "norm": Function(_norm),
    "all": Function(lambda algebra, values: single(algebra.both(list(values.flat)))),
    "any": Function(lambda algebra, values: single(algebra.either(list(values.flat)))),
}

OPERATORS: dict[type[ast.AST], Function] = {
    ast.Add: _elementwise(ca.OP_ADD, 2),
    ast.Sub: _elementwise(ca.OP_SUB, 2),
    ast.Mult: _elementwise(ca.OP_MUL, 2),
    ast.Div: _elementwise(ca.OP_DIV, 2),
    ast.Pow: _elementwise(_power, 2),
    ast.Mod: _elementwise(_modulo, 2),
    ast.FloorDiv: _elementwise(_quotient, 2),
    ast.MatMult: Function(_product, 2, 2),
    ast.USub: _elementwise(ca.OP_NEG),
    ast.UAdd: Function(lambda algebra, values: values),
    ast.Not: _elementwise(Algebra.negation),
}
