import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from examples.learned_ball import flee, follow
from shieldkit.cli.main import main
from shieldkit.rollout import rollout

FIT = ["--cost", "examples.learned_ball:walls", "--out", "ball.safetensors", "--miss-rate", "0.01"]
COLUMNS = ["--observation", "x, y,gx,gy", "--action", "vx,vy", "--episode", "run"]
CONFIG = """
[[constraints]]
type = "learned_linear"
model = "ball.safetensors"
cost = "examples.learned_ball:walls"
"""


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    log = sk.record(gym.make("shieldkit/Ball-v0"), follow, 300, explore=0.5)
    log.save("log.npz")
    table = np.column_stack([log.episodes, log.observations, log.actions])
    np.savetxt("log.csv", table, delimiter=",", header="run,x,y,gx,gy,vx,vy", comments="")


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (["log.csv", *COLUMNS], 298),
        (["log.npz", "log.csv", *COLUMNS, "--env", "shieldkit/Ball-v0"], 598),
    ],
)
def test_a_fitted_file_guards_the_ball_from_a_config(source, steps, capsys):
    assert main(["fit", *source, *FIT, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["steps"], len(report["signals"])) == (steps, 4)
    Path("shield.toml").write_text(CONFIG)
    env = sk.wrap(gym.make("shieldkit/Ball-v0"), "shield.toml")
    reached = [abs(step.next_observation[:2]).max() for step in rollout(env, flee, 50, seed=0)]
    assert 0.99 < max(reached) <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["log.csv", *FIT], "--observation and --action"),
        (["log.npz", "--out", "m", "--kind", "learned_linear"], "needs --cost"),
        (["log.npz"], "with --out, or give --dry-run"),
        (["log.npz", *FIT, "--kind", "learned"], "did you mean 'learned_linear'"),
        (["log.npz", *FIT, "--out", "log.npz", "--force"], "is one of the logs"),
        (["log.npz", *FIT, "--out=~/log.npz", "--force"], "is one of the logs"),
        (["log.npz", *FIT, "--env", "CartPole-v1"], "log.npz: actions must have shape"),
        (["log.npz", *FIT, "--out", "log.csv"], "--force"),
        (["log.npz", *FIT, "--miss-rate", "0.001"], "log more steps"),
        (["absent.npz", *FIT], "absent.npz: cannot read it"),
    ],
)
def test_a_mistake_ends_with_one_line_and_no_file(arguments, message, capsys):
    assert main(["fit", *arguments]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "log.npz"]
