"""Printing tapes, numbers and users' text as C.

CasADi's own generator cannot serve: a rollout exists only as a tape with a loop, and its `fmax`
would drop a NaN that the Python shield keeps. So C is printed from the very tapes that Python runs.
"""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.graphs import Tape, machine

#: The most operations in one function of an export.
MAX_OPERATIONS = 200_000

_NAMES = {getattr(machine, name): name for name in (*machine.OPERATIONS, "SINGLE")}
# Any other operation is the function of its name in math.h.
_SPELT = {
    **{"ADD": "{x} + {y}", "SUB": "{x} - {y}", "MUL": "{x} * {y}", "DIV": "{x} / {y}"},
    **{"NEG": "-{x}", "SQ": "{x} * {x}", "TWICE": "{x} + {x}", "INV": "1.0 / {x}"},
    **{"LT": "{x} < {y}", "LE": "{x} <= {y}", "EQ": "{x} == {y}", "NE": "{x} != {y}"},
    **{"NOT": "{x} == 0.0", "AND": "{x} != 0.0 && {y} != 0.0", "OR": "{x} != 0.0 || {y} != 0.0"},
    **{"ASSIGN": "{x}", "FMAX": "larger({x}, {y})", "FMIN": "smaller({x}, {y})"},
    **{name: f"{name.lower()}({{x}}, {{y}})" for name in ("ATAN2", "HYPOT", "POW", "COPYSIGN")},
    "FMOD": "fmod({x}, {y})",
    "IF_ELSE_ZERO": "{x} != 0.0 ? {y} : -0.0",
    "SIGN": "{x} > 0.0 ? 1.0 : {x} < 0.0 ? -1.0 : fabs({x})",
}
# Compilers warn of a value that is compared with itself, or combined with itself.
_ALONE = {"NE": "isnan({x}) != 0", "EQ": "!isnan({x})", "LE": "!isnan({x})"}
_ALONE |= {"AND": "{x} != 0.0", "OR": "{x} != 0.0", "LT": "(void){x}, 0.0"}
_UNSAFE = re.compile(rb"[^A-Za-z0-9 !#%&'()*+,\-./:;<=>\[\]^_{|}~]|(?<=\*)/|/(?=\*)")


def text(words: str) -> str:
    """Return a string literal of any text, which is inert inside a comment too."""
    raw = words.encode("utf-8", "backslashreplace").replace(b"\0", b"\\0")
    return '"' + _UNSAFE.sub(lambda found: b"\\%03o" % found[0][0], raw).decode() + '"'


def number(value: Any) -> str:
    """Return a literal that reads back as exactly this float or int."""
    if isinstance(value, str | int):
        return str(int(value) if isinstance(value, bool) else value)
    if math.isfinite(value):
        return repr(float(value))
    return "UNKNOWN" if math.isnan(value) else "INF" if value > 0 else "-INF"


def listed(values: Iterable[Any]) -> str:
    """Return an initialiser. C has no empty array, so one without values holds a zero."""
    return "{" + (", ".join(map(number, np.ravel(np.asarray(values)).tolist())) or "0") + "}"


def array(kind: str, name: str, values: Any) -> str:
    line = f"static const {kind} {name}[] = {listed(values)};"
    return textwrap.fill(line, 100, subsequent_indent="    ", break_on_hyphens=False)


def unsigned(largest: int) -> str:
    """Return the narrowest type for whole numbers from 0 to this."""
    return f"uint{next(bits for bits in (8, 16, 32) if largest < 2**bits)}_t"


def elements(name: str, places: int | Iterable[int]) -> list[str]:
    return [f"{name}[{at}]" for at in (range(places) if isinstance(places, int) else places)]


def function(head: str, body: Iterable[str]) -> str:
    """Return a static function. An argument that the body does not read is marked as unused."""
    lines = "\n".join(body)
    arguments = re.findall(r"(\w+)[,)]", head)
    unread = [f"(void){name};\n" for name in arguments if not re.search(rf"\b{name}\b", lines)]
    return f"static {head}\n{{\n{textwrap.indent((''.join(unread) + lines).rstrip(), '    ')}\n}}"


def statements(tape: Tape, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Return a tape as C, given what to call each of its inputs and of its outputs."""
    if len(tape) > MAX_OPERATIONS:
        raise ConfigError(
            f"cannot export the constraints: they take {len(tape):,} operations, and the limit is "
            f"{MAX_OPERATIONS:,}"
        )
    instructions, results = tape.listing()
    names, lines = dict(enumerate(inputs)), []
    for x, y in {(x, y): None for operation, _, x, y in instructions if operation == machine.DOT}:
        count = int(tape.registers[y])
        if x not in names:
            lines.append(f"double vector{x}[{count}];")
            names |= {x + i: f"vector{x}[{i}]" for i in range(count)}
        if (row := array("double", f"row{y}", tape.registers[y + 1 :][:count])) not in lines:
            lines.append(row)
    written = {target: None for operation, target, _, _ in instructions if operation < machine.NOTE}
    own = {register: f"r{register}" for register in written if register not in names}
    if own:
        lines.append(textwrap.fill(f"double {', '.join(own.values())};", 96))
    names |= own

    def name(register: int) -> str:
        spelt = names.get(register) or number(tape.registers[register])
        return f"({spelt})" if spelt[0] == "-" else spelt

    loops = [target for operation, target, _, _ in instructions if operation == machine.REPEAT]
    indent = ""
    for at, (operation, target, x, y) in enumerate(instructions):
        for _ in range(loops.count(at)):
            lines.append(f"{indent}do {{ /* it counts its turns, up to a fixed limit */")
            indent += "    "
        if operation == machine.REPEAT:
            indent = indent[4:]
            lines.append(f"{indent}}} while ({name(x)} != 0.0);")
        elif operation == machine.DOT:
            count = int(tape.registers[y])
            lines.append(f"{indent}{name(target)} = dot(vector{x}, row{y}, {count});")
        elif operation != machine.NOTE:
            word = _NAMES[operation]
            form = _SPELT.get(word, word.lower() + "({x})")
            form = f"({_ALONE[word]})" if x == y and word in _ALONE else form
            lines.append(f"{indent}{name(target)} = {form.format(x=name(x), y=name(y))};")
    return lines + [f"{out} = {name(r)};" for out, r in zip(outputs, results, strict=True)]
