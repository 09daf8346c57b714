"""The audit log: its options, and the tools that read it."""

from typing import TYPE_CHECKING

from shieldkit.audit.options import Audit
from shieldkit.lazy import lazy_names

if TYPE_CHECKING:
    from shieldkit.audit.page.document import report
    from shieldkit.audit.read.breaks import Break
    from shieldkit.audit.read.changes import Change, Replay
    from shieldkit.audit.read.explanation import Explanation, explain
    from shieldkit.audit.read.log import Damage, Log, schema
    from shieldkit.audit.read.replay import replay
    from shieldkit.audit.read.setups import logged_config
    from shieldkit.audit.read.summary import Summary, summary
    from shieldkit.audit.read.verification import Verification
    from shieldkit.audit.read.verify import verify

# Loaded on first use: `import shieldkit` comes through here.
_LAZY = {
    "Break": "read.breaks",
    "Change": "read.changes",
    "Damage": "read.log",
    "Explanation": "read.explanation",
    "Log": "read.log",
    "Replay": "read.changes",
    "Summary": "read.summary",
    "Verification": "read.verification",
    "explain": "read.explanation",
    "logged_config": "read.setups",
    "replay": "read.replay",
    "report": "page.document",
    "schema": "read.log",
    "summary": "read.summary",
    "verify": "read.verify",
}

__all__ = [
    "Audit",
    "Break",
    "Change",
    "Damage",
    "Explanation",
    "Log",
    "Replay",
    "Summary",
    "Verification",
    "explain",
    "logged_config",
    "replay",
    "report",
    "schema",
    "summary",
    "verify",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _LAZY)
