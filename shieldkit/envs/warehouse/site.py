"""Everything about a warehouse that does not change, and how to read and write its arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit.envs.warehouse import motion, observations
from shieldkit.envs.warehouse.features import ANNOUNCED, POSITION, VELOCITY
from shieldkit.envs.warehouse.floors import Floor
from shieldkit.errors import ConfigError, InvalidInput, NotANumber, suggest
from shieldkit.layers import attributes
from shieldkit.option_checks import require_whole
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The most taxis on one floor.
MAX_TAXIS = 2**14


@dataclass(frozen=True)
class Site:
    """A warehouse as one controller sees it. Its methods take NumPy batches, [B, ...].

    Attributes:
        taxis: How many taxis are on the floor.
        driven: The taxis that this controller's actions drive. Each of the others announces its
            next thrust in the observation.
    """

    floor: Floor
    taxis: int
    driven: range
    control: str = "discrete"
    ticks: int = 1
    max_speed: int = 2
    observation: str = "vector"

    def __post_init__(self) -> None:
        require_choice("control", self.control, ("discrete", "continuous"))
        require_choice("observation", self.observation, observations.KINDS)
        require_whole("max_speed", self.max_speed, 1, motion.MAX_SPEED)
        if not isinstance(self.ticks, int | np.integer) or self.ticks not in motion.TICKS:
            raise ConfigError(f"ticks must be one of {motion.TICKS}; received {show(self.ticks)}")

    @staticmethod
    def of(env: Any) -> Site:
        """Return the site of a warehouse, wrapped or vectorised in any way. A site is its own."""
        found = sites_of(env)
        if not found:
            raise ConfigError(f"expected a shieldkit/Warehouse-v0 environment; received {env!r}")
        if any(site != found[0] for site in found):
            raise ConfigError("the sub-environments differ; give each its own shield")
        return found[0]

    @cached_property
    def agents(self) -> slice:
        """`driven`, as an index."""
        return slice(self.driven.start, self.driven.stop)

    @cached_property
    def has_traffic(self) -> bool:
        return len(self.driven) < self.taxis

    @cached_property
    def senses_traffic(self) -> bool:
        """Whether observations show the traffic only as the cells that it needs nearby."""
        return self.has_traffic and self.observation == "local"

    @cached_property
    def action_shape(self) -> tuple[int, ...]:
        fleet = (len(self.driven),) if len(self.driven) > 1 else ()
        return fleet if self.control == "discrete" else (*fleet, 4)

    @cached_property
    def observation_shape(self) -> tuple[int, ...]:
        return self.observation_space().shape

    def action_space(self) -> spaces.Space[Any]:
        if self.control == "continuous":
            return spaces.Box(0.0, 1.0, self.action_shape, np.float32)
        if self.action_shape:
            return spaces.MultiDiscrete(np.full(self.action_shape, len(motion.ACTIONS)))
        return spaces.Discrete(len(motion.ACTIONS))

    def observation_space(self) -> spaces.Box[Any]:
        return observations.space(self)

    def for_traffic(self) -> Site:
        """Return the site as the controller of the scripted taxis sees it."""
        return replace(self, driven=range(self.driven.stop, self.taxis), observation="vector")

    def batch(self, observation: ArrayLike) -> tuple[Array, bool]:
        """Return one observation or several as a batch, and whether it was only one."""
        array, shape = np.asarray(observation), self.observation_shape
        if shape not in (array.shape, array.shape[1:]) or array.dtype.kind not in "fiu":
            raise InvalidInput(
                f"a warehouse observation must be numbers of shape {shape}, or a batch of them; "
                f"received {show(array)}"
            )
        return array.reshape(-1, *shape), array.shape == shape

    def fleet(self, batch: Array) -> Array:
        """Return each taxi's features, [B, taxis, features], from any kind of observation.

        A local one does not show the traffic itself. Taxis at rest stand in for the cells that it
        needs, so their number varies.
        """
        return observations.decode(self, batch)

    def known_fleet(self, batch: Array) -> Array:
        """As `fleet`, for a controller, which can do nothing with a taxi that it cannot place."""
        fleet = self.fleet(batch)
        if not np.isfinite(fleet).all():
            raise NotANumber("the warehouse observation lacks a taxi, or holds NaN or infinity")
        return fleet

    def thrusts(self, actions: Array) -> Array:
        """Return the thrust (down, right) that actions give each driven taxi, [B, driven, 2]."""
        if self.control == "discrete":
            return motion.THRUSTS.take(actions, axis=0).reshape(-1, len(self.driven), 2)
        thrusters = actions.clip(0, 1).astype(np.float32).reshape(-1, len(self.driven), 4)
        thrusts: Array = motion.net_thrust(np, thrusters)
        return thrusts

    def actions(self, thrusts: Array) -> Array:
        """Return the actions nearest to these thrusts [B, driven, 2]: the inverse of `thrusts`."""
        thrusts = np.minimum(np.maximum(thrusts, -1), 1)
        if self.control == "discrete":
            actions = motion.action_of(thrusts)
        else:
            actions = np.maximum(np.stack([0.0 - thrusts, thrusts], axis=-1), 0).astype(np.float32)
        shaped: Array = actions.reshape(len(thrusts), *self.action_shape)
        return shaped

    def brakes(self, batch: Array) -> Array:
        """Return the actions that stop every driven taxi soonest."""
        return self.actions(motion.braking(self.fleet(batch)[:, self.agents, VELOCITY]))

    def next_cells(self, batch: Array, actions: Array) -> Array:
        """Return the cell that each driven taxi is in after these actions, [B, driven, 2]."""
        return self._cells(self.fleet(batch)[:, self.agents], self.thrusts(actions), 1)

    def braking_cells(self, batch: Array, actions: Array) -> Array:
        """Return `next_cells`, and the cells after each further step of braking, [B, k, 2].

        A rule on all of these has no dead ends, since braking goes on satisfying it.
        """
        fleet = self.fleet(batch)[:, self.agents]
        return self._cells(fleet, self.thrusts(actions), self.max_speed + 1)

    def traffic_cells(self, batch: Array) -> Array:
        """Return the cell that each taxi that is not driven will be in next, [B, others, 2]."""
        if not self.has_traffic:
            return np.empty((len(batch), 0, 2), np.int64)
        if self.senses_traffic:
            raise ConfigError(
                "a local observation does not show where all the traffic is; for traffic_cells, "
                'make the warehouse with observation="vector"'
            )
        others = np.delete(self.fleet(batch), self.agents, axis=1)
        return self._cells(others, others[..., ANNOUNCED], 1)

    def _cells(self, fleet: Array, thrusts: Array, steps: int) -> Array:
        position, velocity, cells = fleet[..., POSITION], fleet[..., VELOCITY], []
        for _ in range(steps):
            after = motion.accelerated(np, velocity, thrusts, self.max_speed)
            position = position + after - motion.lag(self.ticks) * (after - velocity)
            cells.append(motion.nearest_cell(np, position))
            velocity, thrusts = after, motion.braking(after)
        return np.concatenate(cells, axis=1)


def sites_of(env: Any) -> list[Site]:
    """Return the site of each warehouse in an environment, if it holds any."""
    return [site for site in [env, *attributes(env, "site")] if isinstance(site, Site)]


def require_choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{option} {show(value)} is unknown; {suggest(str(value), choices)}")
