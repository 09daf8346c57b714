"""What a plant's engineer calls things: names, units, parameters, the time step and the start."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shieldkit.errors import ConfigError, suggest
from shieldkit.spaces.labels import Label, describe, labels_of
from shieldkit.spaces.layout import Layout, Path, Space
from shieldkit.spaces.numbers import show
from shieldkit.spaces.parameters import Parameters, known_numbers
from shieldkit.spaces.trees import Array

#: The options of `Shield`, of `wrap` and of a config that `Names` takes.
OPTIONS = ("observation_names", "action_names", "parameters", "step_seconds", "initial")


class Names:
    """The vocabulary of one shield. Constraints get it as `context.names`.

    Attributes:
        observation, action: The labels of each space's parts. `Dict` keys are among them.
        parameters: The named numbers.
        step_seconds: How long a step lasts, or None if nobody said.
        initial: The action before an episode's first, flat in float64. It is NaN where nobody said.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        observation_names: Any = None,
        action_names: Any = None,
        parameters: Mapping[str, Any] | None = None,
        step_seconds: float | None = None,
        initial: Any = None,
    ) -> None:
        self.observation = labels_of(observation_space, observation_names, "observation_names")
        self.action = labels_of(action_space, action_names, "action_names")
        self.parameters = Parameters(parameters)
        for name in self.parameters:
            self.require_free(name)
        self.step_seconds = None if step_seconds is None else _seconds(step_seconds)
        self._actions = Layout(action_space)
        self.initial: Array = np.full(self._actions.size, np.nan)
        if initial is not None:
            self._start_from(initial)
        self.initial.flags.writeable = False

    def require_free(self, parameter: str) -> None:
        if any(label.name == parameter for label in (*self.observation, *self.action)):
            raise ConfigError(
                f"{parameter!r} names both a parameter and a part of the observation or the "
                "action; rename the parameter"
            )

    def action_before_first(self) -> Array:
        """Return `initial`, and where nobody said, the value in the space that is nearest to 0."""
        return np.where(np.isnan(self.initial), np.clip(0.0, *self._actions.bounds), self.initial)

    def observed(self, observation: Any) -> str:
        """Return one observation in words, by name if its parts have names."""
        return describe(self.observation, observation)

    def acted(self, action: Any) -> str:
        """As `observed`, for an action in the space's own form."""
        return describe(self.action, action)

    def options(self) -> dict[str, Any]:
        """Return the keywords that give another shield the same names and values."""
        parameters = self.parameters
        return {
            "observation_names": self.observation or None,
            "action_names": self.action or None,
            "parameters": {f"{k} [{parameters.units[k]}]": v for k, v in parameters.items()},
            "step_seconds": self.step_seconds,
            "initial": self.action_before_first(),
        }

    def as_dict(self) -> dict[str, Any]:
        """Return all that was said, for the log's start record."""
        said = {
            "observation": [label._asdict() for label in self.observation],
            "action": [label._asdict() for label in self.action],
            "parameters": [
                {"name": name, "unit": self.parameters.units[name], "value": value}
                for name, value in self.parameters.items()
            ],
            "step_seconds": self.step_seconds,
            "initial": None
            if np.isnan(self.initial).all()
            else self.action_before_first().tolist(),
        }
        return {key: value for key, value in said.items() if value}

    def _start_from(self, initial: Any) -> None:
        layout = self._actions
        if isinstance(initial, np.ndarray) and initial.shape == (layout.size,):  # flat
            for path, columns in layout.columns.items():
                self._start_part(Label("action", "", path), initial[columns])
            return
        if not isinstance(initial, Mapping):
            self._start_part(Label("action", "", ()), initial)
            return
        labels = {label.name: label for label in self.action}
        for path in layout.leaves:
            if path and isinstance(path[0], str):
                labels.setdefault(path[0], Label(path[0], "", path[:1]))
        for name, value in initial.items():
            if name not in labels:
                hint = suggest(str(name), labels) if labels else "give action_names, or one action"
                raise ConfigError(f"initial: no action is named {show(name)}; {hint}")
            self._start_part(labels[name], value)

    def _start_part(self, label: Label, value: Any) -> None:
        layout, what = self._actions, f"initial {label.name}"
        if (found := locate(layout, label.place)) is None:  # a Dict or a Tuple
            depth = len(label.place)
            keys = dict.fromkeys(p[depth] for p in layout.leaves if p[:depth] == label.place)
            parts = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            if not isinstance(parts, Mapping) or parts.keys() != keys.keys():
                raise ConfigError(f"{what} must have the parts {[*keys]}; received {show(value)}")
            for key, part in parts.items():
                self._start_part(Label(f"{label.name}[{key!r}]", "", (*label.place, key)), part)
            return
        leaf, columns = found
        array = known_numbers(value, what)
        if array.size not in (1, columns.size):
            raise ConfigError(f"{what} must be {columns.size} number(s); received {show(value)}")
        columns, array = columns.ravel(), array.ravel()
        real = layout.real[columns].all()
        if real:
            with np.errstate(over="ignore"):
                array = array.astype(leaf.dtype).astype(np.float64)
        low, high = layout.bounds[:, columns]
        valid = (low <= array) & (array <= high) & np.isfinite(array)
        if not (valid & (real | (array == np.floor(array)))).all():
            raise ConfigError(f"{what} must be in {leaf}; received {show(value)}")
        self.initial[columns] = array


def locate(layout: Layout, place: Path) -> tuple[Space, Array] | None:
    """Return the leaf that a place lies in, and the place's columns. None if it is above leaves."""
    for depth in range(len(place) + 1):
        if (path := place[:depth]) in layout.leaves:
            leaf, span = layout.leaves[path], layout.columns[path]
            columns = np.arange(span.start, span.stop).reshape(leaf.shape or ())
            return leaf, np.asarray(columns[place[depth:]])
    return None


def _seconds(value: Any) -> float:
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        with suppress(OverflowError):
            if 0 < float(value) < math.inf:
                return float(value)
    raise ConfigError(f"step_seconds must be a number above 0; received {show(value)}")
