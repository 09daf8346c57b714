"""A copy of a function that can touch nothing outside itself.

Its globals, closure and objects are copied as it reaches them, so whatever it stores goes into the
copies. What cannot be copied, or may act on the world (a file, a clock, a random generator, a
compiled library), is replaced by something that refuses to be used.
"""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
import operator
import re
import types
from collections import OrderedDict, deque
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from shieldkit.tracing.arrays import Traced, lifted
from shieldkit.tracing.readings import ATOMS, Readings, items_of
from shieldkit.tracing.recorder import ISOLATED, Recorder
from shieldkit.tracing.substitutes import NumpyFunction, substitutes

#: A container or an array of more elements than this is not copied.
MAX_ELEMENTS = 200_000

_PURE_MODULES = {"math", "_operator", "operator", "itertools", "_functools"}
_PURE_BUILTINS = (
    "abs all any bool callable complex dict divmod enumerate filter float format frozenset getattr "
    "hasattr int iter len list map max min next object pow range repr reversed round set setattr "
    "slice sorted str sum tuple zip"
)
_PURE = {id(getattr(builtins, name)) for name in _PURE_BUILTINS.split()}
_PURE |= {id(functools.partial), id(deque), id(types.SimpleNamespace), id(np.r_)}
_IMPURE_NUMPY = re.compile(
    "^(save|load|set(?!diff|xor)|fromfile|fromregex|genfrom|memmap|datetime)"
)
_SPECIAL = (
    "call getitem setitem len iter next bool contains enter exit add radd sub rsub mul rmul "
    "truediv matmul rmatmul neg eq ne lt le gt ge hash float int index"
)


