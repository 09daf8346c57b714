import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from examples import cartpole, point_mass
from shieldkit.envs.point_mass import WALL, advance
from shieldkit.testing import check_constraint
from shieldkit_plugins import Barrier

PLANE = spaces.Box(-5.0, 5.0, (2,), np.float64)
NUDGE = spaces.Box(-1.0, 1.0, (2,), np.float64)


def fenced(rate, **options):
    return sk.Shield(PLANE, NUDGE, [Barrier(np.add, lambda seen: seen - 1, rate, **options)])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    rate=st.floats(0.05, 1),
    at=st.tuples(*[st.floats(-3, 1.5)] * 2),
    proposal=st.tuples(*[st.floats(-1e6, 1e6) | st.floats(-1, 1)] * 2),
)
def test_the_action_is_the_one_worked_out_by_hand(rate, at, proposal):
    expected = np.minimum(np.clip(proposal, -1, 1), rate * (1 - np.array(at)))
    np.testing.assert_allclose(fenced(rate).filter(at, proposal).action, expected, atol=1e-6)


def test_it_explains_and_keeps_its_margin():
    decision = fenced(0.5, labels=["x", "y"]).filter([0.0, 0.0], [0.0, 0.9])
    assert decision.details["barrier"] == (
        "the limit on y is neared too fast at the next step: it goes from -1 to -0.1, and "
        "may go to -0.5 at most"
    )
    action = fenced(1, margin=[0.1, 0.3]).filter([0.5, 0.5], [1.0, 1.0]).action
    np.testing.assert_allclose(action, [0.4, 0.2], atol=1e-6)


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_float32_rounding_neither_crosses_the_limit_nor_strands_a_one_way_cart(rate):
    rule = Barrier(np.add, lambda seen: seen[:, 0] - 0.1, rate)
    shield = sk.Shield(spaces.Box(-5, 5, (1,), np.float32), spaces.Box(0, 1, (1,)), [rule])
    hidden = np.random.default_rng(0).uniform(-0.5, 0, (64, 1))
    for _ in range(60):
        hidden += shield.filter_batch(hidden.astype(np.float32), np.ones((64, 1))).action
        shield.observe(hidden.astype(np.float32), np.zeros(64), np.zeros(64, bool))
        assert hidden.max() <= 0.1
    assert hidden.min() > 0.0999


def test_the_point_mass_stays_inside_its_walls():
    env = gym.make("shieldkit/PointMass-v0")
    shield = sk.Shield(env.observation_space, env.action_space, [point_mass.walls()])
    proposals = np.random.default_rng(0).normal(size=(32, 2)) * 1e6
    states = bare = np.zeros((32, 4))
    for _ in range(120):
        states = advance(states, shield.filter_batch(states, proposals).action)
        bare = advance(bare, np.clip(proposals, -1, 1))
        assert np.abs(states[:, :2]).max() <= WALL
    assert np.abs(states[:, :2]).min() > 4.5
    assert np.abs(bare[:, :2]).min() > WALL
    assert shield.constraints[0].findings() == []


def test_a_cost_that_the_action_cannot_reach_in_one_step_is_a_finding():
    env = sk.wrap(gym.make("CartPole-v1"), [Barrier(cartpole.step, cartpole.cost, 0.1)])
    assert [text[:25] for text in env.shield.constraints[0].findings()] == [
        "no action affects limit 0",
        "no action affects limit 1",
    ]


def test_discrete_actions_and_the_plugin_contract():
    rule = Barrier(lambda cell, action: cell + action, lambda cell: cell - 8, 0.5)
    shield = sk.Shield(spaces.Discrete(9), spaces.Discrete(4), [rule])
    assert shield.mask(np.array([0, 4, 8])).sum(axis=1).tolist() == [4, 3, 1]
    check_constraint(rule, spaces.Discrete(9), spaces.Discrete(4), samples=32)
    check_constraint(Barrier(np.add, lambda seen: seen - 1, 0.5), PLANE, NUDGE, samples=32)


@pytest.mark.parametrize("rate", [0, -0.1, 1.5, np.nan, "fast", True, [0.1, 0.2]])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(sk.ConfigError, match="'barrier': rate must be"):
        fenced(rate)


@pytest.mark.parametrize("labels", [3, "xy", [], [1, 2]])
def test_bad_labels_are_refused(labels):
    with pytest.raises(sk.ConfigError, match="'barrier': labels must be"):
        fenced(0.5, labels=labels)
