"""The files and loggers that records go to. The host's own logging setup is never touched."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import orjson
import structlog

from shieldkit.audit.chain import Head
from shieldkit.audit.encoding import Record, plain
from shieldkit.audit.options import Audit
from shieldkit.audit.rotation import PartNumbers
from shieldkit.audit.write.handlers import handle
from shieldkit.audit.write.sealing import Chain
from shieldkit.audit.write.shared_file import AppendedFile, Written
from shieldkit.errors import AuditError, ConfigError
from shieldkit.spaces.numbers import show

_FILE_LOGGERS = (structlog.PrintLogger, structlog.WriteLogger, structlog.BytesLogger)
_DROPPED = "one of its processors dropped the record"
_YES = Written.YES


class Sink(Protocol):
    """Where records go."""

    def open(self) -> Head | None:
        """Get ready for a start record. Return the last record that is there, if that is known."""

    def write(self, records: Iterable[Record], chain: Chain) -> list[Record] | None:
        """Seal and deliver records, or raise. If the file moved, return those to give again."""

    def hold(self, record: Record, chain: Chain) -> None:
        """Seal a record, and keep it for `send_held`."""

    def send_held(self) -> bool:
        """Deliver the held record, the same each time, or raise. Return whether it arrived."""

    def close(self) -> None: ...


def open_sink(audit: Audit) -> Sink:
    to = audit.to
    if isinstance(to, str | os.PathLike):
        path = Path(to).expanduser().absolute()
        if path.suffix == ".gz":
            raise ConfigError(f"audit: cannot append to {path.name}; log plain, compress later")
        if audit.max_bytes and os.name != "posix":
            raise ConfigError("audit: max_bytes needs Linux or macOS, where open files can move")
        parts = PartNumbers()
        if audit.max_bytes:
            parts.find_last(path.resolve())
        return FileSink(AppendedFile(path, audit.fsync, audit.max_bytes, parts))
    if isinstance(to, logging.Logger | logging.LoggerAdapter):
        return LoggerSink(to)
    if callable(getattr(to, "bind", None)) and isinstance(to.bind(), structlog.BoundLoggerBase):
        return StructlogSink(to)
    raise ConfigError(
        f"audit must be a path, a logging or structlog logger, or an sk.Audit; received {show(to)}"
    )


class FileSink:
    """Appends records to a file as lines of strict JSON. A batch is one write."""

    def __init__(self, file: AppendedFile) -> None:
        self.file = file
        self._held = bytearray()

    def open(self) -> Head | None:
        if not self.file.is_open:
            self.file.open()
        with suppress(ValueError, TypeError, KeyError):  # it is torn, long, or not a record
            last = orjson.loads(self.file.last_line())
            return Head.parse("{run}:{seq}:{hash}".format_map(last))
        return None

    def write(self, records: Iterable[Record], chain: Chain) -> list[Record] | None:
        lines = chain.lines(records)
        written = self.file.write(lines)
        if written is _YES:
            chain.confirm()
            return None
        if written is Written.NO:
            chain.withdraw()
        again = list(map(orjson.loads, lines.splitlines()))
        for record in again:
            del record["hash"]
            record.pop("signature", None)
            if written is Written.PERHAPS:
                record.setdefault("repeats", record["seq"])
        return again

    def hold(self, record: Record, chain: Chain) -> None:
        self._held = chain.lines([record])

    def send_held(self) -> bool:
        return self.file.write(self._held) is _YES

    def close(self) -> None:
        self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSink, (self.file,)

    def __str__(self) -> str:
        return str(self.file.path)


class LoggerSink:
    """Sends each record's line to a standard logger's handlers, as a warning.

    The logger's level is passed over, and a record that would still reach nobody is an error.
    """

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._held: Any = None

    def open(self) -> Head | None:
        return None

    def write(self, records: Iterable[Record], chain: Chain) -> list[Record] | None:
        for record in list(records):
            self.hold(record, chain)
            self.send_held()
            chain.confirm()
        return None

    def hold(self, record: Record, chain: Chain) -> None:
        self._held = chain.lines([record])[:-1].decode()

    def send_held(self) -> bool:
        handle(self._logger, self._held)
        return True

    def close(self) -> None:
        """The logger is the user's to close."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._logger,)

    def __str__(self) -> str:
        return "its logger"


class StructlogSink(LoggerSink):
    """Sends each record through the user's processors, and seals it just before the renderer.

    So the chain covers what they add, and survives what they redact.
    """

    def hold(self, record: Record, chain: Chain) -> None:
        logger = _Unfiltered.like(self._logger)  # each time: the host may configure structlog later
        renderer, enriched = logger.up_to_renderer(plain(record))
        self._held = renderer, chain.values(enriched, record["event"] == "start")

    def send_held(self) -> bool:
        renderer, record = self._held
        renderer.render(dict(record))
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unfiltered.like(self._logger).reopening() or super().__reduce__()


class _Unfiltered(structlog.BoundLoggerBase):
    """A user's structlog logger without its level, and the one user of structlog's internals.

    Subclasses may use `_logger` and `_process_event`, but `_processors` and a logger's `_file` have
    no public accessor. So pyproject.toml bounds structlog to the versions that are tested.
    """

    @classmethod
    def like(cls, logger: Any) -> _Unfiltered:
        bound = logger.bind()
        processors = [p for p in bound._processors if p is not structlog.stdlib.filter_by_level]
        return cls(bound._logger, processors, structlog.get_context(bound))

    def reopening(self) -> tuple[Any, ...] | None:
        """Return how to pickle a logger that writes to a file by its name, or None for another."""
        if isinstance(self._logger, _FILE_LOGGERS):
            name = getattr(self._logger._file, "name", None)
            if isinstance(name, str | os.PathLike) and (path := Path(name).absolute()).is_file():
                context = structlog.get_context(self)
                return _reopened, (type(self._logger), path, self._processors, context)
        return None

    def up_to_renderer(self, record: Record) -> tuple[_Unfiltered, Record]:
        """Apply the context and the processors that give dicts. Return the rest, and the record."""
        processors = list(self._processors)
        record = {**structlog.get_context(self), **record}
        while len(processors) > 1:
            try:
                result = processors[0](self._logger, "warning", dict(record))
            except structlog.DropEvent:
                raise AuditError(_DROPPED) from None
            if not isinstance(result, dict):
                break
            record, processors = result, processors[1:]
        return _Unfiltered(self._logger, processors, {}), record

    def render(self, record: Record) -> None:
        try:
            arguments, keywords = self._process_event("warning", None, record)
        except structlog.DropEvent:
            if any(isinstance(p, structlog.testing.LogCapture) for p in self._processors):
                return  # it keeps the record, and drops it only to end the chain
            raise AuditError(_DROPPED) from None
        if isinstance(self._logger, logging.Logger | logging.LoggerAdapter):
            handle(self._logger, *arguments, **keywords)
        else:
            self._logger.warning(*arguments, **keywords)


def _reopened(kind: Any, path: Path, processors: Any, context: Any) -> StructlogSink:
    """Open files do not pickle, so a copy opens its own."""
    file = path.open("ab") if kind is structlog.BytesLogger else path.open("a", encoding="utf-8")
    return StructlogSink(_Unfiltered(kind(file), processors, context))
