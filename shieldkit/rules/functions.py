"""`allow` and `limit`: constraints made from plain functions."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.constraint import Constraint, Context, Linearization
from shieldkit.errors import ComponentError, ConfigError, require_arguments
from shieldkit.rules.bounds import Bounds
from shieldkit.spaces import BoxActions, Observations, tensors, trees
from shieldkit.spaces.differences import differentiate, gentlest_slopes
from shieldkit.spaces.numbers import has_masked, show
from shieldkit.spaces.trees import Array

RuleFunction = Callable[[Any, Any], Any]


class _Rule(Constraint):
    """Calls a user's function on a batch or on one row, whichever form it was written in."""

    _kinds: str  # the dtype kinds that the function may return
    _scalars: tuple[type, ...]  # the usual results, which need no further check
    _needs: str
    _observations: Observations
    _box: BoxActions | None = None

    def __init__(
        self, function: RuleFunction, name: str | None, batched: bool, static: bool, safe: Any
    ) -> None:
        if not callable(function):
            raise ConfigError(f"a rule is a function (observation, action); got {show(function)}")
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__) if name is None else name
        require_arguments(function, f"rule {self.name!r}", "observation", "action")
        self.batched = self.on_device = batched
        self.static = static
        self._safe = safe

    def bind(self, context: Context) -> _Rule:
        bound = copy.copy(self)
        bound._observations = context.observations
        bound._box = context.actions if isinstance(context.actions, BoxActions) else None
        return bound

    def _cost_lifted(self, observation: Any, action: Any) -> float:
        """Return the worst cost of one action, by way of a batch of one."""
        costs = self.cost(self._observations.lift(observation), np.asarray(action)[None])
        return _worst(tensors.moved(costs, None))

    def safe_action(self, observations: Any) -> ArrayLike | None:
        if self._safe is None:
            return None
        if not callable(self._safe):
            return [self._safe] * trees.size(observations)
        if self.batched:
            return np.asarray(tensors.moved(self._safe(observations), None))
        return list(map(self._safe, trees.rows(observations)))

    def _results(self, observations: Any, actions: Array) -> Array:
        """Return the function's results as [B, k]."""
        size = len(actions)
        if self.batched:
            # Finite differences make their points in NumPy.
            actions = tensors.moved(
                actions, trees.device_of(observations) or tensors.device_of(actions)
            )
            results = self._checked(self.function(observations, actions))
            if results.shape[:1] != (size,):
                raise ComponentError(
                    f"rule {self.name!r} returned shape {tuple(results.shape)} for a batch of "
                    f"{size}; with batched=True it must give one result for each row"
                )
            return results.reshape(size, math.prod(results.shape[1:]))
        rows = []
        for result in map(self.function, trees.rows(observations), trees.rows(actions)):
            # The function may reuse an array that it returns, so anything else is copied now.
            rows.append(
                result if type(result) in self._scalars else self._checked(result).flatten()
            )
        if np.ndarray not in set(map(type, rows)):
            return np.array(rows).reshape(size, 1)
        rows = [np.ravel(row) for row in rows]
        return np.array(rows) if len(set(map(len, rows))) == 1 else self._evened(rows)

    @abstractmethod
    def _evened(self, rows: list[Array]) -> Array:
        """Return results of unequal lengths as one array, or raise."""

    def _checked(self, result: Any) -> Array:
        array: Array = tensors.as_array(result if self.batched else tensors.moved(result, None))
        if tensors.kind(array) not in self._kinds or has_masked(result):
            raise ComponentError(f"rule {self.name!r} returned {show(result)}; {self._needs}")
        return array


class Allow(_Rule):
    """A yes/no rule. Its cost is 0 where the function returns True, and 1 elsewhere."""

    graded = False
    _kinds = "b"
    _scalars = bool, np.bool_
    _needs = "sk.allow needs True (allowed) or False"

    def cost(self, observations: Any, actions: Array) -> Array:
        allowed = self._results(observations, actions)
        if allowed.shape[1] != 1:
            raise self._ambiguous(allowed.shape[1])
        costs: Array = tensors.cast(~allowed[:, 0], np.float64)
        return costs

    def cost_one(self, observation: Any, action: Any) -> float:
        if self.batched:
            return self._cost_lifted(observation, action)
        allowed = self.function(observation, action)
        if allowed is True:
            return 0.0
        if type(allowed) not in self._scalars:
            allowed = self._checked(allowed)
            if allowed.size != 1:
                raise self._ambiguous(allowed.size)
        return 0.0 if allowed else 1.0

    def _evened(self, rows: list[Array]) -> Array:
        raise self._ambiguous(next(len(row) for row in rows if len(row) != 1))

    def _ambiguous(self, count: int) -> ComponentError:
        return ComponentError(
            f"rule {self.name!r} returned {count} answers for one action; {self._needs}, so "
            "combine them with all() or any()"
        )


