"""The C decides as the Python shield does, for each kind of constraint, action and fault."""

import ctypes
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import shieldkit as sk
from shieldkit import Status
from shieldkit_plugins import (
    ActionRate,
    FewestSwitches,
    Halfspaces,
    ManhattanHazard,
    Margin,
    Reachability,
)
from tests.export import compiled as c
from tests.export.compiled import Compiled, needs

pytestmark = needs("cc")
LINE = Box(-2, 2, (1,), np.float64)
NAMES = {"observation_names": ["level"], "action_names": ["flow"]}


def tank(**options):
    rules = [sk.rule("level + flow <= cap", name="full"), sk.rule("abs(flow - prev(flow)) <= 1")]
    rules.append(sk.soft(sk.rule("flow >= wishes[1]", name="supply")))
    parameters = {"cap": 1, "wishes": [0, -2], "unused": 3}
    return sk.Shield(Box(-9, 9, (1,)), LINE, rules, parameters=parameters, **NAMES, **options)


@pytest.fixture(scope="module")
def built():
    return Compiled(tank())


@pytest.fixture
def plain(built):
    built.c.shield_reset(built.state)
    return built


def test_it_tells_which_constraints_blocked_and_which_gave_way(plain):
    assert plain.filter([0.5], [3.0]) == (Status.CORRECTED, 0.5)
    assert plain.report == (0, -1, 1, [1, 1, 0], [1.5, 1.0, -4.0], [0, 0, 0])
    assert plain.set("wishes", 0, 1)
    assert plain.filter([0.75], [0.0]) == (Status.RELAXED, 0.25)
    assert (plain.report.blocked, plain.report.broken) == ([0, 0, 1], [0, 0, 0.75])


@pytest.mark.parametrize(
    ("observation", "proposal", "fault"),
    [
        (math.nan, 0, c.NOT_A_NUMBER),
        (0, math.nan, c.NOT_A_NUMBER),
        (0, -math.inf, c.NOT_A_NUMBER),
        (math.inf, 0, c.NO_SAFE_ACTION),
        (5, 0, c.NO_SAFE_ACTION),
    ],
)
def test_a_refusal_leaves_the_action_and_the_state_alone(plain, observation, proposal, fault):
    plain.filter([0], [0.75])
    assert plain.filter([observation], [proposal])[0] == Status.REFUSED
    assert (plain.action[0], plain.report.fault) == (0.75, fault)
    assert plain.filter([-9], [2]) == (Status.CORRECTED, 1.75)


def test_parameters_outlast_a_restart_but_not_a_reset(plain):
    assert plain.set("cap", 0.5) and plain.filter([0], [1])[1] == 0.5
    for name, values in [("ca", [1]), ("caps", [1]), ("cap", [1, 1]), ("wishes", [0, math.nan])]:
        assert not plain.set(name, *values)
    assert not plain.set("unused", 1)  # it would have no effect
    plain.restart()
    assert plain.filter([0], [1])[1] == 0.5
    plain.c.shield_reset(plain.state)
    assert plain.filter([0], [1])[0] == Status.PASSED


def test_an_override_is_remembered(plain):
    assert plain.override([0], [-2]) and not plain.override([0], [2.5])
    assert not plain.override([0], [math.nan])
    assert plain.filter([0], [0]) == (Status.CORRECTED, -1)


def test_a_state_that_was_never_reset_is_refused(plain):
    ctypes.memset(plain.state, 0, ctypes.sizeof(plain.state))
    assert plain.filter([0], [0])[0] == Status.REFUSED and plain.report.fault == c.NOT_RESET
    assert not plain.set("cap", 1) and not plain.override([0], [0])


def test_the_action_may_overwrite_the_proposal(plain):
    plain.action[0] = 2.0
    assert plain.c.shield_filter(plain.state, c.doubles([0.5]), plain.action, plain.action) == 1
    assert plain.action[0] == 0.5


def drain(observation):
    return np.array([-0.5 * observation[0] if observation[0] > 2 else 0.25])


