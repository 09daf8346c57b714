"""Registers `shieldkit train` and the loader of saved agents. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shieldkit import hookimpl
from shieldkit_policies.catalogue import load_agent


@hookimpl
def shieldkit_commands() -> dict[str, str]:
    return {"train": "shieldkit_policies.cli:train"}


@hookimpl
def shieldkit_policy_loaders() -> list[Callable[[Path], Callable[[Any], Any]]]:
    return [load_agent]
