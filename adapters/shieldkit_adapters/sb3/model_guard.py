"""A trained model as a safe controller."""

from __future__ import annotations

import inspect
import math
from contextlib import nullcontext
from threading import get_ident
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

import shieldkit as sk
from shieldkit.spaces import DiscreteActions, action_set, trees
from shieldkit.spaces.discrete import MAX_JOINT_ACTIONS
from shieldkit.spaces.numbers import show
from shieldkit.spaces.tensors import moved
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

    A blocked discrete action gives way to the best safe one, by the model's Q-values or logits.
    MaskablePPO gets its mask, and a recurrent policy keeps its memory. An observation with NaN
    never reaches the model: the shield raises `NotANumber` or takes the fallback.

    Args:
        model: The model.
        shield: A shield for the model's own action space.
        deterministic: As in the model's `predict`.
        normalize: The `VecNormalize` that the model was trained behind, which a saved model does
            not include. Give raw observations, and only the model sees them normalised. If you
            forget it, a loaded on-policy model is refused, but an off-policy one cannot tell.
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
    # A saved model keeps its last raw observation. On-policy, only a VecNormalize gives it one.
    on_policy = isinstance(model, OnPolicyAlgorithm)
    if normalize is None and on_policy and model._last_original_obs is not None:
        raise sk.ConfigError(
            "the model was trained behind a VecNormalize, which is not saved with it; pass "
            "normalize=VecNormalize.load(path, venv)"
        )
    return ModelGuard(shield, _Predictor(model, first_action, deterministic, normalize))


class ModelGuard(sk.Guard):
    """The controller that `guard` returns. Call its `reset()` when an episode starts."""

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
        proposal, values = predictor(observation, **options)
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
        listed = isinstance(actions.space, spaces.Discrete | spaces.MultiDiscrete)
        # With more joint actions than can be ranked, the projector searches.
        ranked = listed and math.prod(actions.sizes) <= MAX_JOINT_ACTIONS
        self._choices = sum(actions.sizes) if ranked else 0

    def __call__(self, observation: Any, **options: Any) -> tuple[Array, Array | None]:
        """Return the proposal, and the Q-values or logits that the same pass computed, if any."""
        model, seen, head = self._model, self._seen(observation), self._head()
        outputs: dict[int, torch.Tensor] = {}  # by thread, since others may share the model

        def keep(module: Any, inputs: Any, output: torch.Tensor) -> None:
            outputs[get_ident()] = output

        with nullcontext() if head is None else head.register_forward_hook(keep):
            action, self._memory = model.predict(
                seen, self._memory, deterministic=self._deterministic, **options
            )
            if isinstance(model.policy, DQNPolicy) and get_ident() not in outputs:  # it explored
                model.policy.predict(seen)
        output = outputs.get(get_ident())
        fits = isinstance(output, torch.Tensor) and output.shape == (1, self._choices)
        return np.asarray(action + self._first_action), moved(output, None)[0] if fits else None

    def reset(self) -> None:
        self._memory = None

    def _seen(self, observation: Any) -> Any:
        copy = trees.copy(observation)
        return copy if self._normalize is None else self._normalize.normalize_obs(copy)

    def _head(self) -> Any:
        """Return the layer that gives a number for each choice, if the policy has one."""
        name = "q_net" if isinstance(self._model.policy, DQNPolicy) else "action_net"
        return getattr(self._model.policy, name, None) if self._choices else None
