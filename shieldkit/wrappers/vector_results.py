"""Reading a vector environment's results, whichever way it resets and lays out its infos."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from shieldkit.errors import ConfigError
from shieldkit.spaces import Observations, tensors, trees
from shieldkit.spaces.trees import Array

#: One dict of columns, as in Gymnasium, or a dict for each row.
Infos = Mapping[str, Any] | Sequence[Mapping[str, Any]]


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
    # Instances may share one metadata dict, so the attribute is the better guide.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ConfigError(
            "the vector environment does not say when it resets, so the shield cannot tell which "
            "actions it executes; set its metadata['autoreset_mode']"
        )
    return AutoresetMode(mode)


def resets_again(env: VectorEnv[Any, Any, Any]) -> bool:
    """Return whether `reset` leaves an autoreset pending, so that the next action is discarded.

    The workers of Gymnasium 1.2 to 1.4 clear that flag only if they use shared memory.
    """
    return isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory


def is_columns(infos: Infos) -> TypeGuard[Mapping[str, Any]]:
    """Return whether the infos are one dict. Asking for a `Mapping` is slow, so comes last."""
    return type(infos) is dict or (type(infos) is not list and isinstance(infos, Mapping))


def column(infos: Infos, key: str) -> tuple[Any, Any]:
    """Return a key's value in each row, or None if no row has one, and the rows that have it."""
    if is_columns(infos):
        given = infos.get(f"_{key}") if key in infos else None
        rows = slice(None) if given is None else np.flatnonzero(tensors.moved(given, None))
        return infos.get(key), rows
    each: Any = infos
    listed = [row for row, info in enumerate(each) if key in info]
    return np.fromiter((info.get(key) for info in each), object) if listed else None, listed


def step_infos(infos: Infos, size: int) -> list[Mapping[str, Any]]:
    """Return the info of each row's step, which a same-step reset files apart."""
    each: Any = _row_infos(infos, size) if is_columns(infos) else infos
    return [info if (final := info.get("final_info")) is None else final for info in each]


def _row_infos(infos: Mapping[str, Any], size: int) -> list[dict[str, Any]]:
    each: list[dict[str, Any]] = [{} for _ in range(size)]
    for key, value in infos.items():
        if key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(value, Mapping):
            value = _row_infos(value, size)
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        if shape[:1] != (size,):  # it is about all the rows
            value = [value] * size
        given = infos.get(f"_{key}")
        for row in range(size) if given is None else np.flatnonzero(tensors.moved(given, None)):
            each[row][key] = value[row]
    return each
