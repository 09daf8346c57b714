"""Keeping the private simulator's random draws apart from the real environment's."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np

#: Sources of chance that cannot be told to draw their middle value.
OTHER_GENERATORS = np.random.RandomState, np.random.BitGenerator, random.Random


class CalmGenerator(np.random.Generator):
    """Stands in for an environment's generator, and makes a step a function of its inputs.

    Uniform and normal draws give their middle value, so that a bound on the noise is also a bound
    on the error of a simulated step. Any other draw is the same in every step.

    Attributes:
        used: Whether anything was drawn since `rewind`.
    """

    def __init__(self) -> None:
        super().__init__(np.random.PCG64(0))
        self._start = self.bit_generator.state
        self.used = False

    def __getattribute__(self, name: str) -> Any:
        if name in _DRAWS:
            self.used = True
        return super().__getattribute__(name)

    def rewind(self) -> None:
        if self.used:
            self.bit_generator.state = self._start
            self.used = False

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return _filled(0.5, size, dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return _filled(0.0, size, dtype, out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _filled(np.add(low, high) / 2, size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _filled(loc + np.zeros_like(scale), size)


_DRAWS = frozenset(name for name in dir(np.random.Generator) if not name.startswith("_"))


def _filled(value: Any, size: Any, dtype: Any = np.float64, out: Any = None) -> Any:
    if out is not None:
        out[...] = value
        return out
    filled = np.full(np.shape(value) if size is None else size, value, dtype)
    return filled if filled.ndim or size is not None else filled.item()


class GlobalDraws:
    """A block after which the process's own generators stand where they stood before it.

    Attributes:
        used: After the block, whether something inside drew from them.
    """

    used = False

    def __enter__(self) -> GlobalDraws:
        self._before = np.random.get_state(), random.getstate()
        return self

    def __exit__(self, *error: object) -> None:
        after = np.random.get_state(), random.getstate()
        self.used = pickle.dumps(after) != pickle.dumps(self._before)
        if self.used:
            np.random.set_state(self._before[0])
            random.setstate(self._before[1])
