"""The fitted networks, evaluated in numba: for one row, a torch call costs far more than this."""

from __future__ import annotations

import numpy as np

from shieldkit.compiling import njit
from shieldkit.spaces.trees import Array


@njit(inline="always")
def _layer(weights: Array, inputs: Array, outputs: Array, rectify: bool) -> None:
    """Set `outputs` to `inputs @ weights[:-1] + weights[-1]`, after a ReLU if `rectify`."""
    for j in range(len(outputs)):
        outputs[j] = weights[len(inputs), j]
    for i in range(len(inputs)):
        value = inputs[i]
        if rectify and value <= 0:
            continue
        for j in range(len(outputs)):
            outputs[j] += value * weights[i, j]


@njit(inline="always")
def _distance(covered: Array, features: Array) -> float:
    """Return how far the features are outside the log's range, in halves of that range."""
    furthest = 1.0
    for i in range(len(features)):
        furthest = max(furthest, abs((features[i] - covered[0, i]) * covered[1, i]))
    return furthest - 1.0


@njit
def evaluate(
    features: Array,
    signals: Array,
    widened: Array,
    notes: Array,
    linear: Array,
    first: Array,
    second: Array,
    third: Array,
    action_scale: Array,
    margins: Array,
    covered: Array,
) -> tuple[Array, Array]:
    """Return G [B, k, n] and h [B, k], so that `G @ action - h` bounds the next signals.

    `widened` [2, k] is added to each margin, and to its growth with the distance from the log.
    If `notes` [B, k, 4] has rows, it is filled with the margin within the log, the whole margin,
    the reach and that distance. The later arguments are the fields of `Gains`.
    """
    size, count = signals.shape
    if features.shape != (size, len(linear) - 1) or count != margins.shape[1]:
        raise ValueError("the observations or the signals are not shaped as they were in the fit")
    members, hidden, width = len(first), first.shape[2], action_scale.shape[1]
    normals, offsets = np.empty((size, count, width)), np.empty((size, count))
    terms = np.empty((members + 1, linear.shape[1]))
    lower, upper = np.empty(hidden), np.empty(hidden)
    for row in range(size):
        _layer(linear, features[row], terms[members], False)
        distance = _distance(covered, features[row])
        for member in range(members):
            _layer(first[member], features[row], lower, False)
            _layer(second[member], lower, upper, True)
            _layer(third[member], upper, terms[member], True)
        for signal in range(count):
            bound, variance, reach = signals[row, signal], 0.0, 0.0
            for j in range(width + 1):
                place = signal * (width + 1) + j
                mean = 0.0
                for member in range(members):
                    mean += terms[member, place] / members
                for member in range(members):
                    variance += (terms[member, place] - mean) ** 2 / members
                term = terms[members, place] + mean
                if j == width:
                    bound += term
                else:
                    normals[row, signal, j] = gain = term * action_scale[1, j]
                    bound -= gain * action_scale[0, j]
                    reach = max(reach, abs(term))
            fixed, factor, reserve = margins[0, signal], margins[1, signal], margins[2, signal]
            within = fixed + factor * np.sqrt(variance) + reserve * reach + widened[0, signal]
            margin = within + min(margins[3, signal] * distance, margins[4, signal]) * reach
            margin += widened[1, signal] * distance
            if len(notes):
                notes[row, signal, 0], notes[row, signal, 1] = within, margin
                notes[row, signal, 2], notes[row, signal, 3] = reach, distance
            offsets[row, signal] = -(bound + margin)
    return normals, offsets
