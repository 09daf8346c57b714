"""A file that several processes append whole lines to, with no lock on the way of a write.

The operating system keeps appending writes apart. What it cannot prevent is a write that stops
short, when its process is killed or the disk fills. The next line may then run on from the torn
one, and readers take the two apart.

Anything may move or delete the file at any time, so each write first makes sure that the path
still names it.
"""

from __future__ import annotations

import io
import os
import stat
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from time import monotonic

from shieldkit.audit.rotation import PartNumbers
from shieldkit.audit.write.moves import Watch
from shieldkit.audit.write.syncing import Unsynced, keep_synced
from shieldkit.files import create_like, make_folders

# Seconds between the looks that are taken whatever inotify says, which misses other machines.
_LOOK_EVERY = 1.0
# A file is watched once it has had this many looks, so that a quiet log takes no inotify instance.
_WATCH_AFTER = 1000
# In a write of fewer seconds than this, no tool can have moved the file and read it to its end.
_TOO_SHORT_TO_ARCHIVE = 50e-6
# The seconds that a tool is given, from its move, to create the new file.
_GRACE = 0.05
# The most rotated files that wait for the background to sync and close them.
_MOST_RETIRED = 16
_TAIL, _BEGINNING = 2**16, 128  # bytes


class Written(Enum):
    """What became of a write. Unless it is `YES`, the file is closed, and must be opened again."""

    YES = "the lines are in the log"
    NO = "the file had moved or was full, and nothing was written"
    PERHAPS = "the file moved during the write, so an archive of it may lack the lines"


_YES = Written.YES


