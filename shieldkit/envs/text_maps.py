"""Floor plans typed as text, one character for each cell."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The most rows, and the most columns, that a map may have.
MAX_SIDE = 2048

MapSource = str | os.PathLike[str] | Sequence[str]


@dataclass(frozen=True)
class TextMap:
    """A map's characters, [rows, columns], and where each stood in the user's text."""

    cells: Array
    origin: str
    places: tuple[tuple[int, int], ...]  # each row's line number and indent

    def error(self, problem: str, row: int | None = None, column: int = 0) -> ConfigError:
        """Return the error for a fault in the whole map, or at a cell, by line and column."""
        if row is None:
            return ConfigError(f"{self.origin}: {problem}")
        line, indent = self.places[row]
        return ConfigError(f"{self.origin}, line {line}, column {indent + column + 1}: {problem}")


def read_map(source: MapSource, legend: Mapping[str, str]) -> TextMap:
    """Read a rectangular map whose characters are the keys of `legend`, with their meanings.

    `source` is a path, text of several lines, or a list of rows. A string of one line is a path.
    Blank lines, and spaces before and after a row, do not count.
    """
    origin, lines = _lines(source)
    kept = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    rows = [line.strip() for _, line in kept]
    places = tuple((number, len(line) - len(line.lstrip())) for number, line in kept)
    draft = TextMap(np.empty((0, 0), "U1"), origin, places)
    if not rows:
        raise draft.error("it has no rows")
    if max(len(rows), *map(len, rows)) > MAX_SIDE:
        raise draft.error(f"it has more than {MAX_SIDE:,} rows or columns")
    for index, row in enumerate(rows):
        if unknown := set(row) - legend.keys():
            column = min(map(row.index, unknown))
            known = ", ".join(f"{key!r} ({meaning})" for key, meaning in legend.items())
            raise draft.error(f"{row[column]!r} is not one of {known}", index, column)
        if len(row) != len(rows[0]):
            problem = f"this row has {len(row)} cells, but the first has {len(rows[0])}"
            raise draft.error(problem, index, min(len(row), len(rows[0])))
    return TextMap(np.array(rows).view("U1").reshape(len(rows), -1), origin, places)


def _lines(source: MapSource) -> tuple[str, Sequence[str]]:
    if isinstance(source, str) and "\n" in source:
        return "the map", source.splitlines()
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Sequence) or not all(isinstance(row, str) for row in source):
            raise ConfigError(f"a map is a path, text or a list of rows; received {show(source)}")
        return "the map", source
    limit = 4 * MAX_SIDE**2
    try:
        with Path(source).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the map {os.fspath(source)!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{source}: the map is not UTF-8 text; save it as UTF-8") from None
    if len(text) > limit:
        raise ConfigError(f"{source}: it has more than {MAX_SIDE:,} rows or columns")
    return os.fspath(source), text.splitlines()
