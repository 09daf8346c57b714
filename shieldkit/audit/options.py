"""Where a shield logs, and how much."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Audit:
    """Options for the audit log.

    Attributes:
        to: A file's path, a `logging.Logger`, or a structlog logger.
        every_step: Log the proposals that pass too.
    """

    to: Any
    every_step: bool = False
