"""Nonlinear corrections that are hard: large, badly scaled, far, flat, yes/no or in pieces."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from scipy.optimize import brentq

import shieldkit as sk
from benchmarks import chargers, convex_problems
from shieldkit_plugins import ActionRate, Halfspaces

each_way = pytest.mark.parametrize("trace", [True, False])
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def shield_of(*constraints, bounds=(1.0, 1.0), dtype=np.float64):
    bounds = np.array(bounds, dtype)
    return sk.Shield(Discrete(1), Box(-bounds, bounds, dtype=dtype), constraints)


def corrected(shield, proposals):
    """Return a batch's actions, having seen that a single call gives the first of them."""
    proposals = np.array(proposals, float, ndmin=2)
    decisions = shield.filter_batch([0] * len(proposals), proposals, commit=False)
    assert (decisions.status == sk.Status.CORRECTED).all()
    single = shield.filter(0, proposals[0], commit=False).action
    np.testing.assert_allclose(single, decisions.action[0], rtol=1e-4, atol=1e-4)
    return decisions.action.astype(np.float64)


def ellipsoid(centre, radii, **options):
    def size(obs, actions):
        return (((actions - centre) / radii) ** 2).sum(axis=1)

    return sk.limit(size, at_most=1, batched=True, **options)


def onto_ellipsoid(proposal, centre, radii):
    """Solve the secular equation for the logarithm of the multiplier."""

    def at(log):
        return (proposal - centre) * radii**2 / (radii**2 + np.exp(log))

    return centre + at(brentq(lambda log: np.sum((at(log) / radii) ** 2) - 1, -60, 90, xtol=1e-13))


@each_way
@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [([1] * 100, np.float32), ([1] * 200, np.float64), ([0.5, 1, 5000], np.float32)],
    ids=["100 axes", "200 axes", "badly scaled"],
)
def test_an_off_centre_ellipsoid_gets_the_exact_projection(bounds, dtype, trace):
    random, bounds = np.random.default_rng(0), np.array(bounds)
    n = len(bounds)
    centre, radii = bounds * random.uniform(-0.4, 0.4, n), bounds * random.uniform(0.03, 0.3, n)
    proposals = bounds * random.uniform(-1, 1, (30 if n == 3 else 2, n))
    shield = shield_of(ellipsoid(centre, radii, trace=trace), bounds=bounds, dtype=dtype)
    exact = [onto_ellipsoid(proposal, centre, radii) for proposal in proposals]
    assert np.abs((corrected(shield, proposals) - exact) / bounds).max() < 2e-4


@each_way
@each_dtype
@pytest.mark.parametrize("distance", [1e6, 1e9, 1e12])
def test_a_far_proposal_in_an_unbounded_box(distance, dtype, trace):
    centre, radii = np.array([0.3, -2.0, 1.0]), np.array([1.0, 0.2, 3.0])
    proposals = distance * np.random.default_rng(0).normal(size=(8, 3))
    shield = shield_of(ellipsoid(centre, radii, trace=trace), bounds=[np.inf] * 3, dtype=dtype)
    exact = [onto_ellipsoid(proposal, centre, radii) for proposal in proposals]
    np.testing.assert_allclose(corrected(shield, proposals), exact, atol=1e-4)


@each_way
def test_a_cost_that_overflows_at_the_proposal(trace):
    rule = sk.limit(lambda obs, a: np.exp(a).sum(), at_most=4, trace=trace)
    with np.errstate(over="ignore"):
        action = corrected(shield_of(rule, bounds=[np.inf] * 2), [1e6, 1e6])
    np.testing.assert_allclose(action, np.log([[2, 2]]), atol=1e-4)


@each_way
@each_dtype
@pytest.mark.parametrize(
    ("function", "bounds", "radius"),
    [
        (lambda obs, a: a @ a, {"equals": 1}, 1),
        (lambda obs, a: (a @ a - 1) ** 2, {"at_most": 1e-4}, 0.99**0.5),
        (lambda obs, a: np.linalg.norm(a), {"at_least": 0.9, "at_most": 0.901}, 0.9),
        (lambda obs, a: np.exp(-20 * (a @ a)), {"at_most": np.exp(-5)}, 0.5),
        (lambda obs, a: np.tanh(200 * (0.25 - a @ a)), {"at_most": 0}, 0.5),
    ],
    ids=["sphere", "ring", "thin shell", "Gaussian", "tanh"],
)
def test_a_flat_spot_is_no_dead_end(function, bounds, radius, dtype, trace):
    shield = shield_of(sk.limit(function, **bounds, trace=trace), bounds=[2] * 3, dtype=dtype)
    action = shield.filter(0, np.zeros(3)).action
    assert np.linalg.norm(action) == pytest.approx(radius, abs=1e-4)


