"""An environment's own action mask: in its info, its observation, or a method."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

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


class VectorMasks:
    """Tracks each sub-environment's mask, as per-axis bools [B, choices]."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], actions: DiscreteActions) -> None:
        self._env = env
        self._actions = actions
        self._in_observation = in_observation(env.single_observation_space)
        self._method = mask_method(env)
        # Asking outright would make an async worker without the method shut down.
        call = getattr(env.unwrapped, "call", None)
        self._by_call = call is not None and all(call("has_wrapper_attr", METHOD))
        self._from_info: Array | None = None

    def update(self, infos: Mapping[str, Any], fresh: Array | None = None) -> None:
        """Take in the infos of all rows, or only of those where `fresh` is True."""
        size = self._env.num_envs
        if KEY not in infos and (fresh is None or self._from_info is None):
            self._from_info = None
            return
        masks = np.ones((size, sum(self._actions.sizes)), bool)
        if KEY in infos:
            present = np.flatnonzero(tensors.moved(infos.get(f"_{KEY}", np.ones(size)), None))
            masks[present] = self._parse(np.asarray(tensors.moved(infos[KEY], None))[present])
        if fresh is not None and self._from_info is not None:
            masks[~fresh] = self._from_info[~fresh]
        self._from_info = masks

    def current(self, observations: Any) -> Array | None:
        if self._from_info is not None:
            return self._from_info
        if self._in_observation:
            masks = trees.moved(observations[KEY], None)
            return self._parse(np.hstack(masks) if isinstance(masks, tuple) else masks)
        if self._method is not None:
            return self._parse(tensors.moved(self._method(), None))
        if self._by_call:
            return self._parse(self._env.unwrapped.call(METHOD))  # type: ignore[attr-defined]
        return None

    def _parse(self, masks: Any) -> Array:
        if isinstance(masks, np.ndarray) and not masks.dtype.hasobject:
            return self._actions.parse_mask(masks, len(masks))
        return np.stack([self._actions.parse_mask(mask, None) for mask in masks])
