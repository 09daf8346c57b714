"""Reading logs as a stream of records. Nothing that a log names is imported or run."""

from __future__ import annotations

import codecs
import gzip
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from operator import itemgetter
from pathlib import Path
from typing import Any

import orjson

from shieldkit.audit.chain import Head, Key
from shieldkit.audit.encoding import FORMAT, STATUSES, Record, stamp
from shieldkit.audit.read.breaks import Place
from shieldkit.audit.read.chains import Chains
from shieldkit.audit.read.sources import Source, log_files, named, opened, snapshot, unpacked
from shieldkit.audit.read.torn import salvaged
from shieldkit.audit.read.verification import Verification
from shieldkit.audit.rotation import gaps
from shieldkit.errors import AuditError, InvalidInput, suggest
from shieldkit.files import MAX_DEPTH, shallow
from shieldkit.spaces.numbers import show

#: Called with the fraction of the logs' bytes that has been read.
Progress = Callable[[float], None]

#: A longer line is passed over as damaged.
MAX_LINE = 2**28
#: How many damaged lines are listed. All are counted.
MAX_LISTED = 100
_BLOCK = 2**18
_DECISION = itemgetter(
    "env", "episode", "step", "decision", "reasons", "observation", "proposed", "executed"
)
_EVENTS = {status: "step" if status == "passed" else "intervention" for status in STATUSES}
_CHANGING = ("config", "names", "metadata")
_PLACE: dict[str, type] = {"env": int, "episode": int, "step": int, "decision": int}
_FIELDS: dict[str, dict[str, type]] = {
    "start": {"every_step": bool, "config": dict, "observation_space": dict, "action_space": dict},
    "end": {"decisions": list},
    "episode": {"env": int, "episode": int, "decision": int},
    "outcome": _PLACE | {"next_observation": object, "reward": object, "done": object},
    "violation": _PLACE,
    "model_error": _PLACE | {"constraint": str, "message": str},
    "override": _PLACE | {"observation": object, "executed": object},
    "late": _PLACE | {"count": int},
    "update": {"decisions": list, "changes": dict},
    "restored": {"decisions": list, "changes": dict},
}


@dataclass
class Damage:
    """The lines that could not be read.

    Attributes:
        count: How many there are.
        lines: The first 100, each with its `file`, `line` and `problem`.
    """

    count: int = 0
    lines: list[dict[str, Any]] = field(default_factory=list)

    def messages(self) -> list[str]:
        """Return a sentence for each listed line."""
        listed = ["{file} line {line}: {problem}".format_map(line) for line in self.lines]
        more = self.count - len(listed)
        return [*listed, f"and {more:,} more damaged lines"] if more else listed


