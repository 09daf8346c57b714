"""The values that a function read while it was traced, so that a change in one can be seen."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

#: Values of these types cannot change, and hold nothing that can.
ATOMS = {type(None), bool, int, float, complex, str, bytes, range, slice, type(...)}


class _Summary(tuple[Any, ...]):
    """A container's items: by value if they are atoms, and by `id` if not."""


_BY_VALUE = ATOMS | {_Summary}


class Readings:
    """It only spares a search from a stale guide. Safety never rests on it.

    Attributes:
        fingerprint: A digest of the traces that were made from these values.
    """

    def __init__(self) -> None:
        self._read: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._kept: list[Any] = []  # so that no other object takes an `id` that is in use here
        self.fingerprint = b""

    def value(self, place: Hashable, read: Callable[[], Any]) -> Any:
        """Watch what `read()` returns, such as a global or an array's bytes, and return it."""
        self._read[place] = read, (value := read())
        return value

    def contents(self, container: Any) -> None:
        self._kept.append(items_of(container))
        self.value(id(container), partial(_summary, container))

    def traced(self, *parts: bytes) -> None:
        self.fingerprint = hashlib.sha256(b"".join([self.fingerprint, *parts])).digest()

    def changed(self) -> list[Hashable]:
        """Return the places that hold something else by now."""
        places = []
        for place, (read, before) in self._read.items():
            try:
                now = read()
            except Exception:  # it has been deleted, or another thread is changing it
                places.append(place)
            else:
                if now is before:
                    continue
                if not (type(now) is type(before) in _BY_VALUE and now == before):
                    places.append(place)
        return places

    def forget(self, places: set[Hashable]) -> None:
        self._read = {place: entry for place, entry in self._read.items() if place not in places}


def items_of(container: Any) -> list[Any]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


def _summary(container: Any) -> _Summary:
    return _Summary(item if type(item) in ATOMS else id(item) for item in items_of(container))
