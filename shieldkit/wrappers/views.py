"""Other kinds of batched environment, presented as Gymnasium's vector environments."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shieldkit.errors import ConfigError
from shieldkit.layers import attributes, wrapped_by


class VectorView(gym.vector.VectorEnv[Any, Any, Any]):
    """Presents `env` as rows with these single spaces. A subclass adds `reset` and `step`."""

    def __init__(
        self,
        env: Any,
        rows: int,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        mode: AutoresetMode,
    ) -> None:
        self.env, self.num_envs = env, rows
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, rows)
        self.action_space = batch_space(action_space, rows)


wrapped_by.register(VectorView, attrgetter("env"))


def as_vector(env: Any) -> Any:
    """Return a `gym.Env` that steps a batch as a vector environment, and anything else as it is."""
    if not isinstance(env, gym.Env):
        return env
    rows, single = attributes(env, "num_envs")[0], attributes(env, "single_action_space")[0]
    if rows is None or single is None:
        return env
    if (
        env.action_space == single
        if single.shape is None
        else env.action_space.shape == single.shape
    ):
        return env
    return _BatchedEnv(env, int(rows))


class _BatchedEnv(VectorView):
    """A simulator that steps many copies at once. Unless it says otherwise, it resets at once."""

    def __init__(self, env: gym.Env[Any, Any], rows: int) -> None:
        # Gymnasium 1.2's vector environments write their mode into the dict that all Envs inherit.
        declared = {} if env.metadata is gym.Env.metadata else env.metadata
        mode = declared.get("autoreset_mode", AutoresetMode.SAME_STEP)
        observations, actions = (
            _one_row(getattr(env, name), attributes(env, f"single_{name}")[0], rows)
            for name in ("observation_space", "action_space")
        )
        super().__init__(env, rows, observations, actions, mode)
        self.metadata = {**env.metadata, **self.metadata}
        self.spec, self.render_mode = env.spec, env.render_mode

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close()


def _one_row(space: Any, declared: Any, rows: int) -> Any:
    """Return one row's space. A wrapper may have changed the batch's since it was declared."""
    if declared is not None and space in (declared, batch_space(declared, rows)):
        return declared
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _one_row(part, None, rows) for key, part in space.items()})
    if isinstance(space, spaces.Box) and space.shape[:1] == (rows,):
        kind: Any = space.dtype
        return spaces.Box(space.low.max(0), space.high.min(0), space.shape[1:], kind)
    if isinstance(space, spaces.MultiDiscrete) and space.shape == (rows,):
        return spaces.Discrete(space.nvec.min(), start=space.start[0])
    if declared is not None and space.shape == (rows, *(declared.shape or ())):
        return declared
    raise ConfigError(
        f"the environment has num_envs={rows}, but {space} is not that many rows of one space; "
        "set its single_observation_space and single_action_space"
    )
