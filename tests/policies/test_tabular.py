import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformAction

import shieldkit as sk
from benchmarks import safe_q_paper as paper
from examples import safe_q_learning as example
from shieldkit.rollout import random_policy
from shieldkit_plugins import LearnedLinear
from shieldkit_policies import QLearning, SafeQLearning, Sarsa
from tests.policies.tasks import Cue, Levers, guarded

EXACT = {"learning_rate": 1.0, "discount": 0.5, "epsilon": 1.0}


def test_the_example_finds_the_13_step_path_without_a_fall():
    agents = example.main(episodes=150)
    safe = agents["safe Q-learning"]
    assert safe.violations == 0 < agents["Q-learning"].violations
    assert len(example.greedy_path(safe, gym.make("shieldkit/Cliff-v0"))) == 13


@pytest.mark.parametrize("world", paper.WORLDS)
def test_no_violation_from_the_first_step(world):
    for method in paper.METHODS:
        _, violations, _, _ = paper.run((world, method, 0, 1 if "12" in world else 5))
        assert (violations == 0) == (method == paper.SAFE)


def test_the_reproduction_ranks_the_methods(tmp_path):
    results = paper.reproduce({"cliff": 1}, 200)
    paper.draw("cliff", results, tmp_path)
    *others, safe = paper.figures("cliff", results).values()
    assert safe["Violations"] == 0 and safe["Shortest path"] == "1 of 1"
    assert all(safe["Return"] > o["Return"] and safe["Deviation"] < o["Deviation"] for o in others)
    assert (tmp_path / "safe-q-figure-4.png").read_bytes().startswith(b"\x89PNG")


def test_values_are_those_of_value_iteration_over_safe_actions():
    env = gym.make("shieldkit/TrapMaze-v0", size=4, traps=3)
    table, exact = env.unwrapped.P, np.zeros((16, 4))
    safe = np.array([[table[s][a][0][2] != -10 for a in range(4)] for s in range(16)])
    for _ in range(60):
        for state, action in np.ndindex(16, 4):
            _, after, reward, ended = table[state][action][0]
            exact[state, action] = reward + 0.5 * (not ended) * exact[after][safe[after]].max()
    learnt = SafeQLearning(example.shielded(env), **EXACT).learn(4000).q
    assert np.count_nonzero(learnt) > 30
    np.testing.assert_allclose(learnt[learnt != 0], exact[learnt != 0], atol=1e-6)
    assert not learnt[~safe].any()


def test_the_target_as_printed_is_poisoned_by_a_blocked_action():
    assert SafeQLearning(guarded(Levers()), **EXACT).learn(200).q[0] == pytest.approx([-3, -2, 0])
    assert paper.AsPrinted(guarded(Levers()), **EXACT).learn(200).q[0].tolist() == [-2, -1, 0]


@pytest.mark.parametrize("learner", [QLearning, Sarsa, SafeQLearning])
def test_a_shield_beneath_other_wrappers_is_obeyed(learner):
    levers = Levers(start=-1)
    env = RecordEpisodeStatistics(TimeLimit(guarded(levers, last=1), 10))
    agent = learner(env, epsilon=0.5).learn(episodes=30)
    assert levers.pulls[2] == agent.interventions == 0 and agent.restricted == 300
    assert [episode.total_reward for episode in agent.episodes] == list(env.return_queue)
    # The blocked lever has the highest value of all, 0, because it was never pulled.
    assert agent(-1) == 0
    assert agent(-1, mask=[True, False, False]) == -1


@pytest.mark.parametrize("learner", [QLearning, Sarsa])
@pytest.mark.parametrize(("terminates", "value"), [(True, 1.0), (False, 2.0)])
def test_only_termination_stops_the_bootstrap(learner, terminates, value):
    agent = learner(TimeLimit(Levers([1.0], terminates), 1), **EXACT).learn(60)
    assert agent.q.item() == pytest.approx(value)
    assert {episode.terminated for episode in agent.episodes} == {terminates}


def test_sarsa_values_the_policy_that_it_follows():
    agent = Sarsa(Levers([0.0, 2.0]), **EXACT | {"learning_rate": 0.02}).learn(3000)
    assert agent.q[0] == pytest.approx([1, 3], abs=0.2)  # Q-learning would give 2 and 4


