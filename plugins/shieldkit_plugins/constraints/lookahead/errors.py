"""How wrong a model may be: the bounds that were declared, and those that outcomes have forced."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from shieldkit import InvalidInput
from shieldkit.spaces.trees import Array

#: A bound is widened to this many times the error that broke it.
WIDENING = 2.0
#: By default it may grow to this many times the declared bound, or to this share of the most that
#: the model has moved an element in one step.
CAP_OF_DECLARED, CAP_OF_MOVE = 4.0, 0.5
#: A glitch shows as two errors, one into it and one out. A third is no glitch.
_GLITCH = 2
#: What a glitch has widened lapses after this many outcomes without another, and four times as
#: many after each lapse.
PATIENCE = 1000


class Errors:
    """Bounds on each element of the observation, [n]. They hold for all of a shield's episodes.

    Args:
        cap: The most that the bound on a step's error may become, or None for the default.
        fitted: Whether the model has bounds of its own, to which these are added.

    Attributes:
        disturbance: The bound on a step's error that is in force.
        noise: The bound on the error of an observation.
        any: Whether either is above zero anywhere.
    """

    def __init__(
        self, disturbance: Array, noise: Array, cap: Array | None, fitted: bool = False
    ) -> None:
        self._fitted = fitted
        self._declared, self.noise, self._cap = disturbance, noise, cap
        self._largest = np.zeros((_GLITCH + 1, len(noise)))  # errors seen, the largest first
        self._reach = np.zeros(len(noise))  # the default cap, but for what was declared
        self._calm, self._patience = 0, PATIENCE
        self._adopt(self._largest, disturbance)

    @property
    def cap(self) -> Array:
        default = np.maximum(CAP_OF_DECLARED * self._declared, self._reach)
        return default if self._cap is None else np.maximum(self._cap, self._declared)

    @property
    def lasting(self) -> Array:
        """The bound that would remain if the largest errors proved to be a glitch."""
        return self._bound(self._largest[_GLITCH]) if self._widened else self._declared

    def expect(self, moves: Array) -> None:
        """Note how far the model moved the elements in some outcomes, [B, n]."""
        self.lift_cap(CAP_OF_MOVE * moves.max(axis=0))
        if self._widened:
            self._calm += len(moves)
            if self._calm > self._patience and (self._largest[0] > self._largest[_GLITCH]).any():
                self._patience *= 4
                self._adopt(np.tile(self._largest[_GLITCH], (_GLITCH + 1, 1)), self.lasting)

    def lift_cap(self, least: Array) -> None:
        """Let the default cap be at least this."""
        np.maximum(self._reach, least, out=self._reach, where=least < np.inf)

    def cover(self, errors: Array, can_act: Callable[[], bool]) -> bool:
        """Take in one outcome's errors beyond `lasting`. Return whether the bound now covers them.

        `can_act` says whether the shield could act in one sample state, under the bound then in
        force. A wider bound is at fault only if it turns that answer from yes to no.
        """
        before, self._calm = self.disturbance, 0
        largest = -np.sort(-np.vstack([self._largest, errors]), axis=0)[:-1]
        wider = np.maximum(before, self._bound(errors))
        could_act = (wider > before).any() and can_act()
        self._adopt(largest, wider)
        if (errors <= wider).all() and (not could_act or can_act()):
            return True
        # A shield that cannot act sees no outcomes, so what a glitch did to it would never lapse.
        # Such an error widens the bound only once it has proved to be no glitch.
        self._adopt(largest, np.maximum(before, self.lasting))
        return bool((errors <= before).all())

    def learnt(self) -> dict[str, Array]:
        return {
            "disturbance": self.disturbance.copy(),
            "largest_errors": self._largest.copy(),
            "reach": self._reach.copy(),
            "calm": np.array([self._calm, self._patience], np.float64),
        }

    def relearn(self, learnt: Mapping[str, Array]) -> None:
        for name, own in self.learnt().items():
            if (
                name not in learnt
                or learnt[name].shape != own.shape
                or not (learnt[name] >= 0).all()
            ):
                raise InvalidInput(f"the saved error bounds have no {name} of shape {own.shape}")
        self._reach = np.array(learnt["reach"])
        self._calm, self._patience = map(int, learnt["calm"])
        bound = np.maximum(learnt["disturbance"], self._declared)
        self._adopt(np.array(learnt["largest_errors"]), bound)

    def _adopt(self, largest: Array, bound: Array) -> None:
        self._largest, self._widened, self.disturbance = largest, bool(largest.any()), bound
        self.any = bool(self._fitted or bound.any() or self.noise.any())

    def _bound(self, errors: Array) -> Array:
        bound: Array = np.maximum(self._declared, np.minimum(WIDENING * errors, self.cap))
        return bound
