"""Each row of the table "When things go wrong", singly and in a batch."""

import logging
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from tests.worlds import Fuel, forbid, records, shield_of

NAN = float("nan")


class Crashing(sk.Projector, sk.RiskScorer):
    name = "crashing"

    def project(self, problem):
        raise KeyError("lost")

    def score(self, observations, actions, costs):
        raise KeyError("lost")


def alone(shield, observation, action):
    return shield.filter(observation, action)


def in_batch(shield, observation, action):
    return shield.filter_batch([observation], [action])[0]


either_way = pytest.mark.parametrize("decide", [alone, in_batch])
nan_cost = sk.limit(lambda obs, action: NAN, at_most=0, name="sensor")
raising = sk.allow(lambda obs, action: {}["lost"], name="broken")

FAULTS = {
    "no safe action": ([forbid(0, 1, 2)], {}, (0, 1), sk.NoSafeAction, "'forbid'"),
    "NaN proposal": ([], {}, (0, NAN), sk.NotANumber, "NaN in the proposal"),
    "infinite proposal": ([], {}, (0, np.inf), sk.NotANumber, "infinite value in the proposal"),
    "NaN observation": ([], {}, (NAN, 1), sk.NotANumber, "NaN in the observation"),
    "NaN cost": ([nan_cost], {}, (0, 1), sk.NotANumber, "'sensor' gave a cost of NaN"),
    "constraint": ([raising], {}, (0, 1), sk.ComponentError, "constraint 'broken' raised KeyError"),
    "projector": (
        [forbid(1)],
        {"projector": Crashing()},
        (0, 1),
        sk.ComponentError,
        "projector 'crashing' raised KeyError",
    ),
    "scorer": (
        [forbid(1)],
        {"scorers": [Crashing()]},
        (0, 1),
        sk.ComponentError,
        "scorer 'crashing' raised KeyError",
    ),
}
each_fault = pytest.mark.parametrize(
    ("constraints", "options", "inputs", "kind", "message"), FAULTS.values(), ids=FAULTS
)


@either_way
@each_fault
def test_without_a_fallback_it_raises_and_logs(
    decide, constraints, options, inputs, kind, message, tmp_path
):
    shield = shield_of(*constraints, audit=tmp_path / "log.jsonl", **options)
    with pytest.raises(kind, match=message) as raised:
        decide(shield, *inputs)
    assert isinstance(raised.value.__cause__, KeyError) == (kind is sk.ComponentError)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    (record,) = records(tmp_path / "log.jsonl")
    assert (record["status"], record["executed"]) == ("refused", None)
    assert shield.stats.by_status[sk.Status.REFUSED] == 1


@either_way
@each_fault
@pytest.mark.parametrize("fallback", [2, lambda obs: 2], ids=["action", "callable"])
def test_a_fallback_is_released_and_logged(
    decide, constraints, options, inputs, kind, message, fallback, tmp_path, recwarn
):
    shield = shield_of(*constraints, fallback=fallback, audit=tmp_path / "log.jsonl", **options)
    for _ in range(3):
        decision = decide(shield, *inputs)
        assert (decision.action, decision.status) == (2, sk.Status.FALLBACK)
        assert isinstance(decision.error, kind)
    assert len(recwarn) == (kind is sk.ComponentError)
    assert [record["status"] for record in records(tmp_path / "log.jsonl")] == ["fallback"] * 3


@either_way
@each_fault
@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
def test_shadow_mode_never_raises(decide, constraints, options, inputs, kind, message):
    decision = decide(shield_of(*constraints, shadow=True, **options), *inputs)
    assert decision.status == sk.Status.REFUSED and decision.would_execute is None
    np.testing.assert_equal(decision.action, inputs[1])


@either_way
@pytest.mark.parametrize("options", [{}, {"fallback": 0}, {"shadow": True}])
@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (0, 3, r"must be in Discrete\(3\); received 3"),
        (0, -1, "received -1"),
        (0, 1.5, "received 1.5"),
        (0, 1.0, "integer type"),
        (0, "left", "must be numbers; received .*left"),
        (0, None, "must be numbers"),
        (0, [1, 2], "must have shape .*; received shape"),
        (0, 10**30, "must be numbers"),
        (5, 0, r"observation must be in Discrete\(5\); received 5"),
        (-1, 0, "received -1"),
        ([1, 2], 0, "observation must have shape"),
    ],
)
def test_a_callers_bug_always_raises(decide, options, observation, action, message):
    with pytest.raises(sk.InvalidInput, match=message):
        decide(shield_of(forbid(1, static=True), **options), observation, action)


def test_nan_is_found_deep_in_an_observation():
    space = spaces.Dict({"arm": spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (40,))])})
    shield = shield_of(states=space, fallback=2)
    joints = np.zeros((2, 40))
    joints[1, 39] = NAN
    joints[0, :2] = np.inf, -np.inf  # a range sensor may well read infinity
    assert shield.filter({"arm": (0, joints[0])}, 0).status == sk.Status.PASSED
    assert shield.filter({"arm": (0, joints[1])}, 0).status == sk.Status.FALLBACK
    assert shield.filter_batch({"arm": ([0, 1], joints)}, [0, 0]).action.tolist() == [0, 2]


