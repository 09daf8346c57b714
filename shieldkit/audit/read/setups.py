"""How a logged run was set up, as far as its start record tells."""

from __future__ import annotations

import re
from typing import Any

from shieldkit.audit.encoding import Record
from shieldkit.audit.read.log import Log, Progress
from shieldkit.audit.read.naming import RULE_CLASSES
from shieldkit.audit.read.phrases import brief, exact, mapping
from shieldkit.audit.read.sources import Source
from shieldkit.errors import AuditError

_NOT_FINITE = {"Infinity": "inf", "-Infinity": "-inf", "NaN": "nan"}


def logged_config(log: Source, *, run: str = "last", progress: Progress | None = None) -> str:
    """Return the config that a run was built from, as TOML to edit and to give to `replay`.

    It lacks the config's secrets, and any keywords that were given beside the config.

    Args:
        log: Files, folders or gzip files.
        run: The start of a run's id, or `"last"`.
        progress: Called now and then with the fraction that has been read.
    """
    records = Log(log, run, progress)
    start = next((record for record in records if record["event"] == "start"), None)
    if start is None:
        raise AuditError(f"{records} has no readable start record for run {run!r}")
    config = _config(start)
    if not config:
        listed = "; ".join(f"{name} ({text})" for name, text in described(start).items())
        raise AuditError(
            f"run {start['run']} was built in Python, so the log holds no config; write one, or "
            f"give shieldkit.audit.replay the constraints. They were: {listed or 'none'}"
        )
    tables = _tables(config)
    lines = [
        f"# The config of run {_toml(start['run'])}. It may name code: read it before you use it.",
        *_pairs({k: v for k, v in config.items() if k != "constraints" or not tables}),
    ]
    for table in tables:
        lines += ["", "[[constraints]]", *_pairs(table)]
    return "\n".join(lines) + "\n"


def described(start: Record) -> dict[str, str]:
    """Return what each of a run's constraints was, by name: its type or class, and its settings."""
    constraints, tables = start["config"]["constraints"], _tables(_config(start))
    if len(tables) != len(constraints):
        tables = list(map(_as_table, constraints))
    texts = {}
    for constraint, table in zip(constraints, tables, strict=True):
        options = [f"{k} = {exact(v)}" for k, v in table.items() if k not in ("type", "name")]
        texts[constraint["name"]] = ", ".join([brief(table.get("type")), *options])
    return texts


def _as_table(entry: Record) -> dict[str, Any]:
    """Describe a constraint that was built in Python as a config would."""
    kind = "rule" if entry.get("class") in RULE_CLASSES else entry.get("class")
    soft = {"soft": True} if entry.get("soft") else {}
    return {"type": kind, **mapping(entry.get("settings")), **soft}


def _config(start: Record) -> dict[str, Any]:
    metadata = mapping(start.get("metadata"))
    return mapping(metadata.get("config")) if "config_file" in metadata else {}


def _tables(config: dict[str, Any]) -> list[dict[str, Any]]:
    given = config.get("constraints", [])
    listed = given if isinstance(given, list) else [given]
    return [table if isinstance(table, dict) else {"type": table} for table in listed]


def _pairs(table: dict[str, Any]) -> list[str]:
    return [
        f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else _quoted(key)} = "
        + (_quoted(value) if key == "name" and isinstance(value, str) else _toml(value))
        for key, value in table.items()
        if value is not None
    ]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, int | float):
        return str(value).lower()
    return _NOT_FINITE.get(value) or _quoted(str(value))


def _quoted(text: str) -> str:
    """Return a TOML string that a terminal shows as plain text too."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'
