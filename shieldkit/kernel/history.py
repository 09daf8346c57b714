"""The latest executed steps, from which a constraint that joins a running shield gets its state."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.constraint import Context
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array

#: The most numbers that are kept, over all environments.
MAX_NUMBERS = 2**21


class History:
    """One ring for all environments. An entry is the environment, the observation and the action.

    Nothing marks an episode's start, since the clock says how many steps it has had.
    """

    def __init__(self, spaces: Context, steps: int) -> None:
        self.steps = steps
        self.observed = Layout(spaces.observations.space, "history")
        self._split = 1 + self.observed.size
        self._ring: Array = np.zeros((0, self._split + Layout(spaces.actions.space).size))
        self._written = 0

    def add(self, inputs: Case | Batch, action: Any) -> None:
        ring, split, at = self._ring, self._split, self._written
        if type(inputs) is Case:
            entry, flat = ring[at % len(ring)], inputs.flat_observation
            entry[0] = inputs.row
            entry[1:split] = self.observed.flatten_one(inputs.observation) if flat is None else flat
            entry[split:] = action.ravel() if type(action) is np.ndarray else action
        else:
            assert isinstance(inputs, Batch)
            observations = self.observed.flatten(inputs.observed(None))
            actions = action.reshape(len(action), ring.shape[1] - split)
            entries = np.concatenate([inputs.row[:, None], observations, actions], 1)[-len(ring) :]
            at, fitting = at % len(ring), len(ring) - at % len(ring)
            ring[at : at + len(entries)] = entries[:fitting]
            ring[: max(len(entries) - fitting, 0)] = entries[fitting:]
            self._written += len(entries) - 1
        self._written += 1

    def entries(self) -> Array:
        """Return a copy of what is kept, oldest first."""
        ring, at = self._ring, self._written
        return ring[:at].copy() if at <= len(ring) else np.roll(ring, -at, axis=0)

    def grow(self, environments: int) -> None:
        size = max(1, min(self.steps * environments, MAX_NUMBERS // self._ring.shape[1]))
        if size > len(self._ring):
            self.fill(self.entries(), size)

    def fill(self, entries: Array, size: int | None = None) -> None:
        """Keep the last of these entries, and no others."""
        ring = np.zeros((size or len(self._ring), self._ring.shape[1]))
        entries = entries[-len(ring) :]
        ring[: len(entries)] = entries
        self._ring, self._written = ring, len(entries)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_ring": state["_ring"].copy()}  # writable again
