"""A trained model as a safe controller."""

from __future__ import annotations

import inspect
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

import shieldkit as sk
from shieldkit.spaces import DiscreteActions, action_set, trees
from shieldkit.spaces.discrete import MAX_JOINT_ACTIONS
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_adapters.sb3.vec_env import from_zero


def guard(
    model: BaseAlgorithm,
    shield: sk.Shield,
    *,
    deterministic: bool = True,
    normalize: VecNormalize | None = None,
) -> ModelGuard:
    """Return `observation -> safe action` for a trained or loaded model.

    Args:
        deterministic: As in the model's `predict`.
        normalize: The `VecNormalize` that the model was trained behind; by default the model's
            own, if it has an environment. The shield sees the observation as it was given.
    """
    if not isinstance(model, BaseAlgorithm) or not isinstance(shield, sk.Shield):
        raise sk.ConfigError(
            "guard needs a Stable-Baselines3 model and a Shield; received "
            f"{show(model)} and {show(shield)}"
        )
    space, first_action = from_zero(shield.action_space)
    if model.action_space not in (space, shield.action_space):
        raise sk.ConfigError(
            f"the model acts in {model.action_space}, and the shield judges {shield.action_space}; "
            "build the shield for the model's own actions"
        )
    if normalize is not None and not isinstance(normalize, VecNormalize):
        raise sk.ConfigError(
            f"normalize must be a VecNormalize; received {show(normalize)}. For a saved one, use "
            "VecNormalize.load(path, venv)"
        )
    normalize = model.get_vec_normalize_env() if normalize is None else normalize
    return ModelGuard(shield, _Predictor(model, first_action, deterministic, normalize))


class ModelGuard(sk.Guard):
    """Made by `guard`. A blocked discrete action gives way to the model's best safe one."""

    controller: _Predictor

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """Return the action to execute. `mask` is the environment's own, if it has one."""
        shield, predictor = self.shield, self.controller
        shield.observe(observation, math.nan, False)
        if not shield.shadow and trees.has_nan(observation):
            # torch would raise inside the policy, before the shield could name it or fall back.
            self.decision = shield.filter(observation, predictor.stand_in, mask=mask)
            return self.decision.action
        options = {}
        if predictor.masked is not None:
            joint = shield.mask(observation, mask=mask).reshape(1, -1)
            options["action_masks"] = predictor.masked.per_axis(joint)[0]
        proposal, values = predictor(observation, **options), predictor.values(observation)
        self.decision = shield.filter(observation, proposal, values=values, mask=mask)
        return self.decision.action


class _Predictor:
    """A model as a controller. It keeps a recurrent policy's memory until `reset`."""

    def __init__(
        self,
        model: BaseAlgorithm,
        first_action: Any,
        deterministic: bool,
        normalize: VecNormalize | None,
    ) -> None:
        self._model, self._deterministic, self._normalize = model, deterministic, normalize
        self._first_action = first_action
        self._memory: Any = None
        actions = action_set(from_zero(model.action_space)[0])
        self.stand_in = actions.value_one(actions.neutral()) + first_action
        takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self.masked = actions if takes_masks and isinstance(actions, DiscreteActions) else None

    def __call__(self, observation: Any, **options: Any) -> Array:
        action, self._memory = self._model.predict(
            self._seen(observation), self._memory, deterministic=self._deterministic, **options
        )
        return np.asarray(action + self._first_action)

    def values(self, observation: Any) -> Array | None:
        """Return the Q-values or logits of discrete actions, if the policy plainly has them."""
        policy, space = self._model.policy, self._model.action_space
        ranks = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and self._memory is None
        if not ranks or not isinstance(policy, DQNPolicy | ActorCriticPolicy):
            return None
        if math.prod(map(int, getattr(space, "nvec", ()))) > MAX_JOINT_ACTIONS:
            return None  # too many to rank, so the projector searches
        with torch.no_grad():
            seen = policy.obs_to_tensor(self._seen(observation))[0]
            if isinstance(policy, DQNPolicy):
                parts = [policy.q_net(seen)]
            elif isinstance(found := policy.get_distribution(seen), CategoricalDistribution):
                parts = [found.distribution.logits]
            elif isinstance(found, MultiCategoricalDistribution):
                parts = [axis.logits for axis in found.distribution]
            else:
                return None
        return torch.cat(parts, dim=1)[0].cpu().numpy()

    def reset(self) -> None:
        self._memory = None

    def _seen(self, observation: Any) -> Any:
        copy = trees.copy(observation)
        return copy if self._normalize is None else self._normalize.normalize_obs(copy)
