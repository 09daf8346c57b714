"""One warehouse as a Gymnasium environment: a simulator with a batch of one."""

from __future__ import annotations

from typing import Any, get_args

import gymnasium as gym
import numpy as np

from shieldkit.envs.warehouse import rendering
from shieldkit.envs.warehouse.devices import Device
from shieldkit.envs.warehouse.settings import RenderMode, Settings
from shieldkit.envs.warehouse.simulator import Simulator
from shieldkit.envs.warehouse.starts import given_start
from shieldkit.errors import ConfigError
from shieldkit.spaces.trees import Array


class WarehouseEnv(gym.Env[Any, Any]):
    """Taxis with momentum fetch and deliver orders, and crash if they are badly driven.

    The keywords are those of `Settings`. The reward is the sum over the driven taxis. `info` holds
    this step's `crashes`, `pickups` and `deliveries` among them, their `rewards`, and `crashed`, a
    bool for every taxi. Two taxis that collide are two crashes.

    `reset` takes the options `cells` and `velocities`, each [taxis, 2].
    Otherwise taxis start at rest on random cells.

    Attributes:
        site: The floor, the fleet's size and the physics.
    """

    metadata = {"render_modes": list(get_args(RenderMode)), "render_fps": 8}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        for name in options.keys() & {"device", "num_envs"}:
            raise ConfigError(f"{name} is an option of the vector warehouse; use gym.make_vec")
        self._settings = Settings.parse(options)
        self._simulator = Simulator(self._settings, 1, Device())
        self.site = self._simulator.site
        self.observation_space = self.site.observation_space()
        self.action_space = self.site.action_space()
        self.render_mode = self._settings.render_mode
        self._started = False
        self._proposal: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        simulator = self._simulator
        simulator.restart(np.arange(1), self.np_random, given_start(self.site, options))
        simulator.reset_traffic()
        self._started, self._proposal = True, None
        return simulator.observe()[0], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not self._started:
            raise gym.error.ResetNeeded("call reset() before step()")
        simulator, agents, self._proposal = self._simulator, self.site.agents, None
        thrust = simulator.thrust_of(action, self.site, ())
        events, rewards, crashes = simulator.advance(thrust, self.np_random)
        info: dict[str, Any] = {
            "crashes": crashes.item(),
            "pickups": int(np.count_nonzero(events.picked_up[0, agents])),
            "deliveries": int(np.count_nonzero(events.delivered[0, agents])),
            "rewards": rewards[0],
            "crashed": events.crashed[0].copy(),
        }
        terminated = info["crashes"] > 0 and self._settings.on_crash == "end"
        truncated = bool(simulator.steps.item() >= self._settings.episode_steps)
        return simulator.observe()[0], sum(rewards[0].tolist()), terminated, truncated, info

    def mark_proposal(self, action: Any) -> None:
        """Say what was proposed for the last step, so that `render` marks the blocked moves."""
        self._proposal = np.asarray(action)[None]

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return rendering.render(self._simulator, self._proposal, self.render_mode)[0]
