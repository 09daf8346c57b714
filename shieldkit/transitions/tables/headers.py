"""Finding columns by name, and the names and units that their headers give."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from shieldkit.errors import InvalidInput, suggest
from shieldkit.spaces.labels import MAX_LABEL

_MAX_UNIT = 24
# Digits alone, as in `q[0]`, are an index.
_WITH_UNIT = re.compile(r"(.*\S)\s*(?:\[(?!\d+\])([^\[\]]*)\]|\((?!\d+\))([^()]*)\))", re.DOTALL)
_WIDE_BRACKETS = str.maketrans("\uff08\uff09\uff3b\uff3d", "()[]")
_NUMBER_FIRST = re.compile(r"[-+\N{MINUS SIGN}(]?[.,]?\d(?!/[^\W\d])")
_NO_UNIT = re.compile(
    r"(?i)^(n/a|nan|none|null|true|false|on|off)$|^#|bad|error|fail|timeout|invalid|no data"
)


def folded(text: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(text)).split()).casefold()


def name_and_unit(title: Any) -> tuple[str, str]:
    """Split `power [kW]`, `power (kW)`, or the pair that two rows of headers give in pandas."""
    if isinstance(title, tuple) and len(title) == 2:
        return str(title[0]), "" if str(title[1]).startswith("Unnamed:") else unit_of(title[1])
    text = str(title).strip().translate(_WIDE_BRACKETS)
    found = _WITH_UNIT.fullmatch(text) if len(text) <= 10 * MAX_LABEL else None
    return (found[1], unit_of(found[2] or found[3] or "")) if found else (text, "")


def unit_of(cell: Any) -> str:
    text = " ".join(str(cell).split())
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    text = text.replace("[", "(").replace("]", ")")
    return text if text.isprintable() and len(text) <= _MAX_UNIT and text != "-" else ""


def are_units(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether the first of two rows holds units: words only, above numbers."""
    words = [cell.strip() if isinstance(cell, str) else cell for cell in first]
    if any(_starts_as_number(word) or _NO_UNIT.search(word or "") for word in words):
        return False
    pairs = zip(words, second, strict=True)
    return any(word and _starts_as_number(below) for word, below in pairs)


def _starts_as_number(cell: Any) -> bool:
    return bool(_NUMBER_FIRST.match(cell.strip())) if isinstance(cell, str) else cell is not None


def identifier(text: Any) -> str:
    """Return a name that a rule in words can use."""
    normal = unicodedata.normalize("NFKC", str(text))
    name = "_".join("".join(c if f"_{c}".isidentifier() else " " for c in normal).split())
    name = name[: MAX_LABEL - _MAX_UNIT - 12]
    name = name if name.isidentifier() and name != "_" else f"column_{name}"
    return name + "_" * keyword.iskeyword(name)


@lru_cache(maxsize=4096)
def spellings(title: Any) -> tuple[str, str, str]:
    """Return the ways to name a column, from the strictest: whole, without its unit, as a rule."""
    name = name_and_unit(title)[0]
    return folded(title), folded(name), identifier(name).casefold()


def find_columns(names: Sequence[Any], present: Sequence[Any]) -> list[int]:
    """Return the index of each named column."""
    places = [_find(name, present) for name in names]
    for name, place in zip(names, places, strict=True):
        if places.count(place) > 1 and name != present[place]:
            raise InvalidInput(f"there is no column {name!r} besides {present[place]!r}")
    return places


def _find(name: Any, present: Sequence[Any]) -> int:
    """Case and units count only where they tell two columns apart."""
    places = [at for at, title in enumerate(present) if title == name]
    for way in range(3):
        places = places or [
            at for at, title in enumerate(present) if spellings(title)[way] == spellings(name)[0]
        ]
    if not places:
        hint = suggest(str(name), map(str, present[:200]))
        raise InvalidInput(f"there is no column {name!r}; {hint}")
    if len(places) > 1:
        titles = ", ".join(repr(present[at]) for at in places[:4])
        raise InvalidInput(
            f"more than one column is named {name!r} ({titles}); give its whole title, or rename "
            "the others"
        )
    return places[0]
