"""Constraints with a model, and whole plants driven through the C."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

import shieldkit as sk
from benchmarks import export_jobs
from examples import point_mass
from shieldkit import Status
from shieldkit.envs.point_mass import advance, brake, intrusion
from shieldkit.export import export
from shieldkit_plugins import ActionRate, Avoid, BackupRollout, Barrier, Dynamics
from tests.export.compiled import WRONG_MODEL, Compiled, needs

pytestmark = needs("cc")
TRACK, PEDAL = Box(-2, 2, (2,), np.float64), Box(-1, 1, (1,), np.float64)


def roll(cars, pedals):
    speeds = cars[:, 1] + 0.1 * pedals[:, 0]
    return np.column_stack([cars[:, 0] + 0.1 * speeds, speeds])


def walls(cars):
    return abs(cars[:, :1]) - 1


def walls_ahead(cars):
    return walls(cars[:, :1] + 1.5 * cars[:, 1:])


def halt(cars):
    return -4 * cars[:, 1:]


def stopping(**options):
    return BackupRollout(roll, walls, halt, 40, static=True, **options)


def car(*constraints, **options):
    return sk.Shield(TRACK, PEDAL, constraints, action_names=["pedal"], **options)


@pytest.mark.parametrize("name", export_jobs.JOBS)
def test_hostile_policies_do_no_harm_through_the_c(name):
    job = export_jobs.JOBS[name]
    shield = job.shield(job.make())
    counts, _ = export_jobs.drive(job, shield, Compiled(shield), 300)
    assert export_jobs.bare_failures(job, 300) and counts.pop("corrected") > 30
    assert not any(counts.values()), counts


CARS = {
    "a delay": lambda: car(stopping(delay=2), initial=[0.5]),
    "errors": lambda: car(stopping(disturbance=[0, 0.01], noise=[0.002, 0])),
    "other rules": lambda: car(
        stopping(),
        ActionRate(0.5),
        sk.rule("total(abs(pedal), 6) <= budget"),
        parameters={"budget": 4.5},
    ),
    "a barrier with a delay and errors": lambda: car(
        Barrier(roll, walls_ahead, 0.3, delay=1, disturbance=[0, 0.002], static=True), initial=[0.5]
    ),
}


@pytest.mark.parametrize("name", CARS)
def test_a_car_is_kept_off_the_walls_as_python_keeps_it(name):
    shield, random = CARS[name](), np.random.default_rng(0)
    compiled, model = Compiled(shield), shield.constraints[0]
    state, pending, corrected = np.zeros(2), [np.array([0.5])] * model.delay, 0
    further = 0
    for step in range(120):
        seen = state + model.noise * random.uniform(-1, 1, 2)
        proposal = np.array([1.0 if step < 60 else -1.0])
        status, action = compiled.filter(seen, proposal)
        theirs = shield.filter(seen, proposal, commit=False)
        assert status == theirs.status
        assert compiled.report.costs == pytest.approx(list(theirs.costs.values()), abs=1e-12)
        assert shield.filter(seen, action).status == Status.PASSED
        further += abs(action - proposal) > abs(theirs.action - proposal) + 0.01
        corrected += status == Status.CORRECTED
        pending.append(action)
        state = roll(state[None], pending.pop(0)[None])[0]
        state += model.disturbance * np.sign(state[0])
        assert abs(state[0]) <= 1
    assert corrected > 30 and further <= corrected / 10  # either search may stop at a local best


def test_with_errors_in_many_elements_the_same_cases_are_rolled_out():
    env, random = gym.make("shieldkit/PointMass-v0"), np.random.default_rng(0)
    options = {"terminal": point_mass.at_rest, "disturbance": 1e-3, "static": True}
    rollout = BackupRollout(advance, intrusion, brake, 30, **options)
    compiled = Compiled(
        shield := sk.Shield(env.observation_space, env.action_space, [rollout], fallback=[0, 0])
    )
    for _ in range(4):
        state = (random.uniform(-1, 1, 4) * [4, 4, 0.7, 0.7]).astype(env.observation_space.dtype)
        compiled.restart()
        compiled.filter(state, [0.5, 0.25])
        costs = shield.filter(state, [0.5, 0.25]).costs
        assert compiled.report.costs == pytest.approx(list(costs.values()), abs=1e-12)


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"disturbance": [0, 0.01], "noise": 0.001}, {"margin": 0.01, "tolerance": 0.03}],
)
def test_it_stops_vouching_at_just_the_outcomes_that_python_reports(options):
    shield = car(stopping(**options), fallback=[0.0])
    compiled, fresh, seen = Compiled(shield), shield.constraints[0].learnt(), set()
    for error in (
        np.random.default_rng(0).normal(size=(60, 2)) * np.logspace(-12, -1, 60)[:, None] ** 0.75
    ):
        before, start = shield.stats.model_errors, np.array([0.3, 0.1])
        compiled.restart()
        shield.reset()
        shield.constraints[0].relearn(fresh)
        compiled.agree(start, [0.5])
        shield.observe(after := roll(start[None], np.array([[0.5]]))[0] + error * 0.3, 0.0, False)
        reported, status = shield.stats.model_errors > before, compiled.filter(after, [0])[0]
        assert status == (Status.FALLBACK if reported else Status.PASSED)
        assert compiled.report.fault == WRONG_MODEL * reported
        seen.add(reported)
    assert seen == {True, False}


def test_avoid_exports_its_learned_recovery():
    starts = np.random.default_rng(0).uniform(-0.3, 0.3, (32, 2))
    compiled = Compiled(car(Avoid(roll, walls, starts=starts, static=True)))
    state, furthest = np.zeros(2), 0
    for step in range(300):
        status, action = compiled.filter(state, [1.0 if step < 150 else -1.0])
        assert status in (Status.PASSED, Status.CORRECTED)
        state = roll(state[None], action[None])[0]
        furthest = max(furthest, abs(state[0]))
    assert 0.5 < furthest <= 1


FITTED = Dynamics(roll, error_bound=lambda cars, pedals: 1e-3 * abs(cars))


def drift(cars, pedals):
    return cars + np.column_stack([0.004 + 0.002 * pedals[:, 0], 0 * cars[:, 1]])


@pytest.mark.parametrize(
    ("shield", "reason"),
    [
        (lambda: car(BackupRollout(roll, walls, halt, 9)), "'backup_rollout'.*static=True"),
        (lambda: car(Barrier(FITTED, walls_ahead, 0.3, static=True)), "'barrier'.*fitted model"),
        (lambda: car(stopping(trace=False)), "'backup_rollout'.*trace=False"),
        (lambda: car(stopping(), fallback="least_unsafe"), "'backup_rollout'.*lasting_cost"),
        (lambda: car(Avoid(drift, walls, horizon=5, static=True)), "'avoid'.*holds no set"),
    ],
)
def test_refusals(shield, reason, tmp_path):
    with pytest.raises(sk.ConfigError, match=reason):
        export(shield(), tmp_path)
