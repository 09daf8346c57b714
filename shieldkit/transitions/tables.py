"""From a table with a row for each moment to steps that never cross an episode's end."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.files import reading
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.transitions.columns import Columns, read_columns

#: Rows further apart than this many times the median interval have a gap between them.
GAP = 1.5


class Names(NamedTuple):
    """Which columns hold what."""

    observation: list[str]
    action: list[str]
    next_observation: list[str]
    episode: str | None
    time: str | None
    reward: str | None
    terminated: str | None
    truncated: str | None


def listed(names: Any) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(names)
    return [] if names is None else [names]


def read_steps(table: Any, names: Names, decimal: str) -> dict[str, Any]:
    """Return the arrays for `Transitions`."""
    if not (names.observation and names.action):
        raise InvalidInput("name at least one observation column and one action column")
    if names.next_observation and len(names.next_observation) != len(names.observation):
        raise InvalidInput("next_observation must name as many columns as observation")
    for option, name in list(names._asdict().items())[3:]:
        if name is not None and listed(name) != [name]:
            raise InvalidInput(f"{option} must name one column; received {show(name)}")
    wanted = list(dict.fromkeys(name for group in names for name in listed(group)))
    source = table if isinstance(table, str | os.PathLike) else "the table"
    with reading(source, fault="is not a valid table"):
        return _steps(read_columns(table, wanted, decimal), names)


def _steps(columns: Columns, names: Names) -> dict[str, Any]:
    if not len(columns):
        raise InvalidInput("it has no rows")
    order, joined = _runs(columns, names)
    runs = np.concatenate([[0], np.cumsum(~joined)])

    def block(group: list[str], rows: Array) -> Array:
        parts = [columns.numbers(name, rows) for name in group]
        return parts[0] if len(parts) == 1 else np.stack(parts, axis=1)

    def flags(name: str | None, rows: Array) -> Array:
        if name is None:
            return np.zeros(len(rows), bool)
        values = columns.numbers(name, rows)
        for row in rows[(values != 0) & (values != 1)]:
            columns.refuse(name, row, "is not true or false, 1 or 0")
        return values.astype(bool)

    if names.next_observation:
        kept, last = np.arange(len(order)), np.append(~joined, True)
        after = block(names.next_observation, order)
    else:
        # What follows an ending step is a new start, unless it is all that the run has left.
        ended, leading = np.zeros(len(joined), bool), order[:-1][joined]
        ended[joined] = flags(names.terminated, leading) | flags(names.truncated, leading)
        joined &= ~ended | (np.append(~joined[1:], True) & (names.episode is not None))
        runs = np.concatenate([[0], np.cumsum(~joined)])
        kept = np.flatnonzero(joined)
        if not len(kept):
            raise InvalidInput("no episode has two rows, so it holds no step")
        last = np.append(~joined[1:], True)[kept]
        after = block(names.observation, order[kept + 1])
    rows = order[kept]
    terminated = flags(names.terminated, rows)
    return {
        "observations": block(names.observation, rows),
        "actions": block(names.action, rows),
        "next_observations": after,
        "rewards": None if names.reward is None else columns.numbers(names.reward, rows),
        "terminated": terminated,
        "truncated": flags(names.truncated, rows) | (last & ~terminated),
        "episodes": runs[kept],
    }


def _runs(columns: Columns, names: Names) -> tuple[Array, Array]:
    """Return the rows in order of episode and time, and whether each leads to the next."""
    labels = np.zeros(len(columns)) if names.episode is None else columns.labels(names.episode)
    times = np.arange(len(columns)) if names.time is None else columns.times(names.time)
    order = np.lexsort((times, labels))
    joined = np.diff(labels[order]) == 0
    if names.time is not None and joined.any():
        intervals = np.diff(times[order])
        if (repeated := joined & (intervals == 0)).any():
            complaint = "occurs twice in one episode; name the column that tells the runs apart"
            columns.refuse(names.time, order[repeated.argmax() + 1], complaint)
        joined &= intervals <= GAP * np.median(intervals[joined])
    return order, joined
