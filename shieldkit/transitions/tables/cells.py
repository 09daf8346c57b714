"""What cells stand for: numbers, vectors, states such as ON and OFF, and the labels of runs."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shieldkit.spaces.trees import Array
from shieldkit.transitions.tables.headers import folded, unit_of
from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.table import Table

GOOD, BLANK, UNREADABLE, SENTINEL, SPIKE, NO_FLAG = range(6)
_FAULTS = {
    BLANK: ("is blank", "if a blank means that nothing changed, set resample"),
    UNREADABLE: ("is not a number or a known state", "if it is a state, list them all in states"),
    SENTINEL: ("is a code for a missing value", "if it is a reading, list the codes in sentinels"),
    SPIKE: ("is a lone spike, far from every other reading", "if it is real, give sentinels"),
    NO_FLAG: ("is not true or false, 1 or 0", "name a column of flags"),
}
_PAIRS = "off/on closed/open close/opened stopped/running stop/run no/yes disabled/enabled"
#: The states that need no declaring.
SWITCHES = {word: at for pair in _PAIRS.split() for at, word in enumerate(pair.split("/"))}
_TRUTHS = {"false": 0, "true": 1}
#: Codes for a missing value. So is any value of at least `HUGE` in size.
CODES = (-9999, -9999.9, -9999.99, -99999, -999999, -999.25)
HUGE = 1e30
#: Values that are codes only where they lie well outside a column's others.
DOUBTFUL_CODES = (-32768, -32767, -999.9, -999, 999, 999.9, 9999, 9999.9, 32767, 65535, 99999)
#: A spike lies this many ranges outside its column, and at most one row in so many is one.
_SPIKE_RANGES, _ROWS_FOR_A_SPIKE = 5, 500
_OTHER_NOTATION = re.compile(
    r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?|[-+]?\d{1,3}(?:[,.' ]\d{3})+(?:[.,]\d+)?|\([\d.,]+\)|[\d.,]+-"
)
_AMOUNT = re.compile(r"([-+\N{MINUS SIGN}]?[\d.,]*\d)\s*((?:[%°]|[^\W\d])\S*)")
_SWAP = str.maketrans(",.", ".,")


class Column(NamedTuple):
    """A column as numbers.

    Attributes:
        values: [N], or [N, k] if each cell is a vector. They mean nothing where there is a fault.
        faults: [N], `GOOD` or what is wrong with the cell.
        choices: The values that its states stand for, or None if it holds amounts.
    """

    name: Any
    values: Array
    faults: Array
    choices: range | None = None

    def usable(self, table: Table, rows: Array) -> Array:
        """Return which of these rows have a value, and report the others."""
        faults = self.faults[rows]
        if faults.any():
            for fault, (reason, remedy) in _FAULTS.items():
                table.leave_out(self.name, rows[faults == fault], reason, remedy)
        return np.asarray(faults == GOOD)

    def known(self) -> Array:
        """Return [N, k] floats, with NaN where there is a fault."""
        rows = self.values.reshape(len(self.values), -1)
        return np.where(self.faults[:, None] == GOOD, rows, np.nan)


def read_numbers(table: Table, name: Any, options: Options) -> Column:
    """Return a column of readings, among which there may be codes for missing values."""
    column = read_plain(table, name, options)
    if column.choices is None and column.values.dtype.kind != "b":
        codes = _codes(column, options.sentinels).reshape(len(table), -1).any(axis=1)
        column.faults[codes & (column.faults == GOOD)] = SENTINEL
    return column


def read_observed(table: Table, name: Any, options: Options) -> Column:
    """Return a column of a sensor's readings, which may also have spikes."""
    column = read_numbers(table, name, options)
    if options.sentinels is None and column.choices is None and column.values.ndim == 1:
        rows = np.flatnonzero(column.faults == GOOD)
        column.faults[rows[_spikes(column.values[rows].astype(np.float64))]] = SPIKE
    return column


