"""What all learners have in common."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RescaleAction, TransformAction

import shieldkit as sk
from examples.safe_q_learning import greedy_path, shielded
from shieldkit.model_files import load_model, save_model
from shieldkit_plugins import Halfspaces
from shieldkit_policies import (
    DQN,
    ContinuousQLearning,
    QLearning,
    SafeQLearning,
    Sarsa,
    load_agent,
)
from tests.policies.tasks import QUICK, Bowl, Cue, Levers, guarded

FIXTURES = Path(__file__).parents[1] / "fixtures"


def cliff():
    return shielded(gym.make("shieldkit/Cliff-v0", max_episode_steps=12))


def ball(**options):
    env = gym.make("shieldkit/Ball-v0", max_episode_steps=12)
    return sk.wrap(env, [Halfspaces([1, 1], 0)], **options)


def mirrored(env):
    return TransformAction(env, lambda action: 3 - action, env.action_space)


LEARNERS = pytest.mark.parametrize(
    ("learner", "make", "settings"),
    [
        (QLearning, cliff, {}),
        (Sarsa, cliff, {"trace_decay": 0.5}),
        (SafeQLearning, cliff, {"epsilon_steps": 50}),
        (DQN, cliff, QUICK | {"prioritised": True, "replay_size": 32, "train_every": 3}),
        (SafeQLearning, ball, QUICK | {"train_every": 3}),
    ],
    ids=["q", "sarsa", "safe-q", "dqn", "continuous"],
)


def learnt(agent, path):
    agent.save(path)
    return [array.tobytes() for array in load_model(path, agent.kind, 1).arrays.values()]


def contents(agent, path):
    agent.save(path, checkpoint=True)
    return path.read_bytes()


@LEARNERS
def test_a_checkpoint_or_a_pickle_goes_on_exactly(learner, make, settings, tmp_path):
    agent = learner(make(), seed=1, **settings).learn(40)
    agent.save(tmp_path / "checkpoint", checkpoint=True)
    copies = [
        learner.load(tmp_path / "checkpoint", make(), "cpu"),
        pickle.loads(pickle.dumps(agent)),
    ]
    expected = contents(agent.learn(30), tmp_path / "a")
    assert [contents(copy.learn(30), tmp_path / "b") == expected for copy in copies] == [True] * 2


@LEARNERS
def test_a_saved_agent_acts_the_same_and_can_learn_on(learner, make, settings, tmp_path):
    agent = learner(make(), **settings).learn(40)
    agent.save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent", device="cpu")
    agent.observation_space.seed(0)
    for observation in [agent.observation_space.sample() for _ in range(20)]:
        assert loaded(observation) in agent.action_space
        assert np.array_equal(loaded(observation), agent(observation))
    with pytest.raises(sk.ConfigError, match="no environment"):
        loaded.learn(1)
    with pytest.raises(sk.ConfigError, match="but this environment has"):
        loaded.attach(Levers())
    with pytest.raises(sk.InvalidInput, match="the observation"):
        loaded([1, 2, 3])
    with pytest.raises(sk.NotANumber):
        loaded(np.full(agent.observation_space.shape, np.nan))
    assert loaded.attach(make()).learn(20).steps == 60


@LEARNERS
def test_the_seed_alone_decides_a_run(learner, make, settings, tmp_path):
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    agents = [learner(make(), seed=seed, **settings).learn(30) for seed in (1, 1, 2)]
    first, again, other = (learnt(agent, tmp_path / "agent") for agent in agents)
    assert first == again != other
    assert states[0].equal(torch.get_rng_state()) and (states[1] == np.random.get_state()[1]).all()


def test_agents_saved_in_format_1_still_open():
    agent = SafeQLearning.load(FIXTURES / "cliff-agent.safetensors")
    assert len(greedy_path(agent, gym.make("shieldkit/Cliff-v0"))) == 13
    network = DQN.load(FIXTURES / "levers-dqn.safetensors")
    assert network(0) == 1 and network.values([0])[0, :2] == pytest.approx([-3, -2], abs=0.1)


def test_a_file_that_is_no_such_agent_is_refused(tmp_path):
    with pytest.raises(sk.InvalidInput, match="'safe-q' model, and not a 'dqn'"):
        DQN.load(FIXTURES / "cliff-agent.safetensors")
    file = load_model(FIXTURES / "levers-dqn.safetensors", "dqn", 1)
    del file.arrays["network.layers.0.bias"]
    for kind, version, message in [("dqn", 1, "damaged"), ("dqn", 2, "upgrade"), ("x", 1, "agent")]:
        save_model(tmp_path / "bad", kind, version, file.arrays, file.metadata)
        with pytest.raises(sk.InvalidInput, match=message):
            load_agent(tmp_path / "bad")


def test_limits_and_callbacks():
    agent = QLearning(cliff())
    assert agent.learn(0).steps == 0
    assert agent.learn(100, episodes=2).steps == 24
    assert agent.learn(1e2, callback=lambda agent: agent.steps == 30).steps == 30


def test_a_shadow_shield_changes_nothing():
    shadowed = QLearning(guarded(Levers(), shadow=True), epsilon=1).learn(50)
    assert (shadowed.q == QLearning(Levers(), epsilon=1).learn(50).q).all()
    assert shadowed.violations > 0


def test_the_wrappers_violation_function_counts():
    env = guarded(Levers(), violation=lambda step: step.reward == -2)
    assert QLearning(env, epsilon=1).learn(50).violations == env.unwrapped.pulls[0] > 0
    assert QLearning(gym.make("CliffWalking-v1")).learn(50).violations is None


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: SafeQLearning(Levers()), "needs a shield"),
        (lambda: SafeQLearning(Bowl()), "needs a shield"),
        (lambda: SafeQLearning(guarded(Levers(), shadow=True)), "shadow"),
        (lambda: QLearning("CliffWalking-v1"), "needs an environment"),
        (lambda: QLearning(gym.make("CartPole-v1")), "use DQN"),
        (lambda: QLearning(gym.make_vec("CliffWalking-v1", 2)), "one environment"),
        (lambda: QLearning(Levers(), epsilom=0.1), "did you mean 'epsilon'"),
        (lambda: QLearning(Levers(), discount=1.5), "discount"),
        (lambda: QLearning(Levers(), learning_rate=np.nan), "learning_rate"),
        (lambda: QLearning(Levers(), seed=-1), "seed"),
        (lambda: QLearning(Levers()).learn(), "steps= or episodes="),
        (lambda: QLearning(Levers()).learn(-1), "whole number"),
        (lambda: QLearning(Levers())(0, mask=[True]), "mask must have shape"),
        (lambda: QLearning(Levers([np.nan])).learn(1), "paid nan"),
        (lambda: DQN(Levers([np.inf])).learn(1), "paid inf"),
        (lambda: DQN(Cue(spaces.Box(0, 1), [[np.nan]] * 2)).learn(1), "not finite"),
        (lambda: DQN(Cue(spaces.Dict(a=spaces.Text(3)), [])), "FilterObservation"),
        (lambda: DQN(Cue(spaces.Discrete(10**9), [])), "shrink"),
        (lambda: DQN(Bowl()), "ContinuousQLearning"),
        (lambda: DQN(Levers(), device="gpu"), "'gpu'"),
        (lambda: DQN(Levers(), encoder="image"), "two or three axes"),
        (lambda: DQN(gym.make_vec("CartPole-v1", 8), replay_size=16), "at least 32"),
        (lambda: ContinuousQLearning(Levers()), "use DQN"),
        (lambda: ContinuousQLearning(RescaleAction(ball(), *np.float32([0, 1]))), "apply it first"),
        (lambda: ContinuousQLearning(SyncVectorEnv([ball])), "one shield for all"),
        (lambda: ContinuousQLearning(ball(penalty=1)), "penalty=0"),
        (lambda: ContinuousQLearning(sk.wrap(ball(), [Halfspaces([1, 0], 0)])), "has a shield"),
        (lambda: QLearning(guarded(guarded(Levers()), shadow=True)), "wraps another"),
        (lambda: DQN(guarded(SyncVectorEnv([cliff]), shadow=True)), "wraps another"),
        (lambda: DQN(SyncVectorEnv([lambda: mirrored(cliff())])), "apply it first"),
        (lambda: DQN(SyncVectorEnv([Levers, lambda: guarded(Levers())])), "only some"),
        (lambda: DQN(Levers(), prioritised=True).update(), "call learn first"),
        (lambda: DQN(Cue(spaces.Box(0, 1), [])).act([[0.0], [np.nan]]), "NaN"),
        (lambda: QLearning(Cue(spaces.Discrete(10**12), [])).q, "visited rows"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(sk.ShieldError, match=message):
        attempt()


class Machine(gym.Env):
    """Pays for the sum of an action's elements."""

    observation_space = gym.spaces.Discrete(1)

    def __init__(self, **parts):
        self.action_space = gym.spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(sum(np.sum(part) for part in action.values())), True, False, {}


@pytest.mark.parametrize("learner", [DQN, QLearning, ContinuousQLearning])
@pytest.mark.parametrize(
    ("second", "remedy"),
    [
        (gym.spaces.Box(0, 4, (1,), int), r"MultiDiscrete\(\[3, 5\]\).* train DQN"),
        (gym.spaces.Box(0, 4, (1,)), "a few levels for each number.* train DQN"),
    ],
)
def test_mixed_actions_are_refused_with_a_remedy(learner, second, remedy):
    with pytest.raises(sk.ConfigError, match=f"TransformAction.*{remedy}"):
        learner(Machine(gear=gym.spaces.Discrete(3), power=second))


def test_the_remedy_for_mixed_actions_works():
    machine = Machine(gear=gym.spaces.Discrete(3), power=gym.spaces.Box(0, 4, (1,), int))
    space = gym.spaces.MultiDiscrete([3, 5])
    env = gym.wrappers.TransformAction(machine, lambda a: {"gear": a[0], "power": a[1:]}, space)
    shielded = sk.wrap(env, [sk.allow(lambda observation, action: action[1] <= 2)])
    assert QLearning(shielded, epsilon=1.0).learn(300)(0).tolist() == [2, 2]
