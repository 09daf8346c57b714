"""From columns to the values of a space, with the names that a shield takes for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.errors import InvalidInput
from shieldkit.spaces.layout import Layout, Space, from_leaves, parts_of
from shieldkit.spaces.trees import Array
from shieldkit.transitions.tables.cells import Column
from shieldkit.transitions.tables.headers import identifier, name_and_unit
from shieldkit.transitions.tables.table import Table


def _names(columns: Sequence[Column]) -> list[str]:
    """Return a name for each column that a rule can use."""
    bare = [identifier(name_and_unit(column.name)[0]) for column in columns]
    # What is in the brackets of `Temp (inlet)` and `Temp (outlet)` is part of the name.
    names = [
        name if bare.count(name) == 1 else identifier(column.name)
        for name, column in zip(bare, columns, strict=True)
    ]
    return _unique(names)


def _unique(names: list[str]) -> list[str]:
    while len(counts := Counter(names)) < len(names):
        names = [f"{name}_{at}" if counts[name] > 1 else name for at, name in enumerate(names)]
    return names


def action_space_of(columns: Sequence[Column]) -> Space | None:
    """Return the space of actions that include states, and None to have it guessed as usual."""
    choices = [column.choices for column in columns if column.choices is not None]
    if not choices:
        return None
    if len(choices) == len(columns) > 1:
        return spaces.MultiDiscrete([len(c) for c in choices], start=[c.start for c in choices])
    parts = [
        spaces.Box(-np.inf, np.inf, column.values.shape[1:], np.float64)
        if column.choices is None
        else spaces.Discrete(len(column.choices), start=column.choices.start)
        for column in columns
    ]
    if len(parts) == 1:
        return parts[0]
    return spaces.Dict(list(zip(_names(columns), parts, strict=True)))


def by_key(columns: Sequence[Column], space: Space | None) -> list[int]:
    """Return the order in which columns fill a space: by name, if they have a `Dict`'s keys."""
    if isinstance(space, spaces.Dict):
        names = [name.casefold() for name in _names(columns)]
        keys = [identifier(key).casefold() for key in space.spaces]
        if sorted(names) == sorted(set(keys)):
            return [names.index(key) for key in keys]
    return list(range(len(columns)))


def values_of(columns: Sequence[Column], rows: Array, space: Space | None, what: str) -> Any:
    """Return these rows as a batch. Nested spaces are filled part after part."""
    parts = [column.values[rows] for column in columns]
    flat = parts[0] if len(parts) == 1 else np.column_stack(parts)
    if space is None or parts_of(space) is None:
        return flat
    layout, flat = Layout(space, "a log"), flat.reshape(len(rows), -1)
    if layout.size != flat.shape[1]:
        raise InvalidInput(
            f"the {what} has {flat.shape[1]} number(s) in a row, but {space} has {layout.size}"
        )
    return from_leaves(space, (flat[:, span] for span in layout.columns.values()))


def require_inside(table: Table, columns: Sequence[Column], rows: Array, space: Space) -> None:
    """Raise, naming the cell, for an action that the space does not hold."""
    layout, start = Layout(space, "a log"), 0
    if layout.size != sum(column.values[0].size for column in columns):
        return  # which the log refuses
    single = layout.per_column(leaf.dtype == np.float32 for leaf in layout.leaves.values())
    for column in columns:
        values = column.values[rows].reshape(len(rows), -1)
        span = slice(start, start := start + values.shape[1])
        with np.errstate(over="ignore"):
            values = np.where(single[span], values.astype(np.float32), values)
        low, high = layout.bounds[:, span]
        wrong = (values < low) | (values > high) | (~layout.real[span] & (values % 1 != 0))
        if wrong.any():
            complaint = f"must be in {space}; clip it as the plant did, or list it in sentinels"
            table.refuse(column.name, rows[wrong.any(axis=1).argmax()], complaint)


def names_of(table: Table, columns: Sequence[Column], space: Space | None) -> Any:
    """Return the columns' names and units, as `observation_names` or `action_names` takes them."""
    names, units = [], []
    for name, column in zip(_names(columns), columns, strict=True):
        size = column.values.shape[1] if column.values.ndim > 1 else 1
        names += [name] if size == 1 else [f"{name}_{at}" for at in range(size)]
        in_name = name != identifier(name_and_unit(column.name)[0])
        unit = table.units[column.name]
        in_name &= unit == name_and_unit(column.name)[1]
        units += [f" [{unit}]" if unit and not in_name and column.choices is None else ""] * size
    pairs = list(zip(_unique(names), units, strict=True))
    if not isinstance(space, spaces.Dict):
        return [name + unit for name, unit in pairs]
    named: dict[str, Any] = {}
    for key, part in space.items():
        size = Layout(part).size
        own, pairs = pairs[:size], pairs[size:]
        if parts_of(part) is None and size > 1:
            named[key] = [name + unit for name, unit in own]
        elif size == 1 and key == identifier(key) and parts_of(part) is None:
            named[key] = key + own[0][1]  # a key is a name already
    return named


def as_switches(columns: Sequence[Column], space: Space | None) -> list[Column]:
    """Return the columns, with those that fill a space's whole numbers marked as having states."""
    if space is None or (layout := Layout(space, "a log")).size != len(columns):
        return list(columns)
    return [
        column if real else column._replace(choices=range(int(low), int(high) + 1))
        for column, real, low, high in zip(columns, layout.real, *layout.bounds, strict=True)
    ]
