"""Writing a tape: from single operations, from CasADi functions and from other tapes."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import casadi as ca
import numpy as np

from shieldkit.graphs import machine
from shieldkit.graphs.machine import ADD, AND, ASSIGN, DOT, LT, MUL, NEG, NOTE, REPEAT, SUB
from shieldkit.graphs.tape import Tape
from shieldkit.spaces.trees import Array

#: CasADi's number for each of the machine's operations. It cannot round to float32, so `SINGLE` is
#: spelt `remainder(x, inf)`, which has the value and the slope of x.
IN_CASADI: list[int] = [getattr(ca, f"OP_{name}") for name in (*machine.OPERATIONS, "REMAINDER")]
_FROM_CASADI = {theirs: ours for ours, theirs in enumerate(IN_CASADI)}
_FROM_CASADI[ca.OP_CONSTPOW] = machine.POW
_FOLDED: dict[int, Callable[[float, float], float]] = {
    ADD: operator.add,
    SUB: operator.sub,
    MUL: operator.mul,
    NEG: lambda x, _: -x,
    machine.SINGLE: lambda x, _: ctypes.c_float(x).value,
}

Registers = list[int]


class Assembler:
    """Each value gets a register of its own, and is worked out once, and only if it is needed.

    Attributes:
        inputs: The registers of each input.
        constants: The value of each register that holds a constant.
        zero: A register for derivatives that are known to be zero. `inline` simplifies it away.
    """

    def __init__(self, *sizes: int) -> None:
        self._sizes, self._count = sizes, 0
        self._code: list[tuple[int, int, int, int]] = []
        self._by_value: dict[str, int] = {}
        self._matrices: dict[tuple[int, bytes], int] = {}
        self._blocks: dict[tuple[int, ...], Registers] = {}
        self._known: dict[tuple[int, int, int], int] = {}
        self.constants: dict[int, float] = {}
        self.inputs = [self._fresh(size) for size in sizes]
        (self.zero,) = self._fresh(1)
        self.constants[self.zero] = 0.0

    def __len__(self) -> int:
        return len(self._code)

    def constant(self, value: float) -> int:
        if (key := float(value).hex()) not in self._by_value:  # 0.0 and -0.0 differ
            (self._by_value[key],) = self._fresh(1)
            self.constants[self._count - 1] = float(value)
        return self._by_value[key]

    def apply(self, operation: int, x: int, y: int) -> int:
        """Append an operation, and return its register. A single operand is given twice."""
        if (target := self._known.get(key := (operation, x, y))) is not None:
            return target
        left, right = self.constants.get(x), self.constants.get(y)
        # Only what changes no bit is simplified.
        if left is not None and right is not None and operation in _FOLDED:
            target = self.constant(_FOLDED[operation](left, right))
        elif operation == MUL and (left == 1 or right == 1):
            target = y if left == 1 else x
        elif right == 0 and operation == (ADD if math.copysign(1, right) < 0 else SUB):
            target = x
        else:
            target = self._count
            self._count += 1
            self._code.append((operation, target, x, y))
        self._known[key] = target
        return target

    def product(self, vector: Registers, matrix: Array) -> Registers:
        """Append `vector @ matrix` for a fixed matrix, many times as quick as single operations."""
        rows, columns = matrix.shape
        if set(vector) == {self.zero}:
            return [self.zero] * columns
        table = np.column_stack([np.full(columns, float(rows)), matrix.T]).ravel()
        if (key := (rows, table.tobytes())) not in self._matrices:
            self._matrices[key] = self._count
            self.constants.update(zip(self._fresh(len(table)), table.tolist(), strict=True))
        if (block := self._blocks.get(tuple(vector))) is None:
            block = self._blocks[tuple(vector)] = self._fresh(rows)
            self._assign(block, vector)
        starts = range(self._matrices[key], self._matrices[key] + len(table), rows + 1)
        return [self.apply(DOT, block[0], start) for start in starts]

    def note(self, registers: Iterable[int]) -> None:
        self._code += [(NOTE, 0, register, register) for register in registers]

    def call(self, function: ca.Function, *arguments: Registers) -> list[Registers]:
        """Append a function of dense SX vectors. Return the registers of each of its results."""
        results = [[0] * function.nnz_out(i) for i in range(function.n_out())]
        slots = [0] * function.sz_w()
        for at in range(function.n_instructions()):
            operation = function.instruction_id(at)
            writes = function.instruction_output(at)
            if operation == ca.OP_CONST:
                slots[writes[0]] = self.constant(function.instruction_constant(at))
                continue
            reads = function.instruction_input(at)
            if operation == ca.OP_REMAINDER:
                if self.constants.get(slots[reads[1]]) != math.inf:
                    raise ValueError("a graph cannot use CasADi's operation OP_REMAINDER")
                reads = reads[:1]
            if operation in _FROM_CASADI:
                operands = slots[reads[0]], slots[reads[-1]]
                slots[writes[0]] = self.apply(_FROM_CASADI[operation], *operands)
            elif operation == ca.OP_INPUT:
                slots[writes[0]] = arguments[reads[0]][reads[1]]
            elif operation == ca.OP_OUTPUT:
                results[writes[0]][writes[1]] = slots[reads[0]]
            else:
                names = [n for n in dir(ca) if n.startswith("OP_") and getattr(ca, n) == operation]
                raise ValueError(f"a graph cannot use CasADi's operation {names[0]}")
        return results

    def inline(self, tape: Tape, inputs: Registers) -> Registers:
        """Append a tape that has no loop or product. Return the registers of its outputs."""
        instructions, outputs = tape.listing()
        here, apply, zero = dict(enumerate(inputs)), self.apply, self.zero

        def constant(register: int) -> int:
            here[register] = self.constant(tape.registers.item(register))
            return here[register]

        for operation, target, x, y in instructions:
            x, y = here[x] if x in here else constant(x), here[y] if y in here else constant(y)
            if x == zero or y == zero:
                here[target] = self._with_zero(operation, x, y)
            else:
                here[target] = apply(operation, x, y)
        return [here[output] if output in here else constant(output) for output in outputs]

    def repeat(
        self, start: Registers, body: Callable[[Registers, int], tuple[Registers, int]], most: int
    ) -> Registers:
        """Append a loop that runs at least once and at most `most` times. Return what it carries.

        `body(carried, turn)` appends one turn, counted from 1, and returns what to carry on and
        whether to go on.
        """
        *carried, turns = every = self._fresh(len(start) + 1)
        self._assign(every, [*start, self.constant(0.0)])
        first, before = len(self._code), dict(self._known)
        turn = self.apply(ADD, turns, self.constant(1.0))
        following, goes_on = body(carried, turn)
        goes_on = self.apply(AND, goes_on, self.apply(LT, turn, self.constant(most)))
        # An earlier carried register has been written by the time that it is read, so it is copied.
        moved = [
            self.apply(ASSIGN, new, new) if every[0] <= new < old else new
            for old, new in zip(every, [*following, turn], strict=True)
        ]
        self._assign(every, moved)
        self._code.append((REPEAT, first, goes_on, goes_on))
        self._known = before  # the body's values are those from before the last assignment
        self._blocks = {}
        return carried

    def tape(self, outputs: Sequence[int]) -> Tape:
        kept = self._needed(outputs)
        code = np.array(self._code, np.int64).reshape(-1, 4)[kept]
        loops = code[:, 0] == REPEAT
        code[loops, 1] = np.searchsorted(kept, code[loops, 1])
        # Registers that nothing uses are left out, which keeps the rest in the cache.
        used = np.zeros(self._count + 1, bool)
        used[: sum(self._sizes)] = used[code[:, 2:]] = used[code[~loops, 1]] = used[-1] = True
        used[list(outputs)] = True
        for start in code[code[:, 0] == DOT, 3].tolist():
            used[start : start + 1 + int(self.constants[start])] = True
        registers, renumbered = np.zeros(len(used)), used.cumsum() - 1
        registers[list(self.constants)] = list(self.constants.values())
        code[:, 2:], code[~loops, 1] = renumbered[code[:, 2:]], renumbered[code[~loops, 1]]
        listed = np.concatenate([[len(code)], code.ravel(), renumbered[list(outputs)]])
        return Tape(listed, registers[used], self._sizes, len(outputs))

    def _with_zero(self, operation: int, x: int, y: int) -> int:
        if operation in (ADD, SUB):
            return x if y == self.zero else y if operation == ADD else self.apply(NEG, y, y)
        if operation in (MUL, NEG, machine.DIV, machine.TWICE, machine.IF_ELSE_ZERO):
            return self.zero
        return self.apply(operation, x, y)

    def _needed(self, outputs: Sequence[int]) -> Array:
        """Return the positions of the instructions that the outputs, notes and loops rest on."""
        live, kept, code = set(outputs), set[int](), self._code
        loops = any(instruction[0] == REPEAT for instruction in code)
        while True:  # a loop's end feeds its start, so one pass may not find all
            found = len(kept)
            for at in range(len(code) - 1, -1, -1):
                operation, target, x, y = code[at]
                if (operation >= NOTE or target in live) and at not in kept:
                    kept.add(at)
                    live.update(
                        range(x, x + int(self.constants[y])) if operation == DOT else (x, y)
                    )
            if not loops or len(kept) == found:
                return np.array(sorted(kept), np.int64)

    def _assign(self, targets: Registers, sources: Registers) -> None:
        for target, source in zip(targets, sources, strict=True):
            if target != source:
                self._code.append((ASSIGN, target, source, source))

    def _fresh(self, count: int) -> Registers:
        self._count += count
        return list(range(self._count - count, self._count))


def expressions_of(tape: Tape, inputs: Sequence[ca.SX]) -> list[ca.SX]:
    """Return the outputs of a tape that has only CasADi's operations. Call it inside `exact`."""
    instructions, outputs = tape.listing()
    values = dict(enumerate(element for each in inputs for element in ca.vertsplit(each)))
    unary = {number for number in IN_CASADI if number not in _BINARY}

    def value(register: int) -> ca.SX:
        if register not in values:
            values[register] = ca.SX(tape.registers.item(register))
        return values[register]

    for operation, target, x, y in instructions:
        if operation == machine.SINGLE:
            values[target] = ca.SX.binary(ca.OP_REMAINDER, value(x), math.inf)
        elif (number := IN_CASADI[operation]) in unary:
            values[target] = ca.SX.unary(number, value(x))
        else:
            values[target] = ca.SX.binary(number, value(x), value(y))
    return [value(output) for output in outputs]


_BINARY = {
    *(ca.OP_ADD, ca.OP_SUB, ca.OP_MUL, ca.OP_DIV, ca.OP_IF_ELSE_ZERO, ca.OP_LT, ca.OP_LE, ca.OP_EQ),
    *(ca.OP_NE, ca.OP_AND, ca.OP_OR, ca.OP_FMAX, ca.OP_FMIN, ca.OP_ATAN2, ca.OP_HYPOT, ca.OP_POW),
    *(ca.OP_COPYSIGN, ca.OP_FMOD),
}
