"""What is released when nothing could be verified."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.errors import (
    ComponentError,
    ConfigError,
    InvalidInput,
    NotANumber,
    ShieldError,
    blame,
    suggest,
)
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.least_unsafe import NO_NUMBER, least_unsafe
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.spaces.trees import Array

LEAST_UNSAFE = "least_unsafe"


class Fallback:
    """The declared fallback: an action, a function of the observation, or `"least_unsafe"`."""

    def __init__(self, declared: Any, parts: Parts) -> None:
        if isinstance(declared, str):
            if declared != LEAST_UNSAFE:
                raise ConfigError(
                    f"unknown fallback {declared!r}; {suggest(declared, [LEAST_UNSAFE])}"
                )
            if isinstance(parts.actions, DiscreteActions):
                parts.actions.require_enumerable(f"the fallback {LEAST_UNSAFE!r}")
        elif not callable(declared):
            try:
                declared = parts.actions.member(declared, "the fallback")
            except InvalidInput as error:
                raise ConfigError(str(error)) from None
        self.declared = declared
        self._parts = parts

    def action(self, case: Case) -> Any:
        """Return a finite action inside the space, or raise a `ShieldError`."""
        try:
            if isinstance(self.declared, str):
                action = self._least_unsafe(case)
            elif callable(self.declared):
                action = self.declared(trees.copy(case.observation))
            else:
                return trees.copy(self.declared)
            return self._parts.actions.member(action, "the fallback's action")
        except InvalidInput as error:
            raise ComponentError(str(error)) from None
        except ShieldError:
            raise
        except Exception as error:
            raise blame("the fallback", error)  # noqa: B904 (`blame` sets the cause)

    def actions(self, batch: Batch, frames: list[Any]) -> Array | None:
        """As `action` for each row of a finite batch. None if the rows must be asked one by one."""
        if callable(self.declared):
            return None
        size, space = len(batch.rows), self._parts.actions
        if not isinstance(self.declared, str):
            return np.broadcast_to(np.asarray(self.declared, space.dtype), (size, *space.shape))
        batch = batch.in_numpy()
        try:
            actions = space.parse(least_unsafe(self._parts, batch, frames), size, "its actions")
        except Exception:
            return None  # `action` will find which row fails, and say why
        return space.settle(actions, None)[0]

    def _least_unsafe(self, case: Case) -> Any:
        parts = self._parts
        if isinstance(parts.observations.space, Discrete) and trees.has_nan(case.observation):
            raise NotANumber(NO_NUMBER)
        if parts.actions.settle_one(case.proposal, None)[0] is None:
            case = replace(case, proposal=parts.actions.neutral())
        batch = case.lift(parts.observations.lift(case.observation))
        return least_unsafe(parts, batch, parts.frames(batch.observations, batch.rows))[0, ...]
