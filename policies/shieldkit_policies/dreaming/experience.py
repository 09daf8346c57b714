"""The real steps so far, as the log that the next model is fitted to."""

from __future__ import annotations

import os
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, Step, Transitions
from shieldkit.spaces.layout import from_numbered, numbered
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.transitions.log import FIELDS
from shieldkit.transitions.recorder import transitions_of
from shieldkit_plugins.models.dvae.coding import state_size
from shieldkit_plugins.models.dvae.settings import MAX_NUMBERS

#: The log grows no further than this, and so the model is then fitted no more.
MAX_STEPS = 200_000


class Experience:
    """A log that steps are added to, with room for the `needed` steps of watching.

    Attributes:
        fitted: Its length when it was last taken.
    """

    def __init__(
        self, observation_space: gym.Space[Any], action_space: gym.Space[Any], log: Any, needed: int
    ) -> None:
        self._spaces: dict[str, Any] = {
            "observation_space": observation_space,
            "action_space": action_space,
        }
        self._room = min(MAX_STEPS, MAX_NUMBERS // state_size(observation_space))
        if needed > self._room:
            raise ConfigError(
                f"observe_steps is {needed:,}, but a model takes only {self._room:,} such steps"
            )
        self._fresh: list[Step] = []
        self._log: Transitions | None = None
        self.fitted = 0
        if isinstance(log, str | os.PathLike):
            log = Transitions.load(log, **self._spaces)
        if log is not None:
            if not isinstance(log, Transitions):
                raise ConfigError(f"log must be sk.Transitions or their file; got {show(log)}")
            if not np.isfinite(log.rewards).all():
                raise ConfigError("a learner needs the log's rewards; name their column")
            self._log = Transitions(**{key: getattr(log, key) for key in FIELDS}, **self._spaces)

    def __len__(self) -> int:
        return len(self._log or ()) + len(self._fresh)

    def add(self, step: Step) -> None:
        if len(self) < self._room:
            self._fresh.append(step)

    def take(self) -> Transitions:
        """Return the whole log, to be fitted."""
        log, self.fitted = self._joined(), len(self)
        assert log is not None
        return log

    def arrays(self, whole: bool) -> dict[str, Array]:
        arrays = {"fitted": np.array(self.fitted)}
        if whole and (log := self._joined()) is not None:
            for key in FIELDS:
                arrays |= numbered(key, getattr(log, key))
        return arrays

    def restore(self, arrays: dict[str, Array]) -> None:
        self.fitted = int(arrays["fitted"])
        if "actions.0" in arrays:
            fields: dict[str, Any] = {key: arrays[f"{key}.0"] for key in FIELDS}
            for key in ("observations", "next_observations"):
                fields[key] = from_numbered(self._spaces["observation_space"], key, arrays)
            self._log = Transitions(**fields, **self._spaces)

    def _joined(self) -> Transitions | None:
        if self._fresh:
            fresh, self._fresh = transitions_of(self._fresh, **self._spaces), []
            self._log = fresh if self._log is None else self._log + fresh
        return self._log
