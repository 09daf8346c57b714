"""The fewest steps from every cell and velocity to a floor's points, for a taxi that is alone."""

from __future__ import annotations

import math

import numpy as np

from shieldkit.envs.warehouse import motion
from shieldkit.envs.warehouse.motion import PLAY
from shieldkit.envs.warehouse.site import Site
from shieldkit.errors import ConfigError
from shieldkit.spaces.trees import Array

#: The most pairs of a point and a state for which times are kept; each takes 2 bytes.
MAX_TIMES = 2**28
#: The time from a state that leads nowhere.
NEVER = np.iinfo(np.uint16).max
THRUSTS = motion.THRUSTS.astype(np.int64)


class Timetable:
    """Times over *states*: cells with a whole velocity. Each point's are worked out on first use.

    Routes keep the room to stop short of racks and the edge. Arriving above one cell a step counts
    as late by the overshoot, since the next order may lie behind.
    """

    def __init__(self, site: Site) -> None:
        floor, speeds = site.floor, 2 * site.max_speed + 1
        self._site, self._shape = site, (*floor.shape, speeds, speeds)
        self._points = np.vstack([floor.pickups, floor.deliveries])
        self._none = states = math.prod(self._shape)  # the number that stands for no state
        if max(len(self._points), 64) * states > MAX_TIMES:
            raise ConfigError(
                f"times from {states:,} states to {len(self._points):,} points are too many for "
                "Racer; use a smaller floor, or WarehouseExpert"
            )
        self._point_at = np.zeros(floor.shape, np.int64)
        self._point_at[tuple(self._points.T)] = np.arange(len(self._points))
        self._successors = self._moves()
        self._predecessors = np.full((states + 1, len(THRUSTS)), states, np.int32)
        self._predecessors[self._successors, np.arange(len(THRUSTS))] = np.arange(states)[:, None]
        self._times = np.empty((len(self._points), states + 1), np.uint16)
        self._known = np.zeros(len(self._points), bool)

    def after(self, cell: Array, velocity: Array, target: Array) -> Array:
        """Return the time left after each discrete action, [..., 9], from integers [..., 2]."""
        points = self._point_at[target[..., 0], target[..., 1]]
        for point in np.unique(points[~self._known[points]]).tolist():
            self._search(point)
        index = (*cell.T, *(velocity + self._site.max_speed).T)
        state = np.ravel_multi_index(index, self._shape, mode="clip").T
        times: Array = self._times[points[..., None], self._successors[state]]
        return times

    def _moves(self) -> Array:
        """Return the state that each action leads to, [states, 9]."""
        site, grid = self._site, np.indices(self._shape).reshape(4, -1)
        cell, velocity = grid[:2], grid[2:] - site.max_speed
        totals, last = site.floor.rack_totals(), np.array(site.floor.shape)[:, None] - 1
        here = cell - motion.lag(site.ticks) * velocity
        successors = np.full((self._none, len(THRUSTS)), self._none, np.int32)
        for action, thrust in enumerate(THRUSTS):
            after = velocity + thrust[:, None]
            stops = cell + motion.stopping(velocity, 0), cell + after + motion.stopping(after, 0)
            low, high = np.minimum.reduce([here, *stops]), np.maximum.reduce([here, *stops])
            first, final = np.floor(low + PLAY).astype(int), np.ceil(high - PLAY).astype(int)
            inside = (first >= 0) & (final <= last) & (np.abs(after) <= site.max_speed)
            (states,) = np.nonzero(inside[0] & inside[1])
            (top, left), (bottom, right) = first[:, states], final[:, states] + 1
            racks = totals[bottom, right] - totals[top, right] - totals[bottom, left]
            states = states[racks + totals[top, left] == 0]
            index = np.vstack([cell + after, after + site.max_speed])[:, states]
            successors[states, action] = np.ravel_multi_index(tuple(index), self._shape)
        return successors

    def _search(self, point: int) -> None:
        """Fill in the times to a point, breadth first from it."""
        times, velocities = self._times[point], np.indices(self._shape[2:]).reshape(2, -1)
        arrivals = np.ravel_multi_index((*self._points[point], *velocities), self._shape)
        speeds = np.abs(velocities - self._site.max_speed).max(axis=0)
        late = 2 * motion.stopping(speeds, 0)
        times[:], times[arrivals], times[self._none] = NEVER, late, 0
        frontier, steps = arrivals[:0], 0
        while len(frontier) or steps <= late.max():
            reached = self._predecessors[np.append(frontier, arrivals[late == steps])].ravel()
            frontier, steps = np.unique(reached[times[reached] == NEVER]), steps + 1
            times[frontier] = min(steps, NEVER - 1)
        times[self._none], self._known[point] = NEVER, True
