import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import shieldkit as sk
from shieldkit_plugins import LagrangianArgmax, Margin
from tests.worlds import cliff_hazard, forbid, records, shield_of


def costing(costs, name="cost"):
    return sk.limit(lambda obs, action: costs[action], at_most=0, name=name)


@pytest.mark.parametrize("projector", ["masking", "lagrangian_argmax"])
def test_values_come_before_scorers_and_scorers_before_the_draw(projector, tmp_path):
    log = tmp_path / "log.jsonl"
    shield = shield_of(
        costing([-1, -3, 2, -2]), actions=4, projector=projector, scorers=[Margin()], audit=log
    )
    assert shield.filter(0, 2).action == 1
    assert shield.filter(0, 2, values=[5, 0, 9, 1]).action == 0
    assert shield.filter_batch([0, 0], [2, 3]).action.tolist() == [1, 3]
    assert [record["scores"]["margin"] for record in records(log)] == [-3, -1, -3]


def test_logits_of_minus_infinity_still_leave_a_safe_action():
    assert shield_of(forbid(0, 1)).filter(0, 0, values=[1, -np.inf, -np.inf]).action == 2


def test_nan_in_the_values_is_named():
    with pytest.raises(sk.NotANumber, match="NaN in values"):
        shield_of(forbid(0)).filter(0, 0, values=[1, np.nan, 0])


def test_the_margin_ignores_yes_no_rules():
    shield = shield_of(cliff_hazard(), forbid(3), states=48, actions=4, scorers=["margin"])
    assert {shield.filter(30, 2).action for _ in range(20)} == {0}


def test_the_multiplier_is_the_price_of_safety():
    # Action 0 is worth 6 more than the best safe one and violates by 2; action 1, 4 more by 1.
    rules = costing([2, 1, -1, 0], "near"), costing([0, 0, 0, 5], "idle")
    decision = shield_of(*rules, actions=4, projector=LagrangianArgmax()).filter(
        0, 0, values=[7, 5, 1, 0]
    )
    assert (decision.action, decision.multipliers) == (2, {"near": 4.0, "idle": 0.0})


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    costs=arrays(float, (2, 5), elements=st.integers(-3, 3).map(float)),
    values=st.permutations([0.0, 1.0, 3.0, 4.0, 9.0]).map(np.array),
)
def test_the_multipliers_are_the_least_that_make_the_argmax_safe(costs, values):
    costs[:, 0], costs[0, 1] = -1, 1
    rules = costing(costs[0], "a"), costing(costs[1], "b")
    shield = shield_of(*rules, actions=5, projector=LagrangianArgmax())
    decision = shield.filter(0, 1, values=values)
    penalty = np.array(list(decision.multipliers.values())) @ np.maximum(costs, 0)
    safe = (costs <= 0).all(axis=0)
    assert decision.action == np.where(safe, values, -1).argmax()
    assert (values - 1.001 * penalty).argmax() == decision.action
    assert not penalty.any() or not safe[(values - 0.999 * penalty).argmax()]


@pytest.mark.parametrize(("multiplier", "action"), [(0, 1), (0.1, 1), (1, 2), (1e9, 2)])
def test_fixed_multipliers_trade_value_for_margin_among_safe_actions(multiplier, action):
    shield = shield_of(costing([0.01, -1, -4]), projector=LagrangianArgmax(multiplier))
    assert shield.filter(0, 0, values=[100, 2, 0]).action == action


def test_a_misspelt_constraint_is_named():
    for options in ({"projector": LagrangianArgmax({"cots": 1})}, {"scorers": [Margin(["cots"])]}):
        with pytest.raises(sk.ConfigError, match="did you mean 'cost'"):
            shield_of(costing([0, 0, 0]), **options)


def test_a_constraint_may_bring_its_projector():
    class Brings(sk.Constraint):
        name = "brings"

        def cost(self, observations, actions):
            return actions - 1.0

        def projector(self):
            return LagrangianArgmax()

    assert shield_of(Brings()).filter(0, 2).multipliers == {"brings": 1.0}
    assert shield_of(Brings(), projector="masking").filter(0, 2).multipliers == {}
