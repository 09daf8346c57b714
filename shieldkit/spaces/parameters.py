"""The named numbers that rules refer to, and that an update may replace."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shieldkit.errors import ConfigError, InvalidInput, suggest
from shieldkit.spaces.labels import name_and_unit
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array

#: The most numbers in all the parameters together.
MAX_PARAMETERS = 2**16


class Values(NamedTuple):
    """All the parameters at one time. New ones come last, so that no index ever changes."""

    flat: Array
    columns: dict[str, Array]
    units: dict[str, str]

    def named(self) -> dict[str, Any]:
        return {name: self.flat[columns].tolist() for name, columns in self.columns.items()}

    def changed(self, given: Mapping[str, Any] | None, adding: bool) -> Values:
        """Return these values with some replaced, and with `adding` perhaps some more."""
        if not isinstance(given, Mapping | None):
            raise ConfigError(
                f"parameters must map names to numbers, as in {{'cap': 80}}; received {show(given)}"
            )
        flat, columns, units, seen = self.flat.copy(), dict(self.columns), dict(self.units), set()
        for text, value in (given or {}).items():
            name, unit = name_and_unit(text, "parameters")
            if name in seen:
                raise ConfigError(f"parameters gives the name {name!r} twice")
            seen.add(name)
            array = known_numbers(value, f"parameter {name!r}")
            if name not in columns:
                if not adding:
                    raise ConfigError(f"unknown parameter {show(name)}; {suggest(name, columns)}")
                if (size := flat.size + array.size) > MAX_PARAMETERS:
                    raise ConfigError(
                        f"parameters hold over the limit of {MAX_PARAMETERS:,} numbers"
                    )
                columns[name], units[name] = np.arange(flat.size, size).reshape(array.shape), unit
                flat = np.append(flat, array)
            if array.shape != columns[name].shape:
                raise ConfigError(
                    f"parameter {name!r} must have shape {columns[name].shape}; received "
                    f"{show(value)}"
                )
            if unit and unit != units[name]:
                raise ConfigError(
                    f"parameter {name!r} has the unit {units[name]!r}; received {show(unit)}"
                )
            flat[columns[name]] = array
        flat.flags.writeable = False
        return Values(flat, columns, units)


@dataclass(slots=True)
class Pin:
    """Within a `with` block, this thread sees these values in place of those in force.

    Attributes:
        reads: How often they have been read, which tells who has built on them.
    """

    owner: Parameters
    values: Values
    reads: int = 0
    _token: Any = None

    def __enter__(self) -> Pin:
        self._token = _PINNED.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _PINNED.reset(self._token)


_PINNED: ContextVar[Pin | None] = ContextVar("shieldkit_parameters", default=None)


class Parameters(Mapping[str, Any]):
    """Named numbers and arrays. Only `Shield.update` changes them, between two decisions."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self.in_force = Values(np.zeros(0), {}, {}).changed(given, adding=True)

    @property
    def flat(self) -> Array:
        """All the values as one read-only vector. Rules read it afresh for each decision."""
        if (pin := _PINNED.get()) is None or pin.owner is not self:
            return self.in_force.flat
        pin.reads += 1
        return pin.values.flat

    @property
    def columns(self) -> dict[str, Array]:
        """Each parameter's indices into `flat`, in the parameter's own shape."""
        return self.seen.columns

    @property
    def units(self) -> dict[str, str]:
        """Each parameter's unit, or an empty string."""
        return self.seen.units

    @property
    def seen(self) -> Values:
        pin = _PINNED.get()
        return self.in_force if pin is None or pin.owner is not self else pin.values

    def __getitem__(self, name: str) -> Any:
        columns = self.columns[name]
        return self.flat[columns].tolist()

    def __iter__(self) -> Any:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def __repr__(self) -> str:
        return repr(dict(self))


def known_numbers(value: Any, what: str) -> Array:
    """Return one number or more in float64, none of which is NaN, or raise a `ConfigError`."""
    with suppress(InvalidInput):
        array = numbers(value, None, what).astype(np.float64)
        if array.size and not np.isnan(array).any():
            return array
    raise ConfigError(f"{what} must be a number or a list of numbers; received {show(value)}")
