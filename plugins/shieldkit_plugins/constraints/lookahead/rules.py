"""The shield's other hard constraints along a rollout, and how a recovery comes to obey them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit import ConfigError, Context
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.executable import Executable

if TYPE_CHECKING:
    from shieldkit.foresight import Other

# Each element that is moved by itself costs two more looks at every rule, in every step.
_MOST_MOVED_SINGLY = 16


class Rule:
    """One other constraint, on flat rows. Its twin on symbols reads the `parameters` too."""

    def __init__(self, other: Other, layout: Layout, context: Context) -> None:
        self.other, self._layout, self._actions = other, layout, context.actions

    def costs(self, seen: Array, state: Array, actions: Array, parameters: Array) -> Array:
        return self.other.costs(*self._arguments(seen, state, actions))

    def following(self, seen: Array, state: Array, actions: Array, parameters: Array) -> Array:
        return self.other.following(*self._arguments(seen, state, actions))

    def _arguments(self, seen: Array, state: Array, actions: Array) -> tuple[Any, Array, Array]:
        space = self._actions
        # Rules are owed members of the spaces, even once a model has diverged.
        seen = np.where(seen == seen, seen, self._layout.bounds.clip(max=0).max(axis=0))
        actions = np.where(actions == actions, actions, space.neutral().ravel())
        shaped = actions.reshape(len(actions), *space.shape).astype(space.argument_dtype)
        return self._layout.unflatten(seen), state, shaped


class Rules:
    """All of them. Their memory is one vector: every state, and then what will leave each window.

    Args:
        steps: The longest rollout, which bounds how much of a window is needed.

    Attributes:
        borrowed: What to ask the shield for, as `Constraint.borrows`.
        order: Where each number of the memory stands in what the shield lends.
        fresh: What the shield lends as an episode starts.
        state_size: How much of the memory is states.
    """

    def __init__(self, rules: Sequence[Rule], layout: Layout, steps: int) -> None:
        self.rules, self._bounds = list(rules), layout.bounds
        self.others = others = [rule.other for rule in rules]
        self.borrowed = {other.name: steps for other in others if other.initial.size}
        self.state_size = sum(other.initial.size for other in others)
        self._states: list[slice] = []
        self._windows: list[list[tuple[int, slice]]] = []
        states, leaving = list[int](), list[int]()

        def lend(places: list[int], start: int, count: int) -> slice:
            lent = len(states) + len(leaving)
            places += range(lent, lent + count)
            return slice(start + len(places) - count, start + len(places))

        for other in others:
            self._states.append(lend(states, 0, other.initial.size))
            self._windows.append(
                [
                    (place, lend(leaving, self.state_size, min(steps, length)))
                    for place, length in other.windows.items()
                ]
            )
        self.order = np.array(states + leaving, np.int64)
        self.fresh = np.zeros(len(self.order))
        self.fresh[states] = np.concatenate([np.zeros(0), *(other.initial for other in others)])

    def __bool__(self) -> bool:
        return bool(self.rules)

    def costs(self, seen: Array, memory: Array, actions: Array, parameters: Array) -> Array:
        """Return every rule's costs side by side, after a column that always holds."""
        seen = self._inside(seen)
        costs = [
            rule.costs(seen, memory[:, state], actions, parameters)
            for rule, state in zip(self.rules, self._states, strict=True)
        ]
        return np.concatenate([np.full((len(seen), 1), -np.inf), *costs], axis=1)

    def following(self, seen: Array, memory: Array, actions: Array, parameters: Array) -> Array:
        """Return the memory once these actions have been executed."""
        seen, after = self._inside(seen), memory.copy()
        for rule, state, windows in zip(self.rules, self._states, self._windows, strict=True):
            if state.stop > state.start:
                after[:, state] = rule.following(seen, memory[:, state], actions, parameters)
            for place, leaving in windows:
                value, total = state.start + place, state.start + place + 1
                after[:, total] = memory[:, total] + after[:, value] - memory[:, leaving.start]
                after[:, leaving.start : leaving.stop - 1] = memory[:, leaving][:, 1:]
                after[:, leaving.stop - 1] = after[:, value]
        return after

    def broken(self, seen: Array, memory: Array, action: Array) -> list[str]:
        """Return the names of those that one action breaks."""
        return [
            rule.other.name
            for rule, state in zip(self.rules, self._states, strict=True)
            if not (rule.costs(self._inside(seen), memory[:, state], action, memory) <= 0).all()
        ]

    def _inside(self, seen: Array) -> Array:
        inside: Array = np.minimum(np.maximum(seen, self._bounds[0]), self._bounds[1])
        return inside


