"""A course as traces, and its rollouts as loops on a tape. Importing this loads CasADi."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit.graphs import Graph
from shieldkit.spaces.trees import Array
from shieldkit.step_graphs import step_graphs
from shieldkit.tracing.arrays import Traced, lifted
from shieldkit.tracing.traces import Trace, composed
from shieldkit.tracing.upkeep import Stop, Untraceable
from shieldkit_plugins.constraints.lookahead.course import Course
from shieldkit_plugins.constraints.lookahead.rollouts import harm_in, turn_of
from shieldkit_plugins.constraints.lookahead.rules import Rule
from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel


class _BatchOfOne:
    """A `Model`'s twin, whose batches hold one row of symbols."""

    def __init__(self, model: SymbolicModel) -> None:
        self._model, self.executable = model, model.model.executable
        self.observed, self.probes = model.model.observed, model.model.probes

    def advance(self, states: Any, actions: Any) -> Any:
        return self._model.advance(states[0], actions[0])[None]

    def doubts(self, states: Any, actions: Any) -> Any:
        return self._model.doubts(states[0], actions[0])[None]

    def costs(self, states: Any) -> Any:
        return self._model.costs(states[0])[None]

    def backup(self, states: Any) -> Any:
        return self._model.backup(states[0])[None]

    def away(self, states: Any) -> Any:
        return self._model.costs(states[0], "terminal")


class SymbolicRule:
    """A `Rule`'s twin, from the constraint's graphs."""

    def __init__(self, rule: Rule) -> None:
        try:
            self.graphs = step_graphs(rule.other.bound)
        except Untraceable as error:
            why = next(iter(error.stops.values()))
            stop = Stop(f"it must obey {rule.other.name!r}, where {why.reason}", why.line)
            raise Untraceable({"step": stop}) from None

    def costs(self, *given: Any) -> Any:
        return self._applied(self.graphs.costs, *given)

    def following(self, seen: Any, state: Any, *rest: Any) -> Any:
        graph = self.graphs.following
        return state if graph is None else self._applied(graph, seen, state, *rest)

    def _applied(self, graph: Graph, seen: Any, state: Any, actions: Any, parameters: Any) -> Any:
        read = parameters[:, np.array(self.graphs.parameters, np.int64)]
        joined: Any = np.concatenate([seen, state, read, actions], axis=1)
        inputs = joined.registers.ravel().tolist()
        return Traced(seen.recorder, [seen.recorder.assembler.inline(graph.tape, inputs)])


class SymbolicCourse:
    """What a `Course` does, for one flat state of symbols.

    Attributes:
        twin: The course itself, on symbols.
        asks: Whether the recovery is the user's code.
        doubted: The part of the course that real functions must confirm.
        width: How many costs it has.
        reads: Which elements of the judged state they depend on.
        weight: Roughly how many operations one step takes.
    """

    def __init__(self, course: Course, model: SymbolicModel, rules: list[SymbolicRule]) -> None:
        self.course, self.model, self.asks = course, model, "backup" in model.traces
        trusted = not self.asks and all(rule.graphs.defines for rule in rules)
        self.doubted = course.to_confirm(rules=not trusted)
        self.twin = twin = course.with_parts(_BatchOfOne(model), rules)
        units = (course.delay + 2) * sum(trace.units for trace in model.traces.values())

        def trace(method: Callable[..., Any], size: int, acted: int = 0) -> Trace:
            arguments = 2 if acted else 1
            return composed(
                lambda *given: method(*(each[None] for each in given[:arguments])),
                size,
                acted,
                units,
            )

        self.advance = trace(twin.advance, course.size, model.sizes[1])
        self.asked, self.costs = trace(twin.asked, course.size), trace(twin.costs, course.judged)
        self.away = trace(twin.away, course.judged) if course.recovery.dwell else None
        self.width, self.reads = self.costs.count, np.ones(course.judged, bool)
        read = model.traces["cost"].reads
        self.reads[: len(read)] = read
        self.weight = self.advance.weight + self.asked.weight + self.costs.weight

    def probed(self, state: Any) -> tuple[Any, Any, Any]:
        """As `SymbolicModel.probed`."""
        course = self.course
        _, costs, rounding = self.model.probed(state[course.plant])
        if count := course.further_costs:
            further = np.repeat(self.costs(state)[None, -count:], len(costs), axis=0)
            costs = np.concatenate([costs, further], axis=1)
            rounding = np.append(rounding, np.zeros(count))
        return self.twin.probes(state[None])[:, 0], costs, rounding


class Rolled(NamedTuple):
    """What `Rollouts.peaks` finds, for one rollout.

    Attributes:
        costs: The highest of each cost, and then the terminal set's if there is one.
        gradients: Those of `costs`, [k, d], if they were asked for.
    """

    costs: Any
    steps: Any
    state: Any
    gradients: Any


