"""Rules that choose by the action, with `min`, `where`, `if` and logic, get the nearest action."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import shieldkit as sk
from shieldkit_plugins import Halfspaces

AXIS = np.linspace(-1, 1, 201)
GRID = np.stack(np.meshgrid(AXIS, AXIS), axis=-1).reshape(-1, 2)
SEEN = np.array([0.3], np.float32)


def disc(a, x, y, radius):
    return (a[..., 0] - x) ** 2 + (a[..., 1] - y) ** 2 - radius**2


# Each takes one action or a batch, and is safe at or below zero.
COSTS = {
    "either disc": lambda x, a: np.minimum(disc(a, -0.7, 0, 0.2), 100 * disc(a, 0.6, 0.5, 0.1)),
    "any of three": lambda x, a: np.min(
        [a[..., 0] + 0.9, 30 * (0.8 - a[..., 1]), disc(a, 0, 0, 0.1)], 0
    ),
    "a step": lambda x, a: np.where(a[..., 0] > x[0] / 3, 0.9, 0.1) + a[..., 1] - 0.2,
    "no slope": lambda x, a: np.where(a[..., 0] + 2 * a[..., 1] < -1, -1.0, 1.0),
    "fixed charges": lambda x, a: np.where(abs(a) > 0.1, 0.5 + a * a, 0.0).sum(axis=-1) - 0.8,
    "a keep-out": lambda x, a: np.maximum(0.7 - (abs(a) * [1, 5]).max(axis=-1), a[..., 0] - 0.5),
    "under a square": lambda x, a: (np.minimum(a[..., 0], -8 * a[..., 1]) + 0.5) ** 2 - 0.01,
}


def assert_nearest(constraints, allowed, dtype):
    shield = sk.Shield(Box(0, 1, (1,)), Box(-1, 1, (2,), dtype), constraints)
    proposals = np.random.default_rng(0).uniform(-1, 1, (40, 2))
    actions = shield.filter_batch(SEEN[None].repeat(40, axis=0), proposals).action
    actions[:8] = [shield.filter(SEEN, proposal).action for proposal in proposals[:8]]
    assert allowed(actions.astype(float)).all() and not allowed(proposals).all()
    least = np.linalg.norm(GRID[allowed(GRID)] - proposals[:, None], axis=2).min(axis=1)
    assert (np.linalg.norm(actions - proposals, axis=1) <= least + 1e-4).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("writing", ["limit", "static", "allow"])
@pytest.mark.parametrize("name", COSTS)
def test_no_point_of_a_grid_is_nearer(name, writing, dtype):
    cost = COSTS[name]
    if writing == "allow":
        rule = sk.allow(lambda x, a: cost(x, a) <= 0)
    else:
        rule = sk.limit(cost, at_most=0, static=writing == "static")
    assert_nearest([rule], lambda a: cost(SEEN, a) <= 0, dtype)


def test_choices_beside_linear_and_untraced_limits():
    def ordered(x, a):
        if a[0] > 0.2 and x[0] < 0.5:
            return a[1] < -0.6 or a[1] > 0.6
        return not a[1] <= 0.8

    constraints = [
        sk.allow(ordered),
        sk.limit(lambda x, a: a @ a, at_most=0.9, trace=False),
        Halfspaces([[1.0, 1.0]], [0.85]),
    ]

    def allowed(a):
        rule = np.where(a[:, 0] > 0.2, abs(a[:, 1]) > 0.6, a[:, 1] > 0.8)
        return rule & (disc(a, 0, 0, 0) <= 0.9) & (a.sum(axis=1) <= 0.85)

    assert_nearest(constraints, allowed, np.float32)


def test_a_mixed_actions_numbers_are_branched_on_too():
    cost, space = COSTS["either disc"], Dict(gear=Discrete(2), push=Box(-1, 1, (2,)))
    shield = sk.Shield(Discrete(1), space, [sk.limit(lambda x, a: cost(x, a["push"]), at_most=0)])
    action = shield.filter(0, {"gear": 1, "push": [0.9, 0.5]}).action
    assert action["gear"] == 1 and action["push"] == pytest.approx([0.7, 0.5], abs=1e-5)


def test_a_traced_yes_no_rule_is_asked_only_a_few_times():
    calls = []

    def off_or_enough(x, a):
        calls.append(0)
        return ((a == 0) | (a >= 6)).all() and a.sum() <= 40

    shield = sk.Shield(Discrete(1), Box(0, 32, (8,), np.float64), [sk.allow(off_or_enough)])
    action = shield.filter(0, [1, 0, 2, 13, 11, 15, 4, 2.5]).action
    np.testing.assert_allclose(action, [0, 0, 0, 34 / 3, 28 / 3, 40 / 3, 6, 0], atol=1e-6)
    assert len(calls) < 12


@pytest.mark.parametrize("radius", [0.2, 0.9])
def test_a_yes_no_rule_that_parts_from_its_graph_is_searched(radius):
    def rule(x, a):
        return a @ a <= (0.5 if hasattr(a, "registers") or x[0] != 0.125 else radius) ** 2

    shield = sk.Shield(Box(0, 1, (1,)), Box(-1, 1, (2,)), [sk.allow(rule)])
    assert shield.compilations()[0].compiled
    action = shield.filter([0.125], [0.6, 0.8]).action
    np.testing.assert_allclose(action, [0.6 * radius, 0.8 * radius], atol=5e-3)


def test_too_many_cases_leave_a_plain_descent():
    rule = sk.limit(lambda x, a: np.where(a > 0, 2 * a, -a).sum(), at_most=6)
    action = sk.Shield(Discrete(1), Box(-1, 1, (12,)), [rule]).filter(0, np.ones(12)).action
    np.testing.assert_allclose(action, 0.25, atol=1e-5)


@pytest.mark.parametrize("order", [1, np.inf])
def test_untraced_kinks_on_many_axes_take_few_calls(order):
    calls, proposal = itertools.count(), np.random.default_rng(0).uniform(-1, 1, 30)

    def size(x, a):
        next(calls)
        return np.linalg.norm(a, order, axis=1)

    nearest = proposal - proposal.clip(-0.3, 0.3) if order == 1 else proposal.clip(-0.3, 0.3)
    rule = sk.limit(size, at_most=np.linalg.norm(nearest, order), batched=True, trace=False)
    action = sk.Shield(Discrete(1), Box(-1, 1, (30,)), [rule]).filter(0, proposal).action
    distances = np.linalg.norm([action, nearest] - proposal, axis=1)
    assert distances[0] < 1.001 * distances[1] and next(calls) < 170


def walls(calls):
    def reach(x, a):
        calls.append(0)
        return np.abs(0.95 * x + 0.3 * a).max()  # the first product is rounded to float32

    return reach


@pytest.mark.parametrize(("writing", "most"), [("allow", 5), ("limit", 4)])
def test_a_function_that_rounds_to_float32_needs_no_search(writing, most):
    calls, draw = [], np.random.default_rng(0)
    reach = walls(calls)
    rule = sk.allow(lambda x, a: reach(x, a) <= 1)
    rule = rule if writing == "allow" else sk.limit(reach, at_most=1)
    shield = sk.Shield(Box(-1, 1, (2,)), Box(-1, 1, (2,)), [rule])
    seen, proposals = np.float32(draw.uniform(0.8, 1, (30, 2))), draw.uniform(0.9, 1, (30, 2))
    nearest = np.minimum(proposals, (1 - 0.95 * seen) / 0.3)
    np.testing.assert_allclose(shield.filter_batch(seen, proposals).action, nearest, atol=2e-5)
    for x, proposal, expected in zip(seen, proposals, nearest, strict=True):
        calls.clear()
        np.testing.assert_allclose(shield.filter(x, proposal).action, expected, atol=1e-6)
        assert len(calls) <= most


@pytest.mark.parametrize("proposal", [[0.9, 0.0], [0.9, 0.9]])
def test_one_call_and_a_batch_give_the_same_multipliers_beside_a_yes_no_rule(proposal):
    rules = [sk.allow(lambda x, a: a[1] <= 0.5), sk.limit(lambda x, a: a[0], at_most=0.5, name="x")]
    shield = sk.Shield(Discrete(1), Box(-1, 1, (2,)), rules)
    one, batch = shield.filter(0, proposal), shield.filter_batch([0], [proposal])
    assert one.multipliers.keys() == batch.multipliers.keys() == {"x", "bounds"}
    np.testing.assert_allclose(one.multipliers["x"], batch.multipliers["x"][0], atol=1e-6)
