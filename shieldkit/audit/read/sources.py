"""Which files make up a log, and in what order they were written."""

from __future__ import annotations

import gzip
import heapq
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate, filterfalse
from operator import itemgetter
from pathlib import Path
from typing import IO, BinaryIO

from shieldkit.audit.rotation import families, is_counter, lineage, live_name, rotated_from
from shieldkit.errors import AuditError

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SUFFIXES = (".jsonl", ".ndjson")
_HEAD = 2**18  # bytes
_MOST_TRIES = 3
_TIME = re.compile(rb'"time": ?"([^"]+)"')


def named(source: Source) -> list[Path]:
    names = [source] if isinstance(source, str | os.PathLike) else source
    return [Path(name).expanduser() for name in names]


def log_files(source: Source) -> list[Path]:
    """Return the files that these paths stand for, each once, and oldest first."""
    found: dict[Path, Path] = {}
    for path in named(source):
        if path.is_dir():
            every = path.rglob("*")
            listed = [p for p in every if live_name(p).endswith(_SUFFIXES) and p.is_file()]
            problem = "holds no .jsonl or .jsonl.gz file"
        else:
            live = path.resolve() if path.is_symlink() else path
            listed = rotated_from(live) if live.parent.is_dir() else []
            listed += [path] if path.exists() else []
            problem = "does not exist"
        if not listed:
            raise AuditError(f"the audit log {path} {problem}")
        for file in filterfalse(is_counter, listed):
            found.setdefault(file.resolve(), file)
    if not found:
        raise AuditError("give at least one audit log")
    # `gzip --keep` leaves the same records twice.
    kept = [real for real in found if not _is_second_copy(real, found)]
    logs = sorted(families(kept))
    if len(logs) == 1:
        return [found[real] for real in logs[0]]
    # A run goes on in a new file when its log is moved, and names need not sort as times do.
    return [found[real] for _, real in heapq.merge(*map(_timed, logs), key=itemgetter(0))]


def snapshot(source: list[Path], listed: list[Path]) -> dict[Path, bytes | None]:
    """Return the files with their first lines, by which `opened` finds them after a rotation.

    `listed` is an earlier result of `log_files`. A live file that adds nothing has None.
    """
    before = {path: _head(path) for path in listed if lineage(path)[0] == path}
    heads: dict[Path, bytes | None] = {path: _head(path) for path in log_files(source)}
    for path, head in before.items():
        if path in heads and path.is_file() and (heads[path] != head or not head):
            # It was empty, or was rotated just now. What it holds by now may come after a gap.
            heads[path] = None if not head or head in heads.values() else head
    return heads


def opened(path: Path, head: bytes) -> BinaryIO:
    """Open the file that begins with `head`, even if it has been rotated from `path` since."""
    if not head:  # a pipe, or a damaged gzip file
        return path.open("rb")
    for _ in range(_MOST_TRIES):
        for candidate in _candidates(path):
            with suppress(FileNotFoundError), ExitStack() as stack:
                file = stack.enter_context(candidate.open("rb"))
                if _first_line(file).startswith(head):
                    file.seek(0)
                    stack.pop_all()
                    return file
    raise AuditError(f"{path} was deleted or replaced while the log was being read; try again")


def _candidates(path: Path) -> Iterator[Path]:
    yield path
    live = path.resolve().with_name(live_name(path.resolve()))
    yield from sorted(rotated_from(live), key=lambda old: -lineage(old)[1])


def _timed(family: list[Path]) -> list[tuple[bytes, Path]]:
    """Return one log's files with the time at which each begins. An empty one takes another's."""
    times = [b"".join(_TIME.findall(_head(path))[:1]) for path in family]
    first = next(filter(None, times), b"")
    return list(zip(accumulate((time or first for time in times), max), family, strict=True))


def _is_second_copy(path: Path, found: dict[Path, Path]) -> bool:
    """Return whether a gzip file is a copy of the plain one beside it, or of its beginning."""
    if path.suffix != ".gz" or (plain := path.with_suffix("")) not in found:
        return False
    return _head(path) == _head(plain) != b""  # it names the run and time


def _head(path: Path) -> bytes:
    """Return a file's first line. A pipe is left unread, and faults are left to the reader."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _first_line(file)
    return b""


def _first_line(file: BinaryIO) -> bytes:
    with suppress(EOFError, zlib.error, gzip.BadGzipFile):
        return unpacked(file).readline(_HEAD)
    return b""


def unpacked(file: BinaryIO) -> IO[bytes] | gzip.GzipFile:
    return gzip.GzipFile(fileobj=file) if file.name.endswith(".gz") else file
