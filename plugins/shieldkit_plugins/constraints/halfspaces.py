"""Linear constraints on a continuous action."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numba.extending
import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Context, LinearConstraint
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import BoxActions, Observations


class Halfspaces(LinearConstraint, ReadOnly):
    """`G @ action <= h`, where G and h are fixed or depend on the observation.

    Write `Halfspaces(G, h)` with G [m, n] and h [m], or `Halfspaces(fn)` with
    `fn(observations[B]) -> (G[B, m, n], h[B, m])`. A numba-compiled `fn` is compiled when the
    shield is built, for the observation space's dtype and for float64.
    A plain one gets tensors when the shield is given tensors. A row whose h is +inf is off.
    """

    def __init__(
        self,
        fn: Callable[[Any], tuple[ArrayLike, ArrayLike]] | ArrayLike,
        h: ArrayLike | None = None,
        *,
        name: str = "halfspaces",
    ) -> None:
        self.name = name
        self._function = fn if callable(fn) else None
        self._observations: Observations | None = None
        self.on_device = callable(fn) and not numba.extending.is_jitted(fn)
        if callable(fn) != (h is None):
            raise ConfigError(f"constraint {name!r} needs either a function, or both G and h")
        if not callable(fn):
            self.static = True
            self._fixed = _fixed_rows(name, fn, h)

    def bind(self, context: Context) -> Halfspaces:
        box = context.actions
        if self._function is None and isinstance(box, BoxActions):
            width = self._fixed[0].shape[1]
            if width != box.size:
                raise ConfigError(
                    f"constraint {self.name!r}: G has {width} columns, but an action has "
                    f"{box.size} elements"
                )
        bound = object.__new__(type(self))
        bound.__setstate__(self.__dict__ | {"_observations": context.observations})
        return bound

    def halfspaces(self, observations: Any) -> tuple[ArrayLike, ArrayLike]:
        return self._fixed if self._function is None else self._function(observations)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        function: Any = self._function
        if numba.extending.is_jitted(function) and self._observations is not None:
            _compile(function, self._observations)


def _compile(function: Any, observations: Observations) -> None:
    """Compile for the batches that a shield passes, without running the function."""
    space = observations.space
    if space.shape is None:
        return
    dtypes = {np.dtype(space.dtype)}
    if np.issubdtype(space.dtype, np.floating):
        dtypes.add(np.dtype(np.float64))
    for dtype in dtypes:
        with suppress(RuntimeError):  # it is closed to all but signatures of the user's choice
            function.compile((numba.typeof(np.zeros((1, *space.shape), dtype)),))


def _fixed_rows(name: str, normals: Any, offsets: Any) -> tuple[Any, Any]:
    check = OptionChecks("constraint", name)
    normals = np.atleast_2d(check.numbers("G", normals, "finite numbers", np.isfinite))
    offsets = np.atleast_1d(check.numbers("h", offsets, "numbers, and not NaN", np.isreal))
    if normals.ndim != 2 or offsets.shape != normals.shape[:1]:
        raise ConfigError(
            f"constraint {name!r} needs G [m, n] and h [m]; received shapes {normals.shape} and "
            f"{offsets.shape}"
        )
    return normals, offsets
