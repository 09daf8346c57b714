"""The column of times: numbers, durations, and dates as people write them."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shieldkit.spaces.trees import Array
from shieldkit.time_units import SECONDS_IN
from shieldkit.transitions.tables.cells import GOOD, read_single
from shieldkit.transitions.tables.options import Options
from shieldkit.transitions.tables.table import Table

_MICROSECOND = "us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"
_SECONDS = {"ns": 1e-9} | dict.fromkeys(_MICROSECOND, 1e-6) | SECONDS_IN
_ISO = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_DATE_AND_CLOCK = re.compile(r"(\S+?[-./ ]\S+?[-./ ]\d+)(?:([ T,]+)(\d\d?:\d\d.*))?")
_OFFSET = r":\d\d.*(?:Z|[-+]\d\d(?::?\d\d)?)$"
# pandas guesses one order and goes on, and it knows neither two-digit years nor most 12-hour times.
_DATES = [
    *(
        mark.join(order)
        for mark in "./-"
        for year in ("%Y", "%y")
        for order in (("%d", "%m", year), ("%m", "%d", year), (year, "%m", "%d"))
        if (mark, order[0]) != (".", "%y")
    ),
    *(mark.join(("%d", "%b", year)) for mark in "-/ " for year in ("%Y", "%y")),
    *("%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
]
_CLOCKS = [
    f"{hour}:%M{seconds}{end}"
    for hour, end in (("%H", ""), ("%I", " %p"), ("%H", "%z"), ("%H", " %z"))
    for seconds in ("", ":%S", ":%S.%f", ":%S,%f")
]
# One place for each hour of the year at which clocks are widely put back.
_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Helsinki", "America/New_York"),
    *("Australia/Sydney", "America/Santiago", "Africa/Cairo", "Asia/Jerusalem"),
)
_HOUR = np.timedelta64(1, "h")


class Times(NamedTuple):
    """Each row's time, which is NaN where it is not known. Dates count from a midnight."""

    values: Array
    in_seconds: bool


def read_times(table: Table, labels: Array, options: Options) -> Times:
    """Return the times of the rows, and report those that have none."""
    name = options.time[0]
    if len(options.time) == 2:
        date, clock = (_texts(table.cells[part]) for part in options.time)
        joined = date.str.removesuffix(" 00:00:00") + " " + clock
        table.cells[name] = joined.to_numpy(object, na_value=None)
    cells = table.cells[name]
    if cells.dtype.kind == "O":  # of Python's or pandas' own kinds, perhaps
        kind = pd.api.types.infer_dtype(cells)
        cells = np.asarray(pd.to_timedelta(cells)) if kind == "timedelta" else cells
    if cells.dtype.kind == "m":
        times = Times(cells / np.timedelta64(1, "s"), True)
    elif (dates := _dates(table, name, options)) is None:
        times = _numbers(table, name, options)
    else:
        unread = np.asarray(dates.isna())
        _report_unread(table, name, unread)
        if unread.all():
            return Times(np.full(len(table), np.nan), True)
        moments = _moments(table, name, dates, labels, options.timezone)
        midnight = moments[~np.isnat(moments)][:1].astype("datetime64[D]")
        elapsed = moments - (midnight if len(midnight) else moments)
        return Times(elapsed / np.timedelta64(1, "s"), True)
    _report_unread(table, name, np.isnan(times.values))
    return times


def _report_unread(table: Table, name: Any, unread: Array) -> None:
    remedy = "set time_format, such as '%d.%m.%Y %H:%M', or name both a date and a time column"
    table.leave_out(name, np.flatnonzero(unread), "is not a time like the others", remedy)


def _numbers(table: Table, name: Any, options: Options) -> Times:
    _, values, faults, _ = read_single(table, name, options)
    good = faults == GOOD
    if values.dtype.kind in "iu" and values.max() > 2**53:  # nanoseconds since 1970
        values = values - values[good].min() // 10**9 * 10**9
    unit = _SECONDS.get(table.units[name].lower())
    return Times(np.where(good, values.astype(np.float64) * (unit or 1), np.nan), unit is not None)


def _texts(cells: Array) -> Any:
    return pd.Series(cells).astype("string").str.strip()


