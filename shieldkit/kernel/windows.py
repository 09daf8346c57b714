"""Sums over the last steps, in the same time for any window, and with nothing to drift.

A running total that subtracts what leaves it keeps the rounding of values that are long gone, and
never recovers from a NaN. So nothing is subtracted here. The steps are cut into blocks of half a
window, and a sum has three parts: the end of an old block, one whole block, and the current block
so far. While a block fills, the sums of each end of the block before it are made, one in a step.
"""

from __future__ import annotations

from collections.abc import Mapping

import numba
import numpy as np

from shieldkit.compiling import inlined, njit
from shieldkit.errors import ConfigError
from shieldkit.spaces.trees import Array

# A window's memory starts with these. Two rings follow: the values, and the sums of blocks' ends.
_STEPS, _CURRENT, _WHOLE, _LAST, _HEAD = range(5)


class Windows:
    """The past that one constraint's `window_sums` need, in each environment. It is never copied.

    Attributes:
        memory: A row for each environment.
    """

    def __init__(self, lengths: Mapping[int, int], state: Array | None, label: str) -> None:
        layout, width = [], 0
        for place, length in lengths.items():
            if state is None or state.ndim != 1 or not 0 <= place < len(state) - 1 or length < 1:
                raise ConfigError(
                    f"{label}: window_sums gives {place}: {length}; it needs a place before the "
                    "last in a state that is a vector, and a length of 1 or more"
                )
            layout.append((place, length, width))
            width += window_size(length)
        self._layout = np.array(layout, np.int64)
        self._heads = (self._layout[:, 2:] + np.arange(_HEAD)).ravel()
        self.memory: Array = np.zeros((1, width))

    def slide(self, rows: int | Array, states: Array) -> None:
        """Take in the values of these environments' new states, and write the sums into them."""
        _slide(self._layout, self.memory, np.array(rows, np.int64, ndmin=1), states)

    def leaving(self, rows: int | Array, steps: int) -> list[Array]:
        """Return for each window the values that leave it in the next steps, oldest first."""
        rows, found = np.array(rows, np.int64, ndmin=1), []
        for _, length, start in self._layout.tolist():
            found.append(np.empty((len(rows), min(steps, length))))
            _leaving(self.memory, rows, start, length, found[-1])
        return found

    def reset(self, rows: Array | None) -> None:
        # The rings are written before they are read, so they need no clearing.
        self.memory[slice(None) if rows is None else rows[:, None], self._heads] = 0.0

    def grow(self, size: int) -> None:
        if size > len(self.memory):
            old, self.memory = self.memory, np.zeros((size, self.memory.shape[1]))
            self.memory[: len(old)] = old

    def __setstate__(self, state: dict[str, Array]) -> None:
        self.__dict__ = {key: array.copy() for key, array in state.items()}  # writable again


@inlined
def slide_window(own: Array, length: int, value: float) -> float:
    """Take a value into one window's memory, and return the sum. Export translates this to C."""
    size, half, step = length + 1, max(length // 2, 1), int(own[_STEPS])
    values, ends = own[_HEAD:], own[_HEAD + size :]
    block = step - step % half  # where the current one starts
    if step == block:
        own[_WHOLE], own[_CURRENT] = own[_CURRENT], 0.0
    values[step % size] = value
    own[_CURRENT] += value
    if block:
        back = block - 1 - (step - block)
        ends[back % size] = values[back % size]
        if step > block:
            ends[back % size] += ends[(back + 1) % size]

    total, first = own[_CURRENT], step - length + 1
    if first < block:
        total += own[_WHOLE]
    if 0 <= first < block - half:
        total += ends[first % size]
    # The order of the additions changes as the window slides. That must not lift a total
    # that was just at its limit over it, or no action would be left.
    judged = own[_LAST] + value
    leaving = values[(first - 1) % size] if first > 0 else 0.0
    if (leaving >= 0.0 and total > judged) or (leaving <= 0.0 and total < judged):
        total = judged
    own[_LAST] = total
    own[_STEPS] = step + 1
    return float(total)


@inlined
def leaving_value(own: Array, length: int, ahead: int) -> float:
    """Return the value that leaves a window `ahead` steps after the next. Export translates it."""
    when = int(own[_STEPS]) - length + ahead
    return 0.0 if when < 0 else float(own[_HEAD + when % (length + 1)])


def window_size(length: int) -> int:
    return _HEAD + 2 * (length + 1)


_INTEGERS, _ROWS = numba.int64[:, ::1], numba.float64[:, ::1]


# A fixed signature compiles on import, and so never in a decision.
@njit([(_INTEGERS, _ROWS, numba.int64[::1], _ROWS)])
def _slide(layout: Array, memory: Array, rows: Array, states: Array) -> None:
    for at, row in enumerate(rows):
        for window in range(len(layout)):
            place, length, start = layout[window, 0], layout[window, 1], layout[window, 2]
            states[at, place + 1] = slide_window(memory[row, start:], length, states[at, place])


@njit([(_ROWS, numba.int64[::1], numba.int64, numba.int64, _ROWS)])
def _leaving(memory: Array, rows: Array, start: int, length: int, values: Array) -> None:
    for at, row in enumerate(rows):
        for ahead in range(values.shape[1]):
            values[at, ahead] = leaving_value(memory[row, start:], length, ahead)
