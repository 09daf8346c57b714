"""The structlog loggers that records go to. The host's own logging setup is never touched."""

from __future__ import annotations

import io
import logging
import os
from pathlib import Path
from typing import Any

import orjson
import structlog

from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show


class AppendedFile:
    """Hands each line to the operating system in one appending write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: io.FileIO | None = None

    def warning(self, line: bytes) -> None:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "a")
        if self._file.write(line) != len(line):
            raise OSError("only a part of the record was written")

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return AppendedFile, (self.path,)


def open_sink(to: Any) -> Any:
    """Return the object that receives records: an `AppendedFile` or the user's logger."""
    if isinstance(to, str | os.PathLike):
        return AppendedFile(Path(to).expanduser().absolute())
    if callable(getattr(to, "warning", None)):
        return to
    raise ConfigError(f"audit must be a path, a logger or an sk.Audit; received {show(to)}")


def logger_for(sink: Any) -> Any:
    """Return a logger whose `warning(event, **fields)` writes one record to the sink."""
    if isinstance(sink, AppendedFile):
        render: Any = _as_line
    elif isinstance(sink, logging.Logger | logging.LoggerAdapter):
        render = _as_text
    else:
        return sink  # a structlog logger, with processors of its own
    return structlog.wrap_logger(
        sink, processors=[render], wrapper_class=structlog.BoundLogger, context_class=dict
    ).bind()


def _as_line(logger: Any, method: str, record: dict[str, Any]) -> bytes:
    return orjson.dumps({"event": record["event"], **record}, option=orjson.OPT_APPEND_NEWLINE)


def _as_text(logger: Any, method: str, record: dict[str, Any]) -> str:
    return _as_line(logger, method, record)[:-1].decode()
