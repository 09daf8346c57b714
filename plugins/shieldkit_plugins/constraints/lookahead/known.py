"""Where a fitted model is known to hold, and how its error bound grows beyond its data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit import InvalidInput
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.outside_inputs import OutsideInputs
from shieldkit_plugins.models.fitting.coverage import SMALL_STEP, distance, slopes_needed

# The recovery's own action may go this many small steps out, so that noise does not strand it.
_OWN_STEPS = 1.5
# The weight of the latest error in the running mean that shows a lasting one.
_LATEST = 0.1
_EVERYWHERE = 1e9


class Known:
    """What one shield has learnt of a model that gives `error_bound` or `coverage`.

    A rollout carries `constants`, so the methods that read those work on symbols too. *Doubts* are
    what `Model.doubts` returns: the model's bound [B, n], and then its coordinates [B, d].

    Args:
        lasting, growth: As `lasting_share` and `error_growth` of `Dynamics`, [n].
    """

    def __init__(
        self, lasting: Array, growth: Array, coordinates: int, inputs: OutsideInputs | None = None
    ) -> None:
        self.size, self._lasting, self.inputs = len(lasting), lasting, inputs
        self._first_growth = growth
        self._growth, self._reach = growth, np.ones(2 * coordinates)

    @property
    def constants(self) -> Array:
        """The growth of the bound, and how far each coordinate is confirmed upward and downward."""
        return np.concatenate([self._growth, self._reach])

    def for_practice(self) -> Array:
        """Return the constants under which a recovery is learned, whatever outcomes have shown."""
        return np.concatenate([self._first_growth, np.ones(len(self._reach))])

    def unfenced(self, constants: Array) -> Array:
        """Return constants under which a rollout may go anywhere."""
        return np.where(np.arange(constants.shape[-1]) < self.size, constants, _EVERYWHERE)

    def bound(self, doubts: Array, constants: Array, opening: Any = True) -> Array:
        """Return the bound on a step's error. After the `opening` step, only what lasts counts."""
        n = self.size
        own = doubts[:, :n] * np.where(opening, 1.0, self._lasting)
        bound: Array = own + constants[:, :n] * distance(doubts[:, n:])
        return bound

    def stray(self, doubts: Array, constants: Array, room: Any) -> Array:
        """Return a cost [B, 1] that is above 0 more than a small step beyond what is confirmed."""
        beyond = self._both_ways(doubts) - constants[:, self.size :]
        steps = np.where(room, SMALL_STEP, _OWN_STEPS * SMALL_STEP)
        cost: Array = beyond.max(axis=1, keepdims=True) - steps
        return cost

    def learn(self, doubts: Array, errors: Array, slack: Array, cap: Array) -> None:
        """Take in outcomes' errors [B, n], of which `slack` is allowed for elsewhere."""
        errors = np.abs(errors)
        confirmed = (errors <= self.bound(doubts, self.constants[None]) + slack).all(axis=1)
        furthest = self._both_ways(doubts[confirmed]).max(axis=0, initial=0.0)
        self._reach = np.clip(furthest, self._reach, self._reach + SMALL_STEP)
        excess = errors - slack - doubts[:, : self.size]
        # An error past the cap is a glitch or a wrong model, and says nothing of a slope.
        slopes = slopes_needed(
            np.where(excess <= cap, excess, 0.0), distance(doubts[:, self.size :])
        )
        self._growth = np.fmax(self._growth, slopes)

    def drift(
        self, doubts: Array, errors: Array, slack: Array, means: Array
    ) -> tuple[Array, Array]:
        """Follow signed errors, for one that lasts beyond what rollouts allow for.

        Returns:
            The new running means, in shares of that allowance, and the size of each such error.
        """
        once, lasting = (
            self.bound(doubts, self.constants[None], at) + slack for at in (True, False)
        )
        shares = np.nan_to_num(np.clip(errors, -once, once) / lasting)
        means = means + _LATEST * (shares - means)
        found = np.abs(means) > 1
        return np.where(found, 0.0, means), np.where(found, slack + lasting / 2, -np.inf)

    def learnt(self) -> dict[str, Array]:
        return {"error_growth": self._growth.copy(), "known_region": self._reach.copy()}

    def relearn(self, learnt: Mapping[str, Array]) -> None:
        for name, own in self.learnt().items():
            given = np.asarray(learnt.get(name, np.nan))
            if given.shape != own.shape or not np.isfinite(given).all():
                raise InvalidInput(f"the saved error bounds have no {name} of shape {own.shape}")
        self._growth = np.maximum(self._growth, learnt["error_growth"])
        self._reach = np.maximum(learnt["known_region"], 1.0)

    def _both_ways(self, doubts: Array) -> Array:
        coordinates = doubts[:, self.size :]
        return np.concatenate([coordinates, -coordinates], axis=1)