def rules_of(context: Context, layout: Layout, name: str) -> list[Rule]:
    """Return the rules that a rollout must obey. Raise if it could not keep its promise."""
    label = f"constraint {name!r}"
    if not any(c.rolls_out for c in context.constraints):
        return []  # a plugin holds it, and the shield lends it nothing
    rolling = [c.name for c in context.constraints if c.rolls_out and c.name not in context.soft]
    if len(rolling) > 1:
        raise ConfigError(
            f"{' and '.join(map(repr, rolling))} each count on a way out that the other may block; "
            "name all the harms in the columns of one `cost`"
        )
    for other in context.others:
        if not other.foreseeable:
            raise ConfigError(
                f"{label} cannot plan around {other.name!r}, whose state depends on outcomes that "
                "no model predicts; keep that state in `commit`, or make it `sk.soft`"
            )
    return [Rule(other, layout, context) for other in context.others]


def obeyed(
    costs_of: Callable[[Array], Array],
    last: Array | None,
    wanted: Array,
    slack: Any,
    space: Executable,
) -> Array:
    """Return actions that go as far toward those `wanted` as the rules allow.

    They start from the `last` ones, which rules on rates and timing allow again, or else from rest.
    Then one element moves at a time. This only proposes: the rollout judges the result.

    Args:
        slack: The share of a cut-short move that is left unused, as room for rounding.
    """
    rest = np.zeros_like(wanted) + space.neutral
    starts = [rest] if last is None else [last, rest]
    if last is not None and space.whole.any() and not space.whole.all():
        starts.insert(1, np.where(space.whole, last, rest))

    def unless_broken(first: tuple[Array, Array], second: tuple[Array, Array]) -> Any:
        return _chosen((_worst(first[1]) > 0) & (_worst(second[1]) <= 0), second, first)

    best = reduce(unless_broken, [(start, costs_of(start)) for start in starts])
    whole_wish = wanted, costs_of(wanted)
    for element in range(space.size) if space.size <= _MOST_MOVED_SINGLY else [slice(None)]:
        (action, before), moving = best, np.zeros(space.size, bool)
        moving[element] = True
        goal = np.where(moving, wanted, action)
        after = whole_wish[1] if moving.all() else costs_of(goal)
        if not space.whole[moving].any():
            # Each cost is taken to be linear along the move, as those of rates and budgets are.
            crossing = (before <= 0) & (before > -np.inf) & (after > 0)
            share = np.where(crossing, before / (before - after), 1.0).min(axis=1, keepdims=True)
            move = abs(goal - action) * share * (1 - slack)
            move = np.maximum(move - space.precision * (abs(action) + move), 0.0)
            goal = np.where(share < 1, space(action + np.sign(goal - action) * move), goal)
            after = costs_of(goal)
        best = _chosen(_worst(after) <= np.maximum(_worst(before), 0.0), (goal, after), best)
    return np.where(_worst(whole_wish[1]) <= 0, wanted, best[0])


def _worst(costs: Array) -> Array:
    worst: Array = costs.max(axis=1, keepdims=True)
    return worst


def _chosen(where: Array, first: tuple[Array, Array], second: tuple[Array, Array]) -> Any:
    return np.where(where, first[0], second[0]), np.where(where, first[1], second[1])
