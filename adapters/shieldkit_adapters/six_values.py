"""Environments in the Safety-Gymnasium convention, whose `step` returns a cost after the reward."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import numbers, show
from shieldkit.wrappers.views import as_vector

__all__ = ["CostFromInfo", "CostInInfo", "VectorCostFromInfo", "VectorCostInInfo", "costly", "wrap"]

VectorEnv = gym.vector.VectorEnv


def wrap(env: Any, constraints: Any, **options: Any) -> CostFromInfo | VectorCostFromInfo:
    """As `sk.wrap`, for an environment or vector environment with six values. It returns six.

    The cost is also in `info["cost"]`, where `violation=costly` reads it.

    Args:
        env: The environment or vector environment.
        constraints: As for `sk.wrap`.
        **options: Those of `sk.wrap`.
    """
    env = as_vector(env)
    if isinstance(env, VectorEnv):
        return VectorCostFromInfo(sk.wrap(VectorCostInInfo(env), constraints, **options))
    if isinstance(env, gym.Env):
        return CostFromInfo(sk.wrap(CostInInfo(env), constraints, **options))
    raise sk.ConfigError(f"wrap needs a Gymnasium Env or VectorEnv; received {show(env)}")


def costly(step: sk.Step) -> bool:
    """A `violation` function: whether the step's cost is above zero, or is NaN."""
    if "cost" not in step.info:
        raise sk.ComponentError("costly found no info['cost']; use it with six_values.wrap")
    return not (numbers(step.info["cost"], None, "the cost") <= 0).all()


class CostInInfo(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Gives a six-value environment Gymnasium's five values, with the cost in `info["cost"]`.

    Use `sk.wrap(CostInInfo(env), ...)` for a trainer that expects five values.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action: Any) -> Any:
        observation, reward, cost, terminated, truncated, info = _six(self.env.step(action))
        return observation, reward, terminated, truncated, {**info, "cost": cost}


class VectorCostInInfo(gym.vector.VectorWrapper):
    """`CostInInfo` for a vector environment."""

    def step(self, actions: Any) -> Any:
        observations, rewards, costs, terminated, truncated, infos = _six(self.env.step(actions))
        column = {"cost": costs, "_cost": np.ones(self.num_envs, bool)}
        infos = {**infos, **column}
        # Under same-step autoreset, an episode's last step is judged by its final info.
        if isinstance(final := infos.get("final_info"), Mapping):
            infos["final_info"] = {**final, **column}
        elif final is not None:
            rows = (
                None if info is None else {**info, "cost": trees.figures(costs, row)}
                for row, info in enumerate(final)
            )
            infos["final_info"] = np.fromiter(rows, object, self.num_envs)
        return observations, rewards, terminated, truncated, infos


class _SixValues:
    """What the single and the vector wrapper share."""

    env: Any

    @property
    def shield(self) -> sk.Shield:
        shield: sk.Shield = self.env.shield
        return shield

    def action_masks(self) -> Any:
        return self.env.action_masks()

    def step(self, action: Any, **advice: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action, **advice)
        return observation, reward, info["cost"], terminated, truncated, info


class CostFromInfo(_SixValues, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Made by `wrap`: a shielded environment that returns six values again."""

    def __init__(self, env: sk.ShieldWrapper) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)


class VectorCostFromInfo(_SixValues, gym.vector.VectorWrapper):  # type: ignore[misc]
    """Made by `wrap`: a shielded vector environment that returns six values again."""


def _six(result: Any) -> Any:
    if len(result) != 6:
        raise sk.InvalidInput(
            f"the environment's step returned {len(result)} values, and not six with the cost "
            "third; for five values, use sk.wrap"
        )
    return result
