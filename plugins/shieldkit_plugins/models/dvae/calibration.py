"""What thresholds need of the held-out steps, so that a saved model need not hold those steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.predictor import Forecast, Predictor
from shieldkit_plugins.models.dvae.steps import Steps

# Being one deviation outside the log's range adds this many typical disagreements.
_BEYOND = 10.0
# However exact the model is, an error of this share of a step's change is no surprise.
_NEGLIGIBLE = 0.01


class Calibration(NamedTuple):
    """Statistics of the held-out steps.

    Attributes:
        typical: The heads' median disagreement.
        doubts: Each step's uncertainty, sorted.
        usual_error: That of each element, [n].
        rare_surprise: The 99th percentile of Eq. 12.
        seen: The least and the most of each element, the training steps included, [2, n].
        largest_reward: Its size.
    """

    typical: Array
    doubts: Array
    usual_error: Array
    rare_surprise: Array
    seen: Array
    largest_reward: Array

    @classmethod
    def of(cls, predictor: Predictor, held: Steps) -> Calibration:
        coding, forecast = predictor.coding, predictor.forecast(held.states, held.controls)
        errors = np.where(held.regular[:, None], held.following - forecast.states, 0.0)
        changes = _NEGLIGIBLE * (held.following - held.states)
        sizes = np.sqrt(np.square([errors, changes]).mean(axis=1))
        low, high = held.states.min(axis=0), held.states.max(axis=0)
        units = cls(
            np.array(max(float(np.median(forecast.disagreement)), 1e-300)),
            np.zeros(0),
            np.maximum(sizes.max(axis=0), 1e-4 * coding.reach),
            np.zeros(()),
            np.stack([np.minimum(coding.least, low), np.maximum(coding.most, high)]),
            np.array(np.abs(held.rewards[np.isfinite(held.rewards)]).max(initial=0.0)),
        )
        return units._replace(
            doubts=np.sort(units.doubt(coding, held.states, held.controls, forecast)),
            rare_surprise=np.array(np.quantile(units.surprise(errors), 0.99)),
        )

    def doubt(self, coding: Coding, states: Array, controls: Array, forecast: Forecast) -> Array:
        beyond = coding.beyond(states).max(axis=1) + coding.beyond_tried(controls)
        doubt: Array = np.sqrt(forecast.disagreement / self.typical) + _BEYOND * beyond
        return doubt

    def surprise(self, errors: Array) -> Array:
        surprise: Array = 0.5 * np.square(errors / self.usual_error).mean(axis=1)
        return surprise
