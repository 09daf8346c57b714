"""Where a log has been, as coordinates in each of which it spans -1 to 1."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shieldkit.spaces.trees import Array

#: A small step beyond what is known, in halves of the log's range.
SMALL_STEP = 0.4
# Beyond the log, a bound is kept this many times as steep as the errors have been seen to rise.
_AHEAD = 2.0
# Up to this many columns, their principal axes are coordinates too.
_MOST_TURNED = 64
# A principal axis counts as at least this many deviations wide on each side. Along one that the
# log hardly moves in, every new step would otherwise be far away.
_NARROWEST = 0.5
# A column that never varied is far off once it has changed by this share.
_UNCHANGED = 1e-5


@dataclass(frozen=True)
class Coverage:
    """Each column's range, and the range along each principal axis.

    The axes notice a mix that the log never had, such as a lean and a push to the same side.

    Attributes:
        middle, scale: Map each column's range to -1 and 1, [n].
        axes: Map those coordinates to the further ones, [n + 1, d], with the offsets last.
    """

    middle: Array
    scale: Array
    axes: Array

    @classmethod
    def of(cls, rows: Array, whole: Array | bool = False) -> Coverage:
        """Measure rows [N, n]. Columns of `whole` numbers reach one further, if they vary."""
        low, high = rows.min(axis=0), rows.max(axis=0)
        middle, least = low / 2 + high / 2, _UNCHANGED * (np.abs(low) + 1e-3)
        scale = 1 / np.maximum(high - middle + (whole & (high > low)), least)
        varies, axes = high - middle > least, np.zeros((len(low) + 1, 0))
        if 1 < varies.sum() <= _MOST_TURNED:
            moving = ((rows - middle) * scale)[:, varies]
            deviation = moving.std(axis=0)
            turned = np.linalg.eigh(np.corrcoef(moving.T))[1] / deviation[:, None]
            along = moving @ turned
            half = np.maximum(np.ptp(along, axis=0) / 2, _NARROWEST)
            half += (whole * scale)[varies] @ np.abs(turned)
            axes = np.zeros((len(low) + 1, len(half)))
            axes[:-1][varies] = turned / half
            axes[-1] = -(along.min(axis=0) + along.max(axis=0)) / 2 / half
        return cls(middle, scale, axes)

    @property
    def ends(self) -> Array:
        """The least and the most of each column, [2, n]."""
        ends: Array = self.middle + [[-1.0], [1.0]] / self.scale
        return ends

    def __call__(self, rows: Array) -> Array:
        plain: Array = (rows - self.middle) * self.scale
        if not self.axes.size:
            return plain
        return np.concatenate([plain, plain @ self.axes[:-1] + self.axes[-1]], axis=1)


def slopes_needed(excess: Array, distances: Array) -> Array:
    """Return how fast bounds must grow with distance, [n], to stay well ahead of these errors.

    `excess` [B, n] is by how much each error passed its bound within the log. A policy that creeps
    outward meets errors that rise by little at a time, so they are heeded before any bound breaks.
    """
    slopes = np.where(distances > 0, _AHEAD * excess / np.maximum(distances, SMALL_STEP), 0.0)
    steepest: Array = slopes.max(axis=0, initial=0.0)
    return steepest


def distance(coordinates: Array) -> Array:
    """Return how far outside the log each row is, in halves of its range, [B, 1]."""
    beyond: Array = np.maximum(np.abs(coordinates).max(axis=1, keepdims=True) - 1, 0.0)
    return beyond
