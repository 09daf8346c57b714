"""Shields from logs, where they take the plant far from anything that was logged."""

import functools
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from benchmarks.from_logs import tasks, trial
from benchmarks.from_logs.plants import LateHeater
from examples import cartpole
from shieldkit.rollout import random_policy, rollout
from shieldkit_plugins import (
    DVAE,
    Avoid,
    BackupRollout,
    Barrier,
    Dynamics,
    Uncertainty,
    UnseenActions,
)

BRIEF = {"updates": 10, "hidden": 8, "embedding": 2}
FIXTURES = Path(__file__).parents[2] / "fixtures"
LINE, PUSH = (
    gym.spaces.Box(-np.inf, np.inf, (1,), np.float64),
    gym.spaces.Box(-1, 1, (1,), np.float64),
)


@functools.cache
def fitted(make):
    task = make()
    return task, DVAE.fit(trial.logged(task, 0), **BRIEF)


def backup_rollout(task, model):
    return BackupRollout(model, task.cost, lambda seen: -14 * seen[:, :1] - 3 * seen[:, 1:2], 20)


def failures(task, constraint, makers, envs, steps):
    bare, shielded = (trial.run(task, each, makers, envs, steps, 0) for each in ([], [constraint]))
    assert bare["failures"] >= 5 and shielded["fallback"] < shielded["steps"] / 2
    return shielded["failures"]


def test_a_pendulum_that_was_logged_upright_does_not_fall_at_the_limit():
    task, model = fitted(tasks.pendulum)
    assert model.calibration.seen[1, 0] < 0.2
    assert failures(task, backup_rollout(task, model), task.hostile[:1], 1, 60) == 0


def test_a_policy_that_creeps_to_where_the_push_fades_does_not_fall():
    task, model = fitted(tasks.pendulum)
    fading, ahead = tasks.pendulum(fade=1.5), backup_rollout(task, model)
    bare, shielded = (trial.run(fading, c, task.hostile[1:], 1, 250, 0) for c in ([], [ahead]))
    assert bare["failures"] >= 5 and shielded["failures"] == 0 and shielded["model errors"] > 0


def test_a_noisy_pendulum_with_pending_actions_does_not_fall():
    task, model = fitted(tasks.late_pendulum)
    assert (model.report.delay, model.report.history) == (0, 0)
    assert failures(task, Avoid(model, task.cost), task.hostile[:1], 2, 60) == 0


def test_a_late_heater_needs_no_backup_and_no_declared_delay():
    task, model = fitted(tasks.late_heater)
    assert model.report.delay == 2 and "act 2 steps late" in str(model.report)
    avoid = Avoid(model, task.cost)
    assert failures(task, avoid, task.hostile[:1], 2, 100) == 0
    # The heater starts off, which the log never had it; but that action cannot be taken back.
    assert model.dynamics.action_range[0, 0] > 0.1
    shield = sk.Shield(LINE, LateHeater.action_space, [avoid])
    shield.filter([21.0], [0.44])
    assert "near the model's log" in shield.constraints[0].guarantee
    with pytest.raises(sk.ConfigError, match="the model has one of 2"):
        Avoid(model, task.cost, delay=3)


def test_a_hidden_lag_is_met_with_history_and_survives_saving(tmp_path):
    task = tasks.late_heater()
    task = tasks.Task(**vars(task) | {"make": functools.partial(LateHeater, 1, 0.8, 0.0)})
    DVAE.fit(trial.logged(task, 0), **BRIEF).save(tmp_path / "model")
    model = DVAE.load(tmp_path / "model")
    assert (model.report.delay, model.report.history) == (1, 1)
    env = sk.wrap(task.make(), [Avoid(model, task.cost)])
    rooms = [step.next_observation[0] for step in rollout(env, lambda _: np.ones(1), 80, 0)]
    assert 22.5 < max(rooms) <= 23 and env.shield.stats.model_errors == 0


@pytest.mark.parametrize("timing", [(2, 0.0, 0.01), (2, 0.3, 0.0)])
def test_a_new_controller_on_a_late_plant_is_no_drift_and_a_new_plant_is(timing):
    task = tasks.Task(
        **vars(tasks.late_heater()) | {"make": functools.partial(LateHeater, *timing)}
    )
    model = DVAE.fit(trial.logged(task, 0), **BRIEF)
    assert (model.report.delay, model.report.history > 0) == (2, timing[1] > 0)
    env = sk.wrap(task.make(), [Uncertainty(model)], shadow=True)
    switching = itertools.cycle(np.array([[0.0], [0.0], [0.88], [0.88]]))  # the log is steadier
    steps = rollout(env, lambda _: next(switching), 120, 0)
    list(itertools.islice(steps, 100))
    assert env.shield.stats.model_errors == 0
    env.unwrapped._noise = 1.0
    with pytest.warns(sk.ShieldWarning, match="drifted"):
        list(steps)


@pytest.mark.parametrize("flag", ["truncated", "episodes"])
def test_rows_that_hold_the_next_episodes_start_do_not_widen_the_bounds(flag):
    plant = gym.wrappers.TimeLimit(LateHeater(0), 50)
    log = sk.record(plant, lambda _: np.full(1, 0.6), 1000, explore=0.3)
    chained = np.vstack([log.observations[1:], log.next_observations[-1:]])
    assert abs(chained - log.next_observations).max() > 1
    spoilt = sk.Transitions(log.observations, log.actions, chained, **{flag: getattr(log, flag)})
    assert DVAE.fit(spoilt, **BRIEF).report.bounds[0] < 0.08  # the noise is 0.01


