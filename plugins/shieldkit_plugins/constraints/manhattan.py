"""Keeping a distance from hazards on a grid (Ge et al. 2019, Eq. 28)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shieldkit import ComponentError, ConfigError, Constraint, Context, UnsafeSetup
from shieldkit.constraint import StepGraphs
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import Observations, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.variants import has_narrow_floats
from shieldkit_plugins.constraints.grid import GridMoves
from shieldkit_plugins.constraints.reachability.environments import table_if_any

if TYPE_CHECKING:
    from shieldkit.graphs import Graph

# Above this many fixed hazards, a search tree beats measuring the distance to each.
_FEW_HAZARDS = 64
_PAIRS_AT_ONCE = 2**22


class ManhattanHazard(Constraint, ReadOnly):
    """The next cell must be at least `min_distance` from every hazard, in Manhattan distance.

    The cost is `min_distance` less the distance to the nearest hazard (Ge et al. 2019, Eq. 28). It
    looks one step ahead, and trusts `next_position`.

    Args:
        hazards: The hazards' cells, such as `[(3, 1), (3, 2)]`; or `observation -> cells` for
            hazards that move, giving every cell that one may be in after this step.
        next_position: `(observation, action) -> cell`. It may return several cells, for a slippery
            floor or a fleet, and then all of them must be clear.
        min_distance: 1 forbids only the hazards' own cells.
        name: The constraint's name in decisions and logs.
        batched: The two functions take [B, ...] arrays, and their results have a leading B.
        static: Promises that the functions depend on their arguments alone, so that costs may be
            precomputed. The default is True only for fixed hazards with a `GridMoves`.

    Raises:
        UnsafeSetup: The environment has a table `P`, in which a move that `GridMoves` calls clear
            of the fixed hazards is not, as on slippery ice.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import GridMoves, ManhattanHazard
        >>> moves = GridMoves(shape=(4, 12), moves=[(-1, 0), (0, 1), (1, 0), (0, -1)])
        >>> cliff = ManhattanHazard([(3, column) for column in range(1, 11)], moves)
        >>> env = sk.wrap(gym.make("CliffWalking-v1"), [cliff])
        >>> _ = env.reset(seed=0), env.step(1)
        >>> env.decision.details
        {'hazard': 'the next cell, (3, 1), is a hazard'}
    """

    _observations: Observations
    _action_space: spaces.Space[Any]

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
        self.name = name
        check = OptionChecks("constraint", name)
        self.next_position = check.function("next_position", next_position, "(observation, action)")
        wanted = "a number above 0, or nothing is blocked"
        self.min_distance = check.number(
            "min_distance", min_distance, wanted, lambda x: 0 < x < math.inf
        )
        self.batched = check.flag("batched", batched)
        if static is None:  # a subclass of `GridMoves` may read anything
            static = type(next_position) is GridMoves and not callable(hazards)
        self.static = check.flag("static", static)
        self._hazards = hazards if callable(hazards) else _fixed_cells(hazards, check)
        self._tree = None
        if not callable(self._hazards) and len(self._hazards) > _FEW_HAZARDS:
            from scipy.spatial import KDTree

            self._tree = KDTree(self._hazards)

    def bind(self, context: Context) -> ManhattanHazard:
        if isinstance(self.next_position, GridMoves):
            self._check_grid(self.next_position, context)
        bound = copy.copy(self)
        bound._observations, bound._action_space = context.observations, context.actions.space
        # Beside a constraint that looks ahead, this one is a rule on where to head.
        guards = self.name not in context.soft and not any(
            other.looks_ahead for other in context.constraints
        )
        if guards and type(self.next_position) is GridMoves and context.env is not None:
            bound._check_table(self.next_position, context.env)
        return bound

    def cost(self, observations: Any, actions: Array) -> Array:
        return self._shortfalls(*self._places(observations, actions))

    def step_graphs(self) -> StepGraphs:
        rounds = self.static and has_narrow_floats(self._observations.space)
        rounded = partial(self._graph, True) if rounds else None
        return StepGraphs(self._graph(False), defines=self.static, rounded=rounded)

    def _graph(self, nearly: bool) -> Graph:
        from shieldkit.tracing.tracer import trace  # loads CasADi
        from shieldkit.tracing.traces import graph_of

        sides = [self._observations.space, self._action_space]
        axes: list[int] = []  # that of the next cell, which is traced first

        def traced(part: str, function: Any, arguments: int) -> Any:
            def read(result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
                cells = as_array(result)
                if cells.dtype.kind not in "fiu" or cells.ndim - self.batched > 2 or not cells.size:
                    raise ValueError("expected a cell or cells")
                axes.append(cells.shape[-1] if cells.ndim > self.batched else 1)
                return cells.astype(float).reshape(size, -1)

            options = {"batched": self.batched, "static": self.static, "nearly": nearly}
            return trace(part, function, sides[:arguments], read, Readings(), **options)

        moved = traced("next_position", self.next_position, 2)
        moving = traced("hazards", self._hazards, 1) if callable(self._hazards) else None

        def costs(observation: Any, action: Any) -> Any:
            hazards: Any = self._hazards if moving is None else moving(observation)
            hazards = hazards.reshape(-1, axes[0]) if moving else hazards
            if hazards.shape[1] != axes[0]:
                raise ValueError("the next cell and the hazards have different coordinates")
            cells = moved(observation, action).reshape(-1, 1, axes[0])
            return self.min_distance - abs(cells - hazards).sum(axis=2).min(axis=1)

        return graph_of(costs, *moved.sizes)

    def explain(self, observation: Any, action: Any) -> str:
        cells, hazards = self._places(self._observations.lift(observation), np.array([action]))
        listed = hazards[0]
        gaps = np.abs(cells[0][:, None] - listed).sum(axis=-1)
        which, hazard = divmod(int(gaps.argmin()), len(listed))
        text = f"the next cell, {_written(cells[0, which])}, is"
        if not (gap := gaps.item(which, hazard)):
            return f"{text} a hazard"
        return (
            f"{text} {gap:g} from the hazard at {_written(listed[hazard])}, and must be at least "
            f"{self.min_distance:g} away"
        )

    def _shortfalls(self, cells: Array, hazards: Array) -> Array:
        if self._tree is not None and np.isfinite(cells).all():
            distances = self._tree.query(cells, p=1)[0]
        else:
            distances = _nearest(cells, hazards)
        shortfalls: Array = self.min_distance - distances
        return shortfalls

    def _places(self, observations: Any, actions: Array) -> tuple[Array, Array]:
        """Return the next cells [B, k, d], and the hazards [B, h, d], or [1, h, d] if fixed."""
        # A copy for the hazards, since `next_position` may edit its arguments.
        kept = trees.copy(observations) if callable(self._hazards) else None
        rows = self._ask(self.next_position, len(actions), observations, actions)
        if not all(map(len, rows[:1] if self.batched else rows)):
            raise ComponentError(f"constraint {self.name!r}: next_position returned no cell")
        cells = _padded(rows, None)
        axes = cells.shape[-1]
        if callable(self._hazards):
            hazards = _padded(self._ask(self._hazards, len(cells), kept, axes=axes), np.inf)
        else:
            hazards = self._hazards[None]
        if hazards.shape[-1] != axes:
            raise ComponentError(
                f"constraint {self.name!r}: the next cell has {axes} coordinate(s), but a hazard "
                f"has {hazards.shape[-1]}"
            )
        return cells, hazards

    def _ask(self, function: Any, size: int, *batches: Any, axes: int | None = None) -> Any:
        """Return one array of cells [k, d] for each row."""
        if self.batched:
            return self._as_cells(function(*batches), (size,), axes)
        return [self._as_cells(c, (), axes) for c in map(function, *map(trees.rows, batches))]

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
        for cell in () if callable(self._hazards) else self._hazards:
            if len(cell) != 2 or not ((cell >= 0) & (cell < grid.shape)).all():
                raise ConfigError(
                    f"constraint {self.name!r}: the hazard {_written(cell)} is not a (row, "
                    f"column) in the grid of shape {grid.shape}"
                )

    def _check_table(self, grid: GridMoves, env: Any) -> None:
        """Raise if, by the environment's own table, a move that looks clear is not."""
        if callable(self._hazards) or (table := table_if_any(env)) is None:
            return
        cells = np.indices(grid.shape).reshape(2, -1, 1).transpose(1, 2, 0).astype(np.float64)
        clear = self._shortfalls(cells, self._hazards[None])[:, 0] <= 0
        states, actions = table.unpair(table.owners())
        for at in np.flatnonzero(clear[states] & ~clear[table.successor]).tolist():
            state, action = states.item(at), actions.item(at)
            if clear[np.ravel_multi_index(expected := grid(state, action), grid.shape)]:
                raise UnsafeSetup(
                    f"constraint {self.name!r} takes action {action} to lead from "
                    f"{_written(cells[state, 0])} to {expected}, but by the environment's table it "
                    f"may lead to {_written(cells[table.successor[at], 0])}, too near a hazard. "
                    "Correct the moves, or on slippery ground use Reachability"
                )


def _fixed_cells(hazards: Iterable[ArrayLike], check: OptionChecks) -> Array:
    cells = check.numbers(
        "hazards",
        list(hazards) if np.iterable(hazards) and not isinstance(hazards, str) else hazards,
        "one or more cells, such as [(3, 1), (3, 2)], or a function",
        lambda x: x.size and x.ndim in (1, 2) and np.isfinite(x),
    )
    return cells.reshape(len(cells), -1)


def _nearest(cells: Array, hazards: Array) -> Array:
    """Return [B, k] distances from cells [B, k, d] to the nearest of hazards [B or 1, h, d]."""
    if hazards.shape[1] > 1 and cells.size * hazards.shape[1] > _PAIRS_AT_ONCE:
        return np.minimum(*(_nearest(cells, half) for half in np.array_split(hazards, 2, axis=1)))
    # As [d, h, k, B], since NumPy is slow to reduce along a short last axis.
    gaps = np.abs(np.subtract(cells.T[:, None], hazards.T[:, :, None], order="C"))
    distances: Array = gaps.sum(axis=0).min(axis=0, initial=np.inf).T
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
    return f"({', '.join(f'{coordinate:g}' for coordinate in cell.tolist())})"
