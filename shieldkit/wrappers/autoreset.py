"""Reading a vector environment's results, whichever way it resets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shieldkit.errors import ConfigError
from shieldkit.spaces import Observations, tensors, trees
from shieldkit.spaces.trees import Array


def before_reset(validator: Observations, observations: Any, final_obs: Any, done: Array) -> Any:
    """Under same-step autoreset, return a copy of the batch with the last observations put back."""
    reached = trees.copy(observations)
    listed = isinstance(final_obs, np.ndarray | list)
    for row in np.flatnonzero(done).tolist():
        last = validator.one(final_obs[row] if listed else trees.row(final_obs, row))
        parts = trees.leaves(validator.lift(last))
        for leaf, part in zip(trees.leaves(reached), parts, strict=True):
            leaf[row] = part[0]
    return reached


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Return when the environment resets a sub-environment whose episode has ended."""
    # Instances may share one metadata dict, so the attribute is the better witness.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ConfigError(
            "the vector environment does not say when it resets, so the shield cannot tell which "
            "actions it executes; set its metadata['autoreset_mode']"
        )
    return AutoresetMode(mode)


def row_info(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Return one sub-environment's info out of a vector environment's."""
    info = {}
    for key, value in infos.items():
        is_mask = key.startswith("_") and key[1:] in infos
        if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][row]):
            continue
        if isinstance(value, Mapping):
            info[key] = row_info(value, row)
        else:
            info[key] = value[row] if tensors.is_tensor(value) or np.ndim(value) else value
    return info
