"""Resolving `module:attribute` names that users type in configs and on the command line."""

from __future__ import annotations

import importlib.machinery
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from shieldkit.errors import ConfigError, suggest

_PRIVATE: dict[Path, dict[str, ModuleType]] = {}  # each folder's own modules
_SHARED = {*sys.stdlib_module_names, "__main__", "shieldkit"}
# Each named module's spec, which a reload replaces, and its file's content when it was first named.
_SOURCES: WeakKeyDictionary[ModuleType, tuple[object, bytes | None]] = WeakKeyDictionary()


def import_callable(reference: str, folder: Path) -> Any:
    """As `import_object`, for something that will be called."""
    value = import_object(reference, folder)
    if not callable(value):
        raise ConfigError(f"{reference!r} is not callable")
    return value


def import_object(reference: str, folder: Path) -> Any:
    """Return what `module:attribute` names. A module in `folder` is tried first."""
    module_name, colon, path = (part.strip() for part in reference.partition(":"))
    if module_name.partition(" ")[0] == "lambda":
        raise ConfigError(f"{reference!r} is code; put it in a module, and write 'module:function'")
    if not (module_name and colon and path):
        raise ConfigError(f"{reference!r} must have the form 'module:attribute'")
    if module_name.endswith(".py"):
        raise ConfigError(f"{reference!r} names a file; write the module's name, without '.py'")
    try:
        value: Any = _import(module_name, folder)
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == module_name:
            why = f"it is neither in {folder} nor installed"
        raise ConfigError(f"cannot import {module_name!r}: {why}") from error
    if isinstance(value, ModuleType) and _SOURCES.get(value, [()])[0] is not value.__spec__:
        _SOURCES[value] = value.__spec__, _source(value)
    for attribute in path.split("."):
        if not hasattr(value, attribute):
            public = [name for name in dir(value) if not name.startswith("_")]
            raise ConfigError(f"{reference!r} does not exist; {suggest(attribute, public)}")
        value = getattr(value, attribute)
    return value


def edited_modules(folder: Path) -> Iterator[ModuleType]:
    """Yield the modules named from `folder` that no longer run the code that is in their files."""
    known = sys.modules | _PRIVATE.get(folder.resolve(), {})
    for module, (_, source) in list(_SOURCES.items()):
        if known.get(module.__name__) is module and _source(module) not in (source, None):
            yield module


def _source(module: ModuleType) -> bytes | None:
    with suppress(OSError):
        if (file := getattr(module, "__file__", None)) and file.endswith(".py"):
            return Path(file).read_bytes()
    return None


def _import(name: str, folder: Path) -> ModuleType:
    """Import as a script in `folder` would, but keep that folder's modules to itself.

    Two configs may each have a `rules.py` beside them, and must not get each other's. Modules that
    the program could import by itself stay shared with it.
    """
    importlib.invalidate_caches()
    folder = folder.resolve()
    own = {
        found.name for found in pkgutil.iter_modules([str(folder)]) if _is_own(found.name, folder)
    }

    def taken_out() -> dict[str, ModuleType]:
        names = [each for each in list(sys.modules) if each.partition(".")[0] in own]
        return {each: sys.modules.pop(each) for each in names}

    hidden, path = taken_out(), list(sys.path)
    sys.modules.update(_PRIVATE.get(folder, {}))
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path[:] = path
        _PRIVATE[folder] = taken_out()  # cloudpickle sends what it cannot import by value
        sys.modules.update(hidden)


def _is_own(name: str, folder: Path) -> bool:
    """Return whether the program's own `import name` would not give the module in `folder`."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
        # A library that is in use must never be loaded a second time.
        if origin is None or Path(origin).is_relative_to(sys.prefix) or name in _SHARED:
            return False
    else:
        spec = importlib.machinery.PathFinder.find_spec(name)
        origin = spec and spec.origin
    local = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    return not (origin and local and Path(origin).resolve() == Path(str(local.origin)).resolve())
