"""`Discrete`, `MultiDiscrete` and `MultiBinary` actions, and their enumeration."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import int64, ndarray

from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.spaces import tensors
from shieldkit.spaces.actions import Actions
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array

#: The most joint actions that are ever listed one by one.
MAX_JOINT_ACTIONS = 2**20
#: The most axes that a discrete action may have.
MAX_AXES = 2**16


def all_chosen(masks: Array, columns: Array) -> Array:
    """Return whether each row's per-axis mask allows all its columns, given as [B, axes]."""
    allowed = masks[np.arange(len(masks))[:, None], columns]
    return np.asarray(allowed[:, 0] if allowed.shape[1] == 1 else allowed.all(axis=1))


class DiscreteActions(Actions):
    """Actions made of one or more axes, each with finitely many choices.

    A joint action's *index* is its place in `every`, in C order. A *per-axis* array lists the
    choices of the first axis, then those of the second, and so on.
    """

    limit = "action_mask"
    default_projector = "masking"
    argument_dtype = np.int64

    def __init__(
        self, space: spaces.Discrete[Any] | spaces.MultiDiscrete[Any] | spaces.MultiBinary
    ) -> None:
        super().__init__(space)
        if (axes := math.prod(self.shape)) > MAX_AXES:
            raise ConfigError(f"the action has {axes:,} axes, and the limit is {MAX_AXES:,}")
        if isinstance(space, spaces.MultiBinary):
            start, choices = np.zeros(self.shape), np.full(self.shape, 2)
        else:
            start = np.asarray(space.start)
            choices = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.low = start.astype(np.int64)
        self.high = np.asarray(self.low + choices.astype(np.int64) - 1)
        self.sizes: tuple[int, ...] = tuple(choices.ravel().tolist())
        self.count = math.prod(self.sizes)
        self._binary = isinstance(space, spaces.MultiBinary)
        self._range: tuple[Any, Any] = self.low, self.high
        self._offsets = np.cumsum((0, *self.sizes[:-1])) - self.low.ravel()

    def require_enumerable(self, user: str) -> None:
        """Raise unless the joint actions are few enough for `user` to list."""
        if self.count > MAX_JOINT_ACTIONS:
            raise ConfigError(
                f"{user} lists every joint action, and this space has about "
                f"1e{math.log10(self.count):.0f}; the limit is {MAX_JOINT_ACTIONS:,}. Use a "
                "projector that searches instead, or one shield for each group of axes"
            )

    @cached_property
    def every(self) -> Array:
        """All joint actions, read-only, with shape [count, *shape]."""
        self.require_enumerable("a mask")
        index = np.arange(self.count)
        strides = self._strides[:, None]
        digits = (index // strides % np.array(self.sizes)[:, None]).T
        actions: Array = digits.reshape(self.count, *self.shape) + self.low
        actions.flags.writeable = False
        return actions

    @cached_property
    def listed(self) -> list[Any]:
        """`every` as a list of single actions."""
        return list(self.every) if self.shape else self.every.tolist()

    @cached_property
    def _strides(self) -> Array:
        return np.array([math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))])

    def index(self, actions: Array) -> Array:
        """Return the index of each action, with shape [B]."""
        index: Array = (actions - self.low).reshape(len(actions), -1) @ self._strides
        return index

    def index_one(self, action: Any) -> int:
        return int(self.index(action[None])[0])

    def parse(self, actions: Any, size: int | None, what: str) -> Array:
        array = numbers(actions, self._shape_for(size), what)
        wrong = outside(array, *self._range)
        floating = array.dtype.kind == "f"
        if wrong is None:
            # As in Gymnasium, only MultiBinary holds floats.
            if floating and array.size and not self._binary:
                raise InvalidInput(f"{what} must be of an integer type; received {show(array)}")
            return array.astype(self.dtype, copy=False)
        wrong = wrong & np.isfinite(array)
        if wrong.any():
            row = int(np.nonzero(wrong)[0][0]) if size is not None else None
            got = show(array) if row is None else f"{show(array[row])} in row {row}"
            raise InvalidInput(f"{what} must be in {self.space}; received {got}")
        return array

    def settle(self, proposals: Array, masks: Array | None) -> tuple[Array, Array | None]:
        actions = proposals.astype(self.dtype)
        if masks is None:
            return actions, None
        columns = actions.reshape(len(actions), -1) + self._offsets
        return actions, 1.0 - all_chosen(masks, columns)

    def joint(self, per_axis: Array, combine: Callable[[Any, Any], Any]) -> Array:
        """Combine a per-axis array [B, sum(sizes)] into one over joint actions, [B, count]."""
        joint, start = per_axis[:, : self.sizes[0]], self.sizes[0]
        for size in self.sizes[1:]:
            axis = per_axis[:, None, start : (start := start + size)]
            joint = combine(joint[:, :, None], axis).reshape(len(joint), joint.shape[1] * size)
        return joint

    def per_axis(self, joint: Array) -> Array:
        """Return which choices on each axis occur in some allowed joint action [B, count]."""
        if len(self.sizes) == 1:
            return joint
        xp, grid = tensors.namespace(joint), joint.reshape(len(joint), *self.sizes)
        axes = range(1, grid.ndim)
        found = [xp.any(grid, axis=tuple(a for a in axes if a != axis)) for axis in axes]
        listed: Array = xp.concat(found, axis=1)
        return listed

    def parse_values(self, values: Any, size: int | None) -> Array:
        """Return values over joint actions, [count] or [B, count]. Per-axis logits are added."""
        lead = () if size is None else (size,)
        array = numbers(values, None, "values").astype(np.float64, copy=False)
        if array.shape == lead + self.sizes:
            return array if len(self.sizes) == 1 else array.reshape(*lead, self.count)
        if array.shape == (*lead, sum(self.sizes)):
            self.require_enumerable("values=")
            per_axis = array.reshape(-1, sum(self.sizes))
            return self.joint(per_axis, operator.add).reshape(*lead, self.count)
        shapes = dict.fromkeys([(*lead, *self.sizes), (*lead, sum(self.sizes))])
        raise InvalidInput(
            f"values must have shape {' or '.join(map(str, shapes))}; received shape "
            f"{tuple(array.shape)}"
        )

    def parse_mask(self, mask: Any, size: int | None) -> Array:
        """Return an environment's mask as per-axis bools, from any form that samplers read."""
        lead = () if size is None else (size,)
        what = "the environment's action mask"
        if isinstance(mask, (tuple, list)) and size is None and mask and all(map(np.ndim, mask)):
            mask = np.concatenate([numbers(axis, None, what).ravel() for axis in mask])
        array = numbers(mask, None, what)
        if self._binary and array.shape == (*lead, *self.shape) and array.dtype.kind in "iu":
            # Gymnasium's form: 0 or 1 fixes the bit, and 2 leaves it free.
            return np.stack([array != 1, array != 0], axis=-1).reshape(*lead, -1)
        if array.shape != (*lead, sum(self.sizes)):
            raise InvalidInput(
                f"{what} must have shape {(*lead, sum(self.sizes))}; received shape {array.shape}"
            )
        return array > 0


class IntegerActions(DiscreteActions):
    """`Discrete` actions. A single one is a Python int, which is far cheaper than an array."""

    def __init__(self, space: spaces.Discrete[Any]) -> None:
        super().__init__(space)
        self._range = self._first, self._last = int(self.low), int(self.high)

    def index(self, actions: Array) -> Array:
        return actions - self._first if self._first else actions

    def index_one(self, action: int) -> int:
        return action - self._first

    def parse_one(self, action: Any, what: str) -> Any:
        if type(action) is int64:
            action = operator.index(action)
        elif type(action) is ndarray and not action.ndim and action.dtype.kind == "i":
            action = action.item()  # as a network's argmax comes
        if type(action) is int and self._first <= action <= self._last:
            return action
        return self.parse(action, None, what).item()

    def settle_one(self, proposal: Any, mask: Array | None) -> tuple[Any, float | None]:
        return proposal, None if mask is None else 1.0 - mask.item(proposal - self._first)

    def argument_one(self, action: Any) -> Any:
        return action
