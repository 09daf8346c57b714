"""A limit on how fast a continuous action may change."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Context, InvalidInput, LinearConstraint
from shieldkit.spaces import BoxActions
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array


class ActionRate(LinearConstraint):
    """Each element may differ from the last executed action by at most `max_change`.

    Args:
        max_change: One limit for all elements, or one for each. Infinity leaves an element free.
        initial: What counts as the last action when an episode starts. With None, an episode's
            first action is free.
        name: The constraint's name in decisions and logs.
    """

    _limits: Array
    _both_limits: Array  # upward, then downward
    _start: Array
    _normals: Array

    def __init__(
        self, max_change: ArrayLike, initial: ArrayLike | None = None, *, name: str = "action_rate"
    ) -> None:
        self.name = name
        self.max_change = max_change
        self.initial = initial

    def bind(self, context: Context) -> ActionRate:
        box = context.actions
        if not isinstance(box, BoxActions):
            raise ConfigError(f"constraint {self.name!r} needs Box actions, not {box.space}")
        bound = copy.copy(self)
        bound._limits = self._per_element("max_change", self.max_change, box)
        if not (bound._limits >= 0).all():
            raise ConfigError(f"constraint {self.name!r}: max_change must be 0 or more")
        bound._start = np.full(box.size, np.nan)  # NaN: there is no last action
        if self.initial is not None:
            bound._start = self._per_element("initial", self.initial, box)
            if not np.isfinite(bound._start).all():
                raise ConfigError(f"constraint {self.name!r}: initial must be finite")
        bound._both_limits = np.tile(bound._limits, 2)
        bound._normals = np.vstack([np.eye(box.size), -np.eye(box.size)])
        return bound

    def initial_state(self) -> Array:
        return self._start

    def halfspaces(self, observations: Any) -> tuple[Array, Array]:
        last, limits = np.concatenate([self.state, -self.state], axis=1), self._both_limits
        offsets = last + limits
        # Where the sum was rounded up, an action at that bound would change by too much.
        np.nextafter(offsets, -np.inf, out=offsets, where=offsets - last > limits)
        offsets[np.isnan(last)] = np.inf
        return self._normals, offsets

    def commit(self, observations: Any, actions: Array) -> Array:
        return actions.reshape(len(actions), -1)

    def commit_one(self, observation: Any, action: Any) -> Array:
        flat: Array = action.ravel()
        return flat

    def explain(self, observation: Any, action: Any) -> str:
        changes = np.abs(action.ravel() - self.state[0])
        worst = int((changes - self._limits).argmax())
        return f"element {worst} would change by {changes[worst]:g}, past {self._limits[worst]:g}"

    def _per_element(self, option: str, value: Any, box: BoxActions) -> Array:
        try:
            array = np.broadcast_to(numbers(value, None, option), box.shape)
        except (InvalidInput, ValueError):
            raise ConfigError(
                f"constraint {self.name!r}: {option} must be a number or have shape {box.shape}; "
                f"received {show(value)}"
            ) from None
        return array.astype(np.float64).ravel()
