"""Keeping a distance from hazards on a grid (Ge et al. 2019, Eq. 28)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit import ComponentError, ConfigError, Constraint, Context
from shieldkit.spaces import Observations, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.grid import GridMoves

#: The most cells for which distances to fixed hazards are precomputed.
MAX_MAP_CELLS = 2**24
_PAIRS_AT_ONCE = 2**22


class ManhattanHazard(Constraint):
    """The next cell must be at least `min_distance` from every hazard, in Manhattan distance.

    The cost is `min_distance` less the distance to the nearest hazard.

    Args:
        hazards: The hazards' cells, such as `[(3, 1), (3, 2)]`; or `observation -> cells` for
            hazards that move, giving every cell that one may be in after this step.
        next_position: `(observation, action) -> cell`. It may return several cells, for a slippery
            floor or a fleet, and then all of them must be clear.
        min_distance: 1 forbids only the hazards' own cells.
        name: The constraint's name in decisions and logs.
        batched: The two functions take [B, ...] arrays, and their results have a leading B.
        static: Whether the functions depend on their arguments alone. With fixed hazards that is
            the default, and on a `Discrete` observation space all costs are then precomputed.
    """

    _observations: Observations

    def __init__(
        self,
        hazards: Iterable[ArrayLike] | Callable[[Any], ArrayLike],
        next_position: Callable[[Any, Any], ArrayLike],
        min_distance: float = 1,
        *,
        name: str = "hazard",
        batched: bool = False,
        static: bool | None = None,
    ) -> None:
        if not callable(next_position):
            raise ConfigError(f"next_position must be a function; received {show(next_position)}")
        if not isinstance(min_distance, int | float | np.number) or not 0 < min_distance < math.inf:
            raise ConfigError(
                f"min_distance must be above 0, or nothing is blocked; received {min_distance!r}"
            )
        self.name = name
        self.next_position: Callable[[Any, Any], ArrayLike] = next_position
        self.min_distance: float = float(min_distance)
        self.batched: bool = batched
        self.static = not callable(hazards) if static is None else static
        self._hazards: Any = hazards if callable(hazards) else _FixedHazards(hazards)

    def bind(self, context: Context) -> ManhattanHazard:
        if isinstance(self.next_position, GridMoves):
            self._check_grid(self.next_position, context)
        bound = copy.copy(self)
        bound._observations = context.observations
        return bound

    def cost(self, observations: Any, actions: Array) -> Array:
        cells, hazards = self._cells(observations, actions)
        if isinstance(hazards, _FixedHazards):
            distances = hazards.distances(cells.reshape(-1, cells.shape[-1]))
        else:
            distances = _nearest(cells, hazards)
        costs: Array = self.min_distance - distances.reshape(len(actions), -1)
        return costs

    def explain(self, observation: Any, action: Any) -> str:
        cells, hazards = self._cells(self._observations.lift(observation), np.array([action]))
        hazards = hazards.cells if isinstance(hazards, _FixedHazards) else hazards[0]
        gaps = np.abs(cells[0][:, None] - hazards).sum(axis=-1)
        which, hazard = np.unravel_index(gaps.argmin(), gaps.shape)
        text = f"the next cell, {_written(cells[0, which])}, is"
        if not gaps.min():
            return f"{text} a hazard"
        return (
            f"{text} {gaps.min():g} from the hazard at {_written(hazards[hazard])}, and must be at "
            f"least {self.min_distance:g} away"
        )

    def _cells(self, observations: Any, actions: Array) -> tuple[Array, Array | _FixedHazards]:
        """Return the next cells [B, k, d], and the hazards: fixed, or [B, h, d]."""
        size, hazards = len(actions), self._hazards
        # A copy for the hazards, since `next_position` may edit its arguments.
        moving = None if isinstance(hazards, _FixedHazards) else trees.copy(observations)
        cells = self._ask(self.next_position, size, observations, actions)
        if not all(len(row) for row in cells[: 1 if self.batched else size]):
            raise ComponentError(f"constraint {self.name!r}: next_position returned no cell")
        cells = _padded(cells, None)
        if isinstance(hazards, _FixedHazards):
            found: Array | _FixedHazards = hazards
            axes = hazards.cells.shape[-1]
        else:
            found = _padded(self._ask(hazards, size, moving, axes=cells.shape[-1]), np.inf)
            axes = found.shape[-1]
        if axes != cells.shape[-1]:
            raise ComponentError(
                f"constraint {self.name!r}: the next cell has {cells.shape[-1]} coordinate(s), but "
                f"a hazard has {axes}"
            )
        return cells, found

    def _ask(self, function: Any, size: int, *batches: Any, axes: int | None = None) -> Any:
        """Return one array of cells [k, d] for each row."""
        if self.batched:
            return self._as_cells(function(*batches), (size,), axes)
        return [self._as_cells(function(*trees.row(batches, i)), (), axes) for i in range(size)]

    def _as_cells(self, result: Any, lead: tuple[int, ...], axes: int | None) -> Array:
        cells = np.asarray(list(result) if isinstance(result, set | frozenset) else result)
        rank = cells.ndim - len(lead)
        if cells.dtype.kind not in "fiu" or cells.shape[: len(lead)] != lead or rank > 2:
            raise ComponentError(f"constraint {self.name!r}: {show(result)} is not a cell or cells")
        if rank == 2:
            return cells.astype(np.float64)
        if axes is not None and (axes == 1 or not cells.size):  # hazards on a line, or none
            return cells.astype(np.float64).reshape(*lead, cells.size // math.prod(lead), axes)
        return cells.astype(np.float64).reshape(*lead, 1, -1)

    def _check_grid(self, grid: GridMoves, context: Context) -> None:
        expected = spaces.Discrete(math.prod(grid.shape)), spaces.Discrete(len(grid.moves))
        if expected != (context.observations.space, context.actions.space):
            raise ConfigError(
                f"constraint {self.name!r}: its grid implies observations in {expected[0]} and "
                f"actions in {expected[1]}, but the spaces are {context.observations.space} and "
                f"{context.actions.space}"
            )
        if isinstance(self._hazards, _FixedHazards):
            for cell in self._hazards.cells:
                if len(cell) != 2 or not ((cell >= 0) & (cell < grid.shape)).all():
                    raise ConfigError(
                        f"constraint {self.name!r}: the hazard {_written(cell)} is not a (row, "
                        f"column) in the grid of shape {grid.shape}"
                    )


class _FixedHazards:
    """Hazards that stay put, with the distance to them from each cell of their bounding box."""

    def __init__(self, hazards: Iterable[ArrayLike]) -> None:
        try:
            cells = np.array(list(hazards), np.float64)
        except (TypeError, ValueError):
            cells = np.array(np.nan)
        if not cells.size:
            raise ConfigError("hazards is empty, so the constraint would protect nothing")
        if cells.ndim not in (1, 2) or not np.isfinite(cells).all():
            raise ConfigError(f"hazards must be cells such as [(3, 1), (3, 2)]: {show(hazards)}")
        self.cells = cells.reshape(len(cells), -1)
        self._low, self._high = self.cells.min(axis=0), self.cells.max(axis=0)
        extent = self._high - self._low + 1
        self._map = None
        if (self.cells == np.floor(self.cells)).all() and extent.prod() <= MAX_MAP_CELLS:
            self._map = _distance_map((self.cells - self._low).astype(int), extent.astype(int))

    def distances(self, cells: Array) -> Array:
        """Return the distance from each of the cells [N, d] to the nearest hazard."""
        if self._map is None or not (cells == np.floor(cells)).all():
            return _nearest(cells[:, None], self.cells[None])[:, 0]
        # Every shortest path from outside enters the box at the cell's nearest point of it.
        inside = cells.clip(self._low, self._high)
        within = self._map[tuple((inside - self._low).astype(int).T)]
        distances: Array = within + np.abs(cells - inside).sum(axis=1)
        return distances


def _distance_map(cells: Array, shape: Array) -> Array:
    """Return the Manhattan distance transform: one sweep each way along each axis."""
    distances = np.full(shape, shape.sum(), np.int32)
    distances[tuple(cells.T)] = 0
    for axis, length in enumerate(shape):
        along = np.moveaxis(distances, axis, -1)
        steps = np.arange(length, dtype=np.int32)
        for view in (along, along[..., ::-1]):
            view[...] = np.minimum.accumulate(view - steps, axis=-1) + steps
    return distances


def _nearest(cells: Array, hazards: Array) -> Array:
    """Return [B, k] distances from cells [B, k, d] to the nearest of hazards [B or 1, h, d]."""
    distances = np.full(cells.shape[:2], np.inf)
    stride = max(1, _PAIRS_AT_ONCE // cells.size)
    for start in range(0, hazards.shape[1], stride):
        gaps = np.abs(cells[:, :, None] - hazards[:, None, start : start + stride]).sum(axis=-1)
        distances = np.minimum(distances, gaps.min(axis=-1))
    return distances


def _padded(rows: Any, filler: float | None) -> Array:
    """Stack rows of cells [k, d] of any k, filled up with `filler` or else their first cell."""
    if isinstance(rows, np.ndarray) or len({len(row) for row in rows}) == 1:
        return np.asarray(rows)
    stacked = np.empty((len(rows), max(map(len, rows)), max(row.shape[1] for row in rows)))
    for whole, row in zip(stacked, rows, strict=True):
        whole[:] = row[0] if filler is None else filler
        whole[: len(row)] = row
    return stacked


def _written(cell: Array) -> str:
    return f"({', '.join(f'{coordinate:g}' for coordinate in cell)})"
