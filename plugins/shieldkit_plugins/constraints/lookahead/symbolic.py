"""The user's model as traces, and its rollouts as a loop on a tape. Importing this loads CasADi."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit.graphs import machine
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit.tracing.arrays import Traced, lifted
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.tracer import trace
from shieldkit.tracing.traces import MAX_GRADIENT_OPERATIONS, TOO_STEEP, Trace
from shieldkit.tracing.upkeep import Stop, Untraceable
from shieldkit_plugins.constraints.lookahead.model import Model


class SymbolicModel:
    """What `Model` does for a batch of numbers, for one flat state of symbols.

    Args:
        functions: Those of `step`, `cost`, `backup` and `terminal` that the constraint has.

    Attributes:
        weight: Roughly how many operations one step takes.
    """

    def __init__(
        self, model: Model, functions: Mapping[str, Any], readings: Readings, static: bool
    ) -> None:
        self.model, self.traces, stops = model, dict[str, Trace](), dict[str, Stop]()
        for part, function in functions.items():
            spaces = [model.layout.space, *[model.actions.space] * (part == "step")]
            read = getattr(self, f"_read_{part}")
            try:
                self.traces[part] = trace(
                    part,
                    function,
                    spaces,
                    read,
                    readings,
                    batched=True,
                    static=static,
                    layers=True,
                    widened=True,
                )
            except Untraceable as error:
                stops |= error.stops
        self.smooth = isinstance(model.actions, BoxActions)
        self.sizes = model.layout.size, math.prod(model.actions.shape)
        self.weight = sum(each.weight for each in self.traces.values())
        if not stops and self.weight * self.sizes[1] * self.smooth > MAX_GRADIENT_OPERATIONS:
            stops = {"step": TOO_STEEP}
        if stops:
            raise Untraceable(stops)
        self.width = self.traces["cost"].count

    def advance(self, state: Any, action: Any) -> Any:
        return self.traces["step"](self._seen(state), action)

    def costs(self, state: Any, part: str = "cost") -> Any:
        costs = self.traces[part](self._seen(state))
        return costs + np.where((state != state).any(keepdims=True), math.nan, -0.0)

    def action(self, state: Any) -> Any:
        """Return the backup's action as it would be executed."""
        action = self.traces["backup"](self._seen(state))
        if self.model.actions.dtype != np.float32:
            return action
        return action.like(action.recorder.apply(machine.SINGLE, action.registers))

    def probed(self, state: Any) -> tuple[Any, Any, Any]:
        """Return the probes of `Model.costs_and_rounding`, their costs, and that rounding."""
        probes = self.model.probes(state[None])[:, 0]
        costs: Any = np.stack([self.traces["cost"].unguarded(self._seen(p))[:-1] for p in probes])
        moved: Any = np.zeros_like(costs[0])
        for other in costs[1:]:
            reached = other.registers != costs.registers[0]  # a probe leaves most costs alone
            moved[reached] += abs(other[reached] - costs[0][reached])
        return probes, costs, np.where(moved < math.inf, moved, 0.0)

    def tangents(
        self, part: str, state: Any, moves: Any, action: Any = None, turns: Any = None
    ) -> Any:
        """Return how a function's results move, [d, k], as the state and the action do."""
        return self.traces[part].tangents((self._seen(state), action), (moves, turns))

    def first_tangents(self, state: Any, action: Any) -> tuple[Any, Any]:
        """Return how the state [d, n] and the action [d, d] move with the action's elements."""
        recorder = state.recorder
        zero, one = recorder.assembler.zero, recorder.assembler.constant(1.0)
        unit = np.where(np.eye(len(action)), one, zero)
        return Traced(recorder, np.full((len(action), len(state)), zero)), Traced(recorder, unit)

    def _seen(self, state: Any) -> Any:
        """Return the state as `Layout.unflatten` gives it to a function."""
        real = self.model.layout.real
        return state if real.all() else np.where(real, state, np.rint(np.nan_to_num(state)))

    def _read_step(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        layout = self.model.layout
        blocks = [as_array(part) for part in layout.split(result)]
        for block, leaf in zip(blocks, layout.leaves.values(), strict=True):
            _require(block.shape == (size, *(leaf.shape or ())), "the next observations")
        return np.concatenate([block.reshape(size, -1).astype(float) for block in blocks], axis=1)

    def _read_cost(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        costs = as_array(result)
        _require(costs.dtype.kind in "fiu" and costs.shape[:1] == (size,), "a row of numbers")
        _require(costs.size and costs.ndim < 3, "a row of numbers")
        return costs.reshape(size, -1).astype(float)

    def _read_terminal(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        if (distances := as_array(result)).dtype == bool:
            distances = np.where(distances, -math.inf, 1.0)
        return self._read_cost(distances, size, as_array).max(axis=1, keepdims=True)

    def _read_backup(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        space, actions = self.model.actions, as_array(result)
        smooth, low, high = isinstance(space, BoxActions), space.low.ravel(), space.high.ravel()
        _require(actions.shape == (size, *space.shape), "an action")
        _require(actions.dtype.kind in ("fiu" if smooth else "iub"), "an action")
        actions = actions.reshape(size, -1).astype(float)
        if smooth:
            return np.minimum(np.maximum(actions, low), high)
        return np.where((low <= actions) & (actions <= high), actions, math.nan)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what} for each observation")


class Rolled(NamedTuple):
    """What `Rollouts.peaks` finds, for one rollout, and what else the loop leaves behind.

    Attributes:
        costs: The highest of each cost, and then the terminal set's if there is one.
        own: Whether the first action was the backup's.
        gradients: Those of `costs`, [k, d], if they were asked for.
    """

    costs: Any
    steps: Any
    state: Any
    own: Any
    gradients: Any


def roll(
    model: SymbolicModel, horizon: int, start: Any, first: Any, slopes: bool, noting: bool
) -> Rolled:
    """Write the loop of one rollout, as `Rollouts.peaks` defines it.

    With `noting`, each step is noted as: whether it is the first, the state, the backup's action,
    the action taken, the next state, its costs, and its distance from the terminal set.
    """
    recorder, width, ends = start.recorder, model.width, "terminal" in model.traces
    before: dict[str, Any] = {"state": start, "top": start, "own": 0.0, "away": 0.0}
    before |= {"peaks": np.full(width, -math.inf), "steps": np.ones(width), "highest": -math.inf}
    before |= {"harmed": 0.0, "unknown": 0.0}
    if slopes:
        before["moves"], unit = model.first_tangents(start, first)
        before |= {
            "slopes": np.zeros((len(first), width)),
            "away_slopes": np.zeros((len(first), 1)),
        }
    shapes = {name: np.shape(value) for name, value in before.items()}

    def packed(values: Mapping[str, Any]) -> list[int]:
        return [
            r for name in shapes for r in lifted(recorder, values[name]).registers.ravel().tolist()
        ]

    def unpacked(registers: list[int]) -> dict[str, Any]:
        cuts = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = zip(shapes.items(), np.split(np.array(registers), cuts[:-1]), strict=True)
        return {name: Traced(recorder, part.reshape(shape)) for (name, shape), part in parts}

    def one_step(registers: list[int], counter: int) -> tuple[list[int], int]:
        old, turn = unpacked(registers), Traced(recorder, counter)
        opening, asked = turn == 1, model.action(old["state"])
        action = np.where(opening, first, asked)
        state = model.advance(old["state"], action)
        costs = model.costs(state)
        away = model.costs(state, "terminal")[0] if ends else lifted(recorder, math.inf)
        if noting:
            for noted in (opening, old["state"], asked, action, state, costs, away):
                recorder.assembler.note(noted.registers.ravel().tolist())

        over, worst = costs > 0, costs.max()
        harmed = np.logical_or(old["harmed"], over.any())
        unknown = (worst != worst) & ~harmed  # a model may diverge once things have gone wrong
        if not model.smooth:
            costs = costs + over * (horizon - turn)
        rose = costs > old["peaks"]
        peaks = np.where(rose, costs, old["peaks"])
        highest = peaks.max()
        new = {
            "state": state,
            "top": np.where(
                opening | (model.smooth & (highest > old["highest"])), state, old["top"]
            ),
            "own": np.where(opening, (asked == first).all(), old["own"]),
            "away": np.where(turn == horizon, away, -math.inf),
            "peaks": peaks,
            "steps": np.maximum(old["steps"], rose * turn) if model.smooth else old["steps"],
            "highest": highest,
            "harmed": harmed,
            "unknown": unknown,
        }
        if slopes:
            turns = np.where(opening, unit, model.tangents("backup", old["state"], old["moves"]))
            new["moves"] = moves = model.tangents("step", old["state"], old["moves"], action, turns)
            new["slopes"] = np.where(rose, model.tangents("cost", state, moves), old["slopes"])
            new["away_slopes"] = (
                model.tangents("terminal", state, moves) if ends else old["away_slopes"]
            )
        stops = unknown | (away <= 0) | (harmed & (not model.smooth))
        return packed(new), (~stops).registers.item()

    last = unpacked(recorder.assembler.repeat(packed(before), one_step, horizon))
    costs = np.where(last["unknown"], math.nan, last["peaks"])
    if ends:
        away = last["away"]
        costs = np.append(costs, np.where((away != away) & (last["harmed"] != 0), -math.inf, away))
    gradients = None
    if slopes:
        away_slopes = np.where(last["away"] > -math.inf, last["away_slopes"], 0.0)
        gradients = np.hstack([last["slopes"], *[away_slopes] * ends]).T
        gradients = np.where(np.isfinite(gradients), gradients, 0.0)
    steps: Array = last["steps"] if model.smooth else np.ones(width)
    return Rolled(costs, steps, last["top"], last["own"] != 0, gradients)
