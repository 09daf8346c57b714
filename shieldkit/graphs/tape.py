"""Turning CasADi functions into tapes, and running a tape from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import casadi as ca
import numpy as np

from shieldkit.graphs import machine
from shieldkit.spaces.trees import Array

_NUMBERS = {
    getattr(ca, f"OP_{name}"): number for number, name in enumerate(machine.OPERATIONS[:-1])
} | {ca.OP_CONSTPOW: machine.POW}

#: The `extra` of a graph that reads nothing else, for any number of rows.
NO_EXTRA: Array = np.zeros((1, 0))

Registers = list[int]


class Tape:
    """A straight list of instructions, perhaps with loops, for `machine.evaluate`.

    Attributes:
        code, registers: The two arrays that the machine takes.
        sizes: The lengths of the three inputs: observation, extra and action.
        outputs: How many numbers a run gives.
    """

    def __init__(self, code: Array, registers: Array, sizes: tuple[int, ...], outputs: int) -> None:
        self.code, self.registers = np.array(code, np.uint32), np.array(registers, np.float64)
        self.sizes, self.outputs = sizes, outputs

    def __reduce__(self) -> tuple[Any, ...]:
        # Building it anew makes the arrays writable, which those from shared memory are not.
        return Tape, (self.code, self.registers, self.sizes, self.outputs)

    def __call__(self, observations: Array, extras: Array, actions: Array) -> Array:
        """Return [B, outputs], for inputs [B or 1, size] in C order and float64."""
        size = len(actions) if len(actions) != 1 else len(observations)
        size = size if size != 1 else len(extras)
        if (observations.shape[1], extras.shape[1], actions.shape[1]) != self.sizes or not (
            len(observations) in (1, size) and len(extras) in (1, size)
        ):
            raise self._misfit(observations, extras, actions)
        out = np.empty((size, self.outputs))
        machine.evaluate_rows(self.code, self.registers, observations, extras, actions, out)
        return out

    def largest(self, observation: Array, extra: Array, action: Array) -> float:
        """Return the largest output for flat inputs, or NaN if any is NaN."""
        if (len(observation), len(extra), len(action)) != self.sizes:
            raise self._misfit(observation, extra, action)
        return machine.largest_output(self.code, self.registers, observation, extra, action)

    def _misfit(self, *given: Array) -> ValueError:
        shapes = ", ".join(str(array.shape) for array in given)
        return ValueError(f"the graph takes inputs of sizes {self.sizes}; received shapes {shapes}")


class Assembler:
    """Writes one tape. Each value gets a register of its own, and is worked out only once."""

    def __init__(self, *sizes: int) -> None:
        self._sizes = sizes
        self._registers: list[float] = []
        self._code: list[int] = []
        self._constants: dict[str, int] = {}
        self._known: dict[tuple[int, int, int], int] = {}
        self.inputs = [self._fresh(size) for size in sizes]

    def constant(self, value: float) -> int:
        if (key := float(value).hex()) not in self._constants:  # 0.0 and -0.0 differ
            self._constants[key] = len(self._registers)
            self._registers.append(value)
        return self._constants[key]

    def call(self, function: ca.Function, *arguments: Registers) -> list[Registers]:
        """Append a function of dense SX vectors. Return the registers of each of its results."""
        results = [[0] * function.nnz_out(i) for i in range(function.n_out())]
        slots = [0] * function.sz_w()
        for at in range(function.n_instructions()):
            operation = function.instruction_id(at)
            reads, writes = function.instruction_input(at), function.instruction_output(at)
            if operation in _NUMBERS:
                operands = slots[reads[0]], slots[reads[-1]]
                slots[writes[0]] = self._apply(_NUMBERS[operation], *operands)
            elif operation == ca.OP_CONST:
                slots[writes[0]] = self.constant(function.instruction_constant(at))
            elif operation == ca.OP_INPUT:
                slots[writes[0]] = arguments[reads[0]][reads[1]]
            elif operation == ca.OP_OUTPUT:
                results[writes[0]][writes[1]] = slots[reads[0]]
            else:
                names = [n for n in dir(ca) if n.startswith("OP_") and getattr(ca, n) == operation]
                raise ValueError(f"a graph cannot use CasADi's operation {names[0]}")
        return results

    def repeat(
        self, start: Registers, body: Callable[[Registers], tuple[Registers, int]], most: int
    ) -> Registers:
        """Append a loop that runs at least once and at most `most` times. Return what it carries.

        `body(carried)` appends one turn, and returns what to carry on and whether to go on.
        """
        *carried, turns = every = self._fresh(len(start) + 1)
        self._assign(every, [*start, self.constant(0.0)])
        first, before = len(self._code) // 4, dict(self._known)
        following, goes_on = body(carried)
        following = [*following, self._apply(machine.ADD, turns, self.constant(1.0))]
        within = self._apply(machine.LT, following[-1], self.constant(float(most)))
        goes_on = self._apply(machine.AND, goes_on, within)
        # A carried register that is read here may have been written by then, so it is copied.
        moved = [
            self._apply(machine.ASSIGN, new, new) if new != old and new in every else new
            for old, new in zip(every, following, strict=True)
        ]
        self._assign(every, moved)
        self._code += machine.REPEAT, first, goes_on, goes_on
        self._known = before  # the body's values are those of the turn before the last assignment
        return carried

    def tape(self, outputs: Sequence[int]) -> Tape:
        code = np.array([len(self._code) // 4, *self._code, *outputs])
        return Tape(code, np.array([*self._registers, 0.0]), self._sizes, len(outputs))

    def _apply(self, operation: int, x: int, y: int) -> int:
        if (target := self._known.get(key := (operation, x, y))) is None:
            target = self._known[key] = len(self._registers)
            self._registers.append(0.0)
            self._code += operation, target, x, y
        return target

    def _assign(self, targets: Registers, sources: Registers) -> None:
        for target, source in zip(targets, sources, strict=True):
            if target != source:
                self._code += machine.ASSIGN, target, source, source

    def _fresh(self, count: int) -> Registers:
        self._registers += [0.0] * count
        return list(range(len(self._registers) - count, len(self._registers)))
