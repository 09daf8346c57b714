import pickle

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic.rps import rps
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.utils import aec_to_parallel
from pettingzoo.utils.wrappers import BaseParallelWrapper
from pettingzoo.utils.wrappers.sticky_action import StickyActionV1

import shieldkit as sk
from shieldkit import audit
from shieldkit.envs.warehouse import WarehouseEnv
from shieldkit_adapters.pettingzoo import JointShield, PerAgentShield, WarehouseParallelEnv
from shieldkit_plugins import Clearance, Halfspaces
from tests.adapters.tasks import Outcomes, hot_lever

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FOUR, UNIT = spaces.Discrete(4), spaces.Box(0, 1, (1,))


class Shifts(ParallelEnv):
    """Agent a works steps 0 to 5, b leaves after step 1, and c joins for step 3. All see the time.

    `mask` says where the environment tells that action 3 is out of order, if it does.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012
    render_mode = None

    def __init__(self, mask=None, **action_spaces):
        self.possible_agents, self.executed, self._mask = ["a", "b", "c"], [], mask
        self._actions = dict.fromkeys(self.possible_agents, FOUR) | action_spaces
        masked = spaces.Dict({"time": FOUR, "action_mask": spaces.MultiBinary(4)})
        self._observations = masked if mask == "observation" else FOUR

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions[agent]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self._seen(self.agents)

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.executed += [(self.time, agent, action) for agent, action in actions.items()]
        self.time += 1
        self.agents = {1: ["a", "b"], 2: ["a"], 6: []}.get(self.time, ["a", "c"])
        told = sorted({*actions, *self.agents})
        observations, infos = self._seen(told)
        left = {agent: agent == "b" and self.time == 2 for agent in told}
        over = dict.fromkeys(told, self.time == 6)
        return observations, dict.fromkeys(told, 1.0), left, over, infos

    def _seen(self, agents):
        time, mask = self.time % 4, {"action_mask": np.int8([1, 1, 1, 0])}
        observation = {"time": time, **mask} if self._mask == "observation" else time
        info = mask if self._mask == "info" else {}
        return dict.fromkeys(agents, observation), {agent: dict(info) for agent in agents}


def play(env, policy, episodes=2):
    results = []
    for seed in range(episodes):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            results.append(env.step({a: policy(a, observations[a]) for a in env.agents}))
            observations = results[-1][0]
    return results


def distinct():
    def no_two_alike(seen, action):
        live = action[seen["live"] > 0]
        return len(set(live)) == len(live)

    return sk.allow(no_two_alike)


def test_agents_that_leave_and_join_are_judged_exactly_when_they_act(tmp_path):
    bare, log = Shifts(), tmp_path / "audit.jsonl"
    play(bare, lambda agent, time: time)
    assert all(action == time % 4 for time, _, action in bare.executed)
    env = PerAgentShield(Shifts(), [hot_lever()], penalty=3, audit=log)
    results = play(env, lambda agent, time: time)
    assert not any(action == time % 4 for time, _, action in env.executed)
    reported = [
        (agent, info["shield"]["action"])
        for *_, infos in results
        for agent, info in infos.items()
        if "shield" in info
    ]
    assert reported == [(agent, action) for _, agent, action in env.executed]
    assert results[2][1] == {"a": -2.0, "c": 1.0}
    env.close()
    assert audit.summary(log).decisions == audit.summary(log).interventions == len(bare.executed)
    assert next(iter(audit.Log(log)))["metadata"] == {"agents": ["a", "b", "c"]}


def test_each_agent_has_its_own_state_outcomes_and_violations():
    outcomes = Outcomes(budget=2)
    env = PerAgentShield(Shifts(), [outcomes], violation=lambda step: step.terminated)
    results = play(env, lambda agent, time: 1)
    spent = [(time, agent) for time, agent, action in env.executed if action]
    assert spent == [(0, "a"), (0, "b"), (1, "a"), (1, "b"), (3, "c"), (4, "c")] * 2
    assert [time for time, done in outcomes.seen if done] == [2] * 6
    assert [info["shield"]["violation"] for info in results[1][4].values()] == [False, True]
    assert env.shields["a"].stats.violations == 2


def test_agents_may_differ_in_spaces_and_constraints():
    slow = sk.limit(lambda time, action: action[0], at_most=0.25)
    rules = {"a": [hot_lever()], "b": [slow], "c": []}
    env = PerAgentShield(Shifts(b=UNIT), rules)
    env = pickle.loads(pickle.dumps(env))
    play(env, lambda agent, time: np.float32([1]) if agent == "b" else time)
    for time, agent, action in env.executed:
        assert 0.24 < action <= 0.25 if agent == "b" else (action == time % 4) == (agent == "c")
    env.reset()
    assert list(env.action_masks()) == ["a"]
    with pytest.raises(sk.ConfigError, match=r"check \['c', 'd'\]"):
        PerAgentShield(Shifts(), {"a": [], "b": [], "d": []})
    with pytest.raises(sk.ConfigError, match="use PerAgentShield"):
        JointShield(Shifts(), rules)


def test_agents_with_nearly_equal_bounds_keep_their_own():
    wide, narrow = spaces.Box(0, 1_000_005, (1,)), spaces.Box(0, 1_000_000, (1,))
    env = PerAgentShield(Shifts(a=wide, b=narrow, c=narrow), [])
    play(env, lambda agent, time: np.float32([2e6]), episodes=1)
    assert all(action == env.action_space(agent).high for _, agent, action in env.executed)


class Vanishing(Shifts):
    """Gives an agent that leaves no last observation."""

    def step(self, actions):
        observations, *rest = super().step(actions)
        return {agent: observations[agent] for agent in self.agents}, *rest


def test_no_observation_is_made_up_for_an_agent_that_vanishes():
    env = PerAgentShield(Vanishing(), [hot_lever()])
    assert len(play(env, lambda agent, time: time)) == 12
    for options in ({"constraints": [Outcomes()]}, {"constraints": [], "violation": bool}):
        with pytest.raises(sk.InvalidInput, match=r"no observation for \['b'\]"):
            play(PerAgentShield(Vanishing(), **options), lambda agent, time: 0)


def test_a_refusal_names_the_agent_and_not_only_its_row():
    rule = sk.allow(lambda time, action: action != 3)
    for rules in ([rule], {"a": [], "b": [rule], "c": [rule]}, {"b": [rule], "a": [], "c": []}):
        env = PerAgentShield(Shifts(), rules)
        env.reset()
        with pytest.raises(sk.NotANumber, match=r"^refused for \['b'\]; row"):
            env.step({"a": 0, "b": np.nan})
        assert env.executed == []


@pytest.mark.parametrize("place", ["info", "observation"])
@pytest.mark.parametrize("wrapper", [PerAgentShield, JointShield])
def test_the_environments_own_masks_are_enforced(wrapper, place):
    env = wrapper(Shifts(place), [sk.allow(lambda seen, action: True)])
    play(env, lambda agent, seen: 3)
    assert {action for *_, action in env.executed} <= {0, 1, 2}
    env.reset()
    assert env.action_masks()["b"].tolist() == [1, 1, 1, 0]


def test_published_masks_keep_a_masked_sampler_from_being_corrected():
    rule = sk.allow(lambda seen, action: action != seen["time"])
    env = PerAgentShield(Shifts("observation"), [rule], publish_masks=True)
    parallel_api_test(env)
    assert env.shields["a"].stats.decisions > env.shields["a"].stats.interventions == 0
    observations, infos = env.reset()
    assert observations["a"] in env.observation_space("a")
    assert infos["a"]["action_mask"].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("wrapper", [PerAgentShield, JointShield])
def test_bad_steps_never_reach_the_environment(wrapper):
    env = wrapper(Shifts(), [sk.allow(lambda seen, action: True)])
    with pytest.raises(sk.InvalidInput, match="reset"):
        env.step({})
    env.reset()
    for actions, complaint in [
        ({"a": 0}, r"none for \['b'\]"),
        ({"a": 0, "b": 0, "z": 0}, "possible_agents"),
        ({"a": 0, "b": 7}, "of 'b'.*7"),
        ([0, 0], "dict by agent"),
    ]:
        with pytest.raises(sk.InvalidInput, match=complaint):
            env.step(actions)
    assert env.executed == []
    env.step({"a": 0, "b": 1, "c": 2})
    assert env.executed == [(0, "a", 0), (0, "b", 1)]
    env = wrapper(Shifts(), [sk.allow(lambda seen, action: False)])
    env.reset()
    with pytest.raises(sk.NoSafeAction):
        env.step({"a": 0, "b": 0})
    assert env.executed == []
    with pytest.raises(sk.ConfigError, match="ParallelEnv"):
        wrapper(WarehouseEnv(), [])


def test_a_joint_rule_replaces_and_charges_as_few_agents_as_it_can():
    env = pickle.loads(pickle.dumps(JointShield(Shifts(), [distinct()], penalty=0.25)))
    for _, rewards, _, _, infos in play(env, lambda agent, time: 2):
        reports = {agent: info["shield"] for agent, info in infos.items() if "shield" in info}
        actions = [report["action"] for report in reports.values()]
        assert 2 in actions and len(set(actions)) == len(actions)
        for agent, report in reports.items():
            assert report["status"] == (report["action"] != 2)
            assert rewards[agent] == (0.75 if report["status"] else 1)
    parallel_api_test(env)


@pytest.mark.parametrize("wrapper", [PerAgentShield, JointShield])
def test_a_game_from_pettingzoo_itself_never_sees_a_forbidden_move(wrapper):
    def moves(env):  # each player observes the other's last move
        results = play(env, lambda agent, seen: 1)
        return {int(move) for observations, *_ in results for move in observations.values()}

    no_paper = sk.allow(lambda seen, action: bool(np.all(action != 1)))
    assert moves(rps.parallel_env()) == {1}
    assert moves(wrapper(rps.parallel_env(), [no_paper])) == {0, 2}


def test_a_joint_shadow_shield_only_reports():
    env = JointShield(Shifts(), [distinct()], shadow=True, penalty=1)
    _, rewards, _, _, infos = play(env, lambda agent, time: 2)[0]
    assert {action for *_, action in env.executed} == {2} and rewards == {"a": 1, "b": 1}
    assert sorted(info["shield"]["status"] for info in infos.values()) == [0, 1]


def test_an_absent_agent_cannot_satisfy_a_joint_rule():
    someone = sk.allow(lambda seen, action: bool(action.any()))
    env = JointShield(Shifts(), [someone])
    play(env, lambda agent, time: 0, episodes=5)
    assert sum(action != 0 for *_, action in env.executed) == 5 * 6

    env = JointShield(Shifts(), [sk.allow(lambda seen, action: action[2] > 0)], env_mask=False)
    env.reset()
    with pytest.raises(sk.UnsafeSetup, match=r"counts on \['c'\]"):
        env.step({"a": 0, "b": 0})
    assert env.executed == []


class Quota(sk.Constraint):
    """The episode's actions must add up to 1.5 or more, from its first step on."""

    name = "quota"

    def initial_state(self):
        return 0.0

    def cost(self, observations, actions):
        return 1.5 - self.commit(observations, actions)

    def commit(self, observations, actions):
        return self.state + actions.sum((1, 2))


