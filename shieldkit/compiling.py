"""The one way to compile with numba, and the one module that knows numba's internals.

numba's own disk cache raises when no folder is writable or a file is truncated, runs damaged
machine code unchecked, and misses edits to functions that are called from another file. It has no
public hook for any of these, so pyproject.toml bounds numba to the versions that are tested.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import pickle
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numba
from numba.core import caching, codegen, compiler, serialize
from numba.extending import is_jitted

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def njit(function: Function, /, **options: Any) -> Function: ...
@overload
def njit(signatures: Sequence[Any] = (), /, **options: Any) -> Callable[[Function], Function]: ...
def njit(target: Any = (), /, **options: Any) -> Any:
    """Compile a function, as `@njit`, `@njit(**options)` or `@njit([signatures], **options)`.

    The machine code is kept on disk unless `cache=False`. Where it cannot be written, or is found
    damaged, the function is compiled in memory. With a list of signatures, it is compiled at once
    and accepts no others. The remaining options are those of `numba.njit`.
    """
    if callable(target):
        return _compile(target, (), **options)
    return functools.partial(_compile, signatures=target, **options)


def _compile(function: Any, signatures: Sequence[Any], cache: bool = True, **options: Any) -> Any:
    dispatcher = numba.njit(**options)(function)
    if dispatcher is function:  # NUMBA_DISABLE_JIT is set.
        return function
    if cache:
        with contextlib.suppress(RuntimeError, OSError):  # No folder is writable.
            dispatcher._cache = _Cache(function)
    for signature in signatures:
        dispatcher.compile(signature)
    if signatures:
        dispatcher.disable_compile()
    return dispatcher


class _ForLinking(codegen.JITCodeLibrary):
    """A subroutine's code, which is optimised and emitted only as a part of its callers.

    numba would do both for it alone as well, and again at every level of calls above it.
    """

    codegen = property(lambda self: types.SimpleNamespace(set_env=lambda *_: None))

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Subroutines(compiler.Compiler):
    def compile_extra(self, func: Any) -> Any:
        self.state.library = _ForLinking(self.state.targetctx.codegen(), func.__name__)
        return super().compile_extra(func)


# For tight loops that make no arrays, and divide by zero as NumPy does. `_nrt=False` drops the
# arrays' reference counts, which would make a batch of shielded warehouses 1.8 times as slow.
_LEAN: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INNER: dict[str, Any] = _LEAN | {
    "cache": False,
    "no_cpython_wrapper": True,
    "pipeline_class": _Subroutines,
}


def entry_point(function: Function) -> Function:
    """Compile a function that makes no arrays, for Python to call."""
    return njit(function, **_LEAN)


def subroutine(function: Function) -> Function:
    """Compile a function that makes no arrays, and that only compiled code calls."""
    return njit(function, **_INNER)


def inlined(function: Function) -> Function:
    """Compile a subroutine that is copied into its callers."""
    return njit(function, forceinline=True, **_INNER)


def spliced(function: Function) -> Function:
    """Merge a subroutine into its one caller first, which spares LLVM a level to optimise."""
    return njit(function, inline="always", **_INNER)


def _source_folders(function: Any, found: set[Path]) -> set[Path]:
    """Return the folders of a function and of every compiled function that its module imports."""
    if (path := Path(inspect.getfile(function))) not in found:
        found.add(path)
        for value in list(function.__globals__.values()):
            if is_jitted(value):
                _source_folders(value.py_func, found)
    return {path.parent for path in found}


@functools.cache
def _digest_of_sources(folder: Path) -> bytes:
    paths = [Path(__file__), *sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


class _Cache(caching.FunctionCache):
    """numba's cache of one function, kept in `_CheckedFiles`."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        sources = sorted(map(_digest_of_sources, _source_folders(function, set())))
        stamp = sources, self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, sig: Any, data: Any) -> None:
        # The function is compiled by now, so a full disk or a damaged index only costs time later.
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


class _CheckedFiles(caching.IndexDataCacheFile):
    """Cache entries that carry a checksum and say what they were compiled from."""

    def save(self, key: Any, data: Any) -> None:
        entry = serialize.dumps((numba.__version__, self._source_stamp, key, data))
        super().save(key, (hashlib.sha256(entry).digest(), entry))

    def load(self, key: Any) -> Any:
        try:
            stored = super().load(key)
            if stored is not None and hashlib.sha256(stored[1]).digest() == stored[0]:
                # The index is written apart from the entries, so it may point to a stale one.
                *origin, data = pickle.loads(stored[1])
                if origin == [numba.__version__, self._source_stamp, key]:
                    return data
        except Exception:  # Unpickling damaged bytes can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
        return None
