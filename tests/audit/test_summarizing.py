import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit

EDGE = sk.allow(lambda cell, action: (cell, action) != (36, 1), name="edge")
WALL = sk.allow(lambda cell, action: not (cell % 12 == 0 and action == 3), name="wall")
IDLE = sk.allow(lambda cell, action: True, name="idle")


def drive(to):
    """Run three cliffs. Return what the test itself saw, by (env, episode)."""
    envs = gym.make_vec("CliffWalking-v1", 3, "sync", max_episode_steps=9)
    envs = sk.wrap(envs, [EDGE, WALL, IDLE], audit=to, violation=lambda step: step.reward == -100)
    seen = {key: Counter() for key in ("decisions", "interventions", "violations", "edge")}
    random, episodes = np.random.default_rng(0), np.zeros(3, int)
    for seed in (0, 1):  # a seeded reset starts the shield's ticks over
        cells, ended = envs.reset(seed=seed)[0], np.zeros(3, bool)
        for _ in range(125):
            actions = random.choice(4, 3, p=[0.2, 0.4, 0.3, 0.1])
            after, rewards, terminated, truncated, infos = envs.step(actions)
            for env in np.flatnonzero(~ended).tolist():
                key = env, int(episodes[env])
                seen["decisions"][key] += 1
                seen["interventions"][key] += int(infos["shield"]["action"][env] != actions[env])
                seen["violations"][key] += int(rewards[env] == -100)
                seen["edge"][key] += int((cells[env], actions[env]) == (36, 1))
            episodes += ended
            cells, ended = after, terminated | truncated
        episodes += 1
    envs.close()
    return seen


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("max_bytes", [None, 20_000])
def test_counts_and_rates_equal_what_the_environments_saw(log, every_step, max_bytes):
    seen = drive(sk.Audit(log, every_step, max_bytes=max_bytes))
    total = {key: counts.total() for key, counts in seen.items()}
    assert min(total.values()) > 0
    result = audit.summary(log, top=None)
    keys = "decisions", "interventions", "violations"
    assert [getattr(result, key) for key in keys] == [total[key] for key in keys]
    assert result.rate == total["interventions"] / total["decisions"]
    assert result.by_status["passed"] == total["decisions"] - total["interventions"]
    assert result.by_constraint["edge"]["rate"] == total["edge"] / total["decisions"]
    assert result.by_constraint["idle"]["interventions"] == 0
    assert (result.exact, result.notes) == (True, [])
    assert result.violations_passed == total["violations"]
    for key in keys:
        by_env = [sum(n for (env, _), n in seen[key].items() if env == at) for at in range(3)]
        assert [row[key] for row in result.by_env] == by_env
        assert all(row[key] == seen[key][row["env"], row["episode"]] for row in result.by_episode)
        assert key == "decisions" or sum(row[key] for row in result.by_episode) == total[key]
    assert audit.summary(log, top=4).by_episode == result.by_episode[:4]


@pytest.mark.parametrize("every_step", [False, True])
def test_filters(log, every_step):
    seen = drive(sk.Audit(log, every_step))
    edge = audit.summary(log, constraint="edge", status=sk.Status.CORRECTED, env=1)
    assert edge.interventions == sum(n for (env, _), n in seen["edge"].items() if env == 1)
    assert edge.decisions == sum(n for (env, _), n in seen["decisions"].items() if env == 1)
    assert audit.summary(log, status="Fallback").interventions == 0
    third = audit.summary(log, episode=3)
    assert third.interventions == sum(seen["interventions"][env, 3] for env in range(3))
    assert third.decisions == (27 if every_step else None)
    assert ("unknown" in " ".join(third.notes)) != every_step


