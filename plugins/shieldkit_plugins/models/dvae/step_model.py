"""The model that a shield rolls out: a step, the bound on its error, and where it holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.array_names import by_part, part_of
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.predictor import Predictor
from shieldkit_plugins.models.dynamics import Dynamics
from shieldkit_plugins.models.fitting.coverage import Coverage
from shieldkit_plugins.models.fitting.features import action_features
from shieldkit_plugins.models.fitting.terms import Terms

# A pair of choices that the log never made together is this far from it.
_UNKNOWN = 1e6


@dataclass(frozen=True)
class Stepper:
    """Predicts states: a sparse polynomial, on top of the network's step if that helps.

    A *memory* is a count of the episode's steps, then its last `past_states` standardised states
    and its last `past_actions` controls, latest first. It starts as zeros.

    Attributes:
        origin: Is taken from a standardised state and its controls, so that a switch is 0 when off.
        delay: The steps before an action acts. Controls here are those that act.
    """

    coding: Coding
    network: Predictor | None
    terms: Terms
    origin: Array
    delay: int = 0
    past_states: int = 0
    past_actions: int = 0

    @property
    def history(self) -> int:
        return max(self.past_states, self.past_actions)

    @property
    def steps_read(self) -> int:
        """How many earlier steps a prediction reads, those of the delay included."""
        return max(self.delay + self.past_actions, self.past_states)

    @cached_property
    def _cut(self) -> int:
        return 1 + self.past_states * len(self.coding.mean)

    @property
    def memory_size(self) -> int:
        return self.history and self._cut + self.past_actions * len(self.coding.action_mean)

    def step(self, states: Array, controls: Array, memory: Array | None) -> Array:
        after = states if self.network is None else self.network.step(states, controls)
        if not len(self.terms.factors):
            return after
        if memory is None:
            memory = np.zeros((len(states), self.memory_size))
        return self.coding.moved(after, self.terms(self.variables(states, controls, memory)))

    def variables(self, states: Array, controls: Array, memory: Array | None = None) -> Array:
        """Return the state and controls, then earlier controls, then how earlier states differ."""
        now = self.coding.standard(states)
        parts = [np.concatenate([now, controls], axis=1) - self.origin]
        if memory is not None and self.history:
            size = now.shape[1]
            parts.append(memory[:, self._cut :] - np.tile(self.origin[size:], self.past_actions))
            for back in range(self.past_states):
                earlier = memory[:, 1 + back * size : 1 + (back + 1) * size]
                parts.append(np.where(memory[:, :1] > back, earlier - now, 0.0))
        return np.concatenate(parts, axis=1)

    def remember(self, states: Array, controls: Array, memory: Array) -> Array:
        parts = [np.minimum(memory[:, :1] + 1, self.history)]
        for latest, kept in (
            (self.coding.standard(states), memory[:, 1 : self._cut]),
            (controls, memory[:, self._cut :]),
        ):
            parts.append(np.concatenate([latest, kept], axis=1)[:, : kept.shape[1]])
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class Bounds:
    """How wrong a `Stepper` may be. Each has a column for each element of the observation.

    Attributes:
        least, slopes: The bound is `least + abs(variables) @ slopes`. There may be no slopes.
        usual: Its mean over the held-out steps.
        opening: What is added at each of an episode's first steps, while the history is a guess.
        lasting, growth: As `lasting_share` and `error_growth` of `Dynamics`.
        apart: 1 for each pair of choices that the log never made together. It may be empty.
    """

    least: Array
    slopes: Array
    usual: Array
    opening: Array
    lasting: Array
    growth: Array
    apart: Array


@dataclass(frozen=True)
class StepModel:
    """The same over observations and actions that are known to be valid. All can be traced."""

    stepper: Stepper
    bounds: Bounds
    covered: Coverage
    typical: Array  #: made-up states from well within the log

    def dynamics(self) -> Dynamics:
        stepper, coding = self.stepper, self.stepper.coding
        return Dynamics(
            self.step,
            delay=stepper.delay,
            memory=stepper.memory_size,
            remember=self.remember if stepper.history else None,
            error_bound=self.error_bound,
            lasting_share=self.bounds.lasting,
            coverage=self.coverage,
            error_growth=self.bounds.growth,
            starts=coding.observations(self.typical),
            observation_range=coding.observations(self.covered.ends[:, : len(coding.mean)]),
            action_range=coding.action_range,
            observation_space=coding.observation_space,
            action_space=coding.action_space,
            **({"untried": coding.untried} if coding.lacks_a_choice else {}),  # type: ignore[arg-type]
        )

    def step(self, observations: Any, actions: Any, memory: Array | None = None) -> Any:
        after = self.stepper.step(*self._inputs(observations, actions), memory)
        return self.stepper.coding.observations(after)

    def remember(self, observations: Any, actions: Any, memory: Array) -> Array:
        return self.stepper.remember(*self._inputs(observations, actions), memory)

    def error_bound(self, observations: Any, actions: Any, memory: Array | None = None) -> Array:
        states, controls = self._inputs(observations, actions)
        bounds = self.bounds
        bound: Array = np.zeros((len(states), 1)) + bounds.least
        if len(bounds.slopes):
            bound = bound + np.abs(self.stepper.variables(states, controls)) @ bounds.slopes
        if len(bounds.opening):
            age = 0 * bound[:, :1] if memory is None else memory[:, :1]
            bound = (
                bound + np.where(age == np.arange(len(bounds.opening)), 1.0, 0.0) @ bounds.opening
            )
        return bound

    def coverage(self, observations: Any, actions: Any) -> Array:
        coding, apart = self.stepper.coding, self.bounds.apart
        features = action_features(coding.actions, actions, skip=0)
        amounts = features[:, ~coding.choices]
        coordinates = self.covered(
            np.concatenate([coding.layout.flatten(observations), amounts], 1)
        )
        if not len(apart):
            return coordinates
        chosen = features[:, coding.choices]
        unknown = _UNKNOWN * ((chosen @ apart) * chosen).sum(axis=1, keepdims=True)
        return np.concatenate([coordinates, unknown], axis=1)

    def arrays(self) -> dict[str, Array]:
        stepper = self.stepper
        counts = (
            stepper.network is not None,
            stepper.delay,
            stepper.past_states,
            stepper.past_actions,
        )
        return by_part(
            terms=vars(stepper.terms),
            stepper={
                "origin": stepper.origin,
                "typical": self.typical,
                "counts": np.array(counts, np.int64),
            },
            bounds=vars(self.bounds),
            covered=vars(self.covered),
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], predictor: Predictor) -> StepModel:
        networked, *counts = arrays["stepper.counts"].tolist()
        stepper = Stepper(
            predictor.coding,
            predictor if networked else None,
            Terms(**part_of(arrays, "terms")),
            arrays["stepper.origin"],
            *counts,
        )
        return cls(
            stepper,
            Bounds(**part_of(arrays, "bounds")),
            Coverage(**part_of(arrays, "covered")),
            arrays["stepper.typical"],
        )

    def _inputs(self, observations: Any, actions: Any) -> tuple[Array, Array]:
        coding = self.stepper.coding
        return coding.layout.flatten(observations), coding.features(actions)
