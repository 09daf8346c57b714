"""The status `RELAXED`, through each interface."""

import json
import pickle

import gymnasium as gym
import jsonschema
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers.vector import DictInfoToList
from pettingzoo import ParallelEnv

import shieldkit as sk
from shieldkit import audit
from shieldkit.cli.main import main
from shieldkit_adapters.pettingzoo import JointShield
from shieldkit_adapters.tally import Tally
from shieldkit_plugins import Halfspaces
from shieldkit_policies import SafeQLearning

RELAXED = sk.Status.RELAXED


class Still(gym.Env):
    observation_space, action_space = Discrete(1), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


def rules():
    """The soft rule wants 3 and the hard one forbids it, so 2 is the best."""
    wanted = sk.limit(lambda obs, action: 10.0 * action, at_least=30, name="wanted")
    return [sk.soft(wanted), sk.allow(lambda obs, action: action != 3, name="allowed")]


def test_only_a_changed_action_is_penalised_and_masks_ignore_soft_rules():
    env = sk.wrap(Still(), rules(), penalty=5.0)
    env.reset()
    assert env.action_masks().tolist() == [True, True, True, False]
    assert env.joint_mask(best=True).tolist() == [False, False, True, False]
    for proposal, reward in ((0, -5), (2, 0), (3, -5)):
        _, paid, _, _, info = env.step(proposal)
        assert (paid, info["shield"]) == (
            reward,
            {"status": RELAXED, "action": 2, "replaced": bool(reward)},
        )
        assert env.decision.broken == {"wanted": 10}
    stats = env.shield.stats
    assert (stats.by_status["relaxed"], stats.interventions) == (3, 3)


def test_a_vector_says_the_same_in_either_form_of_info():
    def vector():
        return gym.vector.SyncVectorEnv([Still] * 3)

    for inner in (vector(), DictInfoToList(vector())):
        env = sk.wrap(inner, rules(), penalty=5.0)
        env.reset()
        assert env.joint_mask(best=True).tolist() == [[False, False, True, False]] * 3
        _, rewards, _, _, infos = env.step(np.array([0, 2, 3]))
        assert rewards.tolist() == [-5, 0, -5]
    assert [info["shield"]["replaced"] for info in infos] == [True, False, True]
    (tally := Tally()).add([info["shield"] for info in infos])
    assert (tally["relaxed"], tally["fallbacks"]) == (3, 0)


def test_decisions_keep_what_was_broken_on_a_device_and_through_pickling():
    shield = pickle.loads(pickle.dumps(sk.Shield(Discrete(1), Discrete(4), rules())))
    decisions = shield.filter_batch(torch.zeros(2, dtype=torch.int64), torch.tensor([2, 0]))
    for each in (decisions, pickle.loads(pickle.dumps(decisions))):
        assert each.replaced.tolist() == [False, True]
        assert each.broken == [{"wanted": 10}] * 2
        assert [decision.error for decision in each] == [None, None]


def test_a_proposal_that_is_as_good_as_any_is_not_nudged():
    gap = sk.soft(Halfspaces([[0.3, 0], [-0.1, 0], [-0.2, 0]], [-0.3, -0.1, -0.2]))
    shield = sk.Shield(Discrete(1), Box(-2, 2, (2,)), [gap])
    proposals = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    assert not shield.filter_batch([0] * 50, proposals).replaced.any()
    assert not any(shield.filter(0, proposal).replaced for proposal in proposals)
    assert shield.filter(0, [0.5, 2.5]).replaced


def test_a_relaxed_row_is_no_refusal_and_a_refusal_commits_none():
    hard = sk.allow(lambda obs, action: obs == 0, name="hard")
    shield = sk.Shield(Discrete(2), Discrete(4), [*rules(), hard])
    with pytest.raises(sk.NoSafeAction, match="^row 1: ") as caught:
        shield.filter_batch([0, 1], [0, 0])
    assert caught.value.decision.status.tolist() == [RELAXED, sk.Status.REFUSED]
    assert shield.stats.decisions == 1


def test_the_kernel_trusts_no_relaxer_with_a_hard_rule(monkeypatch):
    shield = sk.Shield(Discrete(1), Discrete(4), rules())
    relaxer = shield._gate.blueprint.relaxer
    monkeypatch.setattr(relaxer, "offer_one", lambda *_: 3)
    monkeypatch.setattr(relaxer, "offer", lambda _, __, rows: [(rows, np.full(len(rows), 3))])
    for call in (lambda: shield.filter(0, 0), lambda: shield.filter_batch([0, 0], [0, 1])):
        with pytest.raises(sk.NoSafeAction, match="'allowed'"):
            call()


CONFIG = """
[[constraints]]
type = "halfspaces"
name = "hard"
G = [[1.0, 0.0]]
h = [0.25]

[[constraints]]
type = "halfspaces"
name = "fast"
G = [[-1.0, 0.0]]
h = [-1.0]
soft = true
"""


