"""Granting claims by priority, and finding the nearest clear thrust for taxis that are refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shieldkit import ConfigError
from shieldkit.envs.warehouse import Site
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.clearance.claims import (
    CLEAR,
    UNKNOWN,
    Physics,
    Workspace,
    claim_of,
    clamp,
    compiled,
    grant,
    inner,
    obstacle,
    survey,
)

# Thrusters are tried in steps of one over this, besides the proposal and the brake on each axis.
_STEPS = 8
_TIE = 1e-6  # among equally near thrusts, the weight that makes the slower one win


class Referee:
    """Settles the thrusts of a site's driven taxis.

    Args:
        priority: The driven taxis' numbers, from the one with right of way down. None is in order.
    """

    def __init__(self, site: Site, priority: Sequence[int] | None = None) -> None:
        order = np.asarray(site.driven if priority is None else priority)
        if order.ndim != 1 or order.dtype.kind not in "iu" or sorted(order) != list(site.driven):
            raise ConfigError(
                f"priority must list each of taxis {site.driven[0]} to {site.driven[-1]} once; "
                f"received {show(priority)}"
            )
        self.site, self.order = site, order.astype(np.int64)
        self.physics = Physics.of(site)
        self.totals = site.floor.rack_totals()
        self._levels = np.linspace(-1, 1, 3 if site.control == "discrete" else 2 * _STEPS + 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.warm()

    def warm(self) -> None:
        """Compile now, so that no step has to."""
        self.obstacles(np.empty((0, self.site.taxis, 9)), np.empty((0, len(self.order), 2)))

    def obstacles(self, fleets: Array, thrusts: Array) -> Array:
        """Return what each driven taxi's claim was refused for, [B, driven], or `CLEAR`.

        No taxi is refused just if all the claims are clear together.
        """
        return self._run(fleets, thrusts, self._levels[:0])[1]

    def settle(self, fleets: Array, thrusts: Array) -> tuple[Array, Array]:
        """Return the thrusts [B, driven, 2], refused ones replaced, and which rows are clear.

        A taxi that has no clear thrust brakes.
        """
        settled, found = self._run(fleets, thrusts, self._levels)
        return settled, np.asarray((found == CLEAR).all(axis=1))

    def _run(self, fleets: Array, thrusts: Array, levels: Array) -> tuple[Array, Array]:
        fleets, thrusts = (np.array(part, np.float64, order="C") for part in (fleets, thrusts))
        found = np.full(thrusts.shape[:2], UNKNOWN, np.int64)
        work = Workspace.of(self.site, self.physics)
        _settle(fleets, thrusts, self.order, levels, self.totals, self.physics, work, found)
        return thrusts, found


@compiled
def _settle(
    fleets: Array,
    thrusts: Array,
    order: Array,
    levels: Array,
    totals: Array,
    physics: Physics,
    work: Workspace,
    found: Array,
) -> None:
    """Fill in `found`, and unless `levels` is empty, replace the refused thrusts.

    Every proposal is heard before any replacement is chosen, so a replacement never takes room that
    another taxi's own proposal needs.
    """
    for row in range(fleets.shape[0]):
        fleet = fleets[row]
        if not survey(fleet, physics, work):
            continue
        for taxi in order:
            agent = taxi - physics.first
            claim = claim_of(fleet, taxi, thrusts[row, agent, 0], thrusts[row, agent, 1], physics)
            found[row, agent] = obstacle(claim, taxi, totals, work)
            if found[row, agent] == CLEAR:
                grant(claim, taxi, work)
        for taxi in order:
            agent = taxi - physics.first
            if len(levels) and found[row, agent] != CLEAR:
                replaced = _replace(fleet, taxi, thrusts[row, agent], levels, totals, physics, work)
                found[row, agent] = CLEAR if replaced else found[row, agent]


@inner
def _replace(
    fleet: Array,
    taxi: int,
    thrust: Array,
    levels: Array,
    totals: Array,
    physics: Physics,
    work: Workspace,
) -> bool:
    """Overwrite a thrust with the nearest whose claim is clear, and grant it, if there is one."""
    proposed = thrust[0], thrust[1]
    brake = clamp(-fleet[taxi, 2], -1.0, 1.0), clamp(-fleet[taxi, 3], -1.0, 1.0)
    thrust[0], thrust[1], least = brake[0], brake[1], np.inf
    # With thrusters, the brake and the proposal may lie between the levels.
    start = -2 if len(levels) > 3 else 0
    for i in range(start, len(levels)):
        down = brake[0] if i == -2 else proposed[0] if i == -1 else levels[i]
        for j in range(start, len(levels)):
            right = brake[1] if j == -2 else proposed[1] if j == -1 else levels[j]
            cost = (down - proposed[0]) * (down - proposed[0])
            cost += (right - proposed[1]) * (right - proposed[1])
            cost += _TIE * (abs(fleet[taxi, 2] + down) + abs(fleet[taxi, 3] + right))
            if cost < least:
                claim = claim_of(fleet, taxi, down, right, physics)
                if obstacle(claim, taxi, totals, work) == CLEAR:
                    thrust[0], thrust[1], least = down, right, cost
                    grant(claim, taxi, work)
    return least < np.inf
