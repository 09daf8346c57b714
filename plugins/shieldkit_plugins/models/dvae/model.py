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

from shieldkit import ConfigError, InvalidInput, Transitions
from shieldkit.audit.encoding import describe_space
from shieldkit.config.options import validate
from shieldkit.model_files import load_model, reading, save_model
from shieldkit.spaces.devices import has_float64, torch_device
from shieldkit.spaces.trees import Array
from shieldkit.transitions.layout import space_from
from shieldkit_plugins.models.array_names import by_part, part_of
from shieldkit_plugins.models.dvae.calibration import Calibration
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.logs import labelled, require_fittable, split_log
from shieldkit_plugins.models.dvae.predictor import Forecast, Predictor
from shieldkit_plugins.models.dvae.report import Report, dream_errors
from shieldkit_plugins.models.dvae.settings import DVAESettings
from shieldkit_plugins.models.dvae.step_model import StepModel
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.dvae.weights import (
    DECODERS,
    LAST_REWARD,
    REWARD,
    SPREAD,
    TERMINATION,
    shape_of,
)
from shieldkit_plugins.models.dynamics import Dynamics
from shieldkit_plugins.models.fitting.conformal import conformal_bound, scores_needed
from shieldkit_plugins.models.fitting.variety import habit_fault, require_variety

KIND, FORMAT = "dvae", 2
# Up to this many elements, training is no quicker on several threads.
_SMALL_STATE = 128
# Neighbouring steps are alike, so held-out ones say less than their number suggests of new
# episodes. Thresholds are set at this much less than the rate that is asked for.
_ALIKE = 4


