"""Reading the named columns of a data frame, a CSV file or Parquet files with pandas."""

from __future__ import annotations

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.transitions.left_out import LeftOut
from shieldkit.transitions.tables import headers
from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.table import Table
from shieldkit.transitions.tables.time_column import SAMPLE_ROWS, TITLE, time_columns

#: The largest CSV file that is read.
MAX_BYTES = 2**30
#: The most values that the named columns of Parquet files may hold.
MAX_VALUES = 2**29
#: The header must be among this many lines at the top of a file.
MAX_TITLE_LINES = 100
PARQUET = (".parquet", ".pq")
_SEPARATORS = ",;\t|"
# With `usecols`, pandas drops a row's surplus cells in silence, so we ask for these as columns.
_SPARE = 2
# pandas holds every cell of this many at once, and one word turns this many numbers into text.
_CHUNK_CELLS = 2**20
# Before 3.1, pandas may miss a number's last digit unless it is asked not to.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT = {"float_precision": "round_trip"} if _OLD_PANDAS else {}
_NUMBER = re.compile(r"[-+.,\de]*\d")
_SUMMARY = re.compile(r"(?i)[ \t\",;|]*(?:total|sum|average|mean|min(?:imum)?|max(?:imum)?)s?\b")


def read_table(table: Any, source: str, options: Options) -> Table:
    if not isinstance(table, str | os.PathLike):
        return _from_frame(table, source, options)
    path = Path(table).expanduser()
    if path.is_dir() or path.suffix.lower() in PARQUET:
        return _from_frame(_read_parquet(path, options), source, options)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InvalidInput("it is a spreadsheet; save it as CSV, or pass pandas.read_excel(path)")
    return _from_csv(path, source, options)


def _find_time(options: Options, titles: Sequence[Any], top: Callable[[int], Any]) -> None:
    """Name the column of times, if the user has not. `top(index)` gives a column's first cells."""
    if options.finds_time and not options.time:
        used, counts = headers.find_columns(options.columns, titles), Counter(titles)
        places = [at for at, title in enumerate(titles) if counts[title] == 1 and at not in used]
        options.time = time_columns([titles[at] for at in places], list(map(top, places)))


def _top_cells(column: Any) -> Sequence[Any]:
    """Return the first cells of a column, with vectors and images left blank."""
    cells = islice(column, SAMPLE_ROWS) if isinstance(column, Iterable) else []
    return ["" if isinstance(cell, list | np.ndarray) else cell for cell in cells]


def _from_frame(frame: Any, source: str, options: Options) -> Table:
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        present = list(frame.dtype.names)
    elif hasattr(frame, "keys") or hasattr(frame, "columns"):
        present = list(getattr(frame, "column_names", getattr(frame, "columns", frame)))
    else:
        raise InvalidInput(
            f"a table must be a data frame, a dict of columns or a path; received {show(frame)}"
        )
    levels = frame.index.names if isinstance(frame, pd.DataFrame) else ()
    dated = isinstance(getattr(frame, "index", None), pd.DatetimeIndex)
    titles = ["index" if name is None and dated else name for name in levels]
    index = {name: at for at, name in enumerate(titles) if name is not None and name not in present}
    present += index

    def column(place: int) -> Any:
        title = present[place]
        return frame.index.get_level_values(index[title]) if title in index else frame[title]

    _find_time(options, present, lambda place: _top_cells(column(place)))
    names, cells, units = options.columns, {}, {}
    for name, place in zip(names, headers.find_columns(names, present), strict=True):
        cells[name], units[name] = _cells(column(place)), headers.name_and_unit(present[place])[1]
    lengths = {name: column.shape[:1] for name, column in cells.items()}
    if len(set(lengths.values())) > 1 or () in lengths.values():
        raise InvalidInput(f"columns must be equally long; received lengths {lengths}")
    places = np.arange(len(cells[names[0]]))
    if len(places) > 1 and any(column.dtype.kind in "OU" for column in cells.values()):
        first, second = ([_plain(column[row]) for column in cells.values()] for row in (0, 1))
        if headers.are_units(first, second):
            units = _with_row(units, first)
            cells, places = {name: column[1:] for name, column in cells.items()}, places[1:]
    return Table(source, cells, units, places, "row")


def _plain(cell: Any) -> Any:
    return None if cell is np.ma.masked or pd.isna(cell) is True else cell


