"""A safe and cautious path-finding controller for `shieldkit/Warehouse-v0`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError
from shieldkit.envs.warehouse import Site, motion
from shieldkit.envs.warehouse.observations import OFFSET, POSITION, VELOCITY, feature_count
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse.claims import Workspace
from shieldkit_plugins.warehouse.referee import Referee
from shieldkit_policies.warehouse_expert.planner import Board, plan
from shieldkit_policies.warehouse_expert.routes import Routes


class WarehouseExpert:
    """Follows shortest routes, slows down near other taxis, and never gives up the room to stop.

    It is a function of the observation alone, so it can be interrupted, corrected or asked about
    any state. Call it with one observation or with a batch. It also serves as `traffic=`.

    Args:
        env: A warehouse environment, or its `Site`.
        caution: With another taxi this many cells away or fewer, it slows to one cell a step.
    """

    def __init__(self, env: Any, caution: float = 2) -> None:
        self._site = site = Site.of(env)
        self._referee = Referee(site)
        self._physics = self._referee.physics._replace(first=0, past=site.taxis)
        sight = self._physics.sight
        if not isinstance(caution, int | float | np.number) or not 0 <= caution <= sight:
            raise ConfigError(
                f"caution must be from 0 to {sight:g} cells; received {show(caution)}"
            )
        self._caution = float(caution)
        self._routes = Routes(site.floor)
        self._last = np.array(site.floor.shape) - 1
        # The plan counts on steering every taxi, with any thrust. But traffic has its own driver,
        # and a crash between ticks can leave a taxi where no action gives the thrust planned.
        self._needs_check = site.has_traffic or site.ticks > 1
        # Compile now, so that no step has to.
        self._plan(np.empty((0, site.taxis, feature_count(site))))
        if self._needs_check:
            self._referee.warm()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._site, self._caution)

    def __call__(self, observation: ArrayLike) -> Any:
        site = self._site
        batch, single = site.batch(observation)
        fleets = np.array(site.known_fleet(batch), np.float64, order="C")
        # Each controller plans for the whole fleet, so that two experts on one floor agree.
        actions = site.actions(self._plan(fleets)[:, site.agents])
        if self._needs_check:
            actions = site.actions(self._referee.settle(fleets, site.thrusts(actions))[0])
        return actions[0] if single else actions

    def _plan(self, fleets: Array) -> Array:
        site, routes, referee = self._site, self._routes, self._referee
        position, velocity = fleets[..., POSITION], fleets[..., VELOCITY]
        slots = routes.prepare(self._cells(position + fleets[..., OFFSET]))
        rest = self._cells(position + motion.stopping(velocity, self._physics.lag)) + 1
        berths = rest[..., 0] * routes.width + rest[..., 1]
        orders = routes.distances[slots, berths].argsort(axis=1, kind="stable")
        thrusts: Array = motion.braking(velocity)
        plan(
            fleets,
            berths,
            orders,
            slots,
            routes.distances,
            self._caution,
            referee.totals,
            self._physics,
            Workspace.of(site, self._physics),
            Board.of(site.taxis, routes.width, routes.distances.shape[1]),
            thrusts,
        )
        return thrusts

    def _cells(self, positions: Array) -> Array:
        inside = np.minimum(np.maximum(positions, 0), self._last)
        cells: Array = motion.nearest_cell(np, inside)
        return cells
