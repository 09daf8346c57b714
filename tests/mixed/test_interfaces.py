"""Mixed actions go through every interface in the space's own form."""

import copy
import json
from pathlib import Path

import gymnasium as gym
import jsonschema
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import DummyVecEnv

import shieldkit as sk
from shieldkit import audit, testing
from shieldkit.cli.main import main
from shieldkit.rollout import random_policy, rollout
from shieldkit.spaces import trees
from shieldkit_adapters.pettingzoo import JointShield, PerAgentShield
from shieldkit_adapters.sb3 import ShieldVecEnv
from shieldkit_plugins import FewestSwitches, Halfspaces
from tests.adapters.test_pettingzoo import Shifts, play
from tests.mixed.plants import CAP, SPACES, Plant, load, overloaded, total

each_kind = pytest.mark.parametrize("kind", SPACES)
SEEN = np.float32([0.5])
NESTED = SPACES["nested"]
HEAVY = {"arm": (4, [1, 1]), "gear": 3, "power": [1.0, 1.0]}
LIGHT = {"arm": (0, [0, 0]), "gear": 1, "power": [0.0, 0.25]}


def capped(cap=CAP):
    return sk.limit(load, at_most=cap, name="cap")


def sampled(space, size=None):
    space = copy.deepcopy(space) if size is None else batch_space(space, size)
    space.seed(0)
    return space


def shield_of(space, rules=None, **options):
    return sk.Shield(Plant.observation_space, space, rules or [capped()], **options)


def listed(action):
    return trees.map_leaves(lambda leaf: np.asarray(leaf).tolist(), action)


@each_kind
def test_a_batch_and_its_tensors_get_the_answers_of_single_calls(kind):
    shield, proposals = shield_of(SPACES[kind]), sampled(SPACES[kind], 8).sample()
    observations = np.tile(SEEN, (8, 1))
    decisions = shield.filter_batch(observations, proposals)
    tensors = shield.filter_batch(
        torch.tensor(observations), trees.map_leaves(torch.tensor, proposals)
    )
    assert decisions.action in batch_space(SPACES[kind], 8) and decisions.status.any()
    assert all(map(torch.is_tensor, trees.leaves(tensors.action)))
    assert listed(tensors.action) == listed(decisions.action)
    assert listed(decisions.proposal) == listed(proposals)
    for row, decision in enumerate(copy.deepcopy(decisions)):
        single = shield.filter(SEEN, trees.row(proposals, row))
        assert single.action in SPACES[kind] and load(SEEN, single.action) <= CAP
        assert listed(single.action) == listed(decision.action) == listed(tensors[row].action)
        assert listed(single.proposal) == listed(decision.proposal)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"gear": 0}, r"the action\['gear'\] must be in Discrete"),
        ({"gear": 1.0}, "integer type"),
        ({"power": [1.0]}, r"\['power'\] must have shape \(2,\)"),
        ({"arm": (1,)}, r"\['arm'\] must be a tuple of 2 parts"),
        ({"horn": 1}, "must be a dict with keys"),
    ],
)
def test_a_wrong_part_is_named(change, complaint):
    with pytest.raises(sk.InvalidInput, match=complaint):
        shield_of(NESTED).filter(SEEN, LIGHT | change)


@pytest.mark.parametrize("fallback", [LIGHT, lambda observation: LIGHT, "least_unsafe"])
def test_a_fallback_is_given_and_released_in_the_spaces_form(fallback):
    shield = shield_of(NESTED, [capped(0.0)], fallback=fallback)
    for proposal in (HEAVY, HEAVY | {"gear": np.nan}, HEAVY | {"power": [np.inf, 0]}):
        decision = shield.filter(SEEN, proposal)
        assert decision.status == sk.Status.FALLBACK and decision.action in NESTED
        assert total(decision.action) == pytest.approx(
            1.0 if fallback == "least_unsafe" else 1.25, abs=1e-4
        )
    with pytest.raises(sk.ConfigError, match="the fallback must be in"):
        shield_of(NESTED, fallback=LIGHT | {"arm": (0.5, [0, 0])})


def test_a_refusal_and_shadow_mode_show_the_proposal_as_it_was():
    with pytest.raises(sk.NoSafeAction, match="gear") as refusal:
        shield_of(NESTED, [capped(0.0)]).filter(SEEN, HEAVY)
    assert listed(refusal.value.decision.proposal) == HEAVY
    wild = HEAVY | {"arm": (1e6, [1, 1]), "power": [0.1, 1e300]}
    decision = shield_of(NESTED, shadow=True).filter(SEEN, wild)
    assert listed(decision.action) == wild and load(SEEN, decision.would_execute) <= CAP


