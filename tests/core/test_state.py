import numpy as np
import pytest

import shieldkit as sk
from tests.worlds import Fuel, records, shield_of


def fuel_left(shield, size=None):
    return (shield.mask(0 if size is None else [0] * size).sum(axis=-1) - 1).tolist()


def test_the_executed_action_is_committed_once():
    shield = shield_of(Fuel(5), actions=10)
    shield.filter(0, 9, values=[0, 0, 1, 0, 0, 0, 0, 0, 0, 9])
    assert fuel_left(shield) == 3


def test_each_environment_has_its_own_state():
    shield = shield_of(Fuel(5), actions=10)
    shield.filter_batch([0, 0, 0], [1, 2, 3])
    shield.observe([0, 0, 0], [0, 0, 4], [False] * 3)
    assert fuel_left(shield, 3) == [4, 3, 6]
    shield.filter_batch([0, 0], [1, 3], rows=[2, 0])
    assert fuel_left(shield, 3) == [1, 3, 5]
    shield.reset([0])
    assert fuel_left(shield, 3) == [5, 3, 5]
    shield.reset(np.array([False, True, False]))
    assert fuel_left(shield, 3) == [5, 5, 5]


def test_the_batch_size_is_fixed_until_a_reset():
    shield = shield_of(Fuel())
    shield.filter_batch([0, 0], [0, 0])
    for call in (lambda: shield.filter(0, 0), lambda: shield.filter_batch([0] * 3, [0] * 3)):
        with pytest.raises(sk.InvalidInput, match="'fuel' keeps state for 2"):
            call()
    shield.reset()
    assert shield.filter(0, 0).status == sk.Status.PASSED


@pytest.mark.parametrize("rows", [[0, 0], [-1, 0], [0.5, 1], [0, 2**40]])
def test_rows_must_name_distinct_environments(rows):
    with pytest.raises(sk.InvalidInput, match="rows must be distinct integers"):
        shield_of(Fuel()).filter_batch([0, 0], [0, 0], rows=rows)


def test_two_shields_share_a_constraint_but_not_its_state():
    fuel = Fuel(5)
    first, second = shield_of(fuel, actions=10), shield_of(fuel, actions=10)
    first.filter(0, 4)
    assert (fuel_left(first), fuel_left(second)) == (1, 5)


def test_a_change_to_a_stateful_constraint_reaches_its_shield():
    class Capped(Fuel):
        cap = 9

        def cost(self, observations, actions):
            return actions - np.minimum(self.state, self.cap)

    fuel = Capped(5)
    shield = shield_of(fuel, actions=10)
    fuel.cap = 1
    assert fuel_left(shield) == 1


def test_outcomes_go_to_the_environment_that_is_named():
    shield = shield_of(Fuel(2), actions=10)
    for row in (0, 1):
        shield.filter(0, 0, row=row)
    with pytest.raises(sk.InvalidInput, match="pick one with row="):
        shield.observe(0, 3, False)
    shield.observe(0, 3, False, row=0)
    shield.observe(0, 5, False)
    assert fuel_left(shield, 2) == [5, 7]


@pytest.mark.parametrize("method", ["commit", "observe"])
def test_one_rows_lost_state_spares_the_others(method):
    def picky(self, *arguments):
        assert (self.state < 9).all()
        return getattr(Fuel, method)(self, *arguments)

    shield = shield_of(type("Picky", (Fuel,), {method: picky})(5), actions=10, fallback=0)
    shield.filter_batch([0] * 3, [0] * 3)
    shield.observe([0] * 3, [0, 4, 0], [False] * 3)

    def step():
        shield.filter_batch([0] * 3, [1, 0, 2])
        shield.observe([0] * 3, [0] * 3, [False] * 3)

    with pytest.warns(sk.ShieldWarning):
        step()
    assert fuel_left(shield, 3) == [4, -1, 3]


def test_state_follows_the_fallback_and_the_shadowed_proposal():
    never = sk.allow(lambda obs, action: obs == 0)
    falling = shield_of(Fuel(5), never, actions=10, fallback=2)
    falling.filter(1, 0)
    shadow = shield_of(Fuel(5), never, actions=10, shadow=True)
    shadow.filter_batch([1], [4])
    assert (fuel_left(falling), fuel_left(shadow)) == (3, 1)


def test_an_explanation_uses_the_state_of_its_own_time():
    class Explained(Fuel):
        def explain(self, observation, action):
            return f"{self.state[0]:g} left"

    shield = shield_of(Explained(3), actions=10)
    decisions = shield.filter_batch([0], [9], values=[[0, 0, 1, *[0] * 7]])
    decision = shield.filter(0, 9, values=[0, 1, *[0] * 8])
    assert (decisions[0].details, decision.details) == ({"fuel": "3 left"}, {"fuel": "1 left"})


@pytest.mark.parametrize("method", ["commit", "observe"])
@pytest.mark.parametrize("batched", [False, True])
def test_lost_state_verifies_nothing_until_a_reset(method, batched):
    failures = [KeyError("once")]

    def flaky(self, *arguments):
        if failures:
            raise failures.pop()

    shield = shield_of(type("Flaky", (Fuel,), {method: flaky})(), fallback=0)

    def step():
        if batched:
            status = shield.filter_batch([0], [1]).status[0]
            shield.observe([0], [0], [False])
        else:
            status = shield.filter(0, 1).status
            shield.observe(0, 0, False)
        return status

    with pytest.warns(sk.ShieldWarning, match="'fuel' raised KeyError"):
        step()
    assert step() == sk.Status.FALLBACK and not shield.mask(0).any()
    shield.reset()
    assert step() == sk.Status.PASSED


def test_a_wrong_model_is_counted_logged_and_warned_of_once(tmp_path):
    class Model(sk.Constraint):
        name = "model"

        def cost(self, observations, actions):
            return np.zeros(len(actions))

        def observe(self, outcome):
            for row in np.flatnonzero(outcome.next_observation != outcome.observation + 1):
                outcome.report("it did not count up", row)

    shield = shield_of(Model(), audit=tmp_path / "log.jsonl")
    shield.filter_batch([0, 0, 0], [0, 0, 0], rows=[4, 5, 6])
    with pytest.warns(sk.ShieldWarning, match="'model' has a wrong model") as caught:
        shield.observe([1, 3, 3], [0, 0, 0], [False] * 3)
    assert (shield.stats.model_errors, len(caught)) == (2, 1)
    assert [record["env"] for record in records(tmp_path / "log.jsonl", "model_error")] == [5, 6]
