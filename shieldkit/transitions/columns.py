"""Named columns of a data frame or a CSV file, as numbers, labels and times."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NoReturn, TextIO

import numpy as np

from shieldkit.errors import InvalidInput, suggest
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The largest CSV file that is read.
MAX_BYTES = 2**30
#: The header must be among this many lines at the top of a file.
MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t|"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_ISO = "an ISO date such as 2024-03-01 10:00:00"
_WORDS = {"true": "1", "false": "0", "": "nan"}


@dataclass
class Columns:
    """The cells of some columns. For a file, `lines` holds each row's line number."""

    cells: dict[str, Array]
    decimal: str
    lines: list[int] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.cells.values())))

    def numbers(self, name: str, rows: Array, expected: str = "a plain number") -> Array:
        """Return these rows of a column as finite numbers."""
        values = self.cells[name][rows]
        if values.dtype.kind not in "fiub":
            values = self._parse(name, rows, list(map(str, values.tolist())), expected)
        if not (finite := np.isfinite(values)).all():
            remedy = "fill it in, or end the episode before it"
            self.refuse(name, rows[finite.argmin()], f"is not a finite number; {remedy}")
        return values

    def labels(self, name: str) -> Array:
        """Return a number for each row's label, counting labels in order of appearance."""
        seen: dict[str, int] = {}
        labels = [str(cell).strip() for cell in self.cells[name].tolist()]
        codes = np.array([seen.setdefault(label, len(seen)) for label in labels])
        for blank in seen.keys() & {"", "nan", "None", "<NA>"}:
            self.refuse(name, labels.index(blank), "names no episode; label every row")
        # A row that a slip moved to a run of its own would leave a step that spans two moments.
        spellings: dict[str, str] = {}
        for label in seen:
            first = spellings.setdefault(_folded(label).rstrip("."), label)
            if first != label:
                remedy = "spell one run's label one way, and two runs' labels clearly apart"
                self.refuse(name, labels.index(label), f"is nearly {first!r}; {remedy}")
        return codes

    def times(self, name: str) -> Array:
        """Return a column of numbers, dates or durations as numbers."""
        cells, rows = self.cells[name], np.arange(len(self))
        if cells.dtype.kind in "mM" and not np.isnat(cells).any():
            return np.asarray((cells - cells[0]) / np.timedelta64(1, "s"))
        if not _DATE.match(first := str(cells[0]).strip()):
            return self.numbers(name, rows, f"a number or {_ISO}").astype(np.float64)
        elapsed: list[timedelta] = []
        try:
            start = datetime.fromisoformat(first)
            elapsed.extend(datetime.fromisoformat(str(cell).strip()) - start for cell in cells)
        except (ValueError, TypeError):
            self.refuse(name, len(elapsed), f"is not {_ISO}, in the form of the first row")
        return np.array([span.total_seconds() for span in elapsed])

    def refuse(self, name: str, row: int, complaint: str) -> NoReturn:
        where = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        raise InvalidInput(f"{where}, column {name!r}: {show(self.cells[name][row])} {complaint}")

    def _parse(self, name: str, rows: Array, texts: list[str], expected: str) -> Array:
        if self.decimal == ",":  # swapped, so that a thousands mark fails to parse
            swap = str.maketrans(",.", ".,")
            texts = [text.translate(swap) for text in texts]
        try:
            values = np.fromiter(map(float, texts), np.float64, len(texts))
        except ValueError:
            values = np.empty(len(texts))
            for index, text in enumerate(texts):
                try:
                    values[index] = float(
                        _WORDS.get(text.strip().lower(), text.replace("\N{MINUS SIGN}", "-"))
                    )
                except ValueError:
                    other = "," if self.decimal == "." else "."
                    hint = f"; if {other!r} is the decimal mark, set decimal to it" * ("," in text)
                    self.refuse(name, rows[index], f"is not {expected}{hint}")
        # As in a data frame, a column is of integers if none of its cells has a decimal mark.
        whole = (np.abs(values) < 2**53).all() and (values == np.floor(values)).all()
        return values.astype(np.int64) if whole and not any("." in t for t in texts) else values


