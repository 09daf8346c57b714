"""Refusing a log whose action follows from what came before it.

No fit to such a log can tell an action's effect from the controller's habits. To find out, a small
network tries to imitate the log's policy, and is tested on steps that it has not seen. A controller
may have a memory, as an integral term is, so the actions are also predicted from the recent past.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit import InvalidInput, Transitions
from shieldkit.spaces import Actions, DiscreteActions, MixedActions, action_set, trees
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.fitting.features import action_features, discrete_axes, standardised
from shieldkit_plugins.models.fitting.lags import Series, find_timing

#: In every direction, the imitation must miss by this share of a `Box` action's deviation.
MIN_DEVIATION = 0.1
#: On every discrete axis, this share of actions must be other than the imitation's.
MIN_SURPRISES = 0.01
#: The recent past must leave this share of the actions' deviation unforeseen. Below the second
#: share, that part must also be seen to have an effect, or it may be only the logger's rounding.
MIN_UNFORESEEN, AMPLE = 0.01, 0.3
#: That effect must show by this many standard errors. One that only just shows may be the echo of
#: an earlier one that only just did not, and the fit would then find a delay where there is none.
MIN_EVIDENCE = 9.0

_REMEDY = (
    "A log teaches only what it varies: record with explore=0.3 (--explore 0.3), or add random "
    "actions to the controller that is logged"
)
_MAX_ROWS = 6000
_UPDATES = 300
_NEIGHBOURS = 10
_TIE_BREAK = 1e-6


def require_variety(log: Transitions, seed: int = 0, device: Any = "cpu") -> None:
    """Raise `InvalidInput` unless the log's actions vary in ways that its observations do not."""
    space = action_set(log.action_space)
    flat = space.layout.flatten(log.actions) if isinstance(space, MixedActions) else log.actions
    flat, free = flat.reshape(len(log), -1), (space.high > space.low).ravel()
    for element in np.flatnonzero((np.ptp(flat, axis=0) == 0) & (free | ~free.any())):
        which = f"element {element} of the action" if flat.shape[1] > 1 else "the action"
        raise InvalidInput(f"{which} is always {flat[0, element]:g} in this log. {_REMEDY}")

    if isinstance(log.observation_space, spaces.Discrete) and isinstance(space, DiscreteActions):
        varied = all(_varies_in_a_state(log.observations, column) for column in flat.T[free])
    else:
        varied = _defies_imitation(log, space, flat, free, seed, device)
        series = Series.of(log) if varied else None
        if series is not None and (fault := habit_fault(series)):
            raise InvalidInput(fault)
    if not varied:
        raise InvalidInput(
            "this log has no variety in its actions: they follow from the observation, or from "
            f"each other, so no fit can tell what another action would do. {_REMEDY}"
        )


def _defies_imitation(
    log: Transitions, space: Actions, flat: Array, free: Array, seed: int, device: Any
) -> bool:
    discrete, count = discrete_axes(space), sum(space.sizes)
    if (free & discrete).any():
        chosen = action_features(space, log.actions, skip=0)[:, :count]
        axes = np.split(
            np.stack(_imitate(log, chosen, seed, device)), np.cumsum(space.sizes[:-1], dtype=int), 2
        )
        surprises = np.array([np.not_equal(*axis.argmax(axis=2)).mean() for axis in axes])
        if surprises[free[discrete]].min() < MIN_SURPRISES:
            return False
    if (amounts := free & ~discrete).any():
        targets = standardised(flat[:, amounts].astype(float))[0]
        misses = np.subtract(*_imitate(log, targets, seed, device))
        return bool(np.linalg.eigvalsh(misses.T @ misses / len(misses))[0] >= MIN_DEVIATION**2)
    return True


def habit_fault(series: Series) -> str:
    """Return why the steps cannot tell effects from habits, or an empty string if they can."""
    variety, _, evidence = find_timing(series)
    if variety >= AMPLE or (variety >= MIN_UNFORESEEN and evidence >= MIN_EVIDENCE):
        return ""
    return (
        "this log cannot tell an action's effect from the controller's habits: earlier "
        f"observations and actions foretell all but {variety:.1%} of the actions' deviation, "
        f"and that is too little to show an effect. {_REMEDY}"
    )


def _varies_in_a_state(states: Array, actions: Array) -> bool:
    order = np.argsort(states)
    return bool(((np.diff(states[order]) == 0) & (np.diff(actions[order]) != 0)).any())


def _imitate(log: Transitions, targets: Array, seed: int, device: Any) -> tuple[Array, Array]:
    """Return unseen steps' targets and the imitation's guesses, where it is at its best."""
    from shieldkit_plugins.models.fitting.ensemble import Ensemble  # loads torch

    random = np.random.default_rng(seed)
    rows = random.permutation(len(log))[:_MAX_ROWS]
    observations = trees.take(log.observations, rows)
    inputs = standardised(Layout(log.observation_space, one_hot=True).flatten(observations))[0]
    targets, cut = targets[rows], len(rows) * 2 // 3
    network = Ensemble(1, inputs.shape[1], 64, targets.shape[1], seed, device)
    network.train(lambda x, y: network(x) - y, [inputs[:cut], targets[:cut]], _UPDATES)

    # Where an observation repeats, its steps would otherwise all share one nearest step, and the
    # two imitations between them could then name every action that chance gave.
    inputs += random.normal(0, _TIE_BREAK, inputs.shape)
    # A network follows smooth policies best, and the nearest seen step follows switching ones.
    taken, smooth = targets[cut:], network.predict(inputs[cut:])[0]
    nearest = targets[_distances(inputs[cut:], inputs[:cut]).argmin(axis=1)]
    misses = np.square(np.stack([smooth, nearest]) - taken).sum(axis=2)
    guesses = np.where((misses[0] <= misses[1])[:, None], smooth, nearest)

    # A poor imitation errs in patches, such as where the policy switches, and chance errs anywhere.
    # So only the half of the steps whose neighbours were imitated best is counted.
    apart = _distances(inputs[cut:], inputs[cut:])
    np.fill_diagonal(apart, np.inf)
    count = max(1, min(_NEIGHBOURS, len(taken) - 1))
    neighbours = np.argpartition(apart, count - 1, axis=1)[:, :count]
    roughness = misses.min(axis=0)[neighbours].mean(axis=1)
    calm = roughness <= np.median(roughness)
    return taken[calm], guesses[calm]


def _distances(rows: Array, others: Array) -> Array:
    """Return the squared distances, each less a constant of its row."""
    distances: Array = (-2 * rows) @ others.T
    distances += np.square(others).sum(axis=1)
    return distances
