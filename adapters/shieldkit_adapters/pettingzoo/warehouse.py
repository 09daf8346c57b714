"""The warehouse with an agent for each driven taxi."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv

from shieldkit.envs.warehouse import WarehouseEnv, observations
from shieldkit.spaces.trees import Array
from shieldkit_adapters.pettingzoo.agents import ByAgent, Results, live_proposals
from shieldkit_adapters.pettingzoo.joint_actions import JointActions

_NUMBERS = observations.PLANES.index("taxi number + 1")


class WarehouseParallelEnv(ParallelEnv[str, Any, Any]):
    """`shieldkit/Warehouse-v0`, with the same keywords, for agents `taxi_0`, `taxi_1` and so on.

    `state()` is that environment's observation. An agent observes it with the taxis renumbered in
    a circle so that its own comes first, which lets one policy drive them all. With
    `observation="local"` it observes its own part alone. Its info holds `crashed`, and
    this step's `fleet_crashes`, `fleet_pickups` and `fleet_deliveries`.
    """

    metadata = {**WarehouseEnv.metadata, "name": "shieldkit_warehouse_v0"}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        self._env = WarehouseEnv(**options)
        self.site = site = self._env.site
        self.render_mode = self._env.render_mode
        self.state_space = self._env.observation_space
        self.possible_agents = [f"taxi_{number}" for number in site.driven]
        self.agents = []
        alone = replace(site, driven=range(1))
        seen = alone if site.observation == "local" else site
        self.observation_spaces = {a: seen.observation_space() for a in self.possible_agents}
        self.action_spaces = {agent: alone.action_space() for agent in self.possible_agents}
        self._actions = JointActions(self.action_spaces)
        self._state: Array | None = None

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        """Take the options `cells` and `velocities`. PettingZoo has any others ignored."""
        start = {key: options[key] for key in ("cells", "velocities") if key in (options or {})}
        self._state = self._env.reset(seed=seed, options=start)[0]
        self.agents = list(self.possible_agents)
        return self._views(self._state), {agent: {} for agent in self.agents}

    def step(self, actions: ByAgent) -> Results:
        fleet = self.possible_agents
        joint = self._actions.joined(live_proposals(self, fleet, actions))
        self._state, _, terminated, truncated, info = self._env.step(joint)
        totals = {f"fleet_{key}": info[key] for key in ("crashes", "pickups", "deliveries")}
        crashed = zip(fleet, info["crashed"].tolist(), strict=False)
        self.agents = [] if terminated or truncated else self.agents
        return (
            self._views(self._state),
            dict(zip(fleet, info["rewards"].tolist(), strict=True)),
            dict.fromkeys(fleet, terminated),
            dict.fromkeys(fleet, truncated),
            {agent: {"crashed": flag, **totals} for agent, flag in crashed},
        )

    def state(self) -> Array:
        if self._state is None:
            raise gym.error.ResetNeeded("call reset() before state()")
        return self._state.copy()

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _views(self, state: Array) -> ByAgent:
        taxis, own = self.site.taxis, np.array(self.site.driven)
        if self.site.observation == "vector":
            order = (own[:, None] + np.arange(taxis)) % taxis
            views = state.reshape(taxis, -1)[order].reshape(len(own), -1)
        elif self.site.observation == "local":
            views = state.reshape(len(own), -1).copy()
        else:
            views, numbers = np.repeat(state[None], len(own), axis=0), state[_NUMBERS]
            views[:, _NUMBERS] = ((numbers - 1 - own[:, None, None]) % taxis + 1) * (numbers > 0)
        return dict(zip(self.possible_agents, views, strict=True))
