"""Making the environment that a user names."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from shieldkit.errors import ConfigError


def make_env(name: str, options: Mapping[str, Any] | None = None, num_envs: int = 1) -> Any:
    """Return an environment, or a vector of several. `options` go to `gym.make`.

    `name` is a Gymnasium id, `module:id` for one that a module registers, or `module:attribute`
    for a class or a function. The module may lie in the current folder.
    """
    try:
        if num_envs > 1:
            return gym.make_vec(_spec(name), num_envs, **options or {})
        return gym.make(_spec(name), **options or {})
    except Exception as error:
        own = isinstance(error, gym.error.NameNotFound) and ":" not in name
        hint = " Write one of your own as module:id or module:Class." if own else ""
        raise ConfigError(f"cannot make the environment {name!r}: {error}{hint}") from error


def _spec(name: str) -> str | EnvSpec:
    module_name, colon, rest = name.partition(":")
    if not colon:
        return name
    # For good, since Gymnasium imports entry points later; and last, so that it hides nothing.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    maker = getattr(import_module(module_name.removesuffix(".py")), rest, None)
    return EnvSpec(rest, maker) if callable(maker) else rest
