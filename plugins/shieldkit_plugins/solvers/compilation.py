"""Compiling a solver before any decision needs it, and telling a person who is waiting for it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Sequence
from typing import Any

from numba.core import event

_COMPILING = threading.Lock()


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


def compile_for(function: Any, signatures: Sequence[Any], what: str) -> None:
    """Compile a function or load it from the cache, once. It then accepts no other signatures."""
    with _COMPILING:
        if function._can_compile:
            with event.install_listener("numba:compile", _Notice(what)):
                for signature in signatures:
                    function.compile(signature)
            # Otherwise every new mix of writable and read-only inputs would be compiled separately.
            function.disable_compile()
