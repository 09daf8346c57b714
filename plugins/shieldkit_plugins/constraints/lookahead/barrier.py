"""A discrete-time control barrier function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit.tracing.upkeep import DISCRETE, Stop, Untraceable
from shieldkit_plugins.constraints.lookahead.model import rounding_of
from shieldkit_plugins.constraints.lookahead.predictive import Predictive
from shieldkit_plugins.constraints.lookahead.sensitivities import count_steps, margin_of, spread
from shieldkit_plugins.models.dynamics import UNKNOWN, UNTRIED

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel

_SAMPLES = 256
# With errors, a graph holds the model once for each case. Past this size NumPy is used instead.
_MOST_OPERATIONS = 400_000
_NOTHING = np.zeros((1, 0))
_FITTED = Stop("a barrier is not compiled for a model with error bounds or a memory of its own")


class Barrier(Predictive):
    """Lets each cost close at most a share of its distance to zero in one step.

    An action is allowed if `cost(step(obs, action)) <= (1 - rate) * cost(obs)`. Costs that start
    at or below zero then stay there, as long as some action meets the condition. From above zero,
    they must shrink at the same rate. Your `cost` must see to it that some action always does, in
    spite of actuator limits and other rules. Otherwise the shield raises `NoSafeAction`.

    Args:
        step: `step(observations, actions)` predicts the next observations, for a batch.
        cost: `cost(observations)` gives [B] or [B, k], where `<= 0` is safe. The action must affect
            its next value, so a limit on position needs a term for velocity.
        rate: Above 0 and at most 1. A lower rate slows down sooner, and 1 only keeps the next step
            safe.
        margin: How far disturbances and model error may raise the costs in one step: a number, or
            one for each cost. The predicted costs stay that far below zero.
        delay: How many steps later an action acts. The condition is then put on that step, and an
            episode must start safe for that long.
        disturbance: A bound on each element's error in one step. Each element is moved by its bound
            in turn, and the cost's rises, with a tenth more, become a margin. That is exact for a
            linear model and cost, and otherwise an estimate.
        noise: A bound on each element's error as it is observed, which is treated likewise.
        max_disturbance: As for `BackupRollout`, and so are `tolerance`, `rounding`, `labels`,
            `name`, `static` and `trace`.

    Examples:
        A point may close half of its distance to a wall at 1.

        >>> import numpy as np
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> from shieldkit_plugins import Barrier
        >>> wall = Barrier(np.add, lambda place: place - 1, rate=0.5)
        >>> shield = sk.Shield(Box(-5, 5, (1,)), Box(-1, 1, (1,)), [wall])
        >>> round(shield.filter([0.5], [1.0]).action.item(), 2)
        0.25
    """

    exported = Predictive.exported  # a class that defines `cost` inherits no offer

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
        delay: int = 0,
        disturbance: ArrayLike = 0.0,
        noise: ArrayLike = 0.0,
        max_disturbance: ArrayLike | None = None,
    ) -> None:
        check = OptionChecks("constraint", name)
        self.rate = check.number("rate", rate, "above 0 and at most 1", lambda x: 0 < x <= 1)
        options = margin, tolerance, rounding, labels, name, static, trace
        super().__init__(step, cost, *options, delay, disturbance, noise, max_disturbance)

    def cost(self, observations: Any, actions: Array) -> Array:
        """Return how far each predicted cost is above its ceiling, and any cost of straying."""
        model, size, compiled = self._model, len(actions), self._compiled.built
        states, lent = self._remembered(observations, size), self._lent()
        if compiled is not None and self.static and (graph := compiled.pick()) is not None:
            return self._vouched(graph.costs(states, lent, self._flat(actions)), actions)
        with np.errstate(all="ignore"):
            if compiled is not None and size and not (self._errors.any or self.delay):
                probes = compiled.probes(states, _NOTHING, model.advance(states, actions))
                costs = model.costs(probes.reshape(-1, states.shape[1])).reshape(size, -1)
                if costs.shape[1] == compiled.excess.sizes[0]:
                    return self._vouched(compiled.excess(costs, _NOTHING, _NOTHING), actions)
            return self._vouched(_excess(*self._judged(states, lent, actions)[1:]), actions)

    def graph(self) -> Graph | None:
        compiled = self._compiled.current() if self.static else self._compiled.fresh()
        graph: Graph | None = compiled and compiled.pick()
        return graph

    def explain(self, observation: Any, action: Any) -> str:
        if self._vouched(np.zeros(1), actions := np.array([action]))[0]:
            return UNTRIED
        states = self._remembered(self._observations.lift(observation), 1)
        now, after, ceiling = self._judged(states, self._lent(), actions)
        at = int(_excess(after, ceiling).argmax())
        if at == now.shape[1]:
            return UNKNOWN
        verb = "is violated" if after[0, at] > 0 else "is neared too fast"
        when = (
            f"in {self.delay + 1} steps, when the action acts" if self.delay else "at the next step"
        )
        return (
            f"{self._label(at, now.shape[1])} {verb} {when}: it goes from "
            f"{now[0, at]:.4g} to {after[0, at]:.4g}, and may go to {ceiling[0, at]:.4g} at most"
            + ", by an estimate of what errors can add"
            * self._errors.any
        )

    def findings(self) -> list[str]:
        """Name the costs that change in a step, but that no action has any effect on."""
        states, actions = self._states(self._samples(_SAMPLES), _SAMPLES), self._some_actions()
        now, first, _ = self._judged(
            states := self._model.blank(states), self._recent[None], actions
        )
        _, second, _ = self._judged(states, self._recent[None], actions[::-1])
        first, second = first[:, : now.shape[1]], second[:, : now.shape[1]]
        helpless = (first == second).all(axis=0) & (first > now).any(axis=0)
        return [
            f"no action affects {self._label(column, len(helpless))} at the next step, so a "
            "barrier cannot hold it; add a term for its velocity, or use BackupRollout"
            for column in np.flatnonzero(helpless).tolist()
        ]

    def _lent(self) -> Array:
        return self.state if self.delay else _NOTHING

    def _some_actions(self) -> Array:
        space = self._model.actions
        actions = space.flatten(self._drawn(space.space, _SAMPLES), _SAMPLES, "a sample")
        actions[0] = space.neutral()
        return actions

    def _warm(self) -> None:
        actions = np.tile(self._model.executable.neutral, (3, 1))
        self._judged(
            self._model.blank(self._states(self._samples(3), 3)), self._recent[None], actions
        )

    def _can_act(self) -> bool:
        assert self._first is not None
        states = self._model.blank(self._first).repeat(_SAMPLES, axis=0)
        costs = _excess(*self._judged(states, self._recent[None], self._some_actions())[1:])
        return bool((costs <= 0).all(axis=1).any())

    def _judged(self, states: Array, lent: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Return the costs before and after the action acts, and the ceiling on those, [B, k].

        For a fitted model the last two have a further column, for straying from what it knows.
        """
        model, (size, n) = self._model, states.shape

        def advance(cases: Array, acting: Array) -> Array:
            acting = np.broadcast_to(acting, (len(cases), size, acting.shape[1]))
            flat = cases.reshape(-1, n), acting.reshape(-1, acting.shape[2])
            return model.advance(*flat).reshape(cases.shape)

        known, strays = self._known, []

        def fitted(here: Array, acting: Array) -> Array:
            assert known is not None
            doubts = model.doubts(here, np.broadcast_to(acting, (size, acting.shape[1])))
            strays.append(known.stray(doubts, known.constants[None], True))
            return known.bound(doubts, known.constants[None])

        with np.errstate(all="ignore"):
            acting = [*self._pending(lent), self._flat(actions)]
            starts, ends = spread(advance, self._errors, states, acting, fitted if known else None)
            needed = np.concatenate([starts, ends[1:], model.probes(ends[0])])
            costs = model.costs(needed.reshape(-1, n))
            costs = costs.reshape(len(needed), size, costs.shape[1])
            now, erring, probed = np.split(costs, [len(starts), len(starts) + len(ends) - 1])
            after = np.concatenate([probed[:1], erring])
            ceiling = self._ceiling(now, after, rounding_of(probed))
        if not strays:
            return now[0], after[0], ceiling
        return now[0], np.hstack([after[0], strays[-1]]), np.pad(ceiling, [(0, 0), (0, 1)])

    def _pending(self, lent: Any) -> list[Any]:
        """Return the actions that were released and have yet to act, the oldest first."""
        m = self._model.executable.size
        return [lent[..., at * m : (at + 1) * m] for at in range(1, self.delay + 1)]

    def _ceiling(self, before: Any, after: Any, rounding: Any) -> Any:
        """Return the most that a cost may be after the step, given those of a spread's cases."""
        now, margin = before[0], self._margins(before.shape[-1])
        decayed = (1 - self.rate) * before if self.rate < 1 else np.zeros_like(before)
        reserve = margin + margin_of(after) if len(after) > 1 else margin
        # Rounding may carry a cost a little past where it was sent. Standing still there must
        # stay allowed, since there may be no way back.
        edge = np.minimum(np.maximum(now + reserve, -rounding), -rounding / 2) - reserve
        if len(after) == 1:
            return np.where(now > 0, decayed[0] - margin, np.minimum(decayed[0], edge))
        # It is also enough that the true states meet the condition. An error that is there before
        # the step counts on both its sides, so a noisy reading calls for no sudden retreat.
        last = np.repeat(decayed[:1], len(after) - len(before), axis=0)
        gaps = after - np.concatenate([decayed, last])
        gentle = decayed[0] - margin - margin_of(gaps) - rounding
        return np.minimum(decayed[0], np.maximum(edge, gentle))

    def _for_export(self) -> tuple[Graph, Graph | None, tuple[int, ...]]:
        if (graph := self.graph()) is None:
            raise Untraceable({"step": Stop("with its delay and errors, its graph is too large")})
        return graph, None, ()

    def _why_not(self) -> Stop | None:
        useless = isinstance(self._model.actions, DiscreteActions) and not self.static
        return (
            super()._why_not()
            or (_FITTED if self._known or self._model.memory else None)
            or (DISCRETE if useless else None)
        )

    def _compile(self, model: SymbolicModel) -> _Compiled:
        compiled = _Compiled(self, model)
        if compiled.pick() is None:
            reason = f"with its delay and errors it takes more than {_MOST_OPERATIONS:,} operations"
            raise Untraceable({"step": Stop(reason)})
        return compiled

    def _written(self, model: SymbolicModel, given: Any, action: Any, slopes: bool) -> Any:
        """Return the costs on symbols. Rounding and errors are left out of their slopes."""

        def advance(cases: Any, acting: Any) -> Any:
            return np.stack([model.advance(case, acting) for case in cases])

        state, lent = given[: model.sizes[0]], given[model.sizes[0] :]
        starts, ends = spread(advance, self._errors, state, [*self._pending(lent), action])
        before, after = (np.stack(list(map(model.costs, cases))) for cases in (starts, ends))
        ceiling, gradients = self._ceiling(before, after, model.probed(ends[0])[2]), None
        if slopes:
            still, unit = model.first_tangents(state, action)
            moves = model.tangents("step", starts[0], still, action, unit)
            gradients = model.tangents("cost", ends[0], moves).T
        return _excess(after[0], ceiling), gradients


