import pickle

import casadi as ca
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import shieldkit as sk
from shieldkit.graphs import Graph, exact, is_nan, link, symbols, where
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.testing import CheckFailed, check_constraint


def graph_of(costs, sizes=(1, 0, 2), valid=lambda *_: 1.0):
    with exact():
        inputs = symbols(*sizes)
        return Graph(inputs, costs(*inputs), valid(*inputs))


def rows(*values):
    return np.array([values], float)


def test_no_nan_is_hidden_even_after_pickling():
    graph = graph_of(lambda o, _, a: [0 * o, o - o, ca.fmax(o, -1), ca.fmin(-1, o), a[0]])
    for each in (graph, pickle.loads(pickle.dumps(graph))):
        costs = each.costs(rows(np.nan), NO_EXTRA, rows(3, 4))
        np.testing.assert_array_equal(costs, [[np.nan] * 4 + [3]])
    compared = graph_of(lambda o, _, a: [o > 5], valid=lambda o, *_: ca.logic_not(is_nan(o)))
    costs = compared.costs(np.array([[np.nan], [1], [6]]), NO_EXTRA, rows(0, 0))
    np.testing.assert_array_equal(costs, [[np.nan], [0], [1]])


def test_linked_graphs_give_costs_and_then_gradients():
    first = graph_of(lambda o, e, a: [e * a[0] * a[1], o], (1, 1, 2))
    second = graph_of(lambda o, e, a: [a[1] * e[1] + e[0]], (1, 2, 2))
    outputs = link([first, second], slopes=True)(rows(7), rows(2, 3, 4), rows(5, 6))
    assert outputs.tolist() == [[60, 7, 27, 12, 10, 0, 0, 0, 4]]
    with pytest.raises(ValueError, match="sizes"):
        first.costs(rows(7, 7), rows(2), rows(5, 6))


def test_steps_are_not_linear_and_kinks_are_split():
    graph = graph_of(
        lambda o, _, a: [
            ca.sin(o) * a[0] - a[1] / o,
            ca.floor(a[0]),
            a[0] * a[1],
            where(o > 0, 2 * ca.fabs(a[0] - o) - 1, -1),
            1 - ca.fmin(a[0], a[1]),
        ]
    )
    assert graph.linear.tolist() == [True, False, False, False, False]
    assert graph.with_fixed([True, False]).linear.tolist() == [True, True, True, True, False]
    smooth, origins = graph.smooth
    assert origins.tolist() == [0, 1, 2, 3, 3, 4, 4]
    assert smooth.linear.tolist() == [True, False, False, True, True, True, True]
    generator = np.random.default_rng(0)
    observations, actions = generator.normal(size=(50, 1)), generator.normal(size=(50, 2))
    pieces = smooth.costs(observations, NO_EXTRA, actions)
    worst = np.stack([pieces[:, origins == row].max(axis=1) for row in range(5)], axis=1)
    np.testing.assert_allclose(worst, graph.costs(observations, NO_EXTRA, actions))
    normals, offsets = smooth.halfspaces(observations, NO_EXTRA)
    linear = np.einsum("bkn,bn->bk", normals, actions) - offsets
    np.testing.assert_allclose(linear[:, smooth.linear], pieces[:, smooth.linear])


def test_a_sum_of_kinks_is_split_into_every_combination():
    diamond, _ = graph_of(lambda o, _, a: ca.fabs(a[0]) + ca.fabs(a[1]) - o).smooth
    normals, offsets = diamond.halfspaces(rows(3), NO_EXTRA)
    assert sorted(normals[0].tolist()) == [[-1, -1], [-1, 1], [1, -1], [1, 1]]
    assert diamond.linear.all() and (offsets == 3).all()


class Budget(sk.Constraint):
    """The actions so far may add up to the observation. Only its graph says so."""

    name, graph_defines = "budget", True

    def cost(self, observations, actions):
        raise AssertionError("the graph is the definition")

    def graph(self):
        return graph_of(lambda o, spent, a: spent + a - o, (1, 1, 1))

    def initial_state(self):
        return 0.0

    def commit(self, observations, actions):
        return self.state + actions


