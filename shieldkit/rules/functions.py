"""`allow` and `limit`: constraints made from plain functions."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike

from shieldkit.constraint import Constraint, Context, Linearization, RowConstraint, StepGraphs
from shieldkit.errors import ComponentError, ConfigError, require_arguments
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.rules.bounds import Bounds
from shieldkit.spaces import BoxActions, DiscreteActions, tensors, trees
from shieldkit.spaces.differences import differentiate, gentlest_slopes
from shieldkit.spaces.numbers import has_masked, show
from shieldkit.spaces.trees import Array
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.reports import Compilation
from shieldkit.tracing.upkeep import DISCRETE, TURNED_OFF, Stop, Untraceable, Upkeep
from shieldkit.tracing.variants import Variants

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit.tracing.traces import Trace

_TABLED = Stop("its observations and actions are discrete, so a table serves better")

RuleFunction = Callable[[Any, Any], Any]


def _inexact(graph: Graph | None) -> Stop | None:
    """Return why a `static` function's graph cannot take its place in the space's own dtypes."""
    return graph.variants.stop if graph and graph.variants else None


class _Rule(ReadOnly, Constraint):
    """A user's function, its options, and the check of what it returns."""

    _kinds: str  # the dtype kinds that the function may return
    _needs: str
    _spaces: tuple[Any, Any]
    _traced: Upkeep[Graph] | None = None

    def __init__(
        self,
        function: RuleFunction,
        name: str | None,
        batched: bool,
        static: bool,
        safe: Any,
        trace: bool = True,
    ) -> None:
        if not callable(function):
            raise ConfigError(f"a rule is a function (observation, action); got {show(function)}")
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__) if name is None else name
        require_arguments(function, f"rule {self.name!r}", "observation", "action")
        check = OptionChecks("rule", self.name)
        self.batched = self.on_device = check.flag("batched", batched)
        self.static = check.flag("static", static)
        self.trace = check.flag("trace", trace)
        self._safe = safe

    @property
    def declared_safe_action(self) -> Any:
        """The `safe_action` that was given: None, an action or a function."""
        return self._safe

    def bind(self, context: Context) -> Self:
        bound = copy.copy(self)
        bound._spaces = context.observations.space, context.actions.space
        return bound

    def graph(self) -> Graph | None:
        if (traced := self._traced) is None:
            return None
        return traced.current() if self.static else traced.fresh()

    def step_graphs(self) -> StepGraphs:
        if not self.trace:
            raise Untraceable({"function": TURNED_OFF})
        graph = self.graph() or self._build_graph(Readings())
        if not self.static or graph.equality:
            return StepGraphs(graph, defines=False)

        def rounded() -> Graph:
            return self._graph_of(self._trace(Readings(), True, nearly=True))

        rounds = graph.variants.own is not graph.variants.wide
        return StepGraphs(graph, defines=not _inexact(graph), rounded=rounded if rounds else None)

    def retrace(self) -> None:
        if self._traced is not None and not self.graph_defines:
            self._traced.discard()

    def compilations(self) -> list[Compilation]:
        if self._traced is None:
            return []
        inexact = _inexact(self._traced.current()) if self.graded else None
        return self._traced.reports(self.name, self.graph_defines, inexact)

    def safe_action(self, observations: Any) -> Any:
        if self._safe is None:
            return None
        if not callable(self._safe):
            return [self._safe] * trees.size(observations)
        if self.batched:
            return trees.moved(self._safe(observations), None)
        return [self._safe(observation) for observation in trees.rows(observations)]

    def _shaped(self, values: Any) -> Any:
        """Return what a trace is to give for the function's values, [B, k]."""
        raise NotImplementedError

    def _graph_of(self, traced: Trace) -> Graph:
        raise NotImplementedError

    def _build_graph(self, readings: Readings) -> Graph:
        if not self.static:
            return self._graph_of(self._trace(readings, False))
        variants = Variants(self._spaces[0], partial(self._trace, readings), self._graph_of)
        graph = variants.own or variants.wide
        graph.variants = variants
        return graph

    def _trace(self, readings: Readings, narrow: bool, nearly: bool = False) -> Trace:
        from shieldkit.tracing.tracer import trace  # loads CasADi and numba

        def read(result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
            values = as_array(result)
            if values.dtype.kind not in self._kinds or (self.batched and len(values) != size):
                raise ValueError(self._needs)
            return self._shaped(values.reshape(size, values.size // size))

        options = {
            "batched": self.batched,
            "static": self.static,
            "narrow": narrow,
            "nearly": nearly,
        }
        return trace("function", self.function, self._spaces, read, readings, **options)

    def _checked(self, result: Any, size: int | None = None) -> Array:
        """Return one row's result as [1, k], or that of a batch of this size as [B, k]."""
        array: Array = tensors.as_array(tensors.moved(result, None))
        if array.dtype.kind not in self._kinds or has_masked(result):
            raise ComponentError(f"rule {self.name!r} returned {show(result)}; {self._needs}")
        if size is None:
            return array.reshape(1, array.size)
        if array.shape[:1] != (size,):
            raise ComponentError(
                f"rule {self.name!r} returned shape {array.shape} for a batch of {size}; with "
                "batched=True it must give one result for each row"
            )
        return array.reshape(size, math.prod(array.shape[1:]))


class _YesOrNo(_Rule):
    """Its cost is 0 where the function returns True, and 1 elsewhere."""

    graded = False
    _kinds = "b"
    _needs = "sk.allow needs True (allowed) or False"

    def bind(self, context: Context) -> Self:
        bound = super().bind(context)
        # Its graph has no slope, but the comparisons inside it show a solver where the edge is.
        if isinstance(context.actions, BoxActions) and not context.actions.mixed:
            off = None if self.trace else TURNED_OFF
            bound._traced = Upkeep(["function"], bound._build_graph, off)
        return bound

    def _costs(self, allowed: Array) -> Array:
        if allowed.shape[1] != 1:
            raise ComponentError(
                f"rule {self.name!r} returned {allowed.shape[1]} answers for one action; "
                f"{self._needs}, so combine them with all() or any()"
            )
        return 1.0 - allowed[:, 0]

    def _shaped(self, values: Any) -> Any:
        return self._costs(values)[:, None]

    def _graph_of(self, traced: Trace) -> Graph:
        return traced.graph("function", lambda costs: costs)


class Allow(_YesOrNo, RowConstraint):
    # A class that defines the cost inherits no graph.
    graph, step_graphs = _Rule.graph, _Rule.step_graphs

    def row_cost(self, observation: Any, action: Any) -> float:
        allowed = self.function(observation, action)
        if type(allowed) is bool or type(allowed) is np.bool_:
            return 0.0 if allowed else 1.0
        return float(self._costs(self._checked(allowed))[0])


class BatchedAllow(_YesOrNo):
    graph, step_graphs = _Rule.graph, _Rule.step_graphs

    def cost(self, observations: Any, actions: Array) -> Array:
        return self._costs(self._checked(self.function(observations, actions), trees.size(actions)))


class _Bounded(_Rule):
    """Its cost is how far the function's values lie past their bounds."""

    _kinds = "fiu"
    _SETTINGS = "at_most", "at_least", "equals", "tolerance"  # beside those of the constructor
    _needs = "sk.limit needs a number or a vector of numbers; for True or False, use sk.allow"

    def with_bounds(self, **given: ArrayLike | None) -> Self:
        self._bounds = Bounds(self.name, **given)
        for option, value in given.items():  # for the log's start record
            setattr(self, option, value)
        # The default tolerance of an equality is measured by calls, so it has no graph.
        self._measured = given["equals"] is not None and given["tolerance"] is None
        return self

    @property
    def graph_defines(self) -> bool:  # type: ignore[override]
        return self.static and not (self._measured or _inexact(self.graph()))

    def bind(self, context: Context) -> Self:
        bound, off = super().bind(context), None if self.trace else TURNED_OFF
        if isinstance(context.actions, DiscreteActions):
            tabled = isinstance(context.observations.space, Discrete)
            off = off or (DISCRETE if not self.graph_defines else _TABLED if tabled else None)
        bound._traced = Upkeep(["function"], bound._build_graph, off)
        return bound

    def _shaped(self, values: Any) -> Any:
        return self._bounds.matched(values)

    def _graph_of(self, traced: Trace) -> Graph:
        return traced.graph("function", self._bounds.traced_costs, self._measured)


class Limit(_Bounded, RowConstraint):
    step_graphs = _Bounded.step_graphs

    def row_cost(self, observation: Any, action: Any) -> ArrayLike:
        value = self.function(observation, action)
        if (lone := self._bounds.lone) is not None:
            if type(value) is np.ndarray and value.ndim == 1 and value.dtype.char == "d":
                return value - lone[1] if lone[0] > 0 else lone[1] - value
            if isinstance(value, float | np.float32):
                return lone[0] * (float(value) - lone[1])
        costs: Array = self._bounds.excess(self._checked(value))[0]
        return costs


class BatchedLimit(_Bounded):
    graph = _Bounded.graph  # a class that defines `cost` inherits no hint
    step_graphs = _Bounded.step_graphs

    def cost(self, observations: Any, actions: Array) -> Array:
        values = self._checked(self.function(observations, actions), trees.size(actions))
        return self._bounds.excess(values)


class Equality(_Bounded):
    """A limit with `equals`. Its default tolerance needs values at nearby actions too."""

    flat_actions = True
    graph, step_graphs = _Bounded.graph, _Bounded.step_graphs
    _box: BoxActions | None = None

    def bind(self, context: Context) -> Self:
        bound = super().bind(context)
        bound._box = context.actions if isinstance(context.actions, BoxActions) else None
        return bound

    def cost(self, observations: Any, actions: Array) -> Array:
        actions, tolerance = self._flat(actions), self._bounds.tolerance
        if tolerance is None:
            gaps, tolerance = self._gaps_and_rounding(observations, actions)
        else:
            gaps = self._bounds.gaps(self._values(observations, actions))
        costs: Array = abs(gaps) - tolerance
        return costs

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        assert self._box is not None
        tolerance = self._bounds.tolerance

        def smooth_costs(rows: Array, points: Array) -> Array:
            gaps = self._bounds.gaps(self._values(trees.take(observations, rows), points))
            # |gap| has a kink where it matters most, so give its two smooth sides instead.
            return gaps if tolerance is None else np.hstack([gaps - tolerance, -gaps - tolerance])

        costs, gradients = differentiate(smooth_costs, self._flat(actions), self._box)
        return Linearization(costs, gradients, tolerance is None)

    def _flat(self, actions: Any) -> Array:
        moved: Array = trees.moved(actions, None)
        return trees.flat_rows(moved) if self._box is not None and self._box.mixed else moved

    def _values(self, observations: Any, actions: Array) -> Array:
        size = len(actions)
        if self._box is not None and self._box.mixed:
            actions = self._box.argument(actions)
        if self.batched:
            actions = trees.moved(actions, trees.device_of(observations))
            return self._checked(self.function(observations, actions), size)
        rows = zip(trees.rows(observations), trees.rows(actions), strict=True)
        # The function may fill the same array again, so each result is copied at once.
        return self._bounds.evened([self._checked(self.function(*row))[0].copy() for row in rows])

    def _gaps_and_rounding(self, observations: Any, actions: Array) -> tuple[Array, Array]:
        """Return the values less their target, and how far a few roundings could move them."""
        box, target, whole = self._box, self._bounds.equals, []
        assert target is not None

        def gaps_at(rows: Array, points: Array) -> Array:
            values = self._values(trees.take(observations, rows), points)
            whole.append(values.dtype.kind != "f")
            return self._bounds.gaps(values)

        if box is None:
            gaps = gaps_at(np.arange(len(actions)), actions)
            single = any(str(leaf.dtype).endswith("float32") for leaf in trees.leaves(observations))
            epsilon = float(np.finfo(np.float32 if single else np.float64).eps)
            rounding = 4 * epsilon * np.maximum(abs(target), 1.0)
        else:
            gaps, slopes = gentlest_slopes(gaps_at, actions, box)
            # Rounding the action moves a value by about epsilon * |slope| * |action|.
            sizes = np.maximum(np.abs(actions.reshape(len(actions), -1)), box.unit)
            reach = np.abs(target) + np.einsum("bkn,bn->bk", slopes, sizes)
            rounding = max(2 * float(np.finfo(box.precision).eps), 1e-13) * reach
        return gaps, np.zeros(1) if all(whole) else rounding  # integers are never rounded


def allow(
    function: RuleFunction,
    *,
    name: str | None = None,
    batched: bool = False,
    static: bool = False,
    safe_action: Any = None,
    trace: bool = True,
) -> Constraint:
    """Make a constraint from a function that says whether an action is allowed.

    Args:
        function: `function(observation, action)` returns True where the action is allowed, and
            False elsewhere. It gets copies of both. It is called at every step, so it may read
            values that change.
        name: Its name in decisions and logs. The default is the function's name.
        batched: The function takes `[B, ...]` arrays, and returns one result for each row. They
            are tensors when the shield is given tensors.
        static: Promises that the function depends on its arguments alone. On `Discrete`
            observations it is then precomputed, for up to 262,144 pairs of observation and action.
        safe_action: On a `Box`, an action that the rule allows, or a function of the observation
            that returns one. The search for a replacement starts there.
        trace: On a `Box`, whether the function's comparisons are traced, which finds the nearest
            allowed action without a search. The function itself still verifies every action.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> door = sk.allow(lambda room, move: (room, move) != (2, 1), name="door")
        >>> sk.Shield(Discrete(4), Discrete(3), [door]).mask(2).tolist()
        [True, False, True]
    """
    return (BatchedAllow if batched else Allow)(function, name, batched, static, safe_action, trace)


def limit(
    function: RuleFunction,
    *,
    at_most: ArrayLike | None = None,
    at_least: ArrayLike | None = None,
    equals: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
    name: str | None = None,
    batched: bool = False,
    static: bool = False,
    safe_action: Any = None,
    trace: bool = True,
) -> Constraint:
    """Make a constraint that keeps a function's value within bounds.

    Prefer it to `allow` for continuous actions, since it tells the shield how far off an action is.
    Give `at_most`, `at_least` or both, or else give `equals`. Each is a number, or a vector with
    one number for each value.

    Args:
        function: `function(observation, action)` returns a number or a vector.
        at_most: The upper bound. It holds with no tolerance.
        at_least: The lower bound. It holds with no tolerance.
        equals: What the value must be, within `tolerance`.
        tolerance: In the value's units. The default is what a few roundings of the action could
            change the value by, and 0 for integer values.
        name: As for `allow`.
        batched: As for `allow`.
        static: As for `allow`. Where it is not precomputed, its compiled graph takes its place.
        safe_action: As for `allow`.
        trace: Whether the function is compiled to a graph, which gives corrections exact gradients.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> supply = sk.limit(lambda obs, power: power.sum(), at_most=10, name="supply")
        >>> shield = sk.Shield(Box(0, 1, (1,)), Box(0, 8, (2,)), [supply])
        >>> shield.filter([0.0], [8.0, 6.0]).action.round(3).tolist()
        [6.0, 4.0]
    """
    kind = Equality if equals is not None else BatchedLimit if batched else Limit
    rule = kind(function, name, batched, static, safe_action, trace)
    return rule.with_bounds(at_most=at_most, at_least=at_least, equals=equals, tolerance=tolerance)
