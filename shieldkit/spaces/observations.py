"""Validation of observations from any Gymnasium space.

Shapes and structure are checked, and a `Discrete` observation must lie in its space. Array values
are neither cast nor held to their bounds: a constraint must see what was really observed.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import int64, ndarray

from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.spaces import tensors
from shieldkit.spaces.numbers import kept_on_device, numbers, outside, show


class Observations:
    """Validates and copies the observations of a space, which it holds as `space`.

    This class serves text, graphs, sequences and users' own spaces, and its subclasses the rest.
    """

    def __init__(self, space: spaces.Space[Any], what: str) -> None:
        self.space = space
        self.what = what

    def one(self, value: Any) -> Any:
        """Validate a single observation and return a copy of it."""
        if value is None or (isinstance(self.space, spaces.Text) and not isinstance(value, str)):
            raise self._not_in_space(value)
        return deepcopy(value)

    def many(self, values: Any, size: int) -> Any:
        """Validate a batch of `size` observations and return a copy of it, in NumPy."""
        if not isinstance(values, list | tuple | ndarray) or len(values) != size:
            raise InvalidInput(f"{self.what} must be a batch of {size}; received {show(values)}")
        return np.fromiter(map(self.one, values), dtype=object, count=size)

    def many_in_place(self, values: Any, size: int) -> Any:
        """As `many`, but tensors stay on their device."""
        return self.many(values, size)

    def lift(self, value: Any) -> Any:
        """Return a validated single observation as a batch of one. It may share memory."""
        return np.fromiter([value], dtype=object, count=1)

    def batch_size(self, value: Any, sure: bool | None = None) -> int | None:
        """Return the number of rows if `value` is a batch, and None if it is one observation.

        `sure` says that it is a batch, which settles the cases that shapes cannot.
        """
        is_batch = isinstance(value, list | tuple | ndarray) and (sure or not self._holds(value))
        return len(value) if is_batch else None

    def _holds(self, value: Any) -> bool:
        try:
            return self.space.contains(value)
        except (NotImplementedError, TypeError, ValueError):
            return True

    def _not_in_space(self, value: Any) -> InvalidInput:
        return InvalidInput(f"{self.what} must be in {self.space}; received {show(value)}")


class _Arrays(Observations):
    def __init__(self, space: spaces.Space[Any], what: str) -> None:
        super().__init__(space, what)
        self.shape = space.shape or ()

    def one(self, value: Any) -> Any:
        return numbers(value, self.shape, self.what)

    def many(self, values: Any, size: int) -> Any:
        return numbers(values, (size, *self.shape), self.what)

    def many_in_place(self, values: Any, size: int) -> Any:
        kept = None if type(values) is ndarray else kept_on_device(values, (size, *self.shape))
        return self.many(values, size) if kept is None else kept

    def lift(self, value: Any) -> Any:
        return (value if type(value) is ndarray else np.asarray(value))[None]

    def batch_size(self, value: Any, sure: bool | None = None) -> int | None:
        if type(value) is int:
            return None
        array = value if tensors.is_tensor(value) else numbers(value, None, self.what)
        return len(array) if array.ndim == len(self.shape) + 1 else None


class _Integers(_Arrays):
    def __init__(self, space: spaces.Discrete[Any], what: str) -> None:
        super().__init__(space, what)
        self.first = int(space.start)
        self.last = self.first + int(space.n) - 1

    def one(self, value: Any) -> Any:
        if type(value) is not int:
            if type(value) is not int64:
                return self._members(numbers(value, (), self.what)).item()
            value = int(value)
        if self.first <= value <= self.last:
            return value
        raise self._not_in_space(value)

    def many(self, values: Any, size: int) -> Any:
        return self._members(numbers(values, (size,), self.what))

    def many_in_place(self, values: Any, size: int) -> Any:
        members = self.many(values, size)
        return members if type(values) is ndarray else tensors.beside(members, values)

    def _members(self, array: Any) -> Any:
        wrong = outside(array, self.first, self.last)
        if wrong is None:
            return array.astype(np.int64, copy=False)
        if np.isnan(array[wrong]).all():
            return array  # NaN is a fault of the sensor, not of the caller: the kernel meets it
        raise self._not_in_space(array[wrong & ~np.isnan(array)][0])


class _Nested(Observations):
    def __init__(self, space: spaces.Dict | spaces.Tuple[Any], what: str) -> None:
        super().__init__(space, what)
        self.keyed = isinstance(space, spaces.Dict)
        items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        self.parts: dict[Any, Observations] = {
            key: observation_set(part, f"{what}[{key!r}]") for key, part in items
        }

    def one(self, value: Any) -> Any:
        self._check(value)
        return self._join({key: part.one(value[key]) for key, part in self.parts.items()})

    def many(self, values: Any, size: int) -> Any:
        self._check(values)
        return self._join({key: part.many(values[key], size) for key, part in self.parts.items()})

    def many_in_place(self, values: Any, size: int) -> Any:
        self._check(values)
        if not self.parts:
            raise InvalidInput(f"{self.what} has no parts, so it cannot form a batch")
        return self._join({k: p.many_in_place(values[k], size) for k, p in self.parts.items()})

    def lift(self, value: Any) -> Any:
        return self._join({key: part.lift(value[key]) for key, part in self.parts.items()})

    def batch_size(self, value: Any, sure: bool | None = None) -> int | None:
        self._check(value)
        # Arrays tell a batch from a single value for certain, so ask one of them if there is one.
        key = max(self.parts, key=lambda key: isinstance(self.parts[key], _Arrays | _Nested))
        return self.parts[key].batch_size(value[key], sure)

    def _check(self, value: Any) -> None:
        if self.keyed:
            if not isinstance(value, (dict, Mapping)) or value.keys() != self.parts.keys():
                got = f"keys {list(value)}" if isinstance(value, Mapping) else show(value)
                raise InvalidInput(
                    f"{self.what} must be a dict with keys {list(self.parts)}; received {got}"
                )
        elif not isinstance(value, (tuple, list, ndarray)) or len(value) != len(self.parts):
            raise InvalidInput(
                f"{self.what} must be a tuple of {len(self.parts)} parts; received {show(value)}"
            )

    def _join(self, parts: dict[Any, Any]) -> Any:
        return parts if self.keyed else tuple(parts.values())


def observation_set(space: spaces.Space[Any], what: str = "the observation") -> Observations:
    """Return the validator for a space. `what` names the value in its errors."""
    if isinstance(space, spaces.Discrete):
        return _Integers(space, what)
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return _Arrays(space, what)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _Nested(space, what)
    if isinstance(space, spaces.Space):
        return Observations(space, what)
    raise ConfigError(f"the observation space must be a Gymnasium space; received {show(space)}")
