"""An environment's own action mask: in its info, its observation, a method or an inner shield."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.errors import ConfigError, UnsafeSetup
from shieldkit.shield import Shield
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array

KEY = "action_mask"
METHOD = "action_masks"


def in_observation(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Dict) and KEY in space.spaces


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the outermost `action_masks` method among an environment and its wrappers.

    An inner shield's counts too, so that the outer one never picks what the inner would replace.
    """
    while env is not None:
        method = getattr(env, METHOD, None)
        if callable(method) and not getattr(getattr(env, "shield", None), "shadow", False):
            return method  # type: ignore[no-any-return]
        env = env.env if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else None
    return None


def require_last_word(shield: Shield, env: Any, reads_mask: bool) -> None:
    """Raise if a shield inside `env` could replace an action that this one has verified.

    It never would where this one reads its mask, and the mask is exact: on `Discrete` actions.
    """
    if shield.shadow or (reads_mask and isinstance(shield.action_space, gym.spaces.Discrete)):
        return
    if any(map(_shielded, [env, *getattr(env.unwrapped, "envs", ())])):
        raise UnsafeSetup(
            "the environment already has a shield, which could replace an action that this one has "
            "verified; give all the constraints to one shield, or give one shadow=True"
        )


def _shielded(env: Any) -> bool:
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if isinstance(inner := getattr(env, "shield", None), Shield) and not inner.shadow:
            return True
        env = env.env
    return False


class VectorMasks:
    """Tracks each sub-environment's mask, as per-axis bools [B, choices]."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], actions: DiscreteActions) -> None:
        self._env = env
        self._actions = actions
        self._in_observation = in_observation(env.single_observation_space)
        self._method = mask_method(env)
        self._methods = _sub_methods(env.unwrapped)
        self._any_method = any(self._methods or ())
        self._from_info = np.ones((env.num_envs, sum(actions.sizes)), bool)
        self._in_info = np.zeros(env.num_envs, bool)

    def update(self, infos: Mapping[str, Any], fresh: Array | None = None) -> None:
        """Take in the infos of all rows, or only of those where `fresh` is True."""
        self._in_info[slice(None) if fresh is None else fresh] = False
        if KEY in infos:
            given = infos.get(f"_{KEY}", np.ones(len(self._in_info)))
            present = np.flatnonzero(tensors.moved(given, None))
            masks = np.asarray(tensors.moved(infos[KEY], None))[present]
            self._from_info[present], self._in_info[present] = self._parse(masks), True

    def current(self, observations: Any) -> Array | None:
        """Return each row's mask from the first source that has one, or None if no row has any."""
        count = np.count_nonzero(self._in_info)
        others = None if count == len(self._in_info) else self._from_elsewhere(observations)
        if not count:
            return others
        return np.where(self._in_info[:, None], self._from_info, True if others is None else others)

    def _from_elsewhere(self, observations: Any) -> Array | None:
        if self._in_observation:
            masks = trees.moved(observations[KEY], None)
            return self._parse(np.hstack(masks) if isinstance(masks, tuple) else masks)
        if self._method is not None:
            return self._parse(tensors.moved(self._method(), None))
        if self._methods is None:
            return self._parse(self._env.unwrapped.call(METHOD))  # type: ignore[attr-defined]
        if not self._any_method:
            return None
        free = np.ones(sum(self._actions.sizes), bool)
        return self._parse([free if method is None else method() for method in self._methods])

    def _parse(self, masks: Any) -> Array:
        if isinstance(masks, np.ndarray) and not masks.dtype.hasobject:
            return self._actions.parse_mask(masks, len(masks))
        return np.stack([self._actions.parse_mask(mask, None) for mask in masks])


def _sub_methods(env: Any) -> list[Callable[[], Any] | None] | None:
    """Return each sub-environment's mask method, or None if they all have one out of reach."""
    if isinstance(env, gym.vector.SyncVectorEnv):
        return [mask_method(part) for part in env.envs]
    # Asking outright would make a worker without the method shut down.
    offered = env.call("has_wrapper_attr", METHOD) if hasattr(env, "call") else [False]
    if any(offered) and not all(offered):
        raise ConfigError(
            f"only some sub-environments have {METHOD}(), and workers can only be asked together; "
            "give the method to all, or shield each one inside its worker"
        )
    return None if all(offered) else []
