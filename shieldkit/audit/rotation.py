"""The names of rotated files: `audit.jsonl` becomes `audit.part-000001.jsonl`, and so on."""

from __future__ import annotations

import re
from itertools import pairwise
from pathlib import Path

_NUMBERED = re.compile(r"(.*)\.part-(\d{6,12})(\.[^.]*)?")


def lineage(path: Path) -> tuple[Path, float]:
    """Return the live file that `path` was rotated from, and its number. Live is infinity."""
    name = path.name.removesuffix(".gz")
    if match := _NUMBERED.fullmatch(name):
        return path.with_name(match[1] + (match[3] or "")), int(match[2])
    return path.with_name(name), float("inf")


def rotated_from(path: Path) -> list[Path]:
    """Return the files that were rotated from this live one, compressed since or not."""
    live = path.with_name(path.name.removesuffix(".gz"))
    numbered = (p for p in path.parent.iterdir() if p.name.startswith(live.stem))
    return [p for p in numbered if lineage(p)[0] == live and lineage(p)[1] < float("inf")]


def next_name(path: Path) -> Path:
    """Return the name that the live file is to be given when it is full."""
    number = int(max((lineage(old)[1] for old in rotated_from(path)), default=0)) + 1
    return _numbered(path, number)


def gaps(files: list[Path]) -> list[Path]:
    """Return the first name in each gap between rotated files, which are given in order."""
    return [
        _numbered(live, int(number) + 1)
        for (live, number), (other, later) in pairwise(map(lineage, files))
        if live == other and number + 1 < later < float("inf")
    ]


def _numbered(live: Path, number: int) -> Path:
    return live.with_name(f"{live.stem}.part-{number:06}{live.suffix}")
