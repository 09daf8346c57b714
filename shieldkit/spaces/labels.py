"""Names and units for the parts of one space, and values described by them."""

from __future__ import annotations

import keyword
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from shieldkit.errors import ConfigError, suggest
from shieldkit.spaces.layout import Path, Space, leaves_of, parts_of
from shieldkit.spaces.numbers import show

#: The most characters in a name with its unit.
MAX_LABEL = 100

_LABEL = re.compile(r"([^\[\]]*)(?:\[([^\[\]]*)\])?")
_MOST_DESCRIBED = 12
_FEW = 6


class Label(NamedTuple):
    """A name for the part of a value that the keys and indices of `place` lead to."""

    name: str
    unit: str
    place: Path

    @property
    def title(self) -> str:
        return f"{self.name} [{self.unit}]" if self.unit else self.name


def name_and_unit(text: Any, option: str, default: str = "") -> tuple[str, str]:
    """Split `"power [kW]"`. With a default name, the text may be a unit alone."""
    found = isinstance(text, str) and len(text) <= MAX_LABEL and _LABEL.fullmatch(text.strip())
    if found and (unit := (found[2] or "").strip()).isprintable():
        # Python reads the names in a rule in this form.
        name = unicodedata.normalize("NFKC", found[1].strip()) or default
        if name and (name == default or (name.isidentifier() and not keyword.iskeyword(name))):
            return name, unit
    raise ConfigError(
        f"{option}: {show(text)} is not a name; use letters, digits and _ (but no Python keyword), "
        f"then any unit in square brackets, as in 'power [kW]', within {MAX_LABEL} characters"
    )


def labels_of(space: Space, given: Any, option: str) -> tuple[Label, ...]:
    """Return the names that the user gave, and a `Dict`'s other keys, in the space's order."""
    if given is None and not isinstance(space, spaces.Dict):
        return ()
    if type(given) is tuple and given and all(type(label) is Label for label in given):
        return given  # another shield's
    labels = tuple(_labels(space, {} if given is None else given, (), option))
    for name, count in Counter(label.name for label in labels).items():
        if count > 1 and given is not None:
            raise ConfigError(f"{option} gives the name {name!r} {count} times; each needs its own")
    return labels


def _labels(space: Space, given: Any, place: Path, option: str) -> Iterator[Label]:
    if isinstance(given, str):
        if given != "_":
            key = ".".join(place) if all(isinstance(key, str) for key in place) else ""
            yield Label(*name_and_unit(given, option, key), place)
    elif isinstance(space, spaces.Dict):
        by_key = _by_key(space, given, option)
        for key, part in space.items():
            if key in by_key:
                yield from _labels(part, by_key[key], (*place, key), option)
            else:
                yield Label(".".join(map(str, (*place, key))), "", (*place, key))
    elif isinstance(given, list | tuple | np.ndarray):
        parts = parts_of(space)
        if parts is not None and len(given) == len(parts):
            for key, part in parts.items():
                yield from _labels(part, given[key], (*place, key), option)
        else:
            yield from _by_element(space, given, place, option)
    else:
        raise ConfigError(
            f"{option} must be a list of names, as in ['power [kW]']; received {show(given)}"
        )


def _by_key(space: spaces.Dict, given: Any, option: str) -> Mapping[Any, Any]:
    """Never go by position, since Gymnasium may have sorted the keys."""
    if isinstance(given, list | tuple):
        given = {str(text).partition("[")[0].strip(): text for text in given}
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a list or a dict of names; received {show(given)}")
    for key in given:
        if key not in space.spaces:
            raise ConfigError(
                f"{option}: the Dict has no key {show(key)}; "
                f"{suggest(str(key), map(str, space.spaces))} (its keys are names already; to "
                "name what one holds, write {key: names})"
            )
    return given


def _by_element(space: Space, given: Any, place: Path, option: str) -> Iterator[Label]:
    leaves = leaves_of(space, place)
    size = sum(math.prod(leaf.shape or ()) for leaf in leaves.values())
    if len(given) != size:
        raise ConfigError(
            f"{option} has {len(given)} name(s), but {space} has {size} element(s); give one for "
            "each ('_' leaves one unnamed), or one string and no list to name the whole"
        )
    places = ((*path, *at) for path, leaf in leaves.items() for at in np.ndindex(leaf.shape or ()))
    for text, where in zip(given, places, strict=True):
        if not isinstance(text, str) or text != "_":
            yield Label(*name_and_unit(text, option), where)


def figure(value: Any, unit: str = "", digits: int = 6, other: Callable[[Any], str] = show) -> str:
    """Return a number, or a few of them, with the unit. `other` words anything else."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= _FEW:
        value = value.ravel().tolist()
    items = value if isinstance(value, list) else [value]
    if 0 < len(items) <= _FEW and all(type(item) is float for item in items):
        text = ", ".join(f"{item + 0.0:.{digits}g}" for item in items)  # + 0.0 drops the sign of 0
        text = text if len(items) == 1 else f"[{text}]"
    else:
        text = other(items[0] if len(items) == 1 else value)
    return f"{text} {unit}".rstrip()


def describe(labels: Iterable[Label], value: Any, unnamed: Callable[[Any], str] = show) -> str:
    """Return a value by name, as in `(soc=91 %, load=40 kW)`. It may be a logged one."""
    said: list[str] = []
    for name, unit, place in labels:
        if len(said) == _MOST_DESCRIBED:
            said.append("...")
            break
        part = value
        try:
            for key in place:
                part = part[key]
        except (LookupError, TypeError):
            return unnamed(value)
        said.append(f"{name}={figure(part, unit, other=unnamed)}")
    return f"({', '.join(said)})" if said else unnamed(value)
