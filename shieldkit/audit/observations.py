"""Observations on their way into a log, and back out of it exactly as they were."""

from __future__ import annotations

import base64
import hashlib
import math
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from shieldkit.audit.encoding import Record
from shieldkit.audit.options import Audit
from shieldkit.spaces.layout import from_parts, parts_of
from shieldkit.spaces.trees import Array

_ARRAYS = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)
#: The most bytes that a packed array is ever unpacked to.
MAX_UNPACKED = 2**30


class NotWhole(Exception):
    """The log does not hold enough to rebuild an observation."""


class ObservationWriter:
    """Shrinks an observation's large arrays, and notices dtypes that the space does not promise.

    Attributes:
        shrinks: Whether `shrunk` ever changes anything.
    """

    def __init__(self, space: spaces.Space[Any], audit: Audit) -> None:
        self._pack = audit.large == "pack"
        self._limit = math.inf if audit.large == "list" else audit.max_elements
        self._dtype = space.dtype if isinstance(space, _ARRAYS) else None
        parts = parts_of(space) or {}
        self._parts = {key: ObservationWriter(part, audit) for key, part in parts.items()}
        self._large = self._dtype is not None and math.prod(space.shape or ()) > self._limit
        self.shrinks: bool = self._large or any(part.shrinks for part in self._parts.values())

    def enter(self, record: Record) -> None:
        """Put a record's observation into its logged form."""
        value = record["observation"]
        if type(value) is ndarray and value.dtype == self._dtype and not self._large:
            record["observation"] = value.tolist()
            return
        record["observation"] = self.shrunk(value)
        if dtype := self.dtype(value):
            record["dtype"] = dtype

    def listed(self, batch: Any) -> list[Any] | None:
        """Return a batch's rows in their logged form, unless they need more than `tolist`."""
        if type(batch) is not ndarray or self._large:
            return None
        fits = batch.dtype.kind == "i" if self._dtype is None else batch.dtype == self._dtype
        rows: list[Any] | None = batch.tolist() if fits else None
        return rows

    def shrunk(self, value: Any) -> Any:
        if self._large:
            return _shrunk(np.asarray(value), self._pack)
        if not self.shrinks:
            return value
        parts = {key: part.shrunk(value[key]) for key, part in self._parts.items()}
        return parts if isinstance(value, dict) else list(parts.values())

    def dtype(self, value: Any) -> Any:
        """Return the dtype's name if it is not the space's, by key for a nested one, or None.

        A rule computes in the dtype that it is given, so a replay has to give it the same.
        """
        if self._dtype is not None:
            dtype = getattr(value, "dtype", self._dtype)
            return None if dtype == self._dtype else dtype.name
        found = None
        for key, part in self._parts.items():
            if name := part.dtype(value[key]):
                found = {**(found or {}), str(key): name}
        return found


def restored(value: Any, space: spaces.Space[Any], dtype: Any = None) -> Any:
    """Return a logged observation as the shield saw it. `dtype` is the record's own."""
    if parts := parts_of(space):
        keyed = isinstance(space, spaces.Dict)
        items = {
            key: restored(value[str(key) if keyed else key], part, (dtype or {}).get(str(key)))
            for key, part in parts.items()
        }
        return from_parts(space, items)
    if isinstance(space, spaces.Discrete):
        return float(value) if isinstance(value, str) else value
    if isinstance(space, _ARRAYS):
        return unpacked(value) if is_shrunk(value) else np.array(value, dtype or space.dtype)
    if isinstance(space, spaces.Text):
        return value
    raise NotWhole


def is_shrunk(value: Any) -> bool:
    """Return whether a logged value stands for a large array."""
    return type(value) is dict and "$array" in value


def unpacked(value: dict[str, Any]) -> Array:
    """Return the array that a shrunk one stands for. Raises `ValueError` if it is damaged."""
    if value["$array"] != "zlib":
        raise NotWhole
    dtype = np.dtype(value["dtype"]).newbyteorder("<")
    size = math.prod(value["shape"]) * dtype.itemsize
    if dtype.kind not in "fiub" or not 0 < size <= MAX_UNPACKED:
        raise ValueError(f"a packed array must be numbers, of at most {MAX_UNPACKED:,} bytes")
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(value["data"]), size + 1)
    except zlib.error as error:
        raise ValueError(f"a packed array is damaged: {error}") from error
    return np.frombuffer(data, dtype).reshape(value["shape"])


def _shrunk(array: Array, pack: bool) -> dict[str, Any]:
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    if pack:
        method, text = "zlib", base64.b64encode(zlib.compress(data, 1)).decode()
    else:
        method, text = "sha256", hashlib.sha256(data).hexdigest()
    return {"$array": method, "shape": array.shape, "dtype": array.dtype.name, "data": text}
