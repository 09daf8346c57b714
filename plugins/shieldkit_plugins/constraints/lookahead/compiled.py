"""The methods of `Rollouts`, on tapes. Each tape is written when it is first needed."""

from __future__ import annotations

import copy
from functools import cached_property, partial
from typing import Any

import numpy as np

from shieldkit.graphs import Graph, Tape
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.spaces.trees import Array
from shieldkit.tracing.traces import Program, tape_of
from shieldkit_plugins.constraints.lookahead import loops
from shieldkit_plugins.constraints.lookahead.certificates import Certificates
from shieldkit_plugins.constraints.lookahead.errors import Errors
from shieldkit_plugins.constraints.lookahead.extremes import worst_case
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
        self._under: dict[bytes, Graph] = {}  # by the bounds on errors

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

    def total_harm(self, starts: Array, actions: Array) -> Array:
        return self._summing(starts, NO_EXTRA, actions)[:, 0]

    def path(self, start: Array, action: Array) -> Array:
        return self.certificates.path(start, action)

    def graph(self, extras: int) -> Graph:
        """Return the costs as a graph, whose extras are what `Course.begin` is lent."""
        if self._graph is None:
            sizes = self._observed, self._sizes[1]
            self._graph = Program(self._written, sizes, self.count, extras)
        return self._graph

    def in_worst_case(self, errors: Errors, extras: int) -> Graph:
        """As `graph`, under the bounds now in force. Each cost's slope is its worst case's."""
        if (bounds := errors.disturbance.tobytes()) not in self._under:
            write, sizes = (
                partial(self._stressed, copy.copy(errors)),
                (self._observed, self._sizes[1]),
            )
            self._under = {bounds: Program(write, sizes, self.count, extras)}
        return self._under[bounds]

    def begun(self, given: Any, room: Any) -> Any:
        """Return the start [1, size] of a rollout, given a graph's observation and extras."""
        n = self._observed
        return self.course.begin(given[None, :n], given[None, n:], room)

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

    @cached_property
    def _summing(self) -> Tape:
        write = partial(loops.total_harm, self.traced, self._rollouts.horizon)
        return tape_of(write, *self._sizes)

    def rolled(self, start: Any, action: Any, **options: bool) -> tuple[Any, ...]:
        rolled = loops.roll(self.traced, self._rollouts.horizon, start, action, **options)
        probes, probed, rounding = self.traced.probed(rolled.state)
        reserve = self._rollouts.reserve(rolled.steps, rounding)
        return rolled, reserve, [rounding, probes.ravel(), probed.ravel()]

    def _both(self, start: Any, action: Any, hasty: bool = False, noting: bool = False) -> Any:
        rolled, reserve, evidence = self.rolled(start, action, hasty=hasty, noting=noting)
        return np.concatenate([rolled.costs, reserve, *evidence * noting])

    def _room(self, given: Any, action: Any, slopes: bool) -> Any:
        """A search, with its slopes, is not told that the recovery's own action needs no room."""
        return True if slopes else (self.traced.asked(self.begun(given, 1.0)[0]) != action).any()

    def _written(self, given: Any, action: Any, slopes: bool) -> tuple[Any, Any]:
        room = self._room(given, action, slopes)
        rolled, reserve, _ = self.rolled(self.begun(given, room)[0], action, slopes=slopes)
        return rolled.costs + np.where(room, reserve, 0.0), rolled.gradients

    def _stressed(self, errors: Errors, given: Any, action: Any, slopes: bool) -> tuple[Any, Any]:
        room, gradients = self._room(given, action, slopes), []

        def judged(starts: Any, _: Any, slopes: bool = False) -> tuple[Any, Any]:
            found = self._each_case(starts, action, slopes)
            gradients.append(found.get("gradients"))
            return found["costs"], found["reserves"]

        start, how = self.begun(given, room), partial(judged, slopes=slopes)
        bare, reserve = worst_case(self.course, errors, start, action[None], how, judged)
        return bare[0] + np.where(room, reserve[0], 0.0), gradients[-1]

    def _each_case(self, starts: Any, action: Any, slopes: bool) -> Any:
        """Write one loop over the cases, so that the code holds a rollout only once."""
        count, width = len(starts), self.count
        numbers = np.arange(1.0, count + 1)[:, None]
        before = {
            "state": action,
            "costs": np.zeros((count, width)),
            "reserves": np.zeros((count, width)),
        }
        if slopes:
            before |= {
                "highest": np.full(width, -np.inf),
                "gradients": np.zeros((width, len(action))),
            }
        # Only the exact case, which is the first, must arrive.
        arrival = np.arange(width) >= width - bool(self.course.recovery.dwell)

        def one_case(old: Any, turn: Any) -> tuple[dict[str, Any], Any]:
            start = starts[0]
            for case in range(1, count):
                start = np.where(turn == case + 1, starts[case], start)
            rolled, reserve, _ = self.rolled(start, action, slopes=slopes)
            new = {"state": action, "costs": np.where(turn == numbers, rolled.costs, old["costs"])}
            new["reserves"] = np.where(turn == numbers, reserve, old["reserves"])
            if slopes:
                rose = (rolled.costs > old["highest"]) & ((turn == 1) | ~arrival)
                new["highest"] = np.where(rose, rolled.costs, old["highest"])
                new["gradients"] = np.where(rose[:, None], rolled.gradients, old["gradients"])
            return new, turn < count

        return loops.repeated(before, one_case, count)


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