def _dates(table: Table, name: Any, options: Options) -> Any:
    """Return a `DatetimeIndex`, or None if the column holds no dates."""
    cells = table.cells[name]
    if cells.dtype.kind == "M":
        return pd.DatetimeIndex(cells)
    if cells.dtype.kind in "fiub" and options.time_format is None:
        return None
    if pd.api.types.infer_dtype(cells) == "datetime":
        aware = next(cell for cell in cells if not pd.isna(cell)).tzinfo is not None
        return pd.to_datetime(cells, utc=aware, errors="coerce")
    texts = _texts(cells)
    if options.time_format is not None:
        return _parsed(texts, options.time_format)
    for text in (str(cell).strip() for cell in cells[:: len(cells) // 64 + 1]):
        if _ISO.match(text):
            for theirs, ours in ((",", "."), (" UTC", "Z")):
                texts = texts.str.replace(theirs, ours) if theirs in text else texts
            return _iso(texts)
        if (parts := _DATE_AND_CLOCK.fullmatch(text)) is not None:
            space = parts[2] or " "
            clocks = [space + clock for clock in _CLOCKS]
            own = [clock for clock in clocks if _fits(text[parts.end(1) :], clock)][:1]
            orders = [order for order in _DATES if _fits(parts[1], order)]
            if orders and (own or not parts[3]):
                # A spreadsheet writes midnight as the date alone, and drops seconds that are 0.
                alike = [each for each in clocks if ("%z" in each) == ("%z" in "".join(own))]
                return _in_one_order(table, name, texts, orders, [*(own or [""]), "", *alike])
    return None


def _fits(text: str, form: str) -> bool:
    try:
        datetime.strptime(text, form)
    except ValueError:
        return False
    return True


def _parsed(texts: Any, form: str) -> Any:
    utc = "%z" in form.lower()
    return pd.DatetimeIndex(
        pd.to_datetime(texts, format=form, errors="coerce", utc=utc, cache=False)
    )


def _iso(texts: Any) -> Any:
    # Beside times with an offset, one without might be in any zone. The fewer kind is not read.
    aware = texts.str.contains(_OFFSET, na=False).to_numpy(bool)
    if utc := bool(aware.any()):
        utc = bool(2 * aware.sum() > texts.count())
        texts = texts.where(aware == utc)
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=utc, cache=False)
    return pd.DatetimeIndex(dates)


def _in_one_order(table: Table, name: Any, texts: Any, orders: list[str], clocks: list[str]) -> Any:
    """Return the dates in the order of day, month and year that reads the most of them."""
    readings = {order: _parsed(texts, order + clocks[0]) for order in orders}
    unread = {order: dates.isna().sum() for order, dates in readings.items()}
    best, *others = (order for order in orders if unread[order] == min(unread.values()))
    dates = readings[best]
    for other in others:
        if (differ := np.asarray((readings[other] != dates) & dates.notna())).any():
            row = int(differ.argmax())
            first, second = (f"{readings[order][row]:%d %B %Y}" for order in (best, other))
            remedy = f"set time_format to {best + clocks[0]!r} or {other + clocks[0]!r}"
            table.refuse(name, row, f"may be {first} or {second}; {remedy}")
    found = dates.as_unit("us").tz_localize(None).to_numpy(copy=True)
    for clock in clocks[1:] if dates.tz is None else clocks[2:]:
        if len(rows := np.flatnonzero(np.isnat(found))):
            found[rows] = _parsed(texts.iloc[rows], best + clock).tz_localize(None)
    return pd.DatetimeIndex(found, tz=dates.tz)


def _moments(table: Table, name: Any, dates: Any, labels: Array, timezone: str | None) -> Array:
    """Return the dates on a clock that never goes back."""
    if dates.tz is not None:
        return np.asarray(dates.tz_convert(None))
    local = np.array(dates)
    runs = _in_order_of_writing(local, labels)
    if timezone is None:
        twice = _hours_logged_twice(local, labels, runs)
    else:
        twice = np.asarray(dates.tz_localize(timezone, "NaT", "shift_forward").isna())
    second, unclear = np.zeros(len(local), bool), np.zeros(len(local), bool)
    moments = local.copy()
    rows = runs[twice[runs]]
    days = local[rows].astype("datetime64[D]")
    for each in pd.Series(rows).groupby([labels[rows], days]).indices.values() if len(rows) else ():
        hour = rows[each]
        (back,) = np.nonzero(local[hour[1:]] <= local[hour[:-1]])
        if len(back) == 1:
            second[hour[back[0] + 1 :]] = True
            moments[hour[back[0] + 1 :]] += _HOUR
            moments[(labels == labels[hour[0]]) & (local > local[hour].max())] += _HOUR
        else:
            unclear[hour] = True
    if timezone is not None:
        moments = np.array(dates.tz_localize(timezone, ~second, "NaT").tz_convert(None))
        skipped = np.flatnonzero(np.isnat(moments) & ~np.isnat(local))
        table.leave_out(name, skipped, f"never occurs in {timezone}", "correct timezone")
    moments[unclear] = np.datetime64("NaT")
    reason = "is in the hour that repeats in autumn, and the order of the rows does not say when"
    table.leave_out(name, np.flatnonzero(unclear), reason, "export the times in UTC")
    return moments


def _in_order_of_writing(local: Array, labels: Array) -> Array:
    """Return the rows with a time, run after run, each from its oldest end."""
    rows = np.flatnonzero(~np.isnat(local) & (labels >= 0))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    backwards = 2 * (local[rows[1:]] < local[rows[:-1]]).sum() > len(rows)
    return rows[::-1] if backwards else rows


def _hours_logged_twice(local: Array, labels: Array, runs: Array) -> Array:
    """Return the rows of hours in which a run's time goes back, and clocks do somewhere too."""
    twice = np.zeros(len(local), bool)
    before, after = runs[:-1], runs[1:]
    back = (local[after] <= local[before]) & (labels[after] == labels[before])
    if not back.any():
        return twice
    hours = local.astype("datetime64[h]")
    rows = after[back & (hours[after] == hours[before])]
    suspects = pd.DatetimeIndex(hours[rows])
    repeats = [suspects.tz_localize(zone, "NaT", "shift_forward").isna() for zone in _ZONES]
    rows = rows[np.any(repeats, axis=0)]
    for label, hour in set(zip(labels[rows], hours[rows], strict=True)):
        twice |= (labels == label) & (hours == hour)
    return twice
