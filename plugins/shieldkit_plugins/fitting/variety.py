"""Refusing a log whose action is a function of its observation.

No fit to such a log can tell what another action would do. To find out, a small network tries to
imitate the log's policy, and is tested on steps that it has not seen.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit import InvalidInput, Transitions
from shieldkit.spaces import DiscreteActions, action_set, trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins.fitting.features import observation_features, one_hot, standardised

#: In every direction, the imitation must miss by this share of a `Box` action's deviation.
MIN_DEVIATION = 0.07
#: On every discrete axis, this share of actions must be other than the imitation's.
MIN_SURPRISES = 0.01

_REMEDY = (
    "A log teaches only what it varies: record with explore=0.3 (--explore 0.3), or add random "
    "actions to the controller that is logged"
)
_MAX_ROWS = 6000
_UPDATES = 300
# Any imitation errs where a policy switches, so the steps where it is steepest are not counted.
_COUNTED_SHARE = 0.7


def require_variety(log: Transitions, seed: int = 0, device: Any = "cpu") -> None:
    """Raise `InvalidInput` unless the log's actions vary in ways that its observations do not."""
    space = action_set(log.action_space)
    flat = log.actions.reshape(len(log), -1)
    if isinstance(space, DiscreteActions):
        free = np.array(space.sizes) > 1
    else:
        free = space.high > space.low
    for element in np.flatnonzero((np.ptp(flat, axis=0) == 0) & (free | ~free.any())):
        which = f"element {element} of the action" if flat.shape[1] > 1 else "the action"
        raise InvalidInput(f"{which} is always {flat[0, element]:g} in this log. {_REMEDY}")

    if isinstance(log.observation_space, spaces.Discrete):
        varied = all(_varies_in_a_state(log.observations, column) for column in flat.T[free])
    elif isinstance(space, DiscreteActions):
        taken, guessed = _imitate(log, one_hot(space, log.actions), seed, device)
        axes = np.split(np.stack([taken, guessed]), np.cumsum(space.sizes[:-1]), axis=2)
        surprises = np.array([np.not_equal(*axis.argmax(axis=2)).mean() for axis in axes])
        varied = bool(surprises[free].min() >= MIN_SURPRISES)
    else:
        taken, guessed = _imitate(log, standardised(flat[:, free].astype(float))[0], seed, device)
        misses = taken - guessed
        varied = np.linalg.eigvalsh(misses.T @ misses / len(misses))[0] >= MIN_DEVIATION**2
    if not varied:
        raise InvalidInput(
            "this log has no variety in its actions: they follow from the observation, or from "
            f"each other, so no fit can tell what another action would do. {_REMEDY}"
        )


def _varies_in_a_state(states: Array, actions: Array) -> bool:
    order = np.argsort(states)
    return bool(((np.diff(states[order]) == 0) & (np.diff(actions[order]) != 0)).any())


def _imitate(log: Transitions, targets: Array, seed: int, device: Any) -> tuple[Array, Array]:
    """Return unseen steps' targets and the imitation's guesses, where it is not steep."""
    from shieldkit_plugins.fitting.ensemble import Ensemble, torch_device  # loads torch

    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(log))[:_MAX_ROWS]
    observations = trees.take(log.observations, rows)
    inputs = standardised(observation_features(log.observation_space, observations))[0]
    targets, cut = targets[rows], len(rows) * 2 // 3
    network = Ensemble(1, inputs.shape[1], 64, targets.shape[1], seed, torch_device(device))
    network.train(lambda x, y: network(x) - y, [inputs[:cut], targets[:cut]], _UPDATES)

    unseen = inputs[cut:]
    guesses = network.predict(unseen)[0]
    steepness = np.zeros(len(unseen))
    for _ in range(8):
        nudge = 0.02 * generator.standard_normal(inputs.shape[1])
        steepness += np.square(network.predict(unseen + nudge)[0] - guesses).sum(axis=1)
    counted = steepness <= np.quantile(steepness, _COUNTED_SHARE)
    return targets[cut:][counted], guesses[counted]