class Log:
    """The records of files, folders and gzip files. Iterate over it to get them as dicts.

    Args:
        source: One path or several. A file brings those that were rotated from it, oldest first.
        run: Only this run: the start of its id, or `"last"`.
        progress: Called now and then with the fraction that has been read.

    Attributes:
        files: The files, in the order that they are read.
        starts: The start record of each run met so far.
        setups: Each run's start record as its updates have changed it so far. The record of the
            latest change is under `"updated"`.
        constraints: The names of all the constraints met so far, as keys.
        damage: The lines passed over so far.
        verification: What the hash chains show, once all the records have been read.
        file: The file of the latest record.
        line: Its line there, from 1.
    """

    verification: Verification

    def __init__(
        self, source: Source, run: str | None = None, progress: Progress | None = None
    ) -> None:
        self._source: list[Path] | None = named(source)
        self.files = log_files(self._source)
        self._heads: dict[Path, bytes | None] = {}
        self.starts: dict[str, Record] = {}
        self.setups: dict[str, Record] = {}
        self.constraints: dict[str, None] = {}
        self.damage = Damage()
        self.file, self.line = self.files[0], 0
        self._order = 0  # that of `file` among the files
        self._begun: dict[tuple[str, str], Path] = {}  # the file of each start record
        self._progress = None
        self._run = None if run is None else self._named_run(run)
        self._progress = progress

    def __iter__(self) -> Iterator[Record]:
        self.starts, self.damage, self._begun = {}, Damage(), {}
        self.setups, self.constraints = {}, {}
        found, only = False, self._run
        chains = Chains(self._place)
        for line, record in self._parsed(chains):
            try:
                if len(line) - len(line.translate(None, b"[{")) > MAX_DEPTH:
                    shallow(record)  # a line with fewer brackets needs no such walk
                event = record["event"]
                if type(record["run"]) is not str or type(time := record["time"]) is not str:
                    raise TypeError
                if time[26:] != "+00:00":  # a logger's processor or an export changed it
                    record["time"] = stamp(time)
                if event == "intervention" or event == "step":
                    env, episode, step, decision, reasons, _, _, _ = _DECISION(record)
                    if (
                        type(env + episode + step + decision) is not int
                        or _EVENTS[record["status"]] != event
                    ):
                        raise TypeError
                    for reason in reasons:
                        if type(reason["constraint"]) is not str:
                            raise TypeError
                        float(reason["cost"])
                else:
                    self._check(event, record)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                self.pass_over(_problem(error))
                continue
            found = True
            if only is None or record["run"] == only:
                yield record
        if not found:
            raise self._no_records()
        self.verification = Verification.of(chains, only, False, False)

    def verified(self, key: Key | None, heads: Iterable[Head], partial: bool) -> Verification:
        """Read the log for its chains alone."""
        heads = list(heads)
        chains = Chains(self._place, key, heads, partial)
        deque(self._parsed(chains), 0)
        if not (chains.runs or chains.unchained or chains.torn or heads):
            raise self._no_records()
        return Verification.of(chains, self._run, key is not None, partial)

    def keep_to(self, file: Path) -> None:
        """Read just this file, without those that were rotated from it."""
        self._source, self.files, self._heads = None, [file], {file: b""}

    def pass_over(self, problem: str, where: tuple[str, int] | None = None) -> None:
        """Count a line as damaged: the latest, unless a file and a line are given."""
        file, line = where or (str(self.file), self.line)
        self.damage.count += 1
        if len(self.damage.lines) < MAX_LISTED:
            self.damage.lines.append({"file": file, "line": line, "problem": problem})

    def logs_passes(self, run: str) -> bool:
        """Return whether a run's start record has been read, and says that it logs every step."""
        return bool(self.starts.get(run, {}).get("every_step"))

    def __str__(self) -> str:
        others = len(self.files) - 1
        return f"{self.files[-1]}" + (f" (and {others} more)" if others else "")

    def _parsed(self, chains: Chains) -> Iterator[tuple[bytes, Any]]:
        """Yield each line of JSON and its value, but no repeat. The chains see every line."""
        self._list_files()
        for missing in gaps(self.files):
            self.pass_over("this rotated file is missing, so counts are off", (str(missing), 1))
            chains.add_missing_file(str(missing))
        add = chains.add
        for lines in self._blocks(lambda: chains.add_unreadable(b"?")):
            for line in lines:
                self.line += 1
                try:
                    record = orjson.loads(line)
                except orjson.JSONDecodeError:
                    if line.strip():
                        self.pass_over("not a whole JSON record")
                        for piece, record in salvaged(line):
                            if record is None:
                                chains.add_unreadable(piece)
                            elif add(piece, record):
                                yield piece, record
                    continue
                if add(line, record):
                    yield line, record

    def _list_files(self) -> None:
        if self._source is not None:
            self._heads = snapshot(self._source, self.files)
            self.files = list(self._heads)

    def _place(self) -> Place:
        return Place(self._order, str(self.file), self.line)

    def _no_records(self) -> AuditError:
        first = "".join(f" ({message})" for message in self.damage.messages()[:1])
        return AuditError(f"{self} holds no audit records, which are UTF-8 JSON Lines{first}")

    def _check(self, event: str, record: Record) -> None:
        """Raise if a record other than a decision is unusable. Unknown events are let through."""
        if event == "start" and record["format"] not in range(1, FORMAT + 1):
            raise AuditError(
                f"{self.file} line {self.line}: audit format {show(record['format'])} is unknown; "
                f"this shieldkit reads up to {FORMAT}, so upgrade it"
            )
        if not all(isinstance(record[key], kind) for key, kind in _FIELDS.get(event, {}).items()):
            raise TypeError
        if not all(type(count) is int and count >= 0 for count in record.get("decisions", ())):
            raise TypeError
        if event in ("start", "update", "restored"):
            listed = record["config"]["constraints"] if "config" in record else []
            if not all(type(constraint["name"]) is str for constraint in listed):
                raise TypeError
            if self._run in (None, record["run"]):
                self._note_setup(event, record)
                self.constraints.update((constraint["name"], None) for constraint in listed)

    def _note_setup(self, event: str, record: Record) -> None:
        run, news = record["run"], {key: record[key] for key in _CHANGING if key in record}
        if event == "start":
            self._require_new(record)
            self.starts.setdefault(run, record)
            self.setups[run] = self.setups.get(run, record) | news
        elif run in self.setups and news:
            self.setups[run] = self.setups[run] | news | {"updated": record}

    def _require_new(self, start: Record) -> None:
        key = start["run"], f"{start['time']} {start.get('seq')}"
        if key in self._begun:
            raise AuditError(
                f"{self.file} line {self.line}: run {start['run']} would be counted twice, since "
                f"{self._begun[key]} has the same records; leave out the copy"
            )
        self._begun[key] = self.file

    def _named_run(self, name: str) -> str:
        self._list_files()
        began: dict[str, str] = {}
        for lines in self._blocks():
            for line in lines:
                if b'"start"' in line:
                    try:
                        record = orjson.loads(line)
                        if record["event"] == "start":
                            began.setdefault(str(record["run"]), str(record["time"]))
                    except (KeyError, TypeError, ValueError):
                        continue  # reported when the records are read
        if name == "last" and began:
            return max(began, key=began.__getitem__)
        matches = [run for run in began if run.startswith(name)]
        if len(matches) != 1:
            hint = suggest(name, [*(matches or list(began))[-20:], "last"])
            raise AuditError(f"{len(matches)} runs in {self} begin with {name!r}; {hint}")
        return matches[0]

    def _blocks(self, unreadable: Callable[[], None] = lambda: None) -> Iterator[list[bytes]]:
        """Yield each file's lines, a block at a time."""
        sizes = list(map(_size, self.files))
        total, done = max(1, sum(sizes)), 0
        for order, (file, head) in enumerate(self._heads.items()):
            self._order, self.file, self.line = order, file, 0
            if head is None:
                continue
            try:
                with opened(file, head) as raw:
                    for lines in self._lines(unpacked(raw)):
                        yield lines
                        if self._progress is not None and raw.seekable():
                            self._progress(min(1.0, (done + raw.tell()) / total))
                    done += sizes[order]
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                self.line += 1
                self.pass_over(f"the rest of the gzip file is unreadable: {error}")
                unreadable()
            except OSError as error:
                raise AuditError(f"cannot read {file}: {error.strerror or error}") from error

    def _lines(self, stream: Any) -> Iterator[list[bytes]]:
        pieces: list[bytes] = []  # of the line that the last block ended in
        size = 0
        # `read1` hands over what came before the damage in a gzip file, and `read` would not.
        block = stream.read1(_BLOCK).removeprefix(codecs.BOM_UTF8)
        while block:
            lines = block.split(b"\n")
            size += len(lines[0])
            pieces.append(lines[0])
            if size > MAX_LINE:
                pieces = [b"too long"]
            if len(lines) > 1:
                lines[0] = b"".join(pieces)
                pieces = [lines.pop()]
                size = len(pieces[0])
                yield lines
            block = stream.read1(_BLOCK)
        yield [b"".join(pieces)]


def schema() -> dict[str, Any]:
    """Return the JSON Schema that each line of a log satisfies."""
    loaded: dict[str, Any] = orjson.loads((files("shieldkit.audit") / "schema.json").read_bytes())
    return loaded


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # it has been rotated
        return 0


def _problem(error: Exception) -> str:
    if isinstance(error, InvalidInput):
        return str(error)
    return "not an audit record: a key is missing or has the wrong type"
