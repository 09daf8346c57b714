"""Finding observations with which episodes may start, and leaving the environment as it is."""

from __future__ import annotations

import pickle
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, Context, InvalidInput
from shieldkit.layers import stacks
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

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
    # Nothing that holds a socket, a lock, a file or a process can be copied, as a real plant does.
    with suppress(Exception):
        if (twin := _twin(context.env)).observation_space == layout.space:
            return _resets(twin, context, layout)
    from shieldkit.tracing.tracer import samples  # loads CasADi

    return samples(layout, np.random.default_rng(0), _SAMPLES)


def _twin(env: Any) -> gym.Env[Any, Any]:
    """Return a copy of the bare environment, or of one in a vector, that does not render."""
    bare = stacks(env)[0][-1]
    if isinstance(bare, gym.vector.VectorEnv):
        spec: Any = bare.spec
        options = {name: value for name, value in spec.kwargs.items() if name not in _FOR_VECTORS}
        bare = gym.make(spec.id, **options).unwrapped
    twin: gym.Env[Any, Any] = pickle.loads(cloudpickle.dumps(bare))
    twin.render_mode = None
    return twin


def _resets(env: gym.Env[Any, Any], context: Context, layout: Layout) -> Array:
    """Reset it many times, but only three unless its seed alone decides where it starts."""

    def start(seed: int) -> Array:
        return layout.flatten_one(context.observations.one(env.reset(seed=seed)[0])).copy()

    starts = [start(0), start(0), start(1)]
    if (starts[0] == starts[1]).all() and (starts[0] != starts[2]).any():
        starts[1:2] = map(start, range(2, _RESETS))
    return np.array(starts)
