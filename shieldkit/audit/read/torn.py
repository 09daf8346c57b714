"""Finds the whole records in a line where one process's write ran on from another's torn one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

_BEGINNING = re.compile(rb'\{"event":"\w+","time":"')
_MOST_TRIES = 16


def salvaged(line: bytes) -> Iterator[tuple[bytes, Any]]:
    """Yield the pieces of a line that is not JSON, each with its record, or None if it is torn."""
    for match in islice(_BEGINNING.finditer(line, 1), _MOST_TRIES):
        torn, whole = line[: match.start()], line[match.start() :]
        if (record := _sealed(whole)) is not None:
            if (first := _sealed(torn)) is not None:  # only its newline is missing
                yield torn, first
                torn = b""
            yield torn, None
            yield whole, record
            return
    yield line, None


def _sealed(text: bytes) -> Any:
    """A record of format 1 has no hash. Its writer wrote it again on a line of its own."""
    try:
        record = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    return record if isinstance(record, dict) and "hash" in record else None
