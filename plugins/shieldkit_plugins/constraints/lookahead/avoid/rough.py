"""How far ahead it is worth looking with a fitted model, whose errors add up along a rollout."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.outlook import Outlook
from shieldkit_plugins.constraints.lookahead.known import Known
from shieldkit_plugins.constraints.lookahead.model import Model

_TYPICAL, _ACTIONS = 32, 16
# A horizon is kept if this share of typical states have a way out within it.
_PASSING = 0.9
# A rollout is worth its steps until its errors add up to this share of typical states' spread.
_SPOILT = 0.25
# One step is enough of a horizon only if the action makes this share of each cost's change in it.
_PROMPT = 0.5


def within_errors(
    model: Model,
    known: Known,
    starts: Array,
    outlook: Outlook,
    passing: Callable[[Outlook, Array], float],
    free: bool,
) -> Outlook:
    """Halve the horizon while the model's errors would block even its typical states.

    Args:
        passing: Gives the share of some states that have a way out under an outlook.
        free: Whether any action may follow any other. If a rule can hold one, as a limit on its
            rate does, one step is never enough.
    """
    states = starts[(model.costs(starts) <= 0).all(axis=1)][:_TYPICAL]
    reliable = _reliable_steps(model, known, states)
    if outlook.horizon <= reliable:
        return outlook
    while (share := passing(outlook, states)) < _PASSING and outlook.horizon > reliable:
        shorter = outlook.horizon if outlook.holding else max(reliable, outlook.horizon // 2)
        outlook = Outlook(shorter, shorter, pace=outlook.pace)
    if free and share < _PASSING and _acts_at_once(model, states):
        return Outlook(1, 1)
    return outlook


def _reliable_steps(model: Model, known: Known, states: Array) -> int:
    """Return for how many steps from these states a typical element stays predictable."""
    rest = np.tile(model.executable(model.executable.rest), (len(states), 1))
    doubts = model.doubts(model.blank(states), rest)
    spread, errors = np.ptp(states, axis=0), known.bound(doubts, known.for_practice()[None], False)
    steps = _SPOILT * spread / np.maximum(errors.mean(axis=0), 1e-6 * spread)
    return max(2, round(np.median(steps[spread > 0]))) if spread.any() else 2


def _acts_at_once(model: Model, states: Array) -> bool:
    space, each = model.executable, model.blank(states).repeat(_ACTIONS, axis=0)
    draws = np.random.default_rng(0).uniform(-1, 1, (len(each), space.size))
    after = model.advance(each, space(space.middle + space.reach * draws))
    changes = (model.costs(after) - model.costs(each)).reshape(len(states), _ACTIONS, -1)
    by_actions, in_all = changes.var(axis=1).mean(axis=0), np.square(changes).mean(axis=(0, 1))
    return bool((by_actions >= _PROMPT**2 * in_all).all())
