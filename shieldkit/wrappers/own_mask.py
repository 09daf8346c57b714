"""An environment's own action mask: in its info, its observation, a method or an inner shield."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.layers import bare, have, layers, sub_environments, worker_call
from shieldkit.spaces import Actions, tensors, trees
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.vector_results import Infos, column

KEY = "action_mask"
METHOD = "action_masks"
#: The method by which a live shield's wrapper is known.
ENFORCED = "enforced_masks"

_Method = Callable[[], Any] | None


def in_observation(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Dict) and KEY in space.spaces


def mask_method(env: Any, name: str) -> _Method:
    """Return the outermost method of that name. A layer hides those beneath by setting it None."""
    for layer in layers(env):
        method = getattr(layer, name, False)
        in_shadow = getattr(getattr(layer, "shield", None), "shadow", False)
        if method is None or (callable(method) and not in_shadow):
            return method
    return None


class VectorMasks:
    """Tracks each sub-environment's mask, as per-axis bools [B, choices]."""

    def __init__(self, env: Any, actions: Actions, inner_shields: bool) -> None:
        self._actions = actions
        self._in_observation = in_observation(env.single_observation_space)
        self._method = _rows_method(env, METHOD)
        self._enforced = _rows_method(env, ENFORCED) if inner_shields else None
        self._from_info = np.ones((env.num_envs, sum(actions.sizes)), bool)
        self._in_info = np.zeros(env.num_envs, bool)
        self._informed = 0  # how many rows have a mask in their info

    def update(self, infos: Infos, fresh: Array | None = None) -> None:
        """Take in the infos of all rows, or only of those where `fresh` is True."""
        masks, rows = column(infos, KEY)
        if masks is None and not self._informed:
            return
        self._in_info[slice(None) if fresh is None else fresh] = False
        if isinstance(masks, Mapping):
            self._from_info[rows], self._in_info[rows] = self._parse(masks)[rows], True
        elif masks is not None:
            masks = np.asarray(tensors.moved(masks, None))[rows]
            self._from_info[rows], self._in_info[rows] = self._parse(masks), True
        self._informed = int(np.count_nonzero(self._in_info))

    def has_any(self) -> bool:
        return bool(self._in_observation or self._method or self._enforced or self._informed)

    def current(self, observations: Any) -> Array | None:
        """Return each row's mask from the first source that has one, and from any inner shield."""
        masks = None if self._informed == len(self._in_info) else self._from_elsewhere(observations)
        if self._informed:
            masks = np.where(
                self._in_info[:, None], self._from_info, True if masks is None else masks
            )
        if self._enforced is not None:
            masks = self._parse(self._enforced()) & (True if masks is None else masks)
        return masks

    def _from_elsewhere(self, observations: Any) -> Array | None:
        if self._in_observation:
            masks = trees.moved(observations[KEY], None)
            return self._parse(np.hstack(masks) if isinstance(masks, tuple) else masks)
        return None if self._method is None else self._parse(self._method())

    def _parse(self, masks: Any) -> Array:
        masks = tensors.moved(masks, None)
        if isinstance(masks, Mapping):  # a column for each part of a `Dict` action
            return self._actions.parse_mask(masks, len(self._in_info))
        if isinstance(masks, np.ndarray) and not masks.dtype.hasobject:
            return self._actions.parse_mask(masks, len(masks))
        parsed = np.ones((len(masks), self._from_info.shape[1]), bool)
        for row, mask in enumerate(masks):
            if mask is not None:
                parsed[row] = self._actions.parse_mask(mask, None)
        return parsed


def _rows_method(env: Any, name: str) -> _Method:
    """Return a function that gives a mask for each row, or None for a row that has no method."""
    if whole := mask_method(env, name):
        return whole
    if any(methods := [mask_method(part, name) for part in sub_environments(env)]):
        return partial(_call_each, methods)
    if (call := worker_call(bare(env))) is None or not any(offered := have(bare(env), name)):
        return None
    if not all(offered):
        raise ConfigError(
            f"only some sub-environments have {METHOD}(), and workers can only be asked together; "
            "give the method to all, or shield each one inside its worker"
        )
    return partial(call, name)


def _call_each(methods: list[_Method]) -> list[Any]:
    return [method and method() for method in methods]
