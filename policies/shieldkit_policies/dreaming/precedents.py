"""What the expert has been known to do, and a constraint that allows nothing else.

A network that imitates the expert errs both ways, and one error in a thousand is many crashes. This
errs one way only. It keeps, for each action, the range of every element of the observations at
which the expert chose it. If an action's safe observations form a box, as with proximity readings,
those ranges lie inside it however few the steps were.

An action seldom means the same at all speeds. So the ranges are kept apart for each value of the
*steered* elements: those whose next value follows from their own and the action.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit import Constraint
from shieldkit.spaces import DiscreteActions, observation_set
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array

#: The steered elements are found from this many steps. Until then nothing has a precedent.
FIRST_STEPS = 300
#: The ranges hold at most this many numbers. After that, only those that exist can widen.
MAX_NUMBERS = 2**24
# An action needs this many precedents. With fewer, its ranges would be rows of the log.
_FEWEST = 3
# A steered element takes few values, and is hard to foretell without the action but easy with it.
_FEW_VALUES, _HARD, _EASY = 16, 0.05, 0.05
_MOST_STEERED = 8


class Precedents:
    """Ranges of states by case. A *state* is a flat observation, and an action is its index.

    Attributes:
        steered: The elements whose values, with the action, make a case. None until they are found.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.steered: Array | None = None
        self._ranges: dict[tuple[float, ...], Array] = {}
        self._counts: dict[tuple[float, ...], int] = {}
        self._moves: list[tuple[Array, int, Array]] = []
        self._waiting: list[tuple[Array, int]] = []

    def see(self, state: Array, action: int, following: Array) -> None:
        """Note a step that was executed, whoever chose it."""
        if self.steered is not None:
            return
        self._moves.append((state, action, following))
        if len(self._moves) == FIRST_STEPS:
            self.steered = _steered(*map(np.array, zip(*self._moves, strict=True)))
            for precedent in self._waiting:
                self.add(*precedent)
            self._moves, self._waiting = [], []

    def add(self, state: Array, action: int) -> None:
        """Note that the expert chose this action here, and that no failure followed."""
        if self.steered is None:
            self._waiting = [*self._waiting[-FIRST_STEPS:], (state, action)]
        elif (ranges := self._ranges.get(case := self._case(state, action))) is not None:
            self._ranges[case] = np.array([np.fmin(ranges[0], state), np.fmax(ranges[1], state)])
            self._counts[case] += 1
        elif 2 * state.size * (len(self._ranges) + 1) <= MAX_NUMBERS:
            self._ranges[case], self._counts[case] = np.array([state, state]), 1

    def ranges(self, state: Array, action: int) -> Array | None:
        """Return the least and the most of each element in this case, if it has precedents."""
        if self.steered is None or self._counts.get(case := self._case(state, action), 0) < _FEWEST:
            return None
        return self._ranges[case]

    def covers(self, state: Array, action: int) -> bool:
        ranges = self.ranges(state, action)
        return ranges is not None and bool(((ranges[0] <= state) & (state <= ranges[1])).all())

    def arrays(self, whole: bool) -> dict[str, Array]:
        """Return what a file holds. Only `whole` includes the cases with too few precedents."""
        if self.steered is None:
            return {}
        cases = [case for case, count in self._counts.items() if whole or count >= _FEWEST]
        return {
            "steered": self.steered,
            "cases": np.array(cases, np.float64).reshape(-1, len(self.steered) + 1),
            "counts": np.array([self._counts[case] for case in cases], np.int64),
            "ranges": np.array([self._ranges[c] for c in cases]).reshape(-1, 2, self.layout.size),
        }

    def restore(self, arrays: dict[str, Array]) -> None:
        if arrays:
            self.steered, cases = arrays["steered"], list(map(tuple, arrays["cases"].tolist()))
            self._counts = dict(zip(cases, arrays["counts"].tolist(), strict=True))
            self._ranges = dict(zip(cases, arrays["ranges"], strict=True))

    def _case(self, state: Array, action: int) -> tuple[float, ...]:
        return *state[self.steered].tolist(), action


class Precedent(Constraint):
    """Allows an action only within the ranges of the observations at which the expert chose it."""

    name = "precedent"
    graded = False

    def __init__(self, precedents: Precedents, actions: DiscreteActions) -> None:
        self._precedents, self._actions = precedents, actions

    def cost(self, observations: Any, actions: Array) -> Array:
        states, index = self._precedents.layout.flatten(observations), self._actions.index(actions)
        covered = map(self._precedents.covers, states, index.tolist())
        return np.array([0.0 if each else 1.0 for each in covered])

    def explain(self, observation: Any, action: Any) -> str:
        layout, steered = self._precedents.layout, self._precedents.steered
        state = layout.flatten(observation_set(layout.space).lift(observation))[0]
        ranges = self._precedents.ranges(state, self._actions.index_one(action))
        held = [f"element {at} at {state[at]:g}" for at in ([] if steered is None else steered)]
        case = f"with {' and '.join(held)}, " if held else ""
        if ranges is None:
            return f"{case}the expert has seldom or never taken this action"
        at = int((~((ranges[0] <= state) & (state <= ranges[1]))).argmax())
        return (
            f"{case}the expert has taken this action only where element {at} was from "
            f"{ranges[0, at]:g} to {ranges[1, at]:g}, and it is {state[at]:g}"
        )


def _steered(states: Array, actions: Array, following: Array) -> Array:
    distinct = np.count_nonzero(np.diff(np.sort(states, axis=0), axis=0), axis=0) + 1
    changing = (states != following).mean(axis=0) >= _HARD
    found = []
    for at in np.flatnonzero(changing & (distinct <= _FEW_VALUES)):
        alone = _misses(following[:, at], states[:, at])
        if alone >= _HARD and _misses(following[:, at], states[:, at], actions) <= _EASY * alone:
            found.append(at)
    return np.array(found[:_MOST_STEERED], np.int64)


def _misses(outcomes: Array, *causes: Array) -> float:
    """Return the share of outcomes that are not the commonest one of their causes."""
    rows, counts = np.unique(np.column_stack([*causes, outcomes]), axis=0, return_counts=True)
    firsts = np.unique(rows[:, :-1], axis=0, return_index=True)[1]
    return float(1 - np.maximum.reduceat(counts, firsts).sum() / len(outcomes))
