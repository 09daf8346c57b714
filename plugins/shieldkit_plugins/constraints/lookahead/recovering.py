"""Allow an action if a recovery can follow it. `BackupRollout` and `Avoid` differ only in which."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shieldkit import ConfigError, Context, Linearization
from shieldkit.spaces import BoxActions, trees
from shieldkit.spaces.differences import differentiate
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.course import Course, Recovery
from shieldkit_plugins.constraints.lookahead.extremes import worst_case
from shieldkit_plugins.constraints.lookahead.predictive import Predictive
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.constraints.lookahead.rules import Rules, rules_of
from shieldkit_plugins.constraints.lookahead.wording import why_blocked
from shieldkit_plugins.models.dynamics import UNTRIED

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit_plugins.constraints.lookahead.compiled import CompiledRollouts, Twins
    from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

MAX_HORIZON = 100_000
# With more elements in error than this, a tape of their extreme cases takes too long to write.
_MOST_ON_A_TAPE = 16


class Recovering(Predictive):
    """The cost of an action is the highest along a rollout in which the recovery follows it.

    Any action but the recovery's own must have *room*: the margin, an allowance for rounding, and
    wider bounds on errors. So the recovery's own action still passes at the next step.
    """

    rolls_out = True
    exported = Predictive.exported  # a class that defines `cost` inherits no offer
    #: What explanations call the recovery.
    _rescuer: str
    _recovery: Recovery
    _steps: int

    def bind(self, context: Context) -> Self:
        bound = super().bind(context)
        stored = bound.initial_state()
        kept = np.ravel([] if stored is None else stored)[: len(bound._kept)]
        if bound._stateful and not np.array_equal(kept, bound._kept):
            raise ConfigError(
                f"constraint {self.name!r} must keep its recent actions, for a delay or for the "
                "other rules; in a subclass, put further state after the parent's `initial_state`"
            )
        bound._prepare()
        return bound

    def cost(self, observations: Any, actions: Array) -> Array:
        """Return each cost's highest; then the other rules' and the terminal set's, if any."""
        states, flat = self._states(observations, len(actions)), self._flat(actions)
        with np.errstate(all="ignore"):
            return self._vouched(self._costs(states, self._lent(len(states)), flat), actions)

    def graph(self) -> Graph | None:
        twins = self._compiled.current() if self.static else self._compiled.fresh()
        if twins is None or self._known:
            return None
        erring = np.count_nonzero(self._errors.disturbance + self._errors.noise)
        return self._graph_of(twins.of(self._rollouts())) if erring <= _MOST_ON_A_TAPE else None

    def extra(self) -> Array:
        return self._lent(1)

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        # The reserve moves in small jumps, which would spoil the default's differences.
        box, states = self._model.actions, self._states(observations, len(actions))
        assert isinstance(box, BoxActions)
        starts = self._rollouts().course.begin(states, self._lent(len(states)), True)

        def both(rows: Array, points: Array) -> Array:
            return np.hstack(self._estimated(starts[rows], self._flat(points)))

        with np.errstate(all="ignore"):
            values, slopes = differentiate(both, actions, box)
        bare, reserve = np.hsplit(values, 2)
        slopes = slopes[:, : bare.shape[1]]
        return Linearization(bare + reserve, np.where(np.isfinite(slopes), slopes, 0.0))

    def safe_action(self, observations: Any) -> Any:
        states = self._states(observations, trees.size(observations))
        starts = self._rollouts().course.begin(states, self._lent(len(states)), False)
        with np.errstate(all="ignore"):
            return self._as_given(self._own(starts))

    def lasting_cost(self, observations: Any, actions: Array) -> Array:
        """Return the harm along the whole rollout, which is less the sooner the recovery ends it.

        The worst moment alone cannot say that, since an action may come too late to change it.
        """
        rollouts, states = self._rollouts(), self._states(observations, len(actions))
        # Only other rules make NumPy slow enough to be worth writing a tape in mid-decision.
        guide = self._guide() if self._rules else rollouts
        with np.errstate(all="ignore"):
            starts = rollouts.course.begin(states, self._lent(len(states)), False)
            harm: Array = guide.total_harm(starts, self._flat(actions))
        return harm

    def explain(self, observation: Any, action: Any) -> str | None:
        actions, rollouts = self._flat(np.array([action])), self._rollouts()
        if self._vouched(np.zeros(1), actions)[0]:
            return UNTRIED
        with np.errstate(all="ignore"):
            start = rollouts.course.begin(self._lifted(observation), self._lent(1), True)
            path = self._guide().path(start, actions)
            if (path[:, rollouts.course.breach] > 0).any():  # naming a rule takes its memory
                path = rollouts.path(start, actions)
            strict = partial(self._estimated, start, actions)
            return why_blocked(rollouts, path, strict, self._label, self._rescuer)

    def initial_state(self) -> Array | None:
        return self._kept if self._rollouts().course.remembers else None

    def borrows(self) -> Mapping[str, int]:
        return self._rules.borrowed

    def _fit(self, context: Context) -> None:
        super()._fit(context)
        self._others = rules_of(context, self._model.layout, self.name)
        self._parameters = context.names.parameters

    def _follow(self, recovery: Recovery, steps: int) -> None:
        """Take this recovery, for rollouts that see `steps` steps past the delay."""
        self._recovery, self._steps = recovery, steps + self.delay
        self._rules = Rules(self._others, self._model.layout, self._steps)
        self._by_erring = [
            self._rollouts_of(recovery, self._rules, self._steps, erring)
            for erring in (bool(self._known), True)
        ]
        self._stateful = self._by_erring[0].course.remembers

    def _rollouts_of(self, recovery: Recovery, rules: Rules, steps: int, erring: bool) -> Rollouts:
        parameters = len(self._parameters.flat)
        course = Course(self._model, recovery, rules, self.delay, erring, parameters, self._known)
        return Rollouts(course, steps, self._margins)

    def _compile(self, model: SymbolicModel) -> Twins:
        from shieldkit_plugins.constraints.lookahead.compiled import Twins

        return Twins(model, self._others, self.static)

    def _for_export(self) -> tuple[Graph, Graph | None, tuple[int, ...]]:
        from shieldkit_plugins.constraints.lookahead import exporting  # loads CasADi

        compiled, extras = self._guide(), self._fresh_lent().shape[1]
        sizes = self._model.size, self._model.executable.size
        parameters = range(self._with_parameters(np.zeros((1, 0))).size)
        own = exporting.own_action(compiled, sizes, extras)
        return self._graph_of(compiled), own, tuple(parameters)

    def _graph_of(self, compiled: CompiledRollouts) -> Graph:
        extras, errors = self._fresh_lent().shape[1], self._errors
        return compiled.in_worst_case(errors, extras) if errors.any else compiled.graph(extras)

    def _warm(self) -> None:
        states, lent = self._states(self._samples(3), 3), self._fresh_lent().repeat(3, axis=0)
        rollouts, neutral = self._rollouts(), self._model.executable.neutral
        with np.errstate(all="ignore"):
            rollouts.follow(rollouts.course.begin(states, lent, False), 1)
            self._costs(states, lent, np.tile(neutral, (3, 1)))

    def _prepare(self) -> None:
        """Write the tapes that decisions need, so that none has to."""
        if (twins := self._compiled.built) is not None:
            twins.prepare(self._rollouts())

    def _rollouts(self) -> Rollouts:
        return self._by_erring[self._errors.any]

    def _guide(self, rollouts: Rollouts | None = None) -> Any:
        """Return the quickest way to roll out, which may be stale."""
        twins, rollouts = self._compiled.built, rollouts or self._rollouts()
        return rollouts if twins is None else twins.of(rollouts)

    def _lent(self, size: int) -> Array:
        """Return what `Course.begin` reads, in the rows of the present call."""
        return self._with_parameters(self.state if self._stateful else np.zeros((size, 0)))

    def _fresh_lent(self) -> Array:
        """As `_lent`, for one environment whose episode starts."""
        stored = self.initial_state() if self._stateful else None
        lent = np.append([] if stored is None else stored, self._rules.fresh)
        return self._with_parameters(lent[None])

    def _with_parameters(self, state: Array) -> Array:
        if not (self._rules and len(values := self._parameters.flat)):
            return state
        return np.concatenate([state, values[None].repeat(len(state), axis=0)], axis=1)

    def _as_given(self, actions: Array) -> Any:
        space = self._model.actions
        actions = np.where(actions == actions, actions, self._model.executable.neutral)
        return space.argument(actions.reshape(len(actions), *space.shape))

    def _own(self, starts: Array) -> Array:
        """Return the recovery's own first actions. A tape's may differ in the last place."""
        twins = self._compiled.built
        if twins is not None and (twins.defines or self._backup is None):
            actions: Array = self._guide().own(starts)
            if np.isfinite(actions).all():
                return actions
        return self._rollouts().own(starts)

    def _costs(self, states: Array, lent: Array, actions: Array) -> Array:
        twins, course = self._compiled.current(), self._rollouts().course
        if twins is not None and twins.defines and not course.erring:
            costs: Array = self._guide().graph(lent.shape[1]).costs(states, lent, actions)
            return costs
        starts = course.begin(states, lent, True)
        room = (self._own(starts) != actions).any(axis=1, keepdims=True)
        starts[:, course.room] = room
        bare, reserve = self._in_worst_case(starts, actions, self._verified)
        return np.where(room, bare + reserve, bare)

    def _verified(self, starts: Array, actions: Array) -> tuple[Array, Array]:
        """As `Rollouts.judged`, by the definition."""
        if (twins := self._compiled.built) is not None:
            compiled: CompiledRollouts = self._guide()
            if twins.defines:
                return compiled.judged(starts, actions)
            confirmed, stale = compiled.certificates.judged(starts, actions)
            if confirmed is not None:
                return compiled.halves(confirmed)
            if stale:
                self._compiled.discard()
        return self._rollouts().judged(starts, actions)

    def _estimated(self, starts: Array, actions: Array) -> tuple[Array, Array]:
        """As `Rollouts.judged` in the worst case. Mostly, `graph` has the quick answer."""
        judged = self._guide().judged if self._errors.any else self._rollouts().judged
        return self._in_worst_case(starts, actions, judged)

    def _in_worst_case(self, starts: Array, actions: Array, judged: Any) -> tuple[Array, Array]:
        if not (self._errors.any and len(starts)):
            both: tuple[Array, Array] = judged(starts, actions)
            return both
        course = self._rollouts().course
        return worst_case(course, self._errors, starts, actions, judged, self._guide().judged)

    def _can_act(self) -> bool:
        assert self._first is not None
        starts = self._rollouts().course.begin(self._first, self._fresh_lent(), False)
        return bool((self._estimated(starts, self._own(starts))[0] <= 0).all())
