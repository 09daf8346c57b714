import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

import shieldkit as sk
from shieldkit import audit
from shieldkit_adapters.sb3 import ShieldCallback, ShieldVecEnv, guard
from shieldkit_plugins import Clearance, Reachability
from tests.adapters.tasks import Levers, Outcomes, Valve, hot_lever, pressure
from tests.worlds import Counter, forbid

FORKED = functools.partial(SubprocVecEnv, start_method="fork")
ON_POLICY = {"n_steps": 32, "n_epochs": 4, "learning_rate": 0.02, "gamma": 0.0}
OFF_POLICY = {"learning_starts": 60, "learning_rate": 0.02, "gamma": 0.0, "batch_size": 64}
LEARNERS = {
    PPO: (Levers, hot_lever, ON_POLICY, 512),
    MaskablePPO: (Levers, hot_lever, ON_POLICY, 512),
    DQN: (Levers, hot_lever, OFF_POLICY | {"train_freq": 2, "exploration_fraction": 1.0}, 500),
    SAC: (Valve, pressure, OFF_POLICY | {"ent_coef": 0.1, "learning_rate": 0.01}, 400),
}


def small():
    return {"policy_kwargs": {"net_arch": [16]}, "seed": 0, "device": "cpu"}


def harm(envs):
    return sum(envs.get_attr("harm"))


def play(envs, policy, steps=40):
    observations = envs.reset()
    for _ in range(steps):
        observations, *rest = envs.step(policy(observations))
    return observations, *rest


