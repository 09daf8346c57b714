from pathlib import Path

import jsonschema
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit
from shieldkit.cli.main import main
from tests.running.plant import fates, inputs, load, rest, shield, starts

FIXTURE = Path(__file__).parents[1] / "fixtures/audit-format-2-updates.jsonl"
HOT = np.array([8.0])


def slow():
    return sk.allow(lambda heat, speed: speed < 2, name="slow")


@pytest.fixture
def log(tmp_path):
    """Two runs share it. One is updated three times and overridden once, and the other never."""
    path, steps = tmp_path / "audit.jsonl", inputs(160)
    options = sk.Audit(path, every_step=True, max_bytes=40_000)
    changes = {
        40: {"parameters": {"cap": 4}},
        80: {"constraints": [sk.soft(load()), rest(), starts("most")], "parameters": {"most": 3}},
        120: {"constraints": [rest(1), slow()]},
    }
    with shield(load(), audit=options) as changed, shield(load(), audit=options) as other:
        for at, step in enumerate(steps):
            if at in changes:
                changed.update(**changes[at])
            (changed.override if at == 100 else changed.filter)(*step)
            other.filter(*step)
    return path


def test_the_records_fit_the_schema_and_are_counted(log):
    validator = jsonschema.Draft202012Validator(audit.schema())
    for record in audit.Log(log):
        if record["event"] not in ("step", "intervention"):
            validator.validate(record)
    summary = audit.summary(log)
    assert (summary.decisions, summary.overrides, summary.updates) == (319, 1, 3)
    assert {row["decisions"] for row in summary.by_episode} == {159, 160}
    assert len(summary.files) > 2 and audit.verify(log)
    # The last file tells by itself what was in force.
    (last := audit.Log(log)).keep_to(log)
    assert list(last) and "slow" in last.constraints


def test_explain_quotes_what_was_in_force(tmp_path):
    with shield(load(), audit=(log := tmp_path / "a.jsonl")) as guarded:
        for cap in (7, 6, 5):
            guarded.filter(HOT, 2)
            guarded.update(parameters={"cap": cap})
        guarded.update([sk.rule("speed < 1", name="load")])
        guarded.filter(HOT, 2)
        guarded.override(HOT, 1)
    first, second, _, changed, taken = (str(audit.explain(log, step=at)) for at in range(5))
    assert "when the run began" in first and "The parameters: cap=9 kW" in first
    assert "The parameters: cap=7 kW\nThe last update: cap from 9.0 to 7.0" in second
    assert "holds = speed < 1" in changed and "The last update: changed load" in changed
    assert "someone else executed (speed=1)" in taken


def test_replay_makes_each_update_in_its_own_run(log):
    result = audit.replay(log, [load()], later=[slow()])
    assert (result.replayed, result.changed, result.updates, result.complete) == (319, 0, 3, True)
    unknown = audit.replay(log, [load()])
    ((why, count),) = unknown.skipped.items()
    assert (count, unknown.changed) == (40, 0) and "'slow' is no rule in words" in why
    fixed = audit.replay(log, [load()], updates=False, top=None)
    assert fixed.newly_allowed and min(change.step for change in fixed.changes) >= 40
    pinned = audit.replay(log, [load()], later=[slow()], parameters={"cap": 9}, top=None)
    assert pinned.changed and {40 <= change.step < 120 for change in pinned.changes} == {True}


def test_a_timing_rule_is_not_replayed_on_a_history_with_holes(tmp_path):
    with shield(load(), audit=(log := tmp_path / "a.jsonl")) as guarded:
        fates(guarded, [(HOT, 2), (HOT, 0), (HOT, 0)])
        guarded.update([rest(9)])
        fates(guarded, [(HOT, 1)])
    result = audit.replay(log, [load()])
    assert (result.replayed, result.changed, sum(result.skipped.values())) == (1, 0, 1)


def test_the_commands_follow_a_config_that_was_updated(tmp_path, capsys):
    import gymnasium as gym

    text = (Path(__file__).parents[2] / "examples/battery.toml").read_text()
    (config := tmp_path / "a.toml").write_text(text)
    (edited := tmp_path / "b.toml").write_text(text.replace("cap = 80", "cap = 50"))
    options = sk.Audit(log := tmp_path / "a.jsonl", every_step=True)
    with sk.wrap(gym.make("shieldkit/Battery-v0"), config, audit=options) as env:
        env.reset(seed=0)
        for at in range(40):
            env.step([20.0 if at % 8 < 4 else -20.0])
            if at == 10:
                env.shield.update(edited)
    replay = ["audit", "replay", str(log), "--config", str(config), "--check"]
    assert (main(replay), main([*replay, "--no-updates"])) == (0, 1)
    assert main(["audit", "summary", str(log)]) == 0
    assert "updates" in capsys.readouterr().out


def test_a_log_with_updates_still_opens(tmp_path):
    summary = audit.summary(FIXTURE)
    assert (summary.late, summary.overrides, summary.updates) == (2, 1, 2)
    assert (summary.decisions, summary.chain, summary.damage.count) == (7, "intact", 0)
    result = audit.replay(FIXTURE, [load()])
    assert (result.replayed, result.changed, result.updates) == (6, 0, 2)
    assert "cap from 9.0 to 4.0" in audit.report(FIXTURE, tmp_path / "r.html").read_text()
