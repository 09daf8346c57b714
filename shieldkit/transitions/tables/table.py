"""`Table`: the cells of the named columns, and the account of the rows that gave no step."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.transitions.left_out import LeftOut


class Table:
    """Columns by the names that the user gave them.

    Args:
        cells: One array for each column. Masked cells are blank.
        units: Each column's unit, or an empty string.
        places: Each row's number in the source.
        counted_in: What `places` counts: "line" or "row".
    """

    def __init__(
        self,
        source: str,
        cells: dict[Any, Array],
        units: dict[Any, str],
        places: Array,
        counted_in: str,
    ) -> None:
        self.source, self.cells, self.units = source, cells, units
        self._places, self._counted_in = places, counted_in
        self.left_out: list[LeftOut] = []
        self._faults: list[tuple[LeftOut, str]] = []
        self._lost = np.zeros(len(places), bool)

    def __len__(self) -> int:
        return len(self._places)

    def note(self, name: Any, rows: Array, reason: str) -> None:
        """Report rows that give no step, though nothing is wrong with them."""
        if len(rows):
            self.left_out.append(self._entry(name, rows, reason))

    def leave_out(self, name: Any, rows: Array, reason: str, remedy: str) -> None:
        """Report faulty rows. The remedy is given if there turn out to be too many."""
        if len(rows):
            self.note(name, rows, reason)
            self._faults.append((self.left_out[-1], remedy))
            self._lost[rows] = True

    def refuse(self, name: Any, row: int, complaint: str) -> NoReturn:
        raise InvalidInput(self._entry(name, np.array([row]), complaint).complaint)

    def require_enough(self, steps: int, most: float) -> None:
        """Raise if no step is left, or if more than this share of the rows is faulty."""
        lost = int(self._lost.sum())
        if steps and lost <= most * len(self):
            return
        if not lost:
            cause = f" ({self.left_out[-1].complaint})" if self.left_out else ""
            raise InvalidInput(f"no episode has two rows in a row, so it holds no step{cause}")
        entry, remedy = max(self._faults, key=lambda fault: fault[0].rows)
        outcome = (
            f"That would leave out {lost:,} of {len(self):,} rows; to accept it, raise max_left_out"
            if steps
            else "So it holds no step"
        )
        raise InvalidInput(f"{entry.complaint}; {remedy}. {outcome}")

    def _entry(self, name: Any, rows: Array, reason: str) -> LeftOut:
        first = rows.min()
        cell = self.cells[name][first]
        if cell is np.ma.masked or cell is None or (isinstance(cell, float) and np.isnan(cell)):
            cell = ""
        elif isinstance(cell, np.datetime64 | np.timedelta64) or hasattr(cell, "isoformat"):
            cell = str(cell)
        where = f"{self._counted_in} {self._places[first]}"
        return LeftOut(self.source, reason, len(rows), where, str(name), show(cell))
