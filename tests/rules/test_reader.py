"""Text that cannot be a rule gets a `ConfigError` that says where and why, and nothing else."""

import random
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk

OBSERVED = spaces.Dict(
    soc=spaces.Box(0, 100, ()),
    valve=spaces.Discrete(2),
    cells=spaces.Box(0, 1, (2, 3)),
    arm=spaces.Dict(q=spaces.Box(-1, 1, (2,)), grip=spaces.Tuple([spaces.Discrete(3)] * 2)),
)
ACTIONS = spaces.Dict(power=spaces.Box(-9, 9, (1,)), valve=spaces.Discrete(2))
OPTIONS = {"parameters": {"cap": 8, "tariff": [1, 2, 3], "big": np.ones(4000)}, "step_seconds": 60}


def built(text, when=None, **options):
    return sk.Shield(OBSERVED, ACTIONS, [sk.rule(text, when=when, name="r")], **OPTIONS | options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("soc + powr <= 90", r"rule 'r': unknown name 'powr', at column 7 .*did you mean 'power'"),
        ("cap > 0 and\n  # µ\n  Soc < 3", r"'Soc', at line 3, column 3 .*did you mean 'soc'"),
        ("arm['é'] < 1 or sco < 3", r"no part 'é', at column 1"),
        ("zzz < 1", "choose from action, arm, big, cap.*observation_names"),
        ("valve", "write observation.valve or action.valve"),
        ("arm.qq[0] < 1", "no part 'qq'.*did you mean 'q'"),
        ("arm < 1", r"has parts.*\['q'\]"),
        ("np.abs(power) < 1", "unknown function 'np.abs'.*did you mean 'abs'"),
        ("hled(power > 0, 2)", "did you mean 'held'"),
        ("held(power > 0)", "takes 2 argument"),
        ("held(power > 0, n=2)", "no keywords"),
        ("held(power > 0, cap)", "fixed whole number, and 'cap' is not, at column 17"),
        ("held(power > 0, 0)", "from 1 to"),
        ("held(power > 0, 2.5)", "whole number"),
        ("held(power > 0, '90 s')", "'90 s' is 1.5 steps of 60 s"),
        ("held(power > 0, '5 m')", "did you mean 'min'"),
        ("held(power > 0, '1,5 h')", "not a duration"),
        ("held(power > 0, '-1 h')", "not a duration"),
        ("count(power > 0, 10**7) < 3", "limit of 4,194,304 steps"),
        ("soc + power", "a number, and not a condition"),
        ("power <= 0,5", "decimals with a point"),
        ("power = 3", "column 7.*write '=='"),
        ("power ≤ 3", "write '<='"),
        ("soc > 1 && power < 3", "write 'and'"),
        ("(soc > 1) & (power < 3)", "write 'and'"),
        ("power^2 < 3", r"write '\*\*'"),
        ("power <= 3 kW", "column 12"),
        ("power < (3", "never closed"),
        ("cells[2] < 1", r"does not fit the shape \(2, 3\)"),
        ("cells < arm.q", r"shapes \(2, 3\) and \(2,\) do not match"),
        ("tariff[power] < 2", "floating-point action"),
        ("all(cells[0, 2:1] > 0)", "empty"),
        ("power < max(0 / 0, 1)", "never a number"),
        ("power < 'three'", "not a number"),
        ("power < 9007199254740993", "would be rounded"),
        ("reward < 0", "unknown name 'reward'"),
        ("__import__('os').getcwd()", "unknown function"),
        ("soc.__class__", "no part '__class__'"),
        ("(lambda: 1)()", "cannot hold 'lambda: 1'"),
        ("[x for x in cells]", "cannot hold"),
        ("(x := 1)", "cannot hold"),
        ("f'{soc}'", "cannot hold"),
        ("soc\0", "null|cannot be read"),
        ("soc\ud800", "cannot be read"),
        pytest.param("soc < 1 or " * 200, "limit is 2,000", id="long"),
        pytest.param("(" * 900 + "1" + ")" * 900, "limit of 100", id="brackets"),
        pytest.param("-" * 1990 + "soc < 1", "limit of 100", id="signs"),
        pytest.param("prev(" * 101 + "soc" + ")" * 101, "limit of 100", id="calls"),
        pytest.param("big * " * 20 + "big < 1", "limit of 50,000 operations", id="work"),
        ("[big, big] < 1", "limit is 4,096"),
        ("soc == 1 or 2", r"2 is not a condition, at column 13.*'mode in \(1, 2\)'"),
        ("soc != 1 and -2", "-2 is not a condition"),
        ("soc > 0 and abs(soc - 5 <= 1)", "a comparison is inside abs, at column 17.*bracket"),
        ("", "must be text"),
        (lambda observation, action: True, "use sk.allow"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_a_remedy(text, message):
    with pytest.raises(sk.ConfigError, match=message):
        built(text)


def test_a_mistake_in_when_is_placed_there_and_durations_need_a_step():
    with pytest.raises(sk.ConfigError, match=r"the `when` of rule 'r'.*column 5 of 'not sco'"):
        built("power < 1", "not sco")
    with pytest.raises(sk.ConfigError, match="give step_seconds"):
        built("held(power > 0, '1 h')", step_seconds=None)


@pytest.mark.parametrize(
    "text",
    [
        "prev(" * 97 + "power" + ")" * 97 + " < 5",
        "(soc > 1 if " * 40 + "power > 0" + " else power < 3)" * 40,
        " + ".join(["(power > 1)"] * 90) + " < 5",
    ],
    ids=["prev", "conditions", "jumps"],
)
def test_rules_at_the_limits_are_built(text):
    built(text)


WORDS = r"""
    soc power action.valve observation.valve cells cells[0] arm arm.q arm.grip arm.grip[-1] cap
    tariff obs action pi inf true 0 1 -1 2 0.5 1e308 1e-320 True None ... 1j b'' 'x' '1min' []
"""
FORMS = """
    {}+{} {}-{} {}*{} {}/{} {}//{} {}%{} {}**{} {}@{} -{} +{} not({}) ({})and({}) ({})or({}) {}<{}
    {}<={}<{} {}=={} {}!={} ({})in({}) ({})in({},{}) ({})if({})else({}) {}[{}] {}[{}:{}] {}[::{}]
    {}[{},{}] {}[()] ({}).q [{}] [{},{}] {}({}) prev({}) rose({}) fell({}) held({},{}) held({},2)
    count({},3) total({},{}) total({},2) abs({}) min({}) max({},{}) sum({}) mean({}) norm({})
    all({}) any({}) sqrt({}) log({}) floor({}) sign({}) hypot({},{}) atan2({},{}) clip({},{},{})
"""


def scribble(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(WORDS.split()[: rng.choice([6, 22, 22, None])])
    form = rng.choice(FORMS.split())
    return f"({form.format(*(scribble(rng, depth - 1) for _ in range(form.count('{}'))))})"


def use(text):
    """Return whether it is a rule. One that is must then decide with no failure of its own."""
    try:
        shield = built(text, shadow=True)
    except sk.ConfigError:
        return False
    for _ in range(2):
        decision = shield.filter(OBSERVED.sample(), ACTIONS.sample())
        assert not isinstance(decision.error, sk.ComponentError), text
        assert "no explanation" not in str(decision.details), text
    return True


def test_random_expressions_are_rules_or_config_errors():
    rng = random.Random(0)
    OBSERVED.seed(0), ACTIONS.seed(0)
    texts = [scribble(rng, rng.randint(1, 3)) + rng.choice(["", "<=1", "==0"]) for _ in range(400)]
    for text in texts[:100]:  # and the same with a slip of the hand
        at = rng.randrange(len(text))
        texts.append(text[:at] + rng.choice(["", *"()[],.'\\#\n\r\x0c:=*é"]) + text[at + 1 :])
    assert 50 < sum(map(use, texts)) < 450


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text() | st.text("soc01.<=()[]'\"\\#\n\r\t -é\u2028\x85"))
def test_any_text_is_a_rule_or_a_config_error(text):
    use(text)


def test_writing_a_rule_loads_no_heavy_library():
    heavy = "{'casadi', 'numba', 'torch'}"
    code = f"import sys, shieldkit as sk; sk.rule('a < 1'); assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
