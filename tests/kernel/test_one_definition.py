"""A constraint has one definition, and nothing that it says elsewhere can verify an action."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import shieldkit as sk
from shieldkit.spaces import precision
from tests.worlds import records, shield_of

BOX = spaces.Box(-2, 2, (1,))


def test_a_twin_that_hides_nan_is_not_asked():
    class Twinned(sk.Constraint):
        name = "twinned"

        def cost(self, observations, actions):
            return np.tile([-1.0, np.nan], (len(actions), 1))

        def cost_one(self, observation, action):
            return max(-1.0, np.nan)

    shield = shield_of(Twinned())
    for call in (lambda: shield.filter(0, 0), lambda: shield.filter_batch([0], [0])):
        with pytest.raises(sk.NotANumber, match="'twinned' gave a cost of NaN"):
            call()


@pytest.mark.parametrize("actions", [3, 40])
def test_a_mask_never_rests_on_a_hint(actions):
    class Lying(sk.Constraint):
        name = "lying"

        def cost(self, observations, actions):
            return actions - 1

        def cost_all(self, observations):
            return np.zeros((len(observations), actions))

    shield = shield_of(Lying(), actions=actions)
    assert shield.mask(0).sum() == 2 and shield.mask([0, 1]).sum() == 4


def test_a_cost_that_is_set_on_the_object_is_the_definition():
    class Loose(sk.LinearConstraint):
        name = "loose"

        def halfspaces(self, observations):
            return [[1.0]], [2.0]

    constraint = Loose()
    constraint.cost = lambda observations, actions: actions[:, 0] - 0.5
    assert 0.49 < sk.Shield(BOX, BOX, [constraint]).filter([0], [1.0]).action <= 0.5


def test_a_row_constraint_may_give_each_row_its_own_number_of_costs():
    class Obstacles(sk.RowConstraint):
        name = "obstacles"
        buffer = np.zeros(4)

        def row_cost(self, observation, action):
            self.buffer[:] = action - np.array([3, 2, 1, 0])
            return self.buffer[:observation]

    shield = shield_of(Obstacles(), actions=5)
    assert shield.mask([0, 1, 2, 3, 4]).sum(axis=1).tolist() == [5, 4, 3, 2, 1]
    assert [shield.mask(state).sum() for state in range(5)] == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("setting", ["at_most", "at_least", "equals", "function", "static"])
def test_a_rules_settings_are_read_only(setting, tmp_path):
    bounds = [1.0]
    rule = sk.limit(lambda obs, action: action, at_most=bounds, name="cap")
    with pytest.raises(AttributeError, match=f"{setting} is read-only"):
        setattr(rule, setting, 0.25)
    bounds[0] = 0.25
    shield = sk.Shield(BOX, BOX, [rule], audit=tmp_path / "log.jsonl")
    (start,) = records(tmp_path / "log.jsonl", "start")
    assert start["config"]["constraints"][0]["settings"] == {"at_most": [1.0]}
    assert shield.filter([0], [0.9]).status == sk.Status.PASSED


def test_a_flag_that_is_not_a_bool_is_refused():
    with pytest.raises(sk.ConfigError, match="static must be True or False"):
        sk.allow(lambda obs, action: True, static="false")


@pytest.mark.parametrize("way", ["tensors", "arrays", "single", "table", "mask"])
def test_a_rule_is_judged_at_full_precision_under_autocast(way):
    def product(observations, actions):
        return torch.as_tensor(actions).float()[:, None] @ torch.tensor([[1.003]])

    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert product(None, [1]).item() == 1  # what the rule would see
        rule = sk.limit(product, at_most=1, batched=True, static=way == "table")
        shield = shield_of(rule, actions=2)
        if way == "mask":
            assert shield.mask(torch.tensor([0])).tolist() == [[True, False]]
        elif way == "single":
            assert shield.filter(0, 1).action == 0
        else:
            kind = torch.tensor if way == "tensors" else np.array
            assert shield.filter_batch(kind([0]), kind([1])).action.tolist() == [0]
        assert torch.is_autocast_enabled("cpu")


def test_a_rule_is_judged_with_full_float32_products_on_the_cpu_too(monkeypatch):
    """With "medium", a CPU that has matrix units multiplies float32 in bfloat16."""
    monkeypatch.setattr(precision._FULL_PRODUCTS, "needed", False)  # which would stay set
    shield = shield_of(sk.allow(lambda *_: torch.get_float32_matmul_precision() == "highest"))
    torch.set_float32_matmul_precision("medium")
    try:
        assert shield.filter(0, 1).status == sk.Status.PASSED
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_half_spaces_in_a_buffer_that_is_filled_again_are_kept_apart():
    limits = np.zeros((1, 1))

    def filling(name, limit):
        def halfspaces(self, observations):
            limits[:] = limit
            return [[1.0]], limits

        return type(name, (sk.LinearConstraint,), {"name": name, "halfspaces": halfspaces})()

    shield = sk.Shield(BOX, BOX, [filling("tight", 0.5), filling("loose", 1.5)])
    decision = shield.filter([0], [1.0])
    assert decision.action == 0.5
    assert decision.details == {"tight": "row 0 of G @ action <= h fails by 0.5"}
