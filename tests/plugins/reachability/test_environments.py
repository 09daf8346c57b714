import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import shieldkit as sk
from shieldkit.rollout import rollout
from shieldkit_plugins import Reachability
from tests.plugins.reachability.lakes import TableEnv, fell, lake, shield_for

# Action 1 harms one time in ten, and every step may end the episode.
RISKY = {
    0: {
        0: [(0.875, 0, 0.0, False), (0.125, 0, 0.0, True)],
        1: [(0.9, 0, 0.0, False), (0.1, 0, -100.0, True)],
    }
}


class NativeRisky(VectorEnv):
    """`RISKY` as arrays, with no sub-environments."""

    P = RISKY
    single_observation_space, single_action_space = Discrete(1), Discrete(2)
    autoreset_mode = AutoresetMode.NEXT_STEP
    num_envs = 16

    def reset(self, *, seed=None, options=None):
        self.rng, self.ended = np.random.default_rng(seed), np.zeros(16, bool)
        return np.zeros(16, int), {}

    def step(self, actions):
        self.ended = ~self.ended & (self.rng.random(16) < np.where(actions, 0.1, 0.125))
        return np.zeros(16, int), -100.0 * self.ended * actions, self.ended, np.zeros(16, bool), {}


@pytest.mark.parametrize("mode", ["native", AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_episode_of_each_row_has_its_own_budget(mode):
    env = NativeRisky()
    if mode != "native":
        env = SyncVectorEnv([lambda: TableEnv(RISKY)] * 16, autoreset_mode=mode)
    env = sk.wrap(env, [Reachability(env, fell, 0.3, starts=[0])])
    env.reset(seed=0)
    harms = episodes = 0
    for _ in range(200):
        _, rewards, ended, _, _ = env.step(np.ones(16, int))
        harms, episodes = harms + (rewards < 0).sum(), episodes + ended.sum()
    assert (
        episodes > 250 and 0.2 < harms / episodes < 0.38
    )  # unshielded, every episode ends in harm
    assert env.shield.stats.model_errors == 0


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_sub_environments_must_share_their_table(vector):
    one, unsafe = lake()
    makers = [lambda: lake()[0], lambda: lake(success_rate=0.5)[0]]
    alike, unlike = vector(makers[:1] * 2), vector(makers)
    try:
        env = sk.wrap(alike, [Reachability(alike, unsafe)])
        env.reset(seed=0)
        assert env.step([1, 2])[4]["shield"]["action"].tolist() == [3, 3]
        for source in (unlike, one, one.unwrapped.P):
            with pytest.raises(sk.UnsafeSetup, match="sub-environments 0 and 1 differ at state 0"):
                sk.wrap(unlike, [Reachability(source, unsafe)])
    finally:
        alike.close()
        unlike.close()


def test_a_copied_table_does_not_shield_another():
    env, unsafe = lake(is_slippery=False)
    constraint = Reachability(env, unsafe)
    spec = sk.wrap(env, [constraint]).spec
    assert gym.make(spec).shield.mask(1).tolist() == [True, False, True, True]
    with pytest.raises(sk.UnsafeSetup, match="wrong model.*differ at state 0, action 0"):
        gym.make(spec, is_slippery=True)
    with pytest.raises(sk.UnsafeSetup, match="wrong model"):
        sk.wrap(lake(map_name="8x8")[0], [constraint])
    env.unwrapped.P[2][1][0] = (1.0, 5, 0, True)
    with pytest.raises(sk.UnsafeSetup, match="wrong model.*state 2, action 1"):
        sk.wrap(env, [constraint])


def test_the_start_of_the_wrapped_environment_counts():
    env, unsafe = lake()
    moved = lake(desc=["FFFF", "FHSH", "FFFH", "HFFG"])[0]
    for source in (env, env.unwrapped.P):
        with pytest.raises(sk.UnsafeSetup, match="unsafe start.*state 6"):
            sk.wrap(moved, [Reachability(source, unsafe)])


def test_environments_that_a_table_cannot_describe_are_refused():
    env, unsafe = lake()
    with pytest.raises(sk.ConfigError, match="no transition table"):
        Reachability(gym.make("CartPole-v1"), unsafe)
    sticky = gym.wrappers.StickyAction(env, 0.5)
    for source in (env, sticky):
        with pytest.raises(sk.UnsafeSetup, match="StickyAction changes"):
            sk.wrap(sticky, [Reachability(source, unsafe)])
    with pytest.raises(sk.ConfigError, match="needs Discrete"):
        sk.wrap(gym.wrappers.FlattenObservation(env), [Reachability(env, unsafe)])


def test_an_impossible_transition_is_reported_every_time(tmp_path):
    dry, unsafe = lake(is_slippery=False)
    rules = [Reachability(dry.unwrapped.P, unsafe)]
    env = sk.wrap(lake()[0], rules, fallback=0, audit=tmp_path / "log.jsonl")
    with pytest.warns(sk.ShieldWarning, match="wrong model.*calls impossible"):
        steps = list(rollout(env, lambda state: 0, 100, 0))
    env.close()
    P = dry.unwrapped.P
    slips = sum(step.next_observation != P[step.observation][step.action][0][1] for step in steps)
    events = [json.loads(line)["event"] for line in (tmp_path / "log.jsonl").open()]
    assert env.shield.stats.model_errors == events.count("model_error") == slips > 20


STEADY = {
    0: {0: [(1.0, 0, -1.0, False)], 1: [(1.0, 1, 0.0, True)], 2: [(1.0, 0, -100.0, False)]},
    1: {0: [(1.0, 1, 0.0, True)]},
}


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    ("action", "outcome", "complaint"),
    [
        (0, (1, -1.0, False), "calls impossible; it lists 0"),
        (0, (1, np.nan, False), "calls impossible"),
        (0, (0, -100.0, False), "unsafe reward -100; the table has -1"),
        (1, (1, 0.0, False), "the episode went on"),
        (0, (0, -0.01, False), None),  # a wrapper has scaled the reward
        (0, (0, -1.0, True), None),  # a time limit
        (1, (1, np.nan, False), None),  # under guard, the end is not known
    ],
)
def test_what_counts_as_a_wrong_model(batch, action, outcome, complaint):
    shield = shield_for(Reachability(STEADY, fell))

    def step():
        if batch:
            shield.filter_batch([0, 0], [0, action])
            shield.observe(*zip((0, -1.0, False), outcome, strict=True))
        else:
            shield.filter(0, action)
            shield.observe(*outcome)

    if complaint:
        with pytest.warns(sk.ShieldWarning, match=complaint):
            step()
    else:
        step()
    if complaint:
        with pytest.raises(sk.WrongModel, match=complaint):
            step()
        shield.reset()
    step()
    assert shield.stats.model_errors == (2 if complaint else 0)


@pytest.mark.parametrize("rows", [1, 200])
def test_a_reward_that_was_rounded_to_float32_is_no_wrong_model(rows):
    table = {0: {0: [(1.0, 0, -0.1, False)], 1: [(1.0, 0, -1.0, False)]}}
    careful = Reachability(table, lambda s, a, n, reward: reward < -0.1)
    shield = sk.Shield(gym.spaces.Discrete(1), gym.spaces.Discrete(2), [careful])
    zeros = np.zeros(rows, int)
    shield.filter_batch(zeros, zeros)
    shield.observe(zeros, np.full(rows, -0.1, np.float32), zeros > 0)
    assert shield.stats.model_errors == 0


def test_taxi_with_its_own_mask_and_300_starts():
    env = gym.make(next(name for name in gym.registry if name.startswith("Taxi-v")))
    env = sk.wrap(env, [Reachability(env, lambda s, a, n, reward: reward == -10)])
    assert {step.reward for step in rollout(env, lambda state: 5, 300, 0)} <= {-1, 20}
    assert env.shield.constraints[0].findings() == []