def test_state_outcomes_and_explanations_see_the_spaces_form():
    class NoSkipping(sk.Constraint):
        name, heard = "no skipping", []

        def initial_state(self):
            return 1

        def cost(self, observations, actions):
            return np.abs(actions["gear"] - self.state) - 1

        def commit(self, observations, actions):
            return actions["gear"]

        def observe(self, outcome):
            self.heard.append(outcome.action["gear"].item())

        def explain(self, observation, action):
            return f"gear {action['gear']} is too far"

    guard = shield_of(NESTED, [NoSkipping()]).guard(lambda observation: HEAVY)
    assert guard(SEEN)["gear"] == 2
    assert guard.decision.details == {"no skipping": "gear 3 is too far"}
    assert guard(SEEN)["gear"] == 3 and NoSkipping.heard == [2]
    testing.check_constraint(NoSkipping(), Plant.observation_space, NESTED, samples=32)


@each_kind
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_wrapped_plants_come_to_no_harm_and_bare_ones_do(kind, mode):
    harms = {}
    for rules in ([], [capped()]):
        plants = [Plant(kind) for _ in range(3 if mode else 1)]
        makers = [lambda plant=plant: plant for plant in plants]
        env = SyncVectorEnv(makers, autoreset_mode=mode) if mode else plants[0]
        env, space = sk.wrap(env, rules, violation=overloaded), sampled(env.action_space)
        env.reset(seed=0)
        for _ in range(10):
            *_, ended, info = env.step(space.sample())
            assert info["shield"]["action"] in space
            if mode is None and ended:
                env.reset()
        harms[len(rules)] = sum(plant.harms for plant in plants)
        assert harms[len(rules)] == env.shield.stats.violations
    assert harms[0] > harms[1] == 0


@pytest.mark.parametrize("vector", [False, True])
def test_a_plants_own_mask_is_obeyed(vector):
    plant = Plant(mask={"gear": np.int8([0, 1, 0]), "arm": (None, np.int8([2, 0])), "power": None})
    env = sk.wrap(SyncVectorEnv([lambda: plant]) if vector else plant, [capped()])
    env.reset(seed=0)
    space = sampled(env.action_space)
    for _ in range(8):
        if env.step(space.sample())[3] and not vector:
            env.reset()
    assert {(int(a["gear"]), int(a["arm"][1][1])) for a in plant.executed} == {(2, 0)}


def test_a_shadow_shield_reports_what_an_inner_one_executed():
    plant = Plant()
    env = sk.wrap(SyncVectorEnv([lambda: sk.wrap(plant, [capped()])]), [capped(3)], shadow=True)
    env.reset(seed=0)
    report = env.step(trees.map_leaves(lambda leaf: np.array([leaf]), HEAVY))[-1]["shield"]
    assert listed(trees.row(report["action"], 0)) == listed(plant.executed[0]) != HEAVY


@each_kind
def test_the_log_is_summarised_explained_replayed_and_drawn(kind, tmp_path):
    log = tmp_path / "log.jsonl"
    fallback = trees.map_leaves(np.asarray, sampled(SPACES[kind]).sample())
    with sk.wrap(
        Plant(kind), [capped()], audit=sk.Audit(log, every_step=True), fallback=fallback
    ) as env:
        steps = list(rollout(env, random_policy(env.action_space, 0), 8, 0))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    for record in records[:4]:
        jsonschema.validate(record, audit.schema())
    decided = [record for record in records if "executed" in record]
    assert [r["executed"] for r in decided] == json.loads(
        json.dumps([listed(s.action) for s in steps])
    )
    assert records[0]["config"]["fallback"] == json.loads(json.dumps(listed(fallback)))

    def config(cap):
        path = tmp_path / "shield.toml"
        rule = (
            f'type = "limit"\nname = "cap"\nfunction = "tests.mixed.plants:load"\nat_most = {cap}'
        )
        path.write_text(f"[[constraints]]\n{rule}\n")
        return path

    assert audit.summary(log).interventions == sum(r["status"] != "passed" for r in decided) > 0
    same, looser = (audit.replay(log, config(cap)) for cap in (CAP, 99))
    assert (
        same.complete
        and not same.changes
        and looser.newly_allowed == audit.summary(log).interventions
    )
    assert main(["audit", "report", str(log), "--out", str(page := tmp_path / "report.html")]) == 0
    assert {"nested": "arm[0]", "switches": "action[0]", "whole": "action[0]"}[
        kind
    ] in page.read_text()
    first = next(r for r in decided if r["status"] == "corrected")
    told = str(audit.explain(log, episode=first["episode"], step=first["step"]))
    assert "executed" in told and ("gear" in told or kind != "nested")


@each_kind
def test_check_finds_a_loose_limit_and_saves_the_way_there(kind, tmp_path):
    options = {"violation": overloaded, "steps": 4}
    assert sk.check(Plant(kind), [capped()], bare=True, **options).ok
    report = sk.check(Plant(kind), [capped(CAP + 2)], **options)
    (found,) = (finding for finding in report.findings if finding.kind == "violation")
    found.counterexample.save(path := tmp_path / "example.json")
    example = type(found.counterexample).load(path)
    assert example.recurs_in(example.replay(Plant(kind), [capped(CAP + 2)], violation=overloaded))


