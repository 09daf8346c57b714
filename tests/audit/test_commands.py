import json
import shutil
from pathlib import Path

import pytest

from shieldkit import audit
from shieldkit.cli.main import main

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-format-1.jsonl"
CLIFF = """
audit = "audit.jsonl"
[[constraints]]
type = "manhattan_hazard"
name = "cliff\\u001b[2J"
hazards = [[3, 1]]
grid = { shape = [4, 12], moves = [[-1, 0], [0, 1], [1, 0], [0, -1]] }
"""
REPLAY = "replay audit.jsonl --config new.toml"


@pytest.fixture
def run(tmp_path, log, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURE, log)
    Path("new.toml").write_text(CLIFF)

    def run(line, status=0):
        assert main(["audit", *line.split()]) == status
        return capsys.readouterr()

    return run


def test_summary(run):
    words = " ".join(run("summary audit.jsonl").out.split())
    assert "decisions 5 interventions 2 40%" in words
    assert "violations 1 1 after a proposal that passed model errors 1" in words
    printed = json.loads(run("summary audit.jsonl --episode 1 --json").out)
    assert printed == audit.summary("audit.jsonl", episode=1).as_dict()


def test_explain(run):
    assert run("explain . --episode 1").out == f"{audit.explain('.', episode=1)}\n"
    assert json.loads(run("explain audit.jsonl --line 2 --json").out)["record"]["proposed"] == 1


def test_replay(run, log):
    words = " ".join(run(REPLAY).out.split())
    assert r"newly blocked 1 cliff\x1b[2J 1" in words
    assert "real violations 1 1 at a step" in words
    assert json.loads(run(f"{REPLAY} --json --check", status=1).out)["changed"] == 1
    assert log.read_bytes() == FIXTURE.read_bytes()


def test_a_log_alone_is_enough_to_try_a_looser_rule(run, log):
    log.unlink()
    Path("harm.py").write_text("fell = lambda step: step.reward == -100")
    cliff = CLIFF.replace("[[3, 1]]", "[[3, 2]]")  # two cells from where a fall leads
    Path("new.toml").write_text(f'violation = "harm:fell"{cliff}min_distance = 2\n')
    assert main(["run", "new.toml", "--env", "CliffWalking-v1", "--steps", "200"]) == 0
    Path("harm.py").unlink()
    assert "min_distance = 2" in run("explain audit.jsonl").out
    Path("new.toml").write_text(text := run("config audit.jsonl").out)
    assert json.loads(run(f"{REPLAY} --json").out)["changed"] == 0
    Path("new.toml").write_text(text.replace("min_distance = 2", "min_distance = 1"))
    assert json.loads(run(f"{REPLAY} --json").out)["newly_allowed"] > 0


def test_report_and_schema(run):
    assert "page.html" in run("report audit.jsonl --out out/page.html").out
    assert Path("out/page.html").read_text("utf-8").startswith("<!doctype html>")
    assert json.loads(run("schema").out) == audit.schema()


def test_damage_goes_to_stderr_and_leaves_the_json_whole(run, log):
    log.write_bytes(b"torn\n" + log.read_bytes())
    out, err = run("summary audit.jsonl --json")
    assert err == "shieldkit: warning: audit.jsonl line 1: not a whole JSON record\n"
    assert json.loads(out)["interventions"] == 2


@pytest.mark.parametrize("line", ["summary .", "explain .", "summary . --json", REPLAY])
def test_terminal_escapes_in_a_name_stay_text(run, log, line):
    log.write_text(log.read_text().replace("edge", r"\u001b]0;x\u0007\u009b[red]"))
    Path("new.toml").write_text("constraints = []")
    out = run(line).out
    assert "[red]" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "line", ["summary none.jsonl", "summary new.toml", "explain . --line 99", "report . --x 5"]
)
def test_a_mistake_ends_with_one_line(run, line):
    out, err = run(line, status=1)
    assert (out, err.count("\n"), err[:17]) == ("", 1, "shieldkit: error:")
