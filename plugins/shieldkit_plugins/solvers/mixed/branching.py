"""Branch and bound: the points of a polytope that are whole in some elements, nearest first."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from shieldkit import time_is_up
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.quadratic.batch import project

#: After this many boxes the search dives for any point, and after as many again it gives up.
MAX_BOXES = 2**12
_WHOLE_WITHIN = 1e-6


def whole_points(
    normals: Array,
    offsets: Array,
    bounds: tuple[Array, Array],
    whole: Array,
    target: Array,
    metric: Array | None,
    distance: Callable[[Array], float],
) -> Iterator[tuple[float, Array]]:
    """Yield each distance and point of `normals @ point <= offsets` with whole `whole` elements.

    Every setting of those elements comes once, with the nearest values of the others. So a caller
    that rejects a point simply asks for the next.

    Args:
        normals, offsets: [m, n] and [m].
        bounds: The least and the greatest value of each element, [n].
        whole: The indices of the elements that must be whole.
        target, metric: [n], and [1, n, n] or None.
    """
    m, n = normals.shape
    rows = np.ascontiguousarray(normals[None]), offsets[None].copy(), np.zeros(m, bool)
    goal = target[None].copy(), np.empty((0, n, n)) if metric is None else metric.copy()
    unread = np.empty((1, m + n)), np.empty(1, np.int8)
    boxes: list[tuple[float, int, Array, Array, Array]] = []
    numbers = itertools.count(0, -1)  # among equals the newest comes first, which reaches a leaf

    def relaxed(*parts: tuple[Array, Array]) -> list[tuple[float, int, Array, Array, Array]]:
        solved = []
        for low, high in parts:
            point = np.empty((1, n))
            if not project(*rows, low, high, *goal, point, *unread):
                solved.append((distance(point), next(numbers), point[0], low, high))
        return sorted(solved, reverse=True)

    boxes += relaxed(bounds)
    for opened in range(2 * MAX_BOXES):
        if not boxes or (opened and time_is_up()):
            return
        if opened == MAX_BOXES:
            boxes.sort(reverse=True)
        diving = opened >= MAX_BOXES
        bound, _, point, low, high = boxes.pop() if diving else heapq.heappop(boxes)
        rounded = np.rint(point[whole])
        gaps = np.abs(point[whole] - rounded)
        if gaps.max() > _WHOLE_WITHIN:
            element = whole[gaps.argmax()]
            floor = np.floor(point[element])
            parts = [(low, _with(high, element, floor)), (_with(low, element, floor + 1), high)]
        else:
            point[whole] = rounded
            yield bound, point.copy()
            if diving:
                continue
            parts = list(_without(point, whole, low, high))
        for box in relaxed(*parts):
            boxes.append(box) if diving else heapq.heappush(boxes, box)


def _without(point: Array, whole: Array, low: Array, high: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the boxes that cover a box but for one setting of its whole elements."""
    for element in whole.tolist():
        value = point[element]
        if low[element] < value:
            yield low, _with(high, element, value - 1)
        if value < high[element]:
            yield _with(low, element, value + 1), high
        low, high = _with(low, element, value), _with(high, element, value)


def _with(values: Array, element: int, value: float) -> Array:
    changed = values.copy()
    changed[element] = value
    return changed
