"""The one interpreter that runs every tape, so that no graph needs a compilation of its own.

A tape is `code` and `registers`. The registers begin with the inputs, and hold the constants too.
The code is a count of instructions, then four numbers for each (its operation, the register that it
writes and the two that it reads), and then the register of each output.

Arithmetic is IEEE's, as in NumPy. It departs from CasADi's in two ways, so that nothing is hidden:
`FMAX` and `FMIN` keep a NaN, and `IF_ELSE_ZERO` gives -0.0, which changes no number added to it.

These functions hold the GIL and carry nothing from one run to the next, so threads may share a
tape. They check no sizes: `Tape` does that for Python, and compiled callers must do it themselves.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from shieldkit.compiling import njit, subroutine
from shieldkit.spaces.trees import Array

#: CasADi's names for the operations that it has too, in the order of their numbers here.
OPERATIONS = (
    *("ADD", "SUB", "MUL", "DIV", "NEG", "SQ", "TWICE", "INV", "ASSIGN", "IF_ELSE_ZERO"),
    *("LT", "LE", "EQ", "NE", "NOT", "AND", "OR", "FMAX", "FMIN", "FABS"),
    *("SQRT", "SIN", "COS", "TAN", "ASIN", "ACOS", "ATAN", "ATAN2", "HYPOT", "POW"),
    *("EXP", "EXPM1", "LOG", "LOG1P", "SINH", "COSH", "TANH", "ASINH", "ACOSH", "ATANH"),
    *("FLOOR", "CEIL", "SIGN", "COPYSIGN", "FMOD", "ERF"),
)
ADD, SUB, MUL, DIV, NEG, SQ, TWICE, INV, ASSIGN, IF_ELSE_ZERO = range(10)
LT, LE, EQ, NE, NOT, AND, OR, FMAX, FMIN, FABS = range(10, 20)
SQRT, SIN, COS, TAN, ASIN, ACOS, ATAN, ATAN2, HYPOT, POW = range(20, 30)
EXP, EXPM1, LOG, LOG1P, SINH, COSH, TANH, ASINH, ACOSH, ATANH = range(30, 40)
FLOOR, CEIL, SIGN, COPYSIGN, FMOD, ERF = range(40, 46)
#: `SINGLE` rounds to float32. `DOT` multiplies the registers from its first operand on by those
#: after its second, which holds how many, and adds them up. `NOTE` appends its operand to the
#: notes. `REPEAT` goes back to the instruction that its target names, if its operand is not zero.
SINGLE, DOT, NOTE, REPEAT = range(46, 50)


@njit(fastmath={"reassoc"}, cache=False, _nrt=False)
def _dot(registers: Array, first: Any, second: Any, count: Any) -> float:
    total = 0.0
    for i in range(count):
        total += registers[first + i] * registers[second + i]
    return total


@subroutine
def _run(code: Array, registers: Array, notes: Array, noted: Any) -> Any:
    """Return the count of notes, which goes on from `noted`."""
    # Unsigned positions spare the test for a negative index.
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    at, end = one, one + four * np.uint64(code[0])
    while at < end:
        operation, target = code[at], code[at + one]
        x, y = registers[code[at + two]], registers[code[at + three]]
        at += four
        # The commonest operations come in runs. A loop for each halves the time of a tape.
        if operation == ADD:
            while at < end and code[at] == ADD:
                registers[target], target = x + y, code[at + one]
                x, y, at = registers[code[at + two]], registers[code[at + three]], at + four
            z = x + y
        elif operation == SUB:
            while at < end and code[at] == SUB:
                registers[target], target = x - y, code[at + one]
                x, y, at = registers[code[at + two]], registers[code[at + three]], at + four
            z = x - y
        elif operation == MUL:
            while at < end and code[at] == MUL:
                registers[target], target = x * y, code[at + one]
                x, y, at = registers[code[at + two]], registers[code[at + three]], at + four
            z = x * y
        elif operation == DIV:
            z = x / y
        elif operation == NEG:
            z = -x
        elif operation == SQ:
            z = x * x
        elif operation == TWICE:
            z = x + x
        elif operation == INV:
            z = 1.0 / x
        elif operation == ASSIGN:
            z = x
        elif operation == IF_ELSE_ZERO:
            z = y if x != 0.0 else -0.0
        elif operation == LT:
            z = 1.0 if x < y else 0.0
        elif operation == LE:
            z = 1.0 if x <= y else 0.0
        elif operation == EQ:
            z = 1.0 if x == y else 0.0
        elif operation == NE:
            z = 1.0 if x != y else 0.0
        elif operation == NOT:
            z = 1.0 if x == 0.0 else 0.0
        elif operation == AND:
            z = 1.0 if (x != 0.0) & (y != 0.0) else 0.0
        elif operation == OR:
            z = 1.0 if (x != 0.0) | (y != 0.0) else 0.0
        elif operation == FMAX:
            z = x if (x > y) | (x != x) else y
        elif operation == FMIN:
            z = x if (x < y) | (x != x) else y
        elif operation == FABS:
            z = abs(x)
        elif operation == SQRT:
            z = math.sqrt(x)
        elif operation == SIN:
            z = math.sin(x)
        elif operation == COS:
            z = math.cos(x)
        elif operation == TAN:
            z = math.tan(x)
        elif operation == ASIN:
            z = math.asin(x)
        elif operation == ACOS:
            z = math.acos(x)
        elif operation == ATAN:
            z = math.atan(x)
        elif operation == ATAN2:
            z = math.atan2(x, y)
        elif operation == HYPOT:
            z = math.hypot(x, y)
        elif operation == POW:
            z = x**y
        elif operation == EXP:
            z = math.exp(x)
        elif operation == EXPM1:
            z = math.expm1(x)
        elif operation == LOG:
            z = math.log(x)
        elif operation == LOG1P:
            z = math.log1p(x)
        elif operation == SINH:
            z = math.sinh(x)
        elif operation == COSH:
            z = math.cosh(x)
        elif operation == TANH:
            z = math.tanh(x)
        elif operation == ASINH:
            z = math.asinh(x)
        elif operation == ACOSH:
            z = math.acosh(x)
        elif operation == ATANH:
            z = math.atanh(x)
        elif operation == FLOOR:
            z = np.floor(x)
        elif operation == CEIL:
            z = np.ceil(x)
        elif operation == SIGN:
            z = 1.0 if x > 0.0 else -1.0 if x < 0.0 else abs(x)
        elif operation == COPYSIGN:
            z = math.copysign(x, y)
        elif operation == FMOD:
            z = np.fmod(x, y)
        elif operation == ERF:
            z = math.erf(x)
        elif operation == SINGLE:
            z = float(np.float32(x))
        elif operation == DOT:
            z = _dot(registers, np.uint64(code[at - two]), code[at - one] + one, np.uint64(y))
        elif operation == NOTE:
            if noted < len(notes):
                notes[noted] = x
            noted += 1
            continue
        else:
            if x != 0.0:
                at = one + four * np.uint64(target)
            continue
        registers[target] = z
    return noted


@subroutine
def execute(code: Array, registers: Array) -> None:
    """Run the instructions on inputs that are in their registers already."""
    _run(code, registers, registers[:0], np.int64(0))


@subroutine
def _load(registers: Array, observation: Array, extra: Array, action: Array) -> None:
    for i in range(len(observation)):
        registers[i] = observation[i]
    for i in range(len(extra)):
        registers[len(observation) + i] = extra[i]
    for i in range(len(action)):
        registers[len(observation) + len(extra) + i] = action[i]


@subroutine
def _store(code: Array, registers: Array, outputs: Array) -> None:
    first = 1 + 4 * np.int64(code[0])
    for i in range(len(code) - first):
        outputs[i] = registers[code[first + i]]


@subroutine
def evaluate(
    code: Array, registers: Array, observation: Array, extra: Array, action: Array, outputs: Array
) -> None:
    """Run a graph's tape on three flat inputs, and fill the start of `outputs`."""
    _load(registers, observation, extra, action)
    execute(code, registers)
    _store(code, registers, outputs)


