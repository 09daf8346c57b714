"""`LeftOut`: what a reader did not turn into steps, and why."""

from __future__ import annotations

from typing import NamedTuple

from shieldkit.errors import printable


class LeftOut(NamedTuple):
    """The rows of one source that gave no step, for one reason.

    Attributes:
        source: The file, or "the table" or "the dataset".
        reason: What is the matter with the cell, as in "is blank".
        rows: How many rows it applies to. A row may count under several reasons.
        first: Where the first is: "line 7" in a text file, and otherwise "row 5", from 0.
        column: The name of the column.
        cell: What that first row holds in it, as text.
    """

    source: str
    reason: str
    rows: int
    first: str
    column: str = ""
    cell: str = ""

    @property
    def complaint(self) -> str:
        """The first case in words, without its source."""
        cell = f", column {self.column!r}: {self.cell}" if self.column else ""
        more = f" (and {self.rows - 1:,} more)" if self.rows > 1 else ""
        return printable(f"{self.first}{cell} {self.reason}{more}")

    def __str__(self) -> str:
        return f"{printable(self.source)}: {self.complaint}"
