"""The files and loggers that records go to. The host's own logging setup is never touched."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from operator import methodcaller
from pathlib import Path
from typing import Any, Protocol

import orjson
import structlog

from shieldkit.audit.encoding import Record, plain
from shieldkit.audit.options import Audit
from shieldkit.audit.write.shared_file import AppendedFile
from shieldkit.errors import AuditError, ConfigError
from shieldkit.spaces.numbers import show

_LINE = orjson.OPT_APPEND_NEWLINE
_listed = methodcaller("tolist")
_FILE_LOGGERS = (structlog.PrintLogger, structlog.WriteLogger, structlog.BytesLogger)


class Sink(Protocol):
    """Where records go."""

    def prepare(self) -> bool:
        """Get ready to write. Return True if that opened a file, which needs a start record."""

    def write(self, records: Iterable[Record]) -> None:
        """Deliver the records, or raise."""

    def close(self) -> None: ...


def open_sink(audit: Audit) -> Sink:
    to = audit.to
    if isinstance(to, str | os.PathLike):
        path = Path(to).expanduser().absolute()
        if path.suffix == ".gz":
            raise ConfigError(f"audit: cannot append to {path.name}; log plain, compress later")
        if audit.max_bytes and os.name != "posix":
            raise ConfigError("audit: max_bytes needs Linux or macOS, where open files can move")
        return FileSink(AppendedFile(path, audit.fsync, audit.max_bytes))
    if isinstance(to, logging.Logger | logging.LoggerAdapter):
        return LoggerSink(structlog.wrap_logger(to, [_as_text], _Unfiltered, dict).bind())
    if callable(getattr(to, "bind", None)) and isinstance(to.bind(), structlog.BoundLoggerBase):
        return LoggerSink(to)
    raise ConfigError(
        f"audit must be a path, a logging or structlog logger, or an sk.Audit; received {show(to)}"
    )


class FileSink:
    """Appends records to a file as lines of strict JSON. A batch is one write."""

    def __init__(self, file: AppendedFile) -> None:
        self.file = file

    def prepare(self) -> bool:
        return self.file.prepare()

    def write(self, records: Iterable[Record]) -> None:
        lines = bytearray()  # orjson's results have spare room, so a list of them takes far more
        for record in records:
            lines += _line(record)
        self.file.write(lines)

    def close(self) -> None:
        self.file.close()

    def __str__(self) -> str:
        return str(self.file.path)


class LoggerSink:
    """Sends each record through the user's processors and handlers, as a warning.

    The logger's level is passed over, and a record that would still reach nobody is an error.
    """

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def prepare(self) -> bool:
        return False

    def write(self, records: Iterable[Record]) -> None:
        logger = _Unfiltered.like(self._logger)  # each time: the host may configure structlog later
        for line in list(map(_line, records)):
            logger.record(orjson.loads(line))  # plain values, which any renderer can take

    def close(self) -> None:
        """The logger is the user's to close."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unfiltered.like(self._logger).reopening() or (LoggerSink, (self._logger,))

    def __str__(self) -> str:
        return "its logger"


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

    def record(self, record: Record) -> None:
        try:
            arguments, keywords = self._process_event("warning", None, record)
        except structlog.DropEvent:
            if any(isinstance(p, structlog.testing.LogCapture) for p in self._processors):
                return  # it keeps the record, and drops it only to end the chain
            raise AuditError("one of its processors dropped the record") from None
        if isinstance(self._logger, logging.Logger | logging.LoggerAdapter):
            _handle(self._logger, *arguments, **keywords)
        else:
            self._logger.warning(*arguments, **keywords)


def _handle(logger: Any, msg: Any, *args: Any, **keywords: Any) -> None:
    """As `logger.warning`, whatever the logger's level."""
    while isinstance(logger, logging.LoggerAdapter):
        msg, processed = logger.process(msg, keywords)
        logger, keywords = logger.logger, dict(processed)
    if logger.disabled:
        raise AuditError(f"{logger.name!r} is disabled; see disable_existing_loggers in logging")
    handlers: list[Any] = list(_handlers(logger)) or [logging.lastResort]
    if not any(
        h and h.level <= logging.WARNING and not isinstance(h, logging.NullHandler)
        for h in handlers
    ):
        raise AuditError(f"no handler of {logger.name!r} takes warnings; add one that does")
    extra = keywords.get("extra")
    logger.handle(
        logger.makeRecord(logger.name, logging.WARNING, __file__, 0, msg, args, None, extra=extra)
    )


def _handlers(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent is not None:
        yield from _handlers(logger.parent)


def _reopened(kind: Any, path: Path, processors: Any, context: Any) -> LoggerSink:
    """Open files do not pickle, so a copy opens its own."""
    file = path.open("ab") if kind is structlog.BytesLogger else path.open("a", encoding="utf-8")
    return LoggerSink(_Unfiltered(kind(file), processors, context))


def _line(record: Record) -> bytes:
    try:
        line = orjson.dumps(record, _listed, _LINE)
        if line.find(b"null") < 0:  # which is what orjson makes of NaN and infinity
            return line
    except TypeError:
        pass
    return orjson.dumps(plain(record), None, _LINE)


def _as_text(logger: Any, method: str, record: Any) -> str:
    return orjson.dumps(record).decode()