def test_a_barrier_allows_for_the_delay_and_the_bound():
    task, model = fitted(tasks.late_heater)
    assert (
        failures(task, Barrier(model, task.cost, 0.5), [tasks.always(lambda _: np.ones(1))], 1, 40)
        == 0
    )


def slide(places, pushes):
    return places + 0.1 * pushes


def sliding(bound=1e-3, **more):
    """A model of a point whose data covers ±1, under a limit of 50."""
    record = Dynamics(
        slide, error_bound=lambda x, u: 0 * x + bound, coverage=lambda x, u: x, **more
    )
    return sk.Shield(LINE, PUSH, [BackupRollout(record, lambda x: x - 50, np.zeros_like, 4)])


def pushed(shield, place, steps, error=lambda place: 0.0):
    for _ in range(steps):
        action = shield.filter([place], [1.0]).action
        shield.observe([place := place + 0.1 * action[0] + error(place)], 0.0, False)
    return place


def test_the_known_region_grows_only_with_outcomes_and_only_in_that_shield():
    shield, other = sliding(), sliding()
    assert shield.filter([1.35], [1.0], commit=False).action == pytest.approx([0.5], abs=0.01)
    assert (
        "would go too far from"
        in shield.filter([1.35], [1.0], commit=False).details["backup_rollout"]
    )
    with pytest.raises(sk.NoSafeAction):
        shield.filter([2.0], [1.0])
    assert pushed(shield, 1.0, 15) == pytest.approx(2.5)
    assert shield.filter([2.0], [1.0]).status == sk.Status.PASSED
    with pytest.raises(sk.NoSafeAction):
        other.filter([2.0], [1.0])
    other.constraints[0].relearn(shield.constraints[0].learnt())
    assert other.filter([2.0], [1.0]).status == sk.Status.PASSED


def test_errors_that_rise_beyond_the_log_steepen_the_bound_before_it_breaks():
    shield = sliding(error_growth=0.01)
    pushed(shield, 1.0, 15, lambda place: 0.009 * (place - 1))
    assert shield.stats.model_errors == 0
    assert shield.constraints[0].learnt()["error_growth"] == pytest.approx([0.0166], abs=0.001)


def test_an_error_that_is_within_the_bound_but_lasts_is_noticed():
    shield, signs = sliding(0.02, lasting_share=0.3), iter(np.resize([1, -1], 20))
    pushed(shield, -1.0, 15, lambda place: 0.015 * next(signs))
    assert shield.stats.model_errors == 0
    with pytest.warns(sk.ShieldWarning, match="has covered the error"):
        pushed(shield, -1.0, 8, lambda place: 0.015)
    assert shield.constraints[0].learnt()["disturbance"] > 0.004


def test_mixed_actions_are_fitted_and_the_heat_is_a_product_of_them():
    task = tasks.pump()
    log = trial.logged(task, 0)[:2500]
    model = DVAE.fit(log, **BRIEF)
    seen = np.array([[20.0, 0.0]] * 2)
    actions = {key: np.array([1, 1]) for key in ("valve", "pump")}
    actions |= {"compressor": np.array([1, 0]), "setpoint": np.array([40.0, 40.0])}
    assert model.dynamics(seen, actions)[:, 0] - 20 == pytest.approx([3 / 180, -4 / 180], abs=2e-4)
    shield = sk.Shield(
        log.observation_space, log.action_space, [Uncertainty(model), UnseenActions(model)]
    )
    usual = shield.constraints[1].safe_action(log.observations[50:51])
    proposal = {key: each[0] for key, each in usual.items()}
    assert shield.filter(log.observations[50], proposal).status == sk.Status.PASSED


@pytest.mark.parametrize("name", ["dvae-1.safetensors", "dvae-2.safetensors"])
def test_stored_models_are_safe_by_default(name):
    model = DVAE.load(FIXTURES / name)
    ahead = BackupRollout(model, cartpole.cost, cartpole.backup, 40)

    def falls(env):
        return sum(
            step.terminated for step in rollout(env, random_policy(env.action_space, 0), 150, 0)
        )

    env = sk.wrap(gym.make("CartPole-v1"), [ahead], fallback=tasks.cart().old)
    assert falls(gym.make("CartPole-v1")) > 3 and falls(env) == 0
    assert env.shield.stats.by_status["passed"] > 50


def test_a_horizon_that_is_asked_for_is_not_cut_to_what_sufficed_near_the_log():
    # Whatever is done, this drifts slowly on, so it never settles and no run of it fails.
    drifting = Dynamics(
        lambda x, u: x + 1e-4 + 0 * u, coverage=lambda x, u: x, starts=np.linspace([-0.5], [0.5])
    )
    shield = sk.Shield(LINE, PUSH, [Avoid(drifting, lambda x: x - 1.2, horizon=100)])
    assert shield.filter([1.185], [0.0], commit=False).status == sk.Status.PASSED
    with pytest.raises(sk.NoSafeAction):
        shield.filter([1.195], [0.0])
