"""Where a shield stands in each environment: all that a decision or an outcome can change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shieldkit.errors import InvalidInput, ShieldError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.clock import Clock
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


@dataclass(slots=True)
class Awaited:
    """A committed decision whose outcome has not come. `live` omits the rows reset since."""

    inputs: Case | Batch
    action: Any
    live: Index = None


class Standing:
    """Each environment's clock, constraint states, doubt and awaited outcome.

    Attributes:
        doubts: By environment, why nothing can be verified there until it is reset.
        awaited: Single decisions by environment, or one batch under None.
        width: The size of the calls so far that did not name their rows, if there is state.
    """

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        self.clock = Clock(seed)
        self.doubts: dict[int, ShieldError] = {}
        self.awaited: dict[int | None, Awaited] = {}
        self.width: int | None = None
        self._initial = {c.name: c.initial for c in blueprint.constraints if c.initial is not None}
        self._states = {name: initial[None].copy() for name, initial in self._initial.items()}

    def locate(self, inputs: Case | Batch) -> int | None:
        """Give the inputs their rows, states and clock. Return their size, unless they name their rows."""
        width = None
        if inputs.row is not None:
            self.grow(
                1 + (inputs.row if isinstance(inputs, Case) else int(inputs.row.max(initial=0)))
            )
        elif isinstance(inputs, Case):
            width, inputs.row = 1, 0
        else:
            width, inputs.row = len(inputs), np.arange(len(inputs))
        if self._states and width is not None and self.width not in (None, width):
            raise InvalidInput(
                f"constraint {next(iter(self._states))!r} keeps state for {self.width} "
                f"environment(s), but this call has {width}; name them with rows=, or call reset() "
                "first"
            )
        if width and width > self.clock.size:
            self.grow(width)
        inputs.clock = self.clock
        if self._states:
            inputs.states = self.states_of(inputs.row)
        return width

    def states_of(self, rows: int | Array) -> dict[str, Array]:
        if not self._states:
            return {}
        index = [rows] if isinstance(rows, int) else rows
        return {name: states.take(index, axis=0) for name, states in self._states.items()}

    def doubts_about(self, rows: int | Array) -> dict[int, ShieldError]:
        """Return the doubts about these environments, by their position."""
        listed = enumerate(np.ravel(rows).tolist())
        return {at: self.doubts[row] for at, row in listed if row in self.doubts}

    def update(
        self, rows: int | Array, states: dict[str, Array], doubts: Mapping[int, ShieldError]
    ) -> None:
        """Adopt these environments' new states, and doubts that are given by position."""
        for at, error in doubts.items():
            self.doubts.setdefault(np.ravel(rows).item(at), error)
        for name, state in states.items():
            self._states[name][rows] = state[0] if isinstance(rows, int) else state

    def await_outcome(self, inputs: Case | Batch, action: Any) -> None:
        if isinstance(inputs, Batch) or None in self.awaited:
            self.awaited.clear()
        key = inputs.row if isinstance(inputs, Case) else None
        self.awaited[key] = Awaited(inputs, trees.copy(action))

    def awaited_key(self, row: int | None) -> int | None:
        if row is None and len(self.awaited) > 1:
            raise InvalidInput(
                f"environments {list(self.awaited)} await an outcome; pick one with row="
            )
        return next(iter(self.awaited), None) if row is None else row

    def reset(self, rows: Array | None, seed: int | None) -> None:
        """Begin new episodes in these environments, or in all of them."""
        for name, initial in self._initial.items():
            self._states[name][slice(None) if rows is None else rows] = initial
        self.clock.reset(rows, seed)
        if rows is None:
            self.doubts, self.awaited, self.width = {}, {}, None
            return
        for row in rows.tolist() if self.doubts or self.awaited else ():
            self.doubts.pop(row, None)
            self.awaited.pop(row, None)
        if batch := self.awaited.get(None):
            live = np.flatnonzero(~np.isin(batch.inputs.row, rows))
            batch.live = live if batch.live is None else np.intersect1d(batch.live, live)

    def grow(self, size: int) -> None:
        """Make room for environments `0 .. size - 1`."""
        self.clock.grow(size)
        for name, states in self._states.items():
            if spare := len(self.clock.ticks) - len(states):
                fresh = np.repeat(self._initial[name][None], spare, axis=0)
                self._states[name] = np.concatenate([states, fresh])