def _read(rank: int) -> Any:
    return numba.types.Array(numba.float64, rank, "C", readonly=True)  # writable arrays fit it too


_TAPE = numba.uint32[::1], numba.float64[::1]


# Fixed signatures compile on import, and so never in a decision.
@njit([(*_TAPE, *[_read(2)] * 3, numba.float64[:, ::1], numba.float64[::1])], _nrt=False)
def evaluate_rows(
    code: Array,
    registers: Array,
    observations: Array,
    extras: Array,
    actions: Array,
    outputs: Array,
    notes: Array,
) -> Any:
    """Run a tape for each row of `outputs`. An input with one row stands for all."""
    noted: Any = np.int64(0)  # a literal would compile `execute` a second time
    for row in range(len(outputs)):
        observation = observations[row if len(observations) > 1 else 0]
        extra = extras[row if len(extras) > 1 else 0]
        _load(registers, observation, extra, actions[row if len(actions) > 1 else 0])
        noted = _run(code, registers, notes, noted)
        _store(code, registers, outputs[row])
    return noted


@njit([(*_TAPE, _read(1), _read(1), _read(1))], _nrt=False)
def largest_output(
    code: Array, registers: Array, observation: Array, extra: Array, action: Array
) -> float:
    """Run a tape once. Return its largest output, or NaN if any is NaN."""
    _load(registers, observation, extra, action)
    execute(code, registers)
    largest = -math.inf
    for i in range(1 + 4 * np.int64(code[0]), len(code)):
        value = registers[code[i]]
        if value > largest or value != value:
            largest = value
    return largest
