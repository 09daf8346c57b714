"""Reading a fleet from local views. It is compiled, as a shield reads one for every verdict."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from shieldkit.compiling import entry_point
from shieldkit.envs.warehouse import local_view
from shieldkit.envs.warehouse.features import feature_count
from shieldkit.envs.warehouse.local_view import OWN, SHARED
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.envs.warehouse.site import Site

# Where the stand-ins that a row has no use for are put.
_OFF_THE_FLOOR = -1000.0


def decode(site: Site, batch: Array) -> Array:
    """Return the driven taxis' features, and then those of stand-ins for the traffic.

    A stand-in is a taxi at rest in a cell that traffic has closed. Rows that need fewer than others
    have the rest far off the floor. A taxi whose window is not all numbers is all NaN.
    """
    dtype = np.float32 if batch.dtype == np.float32 else np.float64
    views, reach = (
        np.array(local_view.views(site, batch), dtype, order="C"),
        local_view.radius(site),
    )
    given = views, local_view.position_unit(site), reach, site.floor.racks
    taxis = len(site.driven)
    if site.has_traffic:  # a first reading only counts the stand-ins
        taxis = max(_read(*given, np.empty((len(batch), taxis, OWN), dtype)), taxis + 1)
    fleets = np.zeros((len(batch), taxis, feature_count(site)), dtype)
    _read(*given, fleets)
    return fleets


@entry_point
def _read(views: Array, unit: int, reach: int, racks: Array, fleets: Array) -> int:
    """Fill in `fleets`, which come as zeros, as far as they have room.

    Return the room that the fullest row needs.

    Args:
        views: [B, driven, numbers].
        unit: The cells that a position of 1 stands for.
        reach: The window's radius.
    """
    most: int = views.shape[1]
    side = 2 * reach + 1
    for env in range(len(views)):
        fleet, count = fleets[env], views.shape[1]
        for taxi in range(views.shape[1]):
            view, readable = views[env, taxi], True
            for at in range(OWN, len(view)):
                readable &= abs(view[at]) < np.inf
            for at in range(OWN):
                fleet[taxi, at] = view[at] * (unit if at < 2 else 1) if readable else np.nan
            top, left = (
                np.floor(fleet[taxi, 0] + 0.5) - reach,
                np.floor(fleet[taxi, 1] + 0.5) - reach,
            )
            for at in range(side * side):
                if view[OWN + at] > SHARED:
                    row, column = top + at // side, left + at % side
                    on_floor = 0 <= row < racks.shape[0] and 0 <= column < racks.shape[1]
                    if on_floor and not racks[int(row), int(column)]:
                        if count < len(fleet):
                            fleet[count, 0], fleet[count, 1] = row, column
                        count += 1
        for spare in range(count, len(fleet)):
            fleet[spare, 0] = fleet[spare, 1] = _OFF_THE_FLOOR
        most = max(most, count)
    return most
