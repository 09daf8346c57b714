"""The kinds of observation. Each holds all that a shield needs, and two the whole state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from shieldkit.envs.warehouse import local_view, motion
from shieldkit.envs.warehouse.features import OFFSET, POSITION, feature_bounds, feature_count
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.envs.warehouse.site import Site

KINDS = ("vector", "planes", "local")
#: The first planes. After them comes one for each feature, set in the cell of each taxi.
PLANES = ("racks", "driven taxis", "other taxis", "targets of driven taxis", "taxi number + 1")
_RACKS, _DRIVEN, _OTHERS, _TARGETS, _NUMBERS = range(len(PLANES))


def space(site: Site) -> spaces.Box[Any]:
    low, high = feature_bounds(site)
    if site.observation == "vector":
        bounds = np.tile([low, high], site.taxis)
    elif site.observation == "local":
        bounds = local_view.bounds(site)
    else:
        planes = np.array([[0, 0, 0, 0, 0, *low], [1, 1, 1, 1, site.taxis, *high]])
        bounds = np.tile(planes[..., None, None], site.floor.shape)
    return spaces.Box(*bounds.astype(np.float32), dtype=np.float32)


def as_vectors(xp: Any, parts: list[Any]) -> Any:
    """Return [B, taxis * features] from the features in parts, each [some, B, taxis]."""
    features = xp.stack([feature for part in parts for feature in part], axis=-1)
    return xp.reshape(features, (features.shape[0], -1))


def as_planes(xp: Any, site: Site, features: Any, racks: Any) -> Any:
    """Return [B, planes, rows, columns] from features [features, B, taxis]."""
    count, size, taxis = features.shape
    device = features.device
    shape = (size, len(PLANES) + count, *site.floor.shape)
    planes = xp.zeros(shape, dtype=xp.float32, device=device)
    env = xp.arange(size, device=device)[:, None]
    row, column = motion.nearest_cell(xp, features[POSITION])
    target = motion.nearest_cell(xp, features[POSITION] + features[OFFSET])[..., site.agents]
    driven = (row[:, site.agents], column[:, site.agents])
    planes[:, _RACKS] = racks
    planes[env, _OTHERS, row, column] = 1.0
    planes[env, _OTHERS, *driven] = 0.0
    planes[env, _DRIVEN, *driven] = 1.0
    planes[env, _TARGETS, target[0], target[1]] = 1.0
    planes[env, _NUMBERS, row, column] = xp.arange(1, taxis + 1, dtype=xp.float32, device=device)
    plane = xp.arange(len(PLANES), shape[1], device=device)[:, None, None]
    planes[env, plane, row, column] = features
    return planes


def decode(site: Site, batch: Array) -> Array:
    """Return features [B, taxis, features]. A taxi that planes do not show just once is all NaN."""
    if site.observation == "local":
        from shieldkit.envs.warehouse import stand_ins  # loads numba

        return stand_ins.decode(site, batch)
    shape = (len(batch), site.taxis, feature_count(site))
    if site.observation == "vector":
        return batch.reshape(shape)
    numbers = batch[:, _NUMBERS]
    env, row, column = np.nonzero((numbers >= 1) & (numbers <= site.taxis))
    taxi = numbers[env, row, column].astype(np.int64) - 1
    fleet = np.empty(shape, np.result_type(batch, np.float32))
    fleet[env, taxi] = batch[env, len(PLANES) :, row, column]
    shown = np.bincount(env * site.taxis + taxi, minlength=len(batch) * site.taxis)
    fleet[shown.reshape(shape[:2]) != 1] = np.nan
    return fleet
