import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import shieldkit as sk
from tests.worlds import TAXI, Counter, Fuel, forbid, records

each_mode = pytest.mark.parametrize("mode", AutoresetMode)


def counters(mode, lengths=(2, 3)):
    return SyncVectorEnv(
        [lambda n=n: gym.wrappers.TimeLimit(Counter(9), n) for n in lengths], autoreset_mode=mode
    )


def test_each_rows_step_has_its_own_info_and_what_is_about_all_rows():
    class Reports(gym.vector.VectorWrapper):
        def step(self, actions):
            *results, _ = self.env.step(actions)
            some = {"heat": np.array([5, 0]), "_heat": np.array([True, False])}
            return *results, {**some, "log": {"mean": np.array(2.5), "gains": np.ones(1)}}

    seen = []
    inner = Reports(counters(AutoresetMode.NEXT_STEP))
    env = sk.wrap(inner, [], violation=lambda step: bool(seen.append(step.info)))
    drive(env, AutoresetMode.NEXT_STEP, 1)
    shared = {"log": {"mean": 2.5, "gains": [1.0]}}
    assert seen == [{"heat": 5, **shared}, shared]


def drive(env, mode, steps, **options):
    env.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(np.full(env.num_envs, 2), **options)
        if mode is AutoresetMode.DISABLED and (done := terminated | truncated).any():
            reset_options = {"reset_mask": done}
            env.reset(options=reset_options)
            assert "reset_mask" in reset_options


@each_mode
def test_each_sub_environment_starts_each_episode_afresh(mode, tmp_path):
    inner = counters(mode)
    env = sk.wrap(inner, [Fuel(3)], audit=tmp_path / "log.jsonl")
    drive(env, mode, 12, values=[[0, 1, 2]] * 2)
    short, long = (sub.unwrapped.episodes for sub in inner.envs)
    assert short[:4] == [[2, 1]] * 4 and long[:3] == [[2, 1, 0]] * 3
    assert env.shield.stats.decisions == sum(map(len, short + long))
    logged = [(r["episode"], r["step"]) for r in records(tmp_path / "log.jsonl") if r["env"] == 1]
    assert logged[:4] == [(0, 1), (0, 2), (1, 1), (1, 2)]


@each_mode
def test_outcomes_hold_the_last_observation_and_never_a_reset(mode):
    transitions = set()

    class Watcher(sk.Constraint):
        name = "watcher"

        def cost(self, observations, actions):
            return np.zeros(len(actions))

        def observe(self, outcome):
            fields = outcome.observation, outcome.next_observation, outcome.done
            transitions.update(zip(*(field.tolist() for field in fields), strict=True))

    env = sk.wrap(counters(mode), [Watcher()], violation=lambda step: step.next_observation == 3)
    drive(env, mode, 12)
    assert transitions == {(0, 1, False), (1, 2, False), (1, 2, True), (2, 3, True)}
    episodes = env.unwrapped.envs[1].unwrapped.episodes
    assert env.shield.stats.violations == sum(len(episode) == 3 for episode in episodes) > 0


def test_a_discarded_action_is_not_judged():
    dead_end = sk.allow(lambda obs, action: obs < 2)
    env = sk.wrap(counters(AutoresetMode.NEXT_STEP, (2, 1)), [dead_end], penalty=1)
    env.reset(seed=0)
    env.step([0, 0])
    assert env.step([0, 99])[4]["_shield"].tolist() == [True, False]
    assert env.action_masks().all()
    assert env.joint_mask(ended=True).tolist() == [[False] * 3, [True] * 3]
    _, rewards, _, _, info = env.step([-5, 0])
    assert info["shield"]["_status"].tolist() == [False, True] and not rewards.any()


def test_the_mode_is_read_from_the_instance_and_not_from_shared_metadata():
    inner = counters(AutoresetMode.SAME_STEP)
    inner.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
    drive(sk.wrap(inner, [forbid(2)]), AutoresetMode.SAME_STEP, 9)
    assert {a for sub in inner.envs for episode in sub.unwrapped.episodes for a in episode} == {
        0,
        1,
    }


