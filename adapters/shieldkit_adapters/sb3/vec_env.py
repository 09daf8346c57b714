"""One shield around a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

import shieldkit as sk
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.own_mask import KEY, METHOD

_STATUSES = tuple(sk.Status)


class ShieldVecEnv(VecEnvWrapper):
    """Filters each step's actions as one batch. It takes the arguments of `sk.wrap`.

    Each row's `info["shield"]` holds the `status` and the executed `action`.

    Attributes:
        shield: The shield that serves all rows.
        penalty: What is subtracted from the reward of a replaced proposal.
    """

    def __init__(self, venv: VecEnv, constraints: Any, **options: Any) -> None:
        _require_suitable(venv)
        super().__init__(venv)
        self._presented = _AsVectorEnv(venv)
        self._wrapper = sk.wrap(self._presented, constraints, **options)
        self._proposals: Any = None
        self._next_seeds: Any = None
        self.shield = self._wrapper.shield
        self.penalty = self._wrapper.penalty

    @property
    def decisions(self) -> sk.Decisions | None:
        """The latest decisions, with their reasons."""
        return self._wrapper.decisions

    def seed(self, seed: int | None = None) -> Any:
        self._next_seeds = self.venv.seed(seed)
        return self._next_seeds

    def reset(self) -> VecEnvObs:
        seeds, self._next_seeds = self._next_seeds, None
        observations: VecEnvObs = self._wrapper.reset(seed=seeds)[0]
        self.reset_infos = self.venv.unwrapped.reset_infos
        return observations

    def step_async(self, actions: Array) -> None:
        self._proposals = np.array(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, batch = self._wrapper.step(self._proposals)
        self.reset_infos = self.venv.unwrapped.reset_infos
        report = batch["shield"]
        actions = report["action"].tolist() if report["action"].ndim == 1 else report["action"]
        rows = zip(batch["final_info"], report["status"].tolist(), actions, strict=True)
        infos = [
            {**info, "shield": {"status": _STATUSES[status], "action": action}}
            for info, status, action in rows
        ]
        if "violation" in report:
            for info, flagged in zip(infos, report["violation"].tolist(), strict=True):
                info["shield"]["violation"] = flagged
        return observations, rewards, terminated | truncated, infos

    def action_masks(self) -> Array:
        """Return which choices are safe in each row, [rows, choices], as MaskablePPO reads them."""
        return self._wrapper.action_masks()

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == METHOD:
            return not isinstance(self.action_space, gym.spaces.Box)
        return self.venv.has_attr(attr_name)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the sub-environments. The shield itself answers `action_masks`."""
        if method_name == METHOD:
            masks = self.action_masks()
            return [masks[row] for row in self._get_indices(indices)]
        if method_name in ("step", "reset"):
            raise sk.InvalidInput(
                f"env_method({method_name!r}) would go around the shield; call {method_name}() on "
                "the VecEnv"
            )
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def close(self) -> None:
        # Not through the presented environment, which Gymnasium 1.2 closes when it is collected.
        with self.shield:
            self.venv.close()


class _AsVectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """A `VecEnv` as a Gymnasium vector environment with same-step autoreset.

    `final_info` holds every row's own info, whether or not its episode has ended.
    """

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv
        self.num_envs = venv.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.observation_space = batch_space(venv.observation_space, venv.num_envs)
        self.action_space = batch_space(venv.action_space, venv.num_envs)
        self.envs = getattr(venv.unwrapped, "envs", ())
        self.spec = self.envs[0].spec if self.envs else None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset. The `VecEnv` already has its seeds and options."""
        return self.venv.reset(), self._masks(self.venv.unwrapped.reset_infos)

    def step(self, actions: Array) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, dones, infos = self.venv.step(actions)
        truncated, last = np.zeros(self.num_envs, bool), np.empty(self.num_envs, object)
        current = list(infos)
        for row in dones.nonzero()[0].tolist():
            truncated[row] = infos[row].get("TimeLimit.truncated", False)
            last[row] = infos[row].get("terminal_observation")
            current[row] = self.venv.unwrapped.reset_infos[row]
        batch = {"final_obs": last, "final_info": self._column(infos), **self._masks(current)}
        return observations, rewards, np.logical_xor(dones, truncated), truncated, batch

    def call(self, name: str, *args: Any) -> list[Any]:
        """Answer what shields and constraints ask of a Gymnasium vector environment's parts."""
        if name == "has_wrapper_attr":
            return [self.venv.has_attr(*args)] * self.num_envs
        return self.venv.env_method(name) if name == METHOD else self.get_attr(name)

    def get_attr(self, name: str) -> list[Any]:
        return self.venv.get_attr(name)

    def _masks(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        if KEY not in chain.from_iterable(infos):
            return {}
        present = [KEY in info for info in infos]
        return {KEY: self._column([info.get(KEY) for info in infos]), f"_{KEY}": np.array(present)}

    def _column(self, values: Any) -> Array:
        return np.fromiter(values, object, self.num_envs)


def require_zero_start(space: gym.Space[Any]) -> None:
    if np.any(getattr(space, "start", 0)):
        raise sk.ConfigError(
            f"Stable-Baselines3 numbers actions from 0, and the space is {space}; shift it with a "
            "gymnasium.wrappers.TransformAction"
        )


def _require_suitable(venv: Any) -> None:
    if not isinstance(venv, VecEnv):
        raise sk.ConfigError(
            f"ShieldVecEnv needs a Stable-Baselines3 VecEnv; received {show(venv)}. For a "
            "Gymnasium environment, use sk.wrap"
        )
    require_zero_start(venv.action_space)
    while isinstance(venv, VecEnvWrapper):
        if isinstance(venv, VecNormalize):
            raise sk.UnsafeSetup(
                "the constraints would judge normalised values; put the shield inside: "
                "VecNormalize(ShieldVecEnv(venv, ...))"
            )
        venv = venv.venv
