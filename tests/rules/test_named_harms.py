"""A config with no Python: its names and its harms, in the stats, the check and the audit tools."""

import json

import gymnasium as gym
import jsonschema
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit

CONFIG = """
observation_names = ["level [cm]"]
action_names = ["inflow [l/s]"]
step_seconds = 30
initial = { inflow = 1 }

[parameters]
"top [cm]" = 9

[[constraints]]
type = "rule"
name = "brim"
holds = "level + inflow <= top"

[[violation]]
name = "flood"
holds = "level <= top + 1e-9"

[[violation]]
name = "dry"
holds = "level >= 2"
"""


class Tank(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (1,), np.float64)
    action_space = gym.spaces.Box(-2, 3, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.steps = 5.0, 0
        return np.array([self.level]), {}

    def step(self, action):
        self.level, self.steps = self.level + action[0], self.steps + 1
        return np.array([self.level]), -self.level, False, self.steps == 20, {"spill": action[0]}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "tank.toml").write_text(CONFIG)
    return tmp_path / "tank.toml"


def drive(env, inflows=(3, 3, 3, -2, -2, -2, -2, -2)):
    env.reset(seed=0)
    with env.shield:
        return [env.step(np.array([x], float))[4]["shield"]["violation"] for x in inflows]


def test_harms_are_counted_by_name_with_and_without_the_shield(config):
    live, shadow = (sk.wrap(Tank(), config, shadow=shadow) for shadow in (False, True))
    assert drive(live) == [False] * 6 + [True] * 2
    assert (live.shield.stats.by_harm, live.harms) == ({"flood": 0, "dry": 2}, ["dry"])
    drive(shadow)
    assert shadow.shield.stats.as_dict()["by_harm"] == {"flood": 4, "dry": 0}


def test_the_audit_tools_speak_by_name(config, tmp_path):
    log = tmp_path / "log.jsonl"
    drive(sk.wrap(Tank(), config, audit=sk.Audit(log, every_step=True)))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    validator = jsonschema.Draft202012Validator(audit.schema())
    for record in records:
        validator.validate(record)
    assert records[0]["names"] == {
        "observation": [{"name": "level", "unit": "cm", "place": [0]}],
        "action": [{"name": "inflow", "unit": "l/s", "place": [0]}],
        "parameters": [{"name": "top", "unit": "cm", "value": 9}],
        "step_seconds": 30,
        "initial": [1],
    }
    assert audit.summary(log).by_harm == {"dry": 2}
    told = str(audit.explain(log))
    for words in ("(level=8 cm)", "executed (inflow=1 l/s)", "top is 9 cm", "parameters: top=9 cm"):
        assert words in told
    assert "followed (dry): action (inflow=-2 l/s)" in str(audit.explain(log, step=6))
    page = audit.report(log, tmp_path / "report.html", x="level").read_text()
    for words in ("<td>dry</td>", "(level=8 cm)", "level [cm]", "inflow [l/s]"):
        assert words in page
    assert audit.replay(log, config).changed == 0
    assert audit.replay(log, [sk.rule("level + inflow <= top - 2")]).newly_blocked == 1
    (tmp_path / "again.toml").write_text(audit.logged_config(log))
    assert audit.replay(log, tmp_path / "again.toml").changed == 0


@pytest.mark.parametrize(
    "names", [3, {"observation": [3, {"name": 1, "place": [[]]}], "action": 1}]
)
def test_an_edited_start_record_only_loses_the_names(config, tmp_path, names):
    log = tmp_path / "log.jsonl"
    drive(sk.wrap(Tank(), config, audit=log))
    start, *rest = log.read_text().splitlines(keepends=True)
    log.write_text(json.dumps(json.loads(start) | {"names": names}) + "\n" + "".join(rest))
    assert "At observation [8]" in str(audit.explain(log))


def test_the_log_states_the_text_of_rules_that_were_built_in_python(tmp_path):
    rule = sk.rule("action <= 1", when="obs > 0", name="slow")
    drive(sk.wrap(Tank(), [rule], violation=lambda step: False, audit=tmp_path / "log"))
    assert "holds = action <= 1, when = obs > 0" in str(audit.explain(tmp_path / "log"))


def test_check_names_the_harm_that_the_rules_miss(config):
    report = sk.check(Tank(), config, steps=100, bare=True)
    assert "dry: action (inflow=" in report.findings[0].message
    assert "flood" in report.runs["bare"].by_harm
    assert "flood" not in report.runs["random"].by_harm


def test_a_function_may_name_the_harm():
    answers = iter(["flood", "", False, ["dry", "flood"], True, np.str_("dry"), []])
    env = sk.wrap(Tank(), [], violation=lambda step: next(answers))
    assert drive(env, [0] * 7) == [True, False, False, True, True, True, False]
    assert (env.shield.stats.violations, env.shield.stats.by_harm) == (4, {"flood": 2, "dry": 2})


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        ("obs - prev(obs) < 3", [True, False]),
        ("reward > -9 and not truncated", [False, True]),
        ("info.spill < 3 and info['spill'] > 0", [True, False]),
        ("sqrt(8 - obs) >= 0", [False, True]),
    ],
)
def test_a_violation_rule_reads_what_followed_the_step(holds, expected):
    assert drive(sk.wrap(Tank(), [], violation=sk.rule(holds)), [3, 1]) == expected


def test_a_violation_rule_that_cannot_tell_is_an_error():
    with pytest.raises(sk.ComponentError, match="did you mean 'spill'"):
        drive(sk.wrap(Tank(), [], violation=sk.rule("info.spil < 1")))


def test_a_keyword_changes_one_of_a_configs_parameters(config):
    config.write_text(CONFIG.replace("[parameters]", "[parameters]\nspare = 1"))
    names = sk.wrap(Tank(), config, parameters={"top": 7}).shield.names
    assert (names.parameters, names.parameters.units["top"]) == ({"spare": 1, "top": 7}, "cm")
    with pytest.raises(sk.ConfigError, match="did you mean 'top'"):
        sk.wrap(Tank(), config, parameters={"topp": 7})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('violation = "level > 9"\nconstraints = []', r"\[\[violation\]\] table with holds"),
        (CONFIG + "shadow = true", "'shadow' belongs above"),
        (CONFIG.replace("= 9", "= 9\npenalty = 1"), "'penalty' belongs above"),
        (CONFIG.replace('holds = "level >=', 'hold = "level >='), "did you mean 'holds'"),
        (CONFIG.replace("+ inflow", "+ inflw"), "rule 'brim'.*column 9.*did you mean 'inflow'"),
        (CONFIG.replace("level >= 2", "levl >= 2"), "rule 'dry'.*did you mean 'level'"),
    ],
    ids=range(6),
)
def test_mistakes_in_a_config_are_named(config, text, message):
    config.write_text(text)
    with pytest.raises(sk.ConfigError, match=message):
        sk.wrap(Tank(), config)
