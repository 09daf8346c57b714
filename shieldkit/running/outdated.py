"""Finding in an audit log that a shield went on after its state was saved."""

from __future__ import annotations

import gzip
import os
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import orjson

from shieldkit.audit.rotation import rotated_from

#: How much of a file's end is searched, and in how many of the newest files.
MAX_BYTES, MAX_FILES = 2**24, 3
_BLOCK = 2**20
_SIGNS = {
    "step": "a decision",
    "intervention": "a decision",
    "late": "a decision",
    "override": "an override",
    "update": "an update",
    "model_error": "a model error",
}


def later_sign(log: Path, run: str, seq: int, decisions: int) -> str | None:
    """Say what the log shows after a run's record `seq`, when it had made so many decisions.

    Runs that were restored from it count as its continuation.
    """
    counts = {run: decisions}
    for line in _last_lines(log, f'"{run}"'.encode(), seq):
        with suppress(ValueError, TypeError, KeyError):  # `verify` reports damage
            record = orjson.loads(line)
            event, owner = record["event"], record["run"]
            if event == "restored" and owner not in counts and record["from"] in counts:
                counts[owner] = sum(record["decisions"])
            if owner not in counts or (owner == run and record["seq"] <= seq):
                continue
            if record.get("status") == "refused":  # it is counted, and changes nothing
                counts[owner] += 1
            elif event in _SIGNS:
                return f"{_SIGNS[event]} at {record['time']}"
            elif (more := sum(record.get("decisions", ())) - counts[owner]) > 0:
                return f"{more:,} more decision(s) by {record['time']}"
    return None


def _last_lines(log: Path, run: bytes, seq: int) -> list[bytes]:
    """Return the lines from the run's record `seq` on, or else all that are searched."""
    lines: list[bytes] = []
    number = b'"seq":%d,' % seq
    with suppress(OSError):
        parts = sorted(rotated_from(log.resolve()), key=lambda part: -part.stat().st_mtime_ns)
        for file in [log, *parts][:MAX_FILES]:
            for line in reversed(_tail(file).split(b"\n")):
                if number in line and run in line:
                    return lines[::-1]
                lines.append(line)
    return lines[::-1]


def _tail(file: Path) -> bytes:
    if not file.is_file():
        return b""
    if file.suffix != ".gz":
        with file.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - MAX_BYTES))
            return stream.read(MAX_BYTES)
    blocks: deque[bytes] = deque(maxlen=MAX_BYTES // _BLOCK)
    with suppress(EOFError, zlib.error, gzip.BadGzipFile), gzip.open(file) as unpacked:
        blocks.extend(iter(lambda: unpacked.read(_BLOCK), b""))
    return b"".join(blocks)
