"""Package attributes that load on first use, so that importing a package stays quick."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_names(
    package: str, homes: Mapping[str, str], hint: str = ""
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`.

    Args:
        homes: The submodule that defines each name. One that is its own home is that submodule.
        hint: Added to the error for an unknown name that looks like a class's.
    """

    def load(name: str) -> Any:
        if name not in homes:
            advice = f"; {hint}" if hint and name[:1].isupper() else ""
            raise AttributeError(f"module {package!r} has no attribute {name!r}{advice}")
        module = import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return load, lambda: sorted({*vars(sys.modules[package]), *homes})
