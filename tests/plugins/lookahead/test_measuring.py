"""`check` measures a model's delay, disturbance and noise, on plants whose values are known."""

import json
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from benchmarks.avoid import plants
from benchmarks.avoid.plants import DISTURBANCE, NOISE, pendulum_cost, pendulum_step
from examples import cartpole
from shieldkit.rollout import rollout
from shieldkit_plugins import BackupRollout, Barrier, Dynamics

EPISODES, STEPS = 40, 100


def balance(seen):
    return -14 * seen[:, :1] - 3 * seen[:, 1:]


def upright(step=pendulum_step, trace=False, **options):
    return BackupRollout(step, pendulum_cost, balance, 20, trace=trace, **options)


def errors(kind, rng):
    """Return a source of errors from -1 to 1, given the states of all episodes and the time."""
    flips = np.cumprod(np.where(rng.random((STEPS + 1, EPISODES, 2)) < 0.05, -1, 1), axis=0)
    return {
        "none": lambda states, time: 0.0,
        "even": lambda states, time: rng.uniform(-1, 1, states.shape),
        "extreme": lambda states, time: rng.choice([-1.0, 1.0], states.shape),
        "held": lambda states, time: flips[time],
        "alternating": lambda states, time: (-1.0) ** time,
        "toppling": lambda states, time: np.sign(states[:, :1]),
        "hiding": lambda states, time: -np.sign(states[:, :1]),
        "gusts": lambda states, time: (
            rng.choice([-1.0, 1.0], states.shape) * (rng.random(states.shape) < 0.05)
        ),
    }[kind]


def balanced(wind, lie, delay=0):
    """Return episodes of a pendulum that is held up by a jittery controller."""
    rng = np.random.default_rng(0)
    wind, lie = errors(wind, rng), errors(lie, rng)
    states = rng.uniform(-0.03, 0.03, (EPISODES, 2))
    seen, sent = [], [np.zeros((EPISODES, 1))] * delay
    for time in range(STEPS + 1):
        seen.append(expected := states + NOISE * lie(states, time))
        for pending in sent[time:]:
            expected = pendulum_step(expected, pending)
        sent.append(np.clip(balance(expected) + rng.uniform(-1, 1, (EPISODES, 1)), -2, 2))
        states = pendulum_step(states, sent[time]) + DISTURBANCE * wind(states, time)
    return list(zip(np.stack(seen, 1), np.stack(sent[delay:-1], 1), strict=True))


def measured(episodes, constraint=None):
    sides = plants.unbounded(2), spaces.Box(-2, 2, (1,), np.float64)
    return sk.Shield(*sides, [constraint or upright()]).constraints[0].measure(episodes)


@pytest.mark.parametrize("lie", ["even", "extreme", "held", "hiding"])
@pytest.mark.parametrize("wind", ["even", "extreme", "held"])
def test_noise_is_told_from_disturbance_and_both_are_covered(wind, lie):
    found = measured(balanced(wind, lie, delay=2))
    assert found["delay"] == 2
    assert (found["noise"] >= NOISE).all() and (found["noise"] <= 2 * NOISE).all()
    assert (found["disturbance"] >= DISTURBANCE).all()
    # Noise in the speed moves the angle twice as far as its own disturbance does.
    assert (found["disturbance"] <= [4, 2.5] * DISTURBANCE).all()


@pytest.mark.parametrize("wind", ["even", "extreme", "held", "toppling", "gusts"])
def test_a_disturbance_is_never_taken_for_noise(wind):
    found = measured(balanced(wind, "none"))
    assert (found["delay"], found["noise"]) == (0, [0, 0])
    np.testing.assert_allclose(found["disturbance"] / DISTURBANCE, 1.35, atol=0.1)


@pytest.mark.parametrize("lie", ["even", "extreme", "held", "alternating"])
def test_noise_alone_leaves_little_disturbance(lie):
    found = measured(balanced("none", lie))
    assert (found["noise"] >= NOISE).all() and (found["disturbance"] <= NOISE / 2).all()


@pytest.mark.parametrize(("real", "declared"), [(0, 0), (0, 3), (1, 0), (4, 2)])
def test_an_exact_model_has_only_its_delay(real, declared):
    found = measured(balanced("none", "none", real), upright(delay=declared))
    assert found == {"delay": real, "disturbance": [0, 0], "noise": [0, 0]}


