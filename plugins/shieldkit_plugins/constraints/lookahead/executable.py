"""Actions as the engine holds them: flat rows of float64, for any action space."""

from __future__ import annotations

import math

import numpy as np

from shieldkit.spaces import Actions, BoxActions
from shieldkit.spaces.trees import Array


class Executable:
    """Turns wishes [B, size] into what a plant can be sent. It works on numbers and on symbols.

    Attributes:
        whole: Which elements hold whole numbers.
        middle, reach: Where searches centre, and how far they go. They span a bounded element.
        rest, usual: The action of a learned policy with no gains, and the range that it keeps to.
        precision: The relative rounding of each element.
    """

    def __init__(self, space: Actions) -> None:
        self.size = size = math.prod(space.shape)
        self.low, self.high = (np.array(x, np.float64).ravel() for x in (space.low, space.high))
        self.neutral: Array = space.neutral().astype(np.float64).ravel()
        self.whole = np.full(size, getattr(space, "whole", not isinstance(space, BoxActions)))
        self._single = np.full(size, getattr(space, "single", space.dtype == np.float32))
        self._rounded, self._cast = self.whole.any(), self._single.any()
        self.precision = np.where(self._single, 2.0**-23, 2.0**-52)
        bounded = np.maximum(-self.low, self.high) < 1e7
        low = np.where(bounded, self.low, np.maximum(self.low, self.neutral - 1))
        high = np.where(bounded, self.high, np.minimum(self.high, self.neutral + 1))
        self.middle, self.reach = (low + high) / 2, (high - low) / 2
        self.rest, self.usual = (
            np.where(self.whole, self.middle, self.neutral),
            (self.low, self.high),
        )

    def keep_to(self, low: Array, high: Array) -> None:
        """Centre searches on the range of actions that a fitted model knows."""
        low, high = (np.clip(end, self.low, self.high) for end in (low, high))
        self.middle, self.reach, self.usual = (low + high) / 2, (high - low) / 2, (low, high)
        self.rest = np.where((low <= self.rest) & (self.rest <= high), self.rest, self.middle)

    def __call__(self, wishes: Array) -> Array:
        actions = np.minimum(np.maximum(wishes, self.low), self.high)
        if self._rounded:
            actions = np.where(self.whole, np.floor(actions + 0.5), actions)
        if self._cast:
            cast = actions.astype(np.float32).astype(np.float64)
            actions = cast if self._single.all() else np.where(self._single, cast, actions)
        return actions
