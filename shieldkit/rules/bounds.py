"""The bounds of an `sk.limit`, and how far values lie past them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.errors import ComponentError, ConfigError
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

_LARGEST = 1e308


class Bounds:
    """Validated bounds, each None or a vector of one number or of one for each value.

    Attributes:
        lone: If there is only one finite number to keep to: its sign in the cost, and the number.
    """

    def __init__(
        self,
        rule: str,
        at_most: ArrayLike | None,
        at_least: ArrayLike | None,
        equals: ArrayLike | None,
        tolerance: ArrayLike | None,
    ) -> None:
        self._rule = f"rule {rule!r}"
        if (equals is None) == (at_most is None and at_least is None):
            raise ConfigError(f"{self._rule} needs at_most, at_least or both; or else equals")
        if tolerance is not None and equals is None:
            raise ConfigError(f"{self._rule} has a tolerance, which only goes with equals")
        self.equals = self._vector("equals", equals)
        self.tolerance = self._vector("tolerance", tolerance)
        upper, lower = self._vector("at_most", at_most), self._vector("at_least", at_least)
        if self.tolerance is not None and (self.tolerance < 0).any():
            raise ConfigError(f"{self._rule} has a negative tolerance")
        if self.equals is not None and np.isinf(self.equals).any():
            raise ConfigError(f"{self._rule}: equals must be finite")
        self._given = [b for b in (self.equals, upper, lower, self.tolerance) if b is not None]
        if len({bound.size for bound in self._given} - {1}) > 1:
            raise ConfigError(f"{self._rule} has bounds of different lengths")
        if upper is not None and lower is not None and (lower > upper).any():
            raise ConfigError(
                f"{self._rule} can never hold: at_least={at_least!r}, at_most={at_most!r}"
            )
        self._sides = [(sign, b) for sign, b in ((1.0, upper), (-1.0, lower)) if b is not None]
        self._infinite = any(np.isinf(bound).any() for _, bound in self._sides)
        self.lone: tuple[float, float] | None = None
        if sum(bound.size for _, bound in self._sides) == 1 and not self._infinite:
            self.lone = self._sides[0][0], self._sides[0][1].item()

    def excess(self, values: Array) -> Array:
        """Return how far values [B, k] lie past `at_most` and past `at_least`, side by side."""
        values = self.matched(values)
        if self._infinite:  # such a bound is off, even for an infinite value
            values = values.clip(-_LARGEST, _LARGEST)
        sides = [sign * (values - bound) for sign, bound in self._sides]
        return sides[0] if len(sides) == 1 else np.hstack(sides)

    def traced_costs(self, values: Any) -> Any:
        """Return the costs of symbols [k]. With `equals` and no tolerance, they are the gaps."""
        if self.equals is not None:
            gaps = self.gaps(values[None])[0]
            return gaps if self.tolerance is None else abs(gaps) - self.tolerance
        if self._infinite:
            values.recorder.require((values == values).registers)
        # Clipping, as `excess` does, would keep the other rows from being seen to be linear.
        sides = [np.where(np.isinf(b), -sign * b, sign * (values - b)) for sign, b in self._sides]
        return np.concatenate(sides)

    def gaps(self, values: Array) -> Array:
        """Return values [B, k] less `equals`."""
        gaps: Array = self.matched(values) - self.equals
        return gaps

    def evened(self, rows: list[Array]) -> Array:
        """Return rows, perhaps of unequal lengths, as one array with the same verdicts."""
        if len(widths := set(map(len, rows))) == 1:
            return np.array(rows)
        for row in rows:
            self.matched(row[None])
        # A repeated value changes no worst cost, and an empty row is as safe as the bound itself.
        return np.array(
            [np.resize(row if len(row) else self._given[0], max(widths)) for row in rows]
        )

    def matched(self, values: Array) -> Array:
        """Return values [B, k] in float64, or raise if k does not suit the bounds."""
        for bound in self._given:
            if bound.size not in (1, values.shape[1]):
                raise ComponentError(
                    f"{self._rule} returned {values.shape[1]} values for one action, but its bound "
                    f"has {bound.size}"
                )
        return values.astype(np.float64)

    def _vector(self, option: str, value: ArrayLike | None) -> Array | None:
        if value is None:
            return None
        array = np.asarray(value)
        if array.dtype.kind not in "fiu" or not array.size or np.isnan(array).any():
            raise ConfigError(f"{self._rule}: {option} must be numbers; received {show(value)}")
        return array.astype(np.float64).ravel()
