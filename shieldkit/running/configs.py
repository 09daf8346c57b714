"""Reading a config as an update: what it may change in a running shield, and what it may not."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shieldkit.audit.encoding import plain
from shieldkit.audit.options import Audit
from shieldkit.audit.redaction import redacted
from shieldkit.config.shield_config import as_config
from shieldkit.constraint import Context
from shieldkit.errors import ConfigError
from shieldkit.running.setup import Setup
from shieldkit.spaces.names import Names

_COMPONENTS = ("projector", "scorers", "fallback")
_CHANGEABLE = frozenset({"format", "constraints", "parameters", *_COMPONENTS})
_NAMING = ("observation_names", "action_names", "step_seconds", "initial")


def configured(
    config: Any, old: Setup, spaces: Context, env: Any, fixed: Mapping[str, Any]
) -> tuple[Setup, Any]:
    """Return the setup that a config describes, and its parameters.

    A key that reads as in the shield's last config changes nothing, so a keyword that was given
    beside that config still wins. `fixed` holds the shield's options that no update can change.
    """
    loaded = as_config(config)
    loaded.require_current_code()
    options = loaded.options(env, {})
    was = old.metadata.get("config", {}) if "config_file" in old.metadata else {}
    source = redacted(plain(options["metadata"]))
    now = source["config"]
    edited = {key for key in was.keys() | now.keys() if was.get(key) != now.get(key)}
    for key in sorted(edited - _CHANGEABLE):
        if not _agrees(key, options, spaces, fixed):
            raise ConfigError(
                f"update: the config changes {key!r}, which is fixed while a shield runs; save its "
                "state, build a new one and load the state"
            )
    components = {key: options[key] for key in _COMPONENTS if key in edited}
    metadata = {**old.metadata, **source}
    new = replace(old, constraints=tuple(options["constraints"]), metadata=metadata, **components)
    return new, options["parameters"]


def _agrees(
    key: str, options: Mapping[str, Any], spaces: Context, fixed: Mapping[str, Any]
) -> bool:
    """Return whether a config only says what is so already."""
    if key == "audit":
        return bool(_located(options[key]) == _located(fixed[key]))
    if key in _NAMING:
        ours, sides = spaces.names, (spaces.observations.space, spaces.actions.space)
        said = Names(*sides, **ours.options() | {key: options[key]}).options()
        return repr(said[key]) == repr(ours.options()[key])
    return key in fixed and bool(options[key] == fixed[key])


def _located(audit: Audit | None) -> Any:
    if audit is None or not isinstance(audit.to, str | os.PathLike):
        return audit
    return replace(audit, to=Path(audit.to).expanduser().resolve())