def test_the_log_and_its_tools_say_what_was_broken(tmp_path, capsys):
    config, log = tmp_path / "shield.toml", tmp_path / "log.jsonl"
    config.write_text(CONFIG)
    with sk.wrap(gym.make("shieldkit/Ball-v0"), config, audit=log) as env:
        env.reset(seed=0)
        for push in (0.0, 0.25, 1.0):
            env.step(np.array([push, 0.0], np.float32))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    for record in records:
        jsonschema.validate(record, audit.schema())
    assert [c.get("soft") for c in records[0]["config"]["constraints"]] == [None, True]
    assert [(r["status"], r["broken"]) for r in records[1:4]] == [("relaxed", {"fast": 0.75})] * 3
    summary = audit.summary(log, status="relaxed")
    assert summary.broken == {"fast": {"steps": 3, "worst": 0.75, "total": 2.25}}
    assert "breaks fast by 0.75" in str(audit.explain(log))
    assert audit.replay(log, config).replaced_differently == 0
    config.write_text(CONFIG.replace("0.25", "0.5"))
    assert audit.replay(log, config).replaced_differently == 3
    audit.report(log, out=tmp_path / "report.html")
    assert "breaks fast by 0.75" in (tmp_path / "report.html").read_text()
    assert main(["audit", "summary", str(log)]) == 0
    assert "relaxed" in capsys.readouterr().out


def test_in_shadow_mode_what_was_broken_is_not_said_of_the_proposal(tmp_path):
    config, log = tmp_path / "shield.toml", tmp_path / "log.jsonl"
    config.write_text(CONFIG)
    with sk.wrap(gym.make("shieldkit/Ball-v0"), config, audit=log, shadow=True) as env:
        env.reset(seed=0)
        env.step(np.array([1.0, 0.0], np.float32))  # this keeps the soft limit
    assert "would have executed [0.25, 0].\nThat action breaks fast" in str(audit.explain(log))


def test_check_does_not_take_a_relaxed_step_for_a_dead_end():
    report = sk.check(Still(), rules(), steps=40)
    assert not report.findings
    assert any("soft constraints gave way" in note for note in report.notes)


def test_no_shield_may_count_on_the_mask_of_an_inner_one_with_soft_rules():
    def inner(**options):
        return sk.wrap(Still(), rules(), **options)

    not_two = sk.allow(lambda obs, action: action != 2, name="not two")
    for env in (inner(), gym.vector.SyncVectorEnv([inner])):
        with pytest.raises(sk.UnsafeSetup, match="already has a shield"):
            sk.wrap(env, not_two)
    sk.wrap(inner(shadow=True), not_two)
    sk.wrap(sk.wrap(Still(), not_two), rules())


def test_a_team_is_told_of_a_relaxed_step_and_only_who_was_replaced_pays():
    class Pair(ParallelEnv):
        possible_agents = agents = ("a", "b")

        def observation_space(self, agent):
            return Still.observation_space

        def action_space(self, agent):
            return Still.action_space

        def reset(self, seed=None, options=None):
            return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

        def step(self, actions):
            seen, infos = self.reset()
            never = dict.fromkeys(self.agents, False)
            return seen, dict.fromkeys(self.agents, 0.0), never, never, infos

    total = sk.soft(sk.limit(lambda obs, actions: actions.sum(), at_least=7, name="total"))
    env = JointShield(Pair(), [total], penalty=5.0)
    env.reset()
    _, rewards, _, _, infos = env.step({"a": 3, "b": 0})
    assert rewards == {"a": 0, "b": -5}
    assert [info["shield"]["status"] for info in infos.values()] == [RELAXED] * 2


def test_a_learner_values_no_action_that_a_soft_rule_would_replace():
    class Paying(Still):
        def step(self, action):
            return 0, -1.0, False, True, {}

    learner = SafeQLearning(sk.wrap(Paying(), rules()), seed=0, learning_rate=1.0, discount=0.5)
    learner.learn(40)
    assert learner.q[0, 2] == pytest.approx(-2)  # the untried actions' 0 would hold it at -1


def test_mistakes_are_named():
    with pytest.raises(sk.ConfigError, match="sk.soft takes one sk.Constraint"):
        sk.soft(lambda obs, action: True)
    with pytest.raises(sk.ConfigError, match="constraint 1: soft must be true or false"):
        sk.ShieldConfig({"constraints": [{"type": "action_rate", "max_change": 1, "soft": "no"}]})
    plain = rules()[1]
    assert sk.Shield(Discrete(1), Discrete(4), sk.soft(sk.soft(plain))).soft == {"allowed"}
    assert not sk.Shield(Discrete(1), Discrete(4), plain).soft
