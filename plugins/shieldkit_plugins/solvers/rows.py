"""The rows of several constraints, stacked into one batch of programmes."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from shieldkit.spaces.trees import Array

#: G [B or 1, m, n] and h [B or 1, m] of `G @ a <= h`.
Halfspaces = tuple[Array, Array]


def stacked(pairs: Collection[Halfspaces], n: int) -> Halfspaces:
    """Return the rows of all the pairs, in order."""
    if not pairs:
        return np.empty((1, 0, n)), np.empty((1, 0))
    normals, offsets = zip(*pairs, strict=True)
    return side_by_side(normals), side_by_side(offsets)


def side_by_side(arrays: Collection[Array]) -> Array:
    """Join arrays [B or 1, ...] along their second axis, as the kind that the solvers take."""
    if len(arrays) == 1:
        return np.ascontiguousarray(*arrays, np.float64)  # type: ignore[call-overload, no-any-return]
    if len(sizes := set(map(len, arrays))) > 1:
        arrays = [np.broadcast_to(a, (max(sizes), *a.shape[1:])) for a in arrays]
    return np.ascontiguousarray(np.concatenate(list(arrays), axis=1), np.float64)


def of_rows(array: Array, rows: Array) -> Array:
    """Return some rows of an array [B or 1, ...], whose only row may stand for all."""
    return array if len(array) == 1 else array[rows]


def by_name(prices: Array, counts: Iterable[tuple[str, int]], limit: str) -> dict[str, Array]:
    """Split multipliers [..., rows + n] by constraint. The last n belong to the bounds."""
    parts, start = {}, 0
    for name, count in counts:
        parts[name] = prices[..., start : (start := start + count)]
    parts[limit] = prices[..., start:]
    return parts
