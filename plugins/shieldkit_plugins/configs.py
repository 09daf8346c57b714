"""How configs spell the rules, the projectors and the scorers."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat

import shieldkit as sk
from shieldkit.config.options import Config, Function, import_option
from shieldkit_plugins.constraints.grid import GridMoves
from shieldkit_plugins.constraints.manhattan import ManhattanHazard

Numbers = float | list[float]
Imported = BeforeValidator(import_option)


class AllowConfig(Config):
    """A yes/no rule: function(observation, action) returns True where the action is allowed."""

    function: Function
    batched: bool = False
    static: bool = False
    safe_action: Annotated[Any, Imported] = None


class LimitConfig(AllowConfig):
    """Holds the value of function(observation, action) within bounds, or equal to a target."""

    at_most: Numbers | None = None
    at_least: Numbers | None = None
    equals: Numbers | None = None
    tolerance: Numbers | None = None


class GridConfig(Config):
    shape: tuple[int, int]
    moves: list[tuple[int, int]]


class ManhattanHazardConfig(Config):
    """Keeps the next cell at a Manhattan distance from fixed or moving hazards."""

    hazards: Annotated[list[list[FiniteFloat]] | list[FiniteFloat] | Function, Imported]
    next_position: Function | None = None
    grid: GridConfig | None = None
    min_distance: float = 1
    batched: bool = False
    static: bool | None = None


def manhattan_hazard(next_position: Any, grid: GridConfig | None, **options: Any) -> sk.Constraint:
    if (next_position is None) == (grid is None):
        raise sk.ConfigError("give one of next_position and grid")
    if grid is not None:
        next_position = GridMoves(grid.shape, grid.moves)
    return ManhattanHazard(next_position=next_position, **options)


class HalfspacesConfig(Config):
    """G @ action <= h, with fixed G and h or from function(observations)."""

    function: Function | None = None
    G: list[list[float]] | None = None
    h: list[float] | None = None


def halfspaces(function: Any, G: Any, h: Any) -> sk.Constraint:
    from shieldkit_plugins.constraints.halfspaces import Halfspaces  # loads numba

    if (function is None) == (G is None):
        raise sk.ConfigError("give either function, or G and h")
    return Halfspaces(function or G, h)


class ActionRateConfig(Config):
    """Limits how much a Box action may change from one step to the next."""

    max_change: Numbers
    initial: Numbers | None = None


class MaskingConfig(Config):
    """The best safe discrete action: by values, else by the scorers, else by a seeded draw."""


class LagrangianArgmaxConfig(Config):
    """The best safe discrete action, with the Lagrange multipliers that price safety."""

    multipliers: float | dict[str, float] | None = None


class LagrangianConfig(Config):
    """The nearest Box action that satisfies all constraints and the bounds together."""

    metric: list[float] | list[list[float]] | None = None


class MarginConfig(Config):
    """Prefers the safe action that is furthest inside its tightest limit."""

    constraints: list[str] | None = None
