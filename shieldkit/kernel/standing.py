"""Where a shield stands in each environment: all that a decision or an outcome can change."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit.errors import InvalidInput, ShieldError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.clock import Clock
from shieldkit.kernel.history import History
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

#: A committed decision whose outcome has not come: its inputs, its action, and for a batch the
#: positions of the rows that have not been reset since.
Awaited = tuple[Case | Batch, Any, Index]

_CALLS = itertools.count(1)
_ONE = np.ones((), np.uint64)


class Standing:
    """Each environment's clock, constraint states, doubt and awaited outcome.

    Attributes:
        doubts: By environment, why nothing can be verified there until it is reset.
        awaited: Single decisions by environment, or one batch under None.
        width: The size of the calls so far that did not name their rows, if there is state.
        history: The latest steps, if they are kept for constraints that may join later.
    """

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        self.clock = Clock(seed)
        self.doubts: dict[int, ShieldError] = {}
        self.awaited: dict[int | None, Awaited] = {}
        self.width: int | None = None
        self.history: History | None = None
        self._observed = any(constraint.observe for constraint in blueprint.constraints)
        self._initial = {c.name: c.initial for c in blueprint.constraints if c.initial is not None}
        self._states = {name: initial[None].copy() for name, initial in self._initial.items()}
        self._borrowed = {
            c.name: c for c in blueprint.constraints if c.borrows or c.reads_environment
        }
        self._windows = {}
        for c in blueprint.constraints:
            if c.windows:
                from shieldkit.kernel.windows import Windows  # loads numba

                self._windows[c.name] = Windows(c.windows, c.initial, c.form.label)

    def under(self, blueprint: Blueprint, recalled: Mapping[str, Standing]) -> Standing:
        """Return the same standing for other constraints, with each state taken by its name."""
        new = Standing(blueprint, self.clock.seed)
        new.clock, new.doubts, new.width = self.clock, self.doubts, self.width
        new.awaited, new.history = self.awaited if new._observed else {}, self.history
        for name in (name for name, states in new._states.items() if states.size):
            source = recalled.get(name, self)
            new._states[name] = source._states[name]
            if name in new._windows:
                new._windows[name] = source._windows[name]
        new.grow(self.clock.size)
        return new

    def keep_history(self, wanted: History | None) -> None:
        """Keep at least as many steps as this empty history would, from now on."""
        if wanted is not None:
            self.history = self.history or wanted
            self.history.steps = max(self.history.steps, wanted.steps)
            self.history.grow(len(self.clock.ticks))

    def arrays_of(self, name: str) -> dict[str, Array]:
        """Return the arrays themselves that hold a constraint's state, by environment."""
        windows = {"windows": self._windows[name].memory} if name in self._windows else {}
        return {"state": self._states[name], **windows} if name in self._states else {}

    def locate(self, inputs: Case | Batch) -> int | None:
        """Give the inputs their rows, states and clock. Return their size, if rows are unnamed."""
        width = None
        if inputs.row is None:
            width, inputs.row = (
                (1, 0) if type(inputs) is Case else (inputs.size, np.arange(inputs.size))
            )
            if width != self.width:
                self._admit(width)
        else:
            self.make_room(inputs.row)
        inputs.clock = self.clock
        if self._states:
            row, states = inputs.row, {}
            for name, every in self._states.items():
                states[name] = (
                    every[row : row + 1].copy() if type(row) is int else every.take(row, 0)
                )
            if self._borrowed:
                states |= {name: self._lent(name, states, row) for name in self._borrowed}
            inputs.states = states
        return width

    def doubts_about(self, rows: int | Array) -> dict[int, ShieldError]:
        """Return the doubts about these environments, by their position."""
        listed = enumerate(np.ravel(rows).tolist())
        return {at: self.doubts[row] for at, row in listed if row in self.doubts}

    def slide(self, rows: int | Array, states: dict[str, Array]) -> None:
        """Move these environments' windows on by a step, which completes the committed states."""
        for name, windows in self._windows.items():
            if name in states:
                windows.slide(rows, states[name])

    def update(
        self, rows: int | Array, states: dict[str, Array], doubts: Mapping[int, ShieldError]
    ) -> None:
        """Adopt these environments' new states, and doubts that are given by position."""
        for at, error in doubts.items():
            self.doubts.setdefault(np.ravel(rows).item(at), error)
        for name, state in states.items():
            if name in self._borrowed:
                state = state[:, : len(self._initial[name])]
            self._states[name][rows] = state[0] if type(rows) is int else state

    def advance(self, inputs: Case | Batch, action: Any, width: int | None) -> None:
        """Count an executed action on the clock, and await its outcome if anyone observes."""
        if type(inputs) is Case:
            self.clock.tick[key := inputs.row] += 1
        else:
            self.clock.ticks[inputs.row if width is None else slice(width)] += _ONE
            key = None
        if self._observed:
            if key is None or None in self.awaited:
                self.awaited.clear()
            self.awaited[key] = inputs, action if type(action) is int else trees.copy(action), None
        if self.history is not None:
            self.history.add(inputs, action)
        self.width = width or self.width

    def take_outcome(self, row: int | None, after: Any, reward: Any, done: Any) -> tuple[Any, Any]:
        """Stop awaiting a decision. Return its inputs and the fields of its `Outcome`, or Nones."""
        awaited = self.awaited
        if row is None and awaited:
            if len(awaited) > 1:
                raise InvalidInput(
                    f"environments {list(awaited)} await an outcome; pick one with row="
                )
            (row,) = awaited
        elif None in awaited:  # the rows of a batch may hear of their outcomes one by one
            batch, actions, live = awaited.pop(None)
            live = np.arange(batch.size) if live is None else live
            cases = batch.as_batch().cases(live)
            for case, action in zip(cases, trees.rows(actions[live]), strict=True):
                awaited[case.row] = case, action, None
        if row not in awaited:
            return None, None
        inputs, action, live = awaited[row]
        outcome = inputs.outcome(action, after, reward, done)
        del awaited[row]
        if live is None:
            return inputs, outcome
        return inputs.as_batch().part(live), trees.take(outcome, live)

    def reset(self, rows: Array | None, seed: int | None) -> None:
        """Begin new episodes in these environments, or in all of them."""
        for name, initial in self._initial.items():
            self._states[name][slice(None) if rows is None else rows] = initial
        for windows in self._windows.values():
            windows.reset(rows)
        self.clock.reset(rows, seed)
        if rows is None:
            self.doubts, self.awaited, self.width = {}, {}, None
            return
        for row in rows.tolist() if self.doubts or self.awaited else ():
            self.doubts.pop(row, None)
            self.awaited.pop(row, None)
        if None in self.awaited:
            batch, action, live = self.awaited.pop(None)
            live = np.arange(batch.size) if live is None else live
            if len(live := live[~np.isin(batch.row[live], rows)]):
                self.awaited[None] = batch, action, live

    def make_room(self, rows: int | Array) -> None:
        """Make room for these environments, if they are new."""
        last = rows if isinstance(rows, int) else rows.item(rows.argmax()) if len(rows) else 0
        self.grow(last + 1)

    def grow(self, size: int) -> None:
        """Make room for environments `0 .. size - 1`."""
        self.clock.grow(size)
        for name, states in self._states.items():
            if (spare := len(self.clock.ticks) - len(states)) > 0:
                fresh = np.repeat(self._initial[name][None], spare, axis=0)
                self._states[name] = np.concatenate([states, fresh])
        for windows in self._windows.values():
            windows.grow(len(self.clock.ticks))
        if self.history is not None:
            self.history.grow(len(self.clock.ticks))

    def _lent(self, name: str, states: dict[str, Array], rows: int | Array) -> Array:
        """Return a constraint's own state, followed by what it borrows."""
        parts = [states[name]]
        for other, steps in self._borrowed[name].borrows.items():
            parts.append(states[other].reshape(len(parts[0]), self._initial[other].size))
            if other in self._windows:
                parts += self._windows[other].leaving(rows, steps)
        if self._borrowed[name].reads_environment:
            parts += [np.full((len(parts[0]), 1), next(_CALLS)), np.reshape(rows, (-1, 1))]
        return np.concatenate(parts, axis=1)

    def _admit(self, width: int) -> None:
        """Raise if row i of a call of this size could not be environment i."""
        if self._states and self.width is not None:
            raise InvalidInput(
                f"constraint {next(iter(self._states))!r} keeps state for {self.width} "
                f"environment(s), but this call has {width}; name them with rows=, or call reset() "
                "first"
            )
        self.grow(width)
