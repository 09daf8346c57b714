"""The one walk down an environment's wrappers, and into a vector environment's parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch
from operator import attrgetter
from typing import Any

import gymnasium as gym

#: The wrappers that declare a function of the action, and of the observation.
ACTION_TRANSLATORS = gym.ActionWrapper, gym.vector.VectorActionWrapper
OBSERVATION_TRANSLATORS = gym.ObservationWrapper, gym.vector.VectorObservationWrapper


@singledispatch
def wrapped_by(env: Any) -> Any:
    """Return what `env` wraps, or None. Adapters register their frameworks' wrappers."""
    return None


wrapped_by.register(gym.Wrapper, attrgetter("env"))
wrapped_by.register(gym.vector.VectorWrapper, attrgetter("env"))


def layers(env: Any) -> Iterator[Any]:
    """Yield `env` and then each thing that it wraps, down to the bare environment."""
    while env is not None:
        yield env
        env = wrapped_by(env)


def bare(env: Any) -> Any:
    """Return the last of the layers."""
    return [None, *layers(env)][-1]


def sub_environments(env: Any) -> Sequence[gym.Env[Any, Any]]:
    """Return the parts of a vector environment, if they are in this process."""
    env = bare(env)
    parts = getattr(env, "envs", ()) if hasattr(env, "num_envs") else ()
    listed = isinstance(parts, Sequence) and all(isinstance(part, gym.Env) for part in parts)
    return parts if listed else ()


def stacks(env: Any) -> list[list[Any]]:
    """Return the layers from `env` down to each bare environment in this process."""
    own = list(layers(env))
    return [[*own, *layers(part)] for part in sub_environments(env)] or [own]


@singledispatch
def worker_call(env: Any) -> Callable[..., Sequence[Any]] | None:
    """Return `(method, *arguments) -> results` for a bare environment's parts in other processes.

    A worker shuts down if it is asked for what it lacks, or cannot pickle its answer.
    """
    is_remote = isinstance(env, gym.vector.VectorEnv) and not sub_environments(env)
    return getattr(env, "call", None) if is_remote else None


def have(env: Any, name: str) -> list[bool]:
    """Return whether some layer has an attribute: one answer, or one for each sub-environment."""
    if any(hasattr(layer, name) for layer in layers(env)):
        return [True]
    if call := worker_call(bare(env)):
        return list(call("has_wrapper_attr", name))
    return [have(part, name)[0] for part in sub_environments(env)] or [False]


def attributes(env: Any, name: str) -> list[Any]:
    """Return the outermost attribute of that name, or None: one, or one for each sub-environment.

    Workers can only be asked together, so unless all of them have it the answer is `[None]`.
    """
    for layer in layers(env):
        if hasattr(layer, name):
            return [getattr(layer, name)]
    if call := worker_call(bare(env)):
        return list(call("get_wrapper_attr", name)) if all(have(env, name)) else [None]
    return [attributes(part, name)[0] for part in sub_environments(env)] or [None]


def single_spaces(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """Return the observation space and the action space of one environment."""
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def changes_actions(layer: Any) -> bool:
    """Return whether a layer says that it passes on other actions than it is given."""
    if isinstance(layer, ACTION_TRANSLATORS):
        return True
    is_wrapper = isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper)
    return is_wrapper and single_spaces(layer)[1] != single_spaces(layer.env)[1]
