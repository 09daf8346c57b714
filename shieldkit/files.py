"""Reading files within limits, and writing one so that it is either whole or untouched."""

from __future__ import annotations

import errno
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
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
    """Yield a binary file that takes the place and mode of `path` only if the block completes."""
    target = Path(path).expanduser().resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        folders = [*make_folders(target.parent), target.parent]
        try:
            like = target.stat() if target.is_file() else None
            with os.fdopen(create_like(scratch, like), "wb") as file:
                yield file
                file.flush()
                sync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
        for folder in folders:
            sync_folder(folder)
    except OSError as error:
        raise ShieldError(f"cannot write {path}: {error.strerror or error}") from error


def create_like(path: Path, like: os.stat_result | None) -> int:
    """Create a file with another's mode and, where allowed, its owners. Return its descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    if like is None or os.name != "posix":
        return os.open(path, flags, 0o666)
    mode = stat.S_IMODE(like.st_mode) & 0o777
    descriptor = os.open(path, flags, mode & 0o700)  # private until it has the right group
    with suppress(OSError):
        os.fchown(descriptor, like.st_uid, -1)
    try:
        if os.fstat(descriptor).st_gid != like.st_gid:
            os.fchown(descriptor, -1, like.st_gid)
    except OSError:
        mode &= ~0o070 | mode << 3  # another group gets no more than everyone did
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, mode)
    return descriptor


def make_folders(folder: Path) -> list[Path]:
    """Make a folder and any that it needs. Return the folders that gained an entry."""
    missing = list(takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
    folder.mkdir(parents=True, exist_ok=True)
    return [each.parent for each in missing]


def sync(descriptor: int) -> None:
    """Wait until what was written would outlive a power cut, where the file system can say."""
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def sync_folder(folder: Path) -> None:
    """A new or renamed file outlives a power cut only if its folder's entry for it does."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (PermissionError, FileNotFoundError):  # on Windows, or if it is unreadable or gone
        return
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
