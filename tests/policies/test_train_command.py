import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from shieldkit.cli.main import main
from shieldkit.envs.grid import CliffEnv
from shieldkit_policies import curves, load_agent

SHIELD = str(Path(__file__).parents[2] / "examples" / "cliff.toml")
CLIFF = ["--env", "shieldkit/Cliff-v0", "--out", "run"]
SAFE = ["train", "safe-q", *CLIFF, "--shield", SHIELD, "--set", "learning_rate=0.5"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_plot(monkeypatch):
    """Gives the histories of each plot, in place of drawing it: most of a short run's time."""
    plots = []
    monkeypatch.setattr(curves, "draw_curves", lambda *arguments: plots.append(arguments[2]))
    return plots


def figures(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def metrics(seed=0):
    lines = Path(f"run/seed-{seed}/metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_train_and_then_run_the_agent(capsys):
    result = figures(capsys, *SAFE, "--episodes", "120", "--seed", "3", "--seed", "4")
    assert [(run["seed"], run["violations"]) for run in result["runs"]] == [(3, 0), (4, 0)]
    assert [record["episode"] for record in metrics(4)] == list(range(120))
    assert sum(record["length"] for record in metrics(4)) == result["runs"][1]["steps"]
    assert Path(result["curve"]).read_bytes().startswith(b"\x89PNG")
    agent = result["runs"][0]["agent"]
    ran = figures(capsys, "run", SHIELD, *CLIFF[:2], "--policy", agent, "--steps", "130")
    assert (ran["mean_return"], ran["interventions"]) == (-13, 0)


def test_a_config_file_with_options_over_it(capsys, no_plot):
    Path("plans").mkdir()
    Path("plans/train.toml").write_text(
        'learner = "DQN"\nenv = "CartPole-v1"\nsteps = 10_000\nout = "../run"\nnum_envs = 2\n'
        "[settings]\nhidden = [8]\nwarmup = 1\nmax_gradient_norm = inf\n"
        "[env_args]\nmax_episode_steps = 5\n"
    )
    arguments = "--config", "plans/train.toml", "--steps", "40", "--set", "warmup=20"
    assert figures(capsys, "train", *arguments)["runs"][0]["violations"] is None
    agent = load_agent("run/seed-0/agent.safetensors")
    assert (agent.steps, agent.settings.hidden, agent.settings.warmup) == (40, (8,), 20)
    assert agent.settings.max_gradient_norm is None
    assert {(record["length"], record["violations"]) for record in metrics()} == {(5, None)}


def test_the_curve_keeps_the_seeds_of_earlier_commands(capsys, no_plot):
    figures(capsys, *SAFE, "--episodes", "2", "--seed", "10")
    with Path("run/seed-10/metrics.jsonl").open("a") as file:
        file.write('{"format": 1, "se')  # as while another process trains that seed
    figures(capsys, *SAFE, "--episodes", "3", "--seed", "2")
    assert list(no_plot[1]) == ["seed 2", "seed 10"]
    assert no_plot[1]["seed 10"] == load_agent("run/seed-10/checkpoint.safetensors").episodes


def test_a_run_that_cannot_take_a_step_leaves_the_folder_free(capsys, no_plot):
    Path("tight.toml").write_text(Path(SHIELD).read_text().replace("distance = 1", "distance = 9"))
    assert main(["train", "q", *CLIFF, "--shield", "tight.toml", "--steps", "9"]) == 1
    assert "no safe action" in capsys.readouterr().err.lower() and not Path("run").exists()


def test_a_shields_penalty_is_left_out(capsys, no_plot):
    Path("tight.toml").write_text(
        "penalty = 7\nfallback = 0\n"
        + Path(SHIELD).read_text().replace("distance = 1", "distance = 9")
    )
    limits = "--episodes", "1", "--env-arg", "max_episode_steps=2"
    (run,) = figures(capsys, "train", "q", *CLIFF, "--shield", "tight.toml", *limits)["runs"]
    assert (run["mean_return"], run["intervention_rate"]) == (-2, 1)


class Interrupted(CliffEnv):
    """Calls `trouble` at its 500th step."""

    trouble, count = None, 0

    def step(self, action):
        self.count += 1
        if self.count == 500 and Interrupted.trouble is not None:
            Interrupted.trouble()
        return super().step(action)


@pytest.fixture
def troubled(monkeypatch, no_plot):
    spec = gym.envs.registration.EnvSpec("Interrupted-v0", Interrupted, max_episode_steps=20)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return ["train", "q", "--env", spec.id, "--out", "run", "--checkpoint-every", "200"]


def test_a_crashed_run_resumes_from_its_checkpoint(troubled, monkeypatch, capsys):
    monkeypatch.setattr(Interrupted, "trouble", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main([*troubled, "--steps", "800"])
    before = metrics()
    assert before[-1]["step"] > 400 == load_agent("run/seed-0/checkpoint.safetensors").steps
    assert figures(capsys, *troubled, "--steps", "800", "--resume")["runs"][0]["steps"] == 800
    assert metrics()[:20] == before[:20]
    assert [record["step"] for record in metrics()] == list(range(20, 801, 20))
    done = metrics()
    figures(capsys, *troubled, "--steps", "800", "--resume")
    assert metrics() == done


def test_ctrl_c_checkpoints_and_stops(troubled, monkeypatch, capsys):
    monkeypatch.setattr(Interrupted, "trouble", lambda: signal.raise_signal(signal.SIGINT))
    usual = signal.getsignal(signal.SIGINT)
    assert main([*troubled[:-2], "--steps", "10000000", "--seed", "0", "--seed", "1"]) == 1
    assert "add --resume" in capsys.readouterr().err and not Path("run/seed-1").exists()
    assert len(load_agent("run/seed-0/checkpoint.safetensors").episodes) == len(metrics()) >= 25
    assert signal.getsignal(signal.SIGINT) is usual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["q", *CLIFF, "--shield", SHIELD], "add --resume"),
        (["q", *CLIFF, "--resume"], "shielded = True"),
        (["q", *CLIFF, "--resume", "--shield", SHIELD, "--set", "epsilon=1"], "settings = {}"),
        (["sarsa", *CLIFF, "--resume"], "learner = q"),
        (["sarsa", *CLIFF, "--seed", "1"], "learner = q"),
    ],
)
def test_an_earlier_run_is_never_overwritten(arguments, message, capsys, no_plot):
    assert main(["train", "q", *CLIFF, "--shield", SHIELD, "--steps", "50"]) == 0
    files = {path: path.read_bytes() for path in Path("run/seed-0").iterdir()}
    assert main(["train", *arguments, "--steps", "100"]) == 1
    assert message in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in Path("run/seed-0").iterdir()}


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["dqm", *CLIFF, "--steps", "1"], "", "did you mean 'dqn'"),
        (["q", *CLIFF], "", "give steps or episodes"),
        (["q", "--steps", "1"], "", "give --env"),
        (["q", *CLIFF], "step = 1", "did you mean 'steps'"),
        (["q", *CLIFF], "steps = 1\nformat = 2", "format"),
        (["q", *CLIFF], "steps = 1\n[settings]\nseed = 1", "above the first [table]"),
        (["q", *CLIFF], "steps = 1\n[env_args]\nshield = 's.toml'", "above the first [table]"),
        (["q", *CLIFF, "--set", "epsilon"], "steps = 1", "--set must be KEY=VALUE"),
        (["q", *CLIFF, "--set", "epsilon=2"], "steps = 1", "epsilon"),
        (["q", *CLIFF, "--log", "log.npz"], "steps = 1", "only safe-q"),
        (["q", *CLIFF], "steps = 1\nlearning_rate = 0.5", "belongs in [settings]"),
        (["q", *CLIFF], "steps = 1\nseeds = 5", "valid list"),
        (["q", *CLIFF, "--steps", "1"], "[[constraints]]", "give it as --shield"),
        (["q", *CLIFF, "--set", "epsilon_start=0.5"], "steps = 1", "needs epsilon_steps"),
        (["safe-q", *CLIFF], "steps = 1", "--shield"),
        (["q", "--env", "Nowhere-v0", "--out", "run"], "steps = 1", "Nowhere"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(arguments, config, message, capsys):
    Path("train.toml").write_text(config)
    assert main(["train", *arguments, "--config", "train.toml"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("run").exists()


def test_help_and_tables_load_no_torch():
    program = (
        "import sys; from shieldkit.cli.main import main; main(['train', '--help'])\n"
        "from shieldkit_policies import SafeQLearning, Sarsa\n"
        "sys.exit(str({'torch', 'numba', 'matplotlib'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.strip() == "set()"
