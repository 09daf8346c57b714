"""The local observation: what each driven taxi knows of itself, and a window of cells around it.

Its size depends on neither the floor nor the traffic. The window reaches as far as the taxi could
travel in one step and the braking after it, so it holds all that a shield needs of the traffic.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit.envs.warehouse import motion
from shieldkit.envs.warehouse.devices import Device
from shieldkit.envs.warehouse.features import ANNOUNCED, POSITION, VELOCITY, feature_bounds
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.envs.warehouse.site import Site

#: How many of a view's numbers are the taxi's own features. The window follows, row by row.
OWN = ANNOUNCED.start
#: A cell is 0 if free. Otherwise another driven taxi needs it to stop in, or it is closed: a rack,
#: beyond the edge, or needed by a scripted taxi for its announced step and for stopping after it.
SHARED, CLOSED = 0.5, 1.0


def radius(site: Site) -> int:
    """Return how many cells the window reaches to each side of the taxi's own."""
    top = site.max_speed
    reach = motion.lag(site.ticks) * top + top * (top + 1) / 2
    on_cells = site.control == "discrete" and site.ticks == 1
    return math.ceil(reach if on_cells else reach + 0.5)


def position_unit(site: Site) -> int:
    """Return the cells that a position of 1 stands for: a power of two, so that none is rounded."""
    return 1 << (max(site.floor.shape) - 1).bit_length()


def bounds(site: Site) -> Array:
    """Return the least and the most of each number in an observation."""
    own, cells = feature_bounds(site)[:, :OWN], (2 * radius(site) + 1) ** 2
    own[:, POSITION] /= position_unit(site)
    return np.tile(np.hstack([own, np.repeat([[0.0], [CLOSED]], cells, axis=1)]), len(site.driven))


class Sensors:
    """Makes the local observations of `size` copies of a site, on one device."""

    def __init__(self, device: Device, site: Site, size: int) -> None:
        self._device, self._site, put = device, site, device.put
        self._radius = reach = radius(site)
        walls = np.pad(site.floor.racks, reach, constant_values=True)
        self._walls, self._width = put(walls.ravel()), walls.shape[1]
        self._last = put(np.array(walls.shape)[:, None, None, None] - 1)
        self._firsts = put(np.arange(size)[:, None, None, None] * walls.size)
        self._side, self._span = put(np.arange(2 * reach + 1)), put(np.arange(reach + 2))
        self._top, self._cells = put(np.float32(site.max_speed)), size * walls.size

    def __call__(self, features: Any) -> Any:
        """Return [B, driven * (7 + window)] from features [features, B, taxis]."""
        xp, site, agents = self._device.xp, self._site, self._site.agents
        first, last = self._rooms(features)
        lines = motion.nearest_cell(xp, features[POSITION][..., agents])[..., None] + self._side
        cells = self._numbered(lines)
        closed = self._walls[cells]
        if site.has_traffic:
            traffic = slice(agents.stop, None)
            closed = closed | self._marked(first[:, :, traffic], last[:, :, traffic], cells)
        window = xp.astype(closed, xp.float32)
        if len(site.driven) > 1:
            first, last = first[:, :, agents], last[:, :, agents]
            within = (first <= lines) & (lines <= last)
            own = within[0][..., None] & within[1][..., None, :]
            shared = self._marked(first, last, cells) & ~own & ~closed
            window = window + SHARED * xp.astype(shared, xp.float32)
        mine = features[:OWN, :, agents]
        mine = xp.concat([mine[POSITION] / position_unit(site), mine[POSITION.stop :]])
        size, driven = mine.shape[1:]
        parts = [xp.permute_dims(mine, (1, 2, 0)), xp.reshape(window, (size, driven, -1))]
        return xp.reshape(xp.concat(parts, axis=2), (size, -1))

    def _rooms(self, features: Any) -> tuple[Any, Any]:
        """Return the first and the last line of cells that each taxi needs, [2, B, taxis, 1]."""
        xp, site, lag = self._device.xp, self._site, motion.lag(self._site.ticks)
        position, velocity = features[POSITION], features[VELOCITY]
        rest = position + motion.stopping_on(xp, velocity, lag)
        low, high = xp.minimum(position, rest), xp.maximum(position, rest)
        if site.has_traffic:
            final = motion.accelerated(xp, velocity, features[ANNOUNCED], self._top)
            later = position + final - lag * (final - velocity) + motion.stopping_on(xp, final, lag)
            later[..., site.agents] = position[..., site.agents]  # these announce nothing
            low, high = xp.minimum(low, later), xp.maximum(high, later)
        first, last = (
            xp.astype(end, xp.int64)[..., None] + self._radius
            for end in (xp.floor(low), xp.ceil(high))
        )
        return first, last

    def _numbered(self, lines: Any) -> Any:
        """Return the cells where rows and columns [2, B, taxis, n] cross, [B, taxis, n, n]."""
        return lines[0][..., None] * self._width + lines[1][..., None, :]

    def _marked(self, first: Any, last: Any, cells: Any) -> Any:
        """Return which of the `cells` lie in any of the rooms."""
        xp = self._device.xp
        lines = xp.minimum(xp.minimum(first + self._span, last), self._last)
        floors = xp.zeros(self._cells, dtype=xp.bool, device=cells.device)
        floors[self._firsts + self._numbered(lines * (lines > 0))] = True
        return floors[self._firsts + cells]


def windows(site: Site, batch: Array) -> Array:
    """Return each driven taxi's window, [B, driven, side, side]."""
    side = 2 * radius(site) + 1
    return views(site, batch)[..., OWN:].reshape(len(batch), len(site.driven), side, side)


def views(site: Site, batch: Array) -> Array:
    """Return each driven taxi's own part of the observations, [B, driven, numbers]."""
    return batch.reshape(len(batch), len(site.driven), OWN + (2 * radius(site) + 1) ** 2)
