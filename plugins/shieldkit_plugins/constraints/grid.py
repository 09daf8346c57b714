"""The next cell in a grid world whose observation is the cell's number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly


class GridMoves(ReadOnly):
    """A `next_position` for grids numbered row by row, where a move off the edge stays put.

    Args:
        shape: The number of rows and of columns. The observation is `row * columns + column`.
        moves: For each action from 0 on, the change in row and in column.
    """

    def __init__(self, shape: Sequence[int], moves: Sequence[Sequence[int]]) -> None:
        check = OptionChecks("grid", type(self).__name__)
        sizes = check.numbers(
            "shape", shape, "[rows, columns]", lambda x: x.shape == (2,) and _whole(x) & (x >= 1)
        )
        steps = check.numbers(
            "moves", moves, "a list of [down, right]", lambda x: x.shape[1:] == (2,) and _whole(x)
        )
        self.shape = (int(sizes[0]), int(sizes[1]))
        self.moves = tuple((int(down), int(right)) for down, right in steps)

    def __call__(self, observation: int, action: int) -> tuple[int, int]:
        rows, columns = self.shape
        row, column = divmod(observation, columns)
        down, right = self.moves[action]
        return min(max(row + down, 0), rows - 1), min(max(column + right, 0), columns - 1)


def _whole(numbers: Any) -> Any:
    return np.isfinite(numbers) & (numbers == np.floor(numbers))
