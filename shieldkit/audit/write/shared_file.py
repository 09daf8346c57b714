"""A file that several processes append whole lines to, with no lock on the way of a write.

The operating system keeps appending writes apart. What it cannot prevent is a write that stops
short, when its process is killed or the disk fills; the next line would then run on from the torn
one. So each writer looks at where its write landed, and repeats a line that met that fate.
"""

from __future__ import annotations

import io
import os
import stat
from pathlib import Path
from time import monotonic

from shieldkit.audit.rotation import next_name

# How often to look whether the path still names the open file, in seconds.
_LOOK_EVERY = 1.0


class AppendedFile:
    """Hands lines to the operating system, unbuffered. Call `prepare` before each `write`."""

    def __init__(self, path: Path, fsync: bool, max_bytes: int | None) -> None:
        self.path = path
        self._fsync = fsync
        self._max_bytes = max_bytes
        self._file: io.FileIO | None = None
        self._regular = True  # as opposed to a pipe or a terminal
        self._end = 0  # where this writer's last line ended
        self._next_look = 0.0

    def prepare(self) -> bool:
        """Have the right file open. Return True if it is one that had to be opened."""
        file = self._file
        if file is not None and self._regular:
            if self._max_bytes and file.seek(0, os.SEEK_END) >= self._max_bytes:
                self._rotate(file)
            elif monotonic() > self._next_look:
                self._next_look = monotonic() + _LOOK_EVERY
                if not self._at_path(file):  # it was moved or deleted
                    self.close()
        if self._file is not None:
            return False
        self.open()
        return True

    def write(self, lines: bytes | bytearray) -> None:
        file = self._file
        assert file is not None
        try:
            while True:
                if file.write(lines) != len(lines):
                    raise OSError("the disk is full, or the file has reached its size limit")
                if not self._regular:
                    return
                expected, self._end = self._end, file.tell()
                start = self._end - len(lines)
                if start == expected or _begins_line(file, start):
                    break
                lines = lines[: lines.index(b"\n") + 1]
            if self._fsync:
                os.fsync(file.fileno())
        except OSError:
            self.close()  # opening it again will end the torn line
            raise

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Holding a pipe's reading end too would hide that its reader has gone.
        file = io.FileIO(self.path, "a" if self.path.is_fifo() else "a+")
        try:
            status = os.fstat(file.fileno())
            self._regular = stat.S_ISREG(status.st_mode)
            if self._regular and not _begins_line(file, status.st_size):
                file.write(b"\n")
            if self._regular and self._fsync and os.name == "posix":
                _sync_folder(self.path.parent)
        except OSError:
            file.close()
            raise
        self._file, self._end, self._next_look = file, 0, monotonic() + _LOOK_EVERY

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _rotate(self, file: io.FileIO) -> None:
        import fcntl  # not on Windows

        # Of the writers that find the file full, the first to get the lock renames it.
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            if self._at_path(file):
                live = self.path.resolve()
                live.rename(next_name(live))
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
            self.close()

    def _at_path(self, file: io.FileIO) -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), self.path.stat())
        except FileNotFoundError:
            return False

    def __reduce__(self) -> tuple[object, ...]:
        return AppendedFile, (self.path, self._fsync, self._max_bytes)


def _begins_line(file: io.FileIO, offset: int) -> bool:
    if offset <= 0:
        return True
    file.seek(offset - 1)
    return file.read(1) == b"\n"


def _sync_folder(folder: Path) -> None:
    """A new file outlives a power cut only if its folder's entry for it does."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