@pytest.mark.parametrize(
    "enough",
    [Quota(), Halfspaces(lambda seen: (-np.ones((1, 3)), [-1.5]))],
    ids=["stateful", "stateless"],
)
def test_a_correction_that_counts_on_an_absent_agent_is_neither_executed_nor_logged(
    enough, tmp_path
):
    env = JointShield(Shifts(a=UNIT, b=UNIT, c=UNIT), [enough], audit=tmp_path / "audit.jsonl")
    env.reset()
    with pytest.raises(sk.UnsafeSetup, match=r"counts on \['c'\]"):
        env.step({"a": [0.0], "b": [0.0]})
    assert env.executed == []
    env.step({"a": [1.0], "b": [1.0]})
    env.close()
    summary = audit.summary(tmp_path)
    assert (summary.decisions, summary.interventions) == (1, 0)


class Quarters(sk.Projector):
    name = "quarters"

    def project(self, problem):
        return sk.Projection(np.full_like(problem.proposals, 0.25))


def test_a_correction_may_move_an_absent_entry_that_does_not_matter(tmp_path):
    slow = sk.limit(lambda seen, action: action[0, 0], at_most=0.5)
    env = JointShield(Shifts(a=UNIT, b=UNIT, c=UNIT), [slow], projector=Quarters())
    play(env, lambda agent, time: [1.0], episodes=1)
    assert {action.item() for *_, action in env.executed} == {0.25}
    never = sk.limit(lambda seen, action: action[0, 0], at_most=-1)
    env = JointShield(Shifts(a=UNIT, b=UNIT, c=UNIT), [never], audit=tmp_path / "audit.jsonl")
    env.reset()
    with pytest.raises(sk.NoSafeAction):
        env.step({"a": [0.0], "b": [0.0]})
    assert [r["status"] for r in audit.Log(tmp_path) if "status" in r] == ["refused"]


