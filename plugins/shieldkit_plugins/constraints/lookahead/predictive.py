"""What `BackupRollout` and `Barrier` share: a model, its margins, and noticing that it is wrong."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import ArrayLike

from shieldkit import ComponentError, ConfigError, Constraint, Context, InvalidInput, Outcome
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import BadResult, Model
from shieldkit_plugins.models.fitting.spaces import require_fitted_spaces

UNTRIED = "the log never has this action, so the model cannot say what it does"


class Predictive(Constraint):
    """A constraint that judges actions by the observations that `step` predicts.

    A subclass sets `name` first, since every refusal of an argument gives it.
    """

    looks_ahead = True
    horizon = 1
    _backup: Any = None
    _model: Model

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        margin: ArrayLike | None,
        tolerance: ArrayLike | None,
        rounding: float | None,
        labels: Sequence[str] | None,
    ) -> None:
        self._step, self._cost = self._function("step", step), self._function("cost", cost)
        if margin is None:
            brought = getattr(step, "error_margin", None)
            margin = 0.0 if brought is None else brought(cost, self.horizon, self._backup)
        if tolerance is None:
            tolerance = getattr(step, "error_tolerance", None)
        self.margin = self._amounts("margin", margin)
        if self.margin.ndim > 1 or np.isinf(self.margin).any():
            raise self._refusal("margin", "a finite number, or one for each cost", margin)
        self.tolerance = None if tolerance is None else self._amounts("tolerance", tolerance)
        self._rounding = None if rounding is None else self._share("rounding", rounding)
        self.labels = None
        if labels is not None:
            listed = isinstance(labels, Iterable) and not isinstance(labels, str)
            self.labels = list(labels) if listed else []
            if not (self.labels and all(isinstance(label, str) for label in self.labels)):
                raise self._refusal("labels", "a list of names, one for each cost", labels)

    def bind(self, context: Context) -> Self:
        bound = object.__new__(type(self))
        bound.__dict__.update(self.__dict__)
        bound._fit(context)
        try:
            bound._warm()
        except BadResult as error:
            raise ConfigError(str(error)) from None
        except ComponentError:
            pass  # a made-up observation may never occur; if it does, that step will say so
        return bound

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_model" in state:
            with suppress(ComponentError):
                self._warm()

    def observe(self, outcome: Outcome) -> None:
        model, size = self._model, len(outcome.action)
        before = model.layout.states(outcome.observation, size)
        seen = model.layout.states(outcome.next_observation, size)
        with np.errstate(all="ignore"):
            predicted = model.advance(before, model.executable(outcome.action))
            told = self._strays(before, predicted, seen)
            if self.margin.any():
                told |= self._overruns(predicted, seen)
        for row, message in sorted(told.items()):
            outcome.report(f"after action {show(outcome.action[row])}, {message}", row)

    def unsafe_start(self, observation: Any) -> str | None:
        with np.errstate(all="ignore"):
            costs = self._model.costs(self._lifted(observation))
        for _, at in _worst_entries(costs):
            return (
                f"{self._label(at, costs.shape[1])} is violated already (cost {costs[0, at]:.3g}), "
                "and the guarantee needs a start with every cost at or below 0"
            )
        return None

    def _fit(self, context: Context) -> None:
        """Set up a fresh copy for one shield."""
        label = f"constraint {self.name!r}"
        if (coding := getattr(self._step, "coding", None)) is not None:
            spaces = context.observations.space, context.actions.space
            require_fitted_spaces(coding, *spaces, f"the model of {label}", "the shield")
        self._model = Model(self._step, self._cost, context, label, self._rounding)
        self._observations = context.observations
        size = self._model.layout.size
        if self.tolerance is not None and self.tolerance.size not in (1, size):
            wanted = f"a number, or {size} of them like an observation"
            raise self._refusal("tolerance", wanted, self.tolerance)

    def _warm(self) -> None:
        """Call each function once, to compile it and to meet a wrong shape before any step."""
        actions = self._model.actions
        self.cost(
            self._samples(3), np.repeat(self._model.executable(actions.neutral()[None]), 3, 0)
        )

    def _samples(self, count: int) -> Any:
        """Return a seeded batch of observations, near zero where the space has no real bounds."""
        layout = self._model.layout
        states = layout.states(self._drawn(self._observations.space, count), count)
        return layout.observations(np.where(np.abs(states) < 1e30, states, 0.0))

    @staticmethod
    def _drawn(space: Space[Any], count: int) -> Any:
        space = copy.deepcopy(space)
        space.seed(0)
        with np.errstate(all="ignore"):
            drawn = [space.sample() for _ in range(count)]
        batch: Any = create_empty_array(space, count)
        return concatenate(space, drawn, batch)

    def _vouched(self, costs: Array, actions: Array) -> Array:
        """Return the costs, made infinite for actions that a fitted `step` knows nothing of."""
        costs[self._untried(actions)] = np.inf
        return costs

    def _untried(self, actions: Array) -> Array:
        untried = getattr(self._step, "untried", None)
        return np.zeros(len(actions), bool) if untried is None else np.asarray(untried(actions))

    def _lifted(self, observation: Any) -> Array:
        return self._model.layout.states(self._observations.lift(observation), 1)

    def _margins(self, width: int) -> Array:
        """Return the margin of each of `width` costs."""
        if self.margin.size not in (1, width) or len(self.labels or range(width)) != width:
            option = "margin" if self.margin.size not in (1, width) else "labels"
            raise BadResult(
                f"{self._model.label} returned {width} costs for each observation, but {option} "
                f"has {len(getattr(self, option))} entries; give one for each cost"
            )
        return self.margin

    def _label(self, column: int, width: int) -> str:
        if self.labels:
            return f"the limit on {self.labels[column]}"
        return "the limit" if width == 1 else f"limit {column}"

    def _strays(self, before: Array, predicted: Array, seen: Array) -> dict[int, str]:
        """Describe the rows where an element is further from its prediction than is tolerated."""
        if self.tolerance is None and self.margin.any():
            return {}  # a margin says that errors are expected
        real = self._model.layout.real
        scale = (np.maximum(np.abs(before), np.abs(seen)) * real).max(axis=1, keepdims=True)
        allowed = self._model.rounding * np.maximum(scale, self._model.layout.unit) * real
        if self.tolerance is not None:
            allowed += self.tolerance.ravel()
        return {
            row: f"element {at} of the observation was {seen[row, at]:.8g}, where step predicted "
            f"{predicted[row, at]:.8g}; correct the model, or allow for its error with margin="
            for row, at in _worst_entries(np.abs(seen - predicted) - allowed)
        }

    def _overruns(self, predicted: Array, seen: Array) -> dict[int, str]:
        """Describe the rows where one step's error has used up more than the margin."""
        expected, rounding = self._model.costs_and_rounding(predicted)
        costs = self._model.costs(seen)
        width = costs.shape[1]
        return {
            row: f"the cost of {self._label(at, width)} was {costs[row, at]:.6g}, where step "
            f"predicted {expected[row, at]:.6g}; that is more than the margin allows for"
            for row, at in _worst_entries(costs - expected - rounding - self._margins(width))
        }

    def _function(self, option: str, value: Any) -> Any:
        if not callable(value):
            raise self._refusal(option, "a function of a batch of observations", value)
        return value

    def _amounts(self, option: str, value: Any) -> Array:
        with suppress(InvalidInput):
            amounts = numbers(value, None, option)
            if amounts.size and amounts.dtype != bool and (amounts >= 0).all():
                return amounts.astype(np.float64)
        raise self._refusal(option, "0 or more", value)

    def _share(self, option: str, value: Any) -> float:
        share = self._amounts(option, value)
        if share.ndim or share > 1:
            raise self._refusal(option, "a number from 0 to 1", value)
        return float(share)

    def _refusal(self, option: str, wanted: str, value: Any) -> ConfigError:
        return ConfigError(
            f"constraint {self.name!r}: {option} must be {wanted}; received {show(value)}"
        )


def _worst_entries(excess: Array) -> list[tuple[int, int]]:
    """Return the row and column of the highest entry of each row that has one above zero."""
    rows = np.flatnonzero((excess > 0).any(axis=1)).tolist()
    return [(row, int(np.nanargmax(excess[row]))) for row in rows]
