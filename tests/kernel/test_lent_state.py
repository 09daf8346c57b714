"""However a constraint is written, it sees its own environment's state, or is told why not."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.testing import CheckFailed, check_constraint
from shieldkit_plugins import ActionRate
from tests.worlds import records, shield_of


class Budget(sk.Constraint):
    name = "budget"

    def initial_state(self):
        return 3

    def cost(self, observations, actions):
        return actions - self.state

    def commit(self, observations, actions):
        return self.state - actions


class InPlace(Budget):
    def commit(self, observations, actions):
        self.state -= actions


class Assigning(Budget):
    def commit(self, observations, actions):
        self.state = self.state - actions


@dataclass(frozen=True)
class Frozen(Budget):
    name: str = "frozen"


class ByRow(sk.RowConstraint):
    name = "by row"
    initial_state, commit = Budget.initial_state, Budget.commit

    def row_cost(self, observation, action):
        return action - self.state[0]


class Holder(sk.Constraint):
    name = "holder"

    def __init__(self, held):
        self.held = held

    def initial_state(self):
        return self.held.initial_state()

    def cost(self, observations, actions):
        return 2 * self.held.cost(observations, actions)

    def commit(self, observations, actions):
        return self.held.commit(observations, actions)


PLAIN = [Budget(), InPlace(), Assigning(), Frozen(), ByRow()]


@pytest.mark.parametrize("budget", [*PLAIN, *map(Holder, PLAIN), Holder(Holder(Assigning()))])
def test_a_budget_runs_out(budget):
    shield = shield_of(budget, actions=2)
    assert [shield.filter(0, 1).action for _ in range(5)] == [1, 1, 1, 0, 0]
    shield.reset()
    spent = sum(shield.filter_batch([0, 0], [1, step % 2]).action for step in range(5))
    assert spent.tolist() == [3, 2]
    assert pickle.loads(pickle.dumps(shield)).mask([0, 0]).sum(axis=1).tolist() == [1, 2]
    check_constraint(budget, spaces.Discrete(1), spaces.Discrete(2))


@pytest.mark.parametrize("own_state", [None, 100])
def test_a_holder_that_does_not_pass_the_state_on_is_told_so(own_state):
    forgetful = type("Forgetful", (Holder,), {"initial_state": lambda self: own_state})
    with pytest.raises(sk.ComponentError, match="must pass on its `initial_state`"):
        shield_of(forgetful(Budget())).filter(0, 1)


def test_a_holder_may_give_each_held_constraint_a_part_of_its_state():
    class Both(sk.Constraint):
        name = "both"
        held = Budget(), Budget()

        def initial_state(self):
            return 3, 2

        def each(self, method, observations, actions):
            for column, budget in enumerate(self.held):
                budget.state = self.state[:, column]
            return np.stack([getattr(b, method)(observations, actions) for b in self.held], axis=1)

        def cost(self, observations, actions):
            return self.each("cost", observations, actions)

        def commit(self, observations, actions):
            return self.each("commit", observations, actions)

    shield = shield_of(Both(), actions=2)
    assert [shield.filter(0, 1).action for _ in range(4)] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"initial_state": None}, "has `commit` but no `initial_state`"),
        ({"commit": None}, "no `commit` to advance it"),
        ({"state": 3}, "hides the shield's"),
        ({"initial_state": lambda self: "full"}, "must give numbers"),
    ],
)
def test_state_that_could_never_advance_is_refused_when_the_shield_is_built(members, message):
    members = {key: value for key, value in (vars(Budget) | members).items() if value is not None}
    with pytest.raises(sk.ConfigError, match=message):
        shield_of(type("Slip", (sk.Constraint,), members)())


@pytest.mark.parametrize("state", ["2", [1, 2, 3], np.ma.masked_all(1), {"left": 2}])
def test_a_state_that_does_not_fit_is_not_stored(state):
    shield = shield_of(type("Odd", (Budget,), {"commit": lambda *_: state})(), actions=5)
    with pytest.raises(sk.ComponentError, match="constraint 'budget' raised"):
        shield.filter(0, 1)
    assert shield.mask(0).sum() == 4


def test_check_constraint_notices_a_state_that_never_moves():
    def commit(self, observations, actions):
        self.left = self.state - actions

    with pytest.raises(CheckFailed, match="state of constraint 'budget' is unchanged"):
        check_constraint(type("Slip", (Budget,), {"commit": commit})(), *[spaces.Discrete(5)] * 2)


@pytest.mark.parametrize("shields", [1, 4])
def test_threads_may_share_a_shield_or_a_constraint(shields, tmp_path):
    box, rate, steps = spaces.Box(-1, 1, (1,), np.float64), ActionRate(0.01, 0), 300
    made = [sk.Shield(box, box, [rate], audit=tmp_path / f"{n}.jsonl") for n in range(shields)]

    def drive(row):
        shield, target = made[row % shields], [(-1) ** row * (1 - row / 10)]
        return [shield.filter([0], target, row=row).action.item() for _ in range(steps)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            executed = np.array(list(pool.map(drive, range(4))))
    finally:
        sys.setswitchinterval(interval)
    assert np.abs(np.diff(executed, prepend=0)).max() <= 0.01
    assert executed[:, -1].tolist() == [1, -0.9, 0.8, -0.7]
    logged = [r for n in range(shields) for r in records(tmp_path / f"{n}.jsonl")]
    assert len({(record["env"], record["decision"]) for record in logged}) == len(logged)
    assert sum(shield.stats.interventions for shield in made) == len(logged)


def test_a_call_waits_for_the_one_that_is_being_decided():
    class Slow(Budget):
        def commit(self, observations, actions):
            if not rivals:
                rivals.append(pool.submit(shield.filter, 0, 3, values=[0, 1, 2, 3]))
                with pytest.raises(TimeoutError):
                    rivals[0].result(timeout=0.2)
            return self.state - actions

    shield, rivals = shield_of(Slow(), actions=4), []
    with ThreadPoolExecutor(1) as pool:
        assert shield.filter(0, 2).action + rivals[0].result().action == 3


def test_a_held_constraint_does_not_take_a_state_that_only_looks_like_its_own():
    class Counting(Holder):
        def initial_state(self):
            return 3

        def commit(self, observations, actions):
            return self.state + 1

    with pytest.raises(sk.ComponentError, match="must pass on its `initial_state`"):
        shield_of(Counting(Budget())).filter(0, 1)


def test_a_holder_must_pass_on_the_commit_of_the_state_that_it_passes_on():
    members = {name: vars(Holder)[name] for name in ("name", "__init__", "initial_state", "cost")}
    with pytest.raises(sk.ConfigError, match="must pass on `commit`"):
        shield_of(type("Partial", (sk.Constraint,), members)(Budget()))


def test_one_rows_state_is_not_given_to_all_rows():
    def commit(self, observations, actions):
        return self.state[0] - actions[0]

    with pytest.raises(sk.ComponentError, match=r"must have shape \(2,\), not \(\)"):
        shield_of(type("ForOneRow", (Budget,), {"commit": commit})()).filter_batch([0, 0], [0, 1])


def test_a_subclass_of_a_built_in_may_change_its_own_attributes_only():
    class Counted(ActionRate):
        calls = 0

        def halfspaces(self, observations):
            self.calls += 1
            return super().halfspaces(observations)

    box = spaces.Box(-1, 1, (1,))
    shield = sk.Shield(box, box, [Counted(0.25, 0)])
    assert [shield.filter([0], [1]).action.item() for _ in range(2)] == [0.25, 0.5]
    with pytest.raises(AttributeError, match="read-only"):
        shield.constraints[0].max_change = 1


def test_a_stateful_class_that_is_pickled_by_value_reaches_a_worker():
    class Once(sk.Constraint):
        name = "once"

        def initial_state(self):
            return 0

        def cost(self, observations, actions):
            return self.state + actions - 1

        def commit(self, observations, actions):
            return self.state + actions

    shield = sk.Shield(spaces.Discrete(1), spaces.Discrete(2), [Once()])
    assert shield.filter(0, 1).action == 1
    assert pickle.loads(pickle.dumps(shield)).filter(0, 1).action == 0
