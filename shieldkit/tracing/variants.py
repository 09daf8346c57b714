"""What stands for a `static` function, which computes in the dtype of the observation it is given.

`x[0] >= 0.7` is true of `np.float32(0.7)`, and false of the same number in float64. So a trace can
take the function's place only for observations in the dtypes that it was made for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from gymnasium.spaces import Space

from shieldkit.spaces import trees
from shieldkit.spaces.layout import leaves_of
from shieldkit.tracing.upkeep import Stop, Untraceable

if TYPE_CHECKING:
    from shieldkit.tracing.traces import Trace

T = TypeVar("T")

_INTEGER = np.dtype(np.int64)


class Variants(Generic[T]):
    """Something that is built from a trace, for float64 and for the space's own dtypes.

    Args:
        traced: `traced(narrow)` traces the function, as `tracer.trace` does.

    Attributes:
        wide: What serves observations whose floats are all float64.
        own: What serves those in the space's dtypes, or None for the reason `stop`.
    """

    def __init__(
        self, space: Space[Any], traced: Callable[[bool], Trace], build: Callable[[Trace], T]
    ) -> None:
        self.wide = build(wide := traced(False))
        self.own: T | None = self.wide
        self.stop: Stop | None = None
        self._dtypes = [np.dtype(leaf.dtype) for leaf in leaves_of(space).values()]
        if has_narrow_floats(space):
            try:
                if not (narrow := traced(True)).same_as(wide):
                    self.own = build(narrow)
            except Untraceable as error:
                self.own, (self.stop,) = None, error.stops.values()

    def pick(self, observation: Any) -> T | None:
        """Return what serves a validated observation or batch, or None if only the function can."""
        if type(observation) is np.ndarray:
            given = [observation.dtype]
        else:
            given = [getattr(leaf, "dtype", _INTEGER) for leaf in trees.leaves(observation)]
        if given == self._dtypes:
            return self.own
        for dtype, own in zip(given, self._dtypes, strict=True):
            # Where the space has integers, every trace counts on that, and a float may be 2.5.
            if _is_narrow(dtype) or (dtype.kind == "f" and own.kind != "f"):
                return None
        return self.wide


def has_narrow_floats(space: Space[Any]) -> bool:
    return any(_is_narrow(np.dtype(leaf.dtype)) for leaf in leaves_of(space).values())


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype.itemsize != 8
