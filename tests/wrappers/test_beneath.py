"""Wrappers between a shield and the plant."""

import collections
import os
import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import shieldkit as sk
from shieldkit_plugins import Halfspaces, Reachability
from tests.worlds import CLIFF_TOML, Counter, cliff_hazard, forbid
from tests.wrappers.vectors import vector_of

SQUARE = spaces.Box(-1, 1, (2,))


def cliff():
    return gym.make("CliffWalking-v1")


def falls(env, steps=400):
    env.reset(seed=0)
    count = 0
    for action in np.random.default_rng(0).integers(4, size=steps).tolist():
        _, reward, terminated, *_ = env.step(action)
        count += reward <= -100
        if terminated:
            env.reset()
    return count


class Twice(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        return first if first[1] == -100 else self.env.step(action)


class Late(gym.Wrapper):
    previous = 0

    def step(self, action):
        action, self.previous = self.previous, action
        return self.env.step(action)


class Stale(gym.Wrapper):
    seen = 36

    def step(self, action):
        observation, *rest = self.env.step(action)
        observation, self.seen = self.seen, observation
        return observation, *rest


class Slips(gym.ActionWrapper):
    def action(self, action):
        return 2 if self.np_random.random() < 0.2 else action


class Lags(gym.ObservationWrapper):
    def reset(self, **options):
        self.queue = collections.deque([36])
        return super().reset(**options)

    def observation(self, observation):
        self.queue.append(observation)
        return self.queue.popleft()


class Glue(wrappers.StickyAction):
    pass


OFFENDERS = {
    "StickyAction": lambda env: wrappers.StickyAction(env, 0.5),
    "DelayObservation": lambda env: wrappers.DelayObservation(env, 1),
    "Glue": lambda env: Glue(env, 0.5),
    "TransformAction": lambda env: wrappers.TransformAction(env, lambda a: a or 1, None),
    **{kind.__name__: kind for kind in (Twice, Late, Stale, Slips, Lags)},
}
if hasattr(wrappers, "RepeatAction"):
    OFFENDERS["RepeatAction"] = lambda env: wrappers.RepeatAction(env, 2)


@pytest.mark.parametrize("name", OFFENDERS)
def test_a_wrapper_that_causes_falls_is_refused_unless_named(name):
    def make():
        return wrappers.TimeLimit(OFFENDERS[name](cliff()), 10**6)

    assert falls(sk.wrap(make(), [cliff_hazard()], allow_wrappers=[name])) > 0
    with pytest.raises(sk.UnsafeSetup, match=rf"{name} .*allow_wrappers=\['{name}'\]"):
        falls(sk.wrap(make(), [cliff_hazard()]))


@pytest.mark.parametrize("kind", [Twice, Late])
def test_an_unverified_action_is_stopped_before_the_plant(kind):
    plant = Counter(9)
    env = sk.wrap(kind(plant), [forbid(0)])
    env.reset()
    with pytest.raises(sk.UnsafeSetup):
        env.step(1)
    assert plant.episodes == ([[1]] if kind is Twice else [[]])
    assert "step" not in vars(plant)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)


def test_skipping_a_step_and_editing_in_place_are_seen():
    class Skips(gym.Wrapper):
        def step(self, action):
            return 0, 0.0, False, False, {}

    class Doubles(gym.Wrapper):
        def step(self, action):
            action *= 2
            return self.env.step(action=action)

    class Blurs(gym.Wrapper):
        def step(self, action):
            results = self.env.step(action)
            results[0][0] += 0.001
            return results

    for kind, offence in (Skips, "skips"), (Doubles, "delays actions"), (Blurs, "observations"):
        env = sk.wrap(kind(gym.make("Pendulum-v1")), [])
        env.reset(seed=0)
        with pytest.raises(sk.UnsafeSetup, match=offence):
            env.step([0.5])


def test_skipped_frames_and_normalised_observations_are_refused():
    table = Reachability(cliff(), lambda state, action, after, reward: reward == -100)
    with pytest.raises(sk.UnsafeSetup, match="MaxAndSkipObservation repeats"):
        sk.wrap(wrappers.MaxAndSkipObservation(cliff(), 2), [table])
    for env in (
        wrappers.NormalizeObservation(gym.make("CartPole-v1")),
        wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 2)),
    ):
        with pytest.raises(sk.UnsafeSetup, match="NormalizeObservation changes"):
            sk.wrap(env, [])


def test_noise_and_clipping_in_a_translating_function_are_refused():
    rng = np.random.default_rng(0)
    many = Counter(actions=spaces.Box(-1, 1, (50,)))
    for env in (
        wrappers.TransformObservation(gym.make("CartPole-v1"), lambda o: o + rng.random(4), None),
        wrappers.vector.TransformObservation(gym.make_vec("CartPole-v1", 2), rng.normal),
        wrappers.TransformAction(many, lambda a: a.clip(-1, 1), spaces.Box(-2, 2, (50,))),
    ):
        with pytest.raises(sk.UnsafeSetup, match="Transform"):
            sk.wrap(env, [])


