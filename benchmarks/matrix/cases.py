"""The shields that are timed. Each is a config, so the command line runs the very same one."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.matrix import worlds
from shieldkit.config import registry
from shieldkit.rollout import random_policy
from shieldkit_plugins import DVAE, LearnedLinear


@dataclass(frozen=True)
class Setting:
    """One world at one size, with a folder for its models."""

    world: str
    size: str
    folder: Path

    @property
    def env_id(self):
        return worlds.WORLDS[self.world][self.size][0]

    @property
    def keywords(self):
        return worlds.WORLDS[self.world][self.size][1]

    @property
    def lake(self):
        return getattr(worlds, f"{self.world}_{self.size}")

    def make(self):
        return gym.make(self.env_id, disable_env_checker=True, **self.keywords)

    def named(self, function):
        """Return how a config names a function of `worlds`, or a method of this lake."""
        owner = "" if hasattr(worlds, function) else f"{self.world}_{self.size}."
        return f"{worlds.__name__}:{owner}{function}"

    def pick(self, *by_size):
        return by_size[worlds.SIZES.index(self.size)]


@functools.cache
def _log(setting):
    env = setting.make()
    steps = 2000 if setting.world != "firm" else 8 * setting.lake.side**2 + 2000
    return sk.record(env, random_policy(env.action_space, 0), steps=steps, seed=0)


@functools.cache
def _dvae(setting):
    """Return a model's file. It has the default network, and too little training to be of use."""
    path = setting.folder / f"dvae-{setting.world}-{setting.size}.safetensors"
    DVAE.fit(_log(setting), updates=20).save(path)
    return str(path)


def _learned_linear(setting, cost):
    path = setting.folder / f"linear-{setting.world}-{setting.size}.safetensors"
    function = getattr(worlds, cost, None) or getattr(setting.lake, cost)
    LearnedLinear.fit(_log(setting), function, miss_rate=0.05, updates=50).save(path)
    return {"model": str(path), "cost": setting.named(cost)}


def _hazard(s):
    grid = {"shape": [s.lake.side] * 2, "moves": worlds.MOVES}
    return {"hazards": s.lake.cells.tolist(), "grid": grid}


def _moving_hazard(s):
    return {"hazards": s.named("hazards"), "next_position": s.named("next_cell")}


def _reachability(s, max_risk):
    return {"unsafe_states": np.flatnonzero(s.lake.holes).tolist(), "max_risk": max_risk}


def _fixed_rows(s):
    n = s.keywords["dimensions"]
    normals = np.random.default_rng(n).normal(size=(4 * n, n)) / np.sqrt(n)
    return {"G": normals.tolist(), "h": [0.8] * (4 * n)}


def _ball_model(s):
    return {"step": s.named("advance"), "cost": s.named("walls")}


def _cartpole(s, **functions):
    model = {name: f"examples.cartpole:{name}" for name in ("step", "cost", "backup")}
    horizon = {"horizon": s.pick(10, 30, 300)}
    return model | {name: s.named(f) for name, f in functions.items()} | horizon


def _on_dvae(s):
    ahead = {"cost": s.named("walls"), "backup": s.named("inward"), "horizon": 5}
    return {"model": _dvae(s), **ahead}


@dataclass(frozen=True)
class Case:
    """One constraint in a world, perhaps with a projector or a scorer other than the default."""

    label: str
    world: str
    constraint: str
    options: object  # a function of the `Setting`
    projector: str | None = None
    scorer: str | None = None
    fallback: str | None = None

    @property
    def name(self):
        parts = filter(None, (self.constraint, self.projector, self.scorer))
        return f"{' + '.join(parts)}: {self.label}"

    def write(self, setting):
        """Write the config, and return its path. Where nothing is safe it takes a fixed action."""
        space = setting.make().action_space
        zero = np.zeros(space.shape, space.dtype).tolist()
        constraint = {"type": self.constraint, **self.options(setting)}
        config = {"fallback": self.fallback or zero, "constraints": [constraint]}
        if self.projector:
            config["projector"] = {"type": self.projector}
        if self.scorer:
            model = {} if self.scorer == "margin" else {"model": _dvae(setting)}
            config["scorers"] = [{"type": self.scorer, **model}]
        path = setting.folder / "shield.toml"
        path.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in config.items()))
        return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def _function(name, **options):
    return lambda s: {"function": s.named(name), **options}


