"""Rules in words as judges of what a finished step really did."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from shieldkit.constraint import Context
from shieldkit.errors import ComponentError, suggest
from shieldkit.rules.words.rule import Rule
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import numbers
from shieldkit.spaces.trees import Array


class HarmRule:
    """One rule, with its own state in each environment. Breaking it is the harm of its name.

    The rule reads the observation that followed the step, and the action that was executed. So
    `prev(level)` is what the action was chosen for, from an episode's first step on.
    """

    def __init__(self, rule: Rule, context: Context) -> None:
        self.name = rule.name
        self._compiled = compiled = rule.compiled(context, outcome=True)
        self._context = context
        self._states: dict[int, Array] = {}
        self._start = np.zeros((1, 0 if compiled.following is None else compiled.following.count))
        self._windows = None
        if compiled.windows:
            from shieldkit.kernel.windows import Windows  # loads numba

            self._windows = Windows(compiled.windows, self._start[0], f"rule {self.name!r}")

    def is_broken(self, step: Any, row: int, first: bool) -> bool:
        """Judge an `sk.Step`, which may be its episode's `first`. NaN counts as harm."""
        compiled, windows = self._compiled, self._windows
        if first:
            self._states.pop(row, None)
            if windows is not None:
                windows.grow(row + 1)
                windows.reset(np.array([row]))
        if step.next_observation is None:
            raise ComponentError(
                f"violation rule {self.name!r} needs the episode's last observation, and the "
                "environment gave no `final_obs`"
            )
        extra = np.concatenate(
            [
                self._states.get(row, self._start)[0],
                self._context.names.parameters.flat[compiled.parameters],
                [self._signal(step, key) for key in compiled.signals],
            ]
        )
        action = np.concatenate(trees.leaves(step.action), axis=None, dtype=np.float64)
        inputs = self._flat(step.next_observation), extra, action
        if compiled.following is not None:
            self._states[row] = state = compiled.following.costs(*(part[None] for part in inputs))
            if windows is not None:
                windows.grow(row + 1)
                windows.slide(row, state)
        return not compiled.costs.tape.largest(*inputs) <= 0.0

    def _flat(self, observation: Any) -> Array:
        return self._compiled.observations.flatten_one(self._context.observations.one(observation))

    def _signal(self, step: Any, key: Hashable) -> float:
        match key:
            case "before", int() as column:
                return float(self._flat(step.observation)[column])
            case "info", name if name not in step.info:
                raise ComponentError(
                    f"violation rule {self.name!r} reads info[{name!r}], which this step lacks; "
                    f"{suggest(str(name), map(str, step.info))}"
                )
            case "info", name:
                return float(numbers(step.info[name], (), f"info[{name!r}]"))
        return float(getattr(step, str(key)))
