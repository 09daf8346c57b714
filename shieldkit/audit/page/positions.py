"""Which two numbers of an observation say where something happened."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shieldkit.audit.encoding import Record
from shieldkit.audit.observations import NotWhole, is_shrunk, unpacked
from shieldkit.audit.read.naming import Naming
from shieldkit.errors import InvalidInput, suggest
from shieldkit.spaces.labels import Label

# An array with more elements is an image or the like, and its first two say nothing.
_MOST_ELEMENTS = 256
_MOST_STATES = 4096
_PLACE_WORDS = ("pos", "loc", "xy", "agent", "achieved", "state", "observation")
_COUNTERS = ("step", "episode", "env")


@dataclass(frozen=True)
class Axis:
    """One number in a record.

    Attributes:
        keys: The way from the record to an array or a number.
        index: The element of that array, along each of its axes.
        span: The least and the greatest value, for whole numbers whose range is known.
    """

    label: str
    keys: tuple[Any, ...]
    index: tuple[int, ...] = ()
    span: tuple[int, int] | None = None

    def read(self, record: Record) -> float:
        value: Any = record
        try:
            for key in self.keys:
                value = value[key]
            if is_shrunk(value):
                value = unpacked(value)
            for key in self.index:
                value = value[key]
            return float(value)
        except (NotWhole, LookupError, TypeError, ValueError):
            return math.nan


@dataclass(frozen=True)
class Plane:
    """The map's axes. With `columns`, x is a state's number, laid out in rows of that length."""

    x: Axis
    y: Axis
    caption: str
    columns: int | None = None
    is_grid: bool = False


@dataclass(frozen=True)
class _Leaf:
    keys: tuple[Any, ...]
    space: dict[str, Any]
    labels: tuple[Label, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.get("shape", np.shape(self.space.get("nvec", 0))))

    def label_of(self, index: tuple[int, ...]) -> Label | None:
        places = [(*self.keys, *index), *[self.keys] * (math.prod(self.shape) == 1)]
        return next((label for label in self.labels if label.place in places), None)

    def axis(self, element: int) -> Axis:
        index = tuple(map(int, np.unravel_index(element, self.shape))) if self.shape else ()
        span = None
        if sizes := self.space.get("n", self.space.get("nvec")):
            start = int(np.asarray(self.space["start"])[index])
            span = start, start + int(np.asarray(sizes)[index]) - 1
        label = (self.name or "observation") + (str(list(index)) if index else "")
        if found := self.label_of(index):
            label = found.title
        return Axis(label, ("observation", *self.keys), index, span)


def plane_for(start: Record | None, x: str | None, y: str | None) -> Plane:
    """Return the axes that were asked for, and else the likeliest to be a position."""
    try:
        leaves = list(_leaves(start["observation_space"], ())) if start else []
        leaves = [replace(leaf, labels=Naming.of(start).observation) for leaf in leaves]
        plane = _likeliest(leaves, start and start.get("grid"))
    except (AttributeError, LookupError, TypeError, ValueError):  # the start record was edited
        leaves, plane = [], _likeliest([], None)
    if x is None and y is None:
        return plane
    across = plane.x if x is None else _named(leaves, x)
    return Plane(across, plane.y if y is None else _named(leaves, y), "")


def _likeliest(leaves: list[_Leaf], grid: Any) -> Plane:
    step, episode = _counter("step"), _counter("episode")
    small = [leaf for leaf in leaves if math.prod(leaf.shape) <= _MOST_ELEMENTS]
    small = [leaf for leaf in small if "mask" not in leaf.name]
    small.sort(key=lambda leaf: (_unlikeness(leaf.name), math.prod(leaf.shape) < 2))
    axes = [leaf.axis(at) for leaf in small[:2] for at in range(min(2, math.prod(leaf.shape)))]
    if not axes:
        why = "The observation has no small array of numbers, so this shows where in the episodes."
        return Plane(step, episode, why)
    if len(axes) > 1:
        return Plane(axes[0], axes[1], "Choose other axes with --x and --y.")
    states = small[0].space.get("n")
    if not states or states > _MOST_STATES:
        return Plane(axes[0], step, "")
    if grid and int(grid[0]) * int(grid[1]) == states and grid[1] > 0:
        return Plane(axes[0], step, "", int(grid[1]), is_grid=True)
    columns = states if states <= 12 else 10 * math.ceil(math.sqrt(states) / 7)
    return Plane(axes[0], step, "States by number, in reading order.", columns)


def _unlikeness(name: str) -> int:
    ranks = [rank for rank, word in enumerate(_PLACE_WORDS) if word in name.lower()]
    return min(ranks, default=len(_PLACE_WORDS))


def _counter(name: str) -> Axis:
    return Axis(name, (name,))


def _named(leaves: list[_Leaf], name: str | int) -> Axis:
    """Return the axis for a name, `"2"`, `"position.0"`, or a counter of the record."""
    name = str(name).strip().replace("[", ".").replace("]", "").strip(".")
    path, _, element = name.rpartition(".")
    valid = list(_COUNTERS)
    for leaf in leaves:
        size = math.prod(leaf.shape)
        for at, index in enumerate(np.ndindex(leaf.shape) if size <= _MOST_ELEMENTS else ()):
            if (label := leaf.label_of(index)) and label.name != leaf.name:
                if label.name == name:
                    return leaf.axis(at)
                valid.append(label.name)
        if name == leaf.name and size == 1:
            return leaf.axis(0)
        if path == leaf.name and element.isdecimal() and int(element) < size:
            return leaf.axis(int(element))
        elements = [f"{leaf.name}.{at}".lstrip(".") for at in sorted({0, size - 1})]
        valid.append(" to ".join(elements) if leaf.shape or not leaf.name else leaf.name)
    if name in _COUNTERS:
        return _counter(name)
    raise InvalidInput(f"the observation has no element {name!r}; {suggest(name, valid)}")


def _leaves(space: dict[str, Any], keys: tuple[Any, ...]) -> Iterator[_Leaf]:
    parts = space.get("spaces")
    if parts is not None:
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _leaves(part, (*keys, key))
    elif {"n", "nvec", "shape"} & space.keys():
        yield _Leaf(keys, space)
