"""One shield around a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

import shieldkit as sk
from shieldkit.layers import have, sub_environments, worker_call, wrapped_by
from shieldkit.spaces.layout import parts_of
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.own_mask import METHOD
from shieldkit.wrappers.step_watch import step_methods
from shieldkit.wrappers.views import VectorView

wrapped_by.register(VecEnvWrapper, attrgetter("venv"))
worker_call.register(SubprocVecEnv, attrgetter("env_method"))
step_methods.register(VecEnvWrapper, lambda layer: ("step_async", "step_wait"))


class ShieldVecEnv(VecEnvWrapper):
    """Shields any `VecEnv`. Each step's actions are decided as one batch, in the main process.

    Each row's `info["shield"]` holds the `status` and the executed `action`. MaskablePPO finds the
    shield's mask by itself, and an environment's own `action_masks` method is enforced.

    Stable-Baselines3 ignores a space's `start`, so discrete actions are numbered from 0 for the
    learner. Constraints and reports use the environment's own numbers.

    Args:
        venv: The environments. Put a `VecNormalize` outside the shield, so that rules see real
            values.
        constraints: As for `sk.wrap`.
        **options: Those of `sk.wrap`.

    Attributes:
        shield: The shield that serves all rows.
        penalty: What is subtracted from the reward of a replaced proposal.
        first_action: The environment's number for the learner's action 0.

    Examples:
        >>> import numpy as np
        >>> import shieldkit as sk
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> from shieldkit_adapters.sb3 import ShieldVecEnv
        >>> edge = sk.allow(lambda cell, move: (cell, move) != (36, 1))
        >>> envs = ShieldVecEnv(make_vec_env("CliffWalking-v1", 2), [edge])
        >>> _ = envs.reset()
        >>> [info["shield"]["status"].name for info in envs.step(np.array([0, 1]))[-1]]
        ['PASSED', 'CORRECTED']
    """

    def __init__(self, venv: VecEnv, constraints: Any, **options: Any) -> None:
        if not isinstance(venv, VecEnv):
            raise sk.ConfigError(
                f"ShieldVecEnv needs a Stable-Baselines3 VecEnv; received {show(venv)}. For a "
                "Gymnasium environment, use sk.wrap"
            )
        if parts_of(venv.action_space) is not None:
            raise sk.ConfigError(
                f"Stable-Baselines3 cannot act in {venv.action_space}; shield each environment "
                "with sk.wrap, and put your wrapper that flattens the action outside that"
            )
        space, self.first_action = from_zero(venv.action_space)
        super().__init__(venv, action_space=space)
        self._wrapper = sk.wrap(_Rows(venv), constraints, **options)
        if not self._wrapper.shield.shadow:
            self.enforced_masks = self._wrapper.enforced_masks
            if self._wrapper.shield.soft:
                self.enforced_soft = self._wrapper.enforced_soft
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
        self._proposals = np.add(actions, self.first_action)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self._wrapper.step(self._proposals)
        self.reset_infos = self.venv.unwrapped.reset_infos
        dones = terminated | truncated
        for row in dones.nonzero()[0].tolist():
            infos[row] = {**infos[row]["final_info"], "shield": infos[row]["shield"]}
        return observations, rewards, dones, infos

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
            return list(
                masks
                if indices is None
                else masks[[indices] if isinstance(indices, int) else list(indices)]
            )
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


class _Rows(VectorView):
    """A `VecEnv` as a Gymnasium vector environment with same-step autoreset and a list of infos."""

    def __init__(self, venv: VecEnv) -> None:
        spaces = venv.observation_space, venv.action_space
        super().__init__(venv, venv.num_envs, *spaces, AutoresetMode.SAME_STEP)
        self.spec = next((part.spec for part in sub_environments(venv)), None)
        offered = [venv.has_attr(METHOD)] * venv.num_envs  # True only if all have it
        if not offered[0] and isinstance(venv.unwrapped, DummyVecEnv | SubprocVecEnv):
            offered = venv.unwrapped.env_method("has_wrapper_attr", METHOD)
        self._masked_rows = np.flatnonzero(offered).tolist()
        # Ask as MaskablePPO would, unless a shield would answer, which might be in shadow mode.
        if self._masked_rows and not any(have(venv, "shield")):
            self.action_masks = self._masks

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """Reset. The `VecEnv` already has its seeds and options."""
        return self.env.reset(), self.env.unwrapped.reset_infos

    def step(self, actions: Array) -> Any:
        observations, rewards, dones, infos = self.env.step(actions)
        truncated, infos = np.zeros(self.num_envs, bool), list(infos)
        for row in dones.nonzero()[0].tolist():
            last = infos[row]
            truncated[row] = last.get("TimeLimit.truncated", False)
            infos[row] = {**self.env.unwrapped.reset_infos[row], "final_info": last}
            if "terminal_observation" in last:
                infos[row]["final_obs"] = last["terminal_observation"]
        return observations, rewards, np.logical_xor(dones, truncated), truncated, infos

    def _masks(self) -> list[Any]:
        rows = self._masked_rows
        masks = dict(zip(rows, self.env.env_method(METHOD, indices=rows), strict=True))
        return [masks.get(row) for row in range(self.num_envs)]


def from_zero(space: gym.Space[Any]) -> tuple[gym.Space[Any], Any]:
    """Return the space as Stable-Baselines3 numbers it, and what to add to such an action."""
    if isinstance(space, gym.spaces.Discrete) and space.start:
        return gym.spaces.Discrete(space.n), int(space.start)
    if isinstance(space, gym.spaces.MultiDiscrete) and space.start.any():
        return gym.spaces.MultiDiscrete(space.nvec), space.start
    return space, 0
