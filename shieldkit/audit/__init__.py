"""The audit log: its options, and the tools that read it."""

from typing import TYPE_CHECKING

from shieldkit.audit.options import Audit
from shieldkit.lazy import lazy_names

if TYPE_CHECKING:
    from shieldkit.audit.changes import Change, Replay
    from shieldkit.audit.explaining import Explanation, explain
    from shieldkit.audit.page.rendering import report
    from shieldkit.audit.reading import Damage, Log, schema
    from shieldkit.audit.replaying import replay
    from shieldkit.audit.setups import logged_config
    from shieldkit.audit.summarizing import Summary, summary

# Loaded on first use: `import shieldkit` comes through here.
_LAZY = {
    "Change": "changes",
    "Damage": "reading",
    "Explanation": "explaining",
    "Log": "reading",
    "Replay": "changes",
    "Summary": "summarizing",
    "explain": "explaining",
    "logged_config": "setups",
    "replay": "replaying",
    "report": "page.rendering",
    "schema": "reading",
    "summary": "summarizing",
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