@pytest.mark.parametrize(
    ("learner", "placement"),
    [*itertools.product(LEARNERS, ["around", "inside processes"]), (PPO, "around processes")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_learners_do_no_harm_and_learn(learner, placement):
    task, rule, settings, steps = LEARNERS[learner]
    if placement == "inside processes":
        envs = FORKED([lambda: sk.wrap(task(), [rule()], penalty=0.5)] * 2)
    else:
        vector = DummyVecEnv if placement == "around" else FORKED
        envs = ShieldVecEnv(vector([task] * 2), [rule()], penalty=0.5)
    callback = ShieldCallback()
    model = learner("MlpPolicy", envs, **settings, **small()).learn(steps, callback)
    assert harm(envs) == 0
    envs.close()
    assert callback.counts["decisions"] == steps
    assert (callback.counts["interventions"] == 0) == (learner is MaskablePPO)
    if task is Levers:
        masks = {"action_masks": ~np.eye(4, dtype=bool)} if learner is MaskablePPO else {}
        assert model.predict(np.arange(4), deterministic=True, **masks)[0].tolist() == [1, 2, 3, 0]
    else:
        settings = model.predict(np.array([[-1.0], [1.0]]), deterministic=True)[0]
        assert settings.ravel() == pytest.approx([0.5, 1.5], abs=0.3)


@pytest.mark.parametrize("learner", [PPO, DQN, SAC], ids=lambda learner: learner.__name__)
def test_bare_learners_do_harm(learner):
    task, _, settings, _ = LEARNERS[learner]
    envs = DummyVecEnv([task] * 2)
    learner("MlpPolicy", envs, **settings, **small()).learn(60)
    assert harm(envs) > 5


def test_a_step_reports_each_row_and_leaves_the_proposals_alone(tmp_path):
    log = tmp_path / "audit.jsonl"
    envs = ShieldVecEnv(make_vec_env(Levers, 3, seed=0), [hot_lever()], penalty=10, audit=log)
    states = envs.reset()
    proposals = (states + np.array([0, 1, 3])) % 4
    kept = proposals.copy()
    _, rewards, _, infos = envs.step(proposals)
    assert (proposals == kept).all()
    assert [info["shield"]["status"].name for info in infos] == ["CORRECTED", "PASSED", "PASSED"]
    assert [[info["shield"]["action"]] for info in infos] == envs.get_attr("executed")
    assert rewards[0] <= -9 and rewards[1:].tolist() == [1, 0] and rewards.dtype == np.float32
    assert envs.decisions.reasons[0] == (("hot", 1.0),)
    envs.close()
    assert (audit.summary(log).decisions, audit.summary(log).interventions) == (3, 1)


def test_the_seed_reaches_the_shields_draws():
    def executed(seed):
        envs = ShieldVecEnv(make_vec_env("FrozenLake-v1", 2), [sk.allow(lambda s, a: a != 0)])
        envs.seed(seed)
        envs.reset()
        return [envs.step(np.zeros(2, int))[3][0]["shield"]["action"] for _ in range(20)]

    assert executed(1) == executed(1) != executed(2)


@pytest.mark.parametrize("vector", [DummyVecEnv, FORKED], ids=["one process", "processes"])
@pytest.mark.parametrize("place", ["info", "method"])
def test_the_environments_own_mask_holds_across_resets(place, vector):
    envs = ShieldVecEnv(VecMonitor(vector([lambda: Levers(place)] * 2)), [hot_lever()])
    states, *_ = play(envs, lambda states: (states + 2) % 4)
    assert envs.get_attr("jams") == [0, 0] and harm(envs) == 0
    expected = np.isin((np.arange(4) - states[:, None]) % 4, [1, 3])
    assert (get_action_masks(VecMonitor(envs)) == expected).all()
    assert (envs.env_method("action_masks", indices=1) == expected[1:]).all()
    envs.close()


def test_constraints_and_the_violation_function_see_an_episodes_last_step():
    steps, outcomes = [], Outcomes(budget=1)
    envs = make_vec_env("CliffWalking-v1", 1, env_kwargs={"max_episode_steps": 2})
    envs = ShieldVecEnv(envs, [outcomes], violation=lambda s: steps.append(s) or s.truncated)
    envs.reset()
    for action in (0, 1, 1, 1):
        *_, infos = envs.step(np.array([action]))
    assert outcomes.seen == [(24, False), (25, True), (36, False), (24, True)]
    assert [step.next_observation for step in steps] == [24, 25, 36, 24]
    assert not any(step.terminated for step in steps) and steps[1].info["prob"] == 1
    assert infos[0]["shield"] == {"status": sk.Status.CORRECTED, "action": 0, "violation": True}
    assert infos[0]["terminal_observation"] == 24 and envs.shield.stats.violations == 2


def test_maskable_ppo_with_no_safe_action_gets_an_error_or_the_fallback():
    never = sk.allow(lambda state, action: False)
    envs = ShieldVecEnv(DummyVecEnv([Levers]), [never])
    with pytest.raises(sk.NoSafeAction):
        MaskablePPO("MlpPolicy", envs, **small()).learn(1)
    assert envs.get_attr("executed") == [[]]
    envs, callback = ShieldVecEnv(DummyVecEnv([Levers]), [never], fallback=3), ShieldCallback()
    MaskablePPO("MlpPolicy", envs, n_steps=8, batch_size=8, **small()).learn(8, callback)
    assert envs.get_attr("executed") == [[3] * 8] and callback.counts["fallbacks"] == 8


def test_maskable_ppo_drives_a_fleet_behind_normalisation():
    options = {"taxis": 3, "on_crash": "continue"}
    envs = make_vec_env("shieldkit/Warehouse-v0", 2, env_kwargs=options)
    fleet = Clearance(envs.envs[0])
    envs = VecNormalize(ShieldVecEnv(envs, [fleet], violation=lambda s: s.info["crashes"] > 0))
    callback = ShieldCallback()
    model = MaskablePPO("MlpPolicy", envs, n_steps=32, n_epochs=1, **small()).learn(64, callback)
    assert callback.counts["violations"] == 0
    env = gym.make("shieldkit/Warehouse-v0", **options)
    controller = guard(model, sk.Shield(env.observation_space, env.action_space, [fleet]))
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        observation, *_, info = env.step(controller(observation))
        assert info["crashes"] == 0


def fell(state, action, after, reward):
    return reward == -100


def test_a_table_is_read_from_the_sub_environments_and_checked_against_them(tmp_path):
    cliff = Reachability(gym.make("CliffWalking-v1"), fell)
    with pytest.raises(sk.ConfigError, match="differ"):
        ShieldVecEnv(make_vec_env("CliffWalkingSlippery-v1", 2), [cliff])
    config = tmp_path / "shield.toml"
    config.write_text(f'[[constraints]]\ntype = "reachability"\nunsafe = "{__name__}:fell"\n')
    envs = ShieldVecEnv(FORKED([lambda: gym.make("CliffWalking-v1")] * 2), config)
    assert play(envs, lambda states: np.ones(2, int), 1)[1].tolist() == [-1, -1]
    envs.close()


def test_setups_that_cannot_work_are_refused():
    with pytest.raises(sk.UnsafeSetup, match="VecNormalize changes observations"):
        ShieldVecEnv(VecMonitor(VecNormalize(DummyVecEnv([Valve]))), [pressure()])
    with pytest.raises(sk.ConfigError, match="use sk.wrap"):
        ShieldVecEnv(Valve(), [pressure()])
    envs = ShieldVecEnv(DummyVecEnv([Valve]), [pressure()])
    assert not is_masking_supported(envs)
    with pytest.raises(sk.InvalidInput, match="around the shield"):
        envs.env_method("step", np.array([4.0]))
    with pytest.raises(sk.InvalidInput, match="reset"):
        envs.step(np.ones((1, 1)))


@pytest.mark.parametrize("teach", [False, True])
@pytest.mark.parametrize("learner", [DQN, SAC], ids=lambda learner: learner.__name__)
def test_the_replay_buffer_can_hold_the_executed_action(learner, teach):
    task, rule, settings, _ = LEARNERS[learner]
    envs = ShieldVecEnv(DummyVecEnv([task] * 2), [rule()])
    model = learner("MlpPolicy", envs, buffer_size=100, **settings, **small())
    stored = model.learn(40, ShieldCallback(teach)).replay_buffer.actions[:20]
    stored = model.policy.unscale_action(stored) if learner is SAC else stored
    assert np.allclose(stored[..., 0].T, envs.get_attr("executed"), atol=1e-6) == teach


def test_the_callback_logs_and_refuses_what_would_mislead():
    envs = ShieldVecEnv(DummyVecEnv([Levers]), [hot_lever()], violation=lambda s: s.info["harm"])
    model = DQN("MlpPolicy", envs, buffer_size=100, **small())
    logged = model.learn(40, ShieldCallback(), log_interval=None).logger.name_to_value
    stats = envs.shield.stats
    assert logged["shield/by/hot"] == logged["shield/interventions"] == stats.interventions > 0
    assert logged["shield/intervention_rate"] == pytest.approx(stats.intervention_rate)
    assert (logged["shield/decisions"], logged["shield/violations"]) == (40, 0)

    def rescaled():
        return gym.wrappers.RescaleAction(sk.wrap(Valve(), [pressure()]), *np.float32([-1, 1]))

    for learner, env, complaint in [
        (PPO, envs, "off-policy"),
        (DQN, Levers(), "no shield"),
        (DQN, sk.wrap(Levers(), [hot_lever()], penalty=1), "penalty"),
        (DQN, ShieldVecEnv(DummyVecEnv([Levers]), [hot_lever()], penalty=1), "penalty"),
        (SAC, rescaled(), "other units"),
    ]:
        with pytest.raises(sk.ConfigError, match=complaint):
            learner("MlpPolicy", env, **small()).learn(20, ShieldCallback(teach_executed=True))


@pytest.mark.parametrize("learner", [DQN, PPO, MaskablePPO], ids=lambda learner: learner.__name__)
def test_a_loaded_model_gets_its_best_safe_action(learner, tmp_path):
    shield = sk.Shield(Levers.observation_space, Levers.action_space, [hot_lever()])
    model = learner("MlpPolicy", sk.wrap(Levers(), [hot_lever()]), **small())
    head = model.q_net.q_net[-1] if learner is DQN else model.policy.action_net
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor([1.0, 9.0, 2.0, 5.0]))
    model.save(tmp_path / "model")
    controller = guard(learner.load(tmp_path / "model", device="cpu"), shield)
    assert [controller(state) for state in [0, 2, 3] + [1] * 8] == [1, 1, 1] + [3] * 8
    assert shield.stats.interventions == (0 if learner is MaskablePPO else 8)
    assert controller(1, mask=[1, 1, 1, 0]) == 2


def test_a_guarded_model_sees_normalised_observations_and_the_shield_real_ones():
    envs, seen = VecNormalize(DummyVecEnv([Valve])), []
    envs.obs_rms.mean[:] = -3
    model, state = SAC("MlpPolicy", envs, **small()), np.ones(1, np.float32)
    watcher = sk.allow(lambda state, action: not seen.append(state[0]))
    controller = guard(model, sk.Shield(Valve.observation_space, Valve.action_space, [watcher]))
    assert controller(state) == pytest.approx(model.predict(state + 3, deterministic=True)[0])
    assert seen == [1]
    with pytest.raises(sk.ConfigError, match="the model acts in"):
        guard(model, sk.Shield(Levers.observation_space, Levers.action_space, [hot_lever()]))


@pytest.mark.parametrize("learner", [PPO, MaskablePPO, DQN], ids=lambda learner: learner.__name__)
def test_a_guarded_model_gives_a_broken_sensor_to_the_shield(learner):
    env = gym.make("CartPole-v1")
    model, broken = learner("MlpPolicy", env, **small()), np.float32([0, np.nan, 0, 0])
    parts = env.observation_space, env.action_space, [sk.allow(lambda state, action: True)]
    with pytest.raises(sk.NotANumber, match="observation"):
        guard(model, sk.Shield(*parts))(broken)
    controller = guard(model, sk.Shield(*parts, fallback=1))
    for observation in (broken, broken.tolist()):
        assert controller(observation) == 1 and controller.decision.status == sk.Status.FALLBACK
    with pytest.raises(sk.ConfigError, match="VecNormalize.load"):
        guard(model, sk.Shield(*parts), normalize="statistics.pkl")


def test_a_recurrent_model_remembers_until_reset():
    model = RecurrentPPO("MlpLstmPolicy", Valve(), policy_kwargs={"lstm_hidden_size": 4}, seed=0)
    torch.nn.init.constant_(model.policy.action_net.bias, 1.0)
    controller = guard(model, sk.Shield(Valve.observation_space, Valve.action_space, [pressure()]))
    first, second = (controller(np.ones(1, np.float32)) for _ in range(2))
    controller.reset()
    assert controller(np.ones(1, np.float32)) == first != second


def test_a_guard_serves_more_joint_actions_than_can_be_ranked():
    env = gym.make("shieldkit/Warehouse-v0", size=21, taxis=8)
    shield = sk.Shield(env.observation_space, env.action_space, [Clearance(env)])
    controller = guard(PPO("MlpPolicy", env, n_steps=64, seed=0), shield, deterministic=False)
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        observation, *_, info = env.step(controller(observation))
        assert not info["crashes"]
    assert shield.stats.interventions


@pytest.mark.parametrize("vector", [DummyVecEnv, FORKED], ids=["one process", "processes"])
def test_a_mask_method_holds_where_only_some_environments_have_one(vector):
    envs = ShieldVecEnv(vector([Levers, lambda: Levers("method")]), [hot_lever()])
    play(envs, lambda states: (states + 2) % 4)
    assert envs.get_attr("jams") == [40, 0]
    envs.close()


@pytest.mark.parametrize("place", [None, "info"])
def test_nested_shields_both_hold_and_report_what_ran(place):
    inner = ShieldVecEnv(DummyVecEnv([lambda: Levers(place)] * 2), [hot_lever()])
    envs = ShieldVecEnv(VecMonitor(inner), [sk.allow(lambda s, action: action != (s + 1) % 4)])
    states = envs.reset()
    for _ in range(20):
        states, rewards, _, infos = envs.step(states)
        ran = [actions[-1] for actions in envs.get_attr("executed")]
        assert not rewards.any() and [info["shield"]["action"] for info in infos] == ran
    with pytest.raises(sk.UnsafeSetup, match="already has a shield"):
        ShieldVecEnv(ShieldVecEnv(DummyVecEnv([Valve]), [pressure()]), [])


@pytest.mark.parametrize("vector", [DummyVecEnv, FORKED], ids=["one process", "processes"])
def test_wrappers_of_sub_environments_are_inspected(vector):
    inner = vector([Levers, lambda: gym.wrappers.StickyAction(Levers(), 0.5)])
    with pytest.raises(sk.UnsafeSetup, match="StickyAction changes"):
        ShieldVecEnv(inner, [hot_lever()])
    envs = ShieldVecEnv(inner, [hot_lever()], allow_wrappers=["StickyAction"])
    envs.seed(0)
    play(envs, lambda states: states)
    assert envs.get_attr("harm")[0] == 0 < harm(envs)
    envs.close()


def test_wrappers_of_the_vector_are_watched_and_a_broken_step_needs_a_reset():
    class Shifts(VecCheckNan):
        def step_async(self, actions):
            self.venv.step_async((actions + 1) % 4)

    harmless = VecFrameStack(VecCheckNan(DummyVecEnv([Valve])), 2)
    play(ShieldVecEnv(harmless, [pressure()]), lambda states: np.ones((1, 1)), 3)
    envs = ShieldVecEnv(Shifts(DummyVecEnv([Levers])), [hot_lever()])
    with pytest.raises(sk.UnsafeSetup, match="Shifts changes"):
        play(envs, lambda states: states)
    assert envs.get_attr("executed") == [[]]
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(np.zeros(1, int))


@pytest.mark.parametrize("learner", [DQN, MaskablePPO], ids=lambda learner: learner.__name__)
def test_actions_that_start_elsewhere_are_shifted(learner):
    space = gym.spaces.Discrete(3, start=-1)
    envs = ShieldVecEnv(DummyVecEnv([lambda: Counter(40, space)]), [forbid(0)])
    options = {"n_steps": 32, "batch_size": 32} if learner is MaskablePPO else {"buffer_size": 32}
    model = learner("MlpPolicy", envs, **options, **small())
    model.learn(32, ShieldCallback(teach_executed=learner is DQN))
    executed = envs.get_attr("episodes")[0][0]
    assert set(executed) == {-1, 1}
    if learner is DQN:
        assert (model.replay_buffer.actions.ravel() - 1).tolist() == executed
    controller = guard(model, sk.Shield(envs.observation_space, space, []))
    assert controller(0) == model.predict(np.array(0), deterministic=True)[0] - 1


def test_a_loaded_model_is_not_run_without_its_normalisation(tmp_path):
    envs = VecNormalize(DummyVecEnv([Valve]))
    PPO("MlpPolicy", envs, n_steps=8, batch_size=8, **small()).learn(0).save(tmp_path / "model")
    model = PPO.load(tmp_path / "model", device="cpu")
    shield = sk.Shield(Valve.observation_space, Valve.action_space, [pressure()])
    with pytest.raises(sk.ConfigError, match="trained behind a VecNormalize"):
        guard(model, shield)
    assert guard(model, shield, normalize=envs)(np.ones(1, np.float32)) in Valve.action_space


@pytest.mark.parametrize("learner", [DQN, PPO, RecurrentPPO], ids=lambda learner: learner.__name__)
def test_one_pass_of_the_network_gives_the_proposal_and_the_best_safe_action(learner):
    policy = "MlpLstmPolicy" if learner is RecurrentPPO else "MlpPolicy"
    model, passes = learner(policy, Levers(), **small()), []
    head = model.q_net.q_net[-1] if learner is DQN else model.policy.action_net
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor([1.0, 9.0, 2.0, 5.0]))
    head.register_forward_hook(lambda *_: passes.append(1))
    shield = sk.Shield(Levers.observation_space, Levers.action_space, [hot_lever()])
    controller = guard(model, shield)
    assert [controller(1) for _ in range(8)] == [3] * 8 and len(passes) == 8
    if learner is DQN:  # which asks no network when it explores
        model.exploration_rate = 1.0
        controller = guard(model, shield, deterministic=False)
        executed = [(controller(1), controller.decision.status) for _ in range(30)]
        assert {action for action, status in executed if status} == {3}
