"""The elements of an observation that no action moves, such as a load, a price or a target.

A fitted model foresees them badly, so their errors would soon add up to values that the plant never
has, and where the model means nothing. Its errors therefore take them only a small step beyond the
log's range, or beyond their present value if that is further. An element that a cost reads keeps
its whole error.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import Model
from shieldkit_plugins.models.fitting.coverage import SMALL_STEP

_PAIRS, _STEPS, _PROBED = 64, 12, 8
_BEYOND = np.array([0.0, 1.0, 10.0, 1000.0])  # in ranges of the log
_WIDEST = 256  # elements; each takes its own probe of the costs


def effect_of_actions(model: Model, starts: Array) -> Array:
    """Return how far apart different held actions take each element of the state, at the most."""
    space, draw = model.executable, np.random.default_rng(0)
    pairs = np.tile(model.blank(starts)[draw.integers(len(starts), size=_PAIRS)], (2, 1))
    actions = space(space.middle + space.reach * draw.normal(size=(len(pairs), space.size)))
    effect = np.zeros(pairs.shape[1])
    for _ in range(_STEPS):
        pairs = model.advance(pairs, actions)
        effect = np.fmax(effect, np.fmax.reduce(abs(np.subtract(*np.split(pairs, 2))), axis=0))
    return effect


class OutsideInputs(NamedTuple):
    """Which elements they are, and the least and the most of each in the log."""

    columns: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, model: Model, starts: Array, ends: Array) -> OutsideInputs | None:
        """Find them from typical observations [B, n], given the log's range [2, n]."""
        space, n = model.executable, model.layout.size
        if n > _WIDEST:
            return None
        neutral = space(np.tile(space.middle, (len(starts), 1)))
        bound = model.doubts(model.blank(starts), neutral)[:, :n].mean(axis=0)
        unmoved = model.layout.real & (effect_of_actions(model, starts)[:n] < bound)
        candidates = np.flatnonzero(unmoved).tolist()
        found = [at for at in candidates if not _is_read(model, starts, ends, at)]
        return cls(np.array(found), *ends[:, found]) if found else None

    def limits(self, states: Array) -> Array:
        """Return the least and then the most that errors may make of each, [B, 2k]."""
        now, step = states[:, self.columns], SMALL_STEP * (self.high - self.low) / 2
        ends = np.minimum(now, self.low) - step, np.maximum(now, self.high) + step
        return np.concatenate(ends, axis=1)

    def held(self, errors: Array, predicted: Array, limits: Array) -> Array:
        """Return their errors, cut short at the `limits`. The prediction itself may pass those."""
        count, now = len(self.columns), predicted[:, self.columns]
        down, up = np.minimum(limits[:, :count] - now, 0), np.maximum(limits[:, count:] - now, 0)
        held: Array = np.minimum(np.maximum(errors[:, self.columns], down), up)
        return held


def _is_read(model: Model, starts: Array, ends: Array, column: int) -> bool:
    """Try values far beyond the log too, since a safe log stays short of its limits."""
    low, high = ends[:, column]
    values = np.append(low - (high - low) * _BEYOND, high + (high - low) * _BEYOND)
    probes = np.tile(starts[:_PROBED], (1 + len(values), 1))
    count = len(probes) // (1 + len(values))
    probes[count:, column] = values.repeat(count)
    usual, *others = np.split(model.costs(model.blank(probes)), 1 + len(values))
    return not (np.array(others) == usual).all()
