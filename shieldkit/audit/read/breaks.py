"""What is wrong with a chain, in the words of an auditor: changed, removed, added or moved."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    """A line of a log. Places sort in the order of reading."""

    order: int
    file: str
    line: int


@dataclass(frozen=True)
class Break:
    """One place where a log is not as it was written.

    Attributes:
        kind: `"changed"`, `"removed"`, `"added"`, `"moved"`, or `"unsigned"` for a record that
            the key does not vouch for.
        run: The run, if that is known.
        seq: The number of its first such record, if that is known.
        count: How many records in a row.
        file: The file in which it is.
        line: Its line. For removed records, it is the line that follows them or the log's end.
        problem: The same in words.
    """

    kind: str
    run: str | None
    seq: int | None
    count: int
    file: str
    line: int
    problem: str

    def __str__(self) -> str:
        return f"{self.file} line {self.line}: {self.problem}"


class Finding(NamedTuple):
    """A break, as it is noted while reading."""

    place: Place
    kind: str
    run: str | None = None
    seq: int | None = None
    size: int = 1
    why: str = ""

    def worded(self) -> Break:
        if self.seq is None:
            what = "a line was"
        elif self.size == 1:
            what = f"record {self.seq} of run {self.run} was"
        else:
            what = f"records {self.seq} to {self.seq + self.size - 1} of run {self.run} were"
        verb = "not signed with this key" if self.kind == "unsigned" else self.kind
        problem = f"{what} {verb}{self.why and f' ({self.why})'}"
        return Break(self.kind, self.run, self.seq, self.size, *self.place[1:], problem)


@dataclass(slots=True)
class Stretch:
    """Records of one run that follow each other in the log as they did when they were written."""

    first: int
    last: int
    begins: Place

    @property
    def size(self) -> int:
        return self.last - self.first + 1


def misplaced(run: str, stretches: list[Stretch], first: int) -> Iterator[Finding]:
    """Yield a short account of why a run's records, from number `first`, are not one stretch."""
    covered = first  # every number below this has been accounted for
    distinct: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda s: (s.first, -s.last, s.begins)):
        if stretch.first > covered:
            yield Finding(stretch.begins, "removed", run, covered, stretch.first - covered)
        elif stretch.first < covered:
            size = min(covered - stretch.first, stretch.size)
            yield Finding(stretch.begins, "added", run, stretch.first, size, "as a second copy")
        if stretch.last >= covered:
            distinct.append(stretch)
            covered = stretch.last + 1
    # The long stretches are taken to have stayed, and those out of order with them to have moved.
    stayed: list[Stretch] = []
    for stretch in sorted(distinct, key=lambda s: (-s.size, s.first)):
        at = bisect(stayed, stretch.first, key=lambda s: s.first)
        earlier = all(other.begins < stretch.begins for other in stayed[max(0, at - 1) : at])
        if earlier and all(stretch.begins < other.begins for other in stayed[at : at + 1]):
            stayed.insert(at, stretch)
        else:
            yield Finding(stretch.begins, "moved", run, stretch.first, stretch.size)