def test_a_delay_that_cannot_be_seen_stays_as_declared():
    rng = np.random.default_rng(0)
    idle = [(rng.uniform(-0.1, 0.1, (9, 2)), rng.uniform(-1e-3, 1e-3, (8, 1))) for _ in range(50)]
    assert measured(idle, upright(delay=3))["delay"] == 3


def test_what_the_model_does_not_claim_is_left_out():
    episodes = balanced("even", "none")
    assert measured(episodes, upright(tolerance=[0, np.inf]))["disturbance"][1] == 0
    plain = measured(episodes)
    fallen = np.random.default_rng(0).uniform(1, 2, (50, 2)), np.zeros((49, 1))
    blind = np.full((5, 2), np.nan), np.zeros((4, 1))
    assert measured([*episodes, fallen, blind]) == plain
    assert measured([(episodes[0][0][:9], episodes[0][1][:8])]) == {}
    fitted = Dynamics(pendulum_step, error_bound=lambda seen, actions: np.full(seen.shape, 1e-3))
    assert measured(episodes, upright(fitted)) is None


def falls(rule, steps=250):
    env = sk.wrap(plants.LatePendulum(), [rule], fallback="least_unsafe")

    def topple(seen):
        return 2 * np.sign(seen[:1])

    return sum(step.terminated for step in rollout(env, topple, steps, 1)), env.shield.stats


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
def test_the_printed_values_hold_on_a_hostile_plant_whose_shield_was_wrong():
    report = sk.check(plants.LatePendulum(), [upright(trace=True)], steps=120)
    assert [finding.kind for finding in report.findings] == ["model_error"]
    printed = tomllib.loads("\n".join(line for line in report.lines() if line.startswith("  ")))
    assert printed == json.loads(json.dumps(report.as_dict()))["measured"]["backup_rollout"]
    assert printed["delay"] == 2

    assert falls(upright(trace=True), 40)[0] > 0
    fell, stats = falls(upright(trace=True, **printed))
    assert (fell, stats.model_errors, stats.by_status["fallback"]) == (0, 0, 0)


def test_rounding_to_float32_is_no_error():
    report = sk.check("CartPole-v1", [cartpole.upright()], steps=40, episode_steps=40)
    assert list(report.measured.values()) == [
        {"delay": 0, "disturbance": [0] * 4, "noise": [0] * 4}
    ]


class Tank(gym.Env):
    """A valve and a pump fill it one step late, and it leaks at random."""

    observation_space = spaces.Dict(level=plants.unbounded(1), open=spaces.Discrete(2))
    action_space = spaces.Dict(valve=spaces.Discrete(2), pump=spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.pending = {"level": np.zeros(1), "open": 0}, {"valve": 0, "pump": 0.0}
        return self.seen, {}

    def step(self, action):
        acting, self.pending = self.pending, action
        change = 0.1 * acting["valve"] * acting["pump"] - self.np_random.uniform(0, 0.01)
        self.seen = {"level": self.seen["level"] + change, "open": int(acting["valve"])}
        return self.seen, 0.0, False, False, {}


def test_a_barrier_measures_nested_observations_and_mixed_actions():
    def step(seen, actions):
        change = 0.1 * actions["valve"][:, None] * actions["pump"]
        return {"level": seen["level"] + change, "open": actions["valve"]}

    def checked(**options):
        rule = Barrier(step, lambda seen: seen["level"] - 5, rate=0.5, trace=False, **options)
        return sk.check(Tank(), [rule], steps=40, episode_steps=20)

    found = (wrong := checked()).measured["barrier"]
    assert "model error" in str(wrong) and "model error" not in str(checked(**found))
    assert found["delay"] == 1 and found["noise"] == [0, 0]
    assert 0.01 < found["disturbance"][0] < 0.02 and found["disturbance"][1] == 0


def test_a_short_or_failing_measurement_is_reported():
    class Broken(sk.Constraint):
        name = "broken"

        def cost(self, observations, actions):
            return actions - 0.5

        def measure(self, episodes):
            return {"gain": 1 / 0}

    report = sk.check("CartPole-v1", [cartpole.upright(), Broken()], steps=2, episode_steps=2)
    assert "too few steps to measure" in str(report) and report.measured == {}
    assert "fault: constraint 'broken' raised ZeroDivisionError" in str(report)
