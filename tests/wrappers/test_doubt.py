"""Steps that are cut short, and environments that leave out or bend parts of the protocol."""

import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

import shieldkit as sk
from shieldkit_plugins import ActionRate
from tests.worlds import TAXI, Counter, Fuel, forbid, records

LEVER = spaces.Box(-1, 1, (1,))


class Breaks(Counter):
    """Raises `error` in place of its next step, and tells what it executed."""

    error = None

    def __init__(self, length=9):
        super().__init__(length, LEVER)

    def step(self, action):
        error, self.error = self.error, None
        if error is not None:
            raise error
        return super().step(action)


def gentle():
    return [ActionRate(0.25, 0)]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt, sk.NoSafeAction])
def test_every_row_of_a_broken_step_must_be_reset(error):
    inner = SyncVectorEnv([Breaks] * 2)
    env = sk.wrap(inner, gentle())
    env.reset()
    inner.envs[0].error = error()
    with pytest.raises(error):
        env.step([[1], [1]])
    env.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(gym.error.ResetNeeded, match=r"rows \[1\]"):
        env.step([[1], [1]])
    env.reset(options={"reset_mask": np.array([False, True])})
    env.step([[1], [1]])
    assert inner.envs[1].episodes == [[], [[0.25]]]


@pytest.mark.parametrize("rows", [None, 2])
def test_an_interrupt_just_after_the_commit_needs_a_reset(rows, monkeypatch):
    env = sk.wrap(SyncVectorEnv([Breaks] * rows) if rows else Breaks(), gentle())
    name, push = "filter_batch" if rows else "filter", np.ones(env.action_space.shape)
    decide = getattr(sk.Shield, name)

    def interrupted(*arguments, **options):
        decide(*arguments, **options)
        raise KeyboardInterrupt

    env.reset()
    with monkeypatch.context() as patch:
        patch.setattr(sk.Shield, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            env.step(push)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(push)
    env.reset()
    assert (env.step(push)[4]["shield"]["action"] == 0.25).all()


@pytest.mark.parametrize("rows", [None, 2])
def test_after_a_refusal_another_action_may_be_tried(rows):
    def make():
        return Counter(9)

    touchy = sk.allow(lambda obs, action: 1 / int(action) > 0)
    for options, action, error in (
        ({}, 0, sk.ComponentError),
        ({}, 7, sk.InvalidInput),
        ({"fallback": 1}, 0, sk.ShieldWarning),
    ):
        env = sk.wrap(
            SyncVectorEnv([make] * rows) if rows else make(), [touchy, Fuel(2)], **options
        )
        env.reset()
        with warnings.catch_warnings(action="error"), pytest.raises(error):
            env.step(np.full(env.action_space.shape, action))
        assert not np.any(env.step(np.full(env.action_space.shape, 2))[4]["shield"]["status"])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("options", [None, {"reset_mask": np.array([True, False])}])
def test_workers_that_are_reset_just_after_an_ending_start_gently(shared, options):
    inner = AsyncVectorEnv([lambda: Breaks(2)] * 2, shared_memory=shared, context="fork")
    with closing(sk.wrap(inner, gentle())) as env:
        env.reset()
        for step in range(5):
            if step == 2:
                env.reset(options=options)
            env.step([[1], [1]])
        played = [episode for one in inner.get_attr("episodes") for episode in one if episode]
    assert played == [[[0.25], [0.5]]] * 4
    assert env.shield.stats.decisions == 8


def test_rows_start_afresh_where_the_reset_mask_is_ignored():
    env = sk.wrap(gym.make_vec("CartPole-v1", 2), [Fuel(1)])
    env.reset(seed=0)
    env.step([1, 1])
    env.reset(options={"reset_mask": np.array([True, False])})
    assert env.action_masks().all()


@pytest.mark.parametrize("rows", [None, 2])
def test_a_violation_function_that_fails_never_counts_as_no_harm(rows, tmp_path):
    def make():
        return Counter(9)

    log = tmp_path / "log.jsonl"
    inner = SyncVectorEnv([make] * rows) if rows else make()
    env = sk.wrap(inner, [], violation=lambda step: step.info["fell"], fallback=0, audit=log)
    env.reset()
    with pytest.warns(sk.ShieldWarning, match="KeyError"):
        infos = [env.step(np.zeros(env.action_space.shape, int))[4] for _ in range(3)]
    assert np.all([info["shield"]["violation"] for info in infos])
    errors = [record["error"] for record in records(log, "violation")]
    assert env.shield.stats.violations == len(errors) == 3 * (rows or 1) and "fell" in errors[-1]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_list_of_infos_gives_what_a_dict_does(mode):
    def make(listed):
        makers = [lambda n=n: gym.make(TAXI, max_episode_steps=n) for n in (3, 4)]
        inner = listed(SyncVectorEnv(makers, autoreset_mode=mode))
        env = sk.wrap(inner, [Fuel(99)], violation=lambda step: step.next_observation % 3 == 0)
        env.reset(seed=0)
        return env

    ours = make(gym.wrappers.vector.DictInfoToList)
    theirs = gym.wrappers.vector.DictInfoToList(make(lambda env: env))
    for step in range(20):
        reports = ([i.get("shield") for i in env.step([step % 6] * 2)[4]] for env in (ours, theirs))
        assert next(reports) == next(reports)
    assert ours.shield.stats.by_constraint["action_mask"] and ours.shield.stats.violations


class Robots(gym.Env):
    """Four robots in one `Env`. Robot i is reset at once every i + 2 steps, with no `final_obs`."""

    num_envs = 4
    single_action_space = LEVER
    action_space = batch_space(LEVER, 4)
    observation_space = spaces.Box(0, 9, (4, 1))

    def reset(self, *, seed=None, options=None):
        self.age, self.last, self.jump = np.zeros(4, np.float32), np.zeros(4), 0.0
        return self.age[:, None], {}

    def step(self, actions):
        self.jump = max(self.jump, np.abs(actions[:, 0] - self.last).max())
        done = self.age == np.arange(1, 5)
        self.age, self.last = ~done * (self.age + 1), ~done * actions[:, 0]
        return self.age[:, None], np.zeros(4), done, np.zeros(4, bool), {}


@pytest.mark.parametrize("outer", [gym.Wrapper, gym.wrappers.ClipAction])
def test_an_env_that_steps_a_batch_is_shielded_as_a_vector(outer, monkeypatch):
    monkeypatch.setitem(gym.Env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    env = sk.wrap(outer(Robots()), gentle())
    env.reset()
    for _ in range(12):
        *_, infos = env.step(np.full((4, 1), 5.0))
    assert env.unwrapped.jump == 0.25 and env.shield.stats.decisions == 48
    assert infos["shield"]["action"].ravel().tolist() == [0.5, 0.75, 1.0, 0.5]
    with pytest.raises(sk.ConfigError, match="needs a single"):
        sk.check(Robots(), gentle())


def test_a_last_observation_that_is_not_given_is_never_made_up():
    outcomes, steps = [], []

    class Watcher(sk.Constraint):
        name = "watcher"

        def cost(self, observations, actions):
            return np.zeros(len(actions))

        def observe(self, outcome):
            outcomes.append(outcome.next_observation.ravel().tolist())

    env = sk.wrap(Robots(), [Watcher()], violation=lambda step: bool(steps.append(step)))
    env.reset()
    for _ in range(2):
        env.step(np.zeros((4, 1)))
    assert [step.next_observation for step in steps[4:6]] == [None, 2]
    assert outcomes == [[1, 1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ("space", "proposal", "executed"), [(LEVER, [5.0], [1.0]), (spaces.Discrete(2), 0, 1)]
)
def test_an_environment_in_torch_gets_the_callers_kind_of_array(space, proposal, executed):
    class InTorch(gym.Env):
        observation_space, action_space = LEVER, space

        def reset(self, *, seed=None, options=None):
            return torch.zeros(1), {}

        def step(self, action):
            self.action = action
            return torch.zeros(1), 0.0, False, False, {}

    rules = [] if space is LEVER else [forbid(0)]
    env = sk.wrap(InTorch(), rules)
    env.reset()
    env.step(torch.tensor(proposal))
    assert env.unwrapped.action.equal(torch.tensor(executed))
    env.step(np.array(proposal))
    assert not torch.is_tensor(env.unwrapped.action)


def test_an_environment_in_numpy_takes_a_tensor_proposal():
    env = sk.wrap(gym.make("CliffWalking-v1"), [])
    env.reset(seed=0)
    assert env.step(torch.tensor(0))[0] == 24
