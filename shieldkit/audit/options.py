"""Where a shield logs, and how much."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from shieldkit.errors import ConfigError, suggest
from shieldkit.spaces.numbers import show

Large = Literal["pack", "digest", "list"]


@dataclass(frozen=True)
class Audit:
    """Options for the audit log.

    Attributes:
        to: A file's path, a `logging.Logger`, or a structlog logger.
        every_step: Log the proposals that pass too, which a complete replay needs.
        fsync: Wait for the disk, and not only for the operating system, before each release.
        max_bytes: Once the file is this large, give it a number and begin a new one.
        large: What to do with an observation's arrays of more than `max_elements`: `"pack"`
            compresses them without loss, `"digest"` keeps only a SHA-256, and `"list"` writes
            them out like any other.
        max_elements: The size above which an array is large.
        details: Ask the constraints that can to say in words why they blocked a proposal. That
            takes as long as their `explain` does.
        key_file, key_env: The file, or the environment variable, that holds a key to sign each
            record with. The key itself is never given, so that no copy of the options holds it.
    """

    to: Any
    every_step: bool = False
    fsync: bool = False
    max_bytes: int | None = None
    large: Large = "pack"
    max_elements: int = 1024
    details: bool = True
    key_file: str | os.PathLike[str] | None = field(default=None, repr=False)
    key_env: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("every_step", "fsync", "details"):
            if not isinstance(getattr(self, name), bool):
                raise self._wrong(name, "True or False")
        if self.max_bytes is not None and (type(self.max_bytes) is not int or self.max_bytes < 1):
            raise self._wrong("max_bytes", "a whole number of bytes, 1 or more")
        if type(self.max_elements) is not int or self.max_elements < 1:
            raise self._wrong("max_elements", "a whole number, 1 or more")
        if self.large not in get_args(Large):
            hint = suggest(str(self.large), get_args(Large))
            raise ConfigError(f"audit: unknown large={show(self.large)}; {hint}")
        if (self.fsync or self.max_bytes) and not isinstance(self.to, str | os.PathLike):
            raise self._wrong("to", "a path, for fsync and max_bytes to apply")

    def _wrong(self, name: str, expected: str) -> ConfigError:
        received = show(getattr(self, name))
        return ConfigError(f"audit: {name} must be {expected}; received {received}")
