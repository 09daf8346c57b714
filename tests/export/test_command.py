"""`shieldkit export`: what it writes, what it refuses, and the compilers that take the result."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, Text
from scipy.special import i0

import shieldkit as sk
from examples import exported
from shieldkit.cli.main import main
from shieldkit.export import export
from shieldkit_plugins import Halfspaces, LagrangianArgmax, Reachability
from tests.export.compiled import STRICT, needs, run

EXAMPLES = Path(__file__).parents[2] / "examples"
ENVIRONMENTS = {
    "cliff": "CliffWalking-v1",
    "battery": "shieldkit/Battery-v0",
    "heat_pump": "shieldkit/HeatPump-v0",
}
LINE = Box(-1, 1, (1,))


def command(config, env, out, *more):
    return main(["export", str(config), "--env", env, "--out", str(out), *more])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The three examples, each under its own name in one folder."""
    out = tmp_path_factory.mktemp("exports")
    for name, env in ENVIRONMENTS.items():
        assert command(EXAMPLES / f"{name}.toml", env, out, "--name", name) == 0
    return out


@needs("cc")
def test_one_program_can_hold_several_shields(folder):
    calls = " + ".join(f"{name}_self_test()" for name in ENVIRONMENTS)
    heads = "".join(f'#include "{name}.h"\nint {name}_self_test(void);\n' for name in ENVIRONMENTS)
    (folder / "all.c").write_text(f"{heads}int main(void) {{ return {calls}; }}\n")
    sources = [f"{name}{end}" for name in ENVIRONMENTS for end in (".c", "_test.c")]
    quiet = [f"-D{name.upper()}_NO_MAIN" for name in ENVIRONMENTS]
    run("cc", *STRICT, *quiet, "all.c", *sources, "-lm", "-o", "all", folder=folder)
    run(folder / "all")


@needs("cc")
def test_the_self_test_notices_a_change(folder, tmp_path):
    for file in ("battery.h", "battery_test.c", "battery.c"):
        (tmp_path / file).write_text(code := (folder / file).read_text())
    for old, new in [("0.25", "0.2501"), ("return isfinite(largest(step));", "return 0;")]:
        assert old in code
        (tmp_path / "battery.c").write_text(code.replace(old, new))
        run("cc", "battery.c", "battery_test.c", "-lm", "-o", "test", folder=tmp_path)
        with pytest.raises(AssertionError, match="FAILED: decision"):
            run(tmp_path / "test")


@needs("cc")
def test_it_does_not_build_where_it_would_be_wrong(folder, tmp_path):
    with pytest.raises(AssertionError, match="must see NaN"):
        run("cc", "-ffast-math", "-fsyntax-only", "cliff.c", folder=folder)
    (tmp_path / "cliff.c").write_text((folder / "cliff.c").read_text())
    header = re.sub(r"MARK 0x\w+", "MARK 2u", (folder / "cliff.h").read_text())
    (tmp_path / "cliff.h").write_text(header)
    with pytest.raises(AssertionError, match="another export"):
        run("cc", "-fsyntax-only", "cliff.c", folder=tmp_path)


@needs("cc")
def test_the_example_keeps_the_battery_within_its_limits():
    breaches = exported.main(steps=300)
    assert breaches["bare"] > 100 and breaches["shielded"] == 0


def test_exporting_is_repeatable_and_leaves_the_shield_as_it_was(tmp_path):
    shield = sk.Shield(LINE, LINE, [sk.rule("abs(a - prev(a)) <= 0.25")], action_names="a")
    first = [path.read_text() for path in export(shield, tmp_path)]
    shield.filter([0], [0.25])
    assert [path.read_text() for path in export(shield, tmp_path)] == first
    assert shield.stats.decisions == 1 and shield.filter([0], [0.5]).status == sk.Status.PASSED


def test_it_replaces_no_file_of_anyone_elses(tmp_path, capsys):
    (tmp_path / "README.md").write_text("My project")
    assert command(EXAMPLES / "cliff.toml", "CliffWalking-v1", tmp_path) == 1
    assert "README.md exists" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["My project"]


class Counting(sk.Constraint):
    name = "counting"

    def cost(self, observations, actions):
        return np.zeros(len(actions))

    def observe(self, outcome):
        pass


class Curious(sk.RiskScorer):
    name = "curious"

    def score(self, observations, actions, costs):
        return np.zeros(len(actions))


def test_every_part_that_cannot_be_exported_is_named_with_its_reason(tmp_path):
    rules = [
        sk.limit(lambda o, a: a, at_most=1, name="changing"),
        sk.limit(lambda o, a: i0(a), at_most=9, static=True, name="bessel"),
        sk.limit(lambda o, a: a, equals=0, static=True, name="equal"),
        Halfspaces(lambda o: (o[:, None], o), name="planes"),
        sk.rule("a <= 1", name="fine"),
        Counting(),
    ]
    options = {"action_names": "a", "shadow": True, "deadline": 1, "audit": tmp_path / "log.jsonl"}
    shield = sk.Shield(LINE, LINE, rules, fallback=i0, **options)
    with shield, pytest.raises(sk.ConfigError) as refusal:
        export(shield, tmp_path / "out")
    reasons = str(refusal.value).split("cannot export ")[1:]
    expected = [
        "audit log",
        "deadline",
        "the fallback.*i0",
        "'changing'.*static=True",
        "'bessel'.*i0.*py:",
    ]
    expected += ["'equal'.*tolerance=", "'planes'.*static=True", "'counting'.*outcomes", "shadow"]
    assert len(reasons) == len(expected) and all(map(re.search, expected, reasons)), reasons
    assert not (tmp_path / "out").exists()


FALLBACKS_TAKEN = 0


