"""What crosses between the kernel and a component or a caller is checked, and is never shared."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.running.recall import Recall
from tests.worlds import Fuel, forbid, records, shield_of

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")

NAN = float("nan")
BOX = spaces.Box(-1, 1, (1,), np.float64)


def alone(shield, observation, action, **options):
    return shield.filter(observation, action, **options)


def in_batch(shield, observation, action, **options):
    options = {key: [value] for key, value in options.items()}
    return shield.filter_batch([observation], [action], **options)[0]


either_way = pytest.mark.parametrize("decide", [alone, in_batch])


def linear(function):
    members = {"name": "linear", "halfspaces": lambda self, observations: function(observations)}
    return type("Linear", (sk.LinearConstraint,), members)()


def offering(action):
    def project(self, problem):
        return sk.Projection([action] * len(problem))

    return type("Offering", (sk.Projector,), {"name": "offering", "project": project})()


def scoring(function):
    members = {"name": "scoring", "score": lambda self, *arguments: function(*arguments)}
    return type("Scoring", (sk.RiskScorer,), members)()


@either_way
def test_the_least_excess_over_a_bound_is_no_pass(decide):
    decision = decide(sk.Shield(BOX, BOX, []), [0], [1 + 1e-12])
    assert decision.status == sk.Status.CORRECTED and decision.action == 1


def test_the_least_cost_above_zero_is_masked():
    rule = sk.limit(lambda obs, action: action * 1e-12, at_most=0, batched=True)
    assert shield_of(rule).mask([0]).tolist() == [[True, False, False]]


def test_a_refused_row_holds_neither_its_proposal_nor_a_rejected_offer():
    for projector, why in (offering(2), "offered 2, which 'forbid'"), (None, "found no other"):
        with pytest.raises(sk.NoSafeAction, match=why) as raised:
            shield_of(forbid(0, 1, 2), projector=projector).filter_batch([0], [1])
        assert raised.value.decision.action.tolist() == [0]


@either_way
@pytest.mark.parametrize(
    ("offer", "kind", "message"),
    [
        ([np.inf], sk.NoSafeAction, "found no other"),
        ([NAN], sk.NoSafeAction, "found no other"),
        ([0, 0], sk.ComponentError, "must have shape"),
    ],
)
def test_an_offer_that_is_no_action_is_not_verified(decide, offer, kind, message):
    rule = sk.allow(lambda obs, action: bool(action[0] != 0))
    with pytest.raises(kind, match=message):
        decide(sk.Shield(BOX, BOX, [rule], offering(offer)), [0], [0.0])


@either_way
def test_scores_are_checked_and_kept(decide):
    def tampering(observations, actions, costs):
        costs["forbid"][:] = 5
        return actions + 1.0

    def reading(observations, actions, costs):
        return costs["forbid"]

    second = scoring(reading)
    second.name = "reading"
    decision = decide(shield_of(forbid(1), scorers=[scoring(tampering), second]), 0, 1)
    assert decision.scores == {"scoring": 1.0, "reading": 0.0}
    with pytest.raises(sk.ComponentError, match="'scoring' returned NaN"):
        decide(shield_of(forbid(1), scorers=[scoring(lambda o, a, c: a * NAN)]), 0, 1)


@either_way
def test_advice_that_is_not_a_number_is_a_fault(decide):
    with pytest.raises(sk.NotANumber, match="NaN in values"):
        decide(shield_of(), 0, 1, values=[0, NAN, 0])
    with pytest.raises(sk.NotANumber, match="metric is not finite"):
        decide(sk.Shield(BOX, BOX, []), [0], [0], metric=[[np.inf]])


@either_way
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "expected a pair"),
        ((np.ones((1, 2)), [0.5]), "G of shape"),
        ((np.ones((2, 1)), [0.5]), "G of shape"),
        ((np.ones((3, 1, 1)), [0.5]), "G of shape"),
    ],
)
def test_half_spaces_of_the_wrong_shape_are_not_judged(decide, result, message):
    with pytest.raises(sk.ComponentError, match=message):
        decide(sk.Shield(BOX, BOX, [linear(lambda observations: result)]), [0], [0.0])


@either_way
def test_a_linear_constraint_is_asked_once_and_gets_a_copy(decide, tmp_path):
    asked = []

    def editing(observations):
        asked.append(observations.item())
        observations[:] = 0
        return [[1.0]], [0.5]

    shield = sk.Shield(BOX, BOX, [linear(editing)], audit=tmp_path / "log.jsonl")
    decide(shield, [0.25], [1.0])
    (record,) = records(tmp_path / "log.jsonl")
    assert asked == record["observation"] == [0.25] and record["details"]


@pytest.mark.parametrize("shadow", [False, True])
def test_what_the_caller_does_to_an_action_changes_neither_outcome_nor_proposal(shadow):
    seen = []
    members = {
        "name": "watching",
        "cost": lambda self, observations, actions: np.zeros(len(actions)),
        "observe": lambda self, outcome: seen.append(outcome.action.item()),
    }
    shield = sk.Shield(BOX, BOX, [type("Watching", (sk.Constraint,), members)()], shadow=shadow)
    decision = shield.filter([0], [0.5])
    decision.action[:] = 1
    with pytest.raises(sk.InvalidInput, match="a number and a bool"):
        shield.observe([0], "none", False)
    shield.observe([0], 0, False)
    assert seen == decision.proposal.tolist() == [0.5]


def test_integers_beside_nan_reach_components_and_the_log_as_integers(tmp_path):
    class Indexing(Fuel):
        def observe(self, outcome):
            return self.state + np.arange(5)[outcome.next_observation]

    shield = shield_of(Indexing(2), actions=9, fallback=0, audit=tmp_path / "log.jsonl")
    shield.filter_batch([0, 0], [8, NAN], values=[[0, 0, 1, *[0] * 6]] * 2)
    assert repr(records(tmp_path / "log.jsonl")[0]["proposed"]) == "8"
    shield.observe([4, NAN], [0, 0], [False] * 2)
    assert shield.mask([0, 0]).sum(axis=1).tolist() == [5, 0]


def test_a_mask_allows_nothing_at_nan_or_where_no_row_is_to_blame():
    assert not shield_of(states=BOX, fallback=0).mask([NAN]).any()
    short = sk.allow(lambda obs, actions: np.ones(3, bool), batched=True)
    assert not shield_of(short, fallback=0).mask([0, 0]).any()


def test_state_is_lent_only_for_the_length_of_a_call():
    fuel = Fuel()
    shield_of(fuel).filter(0, 1)
    with pytest.raises(AttributeError, match="has no state here"):
        fuel.state  # noqa: B018


def test_least_unsafe_is_refused_where_it_could_not_list_the_actions():
    with pytest.raises(sk.ConfigError, match="'least_unsafe' lists every joint action"):
        shield_of(actions=spaces.MultiBinary(30), projector=offering(0), fallback="least_unsafe")


@pytest.mark.parametrize(
    "call",
    [
        lambda shield: shield.observe(0, 0, False),
        lambda shield: shield.mask(0),
        lambda shield: shield.override(0, 1),
        lambda shield: shield._gate.swap(shield._gate.blueprint),
        lambda shield: Recall(gate := shield._gate, gate.blueprint, gate.blueprint.hard).catch_up(),
        sk.Shield.reset,
        sk.Shield.close,
    ],
)
def test_no_call_comes_between_a_decision_and_its_commit(call):
    deciding, may_finish = threading.Event(), threading.Event()

    class Slow(Fuel):
        def commit(self, observations, actions):
            if not deciding.is_set():
                deciding.set()
                assert may_finish.wait(60)
            return super().commit(observations, actions)

    shield = shield_of(Slow())
    with ThreadPoolExecutor(2) as pool:
        pool.submit(shield.filter, 0, 1)
        assert deciding.wait(60)
        rival = pool.submit(call, shield)
        try:
            with pytest.raises(TimeoutError):
                rival.result(timeout=0.1)
        finally:
            may_finish.set()


def test_what_a_fallback_broke_is_judged_as_it_was_released():
    rule = sk.limit(lambda obs, action: action[0] + 2, at_most=0, name="never")
    shield = sk.Shield(BOX, BOX, [rule], fallback=[0.5])
    single, batch = shield.filter([0], [0.0]), shield.filter_batch([[0]], [[0.0]])
    single.action[:] = batch.action[:] = 1
    assert single.broken == batch[0].broken == {"never": 2.5}
