"""A taxi's *features*, of which every kind of observation is made.

They are its position, its velocity, the offset to its target (each as down, right), whether it is
loaded, and, only where there is traffic, the thrust that it has announced.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from shieldkit.envs.warehouse.motion import PLAY
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.envs.warehouse.site import Site

POSITION = slice(0, 2)
VELOCITY = slice(2, 4)
OFFSET = slice(4, 6)
LOADED = 6
ANNOUNCED = slice(7, 9)


def feature_count(site: Site) -> int:
    return ANNOUNCED.stop if site.has_traffic else ANNOUNCED.start


def feature_bounds(site: Site) -> Array:
    """Return the least and the most of each feature, [2, features]."""
    (rows, columns), top = site.floor.shape, site.max_speed
    low = [-PLAY, -PLAY, -top, -top, -rows, -columns, 0, -1, -1]
    high = [rows - 1 + PLAY, columns - 1 + PLAY, top, top, rows, columns, 1, 1, 1]
    return np.array([low, high])[:, : feature_count(site)]
