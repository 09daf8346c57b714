"""The dynamics of a batch of warehouses, written once against the array API.

State is held axis first, [2, B, taxis], so that each operation runs along contiguous memory. Random
draws, the scheduler and scripted traffic work in NumPy, which keeps all devices on one trajectory.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shieldkit.envs.warehouse import motion, observations
from shieldkit.envs.warehouse.crashes import CrashTest
from shieldkit.envs.warehouse.devices import Device
from shieldkit.envs.warehouse.local_view import Sensors
from shieldkit.envs.warehouse.orders import Events, Requests, Scoring, schedule
from shieldkit.envs.warehouse.settings import Settings
from shieldkit.envs.warehouse.site import Site
from shieldkit.envs.warehouse.starts import random_cells
from shieldkit.errors import ComponentError, ConfigError, InvalidInput, blame
from shieldkit.option_checks import require_whole
from shieldkit.spaces import tensors
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The most numbers in a batch of observations.
MAX_BATCH_NUMBERS = 2**28


class Simulator:
    """`size` independent warehouses of one site. Its arrays are replaced, never edited in place.

    Attributes:
        position, velocity, target: [2, B, taxis], in cells.
        loaded: Bools [B, taxis].
        thrust: What the driven taxis were last given, [2, B, driven].
        crashed: Who crashed in the last step, bools [B, taxis].
        steps: How long each episode has run, [B].
    """

    def __init__(self, settings: Settings, size: int, device: Device) -> None:
        self.settings, self.size, self.device = settings, size, device
        self.site = site = settings.site()
        most = MAX_BATCH_NUMBERS // math.prod(site.observation_shape)
        if site.observation == "local":  # its windows are cut from a plan of each floor
            most = min(most, MAX_BATCH_NUMBERS // site.floor.racks.size)
        require_whole("num_envs", size, 1, most, f" for observations of {site.observation_shape}")
        put, shape = device.put, (2, size, site.taxis)
        self.position = self.velocity = self.target = put(np.zeros(shape, np.float32))
        self._announced = self.position
        self.thrust = self.position[..., site.agents]
        self.loaded = self.crashed = put(np.zeros(shape[1:], bool))
        self.steps = put(np.zeros(size, np.int64))
        self._crash_test = CrashTest(device, site, size)
        self._sensors = Sensors(device, site, size) if site.observation == "local" else None
        self._thrusts = put(motion.THRUSTS.T.copy())
        self._top, self._zero, self._one = (put(np.float32(n)) for n in (site.max_speed, 0, 1))
        self._racks = put(site.floor.racks.astype(np.float32))
        self._free = np.argwhere(site.floor.reachable)
        self._traffic_site = site.for_traffic()
        self._traffic = self._make_traffic()

    def restart(
        self, rows: Array, generator: np.random.Generator, given: Array | None = None
    ) -> None:
        """Begin episodes in these rows: at rest on random cells, or from given [2, 2, taxis]."""
        taxis = self.site.taxis
        if given is None:
            cells = random_cells(self._free, len(rows), taxis, generator)
            position, velocity = cells.transpose(2, 0, 1), np.zeros(())
        else:
            position, velocity = given[:, :, None]
            cells = np.tile(motion.nearest_cell(np, given[0].T), (len(rows), 1))
        env, taxi = np.repeat(rows, taxis), np.arange(len(rows) * taxis) % taxis
        requests = Requests(env, taxi, cells.reshape(-1, 2), np.zeros(len(env), bool))
        targets = schedule(self.settings.scheduler, self.site.floor, requests, generator)
        index = self.device.put(rows)
        self.position = self._with(self.position, (slice(None), index), position)
        self.velocity = self._with(self.velocity, (slice(None), index), velocity)
        self.target = self._with(self.target, (slice(None), index), targets.T.reshape(2, -1, taxis))
        self.loaded = self._with(self.loaded, index, False)
        self.crashed = self._with(self.crashed, index, False)
        self.steps = self._with(self.steps, index, 0)

    def reset_traffic(self) -> None:
        if callable(reset := getattr(self._traffic, "reset", None)):
            reset()

    def thrust_of(self, actions: Any, site: Site, lead: tuple[int, ...]) -> Any:
        """Check actions of shape `(*lead, ...)`, and return their thrust, [2, B, driven]."""
        xp, shape = self.device.xp, (*lead, *site.action_shape)
        try:
            array = self.device.put(actions)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidInput(f"actions must be numbers; received {show(actions)}") from None
        if array.shape != shape:
            raise InvalidInput(f"actions must have shape {shape}; received {tuple(array.shape)}")
        if site.control == "discrete":
            if tensors.kind(array) in "iu":
                index = xp.reshape(xp.astype(array, xp.int64, copy=False), (-1,))
                if not xp.count_nonzero(index // len(motion.ACTIONS)):
                    return xp.reshape(xp.take(self._thrusts, index, axis=1), (2, self.size, -1))
            raise InvalidInput(f"actions must be integers from 0 to 8; received {show(actions)}")
        if tensors.kind(array) not in "fiu" or xp.any(xp.isnan(array)):
            raise InvalidInput(f"thrusters must be numbers from 0 to 1; received {show(actions)}")
        thrusters = xp.astype(xp.minimum(xp.maximum(array, self._zero), self._one), xp.float32)
        thrust = motion.net_thrust(xp, xp.reshape(thrusters, (self.size, -1, 4)))
        return xp.stack([thrust[..., 0], thrust[..., 1]])

    def advance(
        self, thrust: Any, generator: np.random.Generator, live: Any = None
    ) -> tuple[Events, Any, Any]:
        """Run one step. Rows that are not `live` (bools [B]) have no events and earn nothing.

        Returns the events, each driven taxi's reward [B, driven], and how many of them crashed [B].
        """
        xp, site = self.device.xp, self.site
        self.thrust, before, target = thrust, self.position, self.target
        if site.has_traffic:
            thrust = xp.concat([thrust, self._announced[..., site.driven.stop :]], axis=2)
        crashed = self._drive(thrust)
        near = xp.abs(target - self.position) <= 0.5
        arrived = near[0] & near[1] & ~crashed
        if live is not None:
            arrived, crashed = arrived & live[:, None], crashed & live[:, None]
        delivered = arrived & self.loaded
        events = Events(arrived ^ delivered, delivered, crashed, before, self.position, target)
        self.crashed, self.steps = crashed, self.steps + 1
        if xp.count_nonzero(arrived):
            self._assign(arrived, generator)
        rewards = self._rewards(events)[:, site.agents]
        if live is not None:
            rewards = xp.where(live[:, None], rewards, self._zero)
        return events, rewards, xp.sum(crashed[:, site.agents], axis=1)

    def observe(self) -> Any:
        """Let the traffic choose its next thrust, and return the observations, which show it."""
        xp, site = self.device.xp, self.site
        loaded = xp.astype(self.loaded, xp.float32)[None]
        parts = [self.position, self.velocity, self.target - self.position, loaded]
        if site.has_traffic:
            # Traffic is told that the driven taxis will brake: the room that it must leave them.
            velocity = self.velocity[..., site.agents]
            braking = motion.accelerated(xp, self._zero, -velocity, self._one)
            others = xp.zeros_like(self.velocity[..., site.driven.stop :])
            seen = [*parts, xp.concat([braking, others], axis=2)]
            chosen = self._ask_traffic(self.device.get(observations.as_vectors(xp, seen)))
            self._announced = xp.concat([xp.zeros_like(braking), chosen], axis=2)
            parts.append(self._announced)
        if self._sensors is not None:
            return self._sensors(xp.concat(parts))
        if site.observation == "planes":
            return observations.as_planes(xp, site, xp.concat(parts), self._racks)
        return observations.as_vectors(xp, parts)

    def _drive(self, thrust: Any) -> Any:
        """Move the taxis, and return who crashed. Those stop where that tick began."""
        xp, ticks, shape = self.device.xp, self.site.ticks, self.position.shape
        position, velocity = xp.reshape(self.position, (2, -1)), xp.reshape(self.velocity, (2, -1))
        final = motion.accelerated(xp, velocity, xp.reshape(thrust, (2, -1)), self._top)
        crashed = None
        for tick in range(1, ticks + 1):
            move = final if ticks == 1 else (velocity + (final - velocity) * (tick / ticks)) / ticks
            hit = self._crash_test(position, move)
            crashed = hit if crashed is None else crashed | hit
            if xp.count_nonzero(hit):
                spared = xp.astype(~hit, xp.float32)
                move, velocity, final = move * spared, velocity * spared, final * spared + 0.0
            position = position + move
        self.position, self.velocity = xp.reshape(position, shape), xp.reshape(final, shape)
        return xp.reshape(crashed, shape[1:])

    def _assign(self, arrived: Any, generator: np.random.Generator) -> None:
        """Load or unload the taxis that have arrived, and give each its next target."""
        get, self.loaded = self.device.get, self.loaded ^ arrived
        env, taxi = self.device.xp.nonzero(arrived)
        cells = get(self.target[:, env, taxi]).T.astype(np.int64)
        requests = Requests(get(env), get(taxi), cells, get(self.loaded[env, taxi]))
        targets = schedule(self.settings.scheduler, self.site.floor, requests, generator)
        self.target = self._with(self.target, (slice(None), env, taxi), targets.T)

    def _with(self, array: Any, index: Any, values: Any) -> Any:
        changed = self.device.copy(array)
        changed[index] = self.device.put(values, array.dtype)
        return changed

    def _rewards(self, events: Events) -> Any:
        xp, reward = self.device.xp, self.settings.reward
        if type(reward) is not Scoring:  # the events hold the state itself, which it could edit
            events = Events(*map(self.device.copy, events))
        try:
            rewards = self.device.put(reward(events), xp.float32)
        except Exception as error:
            raise blame("the reward function", error)  # noqa: B904 (`blame` sets the cause)
        if rewards.shape != self.loaded.shape:
            raise ComponentError(
                f"the reward function returned shape {tuple(rewards.shape)}; it must give each "
                f"taxi's reward, with shape {tuple(self.loaded.shape)}"
            )
        return rewards

    def _make_traffic(self) -> Any:
        if self.settings.traffic is None:
            return None
        remedy = "traffic must take a Site and return a controller, as WarehouseExpert does"
        try:
            controller = self.settings.traffic(self._traffic_site)
        except Exception as error:
            raise ConfigError(f"{remedy}; it raised {type(error).__name__}: {error}") from error
        if not callable(controller):
            raise ConfigError(f"{remedy}; it returned {show(controller)}")
        return controller

    def _ask_traffic(self, seen: Array) -> Any:
        try:
            return self.thrust_of(self._traffic(seen), self._traffic_site, (self.size,))
        except Exception as error:
            raise blame("the traffic controller", error)  # noqa: B904 (`blame` sets the cause)
