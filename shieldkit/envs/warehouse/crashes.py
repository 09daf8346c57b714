"""Who crashes in one tick, written against the array API.

Each taxi is a square that moves along a straight line. It crashes if at any moment it overlaps the
edge, a rack or another taxi; touching is allowed. Cheap tests on bounding boxes pick the suspects,
and only those get the exact test. Arrays are [2, taxis of all environments].
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shieldkit.envs.warehouse.devices import Device
from shieldkit.envs.warehouse.motion import RACK_REACH, TAXI_REACH
from shieldkit.envs.warehouse.site import Site

# Up to this many pairs in a batch, comparing them all takes fewer calls than sorting does.
_FEW_PAIRS = 2**13
_PLAY = 1 - RACK_REACH


class CrashTest:
    """The crash test for `size` copies of a site, on one device."""

    def __init__(self, device: Device, site: Site, size: int) -> None:
        self._device, self._size, self._taxis = device, size, site.taxis
        floor, put = site.floor, device.put
        self._far_edge = put(np.array(floor.shape, np.float32)[:, None] - RACK_REACH)
        # The most cells that a tick's travel spans, and so how far past the edge it may end.
        self._travel = math.ceil(site.max_speed / site.ticks)
        self._border = border = self._travel + 2
        self._width = floor.shape[1] + 2 * border + 1
        self._height = floor.shape[0] + 2 * border + 1
        self._has_racks = bool(floor.racks.any())
        self._racks = put(np.pad(floor.racks, (border, border + 1)).ravel())
        self._totals = put(floor.rack_totals(border).ravel())
        window = np.indices((border, border)).reshape(2, -1)
        self._window = put(window.astype(np.float32))
        self._window_index = put((window[0] * self._width + window[1])[:, None])
        self._index = put(np.arange(size * site.taxis))
        self._env = self._index // site.taxis
        self._few = size * site.taxis**2 <= _FEW_PAIRS
        self._later = put(~np.tri(site.taxis, dtype=bool)) if self._few else None

    def __call__(self, start: Any, move: Any) -> Any:
        """Return which taxis crash, as bools. Those stay put, so others may run into them."""
        xp = self._device.xp
        end = start + move
        outside = (end < -_PLAY) | (end > self._far_edge)
        crashed = outside[0] | outside[1]
        low, high = xp.minimum(start, end), xp.maximum(start, end)
        if self._has_racks:
            crashed[self._rack_hits(start, move, low, high)] = True
        if self._taxis == 1:
            return crashed
        find = self._all_pairs if self._few else self._sorted_pairs
        one, other = find(low, high + TAXI_REACH)
        if not one.shape[0]:
            return crashed
        offset = xp.take(start, other, axis=1) - xp.take(start, one, axis=1)
        mine, theirs = xp.take(move, one, axis=1), xp.take(move, other, axis=1)
        hit = overlaps(xp, offset, mine - theirs, TAXI_REACH)
        while True:
            crashed[one[hit]] = True
            crashed[other[hit]] = True
            # A pile-up: one of a pair has stopped short, and the other drives on into it.
            stopped = crashed[one]
            lone = stopped != crashed[other]
            if not xp.any(lone):
                return crashed
            hit = lone & overlaps(xp, offset, xp.where(stopped, -theirs, mine), TAXI_REACH)
            if not xp.any(hit):
                return crashed

    def _rack_hits(self, start: Any, move: Any, low: Any, high: Any) -> Any:
        """Return the indices of the taxis that hit a rack, perhaps repeated."""
        xp, totals = self._device.xp, self._totals
        corner = xp.floor(low + _PLAY)
        first = xp.astype(corner, xp.int64) + self._border
        past = xp.astype(xp.ceil(high - _PLAY), xp.int64) + (self._border + 1)
        top, bottom = first[0] * self._width, past[0] * self._width
        origin = top + first[1]
        right, left = totals[bottom + past[1]] - totals[top + past[1]], totals[bottom + first[1]]
        (suspects,) = xp.nonzero(right != left - totals[origin])
        if not suspects.shape[0]:
            return suspects
        cell, which = xp.nonzero(self._racks[self._window_index + origin[suspects]])
        taxis = suspects[which]
        offset = xp.take(corner - start, taxis, axis=1) + xp.take(self._window, cell, axis=1)
        return taxis[overlaps(xp, offset, xp.take(move, taxis, axis=1), RACK_REACH)]

    def _all_pairs(self, low: Any, high: Any) -> tuple[Any, Any]:
        """Return the pairs of taxis whose boxes overlap."""
        xp, size, taxis = self._device.xp, self._size, self._taxis
        before = xp.reshape(low, (2, size, taxis, 1)) < xp.reshape(high, (2, size, 1, taxis))
        both = before[0] & before[1]
        (pairs,) = xp.nonzero(xp.reshape(both & both.mT & self._later, (-1,)))
        if not pairs.shape[0]:
            return pairs, pairs
        one = pairs // taxis
        return one, self._env[one] * taxis + pairs % taxis

    def _sorted_pairs(self, low: Any, high: Any) -> tuple[Any, Any]:
        """As `_all_pairs`, in time that grows with the taxis and not with their square.

        The floor is cut into bands as tall as a box can be. With the taxis sorted by band and then
        by column, a taxi's later neighbours are one run in its own band and one in the next.
        """
        xp, index, reach = self._device.xp, self._index, self._travel + 1
        row, column = xp.astype(low + self._border, xp.int64)
        width, bands = self._width + reach, self._height // reach + 2
        keys = (self._env * bands + row // reach) * width + column
        bits = index.shape[0].bit_length()
        packed = xp.sort(keys << bits | index)
        keys, order = packed >> bits, packed & (2**bits - 1)
        begin = xp.concat([index + 1, xp.searchsorted(keys, keys + (width - reach))])
        end = xp.searchsorted(keys, xp.concat([keys + (reach + 1), keys + (width + reach + 1)]))
        (runs,) = xp.nonzero(end > begin)
        end = end[runs]
        counts = end - begin[runs]
        one = xp.repeat(xp.concat([order, order])[runs], counts)
        shift = xp.repeat(end - xp.cumulative_sum(counts), counts)
        other = order[shift + xp.arange(one.shape[0], device=index.device)]
        near = xp.take(low, one, axis=1) < xp.take(high, other, axis=1)
        near &= xp.take(low, other, axis=1) < xp.take(high, one, axis=1)
        (kept,) = xp.nonzero(near[0] & near[1])
        return one[kept], other[kept]


def overlaps(xp: Any, offset: Any, move: Any, reach: float) -> Any:
    """Return whether the line from 0 to `move` comes within `reach` of `offset` on both axes.

    A line misses a square just if one of three directions separates them: the two axes, or the
    line's own normal.
    """
    length = xp.abs(move)
    along = xp.abs(offset + offset - move) < length + 2 * reach
    across = xp.abs(offset[0] * move[1] - offset[1] * move[0]) < (length[0] + length[1]) * reach
    return along[0] & along[1] & across
