"""The rollout's loop in machine code, for a `step` and a `backup` that numba has compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from shieldkit.compiling import njit
from shieldkit.spaces.trees import Array


@lru_cache(maxsize=16)
def compiled_loop(step: Any, backup: Any, dtype: np.dtype[Any]) -> Callable[..., bool]:
    """Return `loop(states, low, high, path, taken)`, which fills the last two.

    Float actions are clipped to the flat bounds and rounded to `dtype`. The result is False
    if a function returned a wrong shape. The loop holds the user's functions, so numba cannot keep
    it on disk; scalar assignments keep it quick to compile.
    """
    bounded, cast = dtype.kind == "f", dtype.type

    def loop(states: Array, low: Array, high: Array, path: Array, taken: Array) -> bool:
        for index in range(len(path)):
            asked, actions = backup(states.copy()), taken[index]
            if asked.shape != actions.shape:
                return False
            for at, value in enumerate(asked.flat):
                actions.flat[at] = value
                if bounded and value == value:
                    actions.flat[at] = cast(
                        min(max(value, low[at % len(low)]), high[at % len(low)])
                    )
            following = step(states.copy(), actions.copy())
            if following.shape != states.shape:
                return False
            states = path[index]
            for at, value in enumerate(following.flat):
                states.flat[at] = value
        return True

    return njit(loop, cache=False)
