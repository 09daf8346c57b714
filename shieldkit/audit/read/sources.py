"""Which files make up a log, and in what order they were written."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Iterable
from itertools import filterfalse, groupby
from pathlib import Path

from shieldkit.audit.rotation import is_counter, lineage, live_name, rotated_from
from shieldkit.errors import AuditError

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SUFFIXES = (".jsonl", ".ndjson")
_HEAD = 2**18  # bytes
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
    kept.sort(key=lambda real: (lineage(real), real.suffix != ".gz"))
    families = [list(family) for _, family in groupby(kept, lambda real: lineage(real)[0])]
    # A run goes on in a new file when its log is moved, and names need not sort as times do.
    families.sort(key=_first_time)
    return [found[real] for family in families for real in family]


def _first_time(family: list[Path]) -> list[bytes]:
    """Return the earliest time in files of one lineage, of which some may be empty."""
    return next(filter(None, (_TIME.findall(_head(path))[:1] for path in family)), [])


def _is_second_copy(path: Path, found: dict[Path, Path]) -> bool:
    """Return whether a gzip file is a copy of the plain one beside it, or of its beginning."""
    if path.suffix != ".gz" or (plain := path.with_suffix("")) not in found:
        return False
    return _head(path) == _head(plain) != b""  # it names the run and time


def _head(path: Path) -> bytes:
    """Return a file's first line. A pipe is left unread, and faults are left to the reader."""
    try:
        if path.is_file():
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                return file.readline(_HEAD)
    except (OSError, EOFError, zlib.error):
        pass
    return b""