def test_each_row_has_its_own_status():
    def cost(obs, action):
        return [action - 1, 1.0, NAN, None, action - 1][obs] + 0

    shield = shield_of(sk.limit(cost, at_most=0, name="mixed"), fallback=2)
    with pytest.warns(sk.ShieldWarning, match="'mixed' raised TypeError"):
        decisions = shield.filter_batch([0, 1, 2, 3, NAN, 4, 4], [0, 0, 0, 0, 0, 2, NAN])
    assert decisions.status.tolist() == [0, 2, 2, 2, 2, 1, 2]
    assert decisions.action[5] in (0, 1)
    assert np.delete(decisions.action, 5).tolist() == [0, 2, 2, 2, 2, 2]


def test_a_failure_that_no_row_explains_spoils_them_all():
    rule = sk.allow(lambda obs, actions: np.ones(1, bool), batched=True, name="short")
    with pytest.raises(sk.ComponentError, match=r"'short' returned shape \(1,\) for a batch of 2"):
        shield_of(rule).filter_batch([0, 0], [0, 0])


def test_a_refused_batch_commits_nothing(tmp_path):
    log = tmp_path / "log.jsonl"
    shield = shield_of(Fuel(2), sk.allow(lambda obs, action: obs != 4), audit=log)
    with pytest.raises(sk.NoSafeAction, match="row 1"):
        shield.filter_batch([0, 4], [2, 2])
    assert shield.filter_batch([0, 0], [2, 2]).status.tolist() == [0, 0]
    assert [record["env"] for record in records(log)] == [1]


def test_a_failure_leaves_no_trace_on_the_next_decision():
    shield = shield_of(sk.allow(lambda obs, action: obs != 4 and action == 2))
    for _ in range(2):
        with pytest.raises(sk.NoSafeAction):
            shield.filter(4, 0)
    assert shield.filter(0, 0).action == 2


@pytest.mark.parametrize("fallback", [3, NAN, [0, 1], "least-unsafe"])
def test_an_unusable_fallback_is_refused_when_it_is_declared(fallback):
    with pytest.raises(sk.ConfigError, match="fallback"):
        shield_of(fallback=fallback)


@either_way
@pytest.mark.parametrize("fallback", [lambda obs: 3, lambda obs: NAN, lambda obs: 1 / 0])
def test_a_fallback_function_is_checked_too(decide, fallback):
    with pytest.raises(sk.NoSafeAction, match="and the fallback failed"):
        decide(shield_of(forbid(0, 1, 2), fallback=fallback), 0, 0)


@either_way
def test_least_unsafe_gives_way_by_rank(decide):
    first = sk.limit(lambda obs, action: [1, 3, NAN, 9][action], at_most=0, name="first")
    second = sk.limit(lambda obs, action: [5, 4, 1, 1][action], at_most=0, name="second")
    decision = decide(shield_of(first, second, actions=4, fallback="least_unsafe"), 0, 3)
    assert (decision.action, decision.status) == (0, sk.Status.FALLBACK)
    assert decision.broken == {"first": 1, "second": 5}
    with pytest.raises(sk.NotANumber, match="no cost is a number"):
        decide(shield_of(nan_cost, fallback="least_unsafe"), 0, 0)


def test_a_mask_allows_nothing_where_it_cannot_know():
    rule = sk.limit(lambda obs, action: 1 // obs * [0, NAN, 1][action], at_most=0, name="odd")
    assert shield_of(rule).mask(1).tolist() == [True, False, False]
    with pytest.raises(sk.ComponentError, match="'odd'"):
        shield_of(rule).mask(0)
    with pytest.warns(sk.ShieldWarning):
        masks = shield_of(rule, fallback=0).mask([0, 1, NAN])
    assert masks.tolist() == [[False] * 3, [True, False, False], [False] * 3]


def failing_logger():
    """Return a logger, and the handler whose `broken` makes it fail."""

    class Handler(logging.Handler):
        broken = False

        def emit(self, record):
            if self.broken:
                raise OSError("No space left on device")

    logger, handler = logging.Logger("failing"), Handler()
    logger.addHandler(handler)
    return logger, handler


@either_way
def test_an_action_that_cannot_be_logged_is_not_released(decide):
    logger, handler = failing_logger()
    shield = shield_of(Fuel(2), forbid(0, 1), fallback=0, audit=logger)
    handler.broken = True
    with pytest.raises(sk.AuditError, match="No space left") as raised:
        decide(shield, 0, 1)
    assert np.ravel(raised.value.decision.action).tolist() == [2]
    assert shield.mask(0).tolist() == [False, False, True]  # no fuel was burnt


def test_in_shadow_mode_a_failed_write_warns_at_once_and_raises_at_close():
    logger, handler = failing_logger()
    shield = shield_of(forbid(1), shadow=True, audit=logger)
    handler.broken = True
    with pytest.warns(sk.ShieldWarning, match="No space left"):
        assert shield.filter(0, 1).action == 1
    with pytest.raises(sk.AuditError):
        shield.close()


def test_a_rule_that_fails_only_once_is_not_given_a_second_try():
    answers = iter([None, True])
    shield = shield_of(sk.allow(lambda obs, action: next(answers), name="flaky"))
    with pytest.raises(sk.ComponentError, match="'flaky' returned None"):
        shield.filter(0, 0)
    assert shield.filter(0, 0).status == sk.Status.PASSED