def test_stepping_an_ended_row_without_autoreset_is_an_error():
    env = sk.wrap(counters(AutoresetMode.DISABLED, (1, 3)), [])
    env.reset()
    env.step([0, 0])
    with pytest.raises(sk.InvalidInput, match=r"rows \[0\] have ended"):
        env.step([0, 0])


def test_a_native_vector_env_that_ignores_reset_mask_is_still_shielded():
    env = sk.wrap(gym.make_vec("CartPole-v1", 4), [forbid(0)], penalty=0.5)
    env.reset(seed=0)
    while not (result := env.step(np.zeros(4, int)))[2].any():
        assert result[1].tolist() == [0.5] * 4 and result[1].dtype == np.float32
    env.reset(options={"reset_mask": ~result[2]})
    *_, info = env.step(np.zeros(4, int))
    assert info["_shield"].all() and info["shield"]["action"].all()


def test_a_vector_wrapper_offers_no_spec_that_would_lose_the_shield():
    assert sk.wrap(gym.make_vec("CartPole-v1", 2), [forbid(0)]).spec is None


@each_mode
def test_own_masks_follow_each_sub_environment(mode):
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    makers = [lambda n=n: Strict(gym.make(TAXI, max_episode_steps=n)) for n in (3, 4, 5)]
    env = sk.wrap(SyncVectorEnv(makers, autoreset_mode=mode), [])
    drive(env, mode, 100)
    assert env.shield.stats.by_constraint["action_mask"] > 20


def test_a_mask_method_of_the_sub_environments_is_honoured():
    def make(allowed):
        env = Counter()
        env.action_masks = lambda: np.arange(3) == allowed
        return env

    env = sk.wrap(SyncVectorEnv([lambda: make(2), lambda: make(1)]), [])
    env.reset()
    assert env.step([0, 0])[4]["shield"]["action"].tolist() == [2, 1]


def test_each_row_takes_its_mask_from_wherever_it_has_one():
    class StepInfoOnly(gym.Wrapper):
        def action_masks(self):
            return np.array([True, False, False])

        def step(self, action):
            return *self.env.step(action)[:4], {"action_mask": self.action_masks()}

    makers = [
        *(lambda n=n: StepInfoOnly(gym.wrappers.TimeLimit(Counter(9), n)) for n in (2, 3)),
        lambda: Counter(9),
        lambda: sk.wrap(Counter(9), [forbid(2)], shadow=True),
    ]
    inner = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    drive(sk.wrap(inner, []), AutoresetMode.SAME_STEP, 8)
    executed = [{a for episode in sub.unwrapped.episodes for a in episode} for sub in inner.envs]
    assert executed == [{0}, {0}, {2}, {2}]


def test_shields_inside_spawned_workers_keep_fixed_types():
    spec = sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(lambda obs, action: action != 1)]).spec
    env = gym.make_vec(spec, 2, "async", vector_kwargs={"context": "spawn"})
    try:
        env.reset(seed=0)
        _, rewards, _, _, info = env.step(np.array([0, 1]))
    finally:
        env.close()
    assert rewards.tolist() == [-1, -1] and info["shield"]["status"].tolist() == [0, 1]
    assert info["shield"]["action"].dtype == np.int64


def test_a_pickled_vector_env_goes_on_alike():
    inner = SyncVectorEnv([lambda: gym.make("CliffWalking-v1")] * 3)
    env = sk.wrap(inner, [sk.allow(lambda obs, action: action != 1)])
    env.reset(seed=[1, 2, 3])
    twin = pickle.loads(pickle.dumps(env))
    for _ in range(20):
        assert env.step([1, 1, 1])[0].tolist() == twin.step([1, 1, 1])[0].tolist()


def test_box_actions_and_dict_observations():
    def make():
        env = gym.make("Pendulum-v1", max_episode_steps=3)
        space = gym.spaces.Dict({"state": env.observation_space})
        return gym.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space)

    gentle = sk.limit(lambda obs, action: action, at_most=0.5)
    inner = SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    env = sk.wrap(inner, [gentle], violation=lambda step: step.action[0] > 0.5)
    env.reset(seed=0)
    for _ in range(7):
        assert env.step([[9.0], [0.25]])[4]["shield"]["action"].tolist() == [[0.5], [0.25]]
    assert env.shield.stats.violations == 0