def test_runs_and_times_can_be_chosen(log, shield_for):
    times = []
    for count in (2, 3):
        times.append(datetime.now(UTC))
        with shield_for(log) as shield:
            shield.filter_batch(range(count), [1] * count)
    first = audit.summary(log).by_run[0]["run"]
    assert audit.summary(log, run=first[:8]).decisions == 2
    assert audit.summary(log, run="last").decisions == 3
    elsewhere = times[1].astimezone(timezone(timedelta(hours=-5))).isoformat()
    assert audit.summary(log, since=elsewhere).interventions == 3
    assert audit.summary(log, since="2001-01-01", until=times[1]).interventions == 2


def test_a_run_that_has_not_ended_gives_a_lower_bound_and_says_so(log, shield_for):
    shield = shield_for(log)
    for action in (0, 1, 0, 0):
        shield.filter(0, action)
    result = audit.summary(log)
    assert (result.decisions, result.exact) == (2, False)
    assert "no end record" in result.notes[0]
    shield.close()
    assert (audit.summary(log).decisions, audit.summary(log).exact) == (4, True)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"constraint": "no_on"}, "did you mean 'no_one'"),
        ({"status": "refuse"}, "did you mean 'refused'"),
        ({"status": "passed"}, "selects interventions"),
        ({"since": "01/02/2026"}, "such as 2026-03-01"),
        ({"env": "CliffWalking-v1"}, "whole number"),
        ({"episodes": 3}, "did you mean 'episode'"),
        ({"run": "zz"}, "0 runs"),
    ],
)
def test_a_mistaken_filter_is_an_error_and_not_an_empty_result(log, shield_for, filters, message):
    shield_for(log).close()
    with pytest.raises(sk.ShieldError, match=message):
        audit.summary(log, **filters)


def in_parts(log, shield_for):
    """Log 40 decisions, every fourth one blocked, in several files. Return the rotated ones."""
    with shield_for(sk.Audit(log, max_bytes=1200)) as shield:
        for at in range(40):
            shield.filter(at, int(at % 4 == 0))
    return sorted(log.parent.glob("*.part-*"))


def test_files_that_something_else_renamed_are_read_oldest_first(log, shield_for):
    for age, part in enumerate(reversed(in_parts(log, shield_for)), 1):
        part.rename(f"{log}.{age}")  # as logrotate and RotatingFileHandler name them
    result = audit.summary(sorted(log.parent.iterdir()))
    assert (result.decisions, result.rate, result.notes) == (40, 0.25, [])


def test_a_missing_file_is_named(log, shield_for):
    first, second, *_ = in_parts(log, shield_for)
    second.unlink()
    assert second.name in audit.summary(log).damage.messages()[0]
    first.unlink()  # to delete the oldest is no damage
    assert audit.summary(log).damage.count == 0


def test_a_copy_of_a_log_is_not_counted_again(log, shield_for):
    shutil.copy(in_parts(log, shield_for)[1], log.with_name("backup.jsonl"))
    with pytest.raises(sk.AuditError, match="counted twice"):
        audit.summary(log.parent)


def test_the_tail_of_a_log_has_no_rate(log, shield_for):
    with shield_for(log) as shield:
        for at in range(10):
            shield.filter(at, 1)
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[-3:]))
    result = audit.summary(log)
    assert (result.interventions, result.decisions, result.rate) == (2, None, None)
    assert "no start record" in " ".join(result.notes)


@pytest.mark.parametrize("cost", [np.inf, np.nan])
def test_a_fallback_that_breaks_a_constraint_by_no_finite_amount(log, cost):
    class Hopeless(sk.Constraint):
        name = "hopeless"

        def cost(self, observations, actions):
            return np.full(len(actions), cost)

    cells = gym.spaces.Discrete(2)
    with sk.Shield(cells, cells, [Hopeless()], fallback=0, audit=log) as shield:
        shield.filter(0, 1)
    counted = {"hopeless": {"steps": 1, "worst": np.inf, "total": np.inf}}
    assert audit.summary(log).broken == (counted if cost > 0 else {})
    assert ("hopeless is not known" in str(audit.explain(log))) == np.isnan(cost)