def _spikes(readings: Array) -> Array:
    """Return which readings lie far outside the rest, between two that do not."""
    if not (few := len(readings) // _ROWS_FOR_A_SPIKE):
        return np.zeros(len(readings), bool)
    quarter = len(readings) // 4
    places = [few, quarter, -1 - quarter, -1 - few]
    low, lower_quartile, upper_quartile, high = np.partition(readings, places)[places]
    margin = _SPIKE_RANGES * (high - low)
    far = (readings < low - margin) | (readings > high + margin)
    usual = np.pad((low <= readings) & (readings <= high), 1, constant_values=True)
    # A signal that is mostly constant, such as a dose, is made of spikes.
    return np.asarray(far & usual[:-2] & usual[2:] & (lower_quartile < upper_quartile))


def read_flags(table: Table, name: Any, options: Options) -> Column:
    _, values, faults, _ = read_single(table, name, options)
    faults[(faults == GOOD) & (values != 0) & (values != 1)] = NO_FLAG
    return Column(name, (values == 1) & (faults == GOOD), faults)


def read_single(table: Table, name: Any, options: Options) -> Column:
    """Return a column that has one number in each cell."""
    column = read_plain(table, name, options)
    if column.values.size != len(table):
        table.refuse(name, 0, "is a vector, where one number is needed")
    return column._replace(values=column.values.ravel())


def read_plain(table: Table, name: Any, options: Options) -> Column:
    cells, states = table.cells[name], options.states.get(name)
    if cells.dtype.kind in "mM":
        table.refuse(name, 0, "is a time, where a number is needed; name this column as time")
    if cells.dtype.kind == "O" and cells.ndim == 1 and (vectors := _stacked(cells)) is not None:
        return _from_numbers(name, vectors)
    if cells.dtype.kind in "fiub" and states is None:
        return _from_numbers(name, cells)
    if cells.ndim > 1:
        table.refuse(name, 0, "is not a vector of numbers")
    return _from_text(table, name, states, options)


def _from_numbers(name: Any, cells: Array) -> Column:
    values, size = np.asarray(cells), len(cells)
    values = values.reshape(size, -1) if values.ndim > 2 else values
    faults = np.zeros(size, np.int8)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        faults[np.isinf(values).reshape(size, -1).any(axis=1)] = UNREADABLE
        faults[np.isnan(values).reshape(size, -1).any(axis=1)] = BLANK
    if np.ma.is_masked(cells):
        faults[np.ma.getmaskarray(cells).reshape(size, -1).any(axis=1)] = BLANK
    return Column(name, values, faults)


def _stacked(cells: Array) -> Array | None:
    """Return [N, k] if the cells are vectors, as lists, arrays or text in square brackets."""
    sample = [cell for cell in cells[:: len(cells) // 32 + 1] if pd.isna(cell) is not True]
    shapes = [vector.shape for cell in sample if (vector := _vector(cell)) is not None]
    if 2 * len(shapes) <= len(sample):
        return None
    try:
        if (whole := np.array(cells.tolist())).dtype.kind in "fiub":
            return whole
    except ValueError:
        pass  # some cells are blank, or of another length
    shape, vectors = max(shapes, key=shapes.count), list(map(_vector, cells))
    rows = [at for at, vector in enumerate(vectors) if vector is not None and vector.shape == shape]
    found = np.array([vectors[at] for at in rows])
    stacked: Array = np.ma.array(np.zeros((len(cells), *shape), found.dtype), mask=True)
    stacked[rows] = found
    return stacked


def _vector(cell: Any) -> Array | None:
    try:
        if isinstance(cell, str):
            text = cell.strip()
            if text[:1] + text[-1:] != "[]":
                return None
            cell = np.array(text[1:-1].replace(",", " ").split(), np.float64)
        vector = np.asarray(cell)
    except (ValueError, TypeError):
        return None
    return vector if vector.ndim and vector.size and vector.dtype.kind in "fiub" else None


def distinct(cells: Array) -> tuple[Array, Array]:
    """Return each cell's index among the distinct ones, and those. Blank cells have index -1."""
    if np.ma.isMaskedArray(cells):
        cells = np.array(cells.tolist(), object)
    try:
        index, items = pd.factorize(cells)
    except TypeError:  # a list among them
        index, items = pd.factorize(np.array(list(map(str, cells)), object))
    return index, np.asarray(items, object)


def _from_text(table: Table, name: Any, states: Any, options: Options) -> Column:
    index, items = distinct(table.cells[name])
    if states is None:
        items = _without_unit(table, name, items)
    texts = np.array([_in_our_notation(item, options) for item in items], object)
    values = np.full(len(items), np.nan)
    # pandas decides what is a number. It may miss the last digit, and `float` does not.
    numeric = np.asarray(pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").notna())
    values[numeric] = [_float(text) for text in texts[numeric]]
    words = {at: folded(items[at]) for at in np.flatnonzero(np.isnan(values)).tolist()}
    counts = np.bincount(index + 1, minlength=len(items) + 1)[1:]
    choices = _read_states(values, words, counts, states)
    for at in words:
        if math.isnan(values[at]) and _OTHER_NOTATION.fullmatch(str(texts[at]).strip()):
            # To leave these out would lose just the large values, or the negative ones.
            remedy = (
                "set decimal or thousands to the marks it uses, as in --decimal , or decimal=','"
            )
            table.refuse(name, int((index == at).argmax()), f"is not a plain number; {remedy}")
    good = np.isfinite(values)
    faults = np.where(good, GOOD, UNREADABLE).astype(np.int8)
    faults[[at for at, word in words.items() if not word]] = BLANK
    values[~good] = 0
    # As in a data frame, a column is of integers if none of its cells has a decimal mark.
    whole = (np.abs(values) < 2**53).all() and (values == np.floor(values)).all()
    if whole and (choices or not any("." in str(text) for text in texts[numeric])):
        values = values.astype(np.int64)
    blank = np.array([BLANK], np.int8)
    return Column(name, np.append(values, 0)[index], np.append(faults, blank)[index], choices)


def _without_unit(table: Table, name: Any, items: Array) -> Array:
    """Move a unit that every number carries, as in `40%` or `20.5 °F`, to the column."""
    found = [_AMOUNT.fullmatch(str(item).strip()) for item in items] if _none_is_bare(items) else []
    units = {match[2] for match in found if match}
    if len(units) != 1 or table.units[name] not in ("", unit := unit_of(units.pop())) or not unit:
        return items
    table.units[name] = unit
    return np.array([m[1] if m else item for m, item in zip(found, items, strict=True)], object)


def _none_is_bare(items: Array) -> bool:
    """Return whether no cell is a bare number. Beside `40%`, 0.5 might mean a half."""
    return all(isinstance(item, str) and not item.rstrip()[-1:].isdigit() for item in items)


def _float(text: Any) -> float:
    try:
        return float(text)
    except (ValueError, TypeError, OverflowError):
        return math.nan


def _in_our_notation(item: Any, options: Options) -> Any:
    if not isinstance(item, str):
        return item
    if not item.isascii():
        item = unicodedata.normalize("NFKC", item).replace("\N{MINUS SIGN}", "-")
    if (mark := options.thousands) is not None and mark in item:
        grouped = rf"\s*[-+]?\d{{1,3}}(?:[{mark}]\d{{3}})+(?:[{options.decimal}]\d*)?\s*"
        item = item.replace(mark, "") if re.fullmatch(grouped, item) else item
    # Swapped, so that a point does not pass for the decimal mark.
    return item.translate(_SWAP) if options.decimal == "," else item


def _read_states(values: Array, words: dict[int, str], counts: Array, states: Any) -> range | None:
    """Put the states' numbers into `values`. Return the choices, if it holds nothing else."""
    numbers = values.copy()
    if states is None:
        meanings: dict[str, Any] = dict(_TRUTHS)
        # A stray "Open" among temperatures is a broken sensor, and not a 1.
        switched = sum(counts[at] for at, word in words.items() if word in SWITCHES)
        if switched > counts[np.isfinite(values) & (values != 0) & (values != 1)].sum():
            meanings |= SWITCHES
            values[(values != 0) & (values != 1)] = np.nan
    elif isinstance(states, Mapping):
        meanings = {folded(word): value for word, value in states.items()}
    else:
        meanings = {folded(word): at for at, word in enumerate(states)}
        values[:] = np.nan
    for word, value in meanings.items():
        values[numbers == _TRUTHS.get(word, _float(word))] = value
    for at, word in words.items():
        values[at] = meanings.get(word, np.nan)
    if states is None and meanings == _TRUTHS:
        return None
    choices = range(int(min(meanings.values())), int(max(meanings.values())) + 1)
    given = {*meanings.values(), *values[np.isfinite(values)].tolist()}
    return choices if len(given) == len(choices) and given == set(choices) else None


def _codes(column: Column, sentinels: list[float] | None) -> Array:
    """Return which values are codes for a missing one."""
    values = column.values
    kind = values.dtype if values.dtype.kind == "f" else np.float64

    def among(codes: Any) -> Array:
        with np.errstate(over="ignore"):
            return np.isin(values, np.array(codes, kind))

    if sentinels is not None:
        return among(sentinels)
    if values.min() > -999 and values.max() < 999:
        return np.zeros(values.shape, bool)
    codes = among(CODES) | (np.abs(values) >= np.float64(HUGE))
    if (doubtful := among(DOUBTFUL_CODES)).any():
        good = (column.faults == GOOD).reshape(-1, *[1] * (values.ndim - 1))
        others = np.ma.array(values, np.float64, mask=codes | doubtful | ~good)
        low, high = np.ma.filled(others.min(0), np.nan), np.ma.filled(others.max(0), np.nan)
        margin = (high - low) / 4
        # A drive that is either off or at 65535 has no other value to be far from.
        telling = (margin > 0) | (doubtful.mean(axis=0) < 0.05)
        codes |= doubtful & telling & ((values < low - margin) | (values > high + margin))
    return np.asarray(codes)


def read_labels(table: Table, name: Any) -> Array:
    """Return a number for each row's run, in order of appearance, and -1 if it names none."""
    cells = table.cells[name]
    index, items = distinct(cells.ravel() if cells.size == len(table) else cells)
    seen: dict[str, int] = dict.fromkeys(("", "nan", "None", "<NA>"), -1)
    labels = [str(item).strip() for item in items]
    numbers = np.array([*(seen.setdefault(label, len(seen)) for label in labels), -1])[index]
    # A row that a slip moved to a run of its own would leave a step that spans two moments.
    spellings: dict[str, str] = {}
    for label, number in seen.items():
        if (
            number >= 0
            and (first := spellings.setdefault(folded(label).rstrip("."), label)) != label
        ):
            remedy = "spell one run's label one way, and two runs' labels clearly apart"
            table.refuse(name, int((numbers == number).argmax()), f"is nearly {first!r}; {remedy}")
    table.leave_out(name, np.flatnonzero(numbers < 0), "names no episode", "label every row")
    return np.asarray(numbers)
