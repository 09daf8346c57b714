"""Asking the user's predicate which transitions are unsafe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shieldkit import ConfigError, UnsafeSetup
from shieldkit.errors import blame
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.table import TransitionTable

_CHUNK = 2**16  # transitions that are held as Python objects at once


@dataclass(frozen=True)
class Danger:
    """`predicate(state, action, next_state, reward)`, over single values or over arrays."""

    predicate: Callable[[Any, Any, Any, Any], Any]
    batched: bool

    def label(self, table: TransitionTable) -> Array:
        """Return which of the table's transitions are unsafe. Raises if none is."""
        owners = table.owners()
        unsafe = np.empty(len(table), bool)
        for start in range(0, len(table), _CHUNK):
            part = slice(start, start + _CHUNK)
            state, action = table.unpair(owners[part].astype(np.int64))
            reward = table.reward[part].copy()
            unsafe[part] = self.ask(state, action, table.next_states(part), reward)
        if not unsafe.any():
            raise UnsafeSetup(
                f"`unsafe` matches none of the table's {len(table):,} transitions, so the shield "
                "would protect nothing. It is called as unsafe(state, action, next_state, reward), "
                f"with rewards from {table.reward.min():g} to {table.reward.max():g}; a fall that "
                "returns to the start shows only in its reward"
            )
        return unsafe

    def ask(self, *columns: Array) -> Array:
        """Return the predicate's verdicts on columns of state, action, next state and reward."""
        try:
            if self.batched:
                answers = self.predicate(*columns)
            else:
                # A view yields Python numbers one at a time, which is quicker than `tolist`.
                answers = list(map(self.predicate, *(column.data for column in columns)))
            verdicts = np.asarray(answers)
        except Exception as error:
            raise blame("the predicate `unsafe`", error)  # noqa: B904 (`blame` sets the cause)
        if verdicts.dtype != bool or verdicts.shape != columns[0].shape:
            if not self.batched:
                answers = next(a for a in answers if np.shape(a) or np.asarray(a).dtype != bool)
            raise ConfigError(
                f"`unsafe` returned {show(answers)}; it must give True (unsafe) or False for each "
                "transition"
            )
        return verdicts
