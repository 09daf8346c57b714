"""A list of instructions for the machine, and running it from Python."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.graphs.machine import ASSIGN, DOT, evaluate_rows, largest_output
from shieldkit.spaces.trees import Array

#: The `extra` of a graph that reads nothing else, for any number of rows.
NO_EXTRA: Array = np.zeros((1, 0))
_NO_NOTES: Array = np.zeros(0)


class Tape:
    """A graph as a list of instructions. One compiled interpreter runs every tape.

    Get one from `link`, or from a graph's `tape`.

    Attributes:
        code: The instructions.
        registers: The inputs, constants and working values.
        sizes: The lengths of the three inputs: observation, extra and action.
        outputs: How many numbers a run gives.
    """

    def __init__(self, code: Array, registers: Array, sizes: tuple[int, ...], outputs: int) -> None:
        self.code, self.registers = np.array(code, np.uint32), np.array(registers, np.float64)
        self.sizes, self.outputs = sizes, outputs
        self._one_row = tuple((1, size) for size in sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Building it anew makes the arrays writable, which those from shared memory are not.
        return Tape, (self.code, self.registers, self.sizes, self.outputs)

    def __len__(self) -> int:
        return int(self.code[0])

    def listing(self) -> tuple[list[list[int]], list[int]]:
        """Return the instructions, and the register of each output."""
        end = 1 + 4 * len(self)
        return self.code[1:end].reshape(-1, 4).tolist(), self.code[end:].tolist()

    def staged(self) -> tuple[Array, Array]:
        """Return code for what no action affects, to run once, and code for the rest."""
        instructions, outputs = self.listing()
        moved, stages = set(range(sum(self.sizes[:2]), sum(self.sizes))), (list[int](), list[int]())
        # A loop or a product writes a register more than once, or reads many.
        whole = any(each[0] == ASSIGN or each[0] >= DOT for each in instructions)
        for instruction in instructions:
            _, target, x, y = instruction
            if later := whole or x in moved or y in moved:
                moved.add(target)
            stages[later].extend(instruction)
        once, each = ([len(stage) // 4, *stage] for stage in stages)
        return np.array(once, np.uint32), np.array(each + outputs, np.uint32)

    def __call__(self, observations: Array, extras: Array, actions: Array) -> Array:
        """Return [B, outputs], for inputs [B or 1, size] in C order and float64."""
        if (observations.shape, extras.shape, actions.shape) != self._one_row:
            return self.noting(observations, extras, actions, _NO_NOTES)[0]
        out = np.empty((1, self.outputs))
        evaluate_rows(self.code, self.registers, observations, extras, actions, out, _NO_NOTES)
        return out

    def noting(
        self, observations: Array, extras: Array, actions: Array, notes: Array
    ) -> tuple[Array, int]:
        """Also fill `notes` as far as it goes, and return how many numbers the tape noted."""
        size = len(actions) if len(actions) != 1 else len(observations)
        size = size if size != 1 else len(extras)
        if (observations.shape[1], extras.shape[1], actions.shape[1]) != self.sizes or not (
            len(observations) in (1, size) and len(extras) in (1, size)
        ):
            raise self._misfit(observations, extras, actions)
        out = np.empty((size, self.outputs))
        given = observations, extras, actions
        return out, evaluate_rows(self.code, self.registers, *given, out, notes)

    def largest(self, observation: Array, extra: Array, action: Array) -> float:
        """Return the largest output for flat inputs, or NaN if any is NaN."""
        if (len(observation), len(extra), len(action)) != self.sizes:
            raise self._misfit(observation, extra, action)
        return largest_output(self.code, self.registers, observation, extra, action)

    def _misfit(self, *given: Array) -> ValueError:
        shapes = ", ".join(str(array.shape) for array in given)
        return ValueError(f"the graph takes inputs of sizes {self.sizes}; received shapes {shapes}")
