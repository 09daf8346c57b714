"""Which logs a DVAE can be fitted to, and how one is divided."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit import InvalidInput, Transitions
from shieldkit.option_checks import require_whole
from shieldkit.spaces import action_set
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae import settings as limits
from shieldkit_plugins.models.dvae.coding import state_size
from shieldkit_plugins.models.fitting.conformal import HELD_OUT_SHARE
from shieldkit_plugins.models.fitting.split import split_episodes

_VALIDATION_SHARE = 0.1
# A log with fewer episodes than this has them cut into stretches, to be held out.
_EPISODES, _STRETCH = 8, 125
# About this many steps are held out at the most.
_KEPT_STEPS, _KEPT_NUMBERS = 10_000, 2**22


def split_log(log: Transitions, seed: int) -> tuple[Array, Array, Array]:
    """Return the rows that train, those that say when to stop, and those that calibrate."""
    most = min(_KEPT_STEPS, max(100, _KEPT_NUMBERS // state_size(log.observation_space)))
    size = min(int(len(log) * HELD_OUT_SHARE), most)
    stretch = min(len(log) // _EPISODES, most // 2)
    if log.episode_count < _EPISODES:
        stretch = min(len(log) // 20, _STRETCH)
    rest, held = split_episodes(log.episodes, size, seed, stretch)
    validating = min(int(len(log) * _VALIDATION_SHARE), most)
    train, validation = split_episodes(log.episodes[rest], validating, seed, stretch)
    return rest[train], rest[validation], held


def labelled(parts: tuple[Array, ...], size: int) -> tuple[Array, Array]:
    """Return the parts' rows in order, and each one's part. A vast log gives only its first."""
    parts = tuple(rows[: max(100, _KEPT_NUMBERS // size)] for rows in parts)
    rows, labels = np.concatenate(parts), np.repeat(range(len(parts)), list(map(len, parts)))
    return np.sort(rows), labels[np.argsort(rows)]


def require_fittable(log: Any, seed: Any) -> None:
    if not isinstance(log, Transitions):
        raise InvalidInput(f"DVAE.fit needs sk.Transitions, as from sk.record; got {show(log)}")
    require_whole("DVAE.fit: seed", seed, 0)
    if len(log) < limits.MIN_STEPS:
        raise InvalidInput(f"a DVAE needs {limits.MIN_STEPS} steps or more; this is {log}")
    size, actions = state_size(log.observation_space), action_set(log.action_space)
    if size > limits.MAX_STATE or size * len(log) > limits.MAX_NUMBERS:
        raise InvalidInput(
            f"a DVAE takes up to {limits.MAX_STATE:,} numbers an observation, and "
            f"{limits.MAX_NUMBERS:,} a log; this has {size:,} in each of {len(log):,} steps"
        )
    if sum(actions.sizes) > limits.MAX_CHOICES:
        raise InvalidInput(
            f"a DVAE takes up to {limits.MAX_CHOICES:,} discrete choices; {actions.space} has more"
        )
