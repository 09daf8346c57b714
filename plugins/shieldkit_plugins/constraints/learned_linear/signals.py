"""The user's cost function, whose columns are the signals to keep at or below zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import InvalidInput
from shieldkit.errors import blame
from shieldkit.spaces import tensors, trees
from shieldkit.spaces.layout import Layout, Space
from shieldkit.spaces.numbers import returned_numbers, show
from shieldkit.spaces.trees import Array

Cost = Callable[[Any], Any]

_LABEL = "the cost function, which takes a batch of observations,"
_PROBES = 32


def signals(cost: Cost, observations: Any) -> Array:
    """Return the signals [B, k] as a new float64 array. `cost` may edit `observations`."""
    size = trees.size(observations)
    try:
        given = returned_numbers(cost(observations), (size,), _LABEL)
    except Exception as error:
        raise blame(_LABEL, error)  # noqa: B904 (`blame` sets the cause)
    values = np.ascontiguousarray(tensors.moved(given, None))
    return values if values.ndim == 2 else values[:, None]


def probes_for(cost: Cost, space: Space, observations: Any) -> tuple[Any, Array]:
    """Return observations by which to recognise the cost function, and their signals.

    They are drawn from the range of the given ones, so that a saved model holds no row of its log.
    """
    layout = Layout(space)
    rows = layout.flatten(observations)
    drawn = np.random.default_rng(0).uniform(rows.min(0), rows.max(0), (_PROBES, layout.size))
    probes = np.vstack([rows.mean(axis=0), drawn])
    with np.errstate(all="ignore"):
        values = signals(cost, layout.unflatten(probes.copy()))
    finite = np.isfinite(values).all(axis=1)
    return layout.unflatten(probes[finite]), values[finite]


def finite_signals(cost: Cost, observations: Any) -> Array:
    """As `signals`, for observations that are kept and that a fit will rest on."""
    values = signals(cost, trees.copy(observations))
    if not values.shape[1]:
        raise InvalidInput("the cost function returned no signal")
    if not (finite := np.isfinite(values).all(axis=1)).all():
        row = int(finite.argmin())
        raise InvalidInput(
            f"the cost function returned {show(values[row])} for the observation "
            f"{show(trees.row(observations, row))}; a fit needs finite signals"
        )
    # One written for a single observation can return the right shape by chance, or mix the rows.
    if not np.allclose(
        signals(cost, trees.take(observations, np.array([-1]))),
        values[-1:],
        1e-4,
        1e-6 * np.abs(values).max(),
    ):
        raise InvalidInput(
            "the cost function gives another value for an observation alone than in a batch; "
            "each row's signals must depend on that row only"
        )
    return values
