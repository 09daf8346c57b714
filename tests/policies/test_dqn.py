from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

import shieldkit as sk
from benchmarks.learning import Failures
from examples import cartpole
from shieldkit_plugins.models.fitting.optimiser import Adam
from shieldkit_policies import DQN
from shieldkit_policies.deep.dqn import td_targets
from tests.policies.tasks import QUICK, Counter, Cue, Levers, guarded

RANDOM = QUICK | {"epsilon": 1.0, "n_step": 1}


def test_targets_worked_by_hand():
    returns, discounts = np.array([1.0, 1.0, 1.0]), np.array([0.5, 0.5, 0.0])
    values, ranking = np.array([[2.0, 4.0, 8.0]] * 3), np.array([[3.0, 2.0, 1.0]] * 3)
    allowed = np.array([[True, True, False], [False, False, False], [True, True, True]])
    assert td_targets(returns, discounts, values, values, None).tolist() == [5, 5, 1]
    assert td_targets(returns, discounts, values, values, allowed).tolist() == [3, 5, 1]
    assert td_targets(returns, discounts, values, ranking, allowed).tolist() == [2, 2, 1]


def test_the_optimiser_is_adam_on_a_clipped_gradient():
    ours, batch = torch.nn.Linear(3, 1), torch.tensor([[1.0, 2.0, 3.0]])
    weights, inputs = np.append(ours.weight.detach(), ours.bias.item()), np.array([1, 2, 3, 1])
    mine, mean, square = Adam(ours.parameters(), 0.1, 20.0), 0, 0
    for count in range(1, 21):
        mine.descend((ours(batch) - 9).square().sum())
        gradient = 2 * (weights @ inputs - 9) * inputs
        gradient *= min(1, 20 / np.linalg.norm(gradient))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights = weights - 0.1 * mean / (1 - 0.9**count) / np.sqrt(square / (1 - 0.999**count))
    assert ours.weight.tolist()[0] == pytest.approx(weights[:3], abs=1e-4)
    with pytest.raises(sk.NotANumber, match="gradient"):
        mine.descend(ours(batch).sum() * torch.inf)
    assert ours.weight.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{"double": False, "dueling": False, "loss": "huber"}, {}, {"prioritised": True}],
    ids=["plain", "double and dueling", "prioritised"],
)
def test_values_are_bootstrapped_over_safe_actions_and_through_truncation(options):
    levers = Levers(start=-1)
    env = RecordEpisodeStatistics(guarded(TimeLimit(levers, 1), last=1))
    agent = DQN(env, **RANDOM | options).learn(200)
    values = agent.values([-1])[0]
    assert values[:2] == pytest.approx([-3, -2], abs=0.1)
    assert levers.pulls[2] == agent.interventions == agent.violations == 0
    # The untried lever looks best, and yet the agent leaves it alone with no shield in sight.
    assert values.argmax() == 2 and agent(-1) == 0 == agent.act([-1])[0]
    assert agent(-1, mask=[True, False, False]) == -1


def test_termination_stops_the_bootstrap_and_no_shield_stops_nothing():
    agent = DQN(Levers(terminates=True), **RANDOM).learn(150)
    assert agent.values([0])[0] == pytest.approx([-2, -1, 5], abs=0.1)
    assert agent(0) == 2 and agent.violations > 30


def test_the_executed_action_is_stored():
    env = sk.wrap(Levers(), [sk.allow(lambda observation, action: False)], fallback=1)
    agent = DQN(env, **RANDOM).learn(150)
    assert set(agent.replay.columns["action"][:150]) == {1} and agent.interventions == 150
    assert agent.values([0])[0, 1] == pytest.approx(-2, abs=0.1) and agent(0) == 1


