import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from tests.worlds import records, shield_of


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("bounds", "allowed"),
    [
        ({"at_most": 2}, [0, 1, 2]),
        ({"at_least": 2}, [2, 3, 4]),
        ({"at_least": 1, "at_most": 3}, [1, 2, 3]),
        ({"equals": 2}, [2]),
        ({"equals": 2, "tolerance": 1}, [1, 2, 3]),
        ({"at_most": np.nextafter(2, 0)}, [0, 1]),
    ],
)
def test_limits(bounds, allowed, batched):
    rule = sk.limit(lambda obs, action: action, batched=batched, **bounds)
    shield = shield_of(rule, actions=5)
    assert np.flatnonzero(shield.mask(0)).tolist() == allowed
    assert [a for a in range(5) if shield.filter(0, a).status == sk.Status.PASSED] == allowed


def test_an_equality_forgives_rounding_only():
    rule = sk.limit(lambda obs, action: 0.1 * 3 + 1e-9 * action, equals=0.3)
    assert shield_of(rule).mask(0).tolist() == [True, False, False]


def test_an_equality_is_not_loosened_by_a_jump_or_by_large_integers():
    box = spaces.Box(-1, 1, (2,))
    jump = sk.limit(lambda obs, action: action[0] + (1e4 if action[1] > 0 else 0), equals=0)
    assert shield_of(jump, actions=box, fallback=[0, 0]).filter(0, [0.9, 0.0]).action[0] < 1e-6
    count = sk.limit(lambda obs, action: 10**7 + action, equals=10**7)
    assert shield_of(count, states=box).mask(np.zeros(2, np.float32)).tolist() == [1, 0, 0]


def test_a_limit_may_return_any_number_of_values():
    shield = shield_of(sk.limit(lambda obs, action: np.full(obs, action), at_least=1))
    assert shield.mask([0, 1, 3]).tolist() == [[1, 1, 1], [0, 1, 1], [0, 1, 1]]
    assert shield.filter(0, 0).status == sk.Status.PASSED


def test_an_infinite_bound_is_off():
    rule = sk.limit(lambda obs, action: [np.inf, action], at_most=[np.inf, 1])
    assert shield_of(rule).mask(0).tolist() == [True, True, False]


def test_a_scalar_box_is_judged_alike_singly_and_in_a_batch(tmp_path):
    scalar, edge = spaces.Box(-1, 1, ()), np.float32(0.7)
    shield = shield_of(sk.allow(lambda obs, action: obs < 0.7 or action != 1), states=scalar)
    assert shield.filter(edge, 1).status == shield.filter_batch(edge[None], [1]).status[0] == 1
    rule = sk.limit(lambda obs, action: action, at_most=0.5)
    shield = shield_of(rule, actions=scalar, fallback=0, audit=tmp_path / "log.jsonl")
    assert shield.filter_batch([0, 0], [np.nan, 1.0]).action.tolist() == [0, 0.5]
    assert [record["executed"] for record in records(tmp_path / "log.jsonl")] == [0, 0.5]


def test_a_vector_has_a_bound_for_each_value():
    rule = sk.limit(lambda obs, action: [action, -action], at_most=[3, -2], name="band")
    shield = shield_of(rule, actions=6)
    assert np.flatnonzero(shield.mask(0)).tolist() == [2, 3]
    assert shield.filter(0, 5).reasons == (("band", 2.0),)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("make", "result", "message"),
    [
        (sk.allow, None, "rule 'speed' returned None; sk.allow needs True"),
        (sk.allow, 1, "rule 'speed' returned 1; sk.allow needs True"),
        (sk.allow, 0.5, "rule 'speed' returned 0.5"),
        (sk.allow, "yes", "rule 'speed' returned 'yes'"),
        (sk.allow, [[True, False]], "rule 'speed' returned 2 answers"),
        (sk.limit, None, "rule 'speed' returned None; sk.limit needs a number"),
        (sk.limit, np.ma.masked, "rule 'speed' returned"),
        (sk.limit, True, "rule 'speed' returned True; .* use sk.allow"),
        (sk.limit, [[1, 2, 3]], "rule 'speed' returned 3 values .* its bound has 2"),
    ],
)
def test_a_wrong_result_names_the_rule(make, result, message, batched):
    options = {"at_most": [0, 0]} if make is sk.limit else {}
    rule = make(lambda obs, action: result, name="speed", batched=batched, **options)
    with pytest.raises(sk.ComponentError, match=message):
        shield_of(rule).filter(0, 0)