class Records(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        observation, reward, *rest = super().step(action)
        return observation.astype(np.float64), 2 * reward, *rest


class ReadsThePlant(gym.ObservationWrapper):
    def observation(self, observation):
        return np.float32([*observation[:2], self.unwrapped.state[1]])


class AddsThePast(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (7,))
        self.previous, self.time = np.zeros(3), 0

    def observation(self, observation):
        stacked = np.float32([*self.previous, *observation, self.time])
        self.previous, self.time = observation, self.time + 1
        return stacked


HARMLESS = {
    "rescale": lambda env: wrappers.RescaleAction(env, *np.float32([-1, 1])),
    "mirror": lambda env: wrappers.TransformAction(env, np.negative, None),
    "flatten": wrappers.FlattenObservation,
    "halve": lambda env: wrappers.TransformObservation(env, lambda seen: seen / 2, None),
    "stack": lambda env: wrappers.FrameStackObservation(env, 2),
    "time": wrappers.TimeAwareObservation,
    "statistics": wrappers.RecordEpisodeStatistics,
    "rewards": lambda env: wrappers.NormalizeReward(wrappers.ClipReward(env, -1, 1)),
    "own recorders": lambda env: Records(Records(env)),
    "own translator": ReadsThePlant,
    "own stack and clock": AddsThePast,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_wrapper_is_allowed_and_undisturbed(name):
    bare, shielded = (HARMLESS[name](gym.make("Pendulum-v1")) for _ in range(2))
    shielded = sk.wrap(shielded, [])
    bare.reset(seed=0), shielded.reset(seed=0)
    for action in np.float32([[0.5], [-1.0], [0.25]]):
        ours, theirs = shielded.step(action), bare.step(action)
        assert (ours[0] == theirs[0]).all() and ours[1] == theirs[1]


def test_a_watch_survives_pickling():
    env = pickle.loads(pickle.dumps(sk.wrap(Late(Counter()), [])))
    env.reset()
    env.step(0)
    with pytest.raises(sk.UnsafeSetup, match="Late"):
        env.step(1)


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("name", ["StickyAction", "Glue", "Slips"])
def test_sub_environments_are_inspected(name, kind):
    with closing(vector_of(kind, lambda: OFFENDERS[name](cliff()))) as envs:
        with pytest.raises(sk.UnsafeSetup, match=name):
            sk.wrap(envs, [])
        env = sk.wrap(envs, [], allow_wrappers=[name])
        env.reset(seed=0)
        assert env.step([0, 0])[4]["_shield"].all()


def test_sub_environments_and_vector_wrappers_are_watched():
    class Reverses(gym.vector.VectorWrapper):
        def step(self, actions):
            return self.env.step(actions[::-1])

    for envs in SyncVectorEnv([cliff, lambda: Twice(cliff())]), Reverses(vector_of("sync", cliff)):
        env = sk.wrap(envs, [])
        env.reset(seed=0)
        with pytest.raises(sk.UnsafeSetup, match="Twice repeats|Reverses changes"):
            env.step([0, 3])


def test_harmless_wrappers_in_workers_are_allowed():
    def make():
        return Records(HARMLESS["rescale"](wrappers.FlattenObservation(gym.make("Pendulum-v1"))))

    with closing(sk.wrap(vector_of("async", make), [], allow_wrappers=["Records"])) as env:
        env.reset(seed=0)
        assert env.step([[9.0], [0.5]])[4]["shield"]["action"].tolist() == [[1.0], [0.5]]


def test_ataris_sticky_actions_are_refused():
    gym.register_envs(pytest.importorskip("ale_py"))
    with pytest.raises(sk.UnsafeSetup, match="repeat_action_probability=0"):
        sk.wrap(gym.make("ALE/Pong-v5"), [])
    sk.wrap(gym.make("ALE/Pong-v5"), [], allow_wrappers=["AtariEnv"])
    sk.wrap(gym.make("ALE/Pong-v5", repeat_action_probability=0), [])


def test_names_come_from_a_config_too_and_must_be_known(tmp_path):
    path = tmp_path / "shield.toml"
    path.write_text(f'allow_wrappers = ["StickyAction"]\n{CLIFF_TOML}')
    env = sk.wrap(OFFENDERS["StickyAction"](cliff()), path)
    assert gym.make(env.spec).allow_wrappers == sk.wrap(cliff(), path).allow_wrappers
    for name, meant in ("StikyAction", "StickyAction"), ("twice", "Twice"):
        with pytest.raises(sk.ConfigError, match=f"did you mean '{meant}'"):
            sk.wrap(Twice(cliff()), [], allow_wrappers=[name])
    with pytest.raises(sk.ConfigError, match="a list of names"):
        sk.wrap(cliff(), [], allow_wrappers="StickyAction")
    with pytest.raises(sk.UnsafeSetup, match="Glue"):
        sk.wrap(Glue(cliff(), 0.5), [], allow_wrappers=["ActionWrapper", "StickyAction"])


@pytest.mark.parametrize("name", ["StickyAction", "Late"])
def test_check_reports_the_wrapper_or_the_harm_that_it_does(name):
    options = {"violation": lambda step: step.reward == -100, "steps": 60, "episode_steps": 60}
    env = OFFENDERS[name](cliff())
    (finding,) = sk.check(env, [cliff_hazard()], **options).findings
    assert finding.kind == "setup" and name in finding.message
    report = sk.check(env, [cliff_hazard()], allow_wrappers=[name], bare=True, **options)
    assert report.findings[0].kind == "violation"


def enough():
    return Halfspaces(lambda seen: (-np.ones((1, 2)), [-1.5]))


def clipped(space=SQUARE):
    return wrappers.ClipAction(Counter(actions=space))


@pytest.mark.parametrize("place", ["single", "parts", "whole"])
def test_a_correction_keeps_to_the_bounds_that_clip_it(place):
    inner = {
        "single": clipped,
        "parts": lambda: SyncVectorEnv([clipped]),
        "whole": lambda: wrappers.vector.ClipAction(
            SyncVectorEnv([lambda: Counter(actions=SQUARE)])
        ),
    }[place]()
    env = sk.wrap(inner, [enough()])
    assert env.action_space == inner.action_space
    env.reset()
    reported = env.step(np.reshape([1, -1], env.action_space.shape))[4]["shield"]["action"]
    plant = inner.unwrapped if place == "single" else inner.unwrapped.envs[0].unwrapped
    assert plant.episodes[0][0] == reported.ravel().tolist() == pytest.approx([1, 0.5])


def test_clipping_that_the_shield_cannot_place_is_refused():
    for env in (
        wrappers.TransformAction(clipped(), lambda action: 2 * action, None),
        SyncVectorEnv([clipped, lambda: clipped(spaces.Box(-1, 2, (2,)))]),
        vector_of("async", clipped),
    ):
        with closing(env), pytest.raises(sk.UnsafeSetup, match="bounds"):
            sk.wrap(env, [enough()])


UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,))