def _with_row(units: dict[Any, str], row: Sequence[Any]) -> dict[Any, str]:
    pairs = zip(units.items(), row, strict=True)
    return {name: unit or headers.unit_of(cell or "") for (name, unit), cell in pairs}


def _cells(column: Any) -> Array:
    if isinstance(column, pd.Series | pd.Index) and not isinstance(column.dtype, np.dtype):
        if column.dtype.kind in "fiub" and hasattr(column.dtype, "numpy_dtype"):
            dtype = column.dtype.numpy_dtype  # whole numbers stay whole beside a blank
            values: Array = column.to_numpy(dtype, na_value=dtype.type(0))
            return np.ma.array(values, mask=np.asarray(column.isna())) if column.hasnans else values
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            return np.asarray(column.array, object)
        return np.asarray(column.to_numpy(object, na_value=None))
    if isinstance(column, np.ma.MaskedArray):
        return column
    try:
        return np.asarray(column)
    except ValueError:  # vectors of several lengths
        return np.fromiter(column, object)


def _parquet_files(path: Path) -> list[Path]:
    """Return the file itself, or the Parquet files beneath a folder, in order of name."""
    if not path.is_dir():
        return [path]
    files = [file for file in path.rglob("[!._]*") if file.suffix.lower() in PARQUET]
    if not files:
        raise InvalidInput("it is a folder with no Parquet file in it")
    # By their numbers, so that part 10 comes after part 9.
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def _top_of_parquet(parquet: Any, place: int) -> Sequence[Any]:
    field = parquet.schema_arrow.field(place)
    kinds = "date", "time", "string", "large_string"
    if not (str(field.type).startswith(kinds) or TITLE.fullmatch(field.name)):
        return []
    batches = islice(parquet.iter_batches(SAMPLE_ROWS, columns=[field.name]), 1)
    return [cell for batch in batches for cell in batch.column(0).to_pandas()]


def _read_parquet(path: Path, options: Options) -> Any:
    from pyarrow.parquet import ParquetFile

    frames, values = list[Any](), 0
    for each in _parquet_files(path):
        with each.open("rb") as file:
            parquet = ParquetFile(file)
            present = parquet.schema_arrow.names
            if not frames:
                _find_time(options, present, partial(_top_of_parquet, parquet))
            titles = [present[at] for at in headers.find_columns(options.columns, present)]
            for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
                for chunk in map(group.column, range(group.num_columns)):
                    if chunk.path_in_schema.partition(".list.")[0] in titles:
                        values += chunk.num_values
            if values > MAX_VALUES:
                raise InvalidInput(f"its columns hold over the limit of {MAX_VALUES:,} values")
            frames.append(parquet.read(titles).to_pandas(ignore_metadata=True))
        if list(frames[-1]) != list(frames[0]):
            raise InvalidInput(f"{each.name} titles its columns {titles}, unlike the files before")
    return pd.concat(frames, ignore_index=True)


def _from_csv(path: Path, source: str, options: Options) -> Table:
    text = _read_text(path, options.encoding)
    top = [line[0] for line in islice(re.finditer(r".*\n", text), MAX_TITLE_LINES + 2)]
    separator, start = _find_header(top[:MAX_TITLE_LINES], options.columns)
    rows = _rows(iter(top[start:]), separator)
    header = [cell.strip() for cell in next(rows)]
    sample = islice(_rows(iter(top[start + rows.line_num :]), separator), SAMPLE_ROWS)
    full = [row for row in sample if len(row) >= len(header) and "".join(row).strip()]
    _find_time(options, header, lambda place: [row[place] for row in full])
    names = options.columns
    places = headers.find_columns(names, header)
    units = {
        name: headers.name_and_unit(header[at])[1] for name, at in zip(names, places, strict=True)
    }
    start += rows.line_num
    read = rows.line_num
    filled = ((row + [""] * len(header), rows.line_num) for row in rows if "".join(row).strip())
    below = [([row[at] for at in places], line) for row, line in islice(filled, 2)]
    if len(below) == 2 and headers.are_units(below[0][0], below[1][0]):
        units, start = _with_row(units, below[0][0]), start + below[0][1] - read
    body, summaries = _without_summaries(text[sum(map(len, top[:start])) :])
    del text

    words = [options.episode, *(options.time if options.time_format else ())]
    as_text = [at for name, at in zip(names, places, strict=True) if name in words]
    frame = _parse(body, separator, len(header), places, as_text, options.decimal)
    lines = _line_numbers(body, separator, len(frame))
    for spare in range(len(header), len(header) + _SPARE):
        for row in np.flatnonzero(frame[spare].array.isna() == 0):
            if str(frame[spare].iloc[row]).strip():
                raise InvalidInput(
                    f"line {start + 1 + lines[row]} has more cells than the header's "
                    f"{len(header)}; quote any cell that holds {separator!r}"
                )
    cells = {name: _cells(frame[at]) for name, at in zip(names, places, strict=True)}
    # An empty line is no moment. A row that is blank only in these columns is one.
    blank = np.flatnonzero(np.logical_and.reduce([frame[at].array.isna() for at in places]))
    if len(blank):
        texts = body.split("\n")
        empty = [row for row in blank if not texts[lines[row]].strip(f' \t"{separator}')]
        kept = np.delete(np.arange(len(lines)), empty)
        cells, lines = {name: column[kept] for name, column in cells.items()}, lines[kept]
    table = Table(source, cells, units, start + 1 + lines, "line")
    if summaries:
        first = start + 1 + body.count("\n")
        table.left_out.append(LeftOut(source, "is a summary", summaries, f"line {first}"))
    return table