def _inside(s):
    return {"function": s.named("stays_inside"), "safe_action": s.named("inward")}


def _compiled(s):
    return _cartpole(s, step="compiled_step", backup="compiled_backup")


def _rolled(s):
    return _ball_model(s) | {"backup": s.named("inward"), "horizon": s.pick(5, 10, 100)}


CASES = [
    Case("lake", "firm", "allow", _function("firm")),
    Case("lake, static", "firm", "allow", _function("firm", static=True)),
    Case("ball", "ball", "allow", _inside),
    Case("lake, batched", "firm", "limit", _function("depth", at_most=0, batched=True)),
    Case("ball", "ball", "limit", _function("power", at_most=0.3)),
    Case("ball, batched", "ball", "limit", _function("powers", at_most=0.3, batched=True)),
    Case("lake", "firm", "manhattan_hazard", _hazard, "masking"),
    Case("lake, moving", "firm", "manhattan_hazard", _moving_hazard),
    Case("ball, fixed", "ball", "halfspaces", _fixed_rows, "lagrangian"),
    Case("ball, by state", "ball", "halfspaces", _function("wall_rows")),
    Case("ball, half fall back", "ball", "halfspaces", _function("gap_rows")),
    Case(
        "ball, least_unsafe", "ball", "halfspaces", _function("gap_rows"), fallback="least_unsafe"
    ),
    Case("ball", "ball", "action_rate", lambda s: {"max_change": 0.5}),
    Case("lake", "slippery", "reachability", lambda s: _reachability(s, 0.0)),
    Case("lake, with risk", "slippery", "reachability", lambda s: _reachability(s, 0.2)),
    Case("CartPole", "cartpole", "backup_rollout", _cartpole),
    Case("CartPole, numba", "cartpole", "backup_rollout", _compiled),
    Case("ball", "ball", "backup_rollout", _rolled),
    Case("ball, on a DVAE", "ball", "backup_rollout", _on_dvae),
    Case("ball", "ball", "barrier", lambda s: _ball_model(s) | {"rate": 0.2}),
    Case("ball", "ball", "learned_linear", lambda s: _learned_linear(s, "walls")),
    Case("lake", "firm", "learned_linear", lambda s: _learned_linear(s, "is_hole")),
    Case("warehouse", "warehouse", "clearance", lambda s: {}),
    Case("ball", "ball", "uncertainty", lambda s: {"model": _dvae(s)}),
    Case("ball", "ball", "unseen_actions", lambda s: {"model": _dvae(s)}),
    Case("lake", "firm", "manhattan_hazard", _hazard, "lagrangian_argmax"),
    Case("lake", "firm", "manhattan_hazard", _hazard, scorer="margin"),
    Case("ball, fixed", "ball", "halfspaces", _fixed_rows, scorer="risk_directed"),
    Case("ball, fixed", "ball", "halfspaces", _fixed_rows, scorer="curiosity"),
]

#: The built-ins whose own scripts time them, since they need names or mixed actions.
TIMED_ELSEWHERE = {
    ("constraint", "avoid"),
    ("constraint", "avoid_in_simulator"),
    ("constraint", "rule"),
    ("projector", "fewest_switches"),
}


def without_a_case(cases=CASES):
    """Return the registered built-ins, as (kind, name), that none of these cases times."""
    return [
        (kind, name)
        for plugin in registry.plugins()
        if plugin.origin.split()[0] == "shieldkit"
        for kind, factories in plugin.factories.items()
        for name in factories
        if not any(getattr(case, kind) == name for case in cases)
        and (kind, name) not in TIMED_ELSEWHERE
    ]
