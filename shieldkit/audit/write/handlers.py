"""Hands a record to the handlers of a standard logger, and raises if it did not arrive."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from typing import Any

from shieldkit.errors import AuditError

# `logging` refuses extras with these names.
_RESERVED = {"message", "asctime", *vars(logging.makeLogRecord({}))}


def handle(logger: Any, msg: Any, *args: Any, **keywords: Any) -> None:
    """As `logger.warning`, whatever the logger's level."""
    while isinstance(logger, logging.LoggerAdapter):
        msg, processed = logger.process(msg, keywords)
        logger, keywords = logger.logger, dict(processed)
    if logger.disabled:
        raise AuditError(f"{logger.name!r} is disabled; see disable_existing_loggers in logging")
    listed: list[Any] = list(_handlers(logger)) or [logging.lastResort]
    handlers = [
        h
        for h in listed
        if h and h.level <= logging.WARNING and not isinstance(h, logging.NullHandler)
    ]
    if not handlers:
        raise AuditError(f"no handler of {logger.name!r} takes warnings; add one that does")
    extra = {
        f"audit_{key}" if key in _RESERVED else key: value
        for key, value in (keywords.get("extra") or {}).items()
    }
    record = logger.makeRecord(
        logger.name, logging.WARNING, __file__, 0, msg, args, None, extra=extra
    )
    kept = logger.filter(record)
    record = kept if isinstance(kept, logging.LogRecord) else record  # since Python 3.12
    if not kept or not sum(_took(handler, record) for handler in handlers):
        raise AuditError(f"a filter of {logger.name!r}, or of each handler, dropped the record")


def _handlers(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent is not None:
        yield from _handlers(logger.parent)


def _took(handler: Any, record: logging.LogRecord) -> bool:
    """Return whether a handler's filters let the record by, and raise what it would only print.

    Handlers report a failure to their own `handleError`, so that is replaced while we hold the
    handler's lock. Other records are still reported as before.
    """
    failures: list[BaseException | None] = []
    handler.acquire()
    own, usual = vars(handler).get("handleError"), handler.handleError

    def note(failed: logging.LogRecord) -> None:
        if failed.created == record.created:  # a filter may have made a copy
            failures.append(sys.exception())
        else:
            usual(failed)

    try:
        handler.handleError = note
        taken = handler.handle(record)
    finally:
        vars(handler).pop("handleError", None)
        if own is not None:
            handler.handleError = own
        handler.release()
    if failures:
        why = getattr(failures[0], "strerror", None) or failures[0]
        raise AuditError(f"its {type(handler).__name__} failed: {why}") from failures[0]
    return taken is None or bool(taken)  # a subclass's `handle` may return nothing