class Isolation:
    """One private world. With `symbolic`, its arrays and NumPy's functions take symbols."""

    def __init__(self, recorder: Recorder, readings: Readings, symbolic: bool) -> None:
        self.recorder, self._readings, self._symbolic = recorder, readings, symbolic
        self._substitutes = substitutes(recorder) if symbolic else {}
        self._substitutes |= {
            id(print): lambda *_, **__: None,
            id(isinstance): _is_instance,
            id(type): self._type_of,
            id(numba.prange): range,
        }
        # The original is kept too, so that its id stays its own.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._scopes: dict[int, _Globals] = {}

    def of(self, value: Any) -> Any:
        """Return this world's counterpart of a value."""
        if type(value) in ATOMS or isinstance(value, np.number | np.bool_ | np.dtype):
            return value
        if id(value) in self._substitutes:
            return self._substitutes[id(value)]
        if id(value) not in self._copies:
            self._keep(value, self._copy(value))
        return self._copies[id(value)][1]

    def read(self, getter: Any, owner: Any, name: str) -> Any:
        """Return the counterpart of `getter(owner, name)`, and watch the original for changes."""
        place, read = (id(owner), name), functools.partial(getter, owner, name)
        return self.of(self._readings.value(place, read))

    def has_stored(self) -> bool:
        """Return whether the code that ran here has changed anything that outlasts its call."""
        for scope in self._scopes.values():
            if any(scope.read.get(name, _MISSING) is not value for name, value in scope.items()):
                return True
        return any(self._differs(*pair) for pair in list(self._copies.values()))

    def _differs(self, original: Any, copy: Any) -> bool:
        if isinstance(copy, _Object):
            return bool(vars(copy))
        if isinstance(copy, Traced):
            return not np.array_equal(copy.registers, lifted(self.recorder, original).registers)
        if type(copy) is types.CellType:
            return original != types.CellType() and copy.cell_contents is not self.of(
                original.cell_contents
            )
        if type(copy) is set:
            return copy != set(map(self.of, original))
        if type(copy) in (list, deque, dict, OrderedDict):
            return [*map(id, items_of(copy))] != [id(self.of(each)) for each in items_of(original)]
        return False

    def _type_of(self, value: Any) -> Any:
        if isinstance(value, Traced):
            return self.of(np.ndarray if value.ndim else value.dtype.type)
        return self.of(_source(value)[1] if type(value) is _Object else type(value))

    def _keep(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy
        return copy

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, deque, dict, OrderedDict, np.ndarray):
            size = value.size if kind is np.ndarray else len(value)
            return self._container(value) if size <= MAX_ELEMENTS else self._foreign(value)
        module = getattr(value, "__module__", None) if _is_code(value) else None
        if id(value) in _PURE or module in _PURE_MODULES:
            return value
        if kind is np.ufunc or (
            str(module).split(".")[0] == "numpy" and "random" not in str(module)
        ):
            if (
                _IMPURE_NUMPY.match(value.__name__)
                or isinstance(getattr(value, "__self__", 0), np.ndarray)
                or value.__name__.endswith("(vectorized)")  # it calls a function that is no copy
            ):
                return self._foreign(value)
            wrapped = self._symbolic and not isinstance(value, type)
            return NumpyFunction(self.recorder, value) if wrapped else value
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if kind is functools.partial:
            return kind(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is types.BuiltinMethodType and type(value.__self__) in (list, dict, set, deque):
            return getattr(self.of(value.__self__), value.__name__)
        if is_jitted(value):  # its machine code keeps the globals that it was compiled with
            return self.of(value.py_func) if self._symbolic else value
        if kind is functools._lru_cache_wrapper:
            return self.of(value.__wrapped__)
        if isinstance(value, type):
            if issubclass(value, tuple | enum.Enum | BaseException) and _has_no_methods(value):
                return value
            return _Class(self, value, {})
        if isinstance(value, tuple | enum.Enum) and _has_no_methods(kind):
            return tuple.__new__(kind, map(self.of, value)) if isinstance(value, tuple) else value
        if kind in (types.ModuleType, types.SimpleNamespace) or _is_written_in_python(kind):
            return _Object(self, kind, value)
        return self._foreign(value)

    def _container(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            if value.dtype.kind not in "fiub":
                return self._foreign(value)
            self._readings.value(id(value), value.tobytes)
            return lifted(self.recorder, value) if self._symbolic else value.copy()
        if kind not in (tuple, frozenset):
            self._readings.contents(value)
        if kind in (tuple, frozenset, set):
            return kind(map(self.of, value))
        copy = self._keep(value, deque(maxlen=value.maxlen) if kind is deque else kind())
        if isinstance(value, dict):
            copy.update({self.of(key): self.of(item) for key, item in value.items()})
        else:
            copy.extend(map(self.of, value))
        return copy

    def _function(self, function: Any) -> Any:
        self.recorder.reached[function.__code__] = None
        scope = function.__globals__
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = _Globals(self, scope)
        cells = function.__closure__ or ()
        new = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new:
            self._keep(cell, types.CellType())
        closure = tuple(self._copies[id(cell)][1] for cell in cells)
        copy = types.FunctionType(function.__code__, self._scopes[id(scope)], closure=closure)
        self._keep(function, copy)  # before its contents, which may lead back to it
        for cell in new:
            if cell != types.CellType():  # it is filled
                self._copies[id(cell)][1].cell_contents = self.read(getattr, cell, "cell_contents")
        copy.__defaults__ = self.of(function.__defaults__)
        copy.__kwdefaults__ = self.of(function.__kwdefaults__)
        if function.__dict__:
            copy.__dict__ = self.of(function.__dict__)
        return copy

    def _foreign(self, value: Any) -> Any:
        name = getattr(value, "__name__", None) if _is_code(value) else None
        return _Foreign(self.recorder, name or f"an object of type {type(value).__name__}")


class _Globals(dict[str, Any]):
    def __init__(self, world: Isolation, real: dict[str, Any]) -> None:
        def importing(*given: Any, **options: Any) -> Any:
            return world.of(builtins.__import__(*given, **options))

        names = {key: real[key] for key in ("__name__", "__package__") if key in real}
        super().__init__({ISOLATED: True, "__builtins__": {"__import__": importing}} | names)
        self._world, self._real, self.read = world, real, dict(self)

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            value = self._world.read(operator.getitem, self._real, name)
        else:
            value = self._world.of(vars(builtins)[name])
        self[name] = self.read[name] = value
        return value


class _Object:
    """Stands in for an instance or a module. It reads the original, and keeps what is assigned."""

    __slots__ = ("_Object__source", "__dict__")

    def __init__(self, world: Isolation, kind: type, original: Any) -> None:
        self.__source = world, kind, original

    def __getattr__(self, name: str) -> Any:
        world, kind, original = self.__source
        if kind is types.ModuleType:
            if original.__name__.partition(".")[0] in ("numpy", "math"):
                return world.of(getattr(original, name))
            return world.read(getattr, original, name)
        own = original if type(original) is dict else getattr(original, "__dict__", {})
        member = inspect.getattr_static(kind, name, _MISSING)
        if name in own and not isinstance(member, property):
            return world.read(operator.getitem, own, name)
        if member is not _MISSING:
            return _bound(world, name, self, kind, original)
        if (fallback := inspect.getattr_static(kind, "__getattr__", None)) is None:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return world.of(fallback)(self, name)


class _Class(_Object):
    """Stands in for a class. What it makes is a stand-in too."""

    def __getattr__(self, name: str) -> Any:
        world, kind, _ = _source(self)
        if name == "__name__":
            return kind.__name__
        return _bound(world, name, None, kind, None)

    def __call__(self, *given: Any, **options: Any) -> Any:
        world, kind, _ = _source(self)
        if not _is_written_in_python(kind) or kind.__new__ is not object.__new__:
            world.recorder.refuse(f"it uses {kind.__name__}, which cannot be copied")
        made = _Object(world, kind, {})
        if isinstance(start := inspect.getattr_static(kind, "__init__"), types.FunctionType):
            world.of(start)(made, *given, **options)
        return made

    def __or__(self, other: Any) -> Any:  # as in `isinstance(x, A | B)`
        return self, other

    __ror__ = __or__


class _Foreign:
    def __init__(self, recorder: Recorder, name: str) -> None:
        vars(self)["_refuse"] = lambda: recorder.refuse(
            f"it uses {name}, which cannot be copied or may act on the world"
        )

    def __getattr__(self, *_: Any, **__: Any) -> Any:
        self._refuse()

    __setattr__ = __getattr__


def _forwarded(name: str) -> Any:
    def method(self: _Object, *given: Any, **options: Any) -> Any:
        world, kind, _ = _source(self)
        member = None if type(self) is _Class else inspect.getattr_static(kind, name, None)
        if isinstance(member, types.FunctionType):
            return world.of(member)(self, *given, **options)
        if name in ("__eq__", "__ne__", "__hash__"):
            return getattr(object, name)(self, *given)
        if name == "__bool__":
            return type(self) is _Class or not hasattr(kind, "__len__") or len(self) > 0
        return world.recorder.refuse(f"it uses {name} of {kind.__name__}, which cannot be copied")

    return method


_MISSING = object()
for _name in (f"__{name}__" for name in _SPECIAL.split()):
    setattr(_Object, _name, _forwarded(_name))
    setattr(_Foreign, _name, _Foreign.__getattr__)


def _source(stand_in: Any) -> tuple[Isolation, Any, Any]:
    source: tuple[Isolation, Any, Any] = stand_in._Object__source
    return source


def _bound(world: Isolation, name: str, instance: Any, kind: type, original: Any) -> Any:
    """Return a class's member as an instance sees it, or as the class does if that is None."""
    member = inspect.getattr_static(kind, name)
    if isinstance(member, staticmethod):
        return world.of(member.__func__)
    if isinstance(member, classmethod):
        return types.MethodType(world.of(member.__func__), world.of(kind))
    if instance is not None:
        if isinstance(member, types.FunctionType):
            return types.MethodType(world.of(member), instance)
        if isinstance(member, property):
            return world.of(member.fget)(instance)
        if isinstance(member, functools.cached_property):
            return world.of(member.func)(instance)
        if isinstance(member, types.MemberDescriptorType):
            return world.read(object.__getattribute__, original, name)
        if hasattr(type(member), "__get__"):
            world.recorder.refuse(f"it uses a member of {kind.__name__} that cannot be copied")
    return world.read(getattr, kind, name)


def _is_instance(value: Any, kinds: Any) -> bool:
    """`isinstance`, which sees through stand-ins, and takes symbols for what they stand for."""
    if isinstance(kinds, tuple):
        return any(_is_instance(value, kind) for kind in kinds)
    kind = _source(kinds)[1] if type(kinds) is _Class else getattr(kinds, "original", kinds)
    if isinstance(value, Traced):
        return issubclass(np.ndarray if value.ndim else value.dtype.type, kind)
    return issubclass(_source(value)[1] if type(value) is _Object else type(value), kind)


def _is_code(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | type(np.sum))


def _is_written_in_python(kind: type) -> bool:
    """Return whether all of an instance's state is in its attributes."""
    heap, immutable = 1 << 9, 1 << 8  # CPython's flags; a type that is written in C is immutable
    return all(
        base.__flags__ & (heap | immutable) == heap
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _has_no_methods(kind: type) -> bool:
    return not any(
        isinstance(member, types.FunctionType | property | classmethod | staticmethod)
        for base in kind.__mro__
        if base.__module__ not in ("builtins", "enum")
        for name, member in vars(base).items()
        if not name.startswith("_") or name in ("__call__", "__init__")
    )