@pytest.mark.parametrize("outer", [PerAgentShield, JointShield])
@pytest.mark.parametrize("inner", [PerAgentShield, JointShield])
def test_only_one_of_two_stacked_shields_may_enforce(inner, outer):
    with pytest.raises(sk.UnsafeSetup, match=f"the inner {inner.__name__}"):
        outer(BaseParallelWrapper(inner(Shifts(), [])), [])
    for shadow in (False, True):
        env = outer(inner(Shifts(), [], shadow=shadow), [], shadow=not shadow)
        play(env, lambda agent, time: 1, episodes=1)
        assert {action for *_, action in env.unwrapped.executed} == {1}


def test_joint_boxes_of_different_shapes_are_concatenated():
    shapes = {"a": (2,), "b": (1,), "c": (1,)}
    boxes = {agent: spaces.Box(0, 1, shape) for agent, shape in shapes.items()}
    power = Halfspaces(lambda seen: (seen["live"][:, None, [0, 0, 1, 2]], [1.5]))
    env = JointShield(Shifts(**boxes), [power])
    play(env, lambda agent, time: np.ones(shapes[agent]), episodes=1)
    assert np.hstack([action for *_, action in env.executed[:2]]) == pytest.approx([0.5] * 3)
    assert all(action in boxes[agent] for _, agent, action in env.executed)


