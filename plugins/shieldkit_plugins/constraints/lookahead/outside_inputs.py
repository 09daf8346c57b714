"""The elements of an observation that no action moves, such as a load, a price or a target.

A fitted model foresees them badly, so their errors would soon add up to values that the plant never
has, and where the model means nothing. Errors therefore take them only a small step beyond the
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

    def within(self, limits: Array, states: Array) -> Array:
        """Return these elements of the states, held within their `limits`."""
        count = len(self.columns)
        raised = np.maximum(states[:, self.columns], limits[:, :count])
        held: Array = np.minimum(raised, limits[:, count:])
        return held


def _is_read(model: Model, starts: Array, ends: Array, column: int) -> bool:
    probes = np.tile(starts[:_PROBED], (2, 1))
    probes[:, column] = ends[:, column].repeat(len(probes) // 2)
    at_low, at_high = np.split(model.costs(model.blank(probes)), 2)
    usual = model.costs(model.blank(starts[:_PROBED]))
    return not ((at_low == usual) & (at_high == usual)).all()
