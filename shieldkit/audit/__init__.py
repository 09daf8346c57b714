"""The audit log."""

from shieldkit.audit.options import Audit

__all__ = ["Audit"]