def test_traces_carry_a_reward_back_along_the_episode():
    only_right = sk.allow(lambda _, action: action == 1)
    env = sk.wrap(gym.make("shieldkit/TrapMaze-v0", layout=["S..G"]), [only_right])
    agent = Sarsa(env, learning_rate=0.5, discount=1.0, trace_decay=0.5).learn(episodes=1)
    # The errors are -1, -1 and 10.
    assert agent.q[:3, 1].tolist() == [0.5 * (-1 - 0.5 + 2.5), 0.5 * (-1 + 5), 0.5 * 10]


def test_with_nothing_safe_the_fallback_is_what_is_learnt():
    nothing = sk.allow(lambda observation, action: False)
    agent = SafeQLearning(sk.wrap(Levers(), [nothing], fallback=0), **EXACT).learn(60)
    assert agent.q[0] == pytest.approx([-4, 0, 0])
    assert agent.interventions == 60 and agent(0) == 0
    with pytest.raises(sk.NoSafeAction):
        SafeQLearning(sk.wrap(Levers(), [nothing])).learn(1)


def test_nested_observations():
    space = spaces.Dict(a=spaces.MultiDiscrete([2, 3], start=[1, -1]), b=spaces.Discrete(2))
    cues = [{"a": np.array([2, -1]), "b": 0}, {"a": np.array([1, 1]), "b": 1}]
    agent = QLearning(Cue(space, cues), epsilon=1).learn(50)
    assert [agent(cue) for cue in cues] == [0, 1]
    assert np.flatnonzero(agent.q.any(axis=1)).tolist() == [5, 6]


def test_joint_actions_obey_the_joint_mask():
    pairs = spaces.MultiDiscrete([2, 2])
    levers = Levers([0.0, 1.0, 2.0, 9.0], terminates=True)
    env = TransformAction(levers, lambda pair: 2 * pair[0] + pair[1], pairs)
    env = sk.wrap(env, [sk.allow(lambda _, pair: pair.sum() < 2)])
    agent = SafeQLearning(env, epsilon=1).learn(100)
    assert agent(0).tolist() == agent(0, mask=env.joint_mask()).tolist() == [1, 0]
    with pytest.raises(sk.InvalidInput, match="joint_mask"):
        agent(0, mask=env.action_masks())  # four entries too, but per axis
    assert levers.pulls[3] == env.shield.stats.interventions == 0


@pytest.fixture
def unknown_cliff():
    """Gives a cliff under a constraint fitted to a log that never comes near the far end."""

    def make():
        return gym.make("shieldkit/Cliff-v0", on_hazard="end")

    cliff = np.array(make().unwrapped.hazards)

    def cost(cells):
        places = np.stack(np.divmod(cells, 12), axis=1)
        return 0.5 - np.abs(places[:, None] - cliff).sum(axis=2).min(axis=1)

    short = TimeLimit(make(), 6)
    log = sk.record(short, random_policy(short.action_space, 0), steps=400, seed=0)

    def shielded():
        return sk.wrap(make(), [LearnedLinear.fit(log, cost, 0.05, untried="unchanged")])

    return shielded, log


def test_refitting_lets_no_fall_happen_twice(unknown_cliff):
    shielded, log = unknown_cliff
    settings = {"learning_rate": 0.5, "epsilon": 0.3}
    fixed = SafeQLearning(shielded(), **settings).learn(3000)
    agent = SafeQLearning(shielded(), log=log, **settings).learn(3000)
    own = agent.log[len(log) :]
    falls = own.observations[own.rewards == -100].tolist()
    assert len(own) == 3000 and 0 < len(falls) == len(set(falls)) == agent.violations
    assert fixed.violations > 3 * agent.violations
    assert len(example.greedy_path(agent, gym.make("shieldkit/Cliff-v0"))) == 13


def test_a_checkpoint_remembers_what_the_constraint_learnt(unknown_cliff, tmp_path):
    shielded, log = unknown_cliff
    agent = SafeQLearning(shielded(), log=log, epsilon=0.5).learn(1500)
    agent.save(tmp_path / "agent", checkpoint=True)
    resumed = SafeQLearning.load(tmp_path / "agent", shielded()).learn(500)
    assert resumed.episodes == agent.learn(500).episodes and len(resumed.log) == 2400


def test_a_refit_needs_the_whole_log_and_a_learned_constraint(unknown_cliff):
    shielded, log = unknown_cliff
    with pytest.raises(sk.ConfigError, match="would forget"):
        SafeQLearning(shielded(), log=log[:100])
    with pytest.raises(sk.ConfigError, match="needs log="):
        SafeQLearning(shielded(), refit_every=10)
    with pytest.raises(sk.ConfigError, match="the shield has none"):
        SafeQLearning(guarded(Levers()), log=log)
