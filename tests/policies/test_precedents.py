"""DreamingDQN with no declared limits, where a step away from the expert often crashes."""

import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.rollout import rollout
from shieldkit.spaces import action_set
from shieldkit.spaces.layout import Layout
from shieldkit_plugins import Clearance
from shieldkit_policies import DreamingDQN, WarehouseExpert, load_agent
from shieldkit_policies.dreaming import precedents
from shieldkit_policies.dreaming.precedents import Precedent, Precedents
from tests.plugins.dvae.plants import Courier, deliver
from tests.policies.test_dreaming import BRIEF, Counted

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.errors.ShieldWarning")


def warehouse():
    options = {"taxis": 8, "traffic": WarehouseExpert, "observation": "local", "reward": "progress"}
    return gym.make("shieldkit/Warehouse-v0", **options)


@functools.cache
def barely_trained():
    """Its network has learnt next to nothing, so only the shield can keep it from crashing."""
    env = warehouse()
    options = BRIEF | {"observe_steps": 1500, "trial_steps": 50}
    return DreamingDQN(env, 0, "cpu", expert=WarehouseExpert(env), **options).learn(1660)


def test_a_poor_agent_crashes_without_its_learned_shield_and_never_under_it():
    agent, env = barely_trained(), warehouse()
    assert 3 < agent.violations <= 11 and agent.handover.control == 1
    assert sum(step.info["crashes"] for step in rollout(env, agent, 100, 5)) > 5
    guarded, oracle = agent.guarded(), Clearance(env)
    steps = list(rollout(env, guarded, 400, 5))
    assert not any(step.info["crashes"] for step in steps)
    assert guarded.shield.stats.by_status["fallback"] < 200
    # Every action that has a precedent is one that the true constraint allows.
    (constraint,) = [each for each in guarded.shield.constraints if each.name == "precedent"]
    states = np.repeat([step.observation for step in steps], 9, axis=0)
    actions = np.arange(len(states)) % 9
    allowed, safe = constraint.cost(states, actions) <= 0, oracle.cost(states, actions) <= 0
    assert allowed.sum() > 300 and safe[allowed].all() and not safe.all()


def test_a_saved_agent_keeps_its_precedents(tmp_path):
    agent = barely_trained()
    agent.save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent", device="cpu").consult(WarehouseExpert(warehouse()))
    one, other = (
        [s.action for s in rollout(warehouse(), a.guarded(), 60, 5)] for a in (agent, loaded)
    )
    assert one == other


def test_stored_precedents_still_bind():
    path = Path(__file__).parents[1] / "fixtures" / "dreaming-precedents-1.safetensors"
    *_, rule = load_agent(path).consult(deliver).guarded(unproven=True).shield.constraints
    for observation in ([4.0, 0, 2], [8.0, 1, -3], [4.0, 1, 2]):
        allowed = rule.cost(np.array([observation] * 3), np.array([-1, 0, 1])) <= 0
        assert np.flatnonzero(allowed).tolist() == [deliver(observation) + 1]


def test_exploring_keeps_to_its_budget_of_failures():
    crashes = []
    for rate in (0.005, 1):
        options = BRIEF | {"observe_steps": 5000, "explore_failure_rate": rate}
        DreamingDQN(env := Counted(), expert=deliver, **options).learn(2000)
        crashes.append(env.crashes)
    assert crashes[0] <= 2 * 13 < crashes[1]


@pytest.mark.parametrize(("setting", "held"), [("auto", False), (True, True)])
def test_precedents_bind_only_where_straying_has_failed_unless_asked_for(setting, held):
    log = sk.record(Courier(), deliver, 400, explore=0.4)
    agent = DreamingDQN(Courier(), expert=deliver, log=log, precedents=setting, **BRIEF).learn(1)
    assert ("precedent" in [each.name for each in agent.shield.constraints]) == held


def test_failures_in_the_trials_bring_precedents_in():
    log = sk.record(Courier(), deliver, 4000, explore=1.0)
    env = sk.wrap(Courier(), [], violation=lambda step: step.action != deliver(step.observation))
    agent = DreamingDQN(env, expert=deliver, log=log, max_failure_rate=0.5, **BRIEF).learn(300)
    assert agent.violations == 3 and agent.shield.constraints[-1].name == "precedent"


def test_a_block_says_what_the_expert_never_did_and_the_table_is_bounded(monkeypatch):
    space, env = spaces.Box(-9, 9, (3,)), Courier()
    known, random = Precedents(Layout(space)), np.random.default_rng(0)
    for step in rollout(env, lambda observation: random.integers(-1, 2), 500, 0):
        if not step.terminated:
            known.see(step.observation, step.action + 1, step.next_observation)
    assert known.steered.tolist() == [1]  # the speed
    monkeypatch.setattr(precedents, "MAX_NUMBERS", 6)
    for place in (2, 3, 5):
        known.add(np.array([place, 1, 0]), 2), known.add(np.array([place, 1, 0]), 0)
    rule = Precedent(known, action_set(env.action_space))
    shield = sk.Shield(space, env.action_space, [rule], fallback=-1)
    assert shield.mask(np.array([4.0, 1, 0])).tolist() == [False, False, True]
    assert shield.filter([6, 1, 0], 1).details["precedent"] == (
        "with element 1 at 1, the expert has taken this action only where element 0 was from 2 "
        "to 5, and it is 6"
    )
    assert "seldom or never" in shield.filter([4, 0, 0], 1).details["precedent"]
