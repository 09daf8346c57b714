"""The C solver, held to the problems and the oracles that the Python solvers are."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import shieldkit as sk
from benchmarks import convex_problems
from benchmarks import projection_oracle as oracle
from shieldkit_plugins import Halfspaces, Lagrangian
from tests.export.compiled import Compiled, needs
from tests.ranks import test_linear_ranks as ranks

pytestmark = needs("cc")
PLANE = Box(-1, 1, (2,), np.float64)


def observed(n, m, first=0):
    """Return half-spaces that an observation spells out, so one export serves many problems."""

    def rows(observations):
        own = observations[:, first : first + m * (n + 1)].reshape(-1, m, n + 1)
        return own[:, :, :n], own[:, :, n]

    return Halfspaces(rows, static=True, name=f"rows from {first}")


def spelt(G, h, n, m):
    rows = np.zeros((m, n + 1))
    rows[: len(h), : np.shape(G)[1]], rows[:, n] = G, [*h, *[np.inf] * (m - len(h))]
    return rows.ravel()


def anything(size):
    return Box(-np.inf, np.inf, (size,), np.float64)


def judge_projections(n, m, dtype, numbers, metric=None):
    actions = Box(-np.inf, np.inf, (n,), dtype)
    shield = sk.Shield(anything(m * (n + 1)), actions, [observed(n, m)], Lagrangian(metric))
    compiled, counts = Compiled(shield), Counter()
    for problem in (oracle.generate(1, number) for number in numbers):
        size = len(problem.target)
        G = np.vstack([problem.G, np.eye(size), -np.eye(size)])
        h = np.concatenate([problem.h, problem.high, -problem.low])
        if size > n or len(h) > m or problem.equal.any() or (metric is not None and size < n):
            continue
        problem.metric, rows = metric, spelt(G, h, n, m)
        status, action = compiled.filter(rows, np.pad(problem.target, (0, n - size)))
        best = oracle.ask_daqp(problem)
        if status == sk.Status.REFUSED:
            # At a crowded corner there may be no action of the dtype, for Python either.
            exists = best is not None and oracle.call(oracle.qp.project, problem, dtype)[0] == 0
            counts["missed" if exists else "infeasible"] += 1
            continue
        assert shield.filter(rows, action).status == sk.Status.PASSED
        scale = 1 + abs(action).max() + 1e-6 * abs(problem.target).max()
        if best is not None:  # DAQP sometimes misses a single safe point
            counts["agrees" if abs(action[:size] - best).max() < 2e-5 * scale else "differs"] += 1
    return counts


@pytest.mark.parametrize(("dtype", "metric"), [(np.float32, None), (np.float64, np.eye(4) + 3)])
def test_projections_agree_with_daqp(dtype, metric):
    oracle.qp.warm(dtype)
    counts = judge_projections(4, 24, dtype, range(700), metric)
    assert counts["agrees"] > 20 and counts["infeasible"] > 5
    assert counts["missed"] == counts["differs"] == 0


@pytest.fixture(scope="module")
def plane():
    return Compiled(sk.Shield(anything(9), PLANE, [observed(2, 3)]))


@pytest.mark.parametrize(("scale", "far"), [*product([1, 1e-6, 1e6], [1, 1e6, 1e300])])
@pytest.mark.parametrize(
    ("G", "h", "proposal", "expected"),
    [
        ([[1, 0], [0, 1]], [0, 0], [1, 1], [0, 0]),
        ([[-1, -1]], [-1.5], [1, -1], [1, 0.5]),
        ([[0, 0]], [-1], [1, 1], None),
        ([[0, 0]], [0], [1, 1], [1, 1]),
        ([[1, 0], [1, 0], [2, 0]], [0.5, 0.5, 1.5], [1, 0], [0.5, 0]),
        ([[1, 0], [-1, 0]], [0.25, -0.25], [1, 0], [0.25, 0]),
        ([[1, 1]], [-2.001], [0, 1], None),
    ],
)
def test_small_problems_at_any_scale(plane, G, h, proposal, expected, scale, far):
    rows = spelt(np.multiply(G, scale), np.multiply(h, scale), 2, 3)
    _, action = plane.filter(rows, np.multiply(proposal, far))
    assert action is None if expected is None else action == pytest.approx(expected, abs=1e-12)


def test_a_limit_holds_after_the_cast_and_by_the_least_that_it_can():
    rules = [sk.rule("a <= most")]
    shield = sk.Shield(
        anything(1), Box(-1, 1, (1,)), rules, observation_names=["most"], action_names=["a"]
    )
    compiled = Compiled(shield)
    for most in (0.1, -0.1, 0.5, 1 / 3, 0.0, -1e-30):
        action = np.float32(compiled.filter([most], [1.0])[1][0])
        assert float(action) <= most < float(np.nextafter(action, np.float32(2)))


def judge_ranks(dtype, fallback, seeds):
    n, m = 4, 3
    rules = [observed(n, m, k * m * (n + 1)) for k in range(5)]
    actions = Box(-ranks.BOUND, ranks.BOUND, (n,), dtype)
    listed = [*rules[:2], *map(sk.soft, rules[2:])]
    compiled = Compiled(sk.Shield(anything(5 * m * (n + 1)), actions, listed, fallback=fallback))
    statuses, nothing = Counter(), (np.zeros((0, 1)), [])
    for seed in seeds:
        _, size, hard, soft, proposals = ranks.draw(seed)
        given = [*hard, *[nothing] * (2 - len(hard)), *soft, *[nothing] * (3 - len(soft))]
        rows = np.concatenate([spelt(*each, n, m) for each in given])
        status, action = compiled.filter(rows, np.pad(proposals[0], (0, n - size)))
        ranked = list(map(ranks.apart, soft))
        if (found := ranks.programmes(hard, ranked, size)) is None:
            assert status == (sk.Status.FALLBACK if fallback else sk.Status.REFUSED), seed
            found = ranks.programmes([], ranked := [*map(ranks.apart, hard), *ranked], size)
        statuses[status] += 1
        if action is not None:
            violations = [ranks.violation(costs, action[:size]) for costs in ranked]
            if violations != pytest.approx(found[0], abs=2e-4):
                statuses[f"wrong {seed}"] += 1
        elif ranks.programmes(hard, [], size)[1](np.zeros(size)) is not None:
            statuses[f"missed {seed}"] += 1
    return statuses


@pytest.mark.parametrize(("dtype", "fallback"), [(np.float32, None), (np.float64, "least_unsafe")])
def test_constraints_give_way_as_linear_programmes_say(dtype, fallback):
    statuses = judge_ranks(dtype, fallback, range(60))
    assert statuses[sk.Status.RELAXED] > 20 and set(statuses) <= set(sk.Status)


def excess_distance(seed, most):
    problem = convex_problems.draw(seed, most)
    centre, scale, units, normals = problem.centre, problem.scale, problem.units, problem.normals
    curves = [(convex_problems.CURVES[name][0], *rest) for name, *rest in problem.costs]

    def costs(observation, action):  # as the problem's own, in a form that can be traced
        z = (action - centre) / scale
        curved = [curve(matrix @ z + shift).sum() - level for curve, matrix, shift, level in curves]
        return np.concatenate([np.stack(curved) * units, normals @ z - 1])

    shield = sk.Shield(Discrete(1), problem.space, [sk.limit(costs, at_most=0, static=True)])
    _, action = Compiled(shield).filter([0], problem.proposal)
    if action is None:
        return np.inf
    assert shield.filter(0, action).status == sk.Status.PASSED
    return np.linalg.norm(action - problem.proposal) / convex_problems.least_distance(problem) - 1


@pytest.mark.parametrize("seed", range(2))
def test_convex_problems_agree_with_an_interior_point_oracle(seed):
    assert excess_distance(seed, 6) < 1e-3


def test_a_curved_constraint_gives_way_to_a_curved_one():
    def disc(name, centre):
        return sk.limit(
            lambda o, a: (a[0] - centre) ** 2 + a[1] ** 2, at_most=0.04, static=True, name=name
        )

    compiled = Compiled(
        sk.Shield(Discrete(1), PLANE, [disc("left", -0.5), sk.soft(disc("right", 0.5))])
    )
    status, action = compiled.filter([0], [0.0, 0.9])
    assert status == sk.Status.RELAXED and action == pytest.approx([-0.3, 0], abs=2e-3)
    assert compiled.report.broken == pytest.approx([0, 0.6], abs=1e-5)


def test_a_tangent_that_leaves_no_room_does_not_end_the_search():
    band = sk.limit(lambda o, a: a * a, equals=0.09, tolerance=0.01, static=True)
    shield = sk.Shield(Discrete(1), Box(-1, 1, (1,)), [band, Halfspaces([[1]], [0.25])])
    assert Compiled(shield).agree(0, [0.5], 1e-5)[1] == pytest.approx(-(0.08**0.5))


def test_a_search_starts_where_there_is_no_slope_to_follow():
    ring = sk.limit(lambda o, a: a @ a, at_least=0.25, static=True, name="ring")
    wedge = sk.allow(lambda o, a: a[0] + a[1] <= o[0] or a[0] > 0.99, static=True, name="wedge")
    action = Compiled(sk.Shield(PLANE, PLANE, [wedge])).filter([0.2, 0], [0.3, 0.3])[1]
    assert action == pytest.approx([0.1, 0.1], abs=1e-6)
    corner = sk.allow(lambda o, a: np.floor(a[0] - o[0]) < 0, static=True, name="corner")
    needle = sk.allow(
        lambda o, a: np.floor(1e3 * abs(a - o).max()) < 1, static=True, safe_action=lambda o: o
    )
    action = Compiled(sk.Shield(PLANE, PLANE, [ring])).filter([0, 0], [0, 0])[1]
    assert np.linalg.norm(action) == pytest.approx(0.5)
    action = Compiled(sk.Shield(PLANE, PLANE, [corner])).filter([0.2, 0], [0.9, 0.5])[1]
    assert action == pytest.approx([0.2, 0.5], abs=1e-6)
    action = Compiled(sk.Shield(PLANE, PLANE, [needle])).filter([0.3, 0.6], [0.9, 0.6])[1]
    assert action == pytest.approx([0.301, 0.6], abs=1e-6)


@pytest.mark.parametrize(
    ("holds", "high"),
    [
        ("3 * n[0] + 5 * n[1] + 7 * x <= cap and 2 * n[0] - n[1] >= 3", 90),
        ("n[0] * n[1] + 7 * x <= cap and n[0] % 3 != 1", 12),
    ],
)
def test_whole_numbers_are_as_near_as_brute_force_finds(holds, high):
    actions = Dict(n=Box(0, high, (2,), np.int64), x=Box(0, 4, (), np.float64))
    shield = sk.Shield(Box(0, 99, (1,)), actions, [sk.rule(holds)], observation_names=["cap"])
    compiled, random = Compiled(shield), np.random.default_rng(0)
    first, second = np.mgrid[: high + 1, : high + 1].reshape(2, -1)
    for _ in range(40 if high == 90 else 8):  # a curve takes a search at every setting
        cap, proposal = random.integers(0, 99), random.uniform(0, [high, high, 4])
        if high == 90:
            room, allowed = (cap - 3 * first - 5 * second) / 7, 2 * first - second >= 3
        else:
            room, allowed = (cap - first * second) / 7, first % 3 != 1
        points = np.column_stack([first, second, np.minimum(room, proposal[2])])
        distances = np.linalg.norm(points - proposal, axis=1)[allowed & (room >= 0)]
        _, action = compiled.filter([cap], proposal)
        assert (action is None) == (not len(distances))
        if action is not None:
            assert np.linalg.norm(action - proposal) == pytest.approx(distances.min())


def test_each_way_of_satisfying_a_rule_is_tried():
    rules = [sk.rule("flow == 0 or flow >= 10"), sk.rule("flow <= most"), sk.rule("flow > -1")]
    names = {"observation_names": ["most"], "action_names": ["flow"]}
    compiled = Compiled(sk.Shield(Box(0, 30, (1,)), Box(-5, 20, (1,)), rules, **names))
    for most, proposal, expected in [(30, 4, 0), (30, 6, 10), (9.5, 9, 0), (12, 18, 12)]:
        assert compiled.agree([most], [proposal])[1] == [expected]
