"""The audit log: its options, and the tools that read it."""

from typing import TYPE_CHECKING

from shieldkit.audit.options import Audit
from shieldkit.lazy import lazy_names

if TYPE_CHECKING:
    from shieldkit.audit.page.document import report
    from shieldkit.audit.read.changes import Change, Replay
    from shieldkit.audit.read.explanation import Explanation, explain
    from shieldkit.audit.read.log import Damage, Log, schema
    from shieldkit.audit.read.replay import replay
    from shieldkit.audit.read.setups import logged_config
    from shieldkit.audit.read.summary import Summary, summary

# Loaded on first use: `import shieldkit` comes through here.
_LAZY = {
    "Change": "read.changes",
    "Damage": "read.log",
    "Explanation": "read.explanation",
    "Log": "read.log",
    "Replay": "read.changes",
    "Summary": "read.summary",
    "explain": "read.explanation",
    "logged_config": "read.setups",
    "replay": "read.replay",
    "report": "page.document",
    "schema": "read.log",
    "summary": "read.summary",
}

__all__ = [
    "Audit",
    "Change",
    "Damage",
    "Explanation",
    "Log",
    "Replay",
    "Summary",
    "explain",
    "logged_config",
    "replay",
    "report",
    "schema",
    "summary",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _LAZY)
