"""Pictures and text of a warehouse, with crashes and blocked moves marked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shieldkit.envs.warehouse import motion
from shieldkit.envs.warehouse.floors import DELIVERY, FLOOR, PICKUP, RACK
from shieldkit.envs.warehouse.simulator import Simulator
from shieldkit.envs.warehouse.site import Site
from shieldkit.spaces.trees import Array

_PASSIVE = DELIVERY.lower()
COLOURS = {
    FLOOR: (246, 246, 243),
    RACK: (88, 92, 102),
    PICKUP: (203, 224, 243),
    _PASSIVE: (208, 230, 208),
    DELIVERY: (60, 165, 90),
    "lines": (229, 229, 226),
    "taxi": (30, 100, 190),
    "traffic": (140, 140, 165),
    "load": (255, 255, 255),
    "blocked": (245, 160, 0),
    "crash": (215, 35, 35),
}
_PICTURE_SIDE = 440  # in pixels, where that leaves a cell from 4 to 32 of them


class _Moment(NamedTuple):
    """One warehouse now. Each array has a row for each taxi."""

    position: Array
    target: Array
    loaded: Array
    crashed: Array
    blocked: Array
    proposed: Array


def render(simulator: Simulator, proposals: Array | None, mode: str) -> tuple[Any, ...]:
    """Return a frame for each environment. A taxi is blocked if it did not get its proposal."""
    site, get = simulator.site, simulator.device.get
    position, target, thrust = (
        get(array).transpose(1, 2, 0)
        for array in (simulator.position, simulator.target, simulator.thrust)
    )
    loaded, crashed = get(simulator.loaded), get(simulator.crashed)
    blocked, proposed = np.zeros_like(loaded), np.zeros_like(position)
    if proposals is not None:
        if site.control == "discrete":  # a fallback may have stood in for what was no action
            proposals = np.nan_to_num(proposals).clip(0, len(motion.ACTIONS) - 1).astype(np.int64)
        proposed[:, site.agents] = site.thrusts(np.nan_to_num(proposals))
        differs = (proposed[:, site.agents] != thrust).any(axis=2)
        blocked[:, site.agents] = differs & (get(simulator.steps) > 0)[:, None]
    draw = _text if mode == "ansi" else _picture
    moments = zip(position, target, loaded, crashed, blocked, proposed, strict=True)
    return tuple(draw(site, _Moment(*moment)) for moment in moments)


def _plan(site: Site, moment: _Moment) -> Array:
    """Return the floor's characters. A delivery point is active while a load is bound for it."""
    cells = np.where(site.floor.cells == DELIVERY, _PASSIVE, site.floor.cells)
    cells[tuple(moment.target[moment.loaded].astype(np.int64).T)] = DELIVERY
    return cells


def _text(site: Site, moment: _Moment) -> str:
    cells = _plan(site, moment)
    marks = np.select([moment.crashed, moment.blocked, moment.loaded], ["X", "!", "@"], "o")
    cells[tuple(motion.nearest_cell(np, moment.position).T)] = marks
    return "".join("".join(row) + "\n" for row in cells)


def _picture(site: Site, moment: _Moment) -> Array:
    scale = int(np.clip(_PICTURE_SIDE // max(site.floor.shape), 4, 32))
    cells = _plan(site, moment)
    colours = np.empty((*cells.shape, 3), np.uint8)
    for mark in (FLOOR, RACK, PICKUP, DELIVERY, _PASSIVE):
        colours[cells == mark] = COLOURS[mark]
    image = colours.repeat(scale, axis=0).repeat(scale, axis=1)
    image[::scale] = image[:, ::scale] = COLOURS["lines"]

    def square(centre: Array, side: float, colour: str) -> None:
        corners = (centre + 0.5 + np.array([[-side / 2], [side / 2]])) * scale
        (top, left), (bottom, right) = corners.round().astype(int).clip(0)
        image[top:bottom, left:right] = COLOURS[colour]

    for taxi, centre in enumerate(moment.position):
        if moment.blocked[taxi]:
            square(centre, 1, "blocked")
        own = "taxi" if taxi in site.driven else "traffic"
        square(centre, 0.75, "crash" if moment.crashed[taxi] else own)
        if moment.loaded[taxi]:
            square(centre, 0.3, "load")
    for taxi in np.flatnonzero(moment.blocked).tolist():
        for distance in (0.5, 0.6, 0.7):  # a stub that points the way of the proposal
            square(moment.position[taxi] + distance * moment.proposed[taxi], 0.25, "blocked")
    return image
