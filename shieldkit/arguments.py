"""Checking the small arguments that several of a shield's methods take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from shieldkit.errors import InvalidInput, ShieldError
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array

#: Environments are numbered below this.
MAX_ENVIRONMENTS = 2**24


def checked_rows(rows: Any, size: int) -> Array | None:
    """Validate the `rows` argument: the environment of each of `size` rows."""
    if rows is None:
        return None
    index = numbers(rows, (size,), "rows")
    if size and (
        index.dtype.kind not in "iu"
        or outside(index, 0, MAX_ENVIRONMENTS - 1) is not None
        or len(set(index.tolist())) < size
    ):
        raise InvalidInput(
            f"rows must be distinct integers from 0 to {MAX_ENVIRONMENTS - 1:,}; received "
            f"{show(index)}"
        )
    return index.astype(np.int64, copy=False)


def checked_row(row: Any) -> int:
    if type(row) is int and 0 <= row < MAX_ENVIRONMENTS:
        return row
    return int(cast(Array, checked_rows([row], 1))[0])


def checked_seed(seed: Any, error: type[ShieldError]) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise error(f"seed must be a whole number, 0 or more; received {show(seed)}")
    return int(seed) % 2**63


def listed(components: Any) -> tuple[Any, ...]:
    if isinstance(components, Iterable) and not isinstance(components, str):
        return tuple(components)
    return (components,)
