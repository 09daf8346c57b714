"""What a function does to symbols, as it does it: operations, branches and refusals."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np

from shieldkit.graphs import machine
from shieldkit.graphs.assembler import Assembler
from shieldkit.spaces.trees import Array

#: The most operations in one function's trace, and the most branches on one path through it.
MAX_OPERATIONS = 60_000
MAX_BRANCHES = 32
#: The key that marks the globals of an isolated function.
ISOLATED = "__isolated__"

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Refusal(BaseException):
    """The trace cannot go on. It is no `Exception`, so the function is unlikely to catch it."""

    def __init__(self, reason: str, line: str | None = None) -> None:
        super().__init__(reason, line)
        self.reason, self.line = reason, line


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return `file:line` of the traced code's innermost frame, outside libraries if any is."""
    places = [(f.f_code.co_filename, line) for f, line in frames if ISOLATED in f.f_globals]
    own = [place for place in places if not place[0].startswith(_LIBRARIES)]
    return next((f"{file}:{line}" for file, line in own or places), None)


class Recorder:
    """Appends operations on arrays of registers to an assembler.

    Attributes:
        valid: The register that is zero where the trace does not hold, as past a table's end.
        forced: The answers to give to the next branches. Any further one is taken.
        branches: Each condition met so far, with its answer.
        last_branch: The `file:line` of the latest of them.
        layers: The vector and the fixed matrix of each large product.
        spare: Input registers that are free to stand for the results of such products.
        reached: The code of each function that the traced one could call.
        narrow: Whether float32 is traced, as it is where the observation holds some.
        nearly: Whether float32 results may then be off in their last bits.
        refusal: The first refusal. It voids the trace even if the function caught it.
    """

    narrow = nearly = False

    def __init__(self, assembler: Assembler, limit: float = MAX_OPERATIONS) -> None:
        self.assembler, self._limit = assembler, limit
        self.refusal: Refusal | None = None
        self.last_branch: str | None = None
        self.work = 0
        self.layers: list[tuple[list[int], Array]] = []
        self.spare: list[int] = []
        self.reached: dict[CodeType, None] = {}
        self.begin(())

    def begin(self, forced: Iterable[bool]) -> None:
        """Start one path through the function."""
        self.valid, self.forced = self.assembler.constant(1.0), list(forced)
        self.branches: dict[int, bool] = {}

    def refuse(self, reason: str) -> NoReturn:
        refusal = Refusal(reason, users_line(traceback.walk_stack(sys._getframe())))
        self.refusal = self.refusal or refusal
        raise refusal

    def spend(self, operations: int) -> None:
        """Refuse before work that would pass the limit. Paths repeat work, so they get more."""
        self.work += operations
        if len(self.assembler) + operations > self._limit or self.work > 8 * self._limit:
            self.refuse(f"it takes more than {self._limit:,} operations, where NumPy does better")

    def constants(self, values: Any) -> Array:
        values = np.asarray(values, np.float64)
        registers = list(map(self.assembler.constant, values.ravel().tolist()))
        return np.array(registers, np.int64).reshape(values.shape)

    def apply(self, operation: int, x: Any, y: Any = None) -> Array:
        """Apply an operation to registers, element by element. A Python float is a constant."""
        x = self.constants(x) if type(x) is float else np.asarray(x)
        y = x if y is None else self.constants(y) if type(y) is float else np.asarray(y)
        if x.shape != y.shape:
            x, y = np.broadcast_arrays(x, y)
        self.spend(x.size)
        apply, pairs = (
            self.assembler.apply,
            zip(x.ravel().tolist(), y.ravel().tolist(), strict=True),
        )
        return np.array([apply(operation, *pair) for pair in pairs], np.int64).reshape(x.shape)

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Array:
        given = (
            self.constants(v) if type(v) is float else v for v in (condition, chosen, otherwise)
        )
        conditions, *sides = np.broadcast_arrays(*given)
        self.spend(3 * conditions.size)
        picked = map(self._pick, *(each.ravel().tolist() for each in (conditions, *sides)))
        return np.array(list(picked), np.int64).reshape(conditions.shape)

    def layer(self, vector: list[int], matrix: Array) -> list[int]:
        """Cut the trace at `vector @ matrix`, which the machine has a quicker way to work out."""
        self.layers.append((vector, matrix))
        results, self.spare = self.spare[: matrix.shape[1]], self.spare[matrix.shape[1] :]
        return results

    def require(self, conditions: Any) -> None:
        """Make the trace invalid wherever one of these registers is zero."""
        for condition in np.ravel(conditions).tolist():
            if self.valid in self.assembler.constants:
                self.valid = self.assembler.apply(machine.AND, condition, condition)
            else:
                self.valid = self.assembler.apply(machine.AND, self.valid, condition)

    def branch(self, condition: int) -> bool:
        """Answer an `if` on a symbol. The tracer runs the function again for the other answer."""
        if condition not in self.branches:
            if len(self.branches) == MAX_BRANCHES:
                self.refuse(f"it branches on its arguments more than {MAX_BRANCHES} times in a row")
            self.last_branch = users_line(traceback.walk_stack(sys._getframe()))
            self.branches[condition] = self.forced.pop(0) if self.forced else True
        return self.branches[condition]

    def _pick(self, condition: int, chosen: int, otherwise: int) -> int:
        apply, known = self.assembler.apply, self.assembler.constants.get(condition)
        if known is not None or chosen == otherwise:
            return chosen if known else otherwise
        if otherwise == self.assembler.constant(-0.0):
            return apply(machine.IF_ELSE_ZERO, condition, chosen)
        return apply(
            machine.ADD,
            apply(machine.IF_ELSE_ZERO, condition, chosen),
            apply(machine.IF_ELSE_ZERO, apply(machine.NOT, condition, condition), otherwise),
        )
