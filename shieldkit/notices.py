"""Telling a person at a terminal why the first shield on a machine takes a while."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from numba.core import event


class _Notice(event.Listener):
    """Writes one line to a terminal when numba starts work, which it does not on a cache hit."""

    def __init__(self, what: str) -> None:
        self._line = f"shieldkit: compiling {what}. This takes some seconds, the first time only.\n"

    def on_start(self, event: Any) -> None:
        line, self._line = self._line, ""
        with contextlib.suppress(AttributeError, OSError, ValueError):  # no stderr, or a closed one
            if line and sys.stderr.isatty():
                sys.stderr.write(line)
                sys.stderr.flush()

    def on_end(self, event: Any) -> None:
        pass


def announced(what: str) -> contextlib.AbstractContextManager[Any]:
    """Say what is being compiled, if numba compiles anything inside this block."""
    listening: contextlib.AbstractContextManager[Any]
    listening = event.install_listener("numba:compile", _Notice(what))
    return listening
