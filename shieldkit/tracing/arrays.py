"""An array of symbols that passes for a NumPy array.

It holds the number of each element's register in a real array, so NumPy itself does the indexing,
views and broadcasting. Every number is a float64 on the tape, and `dtype` says what it stands for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from shieldkit.graphs import machine
from shieldkit.spaces.trees import Array
from shieldkit.tracing.elementwise import NEVER_ROUNDED, ON_BOOLS, ROUNDED_ONCE, UFUNCS, WHOLE
from shieldkit.tracing.recorder import Recorder

#: `rule(recorder, *arguments, **options)` for each NumPy function. Other modules fill them.
COMPUTING: dict[Any, Callable[..., Any]] = {}
#: Those that only move elements. Their results may be views, so they apply to constants too.
ARRANGING: dict[Any, Callable[..., Any]] = {}

_EXACT = {np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)}
_ARRANGING_METHODS = {
    *("reshape", "ravel", "flatten", "transpose", "swapaxes", "squeeze", "copy", "repeat"),
    *("diagonal", "T", "mT"),
}
_METHODS = {
    *("sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin", "clip"),
    *("dot", "cumsum", "cumprod", "round", "trace", "take"),
}


class Traced(NDArrayOperatorsMixin):
    """Whatever it cannot reproduce, it refuses.

    Attributes:
        python: Whether it stands for one of Python's own numbers, which takes the dtype of the
            array that it meets. None if that depends on the values.
    """

    python: bool | None = False

    def __init__(self, recorder: Recorder, registers: Any, dtype: Any = np.float64) -> None:
        self.recorder, self.registers = recorder, np.asarray(registers, np.int64)
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    shape = property(lambda self: self.registers.shape)
    ndim = property(lambda self: self.registers.ndim)
    size = property(lambda self: self.registers.size)

    def like(self, registers: Any) -> Traced:
        return Traced(self.recorder, registers, self.dtype)

    def known(self) -> Array | None:
        """Return the values, read-only, if all of them are constants."""
        constants = self.recorder.assembler.constants
        try:
            values = [constants[register] for register in self.registers.ravel().tolist()]
        except KeyError:
            return None
        array = np.array(values).astype(self.dtype).reshape(self.shape)
        array.flags.writeable = False
        return array

    def astype(self, dtype: Any, *, copy: bool = True, order: str = "K") -> Any:
        recorder, dtype, registers = self.recorder, np.dtype(dtype), self.registers
        if dtype == self.dtype:
            return self.like(registers.copy()) if copy else self
        if (known := self.known()) is not None:
            return lifted(recorder, known.astype(dtype))
        if dtype.kind == "b":
            registers = recorder.apply(machine.NE, registers, 0.0)
        elif dtype.kind == "i" and self.dtype.kind == "f":
            return _result(recorder, UFUNCS["trunc"](recorder, registers), dtype)
        elif dtype == np.float32:
            registers = recorder.apply(machine.SINGLE, registers)
        return _result(recorder, registers.copy(), dtype, checked=False)

    def item(self, kind: Any = None) -> Any:
        """Return the one element as a Python number, of this `kind` if one is given."""
        if kind is None:
            kind = {"f": float, "b": bool}.get(self.dtype.kind, int)
        number = self.like(self.registers.item()).astype(kind)
        number.python = True
        return number

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in _ARRANGING_METHODS:
            if not callable(member := getattr(self.registers, name)):
                return self.like(member)
            return lambda *arguments, **options: self.like(member(*arguments, **options))
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in ("tofile", "dump"):
            self.recorder.refuse("it writes a file")
        return getattr(self._needed(f"it uses an array's `{name}`"), name)

    def __len__(self) -> int:
        return len(self.registers)

    def __iter__(self) -> Iterator[Traced]:
        return map(self.like, self.registers)

    def __getitem__(self, key: Any) -> Any:
        parts = [_index(self.recorder, part) for part in (key if type(key) is tuple else (key,))]
        if not (symbolic := [at for at, part in enumerate(parts) if isinstance(part, Traced)]):
            picked = self.like(self.registers[tuple(parts)])
            # A constant's element is a real number, so that it can serve anywhere.
            return picked if picked.ndim or (known := picked.known()) is None else known[()]
        axis = symbolic[0]
        plain = all(
            p is not None and p is not ... and np.asarray(p).dtype != bool for p in parts[:axis]
        )
        if len(symbolic) > 1 or parts[axis].dtype.kind != "i" or not plain:
            self.recorder.refuse("it picks elements by a mask, or by several computed indices")
        return self._looked_up(parts, axis)

    def __setitem__(self, key: Any, value: Any) -> None:
        recorder = self.recorder
        registers = lifted(recorder, value).astype(self.dtype, copy=False).registers
        parts = [_index(recorder, part) for part in (key if type(key) is tuple else (key,))]
        if not any(isinstance(part, Traced) for part in parts):
            self.registers[tuple(parts)] = registers
        elif len(parts) == 1 and parts[0].dtype == bool and not registers.ndim:
            mask = parts[0].registers.reshape(parts[0].shape + (1,) * (self.ndim - parts[0].ndim))
            self.registers[...] = recorder.where(mask, registers, self.registers)
        else:
            recorder.refuse("it assigns to elements that depend on its arguments")

    def __bool__(self) -> bool:
        if (known := self.known()) is not None:
            return bool(known)
        return self.recorder.branch(self.registers.item())

    def __float__(self) -> float:
        return float(self._needed("it needs a plain number, which a symbol cannot give"))

    def __int__(self) -> int:
        return int(self._needed("it needs a plain integer, which a symbol cannot give"))

    def __index__(self) -> int:
        return self._needed("it uses a computed value as an index or a size").__index__()

    def __hash__(self) -> int:
        return hash(self._needed("it uses a computed value as a key").item())

    def __format__(self, specification: str) -> str:
        return format(self._needed("it turns a computed value into text")[()], specification)

    def __str__(self) -> str:
        return format(self)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            self.recorder.refuse("Python's round to some digits cannot be reproduced; use np.round")
        return lifted(self.recorder, np.rint(self)).item(int)

    def __copy__(self, *_: Any) -> Traced:
        return self.like(self.registers.copy())

    __deepcopy__ = __copy__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        known = self._needed("it needs a real NumPy array, which cannot hold symbols")
        return np.array(known, dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        result = call(self.recorder, function, given, options)
        if out is None or (out is given[0] and not out.ndim):  # a scalar's `+=` makes a new one
            # An operator comes this way, and keeps Python's numbers Python's.
            if False not in (pythons := set(map(is_python, given))):
                result = lifted(self.recorder, result).item()
                result.python = None if None in pythons else True
            return result
        if not isinstance(out, Traced) or not np.can_cast(result.dtype, out.dtype, "same_kind"):
            self.recorder.refuse(f"it has {ufunc.__name__} write into an array that cannot hold it")
        out[...] = result
        return out

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        return call(self.recorder, function, given, options)

    def _needed(self, reason: str) -> Array:
        if (known := self.known()) is None:
            self.recorder.refuse(reason)
        return known

    def _looked_up(self, parts: list[Any], axis: int) -> Traced:
        """Index by `parts`, where the one at `axis` holds symbols: choose among its values."""
        recorder, index, length = self.recorder, parts[axis], self.shape[axis]

        def picked(array: Array, positions: Array) -> Any:
            return array[(*parts[:axis], positions, *parts[axis + 1 :])]

        # The index that governs each element of the result is found by the same indexing.
        along = index.registers.reshape(-1, *[1] * (self.ndim - axis - 1))
        spread = np.broadcast_to(along, (*self.shape[:axis], index.size, *self.shape[axis + 1 :]))
        governing = picked(spread, np.arange(index.size).reshape(index.shape))
        recorder.require(((index >= -length) & (index < length)).registers)
        governing = Traced(recorder, governing)
        governing = np.where(governing < 0, governing + length, governing)
        result = picked(self.registers, np.zeros(index.shape, int))
        for position in range(1, length):
            there = picked(self.registers, np.full(index.shape, position))
            result = recorder.where((governing == position).registers, there, result)
        return self.like(result)


def holds_symbols(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_symbols, value))
    return isinstance(value, Traced)


def is_python(value: Any) -> bool | None:
    return value.python if isinstance(value, Traced) else type(value) in (bool, int, float)


def promoted(recorder: Recorder, values: Any) -> list[Traced]:
    """Return the values in the one dtype that NumPy would bring them to."""
    dtype = np.result_type(*_kinds(recorder, values))
    return [lifted(recorder, value).astype(dtype, copy=False) for value in values]


def _kinds(recorder: Recorder, values: Any) -> list[Any]:
    """Return real values of the same types. A Python number has less say than an array."""
    dtypes = [lifted(recorder, value).dtype for value in values]
    if None in map(is_python, values) and np.float32 in dtypes:
        recorder.refuse("it mixes float32 with a number whose type depends on the values")
    return [
        np.ones(1, dtype).item() if is_python(value) else np.ones(1, dtype)
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def lifted(recorder: Recorder, value: Any) -> Traced:
    """Return numbers, symbols or nested lists of both as one `Traced`."""
    if isinstance(value, Traced):
        return value
    if holds_symbols(value):
        parts = [lifted(recorder, part) for part in value]
        dtype = np.result_type(*(part.dtype for part in parts))
        return Traced(recorder, np.stack([part.registers for part in parts]), dtype)
    array = np.asarray(value)
    large = array.dtype.kind in "iu" and array.size and abs(array.astype(float)).max() > WHOLE
    if array.dtype.kind not in "fiub" or array.itemsize > 8 or np.ma.isMaskedArray(value) or large:
        recorder.refuse(f"it computes with values of {array.dtype} that a float64 cannot hold")
    recorder.spend(array.size // 8)
    return Traced(recorder, recorder.constants(array), array.dtype)


def call(recorder: Recorder, function: Any, given: Any, options: dict[str, Any]) -> Any:
    """Apply a NumPy function. Whatever goes wrong is a refusal, which no `except` can hide."""
    name = getattr(function, "__name__", "a function")
    try:
        if function in ARRANGING:
            return ARRANGING[function](recorder, *given, **options)
        try:
            plain = _plain(given), {key: _plain(value) for key, value in options.items()}
        except _Symbolic:
            pass
        else:
            return _wrapped(recorder, function(*plain[0], **plain[1]))
        if function in COMPUTING:
            return COMPUTING[function](recorder, *given, **options)
        if isinstance(function, np.ufunc) and not options:
            return _elementwise(recorder, function, given)
        if isinstance(owner := getattr(function, "__self__", None), np.ufunc) and name in COMPUTING:
            return COMPUTING[name](recorder, owner, *given, **options)
        why = ""
    except Exception as error:
        why = f" as it is called here: {error}"
    return recorder.refuse(f"NumPy's {name} cannot be traced{why}")


def _elementwise(recorder: Recorder, ufunc: np.ufunc, given: Any) -> Traced:
    operands, kinds = [lifted(recorder, each) for each in given], _kinds(recorder, given)
    dtype, name = ufunc(*kinds).dtype, ufunc.__name__
    if recorder.narrow and np.result_type(*kinds) == np.float32:
        operands = [operand.astype(np.float32, copy=False) for operand in operands]
    if name == "power" and dtype == np.float32 and operands[0].ndim and _is_two(given[1]):
        name, operands = "square", operands[:1]  # a scalar's square is the C library's `powf`
    if dtype.kind == "b":
        if name == "add" and not any(operand.ndim for operand in operands):
            # A symbol does not know whether it stands for Python's bool, of which two make 2.
            recorder.refuse("it adds two truth values; write `|`, or count them with `sum`")
        name = ON_BOOLS.get(name, name)
    if name not in UFUNCS or (dtype.kind == "i" and name in ("reciprocal", "fmod")):
        recorder.refuse(f"NumPy's {name} cannot be traced on {operands[0].dtype}")
    if name == "power" and dtype.kind == "i":
        recorder.require(recorder.apply(machine.LE, 0.0, operands[1].registers))
    registers = UFUNCS[name](recorder, *(operand.registers for operand in operands))
    if dtype == np.float32 and recorder.narrow and name not in NEVER_ROUNDED:
        if name not in ROUNDED_ONCE and not recorder.nearly:
            recorder.refuse(f"NumPy's {name} in float32 cannot be reproduced to the last bit")
        registers = recorder.apply(machine.SINGLE, registers)
    return _result(recorder, registers.copy(), dtype)


def _is_two(value: Any) -> bool:
    return type(value) in (int, float) and value == 2


def _result(recorder: Recorder, registers: Array, dtype: Any, checked: bool = True) -> Traced:
    if dtype not in _EXACT and not (dtype == np.float32 and recorder.narrow):
        recorder.refuse(f"it computes in {dtype}, and only float64, int64 and bool can be traced")
    if dtype.kind == "i" and checked:
        recorder.require(recorder.apply(machine.LE, recorder.apply(machine.FABS, registers), WHOLE))
        registers = recorder.apply(machine.ADD, registers, 0.0)  # no integer is -0.0
    return Traced(recorder, registers, dtype)


class _Symbolic(Exception):
    """A value is not made of constants alone."""


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if not isinstance(value, Traced):
        return value
    if (known := value.known()) is None:
        raise _Symbolic
    return known.item() if value.python else known


def _wrapped(recorder: Recorder, value: Any) -> Any:
    """Make arrays of constants `Traced` too, since the function may go on to assign into them."""
    if type(value) in (list, tuple):
        return type(value)(_wrapped(recorder, part) for part in value)
    numeric = type(value) is np.ndarray and value.dtype.kind in "fiub"
    return lifted(recorder, value) if numeric else value


def _index(recorder: Recorder, part: Any) -> Any:
    if not holds_symbols(part):
        return part
    index = lifted(recorder, part)
    return index if (known := index.known()) is None else known