@pytest.mark.parametrize("fallback", [[-1.5], drain, "least_unsafe"])
def test_fallbacks_are_pythons(fallback):
    compiled, seen = Compiled(tank(fallback=fallback)), set()
    for level, flow in [(0, 1), (3.5, 0), (0, math.nan), (8, 1), (3, 0), (math.nan, 0), (0, 0)] * 2:
        seen.add(compiled.agree([level], [flow])[0])
    assert {Status.FALLBACK, Status.REFUSED if fallback is drain else Status.FALLBACK} <= seen


def cliff(*rules, **options):
    env = gym.make("CliffWalking-v1")
    falls = Reachability(env, lambda state, action, reached, reward: reward == -100)
    return env, sk.Shield(env.observation_space, env.action_space, [falls, *rules], **options)


def test_a_table_holds_each_observation_against_the_last_step():
    compiled = Compiled(cliff(fallback=0)[1])
    assert [compiled.filter([s], [0])[0] for s in (36, 24, 12)] == [Status.PASSED] * 3
    assert compiled.filter([5], [1]) == (Status.FALLBACK, 0)
    assert compiled.filter([5], [1]) == (Status.FALLBACK, 0)  # which could have followed
    assert compiled.report[:2] == (c.WRONG_MODEL, 0)
    compiled.restart()
    assert compiled.filter([math.nan], [1]) == (Status.FALLBACK, 0)
    assert compiled.filter([5], [1]) == (Status.PASSED, 1)
    for state, action in [(48, 0), (-1, 0), (0.5, 0), (math.inf, 0), (0, 4), (0, 1.5), (0, 1e300)]:
        assert compiled.filter([state], [action])[0] == Status.REFUSED
        assert compiled.report.fault == c.INVALID_INPUT


@pytest.mark.parametrize("fallback", [None, "least_unsafe"])
def test_reachability_plans_around_rules_over_time(fallback):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    holes = Reachability(env, lambda state, action, reached, reward: reached in (5, 7, 11, 12))
    rules = [holes, sk.rule("count(move != prev(move), 3) <= turns"), sk.soft(sk.rule("move != 3"))]
    options = {"action_names": "move", "parameters": {"turns": 1}, "fallback": fallback}
    compiled = Compiled(sk.Shield(env.observation_space, env.action_space, rules, **options))
    assert not compiled.set("turns", 0)  # the table would no longer be sure
    random, blocked, (state, _) = np.random.default_rng(0), 0, env.reset(seed=0)
    for _ in range(400):
        action = compiled.agree(state, int(random.integers(4)))[1]
        blocked += compiled.report.blocked[0]
        state, reward, terminated, truncated, _ = env.step(int(action[0]))
        assert reward or not terminated
        if terminated or truncated:
            state, _ = env.reset()
            compiled.restart()
            compiled.python.reset()
    assert blocked > 20


def test_windows_sum_to_the_last_bit():
    rules = [sk.rule(f"total(level * flow, {n}) <= 1e9") for n in (2, 3, 8, 25)]
    compiled = Compiled(sk.Shield(LINE, LINE, rules, **NAMES))
    for level, flow in np.random.default_rng(0).uniform(-2, 2, (150, 2, 1)):
        compiled.filter(level * 1e7, flow)
        costs = compiled.python.filter(level * 1e7, flow).costs
        assert compiled.report.costs == list(costs.values())


def step_on_a_grid(place, action):
    return place + np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])[action - 1]


