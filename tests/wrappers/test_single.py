import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import shieldkit as sk
from tests.worlds import CLIFF_TOML, TAXI, Counter, Fuel, cliff_hazard, forbid, records


def cliff(constraints=None, **options):
    return sk.wrap(gym.make("CliffWalking-v1"), constraints or [cliff_hazard()], **options)


def test_the_spaces_are_unchanged_and_the_info_says_what_happened():
    env = cliff()
    assert (env.observation_space, env.action_space) == (
        gym.spaces.Discrete(48),
        gym.spaces.Discrete(4),
    )
    env.reset(seed=0)
    assert env.action_masks().tolist() == [True, False, True, True]
    observation, reward, _, _, info = env.step(1, values=[1, 9, 0, 0])
    assert (observation, reward) == (24, -1)
    assert info["shield"] == {"status": sk.Status.CORRECTED, "action": 0}
    assert env.decision.details == {"hazard": "the next cell, (3, 1), is a hazard"}


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
@pytest.mark.parametrize("env_id", ["CliffWalking-v1", "FrozenLake-v1", TAXI, "Blackjack-v1"])
def test_it_passes_check_env(env_id):
    env = sk.wrap(gym.make(env_id), [forbid(1), Fuel(10**6)], fallback=0, penalty=0.5)
    check_env(env, skip_render_check=True)
    assert env.shield.stats.decisions > 0


