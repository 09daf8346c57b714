"""Cases worked by hand, and the contract of the entry points."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.projection_oracle import Problem, call, is_safe
from shieldkit.errors import InvalidInput
from shieldkit_plugins import qp

INF, NAN = np.inf, np.nan
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    qp.warm(np.float32)


def problem(G, h, target, low=-INF, high=INF, equal=False, metric=None):
    m, n = len(h), len(target)
    return Problem(
        "by hand",
        np.array(G, float).reshape(m, n),
        np.array(h, float),
        np.full(m, equal),
        np.full(n, low, float),
        np.full(n, high, float),
        np.array(target, float),
        None if metric is None else np.array(metric, float),
    )


def safe_action(case, dtype):
    status, action, _ = call(qp.project, case, dtype)
    assert status == qp.SOLVED
    assert is_safe(case, action)
    return action


def arguments(G, h, targets, metric=None, dtype=np.float32):
    (batch, n), m = targets.shape, G.shape[1]
    return {
        "G": G,
        "h": h,
        "equal": np.zeros(m, bool),
        "low": -np.ones(n),
        "high": np.ones(n),
        "targets": targets,
        "metric": np.empty((0, n, n)) if metric is None else metric,
        "actions": np.empty((batch, n), dtype),
        "multipliers": np.full((batch, m + n), NAN),
        "status": np.full(batch, -1, np.int8),
    }


EXACT = {
    "corner": (problem([[1, 0], [0, 1]], [0, 0], [1, 1]), [0, 0]),
    "row and bound": (problem([[-1, -1]], [-1.5], [1, -1], -1, 1), [1, 0.5]),
    "one point": (problem([[1], [-1]], [0.5, -0.5], [3]), [0.5]),
    "one line": (problem([[1, 1], [-1, -1]], [1, -1], [2, 1]), [1, 0]),
    "zero row": (problem([[0, 0]], [0], [3, 4]), [3, 4]),
    "duplicates": (problem([[1, 1], [1, 1], [2, 2], [1, 1]], [1, 1, 2, 5], [1, 1]), [0.5, 0.5]),
    "degenerate vertex": (problem([[1, 0], [0, 1], [1, 1], [1, 2]], [0] * 4, [1, 1]), [0, 0]),
    "apex": (problem([[0.3, 0.7], [0.9, -0.1]], [0, 0], [1.1, 0.3]), [0, 0]),
    "scaled axis": (problem([[0.3, 0]], [0], [0.7, 0.25]), [0, 0.25]),
    "no rows": (problem([], [], [3, 0.25, -3], -1, 1), [1, 0.25, -1]),
    "row off": (problem([[1, 0], [0, 1]], [INF, 0], [1, 1]), [1, 0]),
    "equality off": (problem([[1, 0]], [INF], [1, 1], equal=True), [1, 1]),
    "fixed coordinate": (problem([[1, 1]], [1], [0, 2], [0.5, -9], [0.5, 9]), [0.5, 0.5]),
    "equality": (problem([[1, 1]], [1], [0, 0], equal=True), [0.5, 0.5]),
    "dependent equalities": (
        problem([[1, 1, 0], [0, 1, 1], [1, 2, 1]], [1, 1, 2], [1, 1, 2], equal=True),
        [1, 0, 1],
    ),
    "metric": (problem([[1, 1]], [0], [5, 0], metric=[[4, 0], [0, 1]]), [4, -4]),
    "far along one axis": (problem([[1, 0]], [1], [1e300, 0.25]), [1, 0.25]),
}


@both_dtypes
@pytest.mark.parametrize("name", EXACT)
def test_exact_answers_stay_exact(name, dtype):
    case, expected = EXACT[name]
    assert safe_action(case, dtype).tolist() == expected


def test_multipliers_are_in_the_units_of_the_rows():
    # At (1, 0.5): (0, 1.5) + u (-4, -4) + (v, 0) = 0.
    case = problem([[-4, -4], [1, 0]], [-6, 7], [1, -1], -1, 1)
    assert call(qp.project, case)[2].tolist() == [0.375, 0, 1.5, 0]
    assert call(qp.project, problem([], [], [3, -4], -1, 1))[2].tolist() == [2, -3]
    assert call(qp.project, problem([[2]], [2], [0], equal=True))[2].tolist() == [-0.5, 0]


@both_dtypes
@pytest.mark.parametrize("scale", [1e-150, 1e-6, 1e6, 1e150])
@pytest.mark.parametrize("distance", [1, 1e6, 1e30, 1e300])
def test_scaling_trades_no_slack_away(scale, distance, dtype):
    corner = problem([[scale, 0], [0, 1 / scale]], [0, 0], [distance, distance])
    assert safe_action(corner, dtype).tolist() == [0, 0]
    edge = problem([[-scale, -scale]], [-1.5 * scale], [distance, -distance], -1, 1)
    assert safe_action(edge, dtype) == pytest.approx([1, 0.5], abs=32 * float(np.finfo(dtype).eps))


@both_dtypes
@pytest.mark.parametrize("distance", [1e15, 1e30, 1e100, 1e300])
@pytest.mark.parametrize("bound", [1, INF])
def test_absurd_targets_give_safe_actions(distance, bound, dtype):
    rng = np.random.default_rng(0)
    for number in range(60):
        n, m = rng.integers(1, 7), rng.integers(1, 20)
        root = rng.normal(size=(n, n))
        metric = root @ root.T + np.eye(n) if number % 2 else None
        G, h, target = rng.normal(size=(m, n)), rng.uniform(0.1, 1, m), rng.normal(size=n)
        safe_action(problem(G, h, distance * target, -bound, bound, metric=metric), dtype)


def test_a_limit_holds_after_the_cast_and_loses_nothing_more():
    case = problem([[1]], [0.1], [1])
    assert safe_action(case, np.float32)[0] == np.nextafter(np.float32(0.1), np.float32(0))
    assert safe_action(case, np.float64)[0] == 0.1


@both_dtypes
def test_rows_hold_in_every_order_and_with_fused_products(dtype):
    rng = np.random.default_rng(1)
    for _ in range(100):
        row, level = rng.normal(size=4), rng.normal()
        action = safe_action(problem([row], [level], 9 * row), dtype).tolist()
        for order in itertools.permutations(range(4)):
            plain = fused = 0.0
            for j in order:
                plain += row[j] * action[j]
                fused = float(Fraction(row[j]) * Fraction(action[j]) + Fraction(fused))
            assert max(plain, fused) <= level


@both_dtypes
@pytest.mark.parametrize("n", [2, 3, 8])
def test_a_sum_fixed_by_two_inequalities(n, dtype):
    rng = np.random.default_rng(n)
    for _ in range(100):
        cut = rng.normal(size=n)
        G, h = [np.ones(n), -np.ones(n), cut], [1, -1, cut.mean() + 0.1]
        case = problem(G, h, rng.normal(size=n), 0, 1)
        exact = call(qp.solve, case)[1]
        assert safe_action(case, dtype) == pytest.approx(
            exact, abs=1e4 * float(np.finfo(dtype).eps)
        )


def test_a_set_with_no_representable_point():
    tenth = problem([[1], [-1]], [0.1, -0.1], [1])
    assert call(qp.project, tenth, np.float32)[0] == qp.NOT_REPRESENTABLE
    assert safe_action(tenth, np.float64)[0] == 0.1
    assert call(qp.project, problem([[-1]], [-1e39], [0]), np.float32)[0] != qp.SOLVED


def test_a_set_with_one_representable_point():
    only = float(np.float32(0.1))
    for target in (-1, 1):
        case = problem([[1], [-1]], [only + 5e-9, 5e-9 - only], [target])
        assert safe_action(case, np.float32)[0] == only


FAILURES = {
    "zero row": (problem([[0, 0]], [-1], [0, 0]), qp.INFEASIBLE),
    "barely": (problem([[1], [-1]], [1, -1 - 1e-12], [0]), qp.INFEASIBLE),
    "small beside large": (problem([[0, 1], [0, -1]], [0, -1e-9], [1e9, 1]), qp.INFEASIBLE),
    "outside the bounds": (problem([[1, 1]], [-3], [0, 0], -1, 1), qp.INFEASIBLE),
    "equalities": (problem([[1, 1], [2, 2]], [1, 3], [0, 0], equal=True), qp.INFEASIBLE),
    "h is -inf": (problem([[1]], [-INF], [0]), qp.INFEASIBLE),
    "crossed bounds": (problem([], [], [0], 1, -1), qp.INFEASIBLE),
    "NaN in G": (problem([[NAN]], [INF], [0]), qp.BAD_CONSTRAINT),
    "infinite G": (problem([[-INF]], [1], [1]), qp.BAD_CONSTRAINT),
    "NaN in h": (problem([[1]], [NAN], [0]), qp.BAD_CONSTRAINT),
    "NaN bound": (problem([], [], [0], NAN, 1), qp.BAD_CONSTRAINT),
    "NaN target": (problem([], [], [NAN]), qp.BAD_TARGET),
    "infinite target": (problem([], [], [INF], -1, 1), qp.BAD_TARGET),
    "indefinite": (problem([], [], [0, 0], metric=[[1, 2], [2, 1]]), qp.BAD_METRIC),
    "singular": (problem([], [], [0, 0], metric=[[1, 1], [1, 1]]), qp.BAD_METRIC),
    "asymmetric": (problem([], [], [0, 0], metric=[[2, 1], [0, 2]]), qp.BAD_METRIC),
    "NaN metric": (problem([], [], [0], metric=[[NAN]]), qp.BAD_METRIC),
    "infinite metric": (problem([], [], [0], metric=[[INF]]), qp.BAD_METRIC),
    "overflow": (problem([[1e300, 1e300]], [1], [1e30, 1e30]), qp.STALLED),
}


@both_dtypes
@pytest.mark.parametrize("name", FAILURES)
def test_failures_have_a_status_and_no_action(name, dtype):
    case, expected = FAILURES[name]
    status, action, _ = call(qp.project, case, dtype)
    assert status == expected
    assert np.isnan(action).all()


def test_the_multipliers_of_an_infeasible_problem_name_the_conflict():
    case = problem([[1, 0], [0, 1], [-1, 0]], [0, 0, -1], [5, 5])
    assert np.flatnonzero(call(qp.project, case)[2]).tolist() == [0, 2]


@pytest.mark.parametrize("shared", list(itertools.product([False, True], repeat=3)))
def test_a_batch_equals_its_problems_one_by_one(shared):
    rng = np.random.default_rng(2)
    roots = rng.normal(size=(40, 5, 5))
    G, h = rng.normal(size=(40, 9, 5)), rng.uniform(0.1, 1, (40, 9))
    metric, targets = roots @ roots.swapaxes(1, 2) + np.eye(5), 3 * rng.normal(size=(40, 5))
    # Failures of every kind, two of them in a row, must leave no trace on later problems.
    h[3:5, 0], h[9, 2], G[14, 1, 1], metric[20], targets[25] = -50, NAN, INF, 0, NAN
    G[30] *= 1e300
    targets[30] *= 1e30
    G, h, metric = (x[:1] if one else x for x, one in zip((G, h, metric), shared, strict=True))
    batch = arguments(G, h, targets, metric)
    assert qp.project(*batch.values()) == np.count_nonzero(batch["status"]) > 0
    for b, target in enumerate(targets):
        case = problem(G[b % len(G)], h[b % len(h)], target, -1, 1, metric=metric[b % len(metric)])
        alone = call(qp.project, case, np.float32)
        for name, expected in zip(("status", "actions", "multipliers"), alone, strict=True):
            np.testing.assert_array_equal(batch[name][b], expected)


def test_one_infeasible_row_in_a_batch_of_eight():
    h = np.where(np.arange(8) == 5, -3.0, 0.0)[:, None]
    batch = arguments(np.ones((1, 1, 2)), h, np.ones((8, 2)))
    assert qp.project(*batch.values()) == 1
    assert batch["status"].tolist() == [qp.SOLVED] * 5 + [qp.INFEASIBLE] + [qp.SOLVED] * 2
    assert not np.delete(batch["actions"], 5, axis=0).any()


def test_an_empty_batch():
    batch = arguments(np.ones((0, 3, 2)), np.ones((0, 3)), np.ones((0, 2)))
    assert qp.project(*batch.values()) == 0


@pytest.mark.parametrize("name", list(arguments(np.ones((1, 1, 1)), None, np.ones((1, 1)))))
def test_every_axis_of_every_argument_is_checked(name):
    batch = arguments(np.ones((4, 3, 2)), np.ones((4, 3)), np.ones((4, 2)), np.ones((4, 2, 2)))
    for axis in range(batch[name].ndim):
        shorter = np.ascontiguousarray(np.delete(batch[name], 0, axis))
        with pytest.raises(InvalidInput, match="the projection expects"):
            qp.project(*(batch | {name: shorter}).values())


def test_nothing_compiles_after_warming():
    compiled = len(qp.project.signatures)
    for dtype, name in itertools.product([np.float32, np.float64], ["G", "h", "low", "targets"]):
        batch = arguments(np.ones((1, 1, 2)), np.zeros((1, 1)), np.ones((1, 2)), dtype=dtype)
        batch[name].flags.writeable = False
        assert qp.project(*batch.values()) == 0
    assert len(qp.project.signatures) == compiled


def test_other_dtypes_and_layouts_are_refused():
    with pytest.raises(InvalidInput, match="received float16"):
        qp.warm(np.float16)
    with pytest.raises(TypeError):
        qp.project(*arguments(np.ones((1, 1, 2)), np.zeros((1, 1)), np.ones((2, 3)).T).values())
