"""The `[audit]` table of a config."""

from __future__ import annotations

from shieldkit.audit.options import Audit
from shieldkit.options import Config, ConfigPath


class AuditConfig(Config):
    path: ConfigPath
    every_step: bool = False

    def build(self) -> Audit:
        return Audit(self.path, self.every_step)
