"""How far the model's errors can raise a cost, over a rollout of the backup controller.

A log holds no such rollouts, and dreaming under logged actions diverges on an unstable plant even
where feedback would hold it. So each held-out state is rolled out twice in the model: once plainly,
and once with the errors that the model really made on the steps that followed it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import ConfigError
from shieldkit.errors import blame
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.dvae.dynamics import Dynamics
from shieldkit_plugins.dvae.steps import Steps
from shieldkit_plugins.fitting.conformal import conformal_bound

#: The share of held-out rollouts whose error may exceed the bound, if there are enough of them.
MISS_RATE = 0.005
#: A hostile policy rides the limit, where the log is thin, so the bound is widened by this.
WIDENING = 1.5
#: Errors are followed for at most this many steps.
LONGEST = 200


def error_margin(
    dynamics: Dynamics,
    held: Steps,
    cost: Callable[[Any], Any],
    horizon: int,
    backup: Callable[[Any], Any] | None,
) -> Array:
    """Return a margin for each cost. With no backup, the logged actions are replayed."""
    coding, size = dynamics.coding, len(held)

    def predicted(states: Array, controls: Array) -> Array:
        return coding.states(coding.observations(dynamics.step(states, controls)))

    def costs(states: Array) -> Array:
        return asked_columns("cost", cost, size, coding.observations(states.copy()))

    def controls(states: Array, step: int, rows: Array) -> Array:
        if backup is None or not step:
            logged: Array = held.controls[rows]
            return logged
        actions = _asked("backup", backup, coding.observations(states.copy()))
        if isinstance(box := coding.actions, BoxActions) and actions.shape[1:] == box.shape:
            actions = actions.clip(box.low.reshape(box.shape), box.high.reshape(box.shape))
        return coding.controls(actions, size)

    errors = held.following - predicted(held.states, held.controls)
    errors[~held.regular] = 0
    live = np.ones(size, bool)
    plain = disturbed = held.states
    rise: Any = 0.0
    with np.errstate(all="ignore"):
        for step in range(min(horizon, LONGEST)):
            rows = (np.arange(size) + step) % size
            plain = predicted(plain, controls(plain, step, rows))
            disturbed = predicted(disturbed, controls(disturbed, step, rows)) + errors[rows]
            disturbed = disturbed.clip(*coding.bounds)
            expected = costs(plain)
            gap = np.abs(costs(disturbed) - expected)
            rise = np.maximum(rise, np.where(live[:, None], gap, 0.0))
            # Once the plain rollout is unsafe its action is blocked anyway, and it may diverge.
            live &= (expected <= 0).all(axis=1)
    rate = max(MISS_RATE, 1 / (size + 1))
    margin = WIDENING * np.array([conformal_bound(column, rate) for column in rise.T])
    if not np.isfinite(margin).all():
        raise ConfigError(
            "the model's error in this cost has no finite bound on the held-out steps; make the "
            "cost finite there, or give margin="
        )
    # A margin of exactly 0 would claim that the model is exact in every element.
    return np.maximum(margin, 1e-12)


def asked_columns(name: str, function: Callable[..., Any], size: int, *arguments: Any) -> Array:
    """Call a user's function on a batch, and return its numbers as [B, k]."""
    values = _asked(name, function, *arguments)
    if values.shape[:1] != (size,) or values.dtype.kind not in "fiu" or not values.size:
        raise ConfigError(
            f"{name} must return numbers of shape ({size},) or ({size}, k) for {size} "
            f"observations; it returned {values.dtype} of shape {values.shape}"
        )
    return values.reshape(size, -1).astype(np.float64)


def _asked(name: str, function: Callable[..., Any], *arguments: Any) -> Array:
    try:
        return np.asarray(function(*arguments))
    except Exception as error:
        raise blame(f"{name}, given a batch of observations,", error)  # noqa: B904
