import io
import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest

from shieldkit.cli.main import main
from shieldkit.envs.factory import make_env
from tests.worlds import CLIFF_TOML, records

RUN = ["run", "shield.toml", "--env", "CliffWalking-v1", "--steps", "500"]
AGENT = str(Path(__file__).parents[1] / "fixtures" / "cliff-agent.safetensors")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shield.toml").write_text('violation = "mine:fell"\n' + CLIFF_TOML)
    Path("mine.py").write_text(
        "fell = lambda step: step.reward == -100\nright = lambda obs: 1\nbad = lambda obs: 1 / 0\n"
    )


def figures(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_run_counts_real_falls_with_and_without_blocking(capsys):
    live = figures(capsys, *RUN, "--policy", "mine:right", "--audit", "log.jsonl")
    assert (live["violations"], live["total_reward"]) == (0, -500)
    assert live["interventions"] == len(records("log.jsonl")) > 0
    shadow = figures(capsys, *RUN, "--policy", "mine:right", "--shadow")
    assert (shadow["violations"], shadow["interventions"]) == (500, 500)


def test_run_follows_its_seed_and_the_env_arguments(capsys):
    slippery = [*RUN, "--env-arg", "is_slippery=True"]
    assert figures(capsys, *slippery) == figures(capsys, *slippery)
    assert figures(capsys, *slippery) != figures(capsys, *slippery, "--seed", "1")
    assert figures(capsys, *slippery)["violations"] > 0  # the config's model knows of no slipping
    assert figures(capsys, *RUN, "--env-arg", "is_slippery=False")["violations"] == 0


OWN_ENV = """
import gymnasium as gym
from gymnasium.envs.toy_text import CliffWalkingEnv

class Own(CliffWalkingEnv):
    pass

def make(**options):
    return gym.wrappers.ClipReward(Own(**options), -100, 0)

gym.register("Own-v0", "own_env:Own")
"""


@pytest.mark.parametrize("name", ["own_env:Own", "own_env:make", "own_env:Own-v0"])
def test_an_environment_may_lie_in_the_current_folder(capsys, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    Path("own_env.py").write_text(OWN_ENV)
    options = ["--env-arg", "is_slippery=true", "--env-arg", "max_episode_steps=50"]
    try:
        own = figures(capsys, *RUN, *options, "--env", name)
        assert make_env(name, num_envs=2).reset(seed=0)[0].tolist() == [36, 36]
    finally:
        del sys.modules["own_env"], gym.registry["Own-v0"]
    assert own == figures(capsys, *RUN, *options)


def test_the_example_config_runs(capsys):
    config = Path(__file__).parents[2] / "examples/cliff.toml"
    result = figures(capsys, "run", str(config), *RUN[2:])
    assert result["by_constraint"]["cliff"] > 0 and result["total_reward"] == -500
    assert result["violations"] is None


def test_gymnasiums_warnings_lose_their_colours(capsys):
    assert main([*RUN, "--env", "CliffWalking"]) == 0
    assert capsys.readouterr().err.startswith("shieldkit: warning: Using the latest version")


def test_a_name_that_the_locale_lacks_is_spelt_out_but_a_config_stays_utf_8(monkeypatch):
    Path("shield.toml").write_text(CLIFF_TOML.replace('"cliff"', '"崖"'), "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main([*RUN, "--audit", "log.jsonl"]) == main(["audit", "config", "log.jsonl"]) == 0
    assert "blocked by \\u5d16" in printed.getvalue().decode()
    assert 'name = "崖"' in printed.getvalue().decode()


def test_names_cannot_drive_the_terminal(capsys):
    Path("shield.toml").write_text(CLIFF_TOML.replace('"cliff"', '"[red]\\u001b[2J"'))
    assert main(RUN) == 0
    assert "blocked by [red]\\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        "run shield.toml --env CliffWalking-v1 --steps 50 --json",
        "run shield.toml --env CliffWalking-v1 --policy loud:fail",
        "run shield.toml --env CliffWalking-v1 --steps 1 --policy loud:warn",
        "run shield.toml --env CliffWalking-v1 --NAME",
        "run NAME.toml --env CliffWalking-v1",
        "check shield.toml --env CliffWalking-v1 --steps 20 --policy loud:fail",
        "record NAME.npz --env CliffWalking-v1 --steps 5",
        "fit NAME.npz --kind dvae --out model",
        "audit summary NAME.jsonl",
        "audit explain NAME.jsonl",
        "audit config NAME.jsonl",
        "audit report NAME.jsonl --out NAME.html",
    ],
)
def test_no_command_passes_on_an_escape_code(capsys, command):
    name = "\x1b[2J\x9b\u202eloud"
    Path("shield.toml").write_text(CLIFF_TOML.replace('"cliff"', json.dumps(name)))
    Path("loud.py").write_text(
        f"import warnings\ndef fail(_): raise ValueError({name!r})\n"
        f"def warn(_): return warnings.warn({name!r}) or 0\n"
    )
    main([*RUN, "--audit", f"{name}.jsonl"])
    capsys.readouterr()
    main([word.replace("NAME", name) for word in command.split()])
    printed = "".join(capsys.readouterr())
    assert "[2J" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "none.toml", *RUN[2:]], "none.toml: cannot read it"),
        ([*RUN, "--env", "ClifWalking-v1"], "Did you mean: `CliffWalking`"),
        ([*RUN, "--env", "CartPole-v1"], "its grid implies observations in Discrete(48)"),
        ([*RUN, "--env", "Mine-v0"], "Write one of your own as module:id"),
        ([*RUN, "--env-arg", "slippery"], "must be KEY=VALUE"),
        ([*RUN, "--policy", "mine:rigth"], "did you mean 'right'"),
        ([*RUN, "--policy", "mine:bad"], "the policy raised ZeroDivisionError"),
        ([*RUN, "--policy", "rando"], "is not 'random', a file or module:attribute"),
        ([*RUN, "--policy", "mine.py"], "is a module; write mine:FUNCTION"),
        ([*RUN, "--policy", AGENT, "--env", "FrozenLake-v1"], "Discrete(48), but the environment"),
        ([*RUN, "--audit", "."], "cannot write the audit log"),
        ([*RUN, "--steps", "0"], "--steps"),
        (["run", "shield.toml"], "Missing option '--env'"),
        (["rnu"], "No such command"),
        (["audit", "log.jsonl"], "see shieldkit audit --help"),
    ],
)
def test_a_mistake_ends_with_one_line(capsys, arguments, message):
    assert main(arguments) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("shieldkit: error: ") and message in line


