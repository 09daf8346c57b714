"""Finding observations with which episodes may start, without touching a real plant."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, Context, InvalidInput
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array

_RESETS, _SAMPLES = 32, 512
# Environments of these packages are simulators. Any other may be wired to something real.
_SIMULATORS = ("gymnasium.envs.", "shieldkit.envs")


def start_states(given: Any, context: Context, layout: Layout, label: str) -> Array:
    """Return flat observations: those given, or from resets, or else from all over the space.

    Args:
        given: A batch of observations, an environment that may be reset, or None.
    """
    try:
        if isinstance(given, gym.Env):
            return _resets(given, context, layout)
        if given is not None:
            size = context.observations.batch_size(given, True)
            assert size is not None
            return layout.flatten(context.observations.many(given, size))
    except InvalidInput as error:
        raise ConfigError(f"{label}: starts must be a batch of observations: {error}") from None
    bare = getattr(context.env, "unwrapped", None)
    spec = getattr(getattr(bare, "envs", [bare])[0], "spec", None)
    if str(getattr(spec, "entry_point", None)).startswith(_SIMULATORS):
        assert spec is not None
        options = {name: value for name, value in spec.kwargs.items() if name not in _NOT_PASSED}
        with gym.make(spec.id, **options) as twin:
            if twin.observation_space == layout.space:
                return _resets(twin, context, layout)
    from shieldkit.tracing.tracer import samples  # loads CasADi

    return samples(layout, np.random.default_rng(0), _SAMPLES)


_NOT_PASSED = {"render_mode", "num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}


def _resets(env: gym.Env[Any, Any], context: Context, layout: Layout) -> Array:
    seen = (context.observations.one(env.reset(seed=seed)[0]) for seed in range(_RESETS))
    return np.array([layout.flatten_one(observation).copy() for observation in seen])
