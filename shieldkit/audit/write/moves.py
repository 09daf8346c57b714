"""Tells cheaply that a file has not been moved or deleted, where Linux's inotify can.

Looking a path up before every write costs three times what the write does. Asking whether the
kernel has an event for us costs a quarter of the write. An event only leads to a real look.
"""

from __future__ import annotations

import ctypes
import os
import select
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

_ATTRIB, _MOVE_SELF = 0x4, 0x800  # a change in a file's number of links is an IN_ATTRIB


class _Events:
    """The process's one inotify instance. A user may have only so many, and closing one is slow."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a collected shield may write while its thread holds this
        self.libc: Any = None
        self.descriptor = -1
        self.drains = 0
        self.waiting: Any = None  # an epoll object, which answers in half the time of `poll`

    def drain(self) -> bool:
        """Discard the waiting events. Return False if inotify is not to be had."""
        if self.libc is None and sys.platform == "linux":
            self.libc = ctypes.CDLL(None)
            self.descriptor = self.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            with suppress(OSError, ValueError):
                waiting = select.epoll()
                waiting.register(self.descriptor, select.EPOLLIN)
                self.waiting = waiting
        if self.waiting is None:
            return False
        while self.waiting.poll(0, 1):
            self.drains += 1  # first, so that whoever finds the events gone finds this changed
            with suppress(BlockingIOError):
                os.read(self.descriptor, 2**16)
        return True


_events = _Events()


class Watch:
    """Watches a file and the folders above it. Call `renew`, and then look at the path yourself."""

    def __init__(self, path: Path) -> None:
        real = path.resolve()
        self._wanted = [(os.fsencode(real), _ATTRIB | _MOVE_SELF)]
        self._wanted += [(os.fsencode(folder), _MOVE_SELF) for folder in real.parents]
        self._events = _events
        self._numbers: set[int] = set()
        self._poll: Any = None
        self._drains = -1

    def is_quiet(self) -> bool:
        """Return True only if nothing can have moved since `renew`."""
        poll = self._poll
        return poll is not None and not poll(0, 1) and self._drains == self._events.drains

    def renew(self) -> None:
        events, self._poll = self._events, None
        with events.lock:
            if not events.drain():
                return
            add = events.libc.inotify_add_watch
            numbers = {add(events.descriptor, path, mask) for path, mask in self._wanted}
            self._numbers |= numbers
            if -1 not in numbers:
                self._poll, self._drains = events.waiting.poll, events.drains

    def close(self) -> None:
        """Stop watching. That is an event too, so others who share a watch will renew it."""
        if self._events is _events:  # else it is the parent process's
            for number in self._numbers:
                _events.libc.inotify_rm_watch(_events.descriptor, number)


def _after_fork() -> None:
    global _events
    if _events.descriptor >= 0:
        os.close(_events.descriptor)
    _events = _Events()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
