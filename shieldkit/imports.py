"""Resolving `module:attribute` names that users type in configs and on the command line."""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from shieldkit.errors import ConfigError, suggest


def import_callable(reference: str, folder: Path) -> Any:
    """Return the callable named `module:attribute`. A module in `folder` is tried first."""
    module_name, colon, path = (part.strip() for part in reference.partition(":"))
    if not (module_name and colon and path):
        raise ConfigError(f"{reference!r} must have the form 'module:attribute'")
    if module_name.endswith(".py"):
        raise ConfigError(f"{reference!r} names a file; write the module's name, without '.py'")
    try:
        value: Any = _import(module_name, folder)
    except Exception as error:
        raise ConfigError(
            f"cannot import {module_name!r}: {type(error).__name__}: {error}"
        ) from error
    for attribute in path.split("."):
        if not hasattr(value, attribute):
            public = [name for name in dir(value) if not name.startswith("_")]
            raise ConfigError(f"{reference!r} does not exist; {suggest(attribute, public)}")
        value = getattr(value, attribute)
    if not callable(value):
        raise ConfigError(f"{reference!r} is not callable")
    return value


def _import(name: str, folder: Path) -> ModuleType:
    top, dot, rest = name.partition(".")
    importlib.invalidate_caches()
    local = importlib.machinery.PathFinder.find_spec(top, [str(folder)])
    sys.path.append(str(folder))  # for the modules that it imports in turn
    try:
        if local is None or local.origin is None or _is_usual(top, local.origin):
            return importlib.import_module(name)
        # Two configs may each have a `rules.py` beside them, and must not get each other's.
        alias = f"{top}_{hashlib.sha256(local.origin.encode()).hexdigest()[:12]}"
        if alias not in sys.modules:
            _execute(alias, local.origin)
        return importlib.import_module(alias + dot + rest)
    finally:
        sys.path.reverse()
        sys.path.remove(str(folder))
        sys.path.reverse()


def _is_usual(name: str, origin: str) -> bool:
    """Return whether a plain `import name` in the user's program gives this very file."""
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None)
    else:
        spec = importlib.machinery.PathFinder.find_spec(name, sys.path[:-1])
        found = spec and spec.origin
    return bool(found) and Path(str(found)).resolve() == Path(origin).resolve()


def _execute(alias: str, origin: str) -> None:
    import cloudpickle

    spec = importlib.util.spec_from_file_location(alias, origin)
    assert spec is not None and spec.loader is not None
    module = sys.modules[alias] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[alias]
        raise
    cloudpickle.register_pickle_by_value(module)  # no other process could import the alias
