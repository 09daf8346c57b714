"""Follows the hash chain of each run in a log, line by line, in memory that grows with runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from typing import Any, NamedTuple

from shieldkit.audit.chain import HASH_BYTES, Head, Key
from shieldkit.audit.encoding import Record
from shieldkit.audit.read.breaks import Finding, Place, Stretch, misplaced
from shieldkit.audit.read.seals import digest_of, fits, is_signed
from shieldkit.errors import InvalidInput

#: The most breaks, and the most torn lines, that are kept. A log with more is broken all the same.
MAX_FINDINGS = 10_000
_START = b'{"event":"start"'
_SEALED = re.compile(rb'"hash": ?"[0-9a-f]{64}"\}\s*$')


class _Unreadable(NamedTuple):
    place: Place
    torn: bool  # whether a write that stopped short can have left it
    start: bool  # whether that was of a start record, so that its run may have no other
    run: str | None  # the run that it claims to be of, where other tools would count it


@dataclass(slots=True)
class Chain:
    """One run's chain, as far as it has been read."""

    run: str
    stretches: list[Stretch] = field(default_factory=list)  # the last one's end is `next - 1`
    next: int = 0
    hash: str = ""
    ended: bool = False
    signed: bool = False
    #: The records below this number need nothing but their seals checked.
    routine_until: float = 0
    #: The hash that the last record had if it was the stated hash that was changed.
    other: str | None = None
    #: The hash before the last record, if that one did not fit it.
    before_changed: str | None = None
    #: While records are repeated after a move, the number of the last one that has been read.
    latest: int | None = None
    #: How many unreadable lines there were before its last record.
    unreadable: int = 0
    #: The numbers that were used up by failed writes, and are rightly missing.
    skipped: int = 0

    @property
    def head(self) -> Head:
        return Head(self.run, self.next - 1, self.hash)


