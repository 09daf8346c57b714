"""A safe and cautious path-finding controller for `shieldkit/Warehouse-v0`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError
from shieldkit.envs.warehouse import Site, local_view, motion
from shieldkit.envs.warehouse.features import OFFSET, POSITION, VELOCITY
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse.claims import Workspace
from shieldkit_plugins.warehouse.referee import Referee
from shieldkit_policies.warehouse_expert.planner import Board, plan
from shieldkit_policies.warehouse_expert.routes import Routes

_SIDES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


class WarehouseExpert:
    """The careful controller that a site would already have.

    It follows shortest routes, slows down near other taxis, and never gives up the room to stop.
    The taxi nearest its target has right of way, and those in front of it make room. That avoids
    deadlock in all the layouts, but not in a map's dead end. As `traffic=`, it waits behind a
    driven taxi that stands in its way.

    It is a function of the observation alone, so it can be interrupted, corrected or asked about
    any state. It keeps routes to as many targets as fit in 1 GiB.

    A local observation does not show where the traffic is going. A taxi that is held up then steps
    aside, and on rails it can be kept dithering in front of the traffic.

    Args:
        env: A warehouse environment, or its `Site`.
        caution: With another taxi this many cells away or fewer, it slows to one cell a step.
    """

    def __init__(self, env: Any, caution: float = 2) -> None:
        self._site = site = Site.of(env)
        self._referee = Referee(site)
        self._physics = self._referee.physics._replace(first=0)
        sight = self._physics.sight
        if not isinstance(caution, int | float | np.number) or not 0 <= caution <= sight:
            raise ConfigError(
                f"caution must be from 0 to {sight:g} cells; received {show(caution)}"
            )
        self._caution = float(caution)
        # The cells that a moving taxi has closed already reach at least one ahead of it.
        self._wariness = max(self._caution - site.senses_traffic, 0.0)
        self._routes = Routes(site.floor)
        self._last = np.array(site.floor.shape) - 1
        # The plan counts on steering every taxi, with any thrust. But traffic has its own driver,
        # and a crash between ticks can leave a taxi where no action gives the thrust planned.
        self._needs_check = site.has_traffic or site.ticks > 1
        # Compile now, so that no step has to.
        nobody = site.fleet(np.empty((0, *site.observation_shape), np.float32))
        self._plan(nobody.astype(np.float64))
        if self._needs_check:
            self._referee.warm()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._site, self._caution)

    def __call__(self, observation: ArrayLike) -> Any:
        site = self._site
        batch, single = site.batch(observation)
        fleets = np.array(site.known_fleet(batch), np.float64, order="C")
        # Each controller plans for the whole fleet, so that two experts on one floor agree.
        thrusts = self._plan(fleets)[:, site.agents]
        if site.senses_traffic:
            self._step_aside(fleets[:, site.agents], local_view.windows(site, batch), thrusts)
        actions = site.actions(thrusts)
        if self._needs_check:
            actions = site.actions(self._referee.settle(fleets, site.thrusts(actions))[0])
        return actions[0] if single else actions

    def _plan(self, fleets: Array) -> Array:
        site, routes, referee = self._site, self._routes, self._referee
        position, velocity = fleets[..., POSITION], fleets[..., VELOCITY]
        taxis, steered = fleets.shape[1], site.agents if site.senses_traffic else slice(None)
        physics = self._physics._replace(past=taxis)
        slots = routes.prepare(self._cells((position + fleets[..., OFFSET])[:, steered]))
        rest = self._cells(position + motion.stopping(velocity, physics.lag)) + 1
        berths = rest[..., 0] * routes.width + rest[..., 1]
        if site.senses_traffic:
            berths *= position[..., 0] >= -1  # a stand-in that is off the floor holds no cell of it
        orders = routes.distances[slots, berths[:, steered]].argsort(axis=1, kind="stable")
        thrusts: Array = motion.braking(velocity)
        plan(
            fleets,
            berths,
            orders,
            slots,
            routes.distances,
            self._wariness,
            referee.totals,
            physics,
            Workspace.of(site, physics, taxis),
            Board.of(taxis, routes.width, routes.distances.shape[1]),
            thrusts,
        )
        return thrusts

    def _step_aside(self, driven: Array, windows: Array, thrusts: Array) -> None:
        """Send each taxi that is held up by traffic to the free cell that is nearest its target.

        The traffic may be waiting for this very cell. It moves first, so it then takes it.
        """
        routes, middle = self._routes, windows.shape[-1] // 2
        idle = ~(thrusts.any(axis=2) | driven[..., VELOCITY].any(axis=2))
        for env, taxi in np.argwhere(idle).tolist():
            position, offset = driven[env, taxi, POSITION], driven[env, taxi, OFFSET]
            route = routes.distances[routes.prepare(self._cells(position + offset)[None])[0]]
            berth = (self._cells(position) + 1) @ (routes.width, 1)
            to_go = route[berth + _SIDES @ (routes.width, 1)]
            seen = windows[env, taxi][tuple((middle + _SIDES).T)]
            held_up = (seen[to_go < route[berth]] == local_view.CLOSED).any()
            # Next to its target a taxi has right of way, and the traffic will make room.
            if held_up and route[berth] > 1 and not seen.all():
                # Of two cells that are equally far, one across the route leaves the lane free.
                back = _SIDES @ offset < 0
                thrusts[env, taxi] = _SIDES[np.where(seen > 0, np.inf, to_go + back / 2).argmin()]

    def _cells(self, positions: Array) -> Array:
        inside = np.minimum(np.maximum(positions, 0), self._last)
        cells: Array = motion.nearest_cell(np, inside)
        return cells
