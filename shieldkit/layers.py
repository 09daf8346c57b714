"""The one walk down an environment's wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym


def layers(env: Any) -> Iterator[Any]:
    """Yield `env` and then each thing that it wraps, down to the bare environment."""
    yield env
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield (env := env.env)
