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
    """Where a shield logs, and how much. A config's `[audit]` table has the same options.

    Attributes:
        to: A file's path, a `logging.Logger`, or a structlog logger. A file is appended to. In a
            config this option is called `path`.
        every_step: Log the proposals that pass too, which a complete replay needs.
        fsync: Wait for the disk before each release, so that a power cut loses nothing.
        max_bytes: The size at which `audit.jsonl` becomes `audit.part-000001.jsonl`, and so on.
            Each part can be read alone, and none is ever deleted. You may archive the parts, since
            a hidden file beside the log keeps their last number. A config also takes `"100 MB"`.
            It does not work on Windows.
        large: What to do with an observation's large arrays. `"pack"` compresses them without loss.
            `"list"` writes them out like any other. `"digest"` keeps only a SHA-256, so those steps
            cannot be replayed.
        max_elements: An array with more elements than this is large.
        details: Ask the constraints to say in words why they blocked a proposal. That takes as long
            as their `explain` does.
        key_file: A file that holds a key of 16 bytes or more, with which each record is signed.
            The key itself is in no log, config or pickle.
        key_env: The name of an environment variable that holds the key, in place of `key_file`.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> from shieldkit import audit
        >>> rule = sk.allow(lambda level, action: action == 0, name="idle")
        >>> log = sk.Audit("audit.jsonl", every_step=True)
        >>> with sk.Shield(Discrete(5), Discrete(2), [rule], audit=log) as shield:
        ...     actions = [shield.filter(3, proposal).action for proposal in (0, 1, 1, 0)]
        >>> audit.summary("audit.jsonl").rate
        0.5
        >>> audit.verify("audit.jsonl").status
        'intact'
        >>> audit.replay("audit.jsonl", [sk.allow(lambda level, action: True)]).newly_allowed
        2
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
