"""The user's model as traces. Importing this loads CasADi."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shieldkit.spaces import BoxActions
from shieldkit.spaces.layout import Layout
from shieldkit.tracing.arrays import Traced
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.tracer import trace
from shieldkit.tracing.traces import MAX_GRADIENT_OPERATIONS, TOO_STEEP, Trace
from shieldkit.tracing.upkeep import Stop, Untraceable
from shieldkit_plugins.constraints.lookahead.model import STEPPED, Model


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
        self.smooth = isinstance(model.actions, BoxActions)
        for part, function in functions.items():
            spaces = (
                [model.stepped.space, model.actions.space]
                if part in STEPPED
                else [model.layout.space]
            )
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
        self.sizes = model.size, math.prod(model.actions.shape)
        self.weight = sum(each.weight for each in self.traces.values())
        if not stops and self.weight * self.sizes[1] * self.smooth > MAX_GRADIENT_OPERATIONS:
            stops = {"step": TOO_STEEP}
        if stops:
            raise Untraceable(stops)
        self.width = self.traces["cost"].count

    def advance(self, state: Any, action: Any) -> Any:
        return self.traces["step"](self._seen(state, "step"), action)

    def doubts(self, state: Any, action: Any) -> Any:
        return self.traces["doubts"](self._seen(state, "doubts"), action)

    def costs(self, state: Any, part: str = "cost") -> Any:
        costs = self.traces[part](self._seen(state))
        return costs + np.where((state != state).any(keepdims=True), math.nan, -0.0)

    def backup(self, state: Any) -> Any:
        """Return the backup's action as it would be executed."""
        action = self.traces["backup"](self._seen(state))
        return self.model.executable(action) if self.smooth else action

    def probed(self, state: Any) -> tuple[Any, Any, Any]:
        """Return the probes of `costs_and_rounding`, their costs, and that rounding."""
        probes = self.model.probes(state[None])[:, 0]
        costs: Any = np.stack([self.traces["cost"].unguarded(self._seen(p))[:-1] for p in probes])
        moved: Any = np.full_like(
            costs[0], -0.0
        )  # unlike 0.0, it takes no instruction to add or choose
        for other in costs[1:]:
            reached = other.registers != costs.registers[0]  # a probe leaves most costs alone
            moved[reached] = abs(other[reached] - costs[0][reached]) + moved[reached]
        return probes, costs, np.where(moved < math.inf, moved, -0.0)

    def tangents(
        self, part: str, state: Any, moves: Any, action: Any = None, turns: Any = None
    ) -> Any:
        """Return how a function's results move, [d, k], as the state and the action do."""
        return self.traces[part].tangents(
            (seen := self._seen(state, part), action), (moves[:, : len(seen)], turns)
        )

    def first_tangents(self, state: Any, action: Any) -> tuple[Any, Any]:
        """Return how the state [d, n] and the action [d, d] move with the action's elements."""
        recorder = state.recorder
        zero, one = recorder.assembler.zero, recorder.assembler.constant(1.0)
        unit = np.where(np.eye(len(action)), one, zero)
        return Traced(recorder, np.full((len(action), len(state)), zero)), Traced(recorder, unit)

    def _seen(self, state: Any, part: str = "cost") -> Any:
        """Return the state as `Model.call` gives it to a function."""
        real = (self.model.stepped if part in STEPPED else self.model.layout).real
        state = state[: len(real)]
        return state if real.all() else np.where(real, state, np.rint(np.nan_to_num(state)))

    def _read_step(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        return _rows(self.model.stepped, result, size, as_array, "fiub", "the next observations")

    def _read_doubts(self, result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        return self.model.joined_doubts(result, size, as_array)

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
        space, kinds = self.model.executable, "fiub" if self.smooth else "iub"
        actions = _rows(
            Layout(self.model.actions.space), result, size, as_array, kinds, "an action"
        )
        if self.smooth:
            return actions
        return np.where((space.low <= actions) & (actions <= space.high), actions, math.nan)


def _rows(
    layout: Layout, result: Any, size: int, as_array: Callable[[Any], Any], kinds: str, what: str
) -> Any:
    blocks = [as_array(part) for part in layout.split(result)]
    for block, leaf in zip(blocks, layout.leaves.values(), strict=True):
        _require(block.shape == (size, *(leaf.shape or ())) and block.dtype.kind in kinds, what)
    return np.concatenate([block.reshape(size, -1).astype(float) for block in blocks], axis=1)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what} for each observation")