class AppendedFile:
    """Hands lines to the operating system, unbuffered. Call `open` whenever it is not open."""

    def __init__(self, path: Path, fsync: bool, max_bytes: int | None, parts: PartNumbers) -> None:
        self.path = path
        self.is_open = False
        self._fsync = fsync
        self._max_bytes = max_bytes
        self._parts = parts
        self._disk: Unsynced | None = None  # None for a pipe or a terminal
        self._retired: deque[Unsynced] = deque()
        self._status: os.stat_result | None = None  # of the latest file, whose mode the next gets
        self._watch: Watch | None = None
        self._looks = 0
        self._grace_ends = 0.0

    def open(self) -> None:
        folders = [*make_folders(self.path.parent), self.path.resolve().parent]
        file = self._opened()
        try:
            self._status = status = os.fstat(file.fileno())
            regular = stat.S_ISREG(status.st_mode)
            if regular and _read(file, status.st_size - 1, 1) not in (b"", b"\n"):
                file.write(b"\n")
        except OSError:
            file.close()
            raise
        self._file, self._beginning, self._next_look = file, b"", monotonic() + _LOOK_EVERY
        self._disk = Unsynced(file, folders) if regular else None
        self._fresh = self.is_open = True
        if self._disk is not None and not self._fsync:
            keep_synced(self._disk)

    def last_line(self) -> bytes:
        """Return the end of the open file's last line."""
        if self._disk is None:
            return b""
        tail = _read(self._file, self._file.seek(0, os.SEEK_END) - _TAIL, _TAIL)
        return tail.rstrip(b"\n").rpartition(b"\n")[2]

    def write(self, lines: bytes | bytearray) -> Written:
        file, disk, watch = self._file, self._disk, self._watch
        try:
            began = monotonic()
            if disk is not None:
                # A new file takes one write whatever its size, or a small limit would let none in.
                full = self._max_bytes and file.seek(0, os.SEEK_END) >= self._max_bytes
                if full and not self._fresh:
                    self._rotate()
                    return Written.NO
                quiet = watch is not None and began < self._next_look and watch.is_quiet()
                if not (quiet or self._is_in_place()):
                    return Written.NO
            if file.write(lines) != len(lines):
                raise OSError("the disk is full, or the file has reached its size limit")
            if disk is None:
                return _YES
            disk.written, self._fresh = True, False
            if monotonic() - began > _TOO_SHORT_TO_ARCHIVE:
                quiet = watch is not None and watch.is_quiet()
                if not (quiet or self._is_in_place()):
                    return Written.PERHAPS
            if self._fsync:
                disk.sync()
            elif disk.failure is not None:
                failure, disk.failure = disk.failure, None
                raise failure
        except OSError:
            self._retire()  # opening it again will end the torn line
            raise
        return _YES

    def close(self, sync: bool = True) -> None:
        """Close the file, once all that was written is on the disk."""
        self._retire()
        self._close_retired(0, sync)

    def close_with(self, last_writes: Callable[[], None]) -> None:
        """Make last writes that rotate nothing: the code they interrupt may hold that lock."""
        limit, self._max_bytes = self._max_bytes, None
        try:
            # A folder that was removed, such as a temporary one, is not made again for these.
            if self.path.parent.is_dir() and (self.is_open or self.path.is_file()):
                last_writes()
        finally:
            self._max_bytes = limit
            self.close()

    def _opened(self) -> io.FileIO:
        if self.path.is_fifo():  # holding its reading end too would hide that its reader has gone
            return io.FileIO(self.path, "a")
        # logrotate moves a file, creates the next and hands that to its owner. If it finds one
        # there already, it fails and moves that aside.
        while monotonic() < self._grace_ends and not os.access(self.path, os.W_OK):
            time.sleep(0.0002)
        if self._status is not None and not self.path.exists():
            with suppress(FileExistsError):
                os.close(create_like(self.path.resolve(), self._status))
        return io.FileIO(self.path, "a+")

    def _is_in_place(self) -> bool:
        """Return whether the path names the open file, with all that it held. If not, retire it."""
        assert self._status is not None
        self._looks += 1
        if self._looks >= _WATCH_AFTER and self._watch is None:
            self._watch = Watch(self.path)
        if self._watch is not None and not self._watch.is_quiet():
            self._watch.renew()
        if not self._is_at_path():
            status = os.fstat(self._file.fileno())
            if status.st_nlink:  # so it was moved, and that set its ctime
                since = max(0.0, time.time() - status.st_ctime)
                self._grace_ends = monotonic() + _GRACE - since
        elif not self._was_truncated():
            return True
        self._retire()
        return False

    def _was_truncated(self) -> bool:
        """Notice logrotate's `copytruncate`, after which the file needs a start record again."""
        if self._beginning and monotonic() < self._next_look:
            return False
        self._next_look = monotonic() + _LOOK_EVERY
        before, self._beginning = self._beginning, _read(self._file, 0, _BEGINNING)
        return not self._beginning.startswith(before)

    def _is_at_path(self) -> bool:
        try:
            return self._status is not None and os.path.samestat(self._status, self.path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _rotate(self) -> None:
        import fcntl  # not on Windows

        # Of the writers that find the file full, the first to get the lock renames it.
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            if self._is_at_path():
                live, status = self.path.resolve(), os.fstat(self._file.fileno())
                self._parts.rotate(live, status)
                with suppress(FileExistsError):  # at once, for the writers that wait for it
                    os.close(create_like(live, status))
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._retire()

    def _retire(self) -> None:
        """Leave the file, without waiting for the disk unless each write does."""
        if not self.is_open:
            return
        self.is_open = False
        if self._watch is not None:
            self._watch.close()
            self._watch = None
        if self._disk is None:
            self._file.close()
        elif not self._file.closed:  # as it is after a fork
            self._status = os.fstat(self._file.fileno())
            self._disk.retired = True
            self._retired.append(self._disk)
            self._close_retired(0 if self._fsync else _MOST_RETIRED, True)

    def _close_retired(self, keep: int, sync: bool) -> None:
        while len(self._retired) > keep:
            disk = self._retired.popleft()
            try:
                if sync:
                    disk.sync()
            except (OSError, ValueError):
                if not disk.file.closed:  # else the background has just synced and closed it
                    raise
            finally:
                disk.close()
            if sync and disk.failure is not None:
                raise disk.failure

    def __reduce__(self) -> tuple[object, ...]:
        return AppendedFile, (self.path, self._fsync, self._max_bytes, self._parts)


def _read(file: io.FileIO, offset: int, size: int) -> bytes:
    file.seek(max(0, offset))
    return file.read(size)
