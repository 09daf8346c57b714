"""Compiled functions survive whatever has happened to numba's cache."""

import importlib.util
import struct
import sys

import numba
import numpy as np
import pytest

from shieldkit import compiling

SOURCE = """
from shieldkit.compiling import njit
from compiled_callee import offset

@njit
def shift(x):
    return x + offset()
"""
CALLEE = """
from shieldkit.compiling import njit

@njit(cache=False)
def offset():
    return {}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that imports `shift` afresh, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "compiled_caller.py").write_text(SOURCE)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/compiled_callee.py").write_text(CALLEE.format(1234.5))

    def load():
        compiling._digest_of_sources.cache_clear()
        for name, folder in (
            ("compiled_callee", tmp_path / "other"),
            ("compiled_caller", tmp_path),
        ):
            spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, name, module)
            spec.loader.exec_module(module)
        return module.shift

    return load


def result_and_hits(shift):
    return shift(1.0), sum(shift.stats.cache_hits.values())


def test_a_second_import_loads_from_the_disk(load):
    assert result_and_hits(load()) == (1235.5, 0)
    assert result_and_hits(load()) == (1235.5, 1)


def test_with_nowhere_to_write_it_compiles_in_memory(load, tmp_path, monkeypatch):
    # A file in a folder's place stops even root, which permissions do not.
    (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    shift = load()
    assert result_and_hits(shift) == (1235.5, 0)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(shift.py_func)


def test_a_folder_that_stops_being_writable_is_no_error(load, tmp_path):
    shift = load()
    (tmp_path / "__pycache__").rmdir()
    (tmp_path / "__pycache__").touch()
    assert result_and_hits(shift) == (1235.5, 0)


def changed_constant(data):
    return data.replace(struct.pack("d", 1234.5), struct.pack("d", 1234.0))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: data[: len(data) // 2]),
        ("nbi", lambda data: b""),
        ("nbc", lambda data: data[: len(data) // 2]),
        ("nbc", lambda data: bytes(len(data))),
        ("nbc", changed_constant),
    ],
)
def test_a_damaged_file_is_replaced(load, tmp_path, suffix, damage):
    load()(1.0)
    (path,) = tmp_path.glob(f"__pycache__/*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert result_and_hits(load()) == (1235.5, 0)
    assert result_and_hits(load()) == (1235.5, 1)


def test_an_edit_to_a_callee_is_noticed_even_if_the_old_entry_stays(load, tmp_path):
    load()(1.0)
    (path,) = tmp_path.glob("__pycache__/*.nbc")
    old = path.read_bytes()
    (tmp_path / "other/compiled_callee.py").write_text(CALLEE.format(2.0))
    assert result_and_hits(load()) == (3.0, 0)
    path.write_bytes(old)
    assert result_and_hits(load()) == (3.0, 0)


def test_signatures_are_compiled_at_once_and_are_the_only_ones():
    double = compiling.njit([(numba.float64,)], cache=False)(lambda x: 2 * x)
    assert len(double.signatures) == 1
    assert double(2) == 4.0
    with pytest.raises(TypeError, match="No matching definition"):
        double("a")


def test_an_entry_point_counts_no_references_and_so_can_make_no_array():
    def ones():
        return np.ones(1)[0]

    assert compiling.njit(ones, cache=False)() == 1
    with pytest.raises(numba.TypingError):
        compiling.entry_point(ones)()
