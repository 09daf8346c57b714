"""The names of rotated files: `audit.jsonl` becomes `audit.part-000001.jsonl`, and so on.

Readers also know those of logrotate and of `logging`: `audit.jsonl.1` and `audit.jsonl-20260301`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from shieldkit.files import create_like

_PART = re.compile(r"(.*)\.part-(\d{6,12})(\.[^.]*)?")
_AGED = re.compile(r"(.+)\.(\d{1,5})")  # the higher, the older
_DATED = re.compile(r"(.+?)[-.]\d{4}-?\d\d-?\d\d[\d_-]*(\.backup)?")
_LIVE = float("inf")


def lineage(path: Path) -> tuple[Path, float]:
    """Return the live file that `path` was rotated from, and a number that rises with time.

    A live file's is infinity. So is that of a file with a date, which stands alone.
    """
    name = path.name.removesuffix(".gz")
    if match := _PART.fullmatch(name):
        return path.with_name(match[1] + (match[3] or "")), int(match[2])
    if match := _AGED.fullmatch(name):
        return path.with_name(match[1]), -int(match[2])
    return path.with_name(name), _LIVE


def live_name(path: Path) -> str:
    """Return the name that a file had while it was written."""
    name = lineage(path)[0].name
    return match[1] if (match := _DATED.fullmatch(name)) else name


def rotated_from(path: Path) -> list[Path]:
    """Return the files that were rotated from this live one, compressed since or not."""
    live = path.with_name(path.name.removesuffix(".gz"))
    near = (p for p in path.parent.iterdir() if p.name.startswith(live.stem))
    others = (p for p in near if p.name.removesuffix(".gz") != live.name)
    return [p for p in others if live.name in (lineage(p)[0].name, live_name(p)) and p.is_file()]


def families(files: Iterable[Path]) -> list[list[Path]]:
    """Return the files of each log, oldest first.

    Parts may have been put away in other folders. So files that were rotated from one name are one
    log, unless two folders hold the same part.
    """
    by_name: dict[str, list[Path]] = {}
    for file in sorted(files, key=lambda file: (lineage(file)[1], file.suffix != ".gz", file)):
        by_name.setdefault(lineage(file)[0].name, []).append(file)
    found = []
    for named in by_name.values():
        folders = dict.fromkeys(file.parent for file in named)
        places = {(lineage(file)[1], file.parent) for file in named}
        if len(places) == len({number for number, _ in places}):
            found.append(named)
        else:
            found += [[file for file in named if file.parent == folder] for folder in folders]
    return found


def gaps(files: list[Path]) -> list[Path]:
    """Return the first name in each gap between the parts of a log."""
    missing = []
    for family in families(files):
        for before, after in pairwise(family):
            (live, number), (_, later) = lineage(before), lineage(after)
            if number > 0 and number + 1 < later < _LIVE:
                # Of several logs with one name, which cannot be told apart, another may have it.
                between = files[files.index(before) + 1 : files.index(after)]
                name = _numbered(live, int(number) + 1)
                if name.name not in (file.name.removesuffix(".gz") for file in between):
                    missing.append(name)
    return missing


class PartNumbers:
    """Hands out the names of a log's parts, in constant time and never twice.

    Parts may be archived, so the last number is kept in a hidden file beside the log.
    """

    def __init__(self) -> None:
        self._last = 0

    def find_last(self, live: Path) -> None:
        """Search the folder. That takes time, so do it before any decision."""
        with suppress(OSError):
            numbers = (lineage(old)[1] for old in rotated_from(live))
            self._last = int(max((0, *(number for number in numbers if number < _LIVE))))

    def rotate(self, live: Path, like: os.stat_result) -> None:
        """Give the full file the next number. The caller holds that file's lock."""
        import fcntl  # not on Windows

        counter = live.with_name(f".{live.name}.parts")
        with suppress(FileExistsError):
            os.close(create_like(counter, like))
        with counter.open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            stored = file.read(12)
            number = max(self._last, int(stored) if stored.isdigit() else 0) + 1
            while (name := _numbered(live, number)).exists() or Path(f"{name}.gz").exists():
                number += 1
            live.rename(name)  # first: a kill must leave no gap, which would look like a loss
            self._last = number
            file.seek(0)
            file.write(b"%012d\n" % number)  # in place and of one width, so never half written
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not, if a fork shares the descriptor


def is_counter(path: Path) -> bool:
    """Return whether this is the file in which `PartNumbers` keeps its last number."""
    return path.name.startswith(".") and path.suffix == ".parts"


def _numbered(live: Path, number: int) -> Path:
    return live.with_name(f"{live.stem}.part-{number:06}{live.suffix}")
