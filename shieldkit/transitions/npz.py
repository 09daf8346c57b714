"""The npz form of a log.

There is an array for each field, plus `format` and `spaces` (JSON text). The arrays of a `Dict` or
`Tuple` observation are `observations.0`, `observations.1` and so on, in the order of the space.
"""

from __future__ import annotations

import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shieldkit.audit.encoding import describe_space
from shieldkit.errors import InvalidInput, ShieldError
from shieldkit.files import atomic_write
from shieldkit.spaces import trees
from shieldkit.spaces.layout import Space, from_leaves
from shieldkit.transitions.layout import space_from

FORMAT = 1
#: The most that a file's arrays may add up to, once unpacked.
MAX_BYTES = 32 * 2**30
_REQUIRED = ("observations", "actions", "next_observations")
# Other libraries' names for the ends of episodes. To ignore one would lose every termination.
_FOREIGN = ("dones", "done", "terminals", "terminations")


def write(
    path: str | os.PathLike[str], fields: Mapping[str, Any], spaces: Mapping[str, Space]
) -> None:
    described = {key: describe_space(space) for key, space in spaces.items()}
    arrays: dict[str, Any] = {"format": FORMAT, "spaces": json.dumps(described)}
    for key, value in fields.items():
        if isinstance(value, np.ndarray):
            arrays[key] = value
        else:
            arrays |= {f"{key}.{i}": leaf for i, leaf in enumerate(trees.leaves(value))}
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)


def read(path: str | os.PathLike[str], fields: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of `Transitions` that a file holds."""
    try:
        with Path(path).expanduser().open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            assert arrays.zip is not None
            if sum(entry.file_size for entry in arrays.zip.infolist()) > MAX_BYTES:
                raise InvalidInput(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            return _arguments(arrays, fields)
    except ShieldError as error:
        problem = str(error)
    except OSError as error:
        problem = f"cannot read it: {error.strerror or error}"
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        problem = f"it is not an npz file, or is damaged ({error})"
    except (LookupError, TypeError, ValueError, MemoryError) as error:
        problem = f"it is not a log of plain numbers ({error})"
    raise InvalidInput(f"{path}: {problem}")


def _arguments(arrays: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    if (version := int(arrays.get("format", FORMAT))) != FORMAT:
        raise InvalidInput(f"log format {version} is unknown; this shieldkit reads {FORMAT}")
    arguments = {key: arrays[key] for key in fields if key in arrays}
    described = json.loads(str(arrays.get("spaces", "{}")))
    for key in ("observation_space", "action_space") if described else ():
        arguments[key] = space_from(described[key])
    for key in _REQUIRED:
        if f"{key}.0" in arrays:
            leaves = (arrays[f"{key}.{i}"] for i in itertools.count())
            arguments[key] = from_leaves(arguments["observation_space"], leaves)
        if key not in arguments:
            raise InvalidInput(f"it has no array {key!r}; it has {', '.join(arrays) or 'none'}")
    for key in _FOREIGN:
        if key in arrays and "terminated" not in arrays:
            raise InvalidInput(f"rename its array {key!r} to 'terminated', or to 'truncated'")
    return arguments
