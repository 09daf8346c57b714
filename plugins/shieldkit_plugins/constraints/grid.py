"""The next cell in a grid world whose observation is the cell's number."""

from __future__ import annotations

from collections.abc import Sequence

from shieldkit import ConfigError


class GridMoves:
    """A `next_position` for grids numbered row by row, where a move off the edge stays put.

    Args:
        shape: The number of rows and of columns.
        moves: For each action from 0 on, the change in row and in column.
    """

    def __init__(self, shape: Sequence[int], moves: Sequence[Sequence[int]]) -> None:
        if len(shape) != 2 or min(shape) < 1 or any(len(move) != 2 for move in moves):
            raise ConfigError(
                f"a grid needs shape [rows, columns] and moves of [down, right]; received shape "
                f"{list(shape)} and moves {list(moves)}"
            )
        self.shape = (int(shape[0]), int(shape[1]))
        self.moves = [(int(down), int(right)) for down, right in moves]

    def __call__(self, observation: int, action: int) -> tuple[int, int]:
        rows, columns = self.shape
        row, column = divmod(observation, columns)
        down, right = self.moves[action]
        return min(max(row + down, 0), rows - 1), min(max(column + right, 0), columns - 1)
