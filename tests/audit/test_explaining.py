from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit import audit

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-format-1.jsonl"


def test_every_constraint_is_listed_with_its_cost(log):
    speed = sk.limit(lambda o, a: a[0], at_most=0.5, name="speed")
    turn = sk.limit(lambda o, a: a[1], at_most=0.25, name="turn")
    box = spaces.Box(-1, 1, (2,), np.float64)
    sk.Shield(box, box, [speed, turn], audit=log).filter([0.125, 0], [0.75, -0.5])
    words = " ".join(str(audit.explain(log)).split())
    assert "At observation [0.125, 0] the policy proposed [0.75, -0.5]." in words
    assert "executed [0.5, -0.5] instead" in words
    assert "speed 0.25 blocks turn -0.75 allows" in words
    assert "multipliers" in words


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "the shield raised and nothing was executed"),
        ({"fallback": 2}, "executed the fallback, 2"),
        ({"shadow": True}, "A live shield would have verified no action"),
    ],
)
def test_faults_give_their_cause(log, shield_for, options, expected):
    shield = shield_for(log, **options)
    try:
        shield.filter(float("nan"), 0)
    except sk.NotANumber:
        assert not options
    words = str(audit.explain(log))
    assert expected in words
    assert "The cause: NaN in the observation" in words


def test_a_decision_is_found_by_line_or_by_place():
    second = audit.explain(FIXTURE, episode=1)
    assert (second.record["event"], second.record["episode"]) == ("intervention", 1)
    assert audit.explain(FIXTURE, line=second.line) == second
    assert audit.explain(FIXTURE, env=0, episode=1, step=second.record["step"]) == second
    with pytest.raises(sk.AuditError, match="no decision with episode 9"):
        audit.explain(FIXTURE, episode=9)


def test_a_pass_is_explained_with_the_violation_and_the_model_error_that_followed(records):
    events = [record["event"] for record in records(FIXTURE)]
    explained = audit.explain(FIXTURE, line=events.index("violation") + 1)
    assert explained.record["event"] == "step"
    assert "Every constraint allowed it" in str(explained)
    assert "action 2 led from 25 to 36, with reward -100" in str(explained)
    assert "contradicted the model of 'edge': it fell" in str(explained)


def test_a_violation_is_explained_though_its_pass_was_not_logged(log, shield_for):
    shield = shield_for(log)
    shield.filter(0, 1)
    shield.filter(0, 0)
    shield.report_violation({"sensor": "bumper"})
    assert audit.explain(log).aftermath == []
    assert "No intervention is logged" in str(audit.explain(log, step=1))
    with pytest.raises(sk.AuditError, match="passes were not logged"):
        audit.explain(log, step=2)


def test_a_violation_is_not_put_down_to_a_pass_if_its_decision_is_in_another_file(log, shield_for):
    shield = shield_for(sk.Audit(log, max_bytes=1))
    shield.filter(0, 1)
    shield.report_violation({})
    assert "in an earlier file" in str(audit.explain(log, line=2))
    assert "blocked it" in str(audit.explain(log))
    alone = log.rename(log.with_name("alone.jsonl"))
    assert (audit.summary(alone).violations, audit.summary(alone).violations_passed) == (1, 0)
