import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from tests.worlds import CLIFF_TOML, records

RULE = """
[[constraints]]
type = "allow"
function = "rules:keep"
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="shield.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def cliff(config, **options):
    env = sk.wrap(gym.make("CliffWalking-v1"), config, **options)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize(
    "saved",
    [
        CLIFF_TOML,
        CLIFF_TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        CLIFF_TOML.replace("format = 1\n", ""),
        CLIFF_TOML.replace("[[constraints]]", "[constraints]"),
    ],
    ids=["clean", "windows", "no version", "single table"],
)
def test_a_config_builds_its_shield(write, saved):
    assert cliff(write(saved)).action_masks().tolist() == [True, False, True, True]


def test_every_option_arrives(write, tmp_path, monkeypatch):
    write(
        "keep = lambda obs, action: obs == 36 and action != 3\nup = lambda obs: 0\n", "a/rules.py"
    )
    write("fell = lambda step: step.reward == -100", "a/harm.py")
    head = """
fallback = "rules:up"
audit = "logs/audit.jsonl"
penalty = 2
violation = "harm:fell"
scorers = ["margin"]
projector = { type = "lagrangian_argmax", multipliers = { keep = 0.5 } }
"""
    monkeypatch.chdir(tmp_path)
    env = cliff(write(head + RULE + 'name = "keep"', "a/shield.toml").relative_to(tmp_path))
    rewards = [env.step(1)[1], env.step(3, values=[1, 0, 0, 0])[1], env.step(3)[1]]
    assert rewards == [-100, -3, -3] and env.shield.stats.violations == 1
    corrected, fallen_back = records(tmp_path / "a/logs/audit.jsonl")
    assert (corrected["multipliers"], corrected["scores"]) == ({"keep": 0.5}, {"margin": 0.0})
    assert fallen_back["status"] == "fallback"


def test_a_rule_may_read_a_parameter_that_is_named_as_a_key(write):
    text = '[parameters]\ndeadline = 1\n[[constraints]]\ntype = "rule"\nholds = "action < deadline"'
    assert cliff(write(text)).action_masks().tolist() == [True, False, False, False]


def test_keywords_win_over_the_file(write):
    assert cliff(write("shadow = true\n" + CLIFF_TOML), shadow=False).step(1)[1] == -1


def test_two_configs_each_get_the_module_beside_them(write):
    masks = []
    for folder, forbidden in (("a", 0), ("b", 3)):
        write(f"BAD = {forbidden}", f"{folder}/limits.py")
        write("from limits import BAD\nkeep = lambda obs, a: a != BAD", f"{folder}/rules.py")
        env = cliff(write(RULE, f"{folder}/shield.toml"))
        masks.append(pickle.loads(pickle.dumps(env)).action_masks().tolist())
    assert masks == [[False, True, True, True], [True, True, True, False]]
    assert "rules" not in sys.modules


def test_a_module_that_the_program_can_import_is_shared_with_it(write, tmp_path, monkeypatch):
    write("closed = 0\nkeep = lambda obs, action: action != closed", "live_rules.py")
    monkeypatch.syspath_prepend(tmp_path)
    env = cliff(write(RULE.replace("rules:", "live_rules:")))
    sys.modules.pop("live_rules").closed = 2
    assert env.action_masks().tolist() == [True, True, False, True]


OWN = """
import shieldkit as sk

class Cap(sk.Constraint):
    name = "cap"

    def __init__(self, top, copy=0):
        self.top = top + copy

    def cost(self, observations, actions):
        return actions - self.top

def last(env):
    return sk.allow(lambda obs, action, n=env.action_space.n: action == n - 1)

def keep(obs, action):
    return action != 1