SHIELDS = {
    "a draw among equals": lambda: sk.Shield(
        Discrete(5, start=-2),
        Discrete(6, start=-1),
        [sk.allow(lambda s, a: (s + a) % 3 > 0, static=True)],
        seed=7,
    ),
    "joint choices, some soft": lambda: sk.Shield(
        LINE,
        MultiDiscrete([3, 2, 4], start=[1, 0, -1]),
        [
            sk.rule("sum(a) <= 4 + level"),
            sk.soft(sk.rule("a[0] + a[2] >= 4")),
            sk.soft(sk.rule("a[1] == 1")),
        ],
        observation_names=["level"],
        action_names="a",
    ),
    "the least unsafe bits": lambda: sk.Shield(
        LINE,
        MultiBinary(5),
        [sk.rule("sum(a) >= 3 + 2 * level"), sk.rule("not (a[0] and held(a[1], 2))")],
        fallback="least_unsafe",
        observation_names=["level"],
        action_names="a",
    ),
    "hazards that move, and a scorer": lambda: sk.Shield(
        Box(0, 4, (2,), np.int64),
        Discrete(4, start=1),
        [
            ManhattanHazard(
                lambda place: np.array([[2, 2], [place[1], 0]]), step_on_a_grid, 2, static=True
            )
        ],
        scorers=[Margin()],
    ),
    "a rate limit and half-spaces": lambda: sk.Shield(
        LINE, Box(-1, 1, (2, 2)), [ActionRate([0.1, 0.7]), Halfspaces([[1, 1, 1, 1]], [0.5])]
    ),
    "switches and weighted numbers": lambda: sk.Shield(
        Dict(level=LINE, mode=Discrete(3)),
        Dict(on=Discrete(2), push=Box(-1, 1, (2,), np.float64)),
        [
            sk.rule("sum(push) <= level - 0.5 * mode", when="on"),
            sk.rule("push[0] >= 0", when="not on"),
        ],
        FewestSwitches(metric=[1, 1, 9]),
        fallback={"on": 0, "push": [0, 0]},
    ),
}


@pytest.mark.parametrize("name", SHIELDS)
def test_corrections_are_pythons(name):
    compiled, statuses = Compiled(shield := SHIELDS[name]()), set()
    shield.observation_space.seed(0)
    shield.action_space.seed(0)
    for _ in range(120):
        observation, proposal = shield.observation_space.sample(), shield.action_space.sample()
        statuses.add(compiled.agree(observation, proposal, 1e-5)[0])
    assert statuses - {Status.PASSED, Status.REFUSED}


def test_a_trace_of_integers_judges_no_fraction():
    gear = sk.limit(lambda x, a: (int(x[0]) == 2) * a, at_most=0, static=True)
    shield = sk.Shield(Box(0, 5, (1,), np.int64), LINE, [gear])
    compiled = Compiled(shield)
    assert compiled.agree([2], [1.0]) == (Status.CORRECTED, 0) and compiled.agree([9], [1.0])[1]
    assert shield.filter([2.5], [1.0]).action <= 0
    assert shield.filter_batch([[2.5]], [[1.0]]).action <= 0
    assert compiled.filter([2.5], [1.0])[0] == Status.REFUSED
    assert compiled.report.fault == c.INVALID_INPUT


def test_functions_work_in_the_float32_of_the_observation():
    """0.7 is at the threshold and in cell 7 in float32, and below both once that is widened."""
    weights = np.eye(9, dtype=np.float32) * 2

    def inexact(x):
        return np.cos(x[1]) + np.linalg.norm(x) + np.linalg.solve(weights, weights @ x).sum()

    rules = [
        sk.allow(lambda x, a: x[0] > 0.7 or a[0] < 1, static=True, name="exact"),
        sk.limit(lambda x, a: (x[0] >= 0.7) * inexact(x) * a, at_most=1, static=True, name="near"),
        Halfspaces(lambda x: ([[[1.0]]], 2 - np.cos(x[:, 1:2]) * (x[:, :1] >= 0.7)), static=True),
        ManhattanHazard([[8]], lambda x, a: np.floor(x[:1] * 10) + a, 0.5, static=True),
    ]
    shield = sk.Shield(Box(0, 1, (9,)), LINE, rules, fallback=lambda x: np.floor(x[:1] * 10) / 8)
    compiled, seen = Compiled(shield), np.array([0.7, *[0.1] * 8])
    costs = list(shield.filter(np.float32(seen), [1.25]).costs.values())
    for given in (seen, np.float32(seen)):
        assert compiled.filter(given, [1.25])[0] == Status.CORRECTED
        assert all(compiled.report.blocked) and compiled.report.costs == pytest.approx(costs, 1e-6)
        assert compiled.filter(given, [math.nan]) == (Status.FALLBACK, 7 / 8)
