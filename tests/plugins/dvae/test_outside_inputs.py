"""A fitted model of a plant with elements that no action moves, and that it cannot foresee."""

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.rollout import random_policy, rollout
from shieldkit_plugins import DVAE, BackupRollout, Dynamics


@pytest.fixture(scope="module")
def model():
    """The ball's target jumps to anywhere, every 40 steps."""
    log = sk.record(ball(), random_policy(ball().action_space, 0), steps=1000)
    return DVAE.fit(log, updates=10, hidden=8, embedding=2)


def ball():
    return gym.make("shieldkit/Ball-v0", dimensions=1)


def shielded(model, cost):
    ahead = BackupRollout(model, cost, lambda seen: -seen[:, :1], horizon=25, trace=False)
    return sk.wrap(ball(), [ahead])


def test_a_target_that_jumps_does_not_block_every_action(model):
    def furthest(env):
        return max(step.next_observation[0] for step in rollout(env, lambda _: [1.0], 45, 0))

    env = shielded(model, lambda seen: seen[:, :1] - 0.9)
    assert furthest(ball()) > 1 and 0.85 < furthest(env) <= 0.9


def test_an_input_that_the_cost_reads_keeps_its_whole_error(model):
    """The log's targets stay within 0.8, but the model's bound does not rule 1.5 out."""
    shield = shielded(model, lambda seen: seen[:, 1:] - 1.5).shield
    with pytest.raises(sk.NoSafeAction):
        shield.filter(np.array([0.0, 0.7], np.float32), [0.0])


def heat_or_alarm(seen):
    """The alarm reads the input only beyond its logged range, which is from 0 to 1."""
    return np.maximum(seen[:, 0] - 1, 2.0 * (seen[:, 1] > 1.3) - 1)


@pytest.mark.parametrize(
    ("drift", "bound", "cost", "options", "safe"),
    [
        (0.0, 0.2, lambda seen: seen[:, 0] - 1, {}, True),
        (0.15, 0.001, lambda seen: seen[:, 0] - 1, {}, False),
        (0.0, 0.001, lambda seen: seen[:, 0] - 1, {"disturbance": [0, 0.15]}, False),
        (0.0, 0.05, heat_or_alarm, {}, False),
    ],
    ids=["a fitted error", "a foreseen drift", "a declared error", "a threshold"],
)
def test_only_the_fitted_error_of_an_unread_input_is_cut_short(drift, bound, cost, options, safe):
    def step(seen, actions):
        heat, outside = seen.T
        return np.column_stack([0.5 * heat + 0.1 * (actions - 1) + 0.3 * outside, outside + drift])

    dynamics = Dynamics(
        step,
        error_bound=lambda seen, _: 0 * seen + [0.001, bound],
        starts=np.random.default_rng(0).uniform([-0.2, 0], [0.2, 1], (32, 2)),
        observation_range=np.array([[-1.0, 0], [1, 1]]),
    )
    ahead = BackupRollout(dynamics, cost, lambda seen: np.ones(len(seen), int), 10, **options)
    spaces = gym.spaces.Box(-9, 9, (2,), np.float64), gym.spaces.Discrete(3)
    assert sk.Shield(*spaces, [ahead]).mask([0.5, 0.95]).tolist() == [safe] * 3