ready = sk.allow(keep)
"""


@pytest.mark.parametrize(
    ("table", "name", "allowed"),
    [
        ('type = "own:Cap"\ntop = 1', "cap", [0, 1]),
        ('type = "own:Cap"\ntop = 1\ncopy = 1\nname = "mine"', "mine", [0, 1, 2]),
        ('type = "own:last"\nname = "last"', "last", [3]),
        ('type = "own:ready"', "keep", [0, 2, 3]),
    ],
)
def test_a_type_may_name_code_that_is_no_plugin(write, table, name, allowed):
    write(OWN, "own.py")
    env = pickle.loads(pickle.dumps(cliff(write(f"[[constraints]]\n{table}"))))
    assert np.flatnonzero(env.action_masks()).tolist() == allowed
    assert env.shield.constraints[0].name == name


def test_naming_a_ready_constraint_leaves_the_original_alone(write):
    write(OWN, "own.py")
    env = cliff(write('constraints = [{ type = "own:ready", name = "other" }, "own:ready"]'))
    assert [constraint.name for constraint in env.shield.constraints] == ["other", "keep"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('type = "own:Cap"\ntpo = 1', "unknown key 'tpo'; did you mean 'top'"),
        ('type = "own:Cap"', "'top' is missing"),
        ('type = "own:cap"', "did you mean 'Cap'"),
        ('type = "own:keep"', "looks like a rule; write type = 'allow'"),
        ('type = "speed"', "or install its plugin, or name a class"),
    ],
)
def test_a_mistake_in_naming_code_is_named(write, table, message):
    write(OWN, "own.py")
    with pytest.raises(sk.ConfigError, match=message):
        cliff(write(f"[[constraints]]\n{table}"))


def test_the_first_format_still_loads():
    path = Path(__file__).parents[1] / "fixtures" / "config-format-1.toml"
    env = cliff(path, audit=None)
    assert (env.step(1)[1], env.decision.multipliers["cliff"]) == (-3, 0.5)
    assert sk.load_config(path).audit.max_bytes == 10**8


def test_continuous_built_ins(write):
    config = """
projector = { type = "lagrangian", metric = [1, 4] }
[[constraints]]
type = "halfspaces"
G = [[1, 1]]
h = [0]
[[constraints]]
type = "action_rate"
max_change = 0.5
"""
    shield = sk.Shield.from_config(write(config), gym.make("shieldkit/Ball-v0"))
    assert shield.filter(np.zeros(4), [0.5, 0.5]).action == pytest.approx([-0.3, 0.3], abs=1e-6)
    assert shield.filter(np.zeros(4), [-1, -1]).action == pytest.approx([-0.8, -0.2], abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fallbak = 0\n" + CLIFF_TOML, "unknown key 'fallbak'; did you mean 'fallback'"),
        (CLIFF_TOML.replace("[constraints]", "[constraint]"), "did you mean 'constraints'"),
        (CLIFF_TOML.replace("_hazard", "_hazzard"), "did you mean 'manhattan_hazard'"),
        (CLIFF_TOML + "min_distanse = 2", "constraint 1: .*did you mean 'min_distance'"),
        (CLIFF_TOML.replace("moves", "move"), "unknown key 'grid.move'; did you mean 'moves'"),
        (CLIFF_TOML.replace("type", "Type"), "needs a 'type'.*is 'Type' a misspelling"),
        (CLIFF_TOML + "fallback = 0", "'fallback' belongs above the first"),
        (CLIFF_TOML + "[parameters]\ndeadline = 0.001", "'deadline' belongs above the first"),
        (CLIFF_TOML + 'min_distance = "far"', "min_distance must be a number.*received 'far'"),
        (CLIFF_TOML + "min_distance = 0", "min_distance must be a number above 0"),
        (CLIFF_TOML.replace("[4, 12]", "[12, 4]"), r"the hazard \(3, 4\) is not"),
        (CLIFF_TOML.replace("[4, 12]", "[4, 11]"), r"observations in Discrete\(44\)"),
        (CLIFF_TOML.replace("format = 1", "format = 2"), "format 2 is unknown"),
        ('audit = { path = "a", every_stp = true }\n' + CLIFF_TOML, "did you mean 'every_step'"),
        ('shadow = "false"\n' + CLIFF_TOML, "shadow: .*boolean"),
        ("", "'constraints' is missing"),
        (RULE, "cannot import 'rules': it is neither in /.* nor installed"),
        (RULE.replace("rules:keep", "lambda o, a: True"), "is code; put it in a module"),
        (RULE.replace("rules:keep", "math:isnam"), "did you mean 'isnan'"),
        (RULE.replace("rules:keep", "rules.keep"), "must have the form 'module:attribute'"),
        ("seed =\xa01", r"not valid TOML.*line 1.*'seed =\\xa01'"),
        (CLIFF_TOML.replace('"cliff"', '""'), "constraint 1: name must be text, and not empty"),
        pytest.param(CLIFF_TOML.encode("utf-16"), "save it as UTF-8", id="utf-16"),
        pytest.param("a = " + "[" * 5000, "nest too deeply|not valid TOML", id="deep"),
        pytest.param("#" * (2**23 + 1), "larger than the limit of 8 MiB", id="large"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else None,
)
def test_a_mistake_gets_one_line_that_names_it(write, text, message):
    with pytest.raises(sk.ConfigError, match=message) as raised:
        cliff(write(text))
    assert "\n" not in str(raised.value)


def test_a_missing_file_is_named():
    with pytest.raises(sk.ConfigError, match="nowhere.toml: cannot read it"):
        cliff("nowhere.toml")
