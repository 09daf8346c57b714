"""`wrap`: a shield around a Gymnasium environment or vector environment."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, overload

import gymnasium as gym

from shieldkit.constraint import Constraint
from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show
from shieldkit.wrappers.judge import Step
from shieldkit.wrappers.recipe import Recipe
from shieldkit.wrappers.single import ShieldWrapper
from shieldkit.wrappers.vector import VectorShieldWrapper
from shieldkit.wrappers.views import as_vector

if TYPE_CHECKING:
    from shieldkit.config.shield_config import ShieldConfig

    Source = Iterable[Constraint] | Constraint | str | os.PathLike[str] | ShieldConfig

__all__ = ["ShieldWrapper", "Step", "VectorShieldWrapper", "wrap"]


@overload
def wrap(env: gym.Env[Any, Any], constraints: Source, **options: Any) -> ShieldWrapper: ...
@overload
def wrap(
    env: gym.vector.VectorEnv[Any, Any, Any], constraints: Source, **options: Any
) -> VectorShieldWrapper: ...
def wrap(env: Any, constraints: Source, **options: Any) -> ShieldWrapper | VectorShieldWrapper:
    """Put a shield around an environment. Its spaces stay as they are.

    Args:
        env: An `Env` or a `VectorEnv`. An `Env` with `num_envs` and `single_action_space` steps a
            batch, and is shielded as a `VectorEnv`.
        constraints: The constraints, or a config: a TOML file's path or a `ShieldConfig`.
        **options: Any option of `Shield`, and those below. They win over a config's.

    Keyword Args:
        penalty (float): Subtracted from the reward of each step whose proposal was replaced.
        violation (Callable | Rule): Counts the harm that really was done, whatever the shield
            believed. It is a function of a `Step` that returns a bool or the harm's name, or one or
            more of `sk.rule`. If it raises or returns anything else, the step counts as harm. The
            error is then raised, unless there is a fallback or the shield is in shadow mode.
        env_mask (bool): False ignores the environment's own action mask.
        allow_wrappers (list[str]): The class names of wrappers beneath that the constraints allow
            for.

    Raises:
        UnsafeSetup: A wrapper beneath changes, repeats or delays actions or observations.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> edge = sk.allow(lambda obs, action: not (obs == 36 and action == 1), name="edge")
        >>> env = sk.wrap(gym.make("CliffWalking-v1"), [edge])
        >>> observation, info = env.reset(seed=0)
        >>> env.action_masks().tolist()
        [True, False, True, True]
        >>> observation, reward, terminated, truncated, info = env.step(1)
        >>> info["shield"]["status"].name, env.shield.stats.by_constraint
        ('CORRECTED', {'edge': 1})
    """
    env = as_vector(env)
    if isinstance(env, gym.vector.VectorEnv):
        return VectorShieldWrapper(env, Recipe(constraints, options))
    if isinstance(env, gym.Env):
        return ShieldWrapper(env, Recipe(constraints, options))
    raise ConfigError(f"wrap needs a Gymnasium Env or VectorEnv; received {show(env)}")
