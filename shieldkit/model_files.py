"""Models on disk: safetensors arrays with JSON metadata, a kind and a format version.

The header's one entry, `shieldkit`, is a JSON object with `kind`, `format`, `crc32` (of the arrays'
bytes, in order of name), `metadata` and `header_crc32` (of all else). Nothing is ever unpickled,
and torch is not loaded.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from shieldkit.errors import InvalidInput
from shieldkit.files import atomic_write, shallow
from shieldkit.files import reading as reading
from shieldkit.spaces.trees import Array

_KEY = "shieldkit"
_HEADER_CHECKSUM = "header_crc32"


class ModelFile(NamedTuple):
    """What a model file holds. `version` is the format version of its kind."""

    kind: str
    version: int
    arrays: dict[str, Array]
    metadata: dict[str, Any]


def save_model(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    arrays: Mapping[str, ArrayLike],
    metadata: Mapping[str, Any],
) -> None:
    """Write a model atomically. `metadata` must be strict JSON, but may hold NumPy values."""
    # safetensors writes an array's memory as it lies, so a strided view would be stored wrongly.
    stored = {name: np.array(array, order="C") for name, array in arrays.items()}
    header = {"kind": kind, "format": version, "crc32": _checksum(stored), "metadata": metadata}
    try:
        header = shallow(json.loads(json.dumps(header, allow_nan=False, default=_plain)))
        header[_HEADER_CHECKSUM] = _header_checksum(header, stored)
        content = safetensors.numpy.save(stored, {_KEY: json.dumps(header)})
    except (TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InvalidInput(f"cannot save the {kind} model to {path}: {error}") from error
    with atomic_write(path) as file:
        file.write(content)


def model_kind(path: str | os.PathLike[str]) -> str:
    """Return the kind of model in a file, reading only its header."""
    with _opened(path) as (_, header):
        return str(header["kind"])


def load_model(path: str | os.PathLike[str], kind: str, version: int) -> ModelFile:
    """Read a model of this kind, in a format no newer than `version`."""
    with _opened(path) as (file, header):
        if header["kind"] != kind:
            raise InvalidInput(f"it holds a {header['kind']!r} model, and not a {kind!r} one")
        if not 1 <= header["format"] <= version:
            raise InvalidInput(
                f"it is in format {header['format']} of {kind!r}, and this shieldkit reads up "
                f"to {version}; upgrade shieldkit"
            )
        names = file.keys()
        arrays = {name: np.array(file.get_tensor(name)) for name in names}
        if _checksum(arrays) != header["crc32"]:
            raise ValueError("its arrays do not match their checksum")
        # Files from before the header had a checksum lack it.
        if header.get(_HEADER_CHECKSUM) not in (None, _header_checksum(header, arrays)):
            raise ValueError("its header does not match its checksum")
        return ModelFile(kind, header["format"], arrays, dict(header["metadata"]))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    with reading(path, fault="is damaged, cut short or not a model file"):
        target = Path(path).expanduser()
        target.open("rb").close()  # for the system's own account of a missing file or a folder
        with safetensors.safe_open(target, framework="numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise InvalidInput("it is a safetensors file, but shieldkit did not write it")
            yield file, shallow(json.loads(text))


def _header_checksum(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> int:
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    facts = [header["kind"], header["format"], header["metadata"], layout]
    return zlib.crc32(json.dumps(facts).encode())


def _checksum(arrays: Mapping[str, Array]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"its metadata holds a {type(value).__name__}, which JSON cannot store")
