"""A limit on how fast a continuous action may change."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Context, LinearConstraint
from shieldkit.constraint import StepGraphs
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import BoxActions, trees
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array

# Taking this share of a float from it gives the float before, for which graphs have no operation.
_ONE_STEP_DOWN = 2.0**-53 + 2.0**-105


class ActionRate(LinearConstraint, ReadOnly):
    """Limits how much each element of the action may differ from the last executed action.

    Args:
        max_change: The most change in one step, for all elements or for each. Infinity leaves an
            element free.
        initial: What counts as the last action when an episode starts. The default is the shield's
            `initial`. If neither is given, an episode's first action is free.
        name: The constraint's name in decisions and logs.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> from shieldkit_plugins import ActionRate
        >>> shield = sk.Shield(Box(-1, 1, (1,)), Box(-1, 1, (1,)), [ActionRate(0.25, initial=0)])
        >>> [shield.filter([0], [1.0]).action.item() for _ in range(3)]
        [0.25, 0.5, 0.75]
    """

    flat_actions = True
    looks_back = 1
    _limits: Array
    _both_limits: Array  # upward, then downward
    _start: Array
    _normals: Array
    _shape: tuple[int, ...]
    _observed: Any

    def __init__(
        self, max_change: ArrayLike, initial: ArrayLike | None = None, *, name: str = "action_rate"
    ) -> None:
        self.name = name
        check = OptionChecks("constraint", name)
        self.max_change = check.numbers("max_change", max_change, "0 or more", lambda x: x >= 0)
        if initial is not None:
            initial = check.numbers("initial", initial, "finite numbers", np.isfinite)
        self.initial = initial

    def bind(self, context: Context) -> ActionRate:
        box = context.actions
        if not isinstance(box, BoxActions):
            raise ConfigError(f"constraint {self.name!r} needs Box actions, not {box.space}")
        bound = copy.copy(self)
        bound._shape, bound._observed = box.shape, context.observations.space
        bound._limits = self._per_element("max_change", self.max_change, box)
        unsaid = context.names.initial.reshape(box.shape)  # NaN: there is no last action
        start = unsaid if self.initial is None else self.initial
        bound._start = self._per_element("initial", start, box)
        bound._both_limits = np.tile(bound._limits, 2)
        bound._normals = np.vstack([np.eye(box.size), -np.eye(box.size)])
        return bound

    def initial_state(self) -> Array:
        return self._start

    def halfspaces(self, observations: Any) -> tuple[Array, Array]:
        last, limits = np.concatenate([self.state, -self.state], axis=1), self._both_limits
        offsets = last + limits
        # Where the sum was rounded up, an action at that bound would change by too much.
        np.nextafter(offsets, -np.inf, out=offsets, where=offsets - last > limits)
        offsets[np.isnan(last)] = np.inf
        return self._normals, offsets

    def safe_action(self, observations: Any) -> Array:
        """Return the last action, which other rules are also likely to allow again."""
        return np.nan_to_num(self.state).reshape(-1, *self._shape)

    def commit(self, observations: Any, actions: Array) -> Array:
        return trees.flat_rows(actions)

    def step_graphs(self) -> StepGraphs:
        from shieldkit.graphs import Graph, exact, is_nan, symbols, where  # loads CasADi

        size, costs = len(self._limits), []
        with exact():
            inputs = _, state, action = symbols(Layout(self._observed).size, size, size)
            for sign in (1.0, -1.0):
                for at, limit in enumerate(self._limits.tolist()):
                    last = sign * state[at]
                    offset = last + limit
                    offset -= where(offset - last > limit, _ONE_STEP_DOWN * offset.fabs(), 0.0)
                    costs.append(sign * action[at] - where(is_nan(last), np.inf, offset))
            return StepGraphs(Graph(inputs, costs), Graph(inputs, action))

    def explain(self, observation: Any, action: Any) -> str:
        changes = np.abs(np.hstack([*map(np.ravel, trees.leaves(action))]) - self.state[0])
        worst = int((changes - self._limits).argmax())
        return f"element {worst} would change by {changes[worst]:g}, past {self._limits[worst]:g}"

    def _per_element(self, option: str, value: Any, box: BoxActions) -> Array:
        try:
            return np.broadcast_to(value, box.shape).flatten()
        except ValueError:
            wanted = f"a number or have shape {box.shape}"
            raise OptionChecks("constraint", self.name).refusal(option, wanted, value) from None
