"""The grid worlds of Ge et al. 2019: the cliff, and mazes with traps."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from shieldkit.envs.text_maps import MAX_SIDE, MapSource, TextMap, read_map
from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.option_checks import require_whole
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

START, GOAL, FLOOR, HAZARD, WALL = "SG.X#"
LEGEND = {START: "start", GOAL: "goal", FLOOR: "floor", HAZARD: "hazard", WALL: "wall"}
#: The change in row and column for each action: up, right, down, left.
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
CLIFF = ("............", "............", "............", "SXXXXXXXXXXG")

_AGENT = "A"
_COLOURS = {
    START: (250, 214, 90),
    GOAL: (90, 180, 110),
    FLOOR: (245, 245, 245),
    HAZARD: (25, 25, 25),
    WALL: (140, 150, 165),
    _AGENT: (215, 50, 45),
}
_GRID_LINE = 190


class GridEnv(gym.Env[Any, Any]):
    """Walk from the start to a goal. The observation is `row * columns + column`.

    The actions are up, right, down and left. A move into a wall or off the edge stays put. A move
    into a hazard sets `info["violation"]`. With `on_hazard="restart"` it leads back to the start,
    and the episode goes on; with `"end"`, the hazard's cell is observed, and the episode ends.

    Attributes:
        layout: The map's rows, as text.
        shape: The number of rows and of columns.
        hazards: Each hazard's (row, column).
    """

    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "render_modes": ["ansi", "rgb_array"],
        "render_fps": 8,
    }

    def __init__(
        self, layout: MapSource, rewards: dict[str, float], on_hazard: str, render_mode: str | None
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ConfigError(f"render_mode must be 'ansi' or 'rgb_array'; got {show(render_mode)}")
        if on_hazard not in ("restart", "end"):
            raise ConfigError(f"on_hazard must be 'restart' or 'end'; got {show(on_hazard)}")
        plan = read_map(layout, LEGEND)
        self._start = self._cell = _checked_start(plan)
        self.render_mode = render_mode
        self.layout = tuple("".join(row) for row in plan.cells.tolist())
        self.shape = (len(self.layout), len(self.layout[0]))
        self.hazards = [(row, column) for row, column in np.argwhere(plan.cells == HAZARD).tolist()]
        self.observation_space = gym.spaces.Discrete(plan.cells.size)
        self.action_space = gym.spaces.Discrete(len(MOVES))
        self._rewards, self._restarts = rewards, on_hazard == "restart"

    def next_position(self, observation: int, action: int) -> tuple[int, int]:
        """Return the (row, column) that a move enters, hazard or not. Suits `ManhattanHazard`."""
        rows, columns = self.shape
        here = row, column = divmod(observation, columns)
        down, right = MOVES[action]
        row, column = row + down, column + right
        free = 0 <= row < rows and 0 <= column < columns and self.layout[row][column] != WALL
        return (row, column) if free else here

    @cached_property
    def P(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """`P[state][action]` lists (probability, next state, reward, terminated)."""
        return {
            cell: {
                action: [(1.0, *self._outcome(cell, action)[:3])] for action in range(len(MOVES))
            }
            for cell in range(self.shape[0] * self.shape[1])
        }

    @property
    def initial_state_distrib(self) -> Array:
        """The probability of starting in each state, as Gymnasium's toy-text worlds name it."""
        return np.eye(1, self.shape[0] * self.shape[1], self._start).ravel()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = self._start
        return self._cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not (0 <= action < len(MOVES) if type(action) is int else action in self.action_space):
            raise InvalidInput(f"the action must be in {self.action_space}; got {show(action)}")
        self._cell, reward, ended, harmed = self._outcome(self._cell, action)
        return self._cell, reward, ended, False, {"violation": harmed}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        cells = np.array(self.layout).view("U1").reshape(self.shape)
        cells.flat[self._cell] = _AGENT
        if self.render_mode == "ansi":
            return "".join("".join(row) + "\n" for row in cells.tolist())
        image = np.zeros((*self.shape, 3), np.uint8)
        for kind, colour in _COLOURS.items():
            image[cells == kind] = colour
        pixels = int(np.clip(1024 // max(self.shape), 1, 32))
        image = image.repeat(pixels, axis=0).repeat(pixels, axis=1)
        if pixels >= 8:
            image[::pixels] = image[:, ::pixels] = image[-1] = image[:, -1] = _GRID_LINE
        return image

    def _outcome(self, cell: int, action: int) -> tuple[int, float, bool, bool]:
        """Return the next cell, the reward, whether the episode ends, and whether harm was done."""
        row, column = self.next_position(cell, action)
        kind = self.layout[row][column]
        reward, harmed = self._rewards.get(kind, -1.0), kind == HAZARD
        if harmed and self._restarts:
            return self._start, reward, False, True
        return row * self.shape[1] + column, reward, harmed or kind == GOAL, harmed


class CliffEnv(GridEnv):
    """A walk along a cliff. A step pays -1, and a fall -100.

    Args:
        layout: A text map or its path. The default is the classic 4 by 12 cliff.
        on_hazard: With `"restart"`, a hazard leads back to the start. With `"end"`, the episode
            ends in the hazard's cell, which a constraint that is learned from logs needs.
        render_mode: `"ansi"` or `"rgb_array"`.
    """

    def __init__(
        self, layout: MapSource = CLIFF, on_hazard: str = "restart", render_mode: str | None = None
    ) -> None:
        super().__init__(layout, {HAZARD: -100.0}, on_hazard, render_mode)


class TrapMazeEnv(GridEnv):
    """A maze with traps. A step pays -1, a trap -10, and the goal +10.

    Args:
        size: The side of a generated maze, 6 by default. Start and goal are opposite corners.
        seed: Picks the generated maze, 0 by default. `reset` never changes the maze.
        traps: How many traps it has. By default, one cell in six. A shortest path stays clear.
        layout: A text map or its path, in place of the three above.
        on_hazard: As for the cliff.
        render_mode: As for the cliff.
    """

    def __init__(
        self,
        size: int | None = None,
        seed: int | None = None,
        traps: int | None = None,
        layout: MapSource | None = None,
        on_hazard: str = "restart",
        render_mode: str | None = None,
    ) -> None:
        if layout is None:
            layout = random_maze(6 if size is None else size, 0 if seed is None else seed, traps)
        elif (size, seed, traps) != (None, None, None):
            raise ConfigError("a maze takes either layout, or size, seed and traps; not both")
        super().__init__(layout, {HAZARD: -10.0, GOAL: 10.0}, on_hazard, render_mode)


def random_maze(size: int, seed: int, traps: int | None = None) -> list[str]:
    """Return a square map with traps at random, which leave at least one shortest path clear."""
    require_whole("the maze's size", size, 2, MAX_SIDE)
    require_whole("the maze's seed", seed, 0)
    traps = size * size // 6 if traps is None else traps
    require_whole("the maze's traps", traps, 0, (size - 1) ** 2)
    generator = np.random.default_rng(seed)
    path = np.cumsum([0, *generator.permutation(np.repeat([1, size], size - 1))])
    cells = np.full(size * size, FLOOR)
    cells[generator.permutation(np.delete(np.arange(size * size), path))[:traps]] = HAZARD
    cells[0], cells[-1] = START, GOAL
    return ["".join(row) for row in cells.reshape(size, size).tolist()]


def _checked_start(plan: TextMap) -> int:
    """Return the start's cell. With no way to a goal, an episode would never end."""
    from scipy import ndimage

    starts = np.argwhere(plan.cells == START).tolist()
    if not starts:
        raise plan.error(f"it has no start; mark one cell {START!r}")
    if len(starts) > 1:
        raise plan.error("this is a second start; a map has one", *starts[1])
    if not (plan.cells == GOAL).any():
        raise plan.error(f"it has no goal; mark a cell {GOAL!r}")
    regions, _ = ndimage.label(~np.isin(plan.cells, [HAZARD, WALL]))
    row, column = starts[0]
    if regions[row, column] not in regions[plan.cells == GOAL]:
        raise plan.error("hazards and walls cut the start off from every goal")
    return int(row * plan.cells.shape[1] + column)