def _read_text(path: Path, encoding: str) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InvalidInput(f"it is larger than the limit of {MAX_BYTES >> 30} GiB; use Parquet")
    try:
        text = path.read_text(encoding)
    except UnicodeError:
        raise InvalidInput(
            f"it is not {encoding.upper().removesuffix('-SIG')} text; save it as CSV in UTF-8, or "
            "set encoding, such as 'cp1252' or 'utf-16'"
        ) from None
    # pandas would end a cell at a NUL, and so read the start of a damaged number.
    text = text.replace("\0", " ").rstrip()
    if not text:
        raise InvalidInput("it is empty")
    return text + "\n"


def _rows(lines: Iterator[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(top: list[str], names: Sequence[Any]) -> tuple[str, int]:
    """Return the separator and the index of the first line that names the most of the columns."""
    wanted = set(map(headers.folded, names))
    best, found = (-1, 0), (",", 0)
    for index in range(len(top)):
        # A quoted title may have its unit on a second line.
        for mark in filter("".join(top[index : index + 2]).__contains__, _SEPARATORS):
            titles = next(_rows(iter(top[index:]), mark))
            words = (title for title in titles if title in wanted or not _NUMBER.fullmatch(title))
            named = wanted.intersection(way for word in words for way in headers.spellings(word))
            if len(named) == len(wanted):
                return mark, index
            if (len(named), len(titles)) > best:
                best, found = (len(named), len(titles)), (mark, index)
    return found


def _without_summaries(body: str) -> tuple[str, int]:
    """Cut off the last lines if they are totals and the like. Also return how many they were."""
    end, count = len(body), 0
    while (start := body.rfind("\n", 0, max(end - 1, 0)) + 1) and count < 8:
        word = _SUMMARY.match(body, start, end)
        if word is None or body.find("\n" + word[0], 0, start) >= 0:  # a run may be called Max
            break
        end, count = start, count + 1
    return body[:end], count


def _parse(
    body: str, separator: str, width: int, places: list[int], as_text: list[int], decimal: str
) -> Any:
    """Return a frame with a row for each record, whose columns are numbered as in the file."""
    numbered = separator.join(map(str, range(width + _SPARE)))
    with pd.read_csv(
        io.BytesIO(f"{numbered}\n{body}".encode()),
        sep=separator,
        usecols=[*places, *range(width, width + _SPARE)],
        index_col=False,
        dtype=dict.fromkeys(map(str, as_text), object),
        dtype_backend="numpy_nullable",
        decimal=decimal,
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(_CHUNK_CELLS // width, 1),
        **_EXACT,
    ) as reader:
        chunks = list(reader)
    frame = chunks[0] if len(chunks) == 1 else pd.concat(chunks, ignore_index=True)
    frame.columns = list(map(int, frame.columns))
    return frame


def _line_numbers(body: str, separator: str, records: int) -> Array:
    """Return the index of the line on which each record starts."""
    if body.count("\n") == records:
        return np.arange(records)
    rows = _rows(io.StringIO(body), separator)  # a quoted cell holds a line break
    return np.array([0, *(rows.line_num for _ in rows)])[:records]
