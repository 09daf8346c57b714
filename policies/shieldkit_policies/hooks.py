"""Registers `shieldkit train` and the loader of saved agents. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shieldkit import hookimpl


@hookimpl
def shieldkit_commands() -> dict[str, str]:
    return {"train": "shieldkit_policies.cli:train"}


@hookimpl
def shieldkit_policy_loaders() -> list[Callable[[Path], Callable[[Any], Any]]]:
    return [_load_agent]


def _load_agent(path: Path) -> Callable[[Any], Any]:
    from shieldkit_policies.catalogue import load_agent

    return load_agent(path)