def test_the_demo_falls_only_without_its_shield(capsys):
    scene, flight, fleet = figures(capsys, "demo").values()
    assert flight["bare"]["crashes"] > 10 and flight["shielded"]["crashes"] == 0
    assert flight["shielded"]["waypoints"] > 5 and "disc" in flight["explained"]
    assert fleet["bare"]["crashes"] > 100 and fleet["shielded"]["crashes"] == 0
    assert fleet["shielded"]["deliveries"] > 100
    assert "cliff" in Path(scene["report"]).read_text()
    assert scene["bare"]["falls"] > 1000 and scene["shielded"]["falls"] == 0
    assert scene["shielded"]["mean_return"] > -25
    assert scene["shielded"]["interventions"] == len(records(scene["audit"]))
    assert "(3, 1), is a hazard" in scene["explained"]


def test_python_dash_m_is_the_command():
    with pytest.raises(SystemExit, match="2"), mock.patch("sys.argv", ["shieldkit", "rnu"]):
        runpy.run_module("shieldkit", run_name="__main__")


def test_help_lists_every_command_and_loads_nothing_heavy():
    program = """
import sys
from shieldkit.cli.main import main
main(["--help"])
print([name for name in ("torch", "numba", "matplotlib") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr == "" and result.stdout.endswith("[]\n")
    assert "...\n" not in result.stdout.partition("Commands:")[2]
    for command in ("demo", "run", "check", "plugins", "record", "fit", "train", "audit"):
        assert f"\n  {command} " in result.stdout