@each_kind
def test_a_recorded_log_is_saved_sliced_and_joined(kind, tmp_path):
    plant = Plant(kind)
    log = sk.record(plant, random_policy(plant.action_space, 0), 12, explore=0.5)
    log.save(tmp_path / "log.npz")
    again = sk.Transitions.load(tmp_path / "log.npz")
    again = again[:5] + again[5:]
    assert again.action_space == SPACES[kind] and len(again) == 12
    assert [listed(row) for row in trees.rows(again.actions)] == list(map(listed, plant.executed))


def test_a_table_fills_the_parts_in_order():
    space = spaces.Dict(gear=spaces.Discrete(3), power=spaces.Box(0, 1, ()))
    table = {"x": [0.0, 1.0, 2.0], "g": [2, 0, 1], "p": [0.5, 1.0, 0.0]}
    log = sk.Transitions.from_table(table, "x", ["g", "p"], action_space=space)
    assert listed(log.actions) == {"gear": [2, 0], "power": [0.5, 1.0]}
    with pytest.raises(sk.InvalidInput, match="must be in"):
        sk.Transitions.from_table(table, "x", ["p", "g"], action_space=space)


@each_kind
def test_the_checks_for_plugin_authors_take_them(kind):
    class Heaviness(sk.RiskScorer):
        name = "heaviness"

        def score(self, observations, actions, costs):
            return [total(action) for action in trees.rows(actions)]

    both = Plant.observation_space, SPACES[kind]
    testing.check_constraint(capped(6), *both, samples=16)
    testing.check_projector(FewestSwitches(), *both, [capped()], samples=6)
    testing.check_scorer(Heaviness(), *both, samples=8)


def test_the_commands_run_record_and_check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("shield.toml").write_text(
        'violation = "tests.mixed.plants:overloaded"\n'
        "fallback = { arm = [0, [0, 0]], gear = 1, power = [0, 0] }\n"
        f'[[constraints]]\ntype = "limit"\nfunction = "tests.mixed.plants:load"\nat_most = {CAP}\n'
    )
    env = ["--env", "tests.mixed.plants:Plant", "--steps", "5"]
    assert main(["run", "shield.toml", *env, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["violations"] == 0 < figures["interventions"]
    assert main(["record", "log.npz", *env, "--shield", "shield.toml"]) == 0
    assert main(["check", "shield.toml", *env]) == 0


def test_stable_baselines_steps_an_integer_box_and_refuses_a_dict():
    plant = Plant("whole")
    env = ShieldVecEnv(DummyVecEnv([lambda: plant]), [capped()])
    env.reset()
    for _ in range(8):
        env.step(np.float32([[[3.7], [1.2]]]))  # as a Gaussian policy gives them
    assert len(plant.executed) == 8 and plant.harms == 0
    with pytest.raises(sk.ConfigError, match="Stable-Baselines3 cannot act in"):
        ShieldVecEnv(DummyVecEnv([Plant]), [capped()])


def test_pettingzoo_agents_are_shielded_one_by_one_and_together():
    drive = spaces.Dict(gear=spaces.Discrete(3), power=spaces.Box(0, 1, ()))
    full = {"gear": 2, "power": 1.0}
    env = Shifts(a=drive, b=drive, c=drive)
    play(PerAgentShield(env, [Halfspaces([[0, 1]], [0.5])], publish_masks=True), lambda *_: full)
    assert all(a in drive and listed(a) == {"gear": 2, "power": 0.5} for *_, a in env.executed)

    def shared(seen, action):
        return sum(total(own) for own, live in zip(action, seen["live"], strict=True) if live)

    # The two others have four choices, of which their mask forbids the last.
    env = Shifts("info", a=drive)
    env._seen = lambda agents, seen=env._seen: (
        seen(agents)[0],
        seen(agents)[1] | {"a": {}} if "a" in agents else seen(agents)[1],
    )
    joint = JointShield(env, [sk.limit(shared, at_most=4.5)])
    results = play(joint, lambda agent, time: full if agent == "a" else 3, episodes=1)
    for time in range(6):
        done = {agent: action for at, agent, action in env.executed if at == time}
        assert done["a"] in drive and sum(map(total, done.values())) <= 4.5
        assert 3 not in (done.get("b"), done.get("c"))
    assert results[2][-1]["a"]["shield"]["status"] == sk.Status.PASSED


def test_a_wrapper_that_clips_one_part_is_noticed():
    class Clips(gym.ActionWrapper):
        def action(self, action):
            return action | {"power": np.minimum(action["power"], 0.3)}

    with pytest.raises(sk.UnsafeSetup, match="into the same one"):
        sk.wrap(Clips(Plant()), [capped()])
