"""What is released when nothing could be verified."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.correction.ranks.relaxer import Relaxer
from shieldkit.errors import ComponentError, ConfigError, InvalidInput, ShieldError, blame, suggest
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch
from shieldkit.spaces import Actions, DiscreteActions, trees
from shieldkit.spaces.trees import Array

LEAST_UNSAFE = "least_unsafe"


class Fallback:
    """The declared fallback: an action, a function of the observation, or `"least_unsafe"`."""

    def __init__(self, declared: Any, space: Actions, relaxer: Relaxer) -> None:
        if isinstance(declared, str):
            if declared != LEAST_UNSAFE:
                raise ConfigError(
                    f"unknown fallback {declared!r}; {suggest(declared, [LEAST_UNSAFE])}"
                )
            if isinstance(space, DiscreteActions):
                space.require_enumerable(f"the fallback {LEAST_UNSAFE!r}")
        elif not callable(declared):
            try:
                declared = space.members(declared, None, "the fallback")
            except InvalidInput as error:
                raise ConfigError(str(error)) from None
        self.declared = declared
        self._space = space
        self._relaxer = relaxer

    def __call__(self, blueprint: Blueprint, batch: Batch) -> Array:
        """Return a finite action inside the space for each row, or raise a `ShieldError`."""
        declared, what = self.declared, "the fallback's action"
        if isinstance(declared, np.ndarray):
            return declared[None].repeat(len(batch), axis=0)
        try:
            if isinstance(declared, str):
                chosen = self._relaxer.least_unsafe(blueprint, batch)
                return self._space.settle(chosen, None)[0]
            rows = trees.rows(batch.observed(None))
            return np.array([self._space.members(declared(row), None, what) for row in rows])
        except InvalidInput as error:
            raise blame("the fallback", ComponentError(str(error))) from None
        except ShieldError:
            raise
        except Exception as error:
            raise blame("the fallback", error)  # noqa: B904 (`blame` sets the cause)
