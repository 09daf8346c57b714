"""Reading files within limits, and writing one so that it is either whole or untouched."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from shieldkit.errors import InvalidInput, ShieldError

#: How deep the lists and tables in any file may nest.
MAX_DEPTH = 64
TOO_DEEP = f"its lists or tables nest too deeply; the limit is {MAX_DEPTH} levels"


@contextmanager
def reading(
    path: str | os.PathLike[str], kind: type[ShieldError] = InvalidInput, fault: str = "is damaged"
) -> Iterator[None]:
    """Turn whatever goes wrong while a file is read into an error of this kind that names the file.

    Parsers raise almost any exception on damaged bytes, so there is no list to catch.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, ShieldError):
            kind = kind if isinstance(error, InvalidInput) else type(error)
            problem = str(error).removeprefix(f"{path}: ")
        elif isinstance(error, OSError):
            problem = f"cannot read it: {error.strerror or error}"
        elif isinstance(error, RecursionError):
            problem = TOO_DEEP
        else:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            problem = f"it {fault} ({cause or type(error).__name__})"
        raise kind(f"{path}: {problem}") from error


def read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    """Return the text of a UTF-8 file. Call it within `reading`, which adds the file's name."""
    with Path(path).expanduser().open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InvalidInput(f"it is larger than the limit of {max_bytes >> 20} MiB")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"it is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def shallow(parsed: Any) -> Any:
    """Return parsed JSON or TOML, unless it nests so deeply that walking it could overflow."""
    level: list[Any] = [[parsed]]
    for _ in range(MAX_DEPTH + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, list | dict)]
        if not level:
            return parsed
    raise InvalidInput(TOO_DEEP)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` only if the block completes."""
    target = Path(path).expanduser().resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise ShieldError(f"cannot write {path}: {error.strerror or error}") from error