def read_columns(table: Any, names: Sequence[str], decimal: str) -> Columns:
    """Return the named columns of a data frame, a mapping of columns, or a CSV file."""
    if decimal not in (".", ","):
        raise InvalidInput(f"decimal must be '.' or ','; received {show(decimal)}")
    if isinstance(table, str | os.PathLike):
        return _read_csv(Path(table).expanduser(), names, decimal)
    if isinstance(table, np.ndarray) and table.dtype.names:
        present = list(table.dtype.names)
    elif hasattr(table, "keys") or hasattr(table, "columns"):
        present = list(getattr(table, "column_names", getattr(table, "columns", table)))
    else:
        raise InvalidInput(
            f"a table must be a data frame, a dict of columns or a path; received {show(table)}"
        )
    places = zip(names, _places(names, present), strict=True)
    cells = {name: _cells(table[present[place]]) for name, place in places}
    shapes = {name: column.shape for name, column in cells.items()}
    if len(set(shapes.values())) > 1 or cells[names[0]].ndim != 1:
        raise InvalidInput(f"columns must be flat and equally long; received shapes {shapes}")
    return Columns(cells, decimal)


def _cells(column: Any) -> Array:
    # As objects, so that a masked or misshapen cell is refused, with its row, if a step needs it.
    if np.ma.is_masked(column):
        return np.array(column.tolist(), object)
    try:
        return np.asarray(column)
    except ValueError:
        return np.fromiter(column, object)


def _places(names: Sequence[str], present: Sequence[Any]) -> list[int]:
    places = [_place(name, present) for name in names]
    for name, place in zip(names, places, strict=True):
        if places.count(place) > 1 and name != present[place]:
            raise InvalidInput(f"there is no column {name!r} besides {present[place]!r}")
    return places


def _place(name: str, present: Sequence[Any]) -> int:
    """Return the index of a column. Case counts only where it tells two columns apart."""
    places = [i for i, label in enumerate(present) if label == name] or [
        i for i, label in enumerate(present) if _folded(label) == _folded(name)
    ]
    if not places:
        hint = suggest(str(name), map(str, present[:200]))
        raise InvalidInput(f"there is no column {name!r}; {hint}")
    if len(places) > 1:
        raise InvalidInput(f"more than one column is named {name!r}; rename the others")
    return places[0]


def _folded(label: Any) -> str:
    return unicodedata.normalize("NFKC", str(label)).strip().casefold()


def _read_csv(path: Path, names: Sequence[str], decimal: str) -> Columns:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InvalidInput(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
        with path.open(encoding="utf-8-sig", newline="") as file:
            separator, top = _find_header(file, names)
            file.seek(0)
            lines, flat = [], []
            for line, row in _rows(file, separator, top, names):
                lines.append(line)
                flat.extend(row)
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8 text; save it as CSV in UTF-8") from None
    cells = np.array(flat, object).reshape(len(lines), len(names))
    return Columns(dict(zip(names, cells.T, strict=True)), decimal, lines)


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(file: TextIO, names: Sequence[str]) -> tuple[str, int]:
    """Return the separator and the index of the line that names the most of the columns."""
    top = [file.readline() for _ in range(MAX_TITLE_LINES)]
    if not "".join(top).strip():
        raise InvalidInput("it is empty")
    options = [(mark, index) for index, line in enumerate(top) if line for mark in _SEPARATORS]
    wanted = set(map(_folded, names))
    return max(options, key=lambda at: len(wanted & set(map(_folded, _split(top[at[1]], at[0])))))


def _rows(
    file: TextIO, separator: str, top: int, names: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    for _ in range(top):
        file.readline()
    header = _split(file.readline(), separator)
    places = _places(names, header)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        line = top + 1 + reader.line_num
        if len(row) != len(header):
            if any(map(str.strip, row[len(header) :])):
                raise InvalidInput(
                    f"line {line} has {len(row)} cells, and the header {len(header)}; quote any "
                    f"cell that holds {separator!r}"
                )
            row += [""] * (len(header) - len(row))
        if any(map(str.strip, row)):
            yield line, [row[place] for place in places]
