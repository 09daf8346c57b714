"""Brings open logs to the disk twice a second, on a thread that no decision waits for."""

from __future__ import annotations

import io
import os
import threading
import time
from pathlib import Path

from shieldkit import files

#: Seconds between two rounds. With the time that a round takes, it has to stay under one.
INTERVAL = 0.5

_open: set[Unsynced] = set()
_thread: threading.Thread | None = None


class Unsynced:
    """An open file, and what the disk may lack of it.

    Attributes:
        written: Set it after each write.
        folders: Those with new entries, without which the file would not outlive a power cut.
        retired: Set it to have the file closed after the next round.
        failure: What went wrong in the background, for the writer to raise.
    """

    def __init__(self, file: io.FileIO, folders: list[Path]) -> None:
        self.file = file
        self.folders = folders
        self.written = self.retired = False
        self.failure: OSError | None = None
        self._syncing = False

    def sync(self) -> None:
        # A sync that another thread has only begun is not one to rely on.
        if self.written or self._syncing:
            self._syncing, self.written = True, False
            files.sync(self.file.fileno())
            self._syncing = False
        for folder in self.folders:
            files.sync_folder(folder)
        self.folders = []

    def close(self) -> None:
        _open.discard(self)
        self.file.close()


def keep_synced(file: Unsynced) -> None:
    _open.add(file)
    _start()


def _start() -> None:
    global _thread
    if _thread is None and _open:
        thread = _thread = threading.Thread(target=_run, name="shieldkit-audit-sync", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is ending, and closing the file will sync it
            _thread = None


def sync_all() -> None:
    for file in _open.copy():
        retired = file.retired
        try:
            file.sync()
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and not file.file.closed:  # else its writer synced it
                file.failure = error
        if retired:
            file.close()


def _run() -> None:
    """It ends with the last log, since Python warns of a fork in a process that has threads."""
    global _thread
    while _open:
        time.sleep(INTERVAL)
        sync_all()
    _thread = None
    _start()  # for a log that was opened just now


def _after_fork() -> None:
    global _thread
    _thread = None
    for file in _open.copy():  # they are the parent's to sync
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
