"""A constraint whose model is contradicted stops vouching for that environment."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit
from shieldkit_plugins import Reachability
from tests.worlds import records, shield_of

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")


class Counting(sk.Constraint):
    """Its model says that the observation counts up."""

    name = "counting"

    def __init__(self, covered=False, learns=True):
        self.covered, self.learns, self.seen = covered, learns, []

    def cost(self, observations, actions):
        return np.zeros(len(actions))

    def observe(self, outcome):
        self.seen += outcome.next_observation.tolist()
        for row in np.flatnonzero(outcome.next_observation != outcome.observation + 1):
            outcome.report("it did not count up", row, covered=self.covered)


def test_no_fall_follows_a_verified_action_once_the_table_is_seen_to_be_wrong():
    def fell(state, action, reached, reward):
        return reward == -100

    dry = gym.make("CliffWalking-v1").unwrapped.P
    env = sk.wrap(
        gym.make("CliffWalking-v1", is_slippery=True), [Reachability(dry, fell)], fallback=3
    )
    env.action_space.seed(0)
    for episode in range(20):
        env.reset(seed=episode)
        errors = env.shield.stats.model_errors
        for _ in range(50):
            known = env.shield.stats.model_errors > errors
            status = env.step(env.action_space.sample())[-1]["shield"]["status"]
            assert (status == sk.Status.FALLBACK) == known
        assert known


def test_only_the_contradicted_environment_stops_and_only_until_its_reset(tmp_path):
    shield = shield_of(Counting(), audit=tmp_path / "log.jsonl")
    shield.filter_batch([0, 0], [0, 0])
    shield.observe([1, 3], [0, 0], [False, False])
    assert shield.filter(1, 0, row=0).status == sk.Status.PASSED
    for call in (lambda: shield.filter(3, 0, row=1), lambda: shield.mask(3, rows=[1])):
        with pytest.raises(sk.WrongModel, match="'counting' has a wrong model.*did not count up"):
            call()
    (refusal,) = records(tmp_path / "log.jsonl")
    assert [reason["constraint"] for reason in refusal["reasons"]] == ["counting"]
    shield.reset([1])
    assert shield.filter(0, 0, row=1).status == sk.Status.PASSED


def test_a_covered_error_is_counted_and_logged_and_the_shield_goes_on(tmp_path):
    shield = shield_of(Counting(covered=True), audit=tmp_path / "log.jsonl")
    shield.filter(0, 0)
    with pytest.warns(sk.ShieldWarning, match="has covered the error"):
        shield.observe(3, 0, False)
    assert shield.filter(3, 0).status == sk.Status.PASSED
    assert [record["covered"] for record in records(tmp_path / "log.jsonl", "model_error")] == [
        True
    ]


def test_the_doubt_stands_even_if_the_warning_raises():
    shield = shield_of(Counting())
    shield.filter(0, 0)
    with warnings.catch_warnings(action="error"), pytest.raises(sk.ShieldWarning):
        shield.observe(3, 0, False)
    with pytest.raises(sk.WrongModel):
        shield.filter(3, 0)


@pytest.mark.parametrize(
    ("learns", "seen"), [(True, [1, 3, 2] * 2), (False, [1, 3, 2, 1, 3, 2, 3])]
)
def test_an_outcome_is_spared_only_if_it_was_let_pass_by_one_that_does_not_learn(learns, seen):
    constraint = Counting(covered=True, learns=learns)
    shield = shield_of(constraint)
    shield.filter_batch([0, 0, 1], [0, 0, 0])
    shield.observe([1, 3, 2], [0] * 3, [False] * 3)
    for _ in range(1 if learns else 2):
        for before, after in (0, 1), (0, 3), (1, 2):
            shield.filter(before, 0)
            shield.observe(after, 0, False)
    assert constraint.seen == seen
    assert shield.stats.model_errors == seen.count(3)


@pytest.mark.parametrize("every_step", [False, True])
def test_a_replay_under_the_same_constraints_changes_nothing(every_step, tmp_path):
    log = tmp_path / "log.jsonl"
    with shield_of(Counting(), fallback=2, audit=sk.Audit(log, every_step=every_step)) as shield:
        for _ in range(2):
            shield.reset()
            for before, after in (0, 1), (1, 3), (3, 4), (4, 4):
                shield.filter(before, 0)
                shield.observe(after, 0, False)
    assert shield.stats.by_status["fallback"] == 4
    result = audit.replay(log, [Counting()], fallback=2)
    assert not result.changed
    assert sum(result.skipped.values()) == (0 if every_step else 4)