def test_a_graph_can_be_the_definition():
    shield = sk.Shield(Box(0, 9, (1,)), Discrete(4), [Budget()])
    assert [shield.filter([4.0], 3).action for _ in range(3)] == [3, 1, 0]
    shield.reset()
    assert shield.filter_batch([[2.0], [3.0]], [3, 3]).action.tolist() == [2, 3]


class Misleading(sk.Constraint):
    name = "misleading"

    def cost(self, observations, actions):
        return actions[:, 0] - 0.5

    def graph(self):
        return graph_of(lambda o, _, a: a - 0.9, (1, 0, 1))


def test_a_wrong_hint_verifies_nothing_and_fails_the_plugin_check():
    sides = Box(0, 1, (1,)), Box(-1, 1, (1,))
    assert 0.4999 < sk.Shield(*sides, [Misleading()]).filter([0], [1]).action[0] <= 0.5
    with pytest.raises(CheckFailed, match="graph of 'misleading' disagrees"):
        check_constraint(Misleading(), *sides)


def test_what_was_judged_in_one_decision_is_not_kept_for_the_next():
    cap = [0.5]
    rule = sk.limit(lambda x, a: a - cap[0], at_most=0)
    shield = sk.Shield(Box(0, 1, (1,)), Box(-1, 1, (1,)), [rule])
    assert shield.filter([0], [0.4]).status == sk.Status.PASSED
    cap[0] = 0.25
    assert shield.filter([0], [0.4]).action[0] <= 0.25


def budget_with(**members):
    return sk.Shield(Box(0, 9, (1,)), Discrete(4), [type("Changed", (Budget,), members)()])


@pytest.mark.parametrize("graph", ["a graph", graph_of(lambda o, _, a: a - o, (1, 1, 2))])
def test_a_graph_of_other_spaces_is_refused(graph):
    with pytest.raises(sk.ComponentError, match="expected a Graph of 1 observed numbers and 1 of"):
        budget_with(graph=lambda self: graph)


def test_an_equality_cannot_be_the_definition():
    equality = Graph(*Budget().graph().expressions(), equality=True)
    with pytest.raises(sk.ConfigError, match="can only be a hint"):
        budget_with(graph=lambda self: equality)


@pytest.mark.parametrize("extra", [[0, 0], [[0], [0], [0]]])
def test_extras_of_the_wrong_shape_are_not_judged(extra):
    shield = budget_with(extra=lambda self: extra)
    with pytest.raises(sk.ComponentError, match="reads 1 extra numbers for each row"):
        shield.filter([4.0], 1)


def test_a_graph_of_the_next_state_stands_in_for_commit():
    def commit(self, observations, actions):
        raise AssertionError("the graph is the definition")

    following = graph_of(lambda o, spent, a: spent + a, (1, 1, 1))
    shield = budget_with(commit=commit, commit_graph=lambda self: following)
    shield.filter([4.0], 3, row=0)
    shield.filter_batch([[4.0], [4.0]], [1, 2], rows=[1, 2])
    assert shield.mask([[4.0]] * 3, rows=[0, 1, 2]).sum(axis=1).tolist() == [2, 4, 3]


@pytest.mark.parametrize(("state", "sizes"), [([0.0, 0.0], (1, 1, 1)), (0.0, (1, 2, 1))])
def test_a_graph_of_the_next_state_must_fit_the_state_and_the_inputs(state, sizes):
    following = graph_of(lambda o, _, a: a, sizes)
    with pytest.raises(sk.ConfigError, match="commit_graph turns"):
        budget_with(initial_state=lambda self: state, commit_graph=lambda self: following)


def test_a_definition_judges_many_actions_as_it_does_a_few():
    shield = sk.Shield(Box(0, 99, (1,)), Discrete(50), [Budget()])
    assert [shield.filter([40.0], 30, values=range(50)).action for _ in range(3)] == [30, 10, 0]
