"""What `BackupRollout` and `Barrier` share: a model, its margins, and noticing that it is wrong."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import ArrayLike

from shieldkit import ComponentError, ConfigError, Constraint, Context, Outcome
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.reports import Compilation
from shieldkit.tracing.upkeep import TURNED_OFF, Stop, Untraceable, Upkeep
from shieldkit_plugins.constraints.lookahead.model import BadResult, Model
from shieldkit_plugins.models.dynamics import Dynamics
from shieldkit_plugins.models.fitting.spaces import require_fitted_spaces

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

BATCH = "a batch of observations"


class Predictive(Constraint, ReadOnly):
    """A constraint that judges actions by the observations that `step` predicts."""

    looks_ahead = True
    horizon = 1
    _backup: Any = None
    _terminal: Any = None
    _model: Model
    _compiled: Upkeep[Any]

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        margin: ArrayLike | None,
        tolerance: ArrayLike | None,
        rounding: float | None,
        labels: Sequence[str] | None,
        name: str,
        static: bool,
        trace: bool,
    ) -> None:
        self.name = name
        check = OptionChecks("constraint", name)
        self._dynamics = Dynamics.of(check.function("step", step, f"{BATCH} and actions"))
        self.static, self.trace = check.flag("static", static), check.flag("trace", trace)
        # Which actions a fitted model knows is no part of a graph, so `cost` must add that.
        self.graph_defines = static and self._dynamics.knows_every_action
        self._cost = check.function("cost", cost, BATCH)
        if margin is None:
            margin = self._dynamics.error_margin(cost, self.horizon, self._backup)
        wanted = "0 or more and finite: a number, or one for each cost"
        self.margin = check.numbers(
            "margin", margin, wanted, lambda x: x.size and x.ndim < 2 and (x >= 0) & (x < np.inf)
        )
        if tolerance is None:
            tolerance = self._dynamics.error_tolerance
        if tolerance is not None:
            tolerance = check.numbers("tolerance", tolerance, "0 or more", lambda x: x >= 0)
        if rounding is not None:
            rounding = check.number("rounding", rounding, "from 0 to 1", lambda x: 0 <= x <= 1)
        if labels is not None and not (labels := check.names("labels", labels, "the costs")):
            raise check.refusal("labels", "a name for each cost", [])
        self.tolerance, self._rounding, self.labels = tolerance, rounding, labels

    def bind(self, context: Context) -> Self:
        bound = object.__new__(type(self))
        bound.__dict__.update(self.__dict__)
        bound._fit(context)
        bound._compiled = Upkeep([], bound._traced, TURNED_OFF)  # first, the real functions
        try:
            bound._warm()
        except BadResult as error:
            raise ConfigError(str(error)) from None
        except ComponentError:
            pass  # a made-up observation may never occur; if it does, that step will say so
        bound._compiled = Upkeep(list(bound._functions()), bound._traced, bound._why_not())
        bound._compiled.current()
        return bound

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_model" in state:
            with suppress(ComponentError):
                self._warm()

    def retrace(self) -> None:
        if not self.static:
            self._compiled.discard()

    def compilations(self) -> list[Compilation]:
        return self._compiled.reports(self.name, self.static)

    def observe(self, outcome: Outcome) -> None:
        model, size = self._model, len(outcome.action)
        before = model.layout.flatten(outcome.observation, size)
        seen = model.layout.flatten(outcome.next_observation, size)
        with np.errstate(all="ignore"):
            actions = model.executable(outcome.action)
            predicted = model.advance(before, actions.copy())
            told = self._strays(before, actions, predicted, seen)
            if self.margin.any():
                told |= self._overruns(predicted, seen)
            for row, message in sorted(told.items()):
                action = outcome.action[row]
                # A plant may or may not clip an action outside its bounds, as in shadow mode.
                if (
                    (action.ravel() < model.actions.low) | (action.ravel() > model.actions.high)
                ).any():
                    continue
                # An episode's last observation may show a wreck or a reset, and not the dynamics.
                if outcome.done[row] and not self._harmed_unforeseen(predicted[row], seen[row]):
                    continue
                outcome.report(f"after action {show(action)}, {message}", row)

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
        spaces = context.observations.space, context.actions.space
        require_fitted_spaces(self._dynamics, *spaces, f"the model of {label}", "the shield")
        width = max(self.margin.size, len(self.labels or ()))
        self._model = Model(self._dynamics.step, self._cost, context, label, self._rounding, width)
        self._observations = context.observations
        size = self._model.layout.size
        if self.tolerance is not None and self.tolerance.size not in (1, size):
            wanted = f"a number, or {size} of them like an observation"
            raise OptionChecks("constraint", self.name).refusal("tolerance", wanted, self.tolerance)

    def _graph(self) -> Graph | None:
        compiled = self._compiled.current() if self.static else self._compiled.fresh()
        graph: Graph | None = compiled and compiled.graph
        return graph

    def _functions(self) -> dict[str, Any]:
        step = self._dynamics.traceable or self._dynamics.step
        parts = {
            "step": step,
            "cost": self._cost,
            "backup": self._backup,
            "terminal": self._terminal,
        }
        return {part: function for part, function in parts.items() if function is not None}

    def _why_not(self) -> Stop | None:
        """Return why the functions are not to be traced, if so."""
        actions = self._model.actions
        if actions.mixed:
            return Stop(f"looking ahead is not compiled for actions in {actions.space}")
        return None if self.trace else TURNED_OFF

    def _traced(self, readings: Readings) -> Any:
        from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

        model = SymbolicModel(self._model, self._functions(), readings, self.static)
        try:
            self._margins(model.width)
        except BadResult as error:
            raise Untraceable({"cost": Stop(str(error))}) from None
        return self._compile(model)

    def _compile(self, model: SymbolicModel) -> Any:
        """Return what `_compiled` holds."""
        raise NotImplementedError

    def _warm(self) -> None:
        """Call each function once, to compile it and to meet a wrong shape before any step."""
        actions = self._model.actions
        self.cost(
            self._samples(3), np.repeat(self._model.executable(actions.neutral()[None]), 3, 0)
        )

    def _samples(self, count: int) -> Any:
        """Return a seeded batch of observations, near zero where the space has no real bounds."""
        layout = self._model.layout
        states = layout.flatten(self._drawn(self._observations.space, count), count)
        return layout.unflatten(np.where(np.abs(states) < 1e30, states, 0.0))

    @staticmethod
    def _drawn(space: Space[Any], count: int) -> Any:
        space = copy.deepcopy(space)
        space.seed(0)
        with np.errstate(all="ignore"):
            drawn = [space.sample() for _ in range(count)]
        batch: Any = create_empty_array(space, count)
        return concatenate(space, drawn, batch)

    def _defined(self, graph: Graph, states: Array, actions: Array) -> Array:
        flat = np.ascontiguousarray(actions, np.float64).reshape(len(states), graph.sizes[2])
        return self._vouched(graph.costs(states, np.zeros((1, 0)), flat), actions)

    def _vouched(self, costs: Array, actions: Array) -> Array:
        """Return the costs, made infinite for actions that a fitted `step` knows nothing of."""
        if not self._dynamics.knows_every_action:
            costs[self._dynamics.untried(actions)] = np.inf
        return costs

    def _lifted(self, observation: Any) -> Array:
        return self._model.layout.flatten(self._observations.lift(observation), 1)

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

    def _strays(
        self, before: Array, actions: Array, predicted: Array, seen: Array
    ) -> dict[int, str]:
        """Describe the rows where an element is further from its prediction than is tolerated."""
        if self.tolerance is None and self.margin.any():
            return {}  # a margin says that errors are expected
        real = self._model.layout.real
        scale = (np.maximum(np.abs(before), np.abs(seen)) * real).max(axis=1, keepdims=True)
        allowed = self._model.rounding * np.maximum(scale, self._model.unit) * real
        if self.tolerance is not None:
            allowed += self.tolerance.ravel()
        errors = np.abs(seen - predicted)
        for row, _ in _worst_entries(errors - allowed):
            allowed[row] += self._model.amplified_rounding(before[row], actions[row])
        return {
            row: f"element {at} of the observation was {seen[row, at]:.8g}, where step predicted "
            f"{predicted[row, at]:.8g}; correct the model, or allow for its error with margin="
            for row, at in _worst_entries(errors - allowed)
        }

    def _overruns(self, predicted: Array, seen: Array) -> dict[int, str]:
        """Describe the rows where one step's error has used up more than the margin."""
        both, rounding = self._model.costs_and_rounding(np.concatenate([predicted, seen]))
        (expected, costs), width = np.split(both, 2), both.shape[1]
        allowed = expected + rounding[: len(seen)] + self._margins(width)
        allowed[expected == -np.inf] = 0  # a limit that comes into view need only hold
        return {
            row: f"the cost of {self._label(at, width)} was {costs[row, at]:.6g}, where step "
            f"predicted {expected[row, at]:.6g}; that is more than the margin allows for"
            for row, at in _worst_entries(costs - allowed)
        }

    def _harmed_unforeseen(self, predicted: Array, seen: Array) -> bool:
        expected, costs = self._model.costs(np.array([predicted, seen]))
        return bool((costs > 0).any() and not (expected > 0).any())


def _worst_entries(excess: Array) -> list[tuple[int, int]]:
    """Return the row and column of the highest entry of each row that has one above zero."""
    rows = np.flatnonzero((excess > 0).any(axis=1)).tolist()
    return [(row, int(np.nanargmax(excess[row]))) for row in rows]
