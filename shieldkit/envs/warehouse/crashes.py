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
from shieldkit.envs.warehouse.motion import PLAY, RACK_REACH, TAXI_REACH
from shieldkit.envs.warehouse.site import MAX_TAXIS, Site

# Up to this many pairs in a batch, comparing them all takes fewer calls than sorting does.
_FEW_PAIRS = 2**13
# Up to this many moves from cell to cell, the racks' verdict on each is worked out beforehand.
_FEW_MOVES = 2**19


class CrashTest:
    """The crash test for `size` copies of a site, on one device."""

    def __init__(self, device: Device, site: Site, size: int) -> None:
        self._device, self._size, self._taxis = device, size, site.taxis
        floor, put = site.floor, device.put
        self._far_edge = put(np.array(floor.shape, np.float32)[:, None] - RACK_REACH)
        # The most cells along an axis that a taxi touches in a tick, some perhaps past the edge.
        self._border = border = math.ceil(site.max_speed / site.ticks) + 2
        self._width = floor.shape[1] + 2 * border + 1
        self._has_racks = bool(floor.racks.any())
        self._racks = put(np.pad(floor.racks, (border, border + 1)).ravel())
        self._totals = put(floor.rack_totals(border).ravel())
        window = np.indices((border, border)).reshape(2, -1)
        self._window = put(window.astype(np.float32))
        self._window_index = put((window[0] * self._width + window[1])[:, None])
        self._numbers = put(np.arange(site.taxis, dtype=np.int32))
        self._firsts = put(np.arange(size) * site.taxis)
        self._few = size * site.taxis**2 <= _FEW_PAIRS
        self._later = put(~np.tri(site.taxis, dtype=bool)) if self._few else None
        self._table = None
        moves = (*floor.shape, 2 * site.max_speed + 1, 2 * site.max_speed + 1)
        on_cells = site.control == "discrete" and site.ticks == 1
        if self._has_racks and on_cells and math.prod(moves) <= _FEW_MOVES:
            start, move = np.indices(moves, np.float32).reshape(2, 2, -1)
            self._table = self._rack_hits(put(start), put(move - site.max_speed))
            self._moves = moves

    def __call__(self, start: Any, move: Any) -> Any:
        """Return which taxis crash, as bools. Those stay put, so others may run into them."""
        xp = self._device.xp
        end = start + move
        outside = (end < -PLAY) | (end > self._far_edge)
        crashed = outside[0] | outside[1]
        if self._table is not None:
            _, columns, _, speeds = self._moves
            index = ((start[0] * columns + start[1]) * speeds + move[0]) * speeds + move[1]
            crashed |= self._table[xp.astype(index + speeds**2 // 2, xp.int64)]
        elif self._has_racks:
            crashed |= self._rack_hits(start, move)
        if self._taxis == 1:
            return crashed
        find = self._all_pairs if self._few else self._sorted_pairs
        one, other = find(xp.minimum(start, end), xp.maximum(start, end) + TAXI_REACH)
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

    def _rack_hits(self, start: Any, move: Any) -> Any:
        """Return which taxis hit a rack, as bools."""
        xp, totals = self._device.xp, self._totals
        low, high = xp.minimum(start, start + move), xp.maximum(start, start + move)
        corner = xp.floor(low + PLAY)
        first, past = corner + self._border, xp.ceil(high - PLAY) + (self._border + 1)
        top, bottom = first[0] * self._width, past[0] * self._width
        corners = [top + first[1], top + past[1], bottom + first[1], bottom + past[1]]
        origin, *others = (xp.astype(index, xp.int64) for index in corners)
        top_right, bottom_left, bottom_right = (totals[index] for index in others)
        suspect = bottom_right - top_right != bottom_left - totals[origin]
        # A taxi that drives along an axis sweeps all of its box.
        diagonal = move[0] * move[1] != 0
        hit = suspect & ~diagonal
        (suspects,) = xp.nonzero(suspect & diagonal)
        if count := suspects.shape[0]:
            racks = xp.take(self._racks, xp.reshape(self._window_index + origin[suspects], (-1,)))
            (found,) = xp.nonzero(racks)
            cell = found // count
            taxis = suspects[found - cell * count]
            offset = xp.take(corner - start, taxis, axis=1) + xp.take(self._window, cell, axis=1)
            hit[taxis[overlaps(xp, offset, xp.take(move, taxis, axis=1), RACK_REACH)]] = True
        return hit

    def _all_pairs(self, low: Any, high: Any) -> tuple[Any, Any]:
        """Return the pairs of taxis whose boxes overlap."""
        xp, size, taxis = self._device.xp, self._size, self._taxis
        before = xp.reshape(low, (2, size, taxis, 1)) < xp.reshape(high, (2, size, 1, taxis))
        both = before[0] & before[1]
        (pairs,) = xp.nonzero(xp.reshape(both & both.mT & self._later, (-1,)))
        if not pairs.shape[0]:
            return pairs, pairs
        one = pairs // taxis
        return one, self._firsts[one // taxis] + pairs % taxis

    def _sorted_pairs(self, low: Any, high: Any) -> tuple[Any, Any]:
        """As `_all_pairs`, with a few near misses, but without comparing every pair.

        With each fleet sorted from top to bottom, a taxi is compared with the next one down, the
        next but one, and so on, until all of those lie below all the boxes.
        """
        xp, size, taxis = self._device.xp, self._size, self._taxis
        cells = xp.astype(xp.concat([xp.floor(low), xp.ceil(high)]), xp.int16)
        keys = xp.reshape(xp.astype(cells[0], xp.int32), (size, taxis)) * MAX_TAXIS + self._numbers
        order = xp.reshape((xp.sort(keys, axis=1) & (MAX_TAXIS - 1)).T + self._firsts, (-1,))
        top, left, bottom, right = xp.take(cells, order, axis=1)
        ones, others = [order[:0]], [order[:0]]
        for shift in range(size, size * taxis, size):
            level = top[shift:] < bottom[:-shift]
            if not xp.any(level):
                break
            beside = (left[shift:] < right[:-shift]) & (left[:-shift] < right[shift:])
            (found,) = xp.nonzero(level & beside)
            ones.append(found)
            others.append(found + shift)
        return order[xp.concat(ones)], order[xp.concat(others)]


def overlaps(xp: Any, offset: Any, move: Any, reach: float) -> Any:
    """Return whether the line from 0 to `move` comes within `reach` of `offset` on both axes.

    A line misses a square just if one of three directions separates them: the two axes, or the
    line's own normal.
    """
    length = xp.abs(move)
    along = xp.abs(offset + offset - move) < length + 2 * reach
    across = xp.abs(offset[0] * move[1] - offset[1] * move[0]) < (length[0] + length[1]) * reach
    return along[0] & along[1] & across
