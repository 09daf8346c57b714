"""The change of each signal as `b(x) + d(x) @ u`, by least squares (Eq. 17 and 18 of Ge et al.).

A linear drift b and constant gains d are solved for exactly. If they leave anything unexplained, an
ensemble of networks learns the rest, and its disagreement widens the margin where the log is thin.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.learned_linear.kernel import evaluate
from shieldkit_plugins.constraints.learned_linear.report import root_mean_square
from shieldkit_plugins.models.fitting.features import standardised

MEMBERS = 4
#: For `evaluate`, to take no notes.
NO_NOTES = np.zeros((0, 0, 0))
# A linear fit that leaves less than this share of the change has left only rounding.
_EXACT = 1e-4


class Gains(NamedTuple):
    """A fitted model of f features, k signals and n action features. Layers have the bias last.

    Both parts give `k * (n + 1)` terms: for each signal its gains and then its drift.

    Attributes:
        linear: [f + 1, terms].
        first: [members, f + 1, hidden]. There are no members if the linear part is exact.
        second: [members, hidden + 1, hidden].
        third: [members, hidden + 1, terms].
        action_scale: [2, n]. The gains apply to `(action - action_scale[0]) * action_scale[1]`.
        margins: [5, k], the arguments of `with_margins`.
        covered: [2, f], from `covered_by`.
    """

    linear: Array
    first: Array
    second: Array
    third: Array
    action_scale: Array
    margins: Array
    covered: Array

    def changes(self, features: Array, actions: Array) -> Array:
        """Return the predicted changes [B, k], margins included."""
        normals, offsets = self.halfspaces(features)
        changes: Array = np.einsum("bkn,bn->bk", normals, actions) - offsets
        return changes

    def halfspaces(self, features: Array) -> tuple[Array, Array]:
        """Return G and h of the change alone, as if every signal were at its limit."""
        count = self.margins.shape[1]
        return evaluate(
            features, np.zeros((len(features), count)), np.zeros((2, count)), NO_NOTES, *self
        )

    def with_margins(
        self, fixed: Array, factor: float, reserve: float = 0, growth: float = 0, cap: float = 0
    ) -> Gains:
        """Return the model with a margin of `fixed + factor * doubt + share * reach`.

        Here doubt is the deviation among the networks, and reach the most that one element of the
        action can move the signal, both at the observation. The share is
        `reserve + min(growth * distance, cap)`, with the distance in halves of the log's range.
        """
        margins = np.stack(np.broadcast_arrays(fixed, factor, reserve, growth, cap))
        return self._replace(margins=np.ascontiguousarray(margins, np.float64))

    def require_consistent(self) -> None:
        """Raise `ValueError` unless the arrays fit together. The kernel checks no index."""
        (members, inputs, hidden), width = self.first.shape, self.action_scale.shape[1]
        count = self.margins.shape[1]
        terms = count * (width + 1)
        layers = (
            (members, inputs, hidden),
            (members, hidden + 1, hidden),
            (members, hidden + 1, terms),
        )
        if [array.shape for array in self] != [
            (inputs, terms),
            *layers,
            (2, width),
            (5, count),
            (2, inputs - 1),
        ]:
            raise ValueError("its arrays do not fit together")


def covered_by(features: Array) -> Array:
    """Return the middle of each feature's range, and the factor that takes its ends to ±1.

    A constant feature has no influence on the prediction, and so has none on the margin.
    """
    half = np.ptp(features, axis=0) / 2
    factor = np.divide(1.0, half, out=0 * half, where=standardised(features)[2] > 0)
    return np.stack([features.min(axis=0) + half, factor])


def fit_gains(
    features: Array, actions: Array, changes: Array, reach: Array, **training: Any
) -> Gains:
    """Fit a model with no margins. `reach` [2, n] is the least and the greatest action.

    `training` holds the ensemble's `hidden`, `seed` and `device`, and its `updates` and `progress`.
    """
    inputs, mean, factor = standardised(features)
    half = (reach[1] - reach[0]) / 2
    action_scale = np.stack([reach.mean(axis=0), np.divide(1, half, out=0 * half, where=half > 0)])
    regressors = np.hstack(
        [(actions - action_scale[0]) * action_scale[1], np.ones((len(inputs), 1))]
    )
    (size, width), count, breadth = regressors.shape, changes.shape[1], inputs.shape[1]

    design = np.hstack([inputs, regressors])
    solution = np.linalg.lstsq(design, changes, rcond=1e-6)[0]
    linear = np.zeros((breadth + 1, count, width))
    linear[:-1, :, -1], linear[-1] = solution[:breadth], solution[breadth:].T
    left = changes - design @ solution
    unit = root_mean_square(left)

    terms = count * width
    layers = [np.zeros((0, breadth + 1, 0)), np.zeros((0, 1, 0)), np.zeros((0, 1, terms))]
    if (unit > _EXACT * root_mean_square(changes)).any():
        targets = np.divide(left, unit, out=np.zeros((size, count)), where=unit > 0)
        layers = _train(inputs, regressors, targets, **training)
        layers[2] *= np.repeat(unit, width)

    def on_raw_features(layer: Array) -> Array:
        layer[..., :-1, :] *= factor[:, None]
        layer[..., -1, :] -= mean @ layer[..., :-1, :]
        return layer

    first, second, third = layers
    return Gains(
        on_raw_features(linear.reshape(breadth + 1, terms)),
        on_raw_features(first),
        second,
        third,
        action_scale,
        np.zeros((5, count)),
        covered_by(features),
    )


def _train(
    inputs: Array, regressors: Array, targets: Array, *, updates: int, progress: Any, **network: Any
) -> list[Array]:
    from shieldkit_plugins.models.fitting.ensemble import Ensemble  # loads torch

    count, width = targets.shape[1], regressors.shape[1]
    networks = Ensemble(MEMBERS, inputs.shape[1], outputs=count * width, **network)

    def errors(inputs: Any, regressors: Any, targets: Any) -> Any:
        terms = networks(inputs).unflatten(-1, (count, width))
        return (terms * regressors[:, :, None]).sum(-1) - targets

    networks.train(errors, [inputs, regressors, targets], updates, progress)
    return networks.weights()