class Limit(_Rule):
    """Holds a function's value within bounds. Its cost is the distance past them."""

    _kinds = "fiu"
    _scalars = float, np.float64, np.float32
    _needs = "sk.limit needs a number or a vector of numbers; for True or False, use sk.allow"
    bounds: Bounds
    # As given, for the log's start record.
    at_most: ArrayLike | None
    at_least: ArrayLike | None
    equals: ArrayLike | None
    tolerance: ArrayLike | None

    def cost(self, observations: Any, actions: Array) -> Array:
        target, tolerance = self.bounds.equals, self.bounds.tolerance
        if target is None:
            return self.bounds.excess(self._values(observations, actions))
        if tolerance is None:
            values, tolerance = self._values_and_rounding(observations, actions, target)
        else:
            values = self._values(observations, actions)
        gaps = abs(values - tensors.beside(target, values))
        costs: Array = gaps - tensors.beside(tolerance, values)
        return costs

    def cost_one(self, observation: Any, action: Any) -> float:
        bounds = self.bounds
        if self.batched or bounds.equals is not None:
            return self._cost_lifted(observation, action)
        value = self.function(observation, action)
        if bounds.lone is not None and isinstance(value, float):
            sign, bound = bounds.lone
            return sign * (float(value) - bound)
        costs = bounds.excess(bounds.matched(self._checked(value).reshape(1, -1)))
        return _worst(costs)

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        assert self._box is not None
        target, tolerance = self.bounds.equals, self.bounds.tolerance

        def smooth_costs(rows: Array, points: Array) -> Array:
            near = self._values(trees.take(observations, rows), points)
            values: Array = tensors.moved(near, None)
            if target is None:
                return self.bounds.excess(values)
            gaps = values - target
            # |gap| has a kink where it matters most, so give its two smooth sides instead.
            return gaps if tolerance is None else np.hstack([gaps - tolerance, -gaps - tolerance])

        costs, gradients = differentiate(smooth_costs, tensors.moved(actions, None), self._box)
        return Linearization(costs, gradients, target is not None and tolerance is None)

    def _values(self, observations: Any, actions: Array) -> Array:
        return self.bounds.matched(self._results(observations, actions))

    def _evened(self, rows: list[Array]) -> Array:
        return self.bounds.evened(rows)

    def _values_and_rounding(
        self, observations: Any, actions: Array, target: Array
    ) -> tuple[Array, Array]:
        """Return the values, and how far a few roundings could move them."""
        box, whole = self._box, []

        def values_at(rows: Array, points: Array) -> Array:
            results = self._results(trees.take(observations, rows), points)
            whole.append(tensors.kind(results) != "f")
            return np.asarray(tensors.moved(self.bounds.matched(results), None))

        if box is None:
            values = values_at(np.arange(len(actions)), actions)
            single = any(str(leaf.dtype).endswith("float32") for leaf in trees.leaves(observations))
            epsilon = float(np.finfo(np.float32 if single else np.float64).eps)
            rounding = 4 * epsilon * np.maximum(abs(target), 1.0)
        else:
            actions = tensors.moved(actions, None)
            values, slopes = gentlest_slopes(values_at, actions, box)
            # Rounding the action moves a value by about epsilon * |slope| * |action|.
            sizes = np.maximum(np.abs(actions.reshape(len(actions), -1)), box.unit)
            reach = np.abs(target) + np.einsum("bkn,bn->bk", slopes, sizes)
            rounding = max(2 * float(np.finfo(box.dtype).eps), 1e-13) * reach
        return values, np.zeros(1) if all(whole) else rounding  # integers are never rounded


def _worst(costs: Array) -> float:
    return float(costs.item() if costs.size == 1 else costs.max(initial=-np.inf))


def allow(
    function: RuleFunction,
    *,
    name: str | None = None,
    batched: bool = False,
    static: bool = False,
    safe_action: Any = None,
) -> Constraint:
    """Make a constraint from `function(observation, action) -> bool`, True meaning allowed.

    Args:
        function: The rule. It is called at every step, so it may read values that change.
        name: Its name in decisions and logs. The default is the function's name.
        batched: The function takes [B, ...] arrays and returns [B]. They are tensors when the
            shield is given tensors.
        static: Promises that it depends on its arguments alone, so it may be precomputed.
        safe_action: On a `Box`, an action or `observation -> action` that the rule allows. A
            blocked proposal is moved toward it.
    """
    return Allow(function, name, batched, static, safe_action)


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
) -> Constraint:
    """Make a constraint that bounds `function(observation, action)`, a number or a vector.

    Give `at_most`, `at_least` or both, which hold with no tolerance; or give `equals`, which holds
    within `tolerance`. The default tolerance is a few roundings of the action's dtype, at the
    function's scale. The other options are those of `allow`.
    """
    rule = Limit(function, name, batched, static, safe_action)
    rule.bounds = Bounds(rule.name, at_most, at_least, equals, tolerance)
    rule.at_most, rule.at_least, rule.equals, rule.tolerance = at_most, at_least, equals, tolerance
    return rule
