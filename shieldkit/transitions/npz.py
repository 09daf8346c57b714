"""The npz form of a log.

There is an array for each field, plus `format` and `spaces` (JSON text). The arrays of a `Dict` or
`Tuple` observation are `observations.0`, `observations.1` and so on, in the order of the space, and
those of such an action are numbered likewise. Any names and the length of a step are in `spaces`.
"""

from __future__ import annotations

import json
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from shieldkit.audit.encoding import describe_space
from shieldkit.errors import InvalidInput
from shieldkit.files import atomic_write, reading, shallow
from shieldkit.spaces.layout import Space, from_numbered, numbered
from shieldkit.transitions.datasets import ARRAYS, MAX_BYTES, Steps, from_arrays
from shieldkit.transitions.layout import MAX_ELEMENTS, space_from

FORMAT = 1
#: The most that the description of its spaces may take, at four bytes a character.
MAX_SPACES_BYTES = 2**28
_NAMES = ("observation_names", "action_names", "step_seconds")


def write(
    path: str | os.PathLike[str],
    fields: Mapping[str, Any],
    spaces: Mapping[str, Space],
    names: Mapping[str, Any],
) -> None:
    described = {key: describe_space(space) for key, space in spaces.items()}
    arrays: dict[str, Any] = {"format": FORMAT, "spaces": json.dumps({**described, **names})}
    for key, value in fields.items():
        arrays |= {key: value} if isinstance(value, np.ndarray) else numbered(key, value)
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)


def read(path: str | os.PathLike[str]) -> Steps:
    with (
        reading(path, fault="is damaged, or is not an npz file of plain numbers"),
        Path(path).expanduser().open("rb") as file,
        np.lib.npyio.NpzFile(file) as arrays,
    ):
        assert arrays.zip is not None
        # A log has at least one row, so no space of its own has more elements than it has bytes.
        return _steps(arrays, str(path), min(_unpacked_size(arrays.zip), MAX_ELEMENTS))


def _unpacked_size(archive: zipfile.ZipFile) -> int:
    """Return the size of an archive's arrays, after checking what their checksums do not cover."""
    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_BYTES:
        raise InvalidInput(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
    for entry in archive.infolist():
        if entry.filename == "spaces.npy" and entry.file_size > MAX_SPACES_BYTES:
            raise InvalidInput(f"its 'spaces' is over the limit of {MAX_SPACES_BYTES >> 20} MiB")
        # An optional array must not go missing in silence. Opening an entry compares the two copies
        # of its name, and a comment of the wrong length swallows the entries after it.
        if b"PK\x01\x02" in entry.comment:
            raise ValueError("its list of arrays is broken")
        with archive.open(entry) as member:
            if entry.filename.endswith(".npy") and _claimed_size(member) != entry.file_size:
                raise ValueError(f"{entry.filename} does not have the size that its header gives")
    return size


def _claimed_size(member: IO[bytes]) -> int:
    """Return the size of an npy file by its header. zipfile checks only what is read to its end."""
    npy = np.lib.format
    old = npy.read_magic(member) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)
    # Objects are pickled, at any length, and NumPy refuses them if they are asked for.
    return (
        member.seek(0, os.SEEK_END)
        if dtype.hasobject
        else member.tell() + math.prod(shape) * dtype.itemsize
    )


def _steps(arrays: Mapping[str, Any], source: str, most: int) -> Steps:
    if (version := int(arrays.get("format", FORMAT))) != FORMAT:
        raise InvalidInput(f"log format {version} is unknown; this shieldkit reads {FORMAT}")
    described = shallow(json.loads(str(arrays.get("spaces", "{}"))))
    keys = ("observation_space", "action_space") if described else ()
    spaces = {key: space_from(described[key], most) for key in keys}
    found = {key: arrays[key] for key in ARRAYS if key in arrays}
    for key in ("observations", "actions", "next_observations"):
        if f"{key}.0" in arrays:
            space = spaces["action_space" if key == "actions" else "observation_space"]
            found[key] = from_numbered(space, key, arrays)
    steps, left_out = from_arrays(found, source, list(arrays))
    return steps | spaces | {key: described[key] for key in _NAMES if key in described}, left_out
