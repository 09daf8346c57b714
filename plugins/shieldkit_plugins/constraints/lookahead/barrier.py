"""A discrete-time control barrier function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit.tracing.upkeep import DISCRETE, Stop
from shieldkit_plugins.constraints.lookahead.model import rounding_of
from shieldkit_plugins.constraints.lookahead.predictive import Predictive
from shieldkit_plugins.models.dynamics import UNTRIED

if TYPE_CHECKING:
    from shieldkit.graphs import Graph, Tape
    from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

_SAMPLES = 256
_NOTHING = np.zeros((1, 0))


class _Compiled(NamedTuple):
    """The graph, and tapes of our own arithmetic, which take no trace on trust.

    Attributes:
        probes: From a state and the next, all the states whose costs are needed.
        excess: From their costs, the result.
    """

    graph: Graph
    probes: Tape
    excess: Tape


class Barrier(Predictive):
    """Lets each cost close at most a share of its distance to zero in one step.

    An action is allowed if `cost(step(obs, action)) <= (1 - rate) * cost(obs)`. Costs that start
    at or below zero then stay there, as long as some action meets the condition. From above zero,
    they must shrink at the same rate.

    Args:
        step: `step(observations, actions)` predicts the next observations, for a batch.
        cost: `cost(observations)` gives [B] or [B, k]; `<= 0` is safe. The action must affect its
            next value, so a limit on position needs a term for velocity.
        rate: Above 0 and at most 1. Lower slows down sooner; 1 only keeps the next step safe.
        margin: How far disturbances and model error may raise the costs in one step: a number, or
            one for each cost. The predicted costs stay that far below zero.
        tolerance, rounding, labels, static, trace: As for `BackupRollout`.
    """

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        rate: float,
        *,
        margin: ArrayLike | None = None,
        tolerance: ArrayLike | None = None,
        rounding: float | None = None,
        labels: Sequence[str] | None = None,
        name: str = "barrier",
        static: bool = False,
        trace: bool = True,
    ) -> None:
        check = OptionChecks("constraint", name)
        self.rate = check.number("rate", rate, "above 0 and at most 1", lambda x: 0 < x <= 1)
        super().__init__(step, cost, margin, tolerance, rounding, labels, name, static, trace)

    def cost(self, observations: Any, actions: Array) -> Array:
        """Return how far each predicted cost is above its ceiling, [B, k]."""
        model, size = self._model, len(actions)
        states, compiled = model.layout.flatten(observations, size), self._compiled.built
        if compiled is not None and self.static:
            return self._defined(compiled.graph, states, actions)
        with np.errstate(all="ignore"):
            following = model.advance(states, actions)
            if compiled is not None and size:
                probes = compiled.probes(states, _NOTHING, following)
                costs = model.costs(probes.reshape(-1, states.shape[1])).reshape(size, -1)
                if costs.shape[1] == compiled.excess.sizes[0]:
                    return self._vouched(compiled.excess(costs, _NOTHING, _NOTHING), actions)
            _, after, ceiling = self._judged(states, following)
            return self._vouched(_excess(after, ceiling), actions)

    def graph(self) -> Graph | None:
        return self._graph()

    def explain(self, observation: Any, action: Any) -> str:
        if self._dynamics.untried(np.array([action]))[0]:
            return UNTRIED
        now, after, ceiling = self._tried(self._lifted(observation), np.array([action]))
        at = int(_excess(after, ceiling).argmax())
        verb = "is violated" if after[0, at] > 0 else "is neared too fast"
        return (
            f"{self._label(at, now.shape[1])} {verb} at the next step: it goes from "
            f"{now[0, at]:.4g} to {after[0, at]:.4g}, and may go to {ceiling[0, at]:.4g} at most"
        )

    def findings(self) -> list[str]:
        """Name the costs that change in a step, but that no action has any effect on."""
        model = self._model
        space = model.actions.space
        states = model.layout.flatten(self._samples(_SAMPLES), _SAMPLES)
        actions = model.actions.flatten(self._drawn(space, _SAMPLES), _SAMPLES, "a sample")
        now, first, _ = self._tried(states, actions)
        _, second, _ = self._tried(states, actions[::-1])
        helpless = (first == second).all(axis=0) & (first > now).any(axis=0)
        return [
            f"no action affects {self._label(column, len(helpless))} at the next step, so a "
            "barrier cannot hold it; add a term for its velocity, or use BackupRollout"
            for column in np.flatnonzero(helpless).tolist()
        ]

    def _tried(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        with np.errstate(all="ignore"):
            return self._judged(states, self._model.advance(states, actions))

    def _judged(self, states: Array, following: Array) -> tuple[Array, Array, Array]:
        """Return the costs now, the predicted ones, and the ceiling on those, each [B, k]."""
        needed = self._needed(states, following)
        costs = self._model.costs(needed.reshape(-1, states.shape[1]))
        costs = costs.reshape(len(needed), len(states), costs.shape[1])
        return costs[0], costs[1], self._ceiling(costs[0], rounding_of(costs[1:]))

    def _needed(self, states: Array, following: Array) -> Array:
        return np.concatenate([states[None], self._model.probes(following)])

    def _ceiling(self, now: Array, rounding: Array) -> Array:
        margin = self._margins(now.shape[-1])
        decayed = (1 - self.rate) * now if self.rate < 1 else np.zeros_like(now)
        # Rounding may carry a cost a little past where it was sent. Standing still there must
        # stay allowed, since there may be no way back.
        edge = np.minimum(np.maximum(now + margin, -rounding), -rounding / 2) - margin
        return np.where(now > 0, decayed - margin, np.minimum(decayed, edge))

    def _why_not(self) -> Stop | None:
        useless = isinstance(self._model.actions, DiscreteActions) and not self.static
        return super()._why_not() or (DISCRETE if useless else None)

    def _compile(self, model: SymbolicModel) -> _Compiled:
        from shieldkit.tracing.traces import Program, tape_of

        def excess(costs: Any, _: Any) -> Any:
            costs = costs.reshape(-1, model.width)
            return _excess(costs[1], self._ceiling(costs[0], rounding_of(costs[1:])))

        size = model.sizes[0]
        probes = tape_of(lambda state, after: self._needed(state[None], after[None]), size, size)
        graph = Program(partial(self._written, model), model.sizes, model.width)
        return _Compiled(graph, probes, tape_of(excess, probes.outputs // size * model.width))

    def _written(self, model: SymbolicModel, state: Any, action: Any, slopes: bool) -> Any:
        """Return the costs on symbols. The allowance for rounding is left out of their slopes."""
        following = model.advance(state, action)
        ceiling = self._ceiling(model.costs(state), model.probed(following)[2])
        gradients = None
        if slopes:
            still, unit = model.first_tangents(state, action)
            moves = model.tangents("step", state, still, action, unit)
            gradients = model.tangents("cost", following, moves).T
        return _excess(model.costs(following), ceiling), gradients


def _excess(after: Array, ceiling: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.where(after == -np.inf, after, after - ceiling)
