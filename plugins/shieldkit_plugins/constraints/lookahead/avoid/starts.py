"""Finding observations with which episodes may start, and leaving the environment as it is."""

from __future__ import annotations

import pickle
from contextlib import suppress
from typing import Any, cast

import cloudpickle
import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, Context, InvalidInput
from shieldkit.layers import stacks
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.unplugged import unplugged

_RESETS, _SAMPLES = 32, 512
_FOR_VECTORS = {"num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}


def start_states(given: Any, context: Context, layout: Layout, label: str) -> Array:
    """Return flat observations: those given, or from resets, or else from all over the space.

    Args:
        given: A batch of observations, an environment that may be reset, or None.
    """
    try:
        if isinstance(given, gym.Env):
            return _resets(given, context, layout)
        if given is not None:
            if not (size := context.observations.batch_size(given, True)):
                raise InvalidInput(f"received {show(given)}")
            return layout.flatten(context.observations.many(given, size))
    except InvalidInput as error:
        raise ConfigError(f"{label}: starts must be a batch of observations: {error}") from None
    # A real plant holds a connection, which cannot be copied, or makes one, which is stopped.
    with suppress(Exception):
        pickled = cloudpickle.dumps(_bare(context.env))
        return unplugged(lambda: _resets(_twin(pickled, layout), context, layout))
    from shieldkit.tracing.tracer import samples  # loads CasADi

    return samples(layout, np.random.default_rng(0), _SAMPLES)


def _bare(env: Any) -> gym.Env[Any, Any]:
    """Return the bare environment, or one like those in a vector."""
    bare: Any = stacks(env)[0][-1]
    if isinstance(bare, gym.vector.VectorEnv):
        spec: Any = bare.spec
        options = {name: value for name, value in spec.kwargs.items() if name not in _FOR_VECTORS}
        return unplugged(lambda: gym.make(spec.id, **options).unwrapped)
    return cast(gym.Env[Any, Any], bare)


def _twin(pickled: bytes, layout: Layout) -> gym.Env[Any, Any]:
    twin: gym.Env[Any, Any] = pickle.loads(pickled)
    twin.render_mode = None
    if twin.observation_space != layout.space:
        raise InvalidInput("a wrapper changes its observations")
    return twin


def _resets(env: gym.Env[Any, Any], context: Context, layout: Layout) -> Array:
    """Reset it many times, but only three unless its seed alone decides where it starts."""

    def start(seed: int) -> Array:
        return layout.flatten_one(context.observations.one(env.reset(seed=seed)[0])).copy()

    starts = [start(0), start(0), start(1)]
    if (starts[0] == starts[1]).all() and (starts[0] != starts[2]).any():
        starts[1:2] = map(start, range(2, _RESETS))
    return np.array(starts)
