"""Finding the rows of a batch that make a component fail, so that the others are spared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit.errors import ShieldError
from shieldkit.kernel.inputs import Index


def failing_rows(attempt: Callable[[Any], None], index: Index, size: int) -> dict[int, ShieldError]:
    """Run `attempt(index)`, where None stands for all `size` rows. If it fails, try each half.

    Returns:
        The error of each row that failed. If neither half of a group fails, no row is to blame,
        so all of them are listed, whatever the attempts on the halves achieved.
    """
    try:
        attempt(index)
    except ShieldError as error:
        rows = np.arange(size) if index is None else index
        failures: dict[int, ShieldError] = {}
        for half in np.array_split(rows, 2) if len(rows) > 1 else ():
            failures |= failing_rows(attempt, half, size)
        return failures or dict.fromkeys(rows.tolist(), error)
    return {}