def stateful_fallbacks():
    """Return fallbacks that each keep state in another place, and a way to read all of it."""
    held, turns, integral, alarms, seen = SimpleNamespace(steps=0), 0, np.zeros(1), [], {"n": 0}

    def ramps_down(observation):
        held.steps += 1
        return [0.5 * (held.steps < 500)]

    def counts_in_a_closure(observation):
        nonlocal turns
        turns += 1
        return [0.0]

    def counts_in_a_global(observation):
        global FALLBACKS_TAKEN
        FALLBACKS_TAKEN += 1
        return [0.0]

    def integrates(observation):
        integral[:] += observation
        return np.clip(-integral, -1, 1)

    def alarms_on_one_branch(observation):
        if observation[0] > 0.5:
            alarms.append("high")
        return [0.0]

    def counts_in_a_dict(observation):
        seen["n"] += 1
        return [0.0]

    counting = counts_in_a_closure, counts_in_a_global, counts_in_a_dict
    return (
        (ramps_down, integrates, alarms_on_one_branch, *counting),
        lambda: (held.steps, turns, FALLBACKS_TAKEN, integral[0], len(alarms), seen["n"]),
    )


def test_a_fallback_that_keeps_state_is_refused_and_left_undisturbed(tmp_path):
    fallbacks, state = stateful_fallbacks()
    for fallback in fallbacks:
        shield = sk.Shield(LINE, LINE, [sk.rule("a <= 1")], action_names="a", fallback=fallback)
        with pytest.raises(sk.ConfigError, match=r"the fallback.*changes a value outside"):
            export(shield, tmp_path)
    assert not any(state())


def test_a_fallback_may_read_objects_and_change_its_own_values(tmp_path):
    plant = SimpleNamespace(gains=np.array([0.5]), limits={"most": [0.25]}, modes={"on"})

    def fallback(observation):
        action = -plant.gains * observation
        action[0] = min(action[0], plant.limits["most"][0]) if "on" in plant.modes else 0.0
        return action.clip(-1, 1)

    shield = sk.Shield(LINE, LINE, [sk.rule("a <= 1")], action_names="a", fallback=fallback)
    assert len(export(shield, tmp_path)) == 4


def anything(observation, action):
    return True


def risky():
    env = gym.make("FrozenLake-v1")
    holes = Reachability(env, lambda state, action, reached, reward: reached in (5, 7, 11, 12), 0.2)
    return env.observation_space, env.action_space, [holes]


YES = sk.allow(anything, static=True)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (risky, "'reachability'.*max_risk=0"),
        (lambda: (Discrete(2), Discrete(2), [YES], LagrangianArgmax()), "projector.*'masking'"),
        (lambda: (Discrete(2), Discrete(2), [YES], None, [Curious()]), "scorer 'curious'"),
        (lambda: (LINE, MultiBinary(17), [YES]), "65,536 settings"),
        (lambda: (LINE, Box(0, 1, (65,)), [YES]), "64 numbers"),
        (lambda: (Discrete(2**21), Discrete(2), [YES]), "'anything'.*4,194,304 entries"),
        (lambda: (Text(4), Discrete(2), [YES]), "only numbers"),
        (lambda: (LINE, LINE, []), "there are none"),
    ],
)
def test_other_refusals(arguments, reason, tmp_path):
    with pytest.raises(sk.ConfigError, match=reason):
        export(sk.Shield(*arguments()), tmp_path)


@pytest.mark.parametrize("name", ["", "My", "../x", "a-b", "a" * 25, 7])
def test_a_name_must_suit_c(name, tmp_path):
    with pytest.raises(sk.ConfigError, match="name must be"):
        export(sk.Shield(LINE, LINE, [YES]), tmp_path, name=name)


def test_a_log_and_an_environments_mask_are_not_dropped_unasked(tmp_path, capsys):
    config, out = tmp_path / "taxi.toml", tmp_path / "out"
    rule = 'action_names = "move"\n[[constraints]]\ntype = "rule"\nholds = "move != 5"\n'
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    config.write_text(rule)
    assert command(config, taxi, out) == 1 and "own action mask" in capsys.readouterr().err
    config.write_text(f'env_mask = false\n{rule}[audit]\npath = "log.jsonl"\n')
    assert command(config, taxi, out) == 1 and "--no-log" in capsys.readouterr().err
    assert command(config, taxi, out, "--no-log") == 0
    assert not (tmp_path / "log.jsonl").exists()


@pytest.mark.parametrize("make", [gym.make, partial(gym.make_vec, vectorization_mode="sync")])
def test_nor_is_the_mask_of_a_shield_that_is_taken_from_its_wrapper(make, tmp_path):
    def wrapped(name, **options):
        return sk.wrap(make(name), [sk.rule("move != 3")], action_names="move", **options)

    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    masked, plain = wrapped(taxi), wrapped("CliffWalking-v1")
    with pytest.raises(sk.ConfigError, match=r"env.reset\(\) first"):
        export(masked.shield, tmp_path)
    masked.reset(seed=0), plain.reset(seed=0)
    with pytest.raises(sk.ConfigError, match="own action mask"):
        export(masked.shield, tmp_path)
    assert export(plain.shield, tmp_path) and export(wrapped(taxi, env_mask=False).shield, tmp_path)


def test_an_export_that_cannot_be_written_leaves_the_last_one_whole(tmp_path):
    resource = pytest.importorskip("resource")
    first, second = (sk.Shield(LINE, LINE, [sk.rule(f"action <= {n}")]) for n in (0, 0.5))
    before = {path: path.read_bytes() for path in export(first, tmp_path)}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # room for the header alone
    try:
        with pytest.raises(sk.ShieldError, match="cannot write .*shield.c"):
            export(second, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