def roll(
    traced: SymbolicCourse,
    horizon: int,
    start: Any,
    first: Any,
    *,
    hasty: bool = False,
    slopes: bool = False,
    noting: bool = False,
) -> Rolled:
    """Write the loop of one rollout, as `Rollouts.peaks` defines it.

    With `noting`, each step is noted as: whether it is the first, the state, the recovery's action,
    the action taken, the next state, its costs, and its distance from the terminal set.
    """
    recorder, width, course = start.recorder, traced.width, traced.course
    smooth, judged, away_of = traced.model.smooth, slice(course.judged), traced.away
    hasty = hasty or not smooth
    before: dict[str, Any] = {"state": start, "top": start[judged], "away": 0.0, "harmed": 0.0}
    before |= {"peaks": np.full(width, -math.inf), "steps": np.ones(width), "highest": -math.inf}
    before["unknown"] = 0.0
    if slopes:
        still, unit = traced.model.first_tangents(start, first)
        before["moves"] = still[:, : course.moving]
        before["slopes"] = np.zeros((len(first), width))
        before["away_slopes"] = np.zeros((len(first), 1))

    def one_step(old: Mapping[str, Any], turn: Any) -> tuple[dict[str, Any], Any]:
        opening, asked = turn == 1, traced.asked(old["state"])
        action = np.where(opening, first, asked)
        state = traced.advance(old["state"], action)
        costs = traced.costs(state[judged])
        away = away_of(state[judged])[0] if away_of else lifted(recorder, math.inf)
        if noting:
            was, now = old["state"][: traced.doubted.noted], state[: traced.doubted.noted]
            for noted in (opening, was, asked, action, now, costs, away):
                recorder.assembler.note(noted.registers.ravel().tolist())

        over, worst = costs > 0, costs.max()
        harmed = np.logical_or(old["harmed"], over.any())
        unknown = (worst != worst) & ~harmed  # a model may diverge once things have gone wrong
        if hasty:
            costs = costs + over * (horizon - turn)
        rose = costs > old["peaks"]
        peaks = np.where(rose, costs, old["peaks"])
        highest = peaks.max()
        at_top = opening | (smooth & (highest > old["highest"]))
        new = {
            "state": state,
            "top": np.where(traced.reads, np.where(at_top, state[judged], old["top"]), old["top"]),
            "away": np.where(turn == horizon, away, -math.inf),
            "peaks": peaks,
            "steps": np.maximum(old["steps"], rose * turn) if smooth else old["steps"],
            "highest": highest,
            "harmed": harmed,
            "unknown": unknown,
        }
        if slopes:
            moves = np.concatenate([old["moves"], still[:, course.moving :]], axis=1)
            turns = traced.asked.tangents((old["state"], None), (moves, None))
            turns = np.where(opening, unit, turns)
            moves = traced.advance.tangents((old["state"], action), (moves, turns))
            point = (state[judged], None), (moves[:, judged], None)
            new["moves"] = moves[:, : course.moving]
            new["slopes"] = np.where(rose, traced.costs.tangents(*point), old["slopes"])
            new["away_slopes"] = away_of.tangents(*point) if away_of else old["away_slopes"]
        return new, ~(unknown | (away <= 0) | (harmed & hasty))

    last = repeated(before, one_step, horizon)
    costs = np.where(last["unknown"], math.nan, last["peaks"])
    if away_of:
        away = last["away"]
        costs = np.append(costs, np.where((away != away) & (last["harmed"] != 0), -math.inf, away))
    gradients = None
    if slopes:
        away_slopes = np.where(last["away"] > -math.inf, last["away_slopes"], 0.0)
        gradients = np.hstack([last["slopes"], *[away_slopes] * bool(away_of)]).T
        gradients = np.where(np.isfinite(gradients), gradients, 0.0)
    steps: Array = last["steps"] if smooth else np.ones(width)
    return Rolled(costs, steps, last["top"], gradients)


def run(traced: SymbolicCourse, most: int, start: Any, stop: Any) -> Any:
    """Write the loop of `Rollouts.run`. Return the last state, and then its worst cost."""

    def one_step(old: Mapping[str, Any], _: Any) -> tuple[dict[str, Any], Any]:
        state, worst, goes_on = turn_of(traced.twin, old["state"][None], stop[None])
        return {"state": state[0], "worst": worst[0]}, goes_on[0]

    last = repeated({"state": start, "worst": 0.0}, one_step, most)
    return np.append(last["state"], last["worst"])


def total_harm(traced: SymbolicCourse, horizon: int, start: Any, first: Any) -> Any:
    """Write the loop of `Rollouts.total_harm`."""

    def one_step(old: Mapping[str, Any], turn: Any) -> tuple[dict[str, Any], Any]:
        state = traced.advance(old["state"], np.where(turn == 1, first, traced.asked(old["state"])))
        harm = old["harm"] + harm_in(traced.twin, state[None])
        return {"state": state, "harm": harm}, turn < horizon

    return repeated({"state": start, "harm": np.zeros(1)}, one_step, horizon)["harm"]


def repeated(
    before: Mapping[str, Any], body: Callable[..., tuple[dict[str, Any], Any]], most: int
) -> dict[str, Any]:
    """As `Assembler.repeat`, for named arrays, of which `state` holds symbols."""
    recorder = before["state"].recorder
    shapes = {name: np.shape(value) for name, value in before.items()}

    def packed(values: Mapping[str, Any]) -> list[int]:
        return [
            r for name in shapes for r in lifted(recorder, values[name]).registers.ravel().tolist()
        ]

    def unpacked(registers: list[int]) -> dict[str, Any]:
        cuts = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = zip(shapes.items(), np.split(np.array(registers), cuts[:-1]), strict=True)
        return {name: Traced(recorder, part.reshape(shape)) for (name, shape), part in parts}

    def one_turn(registers: list[int], counter: int) -> tuple[list[int], int]:
        new, goes_on = body(unpacked(registers), Traced(recorder, counter))
        return packed(new), goes_on.registers.item()

    return unpacked(recorder.assembler.repeat(packed(before), one_turn, most))
