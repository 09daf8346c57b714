"""The methods of `Rollouts`, on tapes. Each tape is written when it is first needed."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from shieldkit.graphs import Graph, Tape
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.spaces.trees import Array
from shieldkit.tracing.traces import Program, tape_of
from shieldkit_plugins.constraints.lookahead import loops
from shieldkit_plugins.constraints.lookahead.certificates import Certificates
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.constraints.lookahead.rules import Rule
from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel


class CompiledRollouts:
    """They only propose, unless `certificates` confirm them or the functions are `static`.

    Attributes:
        weight: Roughly how many operations one step takes.
    """

    def __init__(
        self, rollouts: Rollouts, model: SymbolicModel, rules: list[loops.SymbolicRule]
    ) -> None:
        self._rollouts, self.course = rollouts, rollouts.course
        self.traced = traced = loops.SymbolicCourse(self.course, model, rules)
        self._sizes = self.course.size, model.sizes[1]
        self.weight, self.count = traced.weight, traced.width + rollouts.ends
        self._observed = self.course.model.size - self.course.model.memory
        self._judging: dict[bool, Tape] = {}
        self._graph: Graph | None = None

    def judged(self, starts: Array, actions: Array, hasty: bool = False) -> tuple[Array, Array]:
        hasty = hasty or not self._rollouts.smooth
        if (tape := self._judging.get(hasty)) is None:
            tape = self._judging[hasty] = tape_of(partial(self._both, hasty=hasty), *self._sizes)
        return self.halves(tape(starts, NO_EXTRA, actions))

    def halves(self, both: Array) -> tuple[Array, Array]:
        return both[:, : self.count], both[:, self.count :]

    def own(self, starts: Array) -> Array:
        return self._asking(starts, NO_EXTRA, NO_EXTRA)

    def allowed(self, starts: Array, wanted: Array) -> Array:
        return self._allowing(starts, NO_EXTRA, wanted) if self.course.rules else wanted

    def run(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        both = self._running(starts, NO_EXTRA, stops)
        return both[:, :-1], both[:, -1]

    def path(self, start: Array, action: Array) -> Array:
        return self.certificates.path(start, action)

    def graph(self, extras: int) -> Graph:
        """Return the costs as a graph, whose extras are what `Course.begin` is lent."""
        if self._graph is None:
            sizes = self._observed, self._sizes[1]
            self._graph = Program(self._written, sizes, self.count, extras)
        return self._graph

    @cached_property
    def certificates(self) -> Certificates:
        tape = tape_of(partial(self._both, noting=True), *self._sizes)
        return Certificates(self._rollouts, tape, self.traced)

    @cached_property
    def _asking(self) -> Tape:
        return tape_of(lambda start, _: self.traced.asked(start), self.course.size)

    @cached_property
    def _allowing(self) -> Tape:
        allowed = self.traced.twin.allowed
        return tape_of(lambda start, wanted: allowed(start[None], wanted[None]), *self._sizes)

    @cached_property
    def _running(self) -> Tape:
        write = partial(loops.run, self.traced, self._rollouts.horizon)
        return tape_of(write, self.course.size, 1)

    def rolled(self, start: Any, action: Any, **options: bool) -> tuple[Any, ...]:
        rolled = loops.roll(self.traced, self._rollouts.horizon, start, action, **options)
        probes, probed, rounding = self.traced.probed(rolled.state)
        reserve = self._rollouts.reserve(rolled.steps, rounding)
        return rolled, reserve, [rounding, probes.ravel(), probed.ravel()]

    def _both(self, start: Any, action: Any, hasty: bool = False, noting: bool = False) -> Any:
        rolled, reserve, evidence = self.rolled(start, action, hasty=hasty, noting=noting)
        return np.concatenate([rolled.costs, reserve, *evidence * noting])

    def _written(self, given: Any, action: Any, slopes: bool) -> tuple[Any, Any]:
        n, begin = self._observed, self.course.begin
        state, lent, room = given[None, :n], given[None, n:], True
        if not slopes:  # a search is not told that the recovery's own action needs no room
            room = (self.traced.asked(begin(state, lent, 1.0)[0]) != action).any()
        rolled, reserve, _ = self.rolled(begin(state, lent, room)[0], action, slopes=slopes)
        return rolled.costs + np.where(room, reserve, 0.0), rolled.gradients


class Twins:
    """A model and the other rules on symbols, and the compiled twin of each `Rollouts` over them.

    Attributes:
        defines: Whether they are the definition, and so need no confirming.
    """

    def __init__(self, model: SymbolicModel, rules: list[Rule], static: bool) -> None:
        self._model, self._rules = model, [loops.SymbolicRule(rule) for rule in rules]
        self.defines = static and all(rule.graphs.defines for rule in self._rules)
        self._twins: dict[Rollouts, CompiledRollouts] = {}

    def of(self, rollouts: Rollouts) -> CompiledRollouts:
        if (twin := self._twins.get(rollouts)) is None:
            twin = self._twins[rollouts] = CompiledRollouts(rollouts, self._model, self._rules)
        return twin

    def prepare(self, rollouts: Rollouts) -> None:
        """Forget all but these rollouts, and write the tapes that verify them."""
        self._twins = {rollouts: (twin := self.of(rollouts))}
        twin.certificates, twin.own(np.zeros((1, rollouts.course.size)))
