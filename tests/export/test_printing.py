"""Printed tapes compute what the interpreter does, and users' text stays text."""

import ctypes
import math
from itertools import product

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit.export import export, printer
from shieldkit.export.translation import translated
from shieldkit.graphs import machine
from shieldkit.graphs.assembler import Assembler
from shieldkit.graphs.tape import NO_EXTRA
from tests.export.compiled import STRICT, Compiled, doubles, needs, run

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 1e-320, 1e39, 1e300, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("compiler", [pytest.param(c, marks=needs(c)) for c in ("gcc", "clang")])
def test_every_operation_is_the_interpreters(compiler, tmp_path):
    assembler = Assembler(2, 0, 0)
    x, y = assembler.inputs[0]
    pairs = (x, y), (x, x), (assembler.constant(-3.0), y), (assembler.constant(math.nan), y)
    outputs = [assembler.apply(op, *pair) for op in range(machine.DOT) for pair in pairs]
    outputs += assembler.product([x, y], np.array([[1.0, -2.0], [0.5, 4.0]]))

    def twice(carried, turn):
        def halve(inner, _):
            return [assembler.apply(machine.MUL, inner[0], assembler.constant(0.5))], turn

        return [carried[1], assembler.repeat(carried[:1], halve, 3)[0]], turn

    tape = assembler.tape(outputs + assembler.repeat([x, y], twice, 5))
    body = printer.statements(tape, ["in[0]", "in[1]"], printer.elements("out", tape.outputs))
    # An export's own helpers are used, so the function goes at the end of one.
    export(sk.Shield(Box(0, 1), Box(0, 1), [sk.rule("a <= 1")], action_names="a"), tmp_path)
    with (tmp_path / "shield.c").open("a") as source:
        source.write("void every(const double *in, double *out) {\n" + "\n".join(body) + "\n}\n")
    run(
        compiler,
        *STRICT,
        "-O1",
        "-shared",
        "-fPIC",
        "shield.c",
        "-lm",
        "-o",
        "t.so",
        folder=tmp_path,
    )
    every, found = ctypes.CDLL(str(tmp_path / "t.so")).every, np.zeros(tape.outputs)
    for inputs in product(SPECIAL, repeat=2):
        every(doubles(inputs), found.ctypes)
        expected = tape(np.array([inputs]), NO_EXTRA, NO_EXTRA)[0]
        np.testing.assert_allclose(found, expected, rtol=1e-15, err_msg=str(inputs))
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


@given(st.text())
def test_text_reads_back_and_can_end_neither_a_string_nor_a_comment(words):
    inner = printer.text(words)[1:-1]
    assert not any(bad in inner for bad in ('"', "\n", "?", "*/", "/*")) and inner.isascii()
    assert inner.encode().decode("unicode_escape").encode("latin-1") == (
        words.replace("\0", "\\0").encode("utf-8", "backslashreplace")
    )


@needs("cc")
def test_hostile_names_come_back_as_they_were():
    names = ['"); abort(); /* ??/ */ \\', "{{ 7 * 7 }} shield_x %n\n#error", "温度 ≤ 90"]
    rules = [sk.rule("a <= größe", name=name) for name in names]
    options = {"action_names": ["a [*/ °C]"], "parameters": {'größe ["]': 0.5}}
    compiled = Compiled(sk.Shield(Box(0, 1), Box(0, 1), rules, **options))
    compiled.c.shield_constraint_name.restype = ctypes.c_char_p
    found = [compiled.c.shield_constraint_name(k) for k in range(-1, 4)]
    assert found == [None, *(name.encode() for name in names), None]
    assert compiled.set("größe", 0.25) and compiled.filter([0], [1])[1] == 0.25


def swap(first, second):
    """C would assign these one at a time."""
    first, second = second, first
    return first


def power(first, second):
    """C has no such operator."""
    return first**second


@pytest.mark.parametrize("function", [swap, power])
def test_python_that_would_not_translate_faithfully_raises(function):
    with pytest.raises((NotImplementedError, KeyError)):
        translated(function, "f", "double", ["double"] * 2, "int")