@each_way
@pytest.mark.parametrize("squash", [lambda x: np.tanh(30 * x), lambda x: 1 - np.exp(-30 * x)])
def test_a_cost_that_levels_off_far_from_its_safe_set(squash, trace):
    centre = np.array([0.5, -0.4])
    rule = sk.limit(lambda o, a: squash(((a - centre) ** 2).sum() - 0.01), at_most=0, trace=trace)
    away = np.random.default_rng(0).uniform(-1, 0.3, (12, 2)) * [1, -1] - centre
    nearest = centre + 0.1 * away / np.linalg.norm(away, axis=1, keepdims=True)
    np.testing.assert_allclose(corrected(shield_of(rule), centre + away), nearest, atol=1e-4)


@each_way
@pytest.mark.parametrize("in_words", [False, True])
def test_holding_the_last_action_is_found(in_words, trace):
    last = np.array([0.3, -0.7, 0.5, 0.9, -0.2, 0.6])
    near = sk.allow(lambda obs, a: np.abs(a - last).max() <= 0.01, trace=trace)
    space, options = Box(-1, 1, (6,), np.float64), {}
    rate = [ActionRate(0.1, initial=last)]
    if in_words:
        names = list("uvwxyz")
        rate = [sk.rule(f"abs({x} - prev({x})) <= 0.1", name=x) for x in names]
        options = {"action_names": names, "initial": dict(zip(names, last.tolist(), strict=True))}
    shield = sk.Shield(Discrete(1), space, [*rate, near], **options)
    actions = corrected(shield, np.random.default_rng(0).uniform(-1, 1, (5, 6)))
    assert 0.0099 < np.abs(actions - last).max() <= 0.01


@pytest.mark.parametrize("writing", chargers.WRITINGS)
def test_chargers_that_are_off_or_well_on(writing):
    action = corrected(chargers.shield(writing), [1, 0, 2, 13, 11, 15])
    np.testing.assert_allclose(action, [[0, 0, 0, 13, 11, 15]], atol=1e-4)
    excess = chargers.excess_distances(writing, chargers.proposals(40, seed=1))
    assert excess.min() > -1e-6 and (excess <= 0.05).mean() >= 0.95


@pytest.mark.parametrize(
    ("rule", "nearest"),
    [
        (lambda obs, a: a[0] + 2 * a[1] <= 0.5, [0.6, -0.05]),
        (lambda obs, a: (a[0] + 0.2) ** 2 + (a[1] + 0.15) ** 2 <= 0.25, [0.2, 0.15]),
    ],
    ids=["a slanting edge", "a disc"],
)
@each_way
def test_a_yes_no_rule_is_followed_along_its_edge(rule, nearest, trace):
    proposal = np.array([1.0, 0.75])
    distance = np.linalg.norm(
        corrected(shield_of(sk.allow(rule, trace=trace)), proposal) - proposal
    )
    assert distance == pytest.approx(np.linalg.norm(nearest - proposal), rel=2e-3)


@pytest.mark.parametrize("seed", [*range(24), 271, 525, 567])
def test_random_convex_problems_match_an_interior_point_method(seed):
    problem = convex_problems.draw(seed, most=200 if seed > 24 else 40)
    action = problem.shield(trace=False).filter(0, problem.proposal).action
    distance = np.linalg.norm(action - problem.proposal)
    assert distance == pytest.approx(convex_problems.least_distance(problem), rel=1e-3)


@each_way
def test_multipliers_balance_the_pull_of_the_proposal(trace):
    power = sk.limit(lambda obs, a: a @ a, at_most=0.5, name="power", trace=trace)
    shield = shield_of(power, Halfspaces([[1, 0, 0]], [0.1], name="side"), bounds=[1, 1, 0.25])
    proposal, metric = np.array([0.9, 0.9, 0.9]), np.array([1.0, 2.0, 3.0])
    decision = shield.filter(0, proposal, metric=metric)
    (on_power,), (on_side,), on_bounds = map(decision.multipliers.get, ("power", "side", "bounds"))
    push = 2 * on_power * decision.action + [on_side, 0, 0] + on_bounds
    np.testing.assert_allclose(push, metric * (proposal - decision.action), atol=1e-5)
    assert min(on_power, on_side, on_bounds[2]) > 0


def test_a_limit_that_is_linear_lands_exactly():
    rule = sk.limit(lambda obs, a: a[0] + a[1], at_least=1.5)
    assert shield_of(rule).filter(0, [1.0, -1.0]).action.tolist() == [1, 0.5]


@pytest.mark.parametrize("radius", [0.2, 0.9])
@pytest.mark.parametrize("batched", [False, True])
def test_a_stale_graph_neither_refuses_nor_overcorrects(radius, batched):
    now = {"radius": 0.5}
    shield = shield_of(sk.limit(lambda obs, a: a @ a - now["radius"] ** 2, at_most=0))
    now["radius"] = radius
    decided = shield.filter_batch([0], [[0.6, 0.8]]) if batched else shield.filter(0, [0.6, 0.8])
    np.testing.assert_allclose(decided.action.ravel(), [0.6 * radius, 0.8 * radius], atol=1e-5)
