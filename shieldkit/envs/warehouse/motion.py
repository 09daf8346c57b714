"""How thrust moves a taxi. Lengths are in cells and times in steps; each axis moves by itself.

Thrust is a multiple of 1/256 and a step has 1, 2, 4 or 8 ticks, so every position is a binary
fraction that float32 holds exactly. That is why all devices agree, and why the shield needs no
margin for rounding.
"""

from __future__ import annotations

from typing import Any

import numpy as np

#: Taxis are squares of one cell, so two of them overlap if they are nearer than this on both axes.
TAXI_REACH = 1.0
#: The same for a rack or the edge. They stand back a quarter cell.
RACK_REACH = 0.75
#: How far from its cell's centre a taxi can be without touching a rack in the next cell.
PLAY = 1 - RACK_REACH
#: Continuous thrust is rounded to a multiple of one over this.
THRUST_LEVELS = 256
TICKS = (1, 2, 4, 8)
MAX_SPEED = 4

ACTIONS = ("coast", "up", "up-right", "right", "down-right", "down", "down-left", "left", "up-left")
"""The names of the discrete actions 0 to 8."""
#: The thrust (down, right) of each discrete action.
THRUSTS = np.array(
    [(0, 0), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)], np.float32
)
_ACTIONS_BY_THRUST = np.lexsort(THRUSTS.T[::-1])


def action_of(thrusts: Any) -> Any:
    """Return the discrete action nearest to each thrust [..., 2] in -1..1, for NumPy arrays."""
    index = (thrusts + 1.5).astype(np.int64)
    return _ACTIONS_BY_THRUST.take(3 * index[..., 0] + index[..., 1])


def accelerated(xp: Any, velocity: Any, thrust: Any, top: Any) -> Any:
    """Return the velocity at the end of a step. `top` is the speed limit, as an array."""
    return xp.minimum(xp.maximum(velocity + thrust, -top), top)


def net_thrust(xp: Any, thrusters: Any) -> Any:
    """Return the thrust [..., 2] of float32 thrusters [..., 4]: up, down, left and right."""
    return xp.round((thrusters[..., 1::2] - thrusters[..., ::2]) * THRUST_LEVELS) / THRUST_LEVELS


def braking(velocity: Any) -> Any:
    """Return the thrust that stops a taxi soonest, for NumPy arrays."""
    return np.clip(0.0 - velocity, -1, 1)


def lag(ticks: int) -> float:
    """Return the share of a step's change in velocity that the step's own travel does not show.

    A step travels `after - lag * (after - before)`. So the point `position + lag * velocity`
    moves by exactly the new velocity, for any number of ticks, and drivers can plan on the grid.
    """
    return (ticks - 1) / (2 * ticks)


def stopping(speed: Any, lag: float) -> Any:
    """Return how far a taxi travels along an axis while it brakes to rest: a float or an array."""
    whole = np.trunc(speed)
    return (lag + abs(whole)) * speed - whole * (abs(whole) + 1) / 2


def stopping_on(xp: Any, speed: Any, lag: float) -> Any:
    """As `stopping`, for any kind of array. numba, which compiles that one, cannot take `xp`."""
    whole = xp.trunc(speed)
    return (lag + abs(whole)) * speed - whole * (abs(whole) + 1) / 2


def nearest_cell(xp: Any, position: Any) -> Any:
    """Return the cell that holds a position, as integers. No two taxis share one."""
    return xp.astype(xp.floor(position + 0.5), xp.int64)