class Prediction(NamedTuple):
    """What the model expects of a batch of steps. Each field but the first is `[B]`.

    Attributes:
        observations: The next observations.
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
    """A Dreaming Variational Autoencoder: a model of a plant. Make one with `fit` or `load`.

    Give it to `Avoid`, `BackupRollout` or `Barrier` as their `step`. `model(observations, actions)`
    returns a batch of next observations in NumPy, from the network and with no history. Elements
    that were always whole in the log are rounded.

    Attributes:
        report: Its quality on the held-out steps. Print it for a table.
        names: The log's names and step length, as `sk.Shield(..., **names)` takes them.
        held_out: The steps that it was not fitted to. None if it was saved without them.
        reward_unit: The mean and the deviation of the logged rewards. None if there were none.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import DVAE
        >>> log = sk.record(gym.make("CartPole-v1"), lambda seen: 0, steps=500, explore=1.0)
        >>> model = DVAE.fit(log, updates=10)  # brief, to keep the example quick
        >>> speed = model([[0.0, 0.0, 0.0, 0.0]], [1])[0, 1]  # after a push to the right
        >>> print(f"{speed:.1f}")
        0.2
    """

    predictor: Predictor
    settings: DVAESettings
    step_model: StepModel
    calibration: Calibration
    held_out: Steps | None
    reward_unit: tuple[float, float] | None
    report: Report
    names: dict[str, Any]

    @classmethod
    def fit(
        cls,
        log: Transitions,
        seed: int = 0,
        device: Any = "cpu",
        *,
        progress: Callable[[float], None] = lambda share: None,
        randomised: bool = False,
        **settings: Any,
    ) -> DVAE:
        """Fit a model to a log whose actions vary.

        The log is split by episode: 65% trains, 10% says when to stop, and 25% sets the error
        bounds and gives the report. Very long episodes are cut into stretches first. An episode's
        last outcome is not learnt, as it often shows a wreck or the next start.

        Args:
            log: At least 400 steps. Observations may be any nesting of numeric spaces, and actions
                discrete, a `Box` or mixed.
            seed: Seeds the split and the training.
            device: Where the network trains: `"cpu"`, `"cuda"` or `"auto"`.
            progress: Called now and then with the share of the training that is done.
            randomised: True promises that some actions were drawn at random, so the log is not
                tested for variety. The test may miss draws that were made in only some states.
            **settings: Those of `DVAESettings`.

        Raises:
            InvalidInput: The log is too short or too large, cannot tell effects from habits, or
                holds a wild reading, which is one 20 times its element's usual range away.
        """
        options = validate(DVAESettings, settings, Path.cwd(), "DVAE.fit: ")
        require_fittable(log, seed)
        from shieldkit_plugins.models.dvae.step_fit import fit_step_model  # loads SciPy
        from shieldkit_plugins.models.dvae.trainer import Trainer  # loads torch
        from shieldkit_plugins.models.fitting.optimiser import one_thread

        place = torch_device(device)
        if randomised is not True:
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
        rows, labels = labelled(parts, len(coding.mean))
        stepped = fit_step_model(predictor, Steps.of(log, coding, rows), labels)
        report = _with_timing(report, stepped)
        model = cls(
            predictor,
            options,
            stepped,
            Calibration.of(predictor, held),
            held,
            unit,
            report,
            log.names,
        )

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

    @cached_property
    def dynamics(self) -> Dynamics:
        """What a shield rolls out, with its delay, history, error bounds and known region."""
        if self.report.fault:
            raise ConfigError(f"this model must be fitted again, since {self.report.fault}")
        return self.step_model.dynamics()

    def __call__(self, observations: Any, actions: Any) -> Any:
        """Return the next observations, in NumPy."""
        return self.coding.observations(self.predictor.step(*self.inputs(observations, actions)))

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
        """Return how unsure the model is, `[B]`. The median held-out step has 1.

        It is the heads' disagreement, plus a term for leaving the range that the log covers.
        """
        states, controls = self.inputs(observations, actions)
        return self.doubt(states, controls, self.predictor.forecast(states, controls))

    def surprise(self, observations: Any, actions: Any, next_observations: Any) -> Array:
        """Return half the mean squared error (Eq. 12), in each element's usual error, `[B]`."""
        predicted = self.predictor.step(*self.inputs(observations, actions))
        return self.calibration.surprise(self.coding.states(next_observations) - predicted)

    def untried(self, actions: Array) -> Array:
        """Return which discrete actions hold a choice that the model was never trained on, [B]."""
        return self.coding.untried(actions)

    def save(self, path: str | os.PathLike[str], *, held_out: bool = False) -> None:
        """Write the model as safetensors.

        The file holds statistics of the log, such as each element's range, and none of its rows.
        `held_out=True` adds up to about 10,000 held-out steps, which `Dream` can start from.
        """
        save_model(path, KIND, FORMAT, *self.contents(held_out))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "cpu") -> DVAE:
        """Read a model. A dense one steps in NumPy on the CPU, and then loads without torch.

        A file of format 1 gets its error bounds from the held-out steps that it holds. If those
        cannot tell effects from habits, it still predicts, but no shield looks ahead through it.
        """
        file = load_model(path, KIND, FORMAT)
        with reading(path):
            return cls.from_contents(file.arrays, file.metadata, device)

    def contents(self, held_out: bool = False) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return the arrays and the JSON that a file holds."""
        if held_out and self.held_out is None:
            raise InvalidInput(
                "this model was loaded without its held-out steps; it has none to save"
            )
        arrays = by_part(
            weights=self.predictor.weights,
            calibration=self.calibration._asdict(),
            step=self.step_model.arrays(),
            held_out=vars(self.held_out) if held_out else {},
        )
        metadata = {
            "settings": self.settings.model_dump(),
            "names": self.names,
            "reward_unit": self.reward_unit,
            "report": self.report.as_dict(),
        }
        for field in fields(self.coding):
            value = getattr(self.coding, field.name)
            if field.name.endswith("_space"):
                metadata[field.name] = describe_space(value)
            else:
                arrays[f"coding.{field.name}"] = value
        return arrays, metadata

    @classmethod
    def from_contents(
        cls, arrays: dict[str, Array], metadata: dict[str, Any], device: Any = "cpu"
    ) -> DVAE:
        given: dict[str, Any] = {k: space_from(v) for k, v in metadata.items() if "_space" in k}
        given |= part_of(arrays, "coding")
        coding = Coding(**given)
        settings, unit = DVAESettings(**metadata["settings"]), metadata["reward_unit"]
        predictor = _predictor(coding, part_of(arrays, "weights"), settings, device)
        report = TypeAdapter(Report).validate_python(metadata["report"])
        rows = part_of(arrays, "held_out")
        if "calibration.doubts" in arrays:
            held = Steps(**rows) if rows else None
            stepped = StepModel.from_arrays(part_of(arrays, "step"), predictor)
            calibration = Calibration(**part_of(arrays, "calibration"))
        else:
            held, stepped = _from_format_1(predictor, rows)
            calibration, report = Calibration.of(predictor, held), _with_timing(report, stepped)
            # Such a log was never tested for a controller with a memory.
            report = replace(report, fault=habit_fault(held.series(coding).narrowed()))
        return cls(
            predictor,
            settings,
            stepped,
            calibration,
            held,
            unit and tuple(unit),
            report,
            dict(metadata.get("names", {})),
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
        return self.calibration.doubt(self.coding, states, controls, forecast)

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the uncertainty that at most this share of steps like the log's exceed."""
        needed = scores_needed(false_alarm_rate, "false_alarm_rate")
        if needed > len(doubts := self.calibration.doubts):
            raise InvalidInput(
                f"false_alarm_rate={false_alarm_rate:g} needs {needed:,} held-out steps, and this "
                f"model has {len(doubts):,}; log more steps, or raise the rate"
            )
        rate = max(false_alarm_rate / _ALIKE, 1 / (len(doubts) + 1))
        return min(max(conformal_bound(doubts, rate), 1e-300), 1e300)

    @cached_property
    def relevance(self) -> Array:
        """Whether rewards, endings or the logged controller depend on each element, [n]."""
        weights, size = self.predictor.weights, len(self.coding.mean)
        if "linear.weight" not in weights:
            return np.ones(size, bool)
        outcome, habit = (np.abs(weights[f"{name}.1.weight"]).sum(axis=1) for name in DECODERS)
        relevance: Array = outcome[:size] + outcome[size : 2 * size] + habit > 0
        return relevance


def _with_timing(report: Report, stepped: StepModel) -> Report:
    stepper, bounds = stepped.stepper, tuple(stepped.bounds.usual.tolist())
    return replace(report, delay=stepper.delay, history=stepper.history, bounds=bounds)


def _from_format_1(predictor: Predictor, rows: dict[str, Array]) -> tuple[Steps, StepModel]:
    """The first format has no error bounds, but it has the held-out steps to find them from."""
    from shieldkit_plugins.models.dvae.step_fit import fit_step_model  # loads SciPy

    ended = rows["terminated"]
    held = Steps(**rows, regular=~ended | (ended.mean() > 0.5))
    # In turns, two stretches train, one validates and two are held out.
    labels = np.array([0, 2, 0, 1, 2])[np.arange(len(held)) * 20 // len(held) % 5]
    return held, fit_step_model(predictor, held, labels)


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
