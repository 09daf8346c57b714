"""A fitted model of a plant with elements that no action moves, and that it cannot foresee."""

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.rollout import random_policy, rollout
from shieldkit_plugins import DVAE, BackupRollout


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
