"""Delay, noise and wrong models under BackupRollout. The plants count their own failures."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from benchmarks.avoid import plants
from benchmarks.avoid.driving import drive
from examples import point_mass
from shieldkit.envs.point_mass import advance, brake, intrusion
from shieldkit_plugins import BackupRollout
from shieldkit_plugins.constraints.lookahead.errors import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:.*has a wrong model")

LEVEL, FLOW = spaces.Box(-9.0, 9.0, (1,), np.float64), spaces.Box(-1.0, 1.0, (1,), np.float64)


def tank(fallback=None, audit=None, **options):
    rule = BackupRollout(np.add, lambda s: np.abs(s) - 1, lambda s: -s, 5, **options)
    return sk.Shield(LEVEL, FLOW, [rule], fallback=fallback, audit=audit)


def outcome(shield, error, start=0.0, proposal=0.9):
    action = shield.filter([start], [proposal]).action
    shield.observe(start + action + error, 0.0, False)


def highest(shield):
    return shield.filter([0.5], [1.0], commit=False).action.item() + 0.5


def test_declared_bounds_become_margins():
    assert highest(tank()) == pytest.approx(1.0, abs=1e-6)
    assert highest(tank(disturbance=0.04)) == pytest.approx(1 - 1.25 * 0.04, abs=1e-5)
    assert highest(tank(noise=0.01, static=True)) == pytest.approx(1 - 3 * 0.01, abs=1e-5)
    why = tank(disturbance=0.04).filter([0.5], [0.49]).details["backup_rollout"]
    assert "could be violated, by an estimate" in why


def test_with_a_delay_it_counts_the_actions_that_are_on_their_way():
    shield, pending, level, levels = tank(delay=2), [0.0, 0.0], np.zeros(1), []
    for _ in range(8):
        pending.append(shield.filter(level, [0.4]).action.item())
        levels.append(level := level + pending.pop(0))
        shield.observe(level, 0.0, False)
    assert np.ravel(levels) == pytest.approx([0, 0, 0.4, 0.8, 1, 1, 1, 1], abs=1e-5)
    assert max(levels) <= 1 and shield.stats.model_errors == 0


def test_a_late_noisy_pendulum_falls_unless_its_errors_are_declared():
    def figures(**errors):
        def steady(seen):
            return -30 * seen[:, :1] - 5 * seen[:, 1:]

        functions = plants.pendulum_step, plants.pendulum_cost, steady
        rule = BackupRollout(*functions, 20, delay=plants.DELAY, **errors)
        job = plants.JOBS["pendulum"]._replace(shield=lambda: {"constraints": [rule]})
        return drive(job, True, 300, 0, rows=4)

    blind = figures(tolerance=np.inf)
    assert blind["failures"] + blind["dead ends"] > 3
    told = figures(noise=plants.NOISE, disturbance=plants.DISTURBANCE)
    assert (told["failures"], told["dead ends"], told["model errors"]) == (0, 0, 0)


def test_with_many_elements_the_worst_directions_are_found():
    signs = np.array([1.0, -1, 1, -1, -1, 1])
    sides = spaces.Box(-9.0, 9.0, (6,), np.float64), FLOW
    functions = lambda s, a: s + a * signs / 6, lambda s: s @ signs - 1, lambda s: s[:, :1] * 0 - 1
    shield = sk.Shield(*sides, [BackupRollout(*functions, 3, disturbance=0.02)])
    assert shield.filter(np.zeros(6), [1.0]).action == pytest.approx(1 - 1.25 * 0.12, abs=1e-5)


def test_an_error_toward_safety_that_overshoots_does_not_hide_the_worst_direction():
    weights = np.array([1.0, -1, 0.1, -0.1, 0.1, -0.1])
    sides = spaces.Box(-9.0, 9.0, (6,), np.float64), FLOW

    def highest(bound):
        functions = lambda s, a: s, lambda s: np.abs(s @ weights) - bound, lambda s: s[:, :1] * 0
        shield = sk.Shield(*sides, [BackupRollout(*functions, 1, disturbance=0.2)], fallback=[0.0])
        return shield.filter(0.05 * np.eye(6)[0], [1.0]).status

    worst = 0.05 + 1.25 * 0.2 * np.abs(weights).sum()
    assert highest(worst + 0.01) == sk.Status.PASSED != highest(worst - 0.01)


def test_one_bound_for_all_elements_leaves_a_mode_as_it_is():
    def step(seen, actions):
        return seen[0] + actions * np.array([1.0, 0.5])[seen[1], None], seen[1]

    rule = BackupRollout(step, lambda s: s[0] - 1, lambda s: -s[0], 3, noise=0.2)
    shield = sk.Shield(spaces.Tuple([LEVEL, spaces.Discrete(2)]), FLOW, [rule])
    assert shield.filter(([0.0], 1), [1.0]).action == pytest.approx(2 * (1 - 3 * 0.2), abs=1e-5)


def test_the_graph_that_corrections_use_follows_the_bound():
    shield = tank(disturbance=0.01, max_disturbance=1)
    graphs = [shield.constraints[0].graph()]
    outcome(shield, 0.02)
    graphs.append(shield.constraints[0].graph())
    costs = [graph.costs(np.zeros((1, 1)), np.zeros((1, 0)), np.ones((1, 1))) for graph in graphs]
    assert np.ravel(costs) == pytest.approx([1.25 * 0.01, 1.25 * 0.04], abs=1e-5)


def test_wide_actions_under_errors_are_corrected_with_few_rollouts():
    sides, calls = (spaces.Box(-9.0, 9.0, (8,), np.float64), spaces.Box(-1.0, 1.0, (8,))), []

    def step(seen, actions):
        calls.append(len(seen))
        return seen + actions

    rule = BackupRollout(step, lambda s: s - 1, lambda s: -s, 3, disturbance=0.04, trace=False)
    shield = sk.Shield(*sides, [rule])
    calls.clear()
    action = shield.filter(np.full(8, 0.5), np.ones(8)).action
    assert (action > 0.39).all() and (action <= 0.45).all()
    assert sum(calls) < 2000


class Weak(gym.ActionWrapper):
    def action(self, action):
        return 0.9 * action


def test_a_weaker_actuator_is_noticed_and_covered():
    def crashes(**options):
        rule = BackupRollout(advance, intrusion, brake, 45, margin=0.05, static=True, **options)
        env = Weak(gym.make("shieldkit/PointMass-v0"))
        env = sk.wrap(env, [rule], fallback=brake, allow_wrappers=["Weak"])
        count = 0
        for seed in range(4):
            seen, crashed = env.reset(seed=seed)[0], False
            for _ in range(70):
                seen, _, crashed, _, _ = env.step(point_mass.rammer(seen[None])[0])
                if crashed:
                    break
            count += crashed
        return count, env.shield.stats.model_errors

    assert crashes(tolerance=np.inf)[0] >= 2
    count, noticed = crashes()
    assert count == 0 < noticed


@pytest.mark.parametrize("static", [False, True])
def test_an_error_is_logged_and_widens_the_bound_for_later_episodes(static, tmp_path):
    with tank(audit=tmp_path / "log.jsonl", static=static) as shield:
        with pytest.warns(sk.ShieldWarning, match=r"has covered the error.*is now \[0.1\]"):
            outcome(shield, 0.05)
        shield.reset()
        assert highest(shield) == pytest.approx(1 - 1.25 * 0.1, abs=1e-5)
        outcome(shield, -0.08)
        assert shield.stats.model_errors == 1
    events = [json.loads(line)["event"] for line in (tmp_path / "log.jsonl").open()]
    assert events.count("model_error") == 1


@pytest.mark.parametrize(("errors", "lasts"), [([0.05, -0.05], False), ([0.05] * 3, True)])
def test_a_glitch_lapses_and_a_repeated_error_does_not(errors, lasts):
    shield = tank(static=True)
    for error in errors:
        outcome(shield, error)
    calm = np.zeros((PATIENCE // 2 + 1, 1))
    for still_wide in (True, lasts):
        shield.filter_batch(calm, calm)
        shield.observe(calm, calm[:, 0], calm[:, 0] > 0)
        assert (highest(shield) < 0.9) == still_wide


@pytest.mark.parametrize(
    ("options", "error", "why"),
    [
        ({}, 0.5, "beyond the cap of 0.45"),
        ({"max_disturbance": 0.01}, 0.02, "beyond the cap of 0.01"),
        ({"max_disturbance": 5}, -0.8, "would leave no safe action"),
    ],
)
def test_an_error_that_cannot_be_covered_stops_one_episode(options, error, why):
    shield = tank(**options)
    outcome(shield, error)
    with pytest.raises(sk.WrongModel, match=why):
        shield.filter([0.0], [0.0])
    shield.reset()
    assert highest(shield) == pytest.approx(1.0, abs=1e-6)


def test_an_error_is_covered_although_the_shield_could_not_act_where_it_began():
    shield = tank(fallback=[-1.0])
    outcome(shield, 0.05, start=2.5)
    assert shield.stats.by_status["fallback"] == 1
    assert shield.filter([0.0], [0.5]).status == sk.Status.PASSED and highest(shield) < 0.9


def test_after_an_unsafe_start_a_glitch_still_stops_only_one_episode():
    shield = tank(fallback=[-1.0], max_disturbance=5)
    outcome(shield, 0.0, start=2.5)
    outcome(shield, -0.8)
    assert isinstance(shield.filter([0.0], [0.0]).error, sk.WrongModel)
    shield.reset()
    assert highest(shield) == pytest.approx(1.0, abs=1e-6)


def test_errors_beyond_the_cap_that_keep_coming_widen_the_bound_to_it():
    shield = tank(max_disturbance=0.04)
    for _ in range(3):
        outcome(shield, 0.06)
        shield.reset()
    assert highest(shield) == pytest.approx(1 - 1.25 * 0.04, abs=1e-5)


def test_a_widened_bound_is_saved_and_is_one_shields_own(tmp_path):
    rule = BackupRollout(np.add, lambda s: np.abs(s) - 1, lambda s: -s, 5)
    first, second = (sk.Shield(LEVEL, FLOW, [rule]) for _ in range(2))
    outcome(first, 0.05)
    assert highest(second) > 0.99
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert highest(second) == highest(first) < 0.9


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"delay": -1}, "delay must be a whole number from 0 to 100"),
        ({"delay": 1.5}, "delay must be"),
        ({"noise": -1}, "noise must be 0 or more and finite"),
        ({"disturbance": np.inf}, "disturbance must be 0 or more and finite"),
        ({"disturbance": [1, 2]}, "disturbance must be a number, or 1 of them"),
    ],
)
def test_wrong_bounds_are_refused(options, complaint):
    with pytest.raises(sk.ConfigError, match=complaint):
        tank(**options)


def test_an_error_in_one_element_counts_even_where_errors_in_all_of_them_cancel():
    def gap(seen):
        return np.abs(seen[:, 0]) - np.abs(seen[:, 1]) - 0.5

    def allows(bound):
        still = BackupRollout(
            lambda seen, _: seen, gap, lambda seen: np.zeros(len(seen), int), 1, disturbance=bound
        )
        shield = sk.Shield(gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2), [still])
        return shield.mask(np.zeros(4)).any()

    assert allows(0.3) and not allows(1.0)
