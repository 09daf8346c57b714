"""Writing CasADi expressions that compute just what they say."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import casadi as ca

# CasADi's option is global, and its expressions are not safe to build from several threads.
_BUILDING = threading.RLock()


@contextmanager
def _simplification(on: bool) -> Iterator[None]:
    with _BUILDING:
        before = ca.GlobalOptions.getSimplificationOnTheFly()
        ca.GlobalOptions.setSimplificationOnTheFly(on)
        try:
            yield
        finally:
            ca.GlobalOptions.setSimplificationOnTheFly(before)


def exact() -> AbstractContextManager[None]:
    """Build expressions as they are written. Every graph's costs must be built inside this.

    Otherwise CasADi turns `0 * x`, `x - x` and `x != x` into 0 and `(x + y) - y` into `x`, which
    hides NaN and changes the rounding.
    """
    return _simplification(False)


def simplified() -> AbstractContextManager[None]:
    """Build expressions that only guide a search, such as derivatives, as small as they can be."""
    return _simplification(True)


def symbols(observation: int, extra: int, action: int) -> tuple[ca.SX, ca.SX, ca.SX]:
    """Return the three inputs of a graph, as vectors of these lengths."""
    return (
        ca.SX.sym("observation", observation),
        ca.SX.sym("extra", extra),
        ca.SX.sym("action", action),
    )


def vector(entries: ca.SX | Sequence[Any]) -> ca.SX:
    """Return expressions or numbers as one dense column."""
    joined = entries if isinstance(entries, ca.SX) else ca.vertcat(ca.SX(0, 1), *entries)
    return ca.densify(ca.vec(joined))


def is_nan(value: Any) -> ca.SX:
    """Return an expression that is 1 where the value is NaN, and 0 elsewhere."""
    with exact():
        return ca.SX.binary(ca.OP_NE, value, value)


def where(condition: Any, chosen: Any, otherwise: Any) -> ca.SX:
    """Choose as `np.where` does: the value that is not chosen has no effect, even if it is NaN."""
    with exact():
        return ca.SX.binary(
            ca.OP_ADD,
            ca.SX.binary(ca.OP_IF_ELSE_ZERO, condition, chosen),
            ca.SX.binary(ca.OP_IF_ELSE_ZERO, ca.SX.unary(ca.OP_NOT, condition), otherwise),
        )
