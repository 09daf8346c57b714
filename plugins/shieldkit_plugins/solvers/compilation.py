"""Compiling a solver before any decision needs it, and telling a person who is waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from shieldkit.notices import announced

_COMPILING = threading.Lock()


def compile_for(function: Any, signatures: Sequence[Any], what: str) -> None:
    """Compile a function or load it from the cache, once. It then accepts no other signatures."""
    with _COMPILING:
        if function._can_compile:
            with announced(what):
                for signature in signatures:
                    function.compile(signature)
            # Otherwise every new mix of writable and read-only inputs would be compiled separately.
            function.disable_compile()
