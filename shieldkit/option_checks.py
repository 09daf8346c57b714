"""Checks for a component's constructor, which alone validates its options, a config's too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array


class OptionChecks(NamedTuple):
    """Each check returns the value in its plain form, or raises a `ConfigError`.

    `wanted` completes the words "the option must be", and `holds` is the test that it describes.
    """

    kind: str
    name: str

    def refusal(self, option: str, wanted: str, value: Any) -> ConfigError:
        return ConfigError(
            f"{self.kind} {self.name!r}: {option} must be {wanted}; received {show(value)}"
        )

    def numbers(self, option: str, value: Any, wanted: str, holds: Callable[[Array], Any]) -> Array:
        """Return float64 of any shape. Bools and NaN are refused."""
        with suppress(InvalidInput):
            array = numbers(value, None, option)
            if array.dtype != bool and not np.isnan(array).any() and np.all(holds(array)):
                return array.astype(np.float64)
        raise self.refusal(option, wanted, value)

    def number(self, option: str, value: Any, wanted: str, holds: Callable[[Array], Any]) -> float:
        return float(self.numbers(option, value, wanted, lambda x: not x.ndim and holds(x)))

    def flag(self, option: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise self.refusal(option, "True or False", value)
        return bool(value)

    def function(self, option: str, value: Any, of: str) -> Any:
        if not callable(value):
            raise self.refusal(option, f"a function of {of}", value)
        return value

    def names(self, option: str, value: Any, of: str) -> tuple[str, ...]:
        if isinstance(value, Iterable) and not isinstance(value, str):
            names = tuple(value)
            if all(isinstance(name, str) for name in names):
                return names
        raise self.refusal(option, f"a list of the names of {of}", value)


def require_whole(
    option: str,
    value: Any,
    least: int,
    most: int | None = None,
    why: str = "",
    error: type[Exception] = ConfigError,
) -> None:
    """Raise unless an option is an integer in a range. `why` follows the range in the error."""
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= (2**63 - 1 if most is None else most):
        wanted = f", {least} or more" if most is None else f" from {least} to {most:,}"
        raise error(f"{option} must be a whole number{wanted}{why}; received {show(value)}")