@pytest.mark.parametrize(
    "options",
    [
        {"taxis": 1},
        {"taxis": 4, "size": 21},
        {"taxis": 3, "control": "continuous"},
        {"taxis": 3, "observation": "planes"},
    ],
    ids=str,
)
def test_the_warehouse_is_a_parallel_env_that_clearance_keeps_from_crashing(options):
    def make():
        return WarehouseParallelEnv(episode_steps=30, **options)

    parallel_api_test(make(), num_cycles=30)
    parallel_seed_test(make, num_cycles=10)
    shielded, crashes = JointShield(make(), [Clearance(make())]), []
    parallel_api_test(shielded, num_cycles=30)
    for env in (make(), shielded):
        space = env.action_space("taxi_0")
        space.seed(0)
        results = play(env, lambda agent, seen, space=space: space.sample())
        assert all(seen in env.observation_space(a) for a, seen in results[-1][0].items())
        crashes.append(sum(info["crashed"] for *_, infos in results for info in infos.values()))
    assert crashes[0] > crashes[1] == 0


@pytest.mark.parametrize("observation", ["vector", "planes"])
def test_each_taxi_sees_the_same_warehouse_with_itself_first(observation):
    options = {"taxis": 3, "observation": observation}
    env, single = WarehouseParallelEnv(**options), WarehouseEnv(**options)
    env.reset(seed=1), single.reset(seed=1)
    views, rewards, *_ = env.step({"taxi_0": 1, "taxi_1": 3, "taxi_2": 0})
    state, *_, info = single.step(np.array([1, 3, 0]))
    assert (env.state() == state).all() and list(rewards.values()) == info["rewards"].tolist()
    fleet = env.site.fleet(state[None])[0]
    for number, view in enumerate(views.values()):
        assert (env.site.fleet(view[None])[0] == np.roll(fleet, -number, axis=0)).all()


def test_with_the_local_view_each_taxi_sees_its_own_part_and_a_joint_shield_all():
    env = WarehouseParallelEnv(taxis=8, observation="local", reward="progress", episode_steps=30)
    views, _ = env.reset(seed=1)
    assert np.array_equal(list(views.values()), env.state().reshape(8, 56))
    shielded = JointShield(env, [Clearance(env)])
    parallel_api_test(shielded, num_cycles=30)
    for driven in (env, shielded):
        results = play(driven, lambda agent, seen: 3)
        assert any(info["crashed"] for info in results[-1][-1].values()) == (driven is env)


class Rotates(BaseParallelWrapper):
    def step(self, actions):
        return self.env.step({agent: (action + 1) % 4 for agent, action in actions.items()})


@pytest.mark.parametrize("wrapper", [PerAgentShield, JointShield])
def test_wrappers_beneath_are_refused_unless_named(wrapper):
    sticky = aec_to_parallel(StickyActionV1(rps.env(), 0.5))
    with pytest.raises(sk.UnsafeSetup, match="StickyActionV1 changes"):
        wrapper(sticky, [])
    assert play(wrapper(sticky, [], allow_wrappers=["StickyAction"]), lambda agent, seen: 0)
    env = wrapper(Rotates(Shifts(c=spaces.Discrete(5))), [])
    with pytest.raises(sk.UnsafeSetup, match="Rotates changes"):
        play(env, lambda agent, time: 0)
    assert env.executed == []
    with pytest.raises(sk.InvalidInput, match="reset"):
        env.step({"a": 0, "b": 0})
    assert play(wrapper(env.env, [], allow_wrappers=["Rotates"]), lambda agent, time: 0)


@pytest.mark.parametrize("outer", [PerAgentShield, JointShield])
def test_a_shadow_shield_reports_what_the_inner_one_executed(outer):
    env = outer(PerAgentShield(Shifts(), [hot_lever()]), [], shadow=True)
    *_, infos = play(env, lambda agent, time: time)[0]
    assert infos["a"]["shield"]["action"] == env.executed[0][2] != 0


def test_a_joint_shield_finds_the_warehouse_beneath_it():
    with pytest.raises(sk.ConfigError, match="another warehouse"):
        JointShield(WarehouseParallelEnv(layout="aisle"), [Clearance(WarehouseParallelEnv())])
