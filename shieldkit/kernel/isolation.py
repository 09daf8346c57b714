"""Finding the rows of a batch that make a component fail, so that the others are spared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit.errors import ShieldError
from shieldkit.kernel.inputs import Index

#: Errors by the position of their row in a batch.
Failures = dict[int, ShieldError]


def failing_rows(
    attempt: Callable[[Any], None], index: Index, size: int, known: Failures | None = None
) -> Failures:
    """Run `attempt(index)`, where None stands for all `size` rows. If it fails, try each half.

    Returns:
        The error of each row that failed, or is `known` to fail and so is left out. If neither half
        of a group fails, no row is to blame, so all are listed, whatever the halves achieved.
    """
    if known:
        rest = np.setdiff1d(np.arange(size) if index is None else index, list(known))
        return known | failing_rows(attempt, rest, size)
    try:
        if size if index is None else len(index):
            attempt(index)
    except ShieldError as error:
        rows = np.arange(size) if index is None else index
        failures: Failures = {}
        for half in np.array_split(rows, 2) if len(rows) > 1 else ():
            failures |= failing_rows(attempt, half, size)
        return failures or dict.fromkeys(rows.tolist(), error)
    return {}
