"""Planes that a descent keeps from its failed trials.

Where a cost has a kink, as a maximum over time has, the gradient at the current point sees only one
side, and steps zigzag. The worst row of a failed trial is the other side.
"""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.rows import Rows, excess

_KEPT = 3
_MOST = 4 * _KEPT  # in one descent


class Cuts:
    """The latest few planes of each of B problems. `live` selects the problems in each call."""

    def __init__(self, size: int, n: int) -> None:
        self._normals, self._offsets = np.zeros((size, _KEPT, n)), np.zeros((size, _KEPT))
        self._owners = np.zeros((size, _KEPT), int)  # the row that each plane came from
        self._made = np.zeros(size, int)

    def add(
        self, live: Array, points: Array, now: Array, trials: Array, there: Rows, failed: Array
    ) -> Array:
        """Keep the worst row of each failed trial that it rules out, and return which.

        `now` holds each row's excess at the current points, and `there` the rows at the trials.
        """
        over = excess(there.normals, there.offsets, trials)
        each, worst = np.arange(len(live)), np.where(there.equal, -np.inf, over).argmax(axis=1)
        normals, offsets, by = (a[each, worst] for a in (there.normals, there.offsets, over))
        # A plane well above its row at the current point comes from a concave cost, not a kink.
        above = (normals * points).sum(axis=1) - offsets - now[each, worst]
        cut: Array = failed & (by > 0) & ~there.equal[worst] & (above < by / 2)
        cut &= self._made[live] < _MOST
        slot = live[cut], self._made[live[cut]] % _KEPT
        self._normals[slot], self._offsets[slot] = normals[cut], offsets[cut]
        self._owners[slot] = worst[cut]
        self._made[live[cut]] += 1
        return cut

    def planes(self, live: Array, points: Array, now: Array) -> tuple[Array, Array]:
        """Return G and h of the cuts. None says worse of the current point than its own row."""
        normals = self._normals[live]
        floor = excess(normals, np.take_along_axis(now, self._owners[live], axis=1), points)
        offsets = np.maximum(self._offsets[live], floor)
        offsets[np.arange(_KEPT) >= self._made[live, None]] = np.inf
        return normals, offsets

    def folded(self, live: Array, multipliers: Array, count: int) -> Array:
        """Move the cuts' multipliers, which follow the first `count`, onto their own rows."""
        own = np.s_[count : count + _KEPT]
        np.add.at(
            multipliers, (np.arange(len(live))[:, None], self._owners[live]), multipliers[:, own]
        )
        return np.delete(multipliers, own, axis=1)
