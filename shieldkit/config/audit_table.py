"""The `[audit]` table of a config."""

from __future__ import annotations

from typing import Annotated

from pydantic import ByteSize, Field

from shieldkit.audit.options import Audit, Large
from shieldkit.config.options import Config, ConfigPath


class AuditConfig(Config):
    """The fields of `Audit`. `max_bytes` may carry a unit, as in `"100 MB"`."""

    path: ConfigPath
    every_step: bool = Audit.every_step
    fsync: bool = Audit.fsync
    max_bytes: Annotated[ByteSize, Field(ge=1)] | None = None
    large: Large = Audit.large
    max_elements: int = Field(Audit.max_elements, ge=1)
    details: bool = Audit.details
    key_file: ConfigPath | None = None
    key_env: str | None = None

    def build(self) -> Audit:
        options = self.model_dump(exclude={"path", "max_bytes"})
        return Audit(self.path, max_bytes=self.max_bytes and int(self.max_bytes), **options)
