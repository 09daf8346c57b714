"""Pickling that reaches lambdas and local functions, whichever pickler the caller uses."""

from __future__ import annotations

import pickle
from contextvars import ContextVar
from typing import Any, SupportsIndex

_inside = ContextVar("shieldkit_inside_cloudpickle", default=False)


class CloudPickled:
    """Hands the whole object to cloudpickle, once: a rule may well refer back to its shield."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if _inside.get():
            return super().__reduce_ex__(protocol)
        import cloudpickle

        token = _inside.set(True)
        try:
            return pickle.loads, (cloudpickle.dumps(self),)
        finally:
            _inside.reset(token)
