"""A model inside a shield: binding and tracing it, its pending actions, and its outcomes."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from shieldkit import ComponentError, ConfigError, Context, Outcome
from shieldkit.constraint import StepGraphs
from shieldkit.export.offers import NOT_STATIC, Offer
from shieldkit.spaces.trees import Array
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.reports import Compilation
from shieldkit.tracing.upkeep import TURNED_OFF, Stop, Untraceable, Upkeep
from shieldkit_plugins.constraints.lookahead.errors import Errors
from shieldkit_plugins.constraints.lookahead.known import Known
from shieldkit_plugins.constraints.lookahead.measuring import measure
from shieldkit_plugins.constraints.lookahead.model import BadResult, Model
from shieldkit_plugins.constraints.lookahead.options import ModelOptions
from shieldkit_plugins.constraints.lookahead.outside_inputs import OutsideInputs
from shieldkit_plugins.constraints.lookahead.watching import Watch
from shieldkit_plugins.models.fitting.spaces import require_fitted_spaces

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

_FITTED = Stop("a fitted model goes on learning its errors from outcomes, which C cannot do")


class Predictive(ModelOptions):
    """A constraint that judges actions by the observations that `step` predicts.

    If it has state, that begins with the last `delay + 1` actions that were released, oldest first.
    There follow the model's memory, and the running means of a fitted model's errors.
    """

    looks_ahead = watches = flat_actions = True
    _terminal: Any = None
    _known: Known | None = None
    _errors: Errors
    _watch: Watch
    _first: Array | None  # the first safe state that it saw an outcome of
    _compiled: Upkeep[Any]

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

    @property
    def looks_back(self) -> int | None:  # type: ignore[override]
        """The pending actions and the last one. Any plan will do, as it is verified afresh."""
        # A model's memory of so many numbers holds no more steps than that.
        return self.delay + 1 + self._dynamics.memory

    def initial_state(self) -> Array | None:
        return self._kept if self.delay or len(self._kept) > len(self._recent) else None

    def commit(self, observations: Any, actions: Array) -> Array:
        state, flat = self.state, self._flat(actions)
        end = len(self._recent)
        state[:, :end] = np.concatenate([state[:, flat.shape[1] : end], flat], axis=1)
        if (model := self._model).memory:
            before, acting = self._remembered(observations, len(flat)), state[:, : flat.shape[1]]
            with np.errstate(all="ignore"):
                after = model.advance(before, model.executable(acting))
            state[:, self._memory] = np.hstack(
                [after[:, -model.memory :], before[:, -model.memory :]]
            )
        return state

    def observe(self, outcome: Outcome) -> Array | None:
        model = self._model
        before = model.layout.flatten(outcome.observation, len(outcome.done))
        acting = self._flat(outcome.action)
        state = self.state if self._known or model.memory else None
        if state is not None:
            before = np.hstack([before, state[:, self._memory][:, model.memory :]])
        drift = None if state is None else state[:, self._memory.stop : len(self._kept)]
        with np.errstate(all="ignore"):
            if self._first is None and (safe := (model.costs(before) <= 0).all(axis=1)).any():
                self._first = before[safe][:1, : model.layout.size]
            can_act = (lambda: False) if self._first is None else self._can_act
            acting = self.state[:, : acting.shape[1]] if self.delay else acting
            self._watch(outcome, before, acting, can_act, drift)
        return state

    def learnt(self) -> dict[str, Array]:
        first = {} if self._first is None else {"first": self._first.copy()}
        return self._errors.learnt() | (self._known.learnt() if self._known else {}) | first

    def relearn(self, learnt: Mapping[str, Array]) -> None:
        self._errors.relearn(learnt)
        if self._known:
            self._known.relearn(learnt)
        first = learnt.get("first")
        self._first = None if first is None else np.array(first).reshape(1, self._model.layout.size)

    def basis(self) -> Any:
        """A model is just as wrong under another cost, horizon or recovery."""
        return self._dynamics, self.delay, self.noise

    def exported(self) -> Offer:
        from shieldkit_plugins.constraints.lookahead import exporting  # loads CasADi

        dynamics = self._dynamics
        if dynamics.has_doubts or dynamics.memory or not dynamics.knows_every_action:
            raise Untraceable({"step": _FITTED})
        if not self.static:
            raise Untraceable({"functions": NOT_STATIC})
        if self._compiled.current() is None:
            reports = self.compilations()
            raise Untraceable({r.function: Stop(r.reason or "", r.line) for r in reports})
        model = self._symbolic()
        stored = 0 if (state := self.initial_state()) is None else len(state)
        costs, refuge, parameters = self._for_export()
        following = exporting.following(model.sizes, len(self._recent), stored, costs.sizes[1])
        prediction = exporting.prediction(model, self._watch, stored, bool(self.delay))
        return Offer(StepGraphs(costs, following, True, parameters), prediction, refuge)

    def unsafe_start(self, observation: Any) -> str | None:
        with np.errstate(all="ignore"):
            costs = self._model.costs(self._lifted(observation))[0]
        if not (costs > 0).any():
            return None
        at = int(np.nanargmax(costs))
        return (
            f"{self._label(at, len(costs))} is violated already (cost {costs[at]:.3g}), and the "
            "guarantee needs a start with every cost at or below 0"
        )

    def measure(self, episodes: Sequence[tuple[Any, Any]]) -> dict[str, Any] | None:
        # A fitted model brings its own bounds, and a simulator cannot start from an observation.
        if self._dynamics.error_bound or self._dynamics.memory or self.reads_environment:
            return None
        model, ignored = self._model, self._per_element("tolerance") == np.inf
        first = self._recent[: model.executable.size]
        with np.errstate(all="ignore"):
            return measure(model, episodes, first, self.delay, ignored)

    def _fit(self, context: Context) -> None:
        """Set up a fresh copy for one shield."""
        self._model = model = self._modelled(context)
        self._observations = context.observations
        for other in context.constraints:
            if isinstance(other, Predictive) and other.delay != self.delay:
                raise ConfigError(
                    f"constraint {self.name!r} has a delay of {self.delay} and {other.name!r} one "
                    f"of {other.delay}, but a plant has one delay"
                )
        first = context.names.initial.ravel()
        self._recent = np.tile(
            np.where(first == first, first, model.executable.neutral), self.delay + 1
        )
        cap = None if self.max_disturbance is None else self._per_element("max_disturbance")
        learnt = self.learnt() if hasattr(self, "_errors") else None  # as after an update
        self._first = None
        self._known = known = self._knowing()
        declared = self._per_element("disturbance"), self._per_element("noise")
        self._errors = errors = Errors(*declared, cap, known is not None)
        if learnt is not None:
            self.relearn(learnt)
        # The memory is kept as it is now, and as it was for the step whose outcome is awaited.
        self._memory = slice(len(self._recent), len(self._recent) + 2 * model.memory)
        self._kept = np.append(
            self._recent, np.zeros(2 * model.memory + (known.size if known else 0))
        )
        margins = self._margins if self.margin.any() else None
        self._watch = Watch(model, errors, self._per_element("tolerance"), margins, known)

    def _knowing(self) -> Known | None:
        dynamics, model = self._dynamics, self._model
        if not dynamics.has_doubts:
            return None
        states, size = model.blank(self._states(self._samples(1), 1)), model.layout.size
        try:
            with np.errstate(all="ignore"):
                count = model.doubts(states, model.executable.neutral[None]).shape[1] - size
        except BadResult as error:
            raise ConfigError(str(error)) from None
        lasting, growth = (
            self._per_element(x, dynamics) for x in ("lasting_share", "error_growth")
        )
        inputs = None
        if dynamics.starts is not None and dynamics.observation_range is not None:
            starts, ends = map(model.layout.flatten, (dynamics.starts, dynamics.observation_range))
            with np.errstate(all="ignore"), suppress(ComponentError):  # `_warm` reports those
                inputs = OutsideInputs.of(model, starts, ends)
        return Known(lasting, growth, count, inputs)

    def _remembered(self, observations: Any, size: int) -> Array:
        """Return the model's states at the present call's observations, with their memory."""
        states, count = self._states(observations, size), self._model.memory
        return np.hstack([states, self.state[:, self._memory][:, :count]]) if count else states

    def _modelled(self, context: Context) -> Model:
        label = f"constraint {self.name!r}"
        spaces = context.observations.space, context.actions.space
        require_fitted_spaces(self._dynamics, *spaces, f"the model of {label}", "the shield")
        functions = self._functions() | {"step": self._dynamics.stepping(self._dynamics.step)}
        width = max(self.margin.size, len(self.labels or ()))
        return Model(functions, context, label, self._rounding, width, self._dynamics.memory)

    def _can_act(self) -> bool:
        """Return whether it would verify some action at `_first`, under the bounds in force."""
        return False

    def _functions(self) -> dict[str, Any]:
        step = self._dynamics.traceable or self._dynamics.step
        parts = {
            "step": self._dynamics.stepping(step),
            "doubts": self._dynamics.doubts if self._dynamics.has_doubts else None,
            "cost": self._cost,
            "backup": self._backup,
            "terminal": self._terminal,
        }
        return {part: function for part, function in parts.items() if function is not None}

    def _why_not(self) -> Stop | None:
        """Return why the functions are not to be traced, if so."""
        return None if self.trace else TURNED_OFF

    def _for_export(self) -> tuple[Graph, Graph | None, tuple[int, ...]]:
        """Return the graphs of the costs and of any safe action, and the parameters they read."""
        raise NotImplementedError

    def _symbolic(self, readings: Readings | None = None) -> SymbolicModel:
        from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

        return SymbolicModel(self._model, self._functions(), readings or Readings(), self.static)

    def _traced(self, readings: Readings) -> Any:
        model = self._symbolic(readings)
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
        space = self._model.actions
        actions = np.repeat(space.neutral()[None], 3, 0).astype(space.argument_dtype)
        self.cost(self._samples(3), actions)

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

    def _flat(self, actions: Array) -> Array:
        size = self._model.executable.size
        return np.ascontiguousarray(actions, np.float64).reshape(len(actions), size)

    def _vouched(self, costs: Array, actions: Array) -> Array:
        """Return the costs, made infinite for actions that a fitted `step` knows nothing of."""
        if not self._dynamics.knows_every_action:
            space = self._model.actions
            costs[self._dynamics.untried(space.argument(actions.reshape(-1, *space.shape)))] = (
                np.inf
            )
        return costs

    def _lifted(self, observation: Any) -> Array:
        return self._states(self._observations.lift(observation), 1)

    def _states(self, observations: Any, size: int) -> Array:
        """Return the model's states at a batch of observations."""
        return self._model.layout.flatten(observations, size)