@pytest.mark.parametrize(
    "bounds",
    [
        {},
        {"at_most": 1, "equals": 1},
        {"at_most": 1, "tolerance": 0.1},
        {"at_least": 2, "at_most": 1},
        {"at_most": float("nan")},
        {"at_most": "1"},
        {"equals": 1, "tolerance": -1},
    ],
)
def test_bounds_that_make_no_sense_are_refused(bounds):
    with pytest.raises(sk.ConfigError, match="'speed'"):
        sk.limit(lambda obs, action: action, name="speed", **bounds)


def test_a_rule_sees_values_that_change():
    closed = {1}
    shield = shield_of(sk.allow(lambda obs, action: action not in closed))
    assert shield.filter(0, 2).status == sk.Status.PASSED
    closed.add(2)
    assert shield.filter(0, 2).action == 0
    assert shield.filter_batch([0], [2]).action.tolist() == [0]


def test_a_static_rule_is_asked_only_while_the_shield_is_built():
    calls = []
    shield = shield_of(sk.allow(lambda obs, action: calls.append(1) or action != 1, static=True))
    assert shield.filter_batch([0, 1], [1, 2]).status.tolist() == [1, 0]
    assert shield.filter(3, 1).status == sk.Status.CORRECTED
    assert len(calls) == 5 * 3


def test_a_static_rule_may_fail_where_the_environment_never_goes():
    shield = shield_of(sk.allow(lambda obs, action: action < [1, 2][obs], static=True))
    assert shield.filter(0, 2).action == 0
    with pytest.raises(sk.ComponentError, match="IndexError"):
        shield.filter(4, 0)


@pytest.mark.parametrize("batched", [False, True])
def test_a_rule_that_edits_its_arguments_changes_nothing(batched, tmp_path):
    def vandal(obs, action):
        obs["x"][...], action[...] = 9, 0
        return np.ones(action.shape[:-1], bool)

    honest = sk.allow(lambda obs, action: action[0] != obs["x"][0], name="honest")
    shield = shield_of(
        sk.allow(vandal, batched=batched),
        honest,
        states=spaces.Dict({"x": spaces.Box(0, 9, (1,))}),
        actions=spaces.MultiDiscrete([2]),
        audit=tmp_path / "log.jsonl",
    )
    observation, proposal = {"x": np.ones(1)}, np.array([1])
    decision = shield.filter(observation, proposal)
    assert (decision.proposal.tolist(), decision.action.tolist()) == ([1], [0])
    assert shield.filter_batch({"x": [[0.0]]}, [[0]]).action.tolist() == [[1]]
    assert observation["x"] == 1 and proposal == 1
    logged = [(r["observation"], r["proposed"]) for r in records(tmp_path / "log.jsonl")]
    assert logged == [({"x": [1.0]}, [1]), ({"x": [0.0]}, [0])]


def test_a_subclass_does_not_inherit_a_shortcut_past_its_own_cost():
    class Lax(sk.Constraint):
        name = "lax"

        def cost(self, observations, actions):
            return np.zeros(len(actions))

        def cost_one(self, observation, action):
            return 0.0

    class Strict(Lax):
        def cost(self, observations, actions):
            return actions

    assert shield_of(Strict()).filter(0, 2).action == 0
