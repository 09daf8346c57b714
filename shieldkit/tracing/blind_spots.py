"""Python that can take a path which no symbol is asked about, and so which a trace would miss."""

from __future__ import annotations

import dis
from itertools import pairwise
from types import CodeType

from shieldkit.tracing.recorder import Refusal

_CATCHES = "it catches exceptions, which a graph never raises; test the values with `if`"
_IDENTITY = "it asks whether a value `is` True or False, which no symbol is; use the value itself"


def refuse_blind_spots(code: CodeType) -> None:
    """Raise `Refusal` if this code, or a function defined inside it, has such a path.

    Samples seldom reach one, as where `1 / float(x)` raises at zero. That only matters for a graph
    that is to be the definition.
    """
    for first, second in pairwise(dis.get_instructions(code)):
        if (
            second.opname == "CHECK_EXC_MATCH"
            or (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP")  # a bare `except`
            or (second.opname.startswith("LOAD_") and second.argval == "suppress")
        ):
            reason = _CATCHES
        elif (
            first.opname == "LOAD_CONST" and type(first.argval) is bool and second.opname == "IS_OP"
        ):
            reason = _IDENTITY
        else:
            continue
        line = second.positions and second.positions.lineno
        raise Refusal(reason, f"{code.co_filename}:{line or code.co_firstlineno}")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            refuse_blind_spots(constant)
