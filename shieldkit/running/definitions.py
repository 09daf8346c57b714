"""Telling whether two constraints are the same one, so that a state fits both.

A definition is a class with the settings that its constructor takes, wherever it keeps those as
attributes of the same name. A rule in words is its syntax. What a function reads from outside is
no part of it, and neither are parameters.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Real
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.rules.words.rule import Rule

_DEEPEST, _MOST_VALUES = 8, 200_000


def definition(constraint: Any, portable: bool) -> str:
    """Return a digest. A `portable` one leaves out byte code, which changes with Python."""
    digest = hashlib.sha256()
    for _, piece in zip(range(_MOST_VALUES), _pieces(constraint, portable, _DEEPEST), strict=False):
        digest.update(piece if isinstance(piece, bytes) else ascii(piece).encode())
    return digest.hexdigest()


def basis_of(constraint: BoundConstraint, portable: bool) -> str | None:
    """Return the digest of a constraint's `basis`, if it has one."""
    basis = constraint.form.call(None, constraint.source.basis)
    return None if basis is None else definition(basis, portable)


def _pieces(value: Any, portable: bool, depth: int) -> Iterator[Any]:
    parts: Any = ()
    if value is None or isinstance(value, str | bytes):
        yield value
    elif isinstance(value, Real | np.bool_):
        yield value if isinstance(value, int) and abs(value) > 2**53 else float(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        yield from (value.shape, value.astype("<f8").tobytes())
    elif isinstance(value, Rule):
        yield [source and ast.dump(source.tree) for source in value._sources()]
    elif isinstance(value, Set):
        yield sorted(ascii([*_pieces(item, portable, depth - 1)]) for item in value)
    elif isinstance(value, list | tuple | Mapping):
        yield len(value)
        parts = value.items() if isinstance(value, Mapping) else value
    else:
        yield getattr(value, "__name__", None) if callable(value) else None
        yield type(value).__name__
        parts = _parts(value, portable)
    for part in parts if depth > 0 else ():
        yield from _pieces(part, portable, depth - 1)


def _parts(value: Any, portable: bool) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        return [] if portable else [value.__code__, value.__defaults__, _captured(value)]
    settings = _settings(type(value)) - {"name", "env"}  # type: ignore[arg-type]
    own = getattr(value, "__dict__", {})
    return [(key, own[key]) for key in sorted(own, key=str) if str(key).lstrip("_") in settings]


def _captured(function: FunctionType) -> list[Any]:
    """Return the numbers in a closure, by which two results of one factory differ."""
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            if isinstance(cell.cell_contents, Real | str | np.ndarray):
                found.append(cell.cell_contents)
    return found


@lru_cache(256)
def _settings(kind: type) -> frozenset[str]:
    names = set(getattr(kind, "_SETTINGS", ()))
    for base in kind.__mro__:
        if isinstance(constructor := vars(base).get("__init__"), FunctionType):
            names.update(inspect.signature(constructor).parameters)
    return frozenset(names)
