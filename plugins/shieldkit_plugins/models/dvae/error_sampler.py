"""What the model cannot predict, drawn from the errors that it made on similar held-out steps.

A prediction is the typical outcome. Without chance, a dreamt taxi that reaches its target would
never be given a new one, and could be paid for arriving over and over.
"""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.model import DVAE
from shieldkit_plugins.models.dvae.steps import Steps

_CANDIDATES = 256
# Steps that pay differently are different events, whatever their states.
_REWARD_WEIGHT = 20.0


class ErrorSampler:
    def __init__(self, model: DVAE, held: Steps) -> None:
        self._model, predicted = model, model.predictor.forecast(held.states, held.controls).states
        self._errors = (held.following - predicted)[held.regular]
        self._keys = self._key(held.states, held.rewards)[held.regular]
        self._sizes = np.square(self._keys).sum(axis=1)

    def draw(self, states: Array, rewards: Array, random: np.random.Generator) -> Array:
        """Return an error [B, n] for each step: that of the most alike among a random few."""
        rows = random.integers(len(self._keys), size=_CANDIDATES)
        distances = self._sizes[rows] - 2 * self._key(states, rewards) @ self._keys[rows].T
        errors: Array = self._errors[rows[distances.argmin(axis=1)]]
        return errors

    def _key(self, states: Array, rewards: Array) -> Array:
        model = self._model
        paid = (
            np.nan_to_num(rewards) * _REWARD_WEIGHT / ((model.reward_unit or (0, 0))[1] or np.inf)
        )
        return np.column_stack([model.coding.standard(states) * model.relevance, paid])