class ClipsInStep(gym.Wrapper):
    action_space = UNBOUNDED

    def step(self, action):
        return self.env.step(np.clip(action, -9, 9))


@pytest.mark.parametrize(
    "clip", [ClipsInStep, lambda env: wrappers.TransformAction(env, _clip_at_nine, UNBOUNDED)]
)
def test_clipping_that_no_sample_reaches_is_stopped_before_the_plant(clip):
    plant = Counter(9, actions=spaces.Box(-9, 9, (2,)))
    env = sk.wrap(clip(plant), [enough()])
    env.reset()
    env.step([1.0, 2.0])
    with pytest.raises(sk.UnsafeSetup, match="clips actions"):
        env.step([12.0, -10.0])  # the plant would get (9, -9)
    assert plant.episodes == [[[1, 2]]]


def _clip_at_nine(action):
    return action.clip(-9, 9)


def test_squashing_is_not_taken_for_clipping():
    plant = Counter(9, actions=SQUARE)
    env = sk.wrap(wrappers.TransformAction(plant, np.tanh, UNBOUNDED), [])
    env.reset()
    env.step([0.5, 0.5]), env.step([50.0, 50.0])
    assert plant.episodes[0][1] == [1, 1]


class WarmsUp(gym.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        observation, *_, info = self.env.step(1)
        return observation, info


@pytest.mark.parametrize("vector", [False, True])
def test_a_step_that_a_wrapper_takes_in_reset_does_not_reach_the_plant(vector):
    def shielded(**options):
        plant = Counter()
        inner = SyncVectorEnv([lambda: WarmsUp(plant)]) if vector else WarmsUp(plant)
        return plant, sk.wrap(inner, [forbid(1)], **options)

    plant, env = shielded()
    with pytest.raises(sk.UnsafeSetup, match="WarmsUp takes steps that no shield has judged"):
        env.reset(seed=0)
    assert plant.episodes[-1] == []
    for options in {"allow_wrappers": ["WarmsUp"]}, {"shadow": True}:
        plant, env = shielded(**options)
        env.reset(seed=0)
        assert plant.episodes[-1] == [1]


@pytest.mark.parametrize("plant", [cliff, Counter])
def test_a_wrapper_that_only_a_worker_knows_must_be_named(plant):
    parent = os.getpid()

    def make():
        return plant() if os.getpid() == parent else type("Stranger", (Twice,), {})(plant())

    with closing(vector_of("async", make)) as envs:
        with pytest.raises(sk.UnsafeSetup, match="Stranger is of a class that only a worker"):
            sk.wrap(envs, [])
        assert sk.wrap(envs, [], allow_wrappers=["Stranger"]).allow_wrappers == ["Stranger"]


def test_the_environments_mask_is_not_dropped_by_a_value_that_is_no_bool():
    with pytest.raises(sk.ConfigError, match="env_mask must be True or False"):
        sk.wrap(cliff(), [], env_mask=None)
