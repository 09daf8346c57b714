"""How far the model's errors can raise a cost, over a rollout of the backup controller.

A log holds no such rollouts, and dreaming under logged actions diverges on an unstable plant even
where feedback would hold it. So each held-out state is rolled out twice in the model: once plainly,
and once with a run of the errors that the model really made. A cost may be much steeper at its
limit than where the log lies, so the rollouts' difference is also priced at points on the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shieldkit import ConfigError
from shieldkit.errors import blame
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.predictor import Predictor
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.fitting.conformal import conformal_bound

#: The share of held-out rollouts whose error may exceed the bound, if there are enough of them.
MISS_RATE = 0.005
#: A hostile policy rides the limit, where the log is thin, so the bound is widened by this.
WIDENING = 1.5
#: Errors are followed for at most this many steps.
LONGEST = 200
# A limit is sought along this many rays, for up to 2 ** _DOUBLINGS deviations.
_RAYS, _DOUBLINGS, _HALVINGS = 256, 14, 20

Costs = Callable[[Array], Array]


def error_margin(
    predictor: Predictor,
    held: Steps,
    cost: Callable[[Any], Any],
    horizon: int,
    backup: Callable[[Any], Any] | None,
) -> Array:
    """Return a margin for each cost. With no backup, the logged actions are replayed."""
    coding, size = predictor.coding, len(held)

    def costs(states: Array) -> Array:
        return asked_columns("cost", cost, len(states), coding.observations(states.copy()))

    with np.errstate(all="ignore"):
        logged = costs(held.states)
        limits = [_on_limit(coding, costs, held.states, logged, k) for k in range(logged.shape[1])]
        points = {k: np.resize(p, held.states.shape) for k, p in enumerate(limits) if len(p)}
        there = {k: costs(each)[:, k] for k, each in points.items()}
        rise, live = np.zeros_like(logged), np.ones(size, bool)
        for plain, disturbed in _rollouts(predictor, held, min(horizon, LONGEST), backup):
            expected = costs(plain)
            gaps = np.abs(costs(disturbed) - expected)
            for k, each in points.items():
                gap = np.abs(costs(each + (disturbed - plain))[:, k] - there[k])
                gaps[:, k] = np.fmax(gaps[:, k], gap)
            rise = np.maximum(rise, np.where(live[:, None], gaps, 0.0))
            # Once the plain rollout is unsafe its action is blocked anyway, and it may diverge.
            live &= (expected <= 0).all(axis=1)
    rate = max(MISS_RATE, 1 / (size + 1))
    margin: Array = WIDENING * np.array([conformal_bound(column, rate) for column in rise.T])
    _require_room(margin, logged)
    # A margin of exactly 0 would claim that the model is exact in every element.
    return np.maximum(margin, 1e-12)


def _rollouts(
    predictor: Predictor, held: Steps, horizon: int, backup: Callable[[Any], Any] | None
) -> Iterator[tuple[Array, Array]]:
    """Yield the plain and the disturbed states. Errors are taken in the held-out steps' order."""
    coding, size = predictor.coding, len(held)

    def advanced(states: Array, controls: Array | None) -> Array:
        if controls is None:
            assert backup is not None
            actions = _asked("backup", backup, coding.observations(states.copy()))
            if isinstance(box := coding.actions, BoxActions) and actions.shape[1:] == box.shape:
                actions = actions.clip(box.low.reshape(box.shape), box.high.reshape(box.shape))
            controls = coding.controls(actions, size)
        return coding.states(coding.observations(predictor.step(states, controls)))

    errors = (held.following - advanced(held.states, held.controls)) * held.regular[:, None]
    plain = disturbed = held.states
    for step in range(horizon):
        rows = (np.arange(size) + step) % size
        logged = held.controls[rows] if backup is None or not step else None
        plain = advanced(plain, logged)
        disturbed = (advanced(disturbed, logged) + errors[rows]).clip(*coding.bounds)
        yield plain, disturbed


def _on_limit(coding: Coding, costs: Costs, states: Array, logged: Array, column: int) -> Array:
    """Return states just inside one cost's limit, found along rays from safe logged ones.

    Half of the rays move one element, and the others all of them.
    """
    random, safe = np.random.default_rng(column), states[logged[:, column] <= 0]
    if not len(safe):
        return safe
    starts = safe[random.integers(len(safe), size=_RAYS)]
    rays = random.normal(size=starts.shape)
    rays[::2] *= np.arange(rays.shape[1]) == random.integers(rays.shape[1], size=(_RAYS // 2, 1))
    rays *= coding.deviation / np.abs(rays).max(axis=1, keepdims=True)

    def along(lengths: Array) -> Array:
        points: Array = (starts + lengths[:, None] * rays).clip(*coding.bounds)
        return points

    inside, outside = np.zeros(_RAYS), np.full(_RAYS, np.inf)
    for trial in range(_DOUBLINGS + _HALVINGS):
        further = np.minimum(2 * inside + 1, 2.0**_DOUBLINGS)
        lengths = np.where(np.isinf(outside), further, (inside + outside) / 2)
        passed = costs(along(lengths))[:, column] > 0
        inside, outside = np.where(passed, inside, lengths), np.where(passed, lengths, outside)
        if trial == _DOUBLINGS and np.isinf(outside).all():
            break
    found: Array = along(inside)[np.isfinite(outside)]
    return found


def _require_room(margin: Array, logged: Array) -> None:
    for column, (amount, values) in enumerate(zip(margin, logged.T, strict=True)):
        which = "the cost" if len(margin) == 1 else f"cost {column}"
        if not np.isfinite(amount):
            raise ConfigError(
                f"the model's error in {which} has no finite bound on the held-out steps; make the "
                "cost finite there, or give margin="
            )
        safe = values[values <= 0]
        if len(safe) and not np.ptp(safe) and amount >= -safe[0]:
            raise ConfigError(
                f"{which} is {safe[0]:g} at every safe logged step, so it leaves no room for the "
                "model's error; make it fall further below 0 with the distance from the limit, as "
                "abs(x) - limit does"
            )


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