@pytest.mark.parametrize("outer", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
def test_an_env_rebuilt_from_its_spec_keeps_the_rule_but_has_its_own_state(outer):
    class Gate:
        closed = 1

        def __call__(self, obs, action):
            return action != self.closed

    gate = Gate()
    env = cliff([sk.allow(gate), Fuel(3)])
    rebuilt = gym.make(outer(env).spec)
    env.reset(seed=0)
    env.step(3)
    rebuilt.reset(seed=0)
    gate.closed = 2
    assert rebuilt.get_wrapper_attr("action_masks")().tolist() == [True, True, False, True]


def test_a_config_survives_the_spec_even_once_its_file_is_gone(tmp_path):
    path = tmp_path / "shield.toml"
    path.write_text(CLIFF_TOML)
    spec = cliff(path).spec
    path.unlink()
    rebuilt = gym.make(pickle.loads(pickle.dumps(spec)))
    rebuilt.reset(seed=0)
    assert rebuilt.step(1)[1] == -1


def test_a_used_env_goes_on_alike_in_a_spawned_worker(tmp_path):
    log = tmp_path / "log.jsonl"
    env = cliff([sk.allow(lambda obs, action: action != 1)], audit=log)
    env.reset(seed=0)
    env.step(1)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        theirs = pool.submit(eval, "[env.step(1)[0] for _ in range(20)]", {"env": env}).result()
    assert theirs == [env.step(1)[0] for _ in range(20)]
    assert len(records(log)) == 41 and len(records(log, "start")) == 2


def test_a_refusal_leaves_the_environment_unstepped():
    env = sk.wrap(Counter(), [forbid(0, 1, 2)])
    env.reset()
    with pytest.raises(sk.NoSafeAction):
        env.step(0)
    assert env.unwrapped.episodes == [[]]


def test_an_autoreset_beneath_the_shield_is_refused():
    with pytest.raises(sk.ConfigError, match="put the shield inside it"):
        sk.wrap(gym.wrappers.Autoreset(Counter()), [])


def test_a_step_before_reset_is_an_error():
    with pytest.raises(gym.error.ResetNeeded):
        cliff().step(0)


@pytest.mark.parametrize(("shadow", "rewards"), [(False, [1.0, -1.5]), (True, [1.0, 1.0])])
def test_the_penalty_falls_on_replaced_actions_only(shadow, rewards):
    env = sk.wrap(Counter(reward=1.0), [forbid(1)], penalty=2.5, shadow=shadow)
    env.reset()
    assert [env.step(action)[1] for action in (0, 1)] == rewards


def test_outcomes_and_resets_reach_the_constraints():
    env = sk.wrap(Counter(length=4, reward=1.0), [Fuel(2)], penalty=9)
    for _ in range(2):
        env.reset()
        for _ in range(4):
            env.step(2, values=[0, 1, 2])
    assert env.unwrapped.episodes == [[2, 1, 1, 1]] * 2


def test_advice_reaches_the_shield_past_outer_wrappers_for_one_step():
    env = sk.wrap(Counter(length=40), [forbid(1)])
    outer = gym.wrappers.TimeLimit(env, 99)
    outer.reset(seed=0)
    for _ in range(20):
        env.advise(values=[0, 9, 5])
        outer.step(1)
    for _ in range(20):
        outer.step(1)
    (executed,) = env.unwrapped.episodes
    assert (set(executed[:20]), set(executed[20:])) == ({2}, {0, 2})
    assert env.current_observation == 40


def test_a_reused_buffer_and_a_meddling_policy_change_nothing(tmp_path):
    class Reusing(gym.Env):
        observation_space = gym.spaces.Box(0, 9, (1,))
        action_space = gym.spaces.MultiDiscrete([2])
        buffer = np.zeros(1, np.float32)

        def reset(self, *, seed=None, options=None):
            self.buffer[:] = 1
            return self.buffer, {}

        def step(self, action):
            self.buffer[:], action[:] = 5, 7
            return self.buffer, 0.0, False, False, {}

    rule = sk.allow(lambda obs, action: action[0] != obs[0])
    env = sk.wrap(Reusing(), [rule], audit=tmp_path / "log.jsonl")
    observation, _ = env.reset()
    observation[:] = 0
    assert env.step(np.array([1]))[4]["shield"]["action"].tolist() == [0]
    (record,) = records(tmp_path / "log.jsonl")
    assert (record["observation"], record["executed"]) == ([1.0], [0])


def test_taxis_own_mask_is_enforced_unless_switched_off():
    for options, expected in (({}, 0), ({"env_mask": False}, 1)):
        env = sk.wrap(gym.make(TAXI), [], **options)
        _, info = env.reset(seed=0)
        illegal = 0
        for action in np.random.default_rng(0).integers(6, size=150):
            own = info["action_mask"]
            assert options or env.action_masks().tolist() == own.astype(bool).tolist()
            *_, info = env.step(action)
            illegal += not own[info["shield"]["action"]]
        assert min(illegal, 1) == expected


@pytest.mark.parametrize(
    ("space", "mask", "proposal", "executed"),
    [
        (gym.spaces.Discrete(3, start=4), [0, 0, 1], 4, 6),
        (gym.spaces.MultiDiscrete([2, 2]), ([1, 1], [1, 0]), [1, 1], [1, 0]),
        (gym.spaces.MultiDiscrete([2, 2]), [True, True, True, False], [1, 1], [1, 0]),
        (gym.spaces.MultiBinary(3), [0, 1, 2], [1, 0, 1], [0, 1, 1]),
    ],
)
def test_a_mask_method_is_honoured_in_each_form(space, mask, proposal, executed):
    inner = Counter(actions=space)
    inner.action_masks = lambda: copy.deepcopy(mask)
    env = sk.wrap(gym.wrappers.TimeLimit(inner, 9), [])
    env.reset()
    env.step(proposal)
    assert inner.episodes == [[executed]] and env.decision.reasons == (("action_mask", 1.0),)


def test_a_mask_in_the_observation_is_honoured():
    space = gym.spaces.Dict({"action_mask": gym.spaces.MultiBinary(3)})
    inner = gym.wrappers.TransformObservation(
        Counter(), lambda step: {"action_mask": np.eye(3, dtype=np.int8)[step % 3]}, space
    )
    env = sk.wrap(inner, [])
    env.reset()
    assert [env.step(0)[4]["shield"]["action"] for _ in range(3)] == [0, 1, 2]


def test_per_axis_masks_are_only_advice():
    rule = sk.allow(lambda obs, action: action[0] != 2 and action.tolist() != [1, 0])
    env = sk.wrap(Counter(actions=gym.spaces.MultiDiscrete([3, 2])), [rule])
    env.reset()
    assert env.action_masks().tolist() == [True, True, False, True, True]
    assert env.step([1, 0])[4]["shield"]["status"] == sk.Status.CORRECTED


def test_an_outer_shield_never_picks_what_the_inner_one_would_replace():
    env = sk.wrap(sk.wrap(Counter(length=30), [forbid(0)]), [forbid(1)])
    env.reset()
    for action in [0, 1] * 15:
        env.step(action)
    assert env.unwrapped.episodes == [[2] * 30]


def test_violations_are_counted_whatever_the_shield_believes(tmp_path):
    log = tmp_path / "log.jsonl"
    env = cliff([forbid(3)], violation=lambda step: step.reward == -100, audit=log, penalty=5)
    env.reset(seed=0)
    assert [env.step(action)[4]["shield"]["violation"] for action in (2, 1)] == [False, True]
    (record,) = records(log, "violation")
    assert (record["step"], record["observation"], record["executed"]) == (1, 36, 1)
    assert env.shield.stats.violations == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fallbak": 0}, "did you mean 'fallback'"), ({"penalty": -1}, "penalty is subtracted")],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(sk.ConfigError, match=message):
        cliff(**options)


@pytest.mark.parametrize(
    ("name", "options"), [("Pendulum-v1", {}), ("CliffWalking-v1", {"env_mask": False})]
)
def test_an_inner_shield_may_not_undo_an_outer_one(name, options):
    anything = [sk.allow(lambda obs, action: True, name="anything")]

    def inner(**more):
        return gym.wrappers.TimeLimit(sk.wrap(gym.make(name), anything, **more), 5)

    for env in inner(), gym.vector.SyncVectorEnv([inner]):
        with pytest.raises(sk.UnsafeSetup, match="already has a shield"):
            sk.wrap(env, anything, **options)
        assert sk.wrap(env, anything, shadow=True, **options).shield.shadow
    assert not sk.wrap(inner(shadow=True), anything, **options).shield.shadow
