"""A built-in's options mean the same in Python and in a config, and cannot change afterwards."""

import subprocess
import sys

import gymnasium as gym
import numba
import numpy as np
import pytest

import shieldkit as sk
import shieldkit_plugins as plugins
from shieldkit.config.hookspecs import resolved
from shieldkit.read_only import ReadOnly
from shieldkit_plugins import ActionRate, Halfspaces, Lagrangian
from tests.worlds import cliff_hazard

MASS = "shieldkit.envs.point_mass"
AHEAD = {"step": f"{MASS}:advance", "cost": f"{MASS}:intrusion"}
HAZARD = {"hazards": [[0, 1]], "next_position": "operator:add"}


@pytest.mark.parametrize(
    ("kind", "options", "option", "value"),
    [
        ("action_rate", {}, "max_change", -1),
        ("action_rate", {}, "max_change", "0.5"),
        ("action_rate", {"max_change": 1}, "initial", [0, np.inf]),
        ("manhattan_hazard", HAZARD, "static", "false"),
        ("manhattan_hazard", HAZARD, "batched", 1),
        ("manhattan_hazard", HAZARD, "min_distance", True),
        ("manhattan_hazard", HAZARD, "hazards", [[0, 1], [2]]),
        ("manhattan_hazard", HAZARD, "next_position", 3),
        ("barrier", AHEAD, "rate", 0),
        ("barrier", AHEAD | {"rate": 1}, "margin", [0.1, np.nan]),
        ("backup_rollout", AHEAD | {"backup": f"{MASS}:brake"}, "horizon", 2.5),
        ("lagrangian", {}, "metric", [1, np.inf]),
        ("lagrangian_argmax", {}, "multipliers", {"cliff": -1}),
        ("margin", {}, "constraints", "cliff"),
    ],
)
def test_a_bad_value_gets_the_same_words_in_python_and_in_a_config(kind, options, option, value):
    component = getattr(plugins, kind.title().replace("_", ""))
    keywords = {k: resolved(v) for k, v in options.items()} | {option: value}
    with pytest.raises(sk.ConfigError, match=f"': {option} must be .+; received ") as in_python:
        component(**keywords)
    key = {"lagrangian": "projector", "margin": "scorers"}.get(kind.removesuffix("_argmax"))
    data = {"constraints": [], key or "constraints": {"type": kind, **options, option: value}}
    with pytest.raises(sk.ConfigError) as in_config:
        sk.Shield.from_config(sk.ShieldConfig(data), gym.make("shieldkit/PointMass-v0"))
    assert str(in_config.value).endswith(str(in_python.value))


def test_every_built_in_is_read_only():
    kinds = sk.Constraint, sk.Projector, sk.RiskScorer
    classes = [getattr(plugins, name) for name in plugins.__all__]
    components = [each for each in classes if issubclass(each, kinds)]
    assert len(components) > 10
    assert [each for each in components if not issubclass(each, ReadOnly)] == []


def test_a_setting_cannot_be_changed_behind_the_shield():
    limits, normals = np.array([0.25, 0.25]), np.array([[1.0, 0.0]])
    rate, wall, hazard = ActionRate(limits, 0), Halfspaces(normals, [0.125]), cliff_hazard()
    for component, setting in (
        (rate, "max_change"),
        (hazard, "min_distance"),
        (hazard.next_position, "moves"),
        (Lagrangian([1, 4]), "metric"),
    ):
        with pytest.raises(AttributeError, match=f"{setting} is read-only"):
            setattr(component, setting, 1)
    with pytest.raises(ValueError, match="read-only"):
        rate.max_change[0] = 1
    limits[:], normals[:] = 1, 0
    shield = sk.Shield(gym.spaces.Discrete(1), gym.spaces.Box(-1, 1, (2,), float), [rate, wall])
    assert shield.filter(0, [1.0, 1.0]).action == pytest.approx([0.125, 0.25])


def test_the_light_built_ins_load_nothing_heavy():
    program = """
import sys
from shieldkit_plugins import ActionRate, GridMoves, ManhattanHazard, Margin, Masking
ActionRate(1), ManhattanHazard([(0, 0)], GridMoves((2, 2), [(0, 1)])), Margin(), Masking()
print([name for name in ("torch", "numba", "pydantic") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_halfspaces_take_a_function_that_is_compiled_for_one_signature():
    @numba.njit("Tuple((f8[:, ::1], f8[::1]))(f4[:, ::1])")
    def rows(observations):
        return np.ones((1, 2)), np.zeros(1)

    shield = sk.Shield(*[gym.spaces.Box(-1, 1, (2,))] * 2, [Halfspaces(rows)])
    assert shield.filter(np.zeros(2, np.float32), [1.0, 1.0]).action == pytest.approx([0, 0])
