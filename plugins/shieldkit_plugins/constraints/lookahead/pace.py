"""How fast a plant may move, where a way out ends in no set that it is known to be held in.

A horizon is long enough only up to some momentum. So a rollout may not move much faster than the
states on which its horizon was tested. Where the plant is does not matter, only how far each
element moves in a step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import Model

# A horizon has half as many steps again as were needed, and a stop takes as much longer as the
# plant is faster.
_SLACK = 1.25
# Each step that is too fast adds less than 1 to a rollout's haste. So a jump or two, as of an angle
# that wraps around, stays within this. A short rollout may be hasty for a fifth of its steps.
_MOST_HASTE, _HASTY_SHARE = 2.0, 0.2
_ACTIONS = 8  # that are tried in each state


class Pace(NamedTuple):
    """The most that some elements of the plant's state may move in one step."""

    columns: Array
    moves: Array
    weight: float = 1.0  #: of each step's haste

    @classmethod
    def of(cls, model: Model, states: Array, columns: Array) -> Pace | None:
        """Measure it in these states, under extreme actions. Return None if nothing moves."""
        space, before = model.executable, states.repeat(_ACTIONS, axis=0)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(before), space.size))
        after = model.advance(before, space(space.middle + space.reach * signs))
        moved = abs(after - before)[:, columns]
        moves = np.where(moved < np.inf, moved, 0.0).max(axis=0, initial=0.0)
        return cls(columns[moves > 0], _SLACK * moves[moves > 0]) if moves.any() else None

    def over(self, horizon: int) -> Pace:
        """Return the pace for rollouts of this many steps."""
        return self._replace(weight=max(1.0, _MOST_HASTE / (_HASTY_SHARE * horizon)))

    def haste(self, before: Array, after: Array) -> Array:
        """Return the share of each step that was beyond the pace, [B, 1]."""
        moved = abs(after[:, self.columns] - before[:, self.columns])
        ratio = (moved / self.moves).max(axis=1, keepdims=True)
        return self.weight * (1 - 1 / np.where(ratio > 1, ratio, 1.0))


def too_fast(haste: Array) -> Array:
    """Return the cost of a rollout's haste so far."""
    return np.where(haste > 0, haste - _MOST_HASTE, -np.inf)
