"""`DVAE`: a world model that is fitted to a log, and knows how wrong it usually is."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from shieldkit import InvalidInput, Transitions
from shieldkit.audit.encoding import describe_space
from shieldkit.config.options import validate
from shieldkit.model_files import load_model, reading, save_model
from shieldkit.spaces.devices import has_float64, torch_device
from shieldkit.spaces.trees import Array
from shieldkit.transitions.layout import space_from
from shieldkit_plugins.models.array_names import by_part, part_of
from shieldkit_plugins.models.dvae import margins
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.logs import require_fittable, split_log
from shieldkit_plugins.models.dvae.predictor import Forecast, Predictor
from shieldkit_plugins.models.dvae.report import Report, dream_errors
from shieldkit_plugins.models.dvae.settings import DVAESettings
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.dvae.weights import (
    DECODERS,
    LAST_REWARD,
    REWARD,
    SPREAD,
    TERMINATION,
    shape_of,
)
from shieldkit_plugins.models.fitting.conformal import conformal_bound, scores_needed
from shieldkit_plugins.models.fitting.variety import require_variety

KIND, FORMAT = "dvae", 1
# Up to this many elements, training is no quicker on several threads.
_SMALL_STATE = 128
# Being one deviation outside the log's range adds this many typical disagreements.
_BEYOND = 10.0
# However exact the model is, an error of this share of a step's change is no surprise.
_NEGLIGIBLE = 0.01
# Neighbouring steps are alike, so held-out ones say less than their number suggests of new
# episodes. Thresholds are set at this much less than the rate that is asked for.
_ALIKE = 4


class Prediction(NamedTuple):
    """What the model expects of a batch of steps. Each field but the first is [B].

    Attributes:
        rewards: NaN if the log had none.
        termination: The probability that the step ends the episode.
        entropy: That of the next observation, squashed into 0 to 1. A typical step has 0.5.
        uncertainty: As `DVAE.uncertainty`.
    """

    observations: Any
    rewards: Array
    termination: Array
    entropy: Array
    uncertainty: Array


@dataclass(frozen=True, repr=False, eq=False)
class DVAE:
    """A Dreaming Variational Autoencoder. Make one with `fit` or `load`.

    `model(observations, actions)` predicts a batch of next observations, with no history, so the
    model serves as the `step` of `BackupRollout` and `Barrier`.

    Attributes:
        held_out: The steps that it was not fitted to, from which thresholds are calibrated.
        reward_unit: The mean and the deviation of the logged rewards; None if there were none.
        report: Its quality on the held-out steps.
    """

    predictor: Predictor
    settings: DVAESettings
    held_out: Steps
    reward_unit: tuple[float, float] | None
    report: Report

    @classmethod
    def fit(
        cls,
        log: Transitions,
        seed: int = 0,
        device: Any = "cpu",
        *,
        progress: Callable[[float], None] = lambda share: None,
        **settings: Any,
    ) -> DVAE:
        """Fit a model to a log whose actions vary. `settings` are those of `DVAESettings`."""
        options = validate(DVAESettings, settings, Path.cwd(), "DVAE.fit: ")
        require_fittable(log, seed)
        from shieldkit_plugins.models.dvae.trainer import Trainer  # loads torch
        from shieldkit_plugins.models.fitting.optimiser import one_thread

        place = torch_device(device)
        require_variety(log, seed, place)
        parts = split_log(log, seed)
        coding = Coding.of(log, np.concatenate(parts[:2]))
        shape = shape_of(coding, options.encoder)
        train, validation, held = (Steps.of(log, coding, rows) for rows in parts)
        known = log.rewards[np.isfinite(log.rewards)]
        unit = (float(known.mean()), float(known.std())) if len(known) else None

        trainer = Trainer(coding, shape, options, (train, validation), int(seed), place)
        with one_thread(len(coding.mean) <= _SMALL_STATE):
            trainer.run(unit or (0.0, 0.0), progress)
        predictor = _predictor(coding, trainer.weights(), options, place)
        errors = dream_errors(predictor, options.history, train, held)
        report = Report(len(log), len(held), errors, None, (0, 0), tuple(trainer.curve))
        model = cls(predictor, options, held, unit, report)

        rewards, termination, _ = model.outcomes(held.states, held.controls)
        misses = (rewards - held.rewards)[np.isfinite(held.rewards)]
        foreseen = int((termination[held.terminated] > 0.5).sum())
        error = float(np.sqrt(np.square(misses).mean())) if len(misses) else None
        ends = int(held.terminated.sum()), foreseen
        return replace(model, report=replace(report, reward_error=error, terminations=ends))

    @property
    def coding(self) -> Coding:
        return self.predictor.coding

    @property
    def observation_space(self) -> Any:
        return self.coding.observation_space

    @property
    def action_space(self) -> Any:
        return self.coding.action_space

    def __call__(self, observations: Any, actions: Any) -> Any:
        """Return the next observations, in NumPy."""
        return self.coding.observations(self.predictor.step(*self.inputs(observations, actions)))

    def traceable(self, observations: Any, actions: Any) -> Any:
        """Return the next observations of a batch that is known to be valid."""
        coding = self.coding
        states, controls = coding.layout.flatten(observations), coding.features(actions)
        return coding.observations(self.predictor.step(states, controls))

    def predict(self, observations: Any, actions: Any) -> Prediction:
        """Return all that the model expects of a batch of steps, with no history."""
        states, controls = self.inputs(observations, actions)
        forecast = self.predictor.forecast(states, controls)
        return Prediction(
            self.coding.observations(forecast.states),
            *self.outcomes(states, controls),
            self.doubt(states, controls, forecast),
        )

    def uncertainty(self, observations: Any, actions: Any) -> Array:
        """Return how unsure the model is, [B]. The median held-out step has 1.

        It is the heads' disagreement, plus a term for leaving the range that the log covers.
        """
        states, controls = self.inputs(observations, actions)
        return self.doubt(states, controls, self.predictor.forecast(states, controls))

    def surprise(self, observations: Any, actions: Any, next_observations: Any) -> Array:
        """Return Eq. 12, half the mean squared error, with each element in its usual error, [B]."""
        predicted = self.predictor.step(*self.inputs(observations, actions))
        return self._surprise(self.coding.states(next_observations) - predicted)

    def untried(self, actions: Array) -> Array:
        """Return which discrete actions hold a choice that the model was never trained on, [B]."""
        return np.isinf(self.coding.beyond_tried(self.coding.controls(actions, len(actions))))

    def error_margin(
        self, cost: Callable[[Any], Any], horizon: int, backup: Callable[[Any], Any] | None = None
    ) -> Array:
        """Return how far the model's errors may raise each cost, over a rollout of `backup`."""
        return margins.error_margin(self.predictor, self.held_out, cost, horizon, backup)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its held-out steps."""
        save_model(path, KIND, FORMAT, *self.contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "cpu") -> DVAE:
        file = load_model(path, KIND, FORMAT)
        with reading(path):
            return cls.from_contents(file.arrays, file.metadata, device)

    def contents(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return the arrays and the JSON that a file holds."""
        arrays = by_part(weights=self.predictor.weights)
        metadata = {
            "settings": self.settings.model_dump(),
            "reward_unit": self.reward_unit,
            "report": self.report.as_dict(),
        }
        for part, record in (("coding", self.coding), ("held_out", self.held_out)):
            for field in fields(record):
                value = getattr(record, field.name)
                if field.name.endswith("_space"):
                    metadata[field.name] = describe_space(value)
                else:
                    arrays[f"{part}.{field.name}"] = value
        return arrays, metadata

    @classmethod
    def from_contents(
        cls, arrays: dict[str, Array], metadata: dict[str, Any], device: Any = "cpu"
    ) -> DVAE:
        given: dict[str, Any] = {k: space_from(v) for k, v in metadata.items() if "_space" in k}
        given |= part_of(arrays, "coding")
        coding = Coding(**given)
        settings, unit = DVAESettings(**metadata["settings"]), metadata["reward_unit"]
        return cls(
            _predictor(coding, part_of(arrays, "weights"), settings, device),
            settings,
            Steps(**part_of(arrays, "held_out")),
            unit and tuple(unit),
            TypeAdapter(Report).validate_python(metadata["report"]),
        )

    def __repr__(self) -> str:
        return f"DVAE(fitted to {self.report.steps:,} steps)"

    # What the plugins and the dream build on. These take states and controls.

    def inputs(self, observations: Any, actions: Any) -> tuple[Array, Array]:
        states = self.coding.states(observations)
        return states, self.coding.controls(actions, len(states))

    def outcomes(self, states: Array, controls: Array) -> tuple[Array, Array, Array]:
        """Return the rewards, termination and entropy of a `Prediction`."""
        outputs = self.predictor.outcomes(states, controls)
        mean, deviation = self.reward_unit or (np.nan, np.nan)
        squashed = 0.5 + 0.5 * np.tanh(0.5 * outputs)
        levels = self.predictor.weights["rewards.levels"]
        logits = outputs[:, REWARD][:, : len(levels)]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        usual = odds @ levels / odds.sum(axis=1) if self.reward_unit else np.nan
        paid = np.where(
            outputs[:, TERMINATION] > 0, mean + deviation * outputs[:, LAST_REWARD], usual
        )
        return paid, squashed[:, TERMINATION], squashed[:, SPREAD]

    def doubt(self, states: Array, controls: Array, forecast: Forecast) -> Array:
        """Return `uncertainty`, given the forecast."""
        beyond = self.beyond(states).max(axis=1) + self.coding.beyond_tried(controls)
        doubt: Array = np.sqrt(forecast.disagreement / self._typical) + _BEYOND * beyond
        return doubt

    def beyond(self, states: Array) -> Array:
        """Return by how many deviations each element is outside the range that the log covers."""
        outside = np.maximum(self.coding.least - states, states - self.coding.most)
        beyond: Array = np.maximum(outside, 0.0) / self._reach
        return beyond

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the uncertainty that at most this share of steps like the log's exceed."""
        needed = scores_needed(false_alarm_rate, "false_alarm_rate")
        if needed > len(self.held_out):
            raise InvalidInput(
                f"false_alarm_rate={false_alarm_rate:g} needs {needed:,} held-out steps, and this "
                f"model has {len(self.held_out):,}; log more steps, or raise the rate"
            )
        rate = max(false_alarm_rate / _ALIKE, 1 / (len(self.held_out) + 1))
        return min(max(conformal_bound(self.held_out_doubts, rate), 1e-300), 1e300)

    @cached_property
    def relevance(self) -> Array:
        """Whether rewards, endings or the logged controller depend on each element, [n]."""
        weights, size = self.predictor.weights, len(self.coding.mean)
        if "linear.weight" not in weights:
            return np.ones(size, bool)
        outcome, habit = (np.abs(weights[f"{name}.1.weight"]).sum(axis=1) for name in DECODERS)
        relevance: Array = outcome[:size] + outcome[size : 2 * size] + habit > 0
        return relevance

    @cached_property
    def held_out_doubts(self) -> Array:
        return self.doubt(self.held_out.states, self.held_out.controls, self._held_out_forecast)

    @cached_property
    def held_out_surprises(self) -> Array:
        return self._surprise(self.held_out_errors)

    @cached_property
    def held_out_errors(self) -> Array:
        errors = self.held_out.following - self._held_out_forecast.states
        return np.where(self.held_out.regular[:, None], errors, 0.0)

    @cached_property
    def _held_out_forecast(self) -> Forecast:
        return self.predictor.forecast(self.held_out.states, self.held_out.controls)

    @cached_property
    def _typical(self) -> float:
        return max(float(np.median(self._held_out_forecast.disagreement)), 1e-300)

    @cached_property
    def _reach(self) -> Array:
        """Each element's deviation. One that never varied is far off once it has changed at all."""
        coding = self.coding
        return np.where(coding.factor > 0, coding.deviation, 1e-5 * (np.abs(coding.mean) + 1e-3))

    @cached_property
    def _usual_error(self) -> Array:
        changes = _NEGLIGIBLE * (self.held_out.following - self.held_out.states)
        sizes = np.sqrt(np.square([self.held_out_errors, changes]).mean(axis=1))
        usual: Array = np.maximum(sizes.max(axis=0), 1e-4 * self._reach)
        return usual

    def _surprise(self, errors: Array) -> Array:
        surprise: Array = 0.5 * np.square(errors / self._usual_error).mean(axis=1)
        return surprise


def _predictor(
    coding: Coding, weights: dict[str, Array], settings: DVAESettings, device: Any
) -> Predictor:
    shape = shape_of(coding, settings.encoder)
    # On the CPU, NumPy is quicker than torch, except that it has no convolutions.
    place = None if shape.image is None else "cpu"
    # Predictions are in float64, so a device without it only trains.
    if str(device) != "cpu" and has_float64(asked := torch_device(device)):
        return Predictor(coding, weights, shape, asked)
    return Predictor(coding, weights, shape, place and torch_device(place))
