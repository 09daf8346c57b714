"""Registers the core's commands through the public hook."""

from __future__ import annotations

from shieldkit.config.hookspecs import hookimpl


@hookimpl
def shieldkit_commands() -> dict[str, str]:
    names = ("demo", "run", "check", "plugins", "record", "export", "audit")
    return {name: f"shieldkit.cli.{name}:{name}" for name in names}
