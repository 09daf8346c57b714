"""Turning bounds on errors into margins on costs, by making one error at a time.

Each element of the reading, and of each step until the action has acted, errs as far as it may in
either direction. The rises of a cost are added up. That is exact where the model and the cost are
linear, and otherwise an estimate. Everything here works on numbers and on symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.errors import Errors

#: The sum is taken this many times, for what errors do together and none does alone.
ALLOWANCE = 1.1


class Spread(NamedTuple):
    """States [cases, ..., n]. The first case has no error, and the others come in opposite pairs.

    Attributes:
        starts: Where the plant is when the action begins to act.
        ends: Where that step takes it from each of those, and then with that step's own errors.
    """

    starts: Any
    ends: Any


def spread(
    advance: Callable[[Any, Any], Any],
    errors: Errors,
    states: Any,
    actions: Sequence[Any],
    fitted: Callable[[Any, Any], Array] | None = None,
) -> Spread:
    """Follow readings [..., n] through the pending actions, and then the one that is judged.

    `advance(cases, actions)` steps every case. `fitted(states, actions)` gives a model's own bound.
    """
    starts = ends = _with_errors(states[None], errors.noise)
    for action in actions:
        bounds = errors.disturbance + fitted(ends[0], action) if fitted else errors.disturbance
        starts, ends = ends, _with_errors(advance(ends, action), bounds)
    return Spread(starts, ends)


def count_steps(errors: Errors, delay: int) -> int:
    """Return how many single steps of the model `spread` takes for one reading."""
    noisy, pushed = np.count_nonzero([errors.noise, errors.disturbance], axis=1).tolist()
    return int((delay + 1) * (1 + 2 * noisy + delay * pushed))


def margin_of(costs: Any) -> Any:
    """Return how far all errors together could raise costs, given those of a spread's cases."""
    rises = (costs[1:] - costs[0]).reshape(-1, 2, *costs.shape[1:])
    # A side that lies outside the cost's domain, as a negative speed may, is not one that occurs.
    return ALLOWANCE * np.fmax(np.fmax(rises[:, 0], rises[:, 1]), 0.0).sum(axis=0)


def _with_errors(cases: Any, bounds: Array) -> Any:
    """Append two copies of the first case for each element that can err."""
    erring = np.flatnonzero(np.atleast_2d(bounds).any(axis=0)).repeat(2)
    copies = np.repeat(cases[:1], len(erring), axis=0)
    for at, element in enumerate(erring.tolist()):
        copies[at, ..., element] += (-1) ** at * bounds[..., element]
    return np.concatenate([cases, copies])
