"""Real environments. Failures are their own terminations."""

import json

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from benchmarks import lookahead
from examples import cartpole, point_mass
from shieldkit.rollout import random_policy, rollout
from shieldkit_plugins import BackupRollout


@pytest.mark.parametrize(
    ("env_id", "constraint", "hostile", "rows", "steps"),
    [
        ("CartPole-v1", cartpole.upright, lookahead.hostile_cartpole, 16, 70),
        ("shieldkit/PointMass-v0", point_mass.can_stop, lookahead.hostile_point_mass, 8, 55),
    ],
)
def test_hostile_policies_fail_only_without_the_shield(env_id, constraint, hostile, rows, steps):
    assert lookahead.drive(env_id, None, hostile(0), rows, rows * steps, 0)["failures"] >= rows / 4
    figures = lookahead.drive(env_id, constraint(), hostile(0), rows, rows * steps, 0)
    assert (figures["failures"], figures["model errors"]) == (0, 0)
    assert figures["corrected"] > 0.2


def test_a_sensible_controller_is_left_alone():
    policy = lookahead.sensible_cartpole
    figures = lookahead.drive("CartPole-v1", cartpole.upright(), policy, 20, 10_200, 0)
    assert figures["corrected"] < 0.01
    assert (figures["failures"], figures["model errors"]) == (0, 0)


def test_the_backup_returns_safely_from_all_of_cartpoles_terminal_set():
    states = cartpole.CALM * np.random.default_rng(0).uniform(-2, 2, (3000, 4)).clip(-1, 1)
    returned = np.zeros(len(states), bool)
    for _ in range(200):
        states = cartpole.step(states, cartpole.backup(states))
        assert cartpole.cost(states).max() < 0
        returned |= (cartpole.calm(states) <= 0).all(axis=1)
    assert returned.all()


def test_the_examples_run(capsys):
    for failures in (cartpole.main(80), point_mass.main(45)):
        assert failures["bare"] > failures["shielded"] == 0
    assert "the limit on the pole's angle is violated in" in capsys.readouterr().out


def pole(step=cartpole.step, **options):
    return BackupRollout(step, cartpole.cost, cartpole.backup, 2, **options)


def model_errors(constraint, gravity=9.8, **options):
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    with sk.wrap(env, [constraint], fallback=0, **options) as env:
        for _ in rollout(env, random_policy(env.action_space, 0), 60, 0):
            pass
    return env.shield.stats.model_errors


def test_a_wrong_model_is_reported_and_logged(tmp_path):
    assert model_errors(pole()) == 0
    with pytest.warns(sk.ShieldWarning, match="wrong model.*element 3 .* step predicted"):
        count = model_errors(pole(), 10.0, audit=tmp_path / "log.jsonl")
    events = [json.loads(line)["event"] for line in (tmp_path / "log.jsonl").open()]
    assert events.count("model_error") == count > 0
    assert model_errors(pole(tolerance=[0, 1e-3, 0, 1e-2]), 10.0) == 0


def test_a_tolerance_lasts_only_while_the_margin_covers_the_errors():
    def shrunk(seen, actions):
        return 0.9 * cartpole.step(seen, actions)

    assert model_errors(pole(shrunk, margin=0.1, tolerance=1)) == 0
    with pytest.warns(sk.ShieldWarning, match="wrong model"):
        assert model_errors(pole(shrunk, margin=0.005, tolerance=1)) > 0
    with pytest.warns(sk.ShieldWarning, match="has covered the error"):
        assert model_errors(pole(shrunk, margin=0.1)) > 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_resets_are_not_taken_for_model_errors(mode):
    envs = gym.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode})
    envs, failures = sk.wrap(envs, [pole()], shadow=True), 0
    envs.reset(seed=0)
    for _ in range(30):
        failures += envs.step(np.ones(4, int))[2].sum()
    assert failures >= 8
    assert envs.shield.stats.model_errors == 0


def test_pendulum_is_no_wrong_model_for_its_float32_angles_and_clipped_torque():
    def step(seen, torque):
        angle = np.arctan2(seen[:, 1], seen[:, 0])
        spin = np.clip(seen[:, 2] + 0.05 * (15 * np.sin(angle) + 3 * torque[:, 0]), -8, 8)
        return np.column_stack((np.cos(angle + 0.05 * spin), np.sin(angle + 0.05 * spin), spin))

    rule = BackupRollout(step, lambda seen: seen[:, 2] - 9, lambda seen: 0 * seen[:, :1], 1)
    envs = sk.wrap(gym.make_vec("Pendulum-v1", 4), [rule], shadow=True)
    seen, _ = envs.reset(seed=0)
    for _ in range(150):
        seen = envs.step(3 * np.sign(seen[:, 2:]))[0]
    assert envs.shield.stats.model_errors == 0


CONFIG = """
[[constraints]]
type = "backup_rollout"
step = "shieldkit.envs.point_mass:advance"
cost = "shieldkit.envs.point_mass:intrusion"
backup = "shieldkit.envs.point_mass:brake"
terminal = "examples.point_mass:at_rest"
horizon = 100
margin = 0

[[constraints]]
type = "barrier"
name = "walls"
step = "shieldkit.envs.point_mass:advance"
cost = "examples.point_mass:stopping_point"
rate = 1
labels = ["right", "top", "left", "bottom"]
"""


def test_both_come_from_a_config(tmp_path):
    path = tmp_path / "shield.toml"
    path.write_text(CONFIG)
    shield = sk.Shield.from_config(path, gym.make("shieldkit/PointMass-v0"))
    assert list(shield.filter([1.5, 0, 1.2, 0], [1, 0]).details) == ["backup_rollout"]
    assert "limit on right" in shield.filter([4, 1.5, 0.93, 0], [1, 0]).details["walls"]
    path.write_text(CONFIG.replace("horizon", "horizn"))
    with pytest.raises(sk.ConfigError, match="did you mean 'horizon'"):
        sk.load_config(path)