class Chains:
    """Takes each line of a log. `findings` then says where it is not as it was written.

    Args:
        place: Returns the place of the line that is being read.
        key: If given, each record must be signed with it.
        expected: Heads that were kept elsewhere, which must be in the log.
        partial: Whether the oldest records may be missing.
    """

    def __init__(
        self,
        place: Callable[[], Place],
        key: Key | None = None,
        expected: Iterable[Head] = (),
        partial: bool = False,
    ) -> None:
        self.runs: dict[str, Chain] = {}
        self.unchained: dict[str, Place] = {}  # the runs of format 1, and where each begins
        self.torn = 0  # lines that a killed process or a full disk may have left
        self._place, self._key, self._partial = place, key, partial
        self._expected: dict[str, set[Head]] = {}
        for head in expected:
            self._expected.setdefault(head.run, set()).add(head)
        self._found: list[Finding] = []
        self._gaps: list[Finding] = []
        self._unreadable: list[_Unreadable] = []
        self._explained: set[int] = set()  # those of them that are known as changed records
        self._followed: dict[str, tuple[int, Place]] = {}
        self._failures = self._stretches = 0

    def add(self, line: bytes, record: Any) -> bool:
        """Take a line of JSON. Return False if it repeats a record that has been read."""
        try:
            chain, stated = self.runs[record["run"]], record["hash"]
            if (
                record["seq"] == chain.next < chain.routine_until
                and sha256(chain.hash.encode() + line[:-HASH_BYTES]).hexdigest() == stated
                and record["event"] != "end"
                and (self._key is None or is_signed(line, record, chain.hash, self._key))
            ):
                chain.hash = stated
                chain.next += 1
                return True
        except (KeyError, TypeError):
            pass
        return self._add_with_care(line.removesuffix(b"\r"), record)

    def add_unreadable(self, line: bytes, run: str | None = None) -> None:
        """Take a line, or the beginning of one, that is no whole record."""
        torn = line[:1] in (b"", b"{", b"\0") and not _SEALED.search(line[-200:])
        if len(self._unreadable) < MAX_FINDINGS:
            start = bool(line) and _START.startswith(line[: len(_START)])
            self._unreadable.append(_Unreadable(self._place(), torn, start, run))
            for chain in self.runs.values():
                if chain.routine_until:  # so that its next record notes what it follows
                    chain.routine_until, chain.unreadable = 0, len(self._unreadable) - 1

    def add_missing_file(self, name: str) -> None:
        """Take a gap among numbered files, which no chain shows if it held only whole runs."""
        self._gaps.append(Finding(Place(0, name, 1), "removed", why="with its whole file"))

    def findings(self, only: str | None) -> list[Finding]:
        """Return the breaks of all runs, or of one, in order. Call it once, when all is read."""
        found = self._found
        overflowed = max(len(found), self._stretches, len(self._unreadable)) >= MAX_FINDINGS
        for run, chain in self.runs.items():
            chain.stretches[-1].last = chain.next - 1
            first = min(stretch.first for stretch in chain.stretches) if self._partial else 0
            found += misplaced(run, chain.stretches, first)
            if run in self.unchained:
                found.append(Finding(self.unchained.pop(run), "added", run, why="it has no hash"))
        if self._key is not None:  # else taking the seals out would pass for format 1
            for run, place in self.unchained.items():
                found.append(Finding(place, "unsigned", run, why=f"run {run} has no chain"))
        found += self._missing_ends()
        # Each run that stopped, and each write that failed, can have torn one line.
        excuses = self._failures + sum(not chain.ended for chain in self.runs.values())
        for number, (place, torn, start, claimed) in enumerate(self._unreadable):
            if number in self._explained or not (self.runs or (torn and start)):
                continue
            if torn and (start or self.unchained or (excuses := excuses - 1) >= 0):
                self.torn += 1
            else:
                why = "or changed: it is no whole record"
                found.append(Finding(place, "added", claimed, why=why))
        if only is not None and not overflowed:  # else its own breaks may not have been kept
            found, self._gaps = [finding for finding in found if finding.run == only], []
        return sorted(
            found or self._gaps, key=lambda finding: (finding.place, finding.kind == "removed")
        )

    def _add_with_care(self, line: bytes, record: Any) -> bool:
        if not isinstance(record, dict) or type(run := record.get("run")) is not str:
            self.add_unreadable(b"?")
            return True
        seq, stated = record.get("seq"), record.get("hash")
        chain = self.runs.get(run)
        start = record.get("event") == "start"
        if type(seq) is not int or seq < 0 or type(stated) is not str or not stated.isascii():
            sealed = record.get("format", 1) != 1 if start else bool(_SEALED.search(line[-200:]))
            if chain is None and not sealed:
                if run not in self.unchained:
                    self.unchained[run] = self._place()
            else:
                self.add_unreadable(b"?", run)
            return True
        if chain is None and not start and (owner := self._owner(line, record)) is not None:
            self._note("changed", owner, seq)
            owner.hash, owner.next = stated, seq + 1
            return True
        chain = chain or self.runs.setdefault(run, Chain(run))
        if start and record.get("failed") and stated == chain.hash and fits(line, record, ""):
            return False  # sent again, since its writer could not tell that it had arrived
        if self._was_inserted(chain, line, record):
            chain.hash, chain.next, chain.other = chain.before_changed or "", seq, None
        fresh = self._is_fresh(chain, record, start)
        self._link(chain, line, record, start)
        chain.signed |= "signature" in record
        chain.ended = record.get("event") == "end"
        chain.unreadable = len(self._unreadable)
        self._compare(chain, record)
        awaited = min((head.seq for head in self._expected.get(run, ())), default=inf)
        unusual = chain.ended or chain.other or chain.latest is not None
        chain.routine_until = 0 if unusual else awaited
        return fresh

    def _link(self, chain: Chain, line: bytes, record: Record, start: bool) -> None:
        """Add a record to its chain, and note what is wrong with it."""
        seq, stated = record["seq"], record["hash"]
        known = [chain.hash] if chain.other is None else [chain.hash, chain.other]
        other, follows = None, seq == chain.next and bool(chain.stretches or start)
        if start:
            before = "" if fits(line, record, "") else None
            listed = record.get("previous", [""])
            linked = isinstance(listed, list) and any(digest in listed for digest in known)
            if before is None:
                follows = follows or bool(chain.stretches) or "previous" not in record
                seq = chain.next if follows else seq
                self._note("changed", chain, seq)
            elif linked and chain.stretches and record.get("failed") and seq >= chain.next:
                chain.skipped += seq - chain.next
                follows = True
            elif follows and not linked:
                self._note("changed", chain, seq - 1, "the next one names another hash")
            self._failures += bool(record.get("failed"))
            self._note_followed(record.get("follows"))
        else:
            before = next((digest for digest in known if fits(line, record, digest)), None)
            if before is None and (follows or self._is_renumbered(chain, line, record)):
                follows, seq = True, chain.next
                self._note("changed", chain, seq)
        if before is None and follows:
            other = digest_of(line[:-HASH_BYTES], "" if start else chain.hash)
        if before is not None and self._key and not is_signed(line, record, before, self._key):
            self._note("unsigned", chain, seq)
        if not (follows or self._blames_unreadable(chain, seq)) or not chain.stretches:
            self._begin_stretch(chain, seq)
        chain.before_changed = None if other is None else chain.hash
        chain.hash, chain.next, chain.other = stated, seq + 1, other

    def _was_inserted(self, chain: Chain, line: bytes, record: Record) -> bool:
        """If this is the record that the last one passed itself off as, note that one as added."""
        if chain.before_changed is None or record["seq"] != chain.next - 1:
            return False
        last = self._found[-1]
        if last[1:5] != ("changed", chain.run, record["seq"], 1):
            return False
        if inserted := fits(line, record, chain.before_changed):
            self._found[-1] = last._replace(kind="added")
        return inserted

    def _begin_stretch(self, chain: Chain, seq: int) -> None:
        if chain.stretches:
            chain.stretches[-1].last = chain.next - 1
            self._stretches += 1
            if self._stretches > MAX_FINDINGS:
                return
        chain.stretches.append(Stretch(seq, seq, self._place()))

    def _blames_unreadable(self, chain: Chain, seq: int) -> bool:
        """If one record is missing where a line could not be read, note that one as changed."""
        numbers = range(chain.unreadable, len(self._unreadable) if seq == chain.next + 1 else 0)
        number = next((n for n in reversed(numbers) if n not in self._explained), None)
        if number is None:
            return False
        self._explained.add(number)
        place = self._unreadable[number].place
        self._found.append(Finding(place, "changed", chain.run, chain.next, 1, "it cannot be read"))
        if not chain.stretches:
            chain.stretches.append(Stretch(0, 0, place))
        return True

    def _is_renumbered(self, chain: Chain, line: bytes, record: Record) -> bool:
        right = line.replace(b',"seq":%d,' % record["seq"], b',"seq":%d,' % chain.next)
        return fits(right, record | {"seq": chain.next}, chain.hash)

    def _owner(self, line: bytes, record: Record) -> Chain | None:
        """Return the chain that a record would fit, but for the name of its run."""
        for run, chain in self.runs.items():
            if chain.next == record["seq"]:
                given, own = (b'"run":"%b"' % name.encode() for name in (record["run"], run))
                right = line.replace(given, own)
                if fits(right, record | {"run": run}, chain.hash):
                    return chain
        return None

    def _is_fresh(self, chain: Chain, record: Record, start: bool) -> bool:
        """After a move, a writer repeats the records that the moved file may or may not hold."""
        if start:
            if record.get("failed") and chain.latest is None:
                chain.latest = chain.next - 1
        elif chain.latest is not None:
            original = record.get("repeats")
            if type(original) is int and original <= chain.latest:
                return False
            chain.latest = original if type(original) is int else None
        return True

    def _compare(self, chain: Chain, record: Record) -> None:
        """Tick off the kept heads that a record vouches for."""
        if waiting := self._expected.get(chain.run):
            listed = record.get("previous") if record.get("event") == "start" else None
            for head in list(waiting):
                if head == chain.head or (isinstance(listed, list) and head.hash in listed):
                    waiting.remove(head)
                elif head.seq == record["seq"]:
                    waiting.remove(head)
                    why = "it or an earlier one: the hash is not the one that was kept"
                    self._note("changed", chain, head.seq, why)

    def _note_followed(self, text: Any) -> None:
        """A run's start names the record before it, so that no whole run can be cut out."""
        try:
            head = Head.parse(text)
        except InvalidInput:
            return
        if head.seq > self._followed.get(head.run, (-1,))[0]:
            self._followed[head.run] = head.seq, self._place()

    def _missing_ends(self) -> Iterator[Finding]:
        def after(run: str) -> int:
            chain = self.runs.get(run)
            return 0 if chain is None else max(stretch.last for stretch in chain.stretches) + 1

        for run, (seq, place) in self._followed.items():
            if seq >= (first := after(run)) and (first or not self._partial):
                yield Finding(place, "removed", run, first, seq - first + 1)
        for run, heads in self._expected.items():
            if heads:
                seq, first = max(head.seq for head in heads), after(run)
                first, why = min(first, seq), "a kept head shows it"
                yield Finding(self._place(), "removed", run, first, seq - first + 1, why)

    def _note(self, kind: str, chain: Chain, seq: int, why: str = "") -> None:
        last = self._found[-1] if self._found else None
        if last and last[1:3] == (kind, chain.run) and last.seq == seq - last.size:
            self._found[-1] = last._replace(size=last.size + 1)
        elif len(self._found) < MAX_FINDINGS:
            self._found.append(Finding(self._place(), kind, chain.run, seq, 1, why))
