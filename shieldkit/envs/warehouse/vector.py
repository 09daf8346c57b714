"""Many warehouses as a native Gymnasium vector environment, in NumPy or on a torch device."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.envs.native_vector import NativeVectorEnv
from shieldkit.envs.warehouse import rendering
from shieldkit.envs.warehouse.devices import Device
from shieldkit.envs.warehouse.env import WarehouseEnv
from shieldkit.envs.warehouse.orders import Scoring
from shieldkit.envs.warehouse.settings import Settings
from shieldkit.envs.warehouse.simulator import Simulator
from shieldkit.envs.warehouse.starts import given_start
from shieldkit.spaces import trees

# With fewer taxis than this in all, NumPy has finished a step before a GPU has been given its work.
_WORTH_A_DEVICE = 2**14
# This many numbers of an observation take as long to make as a taxi does to move.
_NUMBERS_A_TAXI = 16


class WarehouseVectorEnv(NativeVectorEnv):
    """Many warehouses that are stepped together, as `gym.make_vec` gives them.

    A row resets a step after it ends, and one seed serves the batch. The same seed and actions give
    the same observations, bit for bit, in NumPy and on every torch device.

    Args:
        num_envs: How many floors. Their observations may hold 2²⁸ numbers in all.
        device: None for NumPy arrays. With a torch device that has float64, it takes and returns
            tensors. A small batch with a built-in reward is still stepped in NumPy, as that is
            quicker. The scheduler and the traffic always are.
        max_episode_steps: Gymnasium's name for `episode_steps`, used if that is not given.
        **options: Those of `Settings`.
    """

    metadata = NativeVectorEnv.metadata | WarehouseEnv.metadata

    def __init__(
        self,
        num_envs: int = 1,
        device: Any = None,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        self._settings = Settings.parse({"episode_steps": max_episode_steps} | options)
        self._device = Device(device)
        self._shown_on = self._device.name
        if device is not None and self._is_small(num_envs):
            self._device = Device()
        self._simulator = Simulator(self._settings, num_envs, self._device)
        self.site = self._simulator.site
        super().__init__(num_envs, self.site.observation_space(), self.site.action_space())
        self.render_mode = self._settings.render_mode
        self._live: Any = None  # which rows have not ended, once there has been a reset
        self._proposals: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin new episodes: in all rows, or where `options["reset_mask"]` is True."""
        options = dict(options or {})
        chosen = self._begin_reset(seed, options.pop("reset_mask", None), self._live is None)
        simulator, fresh = self._simulator, self._device.put(chosen)
        if chosen.any():
            given = given_start(self.site, options)
            simulator.restart(np.flatnonzero(chosen), self.np_random, given)
        if chosen.all():
            simulator.reset_traffic()
        self._live, self._proposals = fresh if self._live is None else self._live | fresh, None
        return self._shown(simulator.observe()), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._live is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        xp, simulator, agents = self._device.xp, self._simulator, self.site.agents
        thrust = simulator.thrust_of(actions, self.site, (self.num_envs,))
        live, self._proposals = self._live, None
        ended = np.flatnonzero(~self._device.get(live))
        events, rewards, crashes = simulator.advance(
            thrust, self.np_random, live if len(ended) else None
        )
        if len(ended):
            simulator.restart(ended, self.np_random)
        terminated = crashes > 0 if self._settings.on_crash == "end" else xp.zeros_like(live)
        truncated = simulator.steps >= self._settings.episode_steps
        self._live = ~(terminated | truncated)
        infos = {
            "crashes": crashes,
            "pickups": xp.sum(events.picked_up[:, agents], axis=1),
            "deliveries": xp.sum(events.delivered[:, agents], axis=1),
            "rewards": rewards,
            "crashed": self._device.copy(events.crashed),
        }
        infos |= {f"_{key}": live for key in infos}
        results = simulator.observe(), xp.sum(rewards, axis=1), terminated, truncated, infos
        shown: tuple[Any, Any, Any, Any, dict[str, Any]] = self._shown(results)
        return shown

    def mark_proposal(self, actions: Any) -> None:
        """Say what was proposed for the last step, so that `render` marks the blocked moves."""
        self._proposals = np.asarray(self._device.get(actions))

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return rendering.render(self._simulator, self._proposals, self.render_mode)

    def _is_small(self, num_envs: Any) -> bool:
        settings = self._settings  # a user's own reward is promised events on the device
        if type(settings.reward) is not Scoring or not isinstance(num_envs, int | np.integer):
            return False
        site = settings.site()
        work = max(site.taxis, math.prod(site.observation_shape) / _NUMBERS_A_TAXI)
        return bool(num_envs * work < _WORTH_A_DEVICE)

    def _shown(self, results: Any) -> Any:
        if self._device.name is not None or self._shown_on is None:
            return results
        return trees.moved(results, self._shown_on)
