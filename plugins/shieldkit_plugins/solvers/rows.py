"""The rows of several constraints, stacked into one batch of quadratic programmes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit import Linearization
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.quadratic.batch import project
from shieldkit_plugins.solvers.quadratic.problem import SOLVED


class Rows:
    """`G @ a <= h` with G [B or 1, m, n] and h [B or 1, m], where some rows are equalities.

    Args:
        halfspaces: The linear constraints, by name. Their rows come first.
        linearized: The other constraints, linearised at the flat actions `at` [B, n].
    """

    def __init__(
        self,
        box: BoxActions,
        halfspaces: Mapping[str, tuple[Array, Array]],
        linearized: Mapping[str, Linearization] | None = None,
        at: Array | None = None,
    ) -> None:
        self.box = box
        blocks = {name: (*pair, False) for name, pair in halfspaces.items()}
        #: How many of the rows are exact.
        self.exact = sum(offsets.shape[1] for _, offsets in halfspaces.values())
        for name, (costs, gradients, equality) in (linearized or {}).items():
            assert at is not None
            gradients = np.where(np.isneginf(costs)[..., None], 0.0, gradients)
            blocks[name] = gradients, excess(gradients, costs, at), equality
        self.counts = {name: block[1].shape[1] for name, block in blocks.items()}
        self.normals = _stacked([block[0] for block in blocks.values()], (1, 0, box.size))
        self.offsets = _stacked([block[1] for block in blocks.values()], (1, 0))
        self.equal = np.repeat(
            np.array([block[2] for block in blocks.values()], bool), list(self.counts.values())
        )

    def nearest(
        self, targets: Array, metric: Array | None, rounded: bool, offsets: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Return the nearest points [B, n], which rows have one, and the multipliers [B, m + n].

        The points are in the space's dtype if `rounded`, and else in float64.
        """
        size, n = targets.shape
        points = np.empty((size, n), self.box.dtype if rounded else np.float64)
        multipliers = np.empty((size, len(self.equal) + n))
        status = np.empty(size, np.int8)
        project(
            self.normals,
            self.offsets if offsets is None else _contiguous(offsets),
            self.equal,
            self.box.low,
            self.box.high,
            _contiguous(targets),
            np.empty((0, n, n)) if metric is None else _contiguous(metric),
            points,
            multipliers,
            status,
        )
        return points, status == SOLVED, multipliers

    def by_name(self, multipliers: Array) -> dict[str, Array]:
        """Split multipliers [B, m + n] by constraint. The last n belong to the bounds."""
        parts, start = {}, 0
        for name, count in self.counts.items():
            parts[name] = multipliers[:, start : (start := start + count)]
        return parts | {self.box.limit: multipliers[:, start:]}


def excess(normals: Array, offsets: Array, points: Array) -> Array:
    """Return `G @ point - h` for each problem, [B, m]."""
    over: Array = np.einsum("bmn,bn->bm", normals, points) - offsets
    return over


def squared_distances(points: Array, targets: Array, metric: Array | None) -> Array:
    """Return `d @ M @ d` for each row's difference d, up to a term that is the same for all d."""
    # Expanded, since subtracting a huge target would round the points' differences away.
    weighted = points if metric is None else np.einsum("bij,bj->bi", metric, points)
    distances: Array = np.einsum("bi,bi->b", weighted, points - 2 * targets)
    return distances


def _stacked(arrays: list[Array], empty: tuple[int, ...]) -> Array:
    if len(arrays) <= 1:
        return _contiguous(arrays[0]) if arrays else np.empty(empty)
    size = max(map(len, arrays))
    return _contiguous(np.hstack([np.broadcast_to(a, (size, *a.shape[1:])) for a in arrays]))


def _contiguous(array: Any) -> Array:
    """Return the one kind of array that the solver was compiled for."""
    return np.ascontiguousarray(array, np.float64)
