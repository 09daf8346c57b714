"""Running a copy of an environment so that it cannot reach the plant that it may stand for."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# Python reaches networks, other programs and devices through these.
_MODULES = {"_socket", "_ssl", "_posixsubprocess", "_winapi", "fcntl", "termios"}
_FUNCTIONS = {"system", "fork", "posix_spawn", "write"}


class _ReachedOut(BaseException):
    """It is no `Exception`, so that a loop which retries does not catch it."""


def unplugged(work: Callable[[], T]) -> T:
    """Return `work()`. Raise `ConnectionError` in place of its first call to the outside world.

    It runs in a thread of its own, whose calls are watched. Compiled extensions are not.
    """

    def watched() -> T:
        sys.setprofile(_watch)
        try:
            return work()
        except _ReachedOut as stop:
            raise ConnectionError(f"it called {stop}") from None
        finally:
            sys.setprofile(None)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(watched).result()


def _watch(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call":
        return
    owner, name = getattr(function, "__self__", None), function.__name__
    modules = {function.__module__, *(kind.__module__ for kind in type(owner).__mro__)}
    to_file = isinstance(owner, io.IOBase) and owner not in (sys.stdout, sys.stderr)
    if modules & _MODULES or (name in _FUNCTIONS and (to_file or modules & {"posix", "nt"})):
        raise _ReachedOut(name)
