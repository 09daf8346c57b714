"""The graphs that rollouts and export use give what the constraints themselves do."""

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.constraint import Context
from shieldkit.kernel.blueprint import read_constraint
from shieldkit.spaces import action_set, observation_set
from shieldkit.step_graphs import step_graphs
from shieldkit.tracing.upkeep import Untraceable
from shieldkit_plugins import ActionRate, Halfspaces

PLANE = spaces.Box(-5, 5, (2,), np.float64)


def bound(constraint):
    context = Context(observation_set(PLANE), action_set(PLANE))
    return read_constraint(constraint.bind(context), context)


def rows(observations):
    return np.stack([observations, observations**2], axis=1), np.sin(observations)


@pytest.mark.parametrize(
    ("constraint", "defines"),
    [
        (Halfspaces([[1, 0.3], [0, -1]], [0.7, np.inf]), True),
        (Halfspaces(rows, static=True), True),
        (Halfspaces(rows), False),
        (sk.allow(lambda o, a: o[0] < a[0] or a[1] > 1, static=True), True),
        (sk.allow(lambda o, a: o[:, 0] < a[:, 0], batched=True), False),
        (sk.limit(lambda o, a: o * a, at_most=1, static=True), True),
        (sk.limit(lambda o, a: o * a, at_most=1), False),
    ],
)
def test_costs_are_the_constraints_own(constraint, defines):
    observations, actions = np.random.default_rng(0).uniform(-5, 5, (2, 50, 2))
    graphs = step_graphs(record := bound(constraint))
    found = graphs.costs.costs(observations, np.zeros((1, 0)), actions)
    expected = np.reshape(record.source.cost(observations, actions), (50, -1))
    np.testing.assert_allclose(found, expected, atol=1e-13)
    assert (graphs.defines, graphs.following) == (defines, None)


def test_a_rate_limit_is_the_same_to_the_last_bit():
    record = bound(ActionRate([0.1, np.inf]))
    states, actions = np.random.default_rng(0).uniform(-5, 5, (2, 500, 2))
    states[:5] = np.nan
    graphs = step_graphs(record)
    expected = record.form.call(states, record.source.cost, actions, actions)
    assert np.array_equal(graphs.costs.costs(actions, states, actions), expected)
    assert np.array_equal(graphs.following.costs(actions, states, actions), actions)
    assert graphs.costs.linear.all()


def test_a_subclass_that_changes_the_definition_inherits_no_graphs():
    class Lazy(ActionRate):
        def commit(self, observations, actions):
            return actions / 2

    with pytest.raises(Untraceable, match="no graph"):
        step_graphs(bound(Lazy(1)))
    with pytest.raises(Untraceable, match="trace=False"):
        step_graphs(bound(Halfspaces(rows, trace=False)))
