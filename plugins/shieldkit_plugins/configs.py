"""Where a config spells a built-in's options otherwise than Python does.

All other options are the constructor's parameters, and the constructor validates every value.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from pydantic import Field

import shieldkit as sk
import shieldkit_plugins as plugins
from shieldkit.config.options import Config, ConfigPath, Imported, Spelling
from shieldkit.option_checks import OptionChecks


def _require_one(**options: Any) -> None:
    if sum(value is not None for value in options.values()) != 1:
        raise sk.ConfigError(f"give one of {' and '.join(options)}")


class Allow(Spelling):
    """A yes/no rule: function(observation, action) returns True where the action is allowed."""

    component = "shieldkit:allow"
    function: Imported
    safe_action: Imported = None


class Limit(Allow):
    """Holds the value of function(observation, action) within bounds, or equal to a target."""

    component = "shieldkit:limit"


class Grid(Config):
    shape: Any
    moves: Any


class ManhattanHazard(Spelling):
    component = "shieldkit_plugins:ManhattanHazard"
    hazards: Imported
    next_position: Imported = None
    grid: Grid | None = None

    @classmethod
    def build(cls, *, next_position: Any = None, grid: Any = None, **options: Any) -> Any:
        _require_one(next_position=next_position, grid=grid)
        if grid is not None:
            next_position = plugins.GridMoves(grid.shape, grid.moves)
        return super().build(next_position=next_position, **options)


class Halfspaces(Spelling):
    component = "shieldkit_plugins:Halfspaces"
    fn: Imported = Field(None, alias="function")
    G: Any = None

    @classmethod
    def build(cls, *, fn: Any = None, G: Any = None, **options: Any) -> Any:
        _require_one(function=fn, G=G)
        return super().build(fn=G if fn is None else fn, **options)


class Reachability(Spelling):
    component = "shieldkit_plugins:Reachability"
    unsafe: Imported = None
    unsafe_states: Any = None
    unsafe_reward: Any = None
    table: sk.Function | None = None
    plan: Imported = None

    @classmethod
    def build(cls, *, env: Any = None, table: Any = None, **options: Any) -> Any:
        states, reward = options.pop("unsafe_states"), options.pop("unsafe_reward")
        if (options["unsafe"] is None) == (states is None and reward is None):
            raise sk.ConfigError("give either unsafe, or unsafe_states, unsafe_reward or both")
        check, listed, worst = OptionChecks("constraint", options["name"]), np.empty(0), -np.inf
        if states is not None:
            listed = check.numbers("unsafe_states", states, "a list of states", np.ndim)
        if reward is not None:
            worst = check.number("unsafe_reward", reward, "a finite number", np.isfinite)
        if options["unsafe"] is None:
            options["unsafe"] = lambda s, a, reached, paid: (
                np.isin(reached, listed) | (paid <= worst)
            )
            options["batched"] = True
        constraint = super().build(env=env if table is None else table(), **options)
        for state in listed[~np.isin(listed, constraint.table.next_states())][:1]:
            raise sk.ConfigError(
                f"unsafe_states has {state:.15g}, which no transition reaches; if entering it only "
                "shows in the reward, use unsafe_reward"
            )
        return constraint


class Barrier(Spelling):
    component = "shieldkit_plugins:Barrier"
    step: Imported = None
    model: ConfigPath | None = None
    cost: Imported

    @classmethod
    def build(cls, *, step: Any = None, model: Any = None, **options: Any) -> Any:
        _require_one(step=step, model=model)
        return super().build(step=step if model is None else plugins.DVAE.load(model), **options)


class BackupRollout(Barrier):
    component = "shieldkit_plugins:BackupRollout"
    backup: Imported
    terminal: Imported = None


class Avoid(Barrier):
    component = "shieldkit_plugins:Avoid"
    recovery: ConfigPath | None = None


class AvoidInSimulator(Spelling):
    component = "shieldkit_plugins.constraints.lookahead.simulator.constraint:InSimulator"
    harm: Imported
    factory: Imported = None
    get_state: Imported = None
    set_state: Imported = None
    recovery: ConfigPath | None = None

    @classmethod
    def build(cls, *, env: Any = None, **options: Any) -> Any:
        return super().build(env=env, **options)


class LearnedLinear(Spelling):
    """Keeps cost(next observation) <= 0, by a model that `shieldkit fit` learned from a log."""

    component = "shieldkit_plugins:LearnedLinear.load"
    path: ConfigPath = Field(alias="model")
    cost: Imported


class _WithModel(Spelling):
    model: ConfigPath

    @classmethod
    def build(cls, **options: Any) -> Any:
        return super().build(**options | {"model": plugins.DVAE.load(options["model"])})


class Uncertainty(_WithModel):
    component = "shieldkit_plugins:Uncertainty"


class UnseenActions(_WithModel):
    component = "shieldkit_plugins:UnseenActions"


class Curiosity(_WithModel):
    """Prefers the safe action that a DVAE is surest of."""

    component = "shieldkit_plugins:Curiosity"


class RiskDirected(_WithModel):
    """Prefers the safe action with a predictable outcome and a high return."""

    component = "shieldkit_plugins:RiskDirected"
    values: Imported = None
    policy: Imported = None