def picture(shape, dtype, bright):
    cues = np.zeros((2, *shape), dtype)
    cues[0, : shape[0] // 2], cues[1, shape[0] // 2 :] = bright, bright
    return spaces.Box(0, bright, shape, dtype), cues


@pytest.mark.parametrize(
    ("space", "cues", "channels"),
    [
        (*picture((36, 40, 3), np.uint8, 255), 3),
        (*picture((2, 5, 5), np.float64, 1), 2),
        (*picture((6, 6), np.uint8, 1), 1),
        (*picture((2, 2), np.float32, 1), None),
        (
            spaces.Dict(a=spaces.Tuple([spaces.Discrete(2, start=5)]), b=spaces.MultiBinary(2)),
            [{"a": (5 + cue,), "b": np.ones(2, np.int8)} for cue in range(2)],
            None,
        ),
    ],
    ids=["frames", "planes", "grey", "matrix", "nested"],
)
def test_kinds_of_observation(space, cues, channels):
    options = {"batch_size": 8, "learning_rate": 0.003}
    agent = DQN(Cue(space, cues), **RANDOM | options).learn(70)
    assert [agent(cue) for cue in cues] == [0, 1]
    convolutions = agent.network.convolutions
    assert (convolutions and convolutions[0].in_channels) == channels
    if space.dtype == np.uint8:
        assert agent.replay.columns["features"].dtype == np.uint8


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("where", ["outside", "inside", "nowhere"])
def test_vector_replay_holds_only_real_transitions(mode, where):
    rules = [sk.allow(lambda count, action: action != count[0] % 3)]

    def make(*arguments):
        return lambda: (
            sk.wrap(Counter(*arguments), rules) if where == "inside" else Counter(*arguments)
        )

    env = SyncVectorEnv([make(2, True), make(4, False), make(4, False)], autoreset_mode=mode)
    env = sk.wrap(env, rules) if where == "outside" else env
    agent = DQN(env, **RANDOM | {"warmup": 1000}).learn(60)
    sample = agent.replay.sample(1000, 1, np.random.default_rng(0))
    counts, masks = agent.replay.columns["features"][:, 0], agent.replay.columns["mask"]
    assert (counts[sample.reached] == counts[sample.slots] + 1).all()
    assert (sample.returns == counts[sample.reached]).all()
    assert set(counts[sample.reached][sample.discounts == 0]) == {2}
    unknown = mode is AutoresetMode.SAME_STEP and where != "nowhere"
    assert counts[sample.reached].max() == (3 if unknown else 4)
    assert unknown or agent.replay.transitions == agent.steps
    ends = {(e.length, e.total_reward, e.terminated) for e in agent.episodes}
    assert ends == {(2, 3, True), (4, 10, False)}
    assert (agent.violations > 0) == (where == "nowhere") and agent.interventions == 0
    if where != "nowhere":
        going = sample.reached[sample.discounts > 0]
        assert (masks[going] == (np.arange(3) != counts[going, None] % 3)).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_fallbacks_inside_a_vector_env_are_stored(mode):
    nothing = [sk.allow(lambda observation, action: False)]
    makers = [lambda n=n: sk.wrap(Counter(n, True), nothing, fallback=2) for n in (2, 3)]
    agent = DQN(SyncVectorEnv(makers, autoreset_mode=mode), **RANDOM | {"warmup": 99}).learn(30)
    slots = agent.replay.sample(500, 1, np.random.default_rng(0)).slots
    assert set(agent.replay.columns["action"][slots]) == {2} and agent.interventions == agent.steps


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_violation_function_overrules_the_environment_at_an_episodes_end_too(mode):
    envs = SyncVectorEnv([lambda: Levers(terminates=True)], autoreset_mode=mode)
    env = guarded(envs, last=1, violation=lambda step: step.reward == -2)
    agent = DQN(env, **RANDOM | {"warmup": 99}).learn(20)
    assert 0 < agent.violations == envs.envs[0].pulls[0] < 20


@pytest.mark.parametrize("mode", AutoresetMode)
def test_n_step_returns_stop_at_each_rows_own_end(mode):
    envs = SyncVectorEnv([lambda: Counter(2, True), lambda: Counter(4, False)], autoreset_mode=mode)
    agent = DQN(envs, **RANDOM | {"warmup": 99}).learn(40)
    sample = agent.replay.sample(500, 3, np.random.default_rng(0))
    counts = agent.replay.columns["features"][:, 0]
    old = sample.slots < 20  # whose episodes are over
    drawn = np.stack([counts[sample.slots], sample.returns, sample.discounts], axis=1)[old]
    terminated = {(0, 1 + 2 / 2, 0), (1, 2, 0)}
    truncated = {(0, 2.75, 1 / 8), (1, 4.5, 1 / 8), (2, 3 + 4 / 2, 1 / 4), (3, 4, 1 / 2)}
    assert set(map(tuple, drawn.tolist())) == terminated | truncated


@pytest.mark.parametrize(("importance", "low", "high"), [(1.0, 0.5, 1.5), (0.0, 2.0, 5.0)])
def test_importance_weights_undo_the_bias_of_prioritised_draws(importance, low, high):
    class Lottery(Levers):
        """Pays 10 at every tenth pull: a mean of 1, with large errors that are drawn often."""

        def step(self, action):
            self.payouts = [10.0 * (self.pulls[0] % 10 == 0)]
            return super().step(action)

    options = {"importance_exponent": importance, "importance_steps": 10**9, "priority_exponent": 1}
    settings = RANDOM | options | {"prioritised": True, "batch_size": 128}
    assert low < DQN(Lottery([0.0], True), **settings).learn(100).values([0]).item() < high


def test_shields_inside_worker_processes():
    envs = AsyncVectorEnv([lambda: guarded(TimeLimit(Levers(), 3))] * 2)
    with closing(envs):
        agent = DQN(envs, **RANDOM).learn(30)
    assert agent.violations == agent.interventions == 0 and agent.restricted == agent.steps == 30


@pytest.mark.parametrize("shared_memory", [True, False])
def test_learning_on_just_after_an_ending_stores_only_real_steps(shared_memory):
    envs = AsyncVectorEnv([lambda: Counter(2, True)], shared_memory=shared_memory)
    with closing(envs):
        agent = DQN(envs, **RANDOM | {"warmup": 99}).learn(episodes=1).learn(episodes=1)
    assert [episode.length for episode in agent.episodes] == [2, 2]
    assert agent.steps == agent.replay.transitions == 4


def test_the_update_ratio_counts_transitions_in_any_number_of_environments():
    agent = DQN(gym.make_vec("CartPole-v1", 8), **RANDOM | {"train_every": 4}).learn(200)
    assert agent.updates == (agent.steps - 8) // 4


def test_cartpole_never_falls_under_a_backup_rollout():
    bare, inner = Failures(gym.make("CartPole-v1")), Failures(gym.make("CartPole-v1"))
    DQN(bare, device="cpu").learn(150)
    DQN(sk.wrap(inner, [cartpole.upright()]), device="cpu", warmup=100).learn(150)
    assert inner.count == 0 and bare.count > 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_a_gpu(tmp_path):
    agent = DQN(guarded(Levers()), **RANDOM | {"device": "cuda", "prioritised": True}).learn(200)
    assert agent.values([0])[0, :2] == pytest.approx([-3, -2], abs=0.1)
    agent.save(tmp_path / "agent", checkpoint=True)
    assert DQN.load(tmp_path / "agent", guarded(Levers()), "cpu").learn(5)(0) == 1
