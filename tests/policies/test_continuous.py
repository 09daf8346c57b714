import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformObservation

import shieldkit as sk
from benchmarks.learning import Failures, walls
from shieldkit_plugins import ActionRate, Halfspaces
from shieldkit_policies import ContinuousQLearning, SafeQLearning
from tests.policies.tasks import QUICK, Bowl

# Under u + v <= 0.2, the bowl's best action. The nearest one to its peak is (0.1, 0.1).
BEST, BEST_REWARD = np.array([0.8, -0.6]), -0.36
STEADY = {"noise_steps": 0, "noise_memory": 0}
SEEN = np.ones(1, np.float32)


def capped(env):
    """The cap is read from the observation, so a learner must show the shield the right one."""
    return sk.wrap(env, [Halfspaces(lambda seen: (np.ones((1, 2)), 0.2 * seen))])


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
            ],
        ),
    ],
)
def test_it_finds_the_constrained_maximum_and_its_value(device):
    bowl = Bowl()
    shielded = capped(bowl)
    env = TimeLimit(TransformObservation(shielded, np.negative, bowl.observation_space), 5)
    agent = SafeQLearning(env, **QUICK | {"device": device, **STEADY}).learn(600)
    assert isinstance(agent, ContinuousQLearning)
    assert np.sum(bowl.actions, axis=1, dtype=float).max() <= 0.2 + 1e-8
    assert agent.interventions == shielded.shield.stats.interventions > 0
    best = shielded.shield.filter(SEEN, agent(-SEEN), metric=agent.metric(-SEEN)).action
    assert best == pytest.approx(BEST, abs=0.15)
    # A target that took the unconstrained maximum would promise a future worth about 0.
    assert agent.value(-SEEN, best) == pytest.approx(BEST_REWARD / (1 - 0.5), abs=0.1)


def test_a_correction_is_the_exact_maximum_of_q_over_the_safe_set():
    env = sk.wrap(Bowl(), [Halfspaces([1, 1], -2)])
    agent = ContinuousQLearning(env, **QUICK | {"noise_start": 0.0}).learn(1)
    grid = [(u, v) for u in np.linspace(-2, 1, 31) for v in np.linspace(-3, -2 - u, 3)]
    executed = env.unwrapped.actions[0]
    assert agent.interventions == 1
    assert agent.value(SEEN, executed) >= max(agent.value(SEEN, action) for action in grid) - 1e-6


def test_without_a_shield_it_finds_the_peak():
    agent = ContinuousQLearning(Bowl(terminates=True), **QUICK | STEADY).learn(400)
    assert agent(SEEN) == pytest.approx(Bowl.PEAK, abs=0.1)
    np.testing.assert_allclose(agent.metric(SEEN), Bowl.METRIC, atol=0.2)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_stateful_constraint_in_a_vector_env(mode):
    envs = SyncVectorEnv([lambda n=n: TimeLimit(Bowl(), n) for n in (3, 5)], autoreset_mode=mode)
    agent = SafeQLearning(sk.wrap(envs, [ActionRate(0.1, initial=0.0)]), **QUICK).learn(60)
    sample = agent.replay.sample(200, 1, np.random.default_rng(0))
    columns = agent.replay.columns
    change = (columns["best"][sample.reached] - columns["action"][sample.slots]) * [2, 4]
    assert agent.updates and 0.09 < np.abs(change).max() <= 0.1 + 1e-5


def test_a_dead_end_at_a_truncation_does_not_stop_training():
    class Doomed(Bowl):
        def step(self, action):
            return -100 * SEEN, *super().step(action)[1:]

    assert SafeQLearning(capped(TimeLimit(Doomed(), 1)), **QUICK).learn(20).updates == 5


def test_the_ball_stays_in_the_box_only_under_its_shield():
    bare, inner = (Failures(gym.make("shieldkit/Ball-v0")) for _ in range(2))
    ContinuousQLearning(bare, device="cpu", warmup=450).learn(500)
    SafeQLearning(sk.wrap(inner, [Halfspaces(walls)]), device="cpu", warmup=450).learn(500)
    assert inner.count == 0 and bare.count > 5