class _Compiled:
    """A barrier's graph for the bounds in force, which are constants on its tape.

    Attributes:
        probes, excess: Tapes of our own arithmetic without errors, which take no trace on trust.
            One gives all the states whose costs are needed, and the other the result from those.
    """

    def __init__(self, barrier: Barrier, model: SymbolicModel) -> None:
        from shieldkit.tracing.traces import tape_of

        def probes(state: Any, after: Any) -> Any:
            return np.concatenate([state[None, None], model.model.probes(after[None])])

        def excess(costs: Any, _: Any) -> Any:
            costs = costs.reshape(-1, model.width)
            return _excess(
                costs[1], barrier._ceiling(costs[:1], costs[1:2], rounding_of(costs[1:]))
            )

        self._barrier, self._model, size = barrier, model, model.sizes[0]
        self.probes = tape_of(probes, size, size)
        self.excess = tape_of(excess, self.probes.outputs // size * model.width)
        self._bounds: Array | None = None
        self._graph: Graph | None = None

    def pick(self, observation: Any = None) -> Graph | None:
        """Return the graph, if it is not too large. The kernel asks in every verification."""
        bounds = self._barrier._errors.disturbance
        if bounds is not self._bounds:
            if self._bounds is None or (bounds != self._bounds).any():
                self._graph = self._written()
            self._bounds = bounds
        return self._graph

    def _written(self) -> Graph | None:
        from shieldkit.tracing.traces import Program

        barrier, model = self._barrier, self._model
        steps = count_steps(barrier._errors, barrier.delay)
        steps += 2 * int(np.count_nonzero(barrier._errors.disturbance))
        if steps > 1 and steps * model.weight > _MOST_OPERATIONS:
            return None
        extras = len(barrier._recent) * bool(barrier.delay)
        graph = Program(partial(barrier._written, model), model.sizes, model.width, extras)
        graph.variants = self
        return graph


def _excess(after: Array, ceiling: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return after - np.where(after != -np.inf, ceiling, -0.0)
