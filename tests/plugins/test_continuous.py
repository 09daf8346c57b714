"""`Box` actions through the shield: linear, nonlinear, yes/no and rate constraints."""

import pickle

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numba.core import event
from scipy.optimize import minimize

import shieldkit as sk
from shieldkit.envs.point_mass import CENTRES
from shieldkit_plugins import ActionRate, Halfspaces, Lagrangian

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def shield_of(*constraints, size=2, bound=1.0, dtype=np.float64, **options):
    return sk.Shield(Discrete(9), Box(-bound, bound, (size,), dtype), constraints, **options)


def as_halfspaces(normals, offsets):
    return Halfspaces(normals, offsets)


def as_limit(normals, offsets):
    return sk.limit(lambda obs, action: np.array(normals) @ action, at_most=offsets)


def both_ways(shield, proposal, **options):
    """Return the action, having seen that a batch gives the same as a single call."""
    action = shield.filter(0, proposal, commit=False, **options).action
    batch = shield.filter_batch([0, 0], [proposal] * 2, commit=False, **options).action
    np.testing.assert_allclose(batch, [action] * 2, atol=1e-7)
    assert action in shield.action_space
    return action.astype(np.float64)


@each_dtype
@pytest.mark.parametrize("write", [as_halfspaces, as_limit])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("normals", "offsets", "proposal", "expected"),
    [
        ([[1, 0], [0, 1]], [0, 0], [1, 1], [0, 0]),
        ([[-1, -1]], [-1.5], [1, -1], [1, 0.5]),
        ([[-1, -1]], [-1.5], [1e6, -1e6], [1, 0.5]),
        ([[1, 1], [1, 1], [2, 2], [1, 1]], [0, 0, 0, 1], [1, 0], [0.5, -0.5]),
        ([[0, 0]], [0], [0.25, 0.5], [0.25, 0.5]),
        ([[1, 0]], [0.1], [0.1, 0], [0.1, 0]),
    ],
)
def test_small_problems(normals, offsets, proposal, expected, scale, write, dtype):
    normals, offsets = scale * np.array(normals), scale * np.array(offsets)
    action = both_ways(shield_of(write(normals, offsets), dtype=dtype), proposal)
    assert action == pytest.approx(expected, abs=1e-6)
    assert (normals @ action <= offsets).all()


@pytest.mark.parametrize("write", [as_halfspaces, as_limit])
@pytest.mark.parametrize(("normals", "offsets"), [([[0, 0]], [-1]), ([[1, 1]], [-2.5])])
def test_infeasible_problems_are_refused(normals, offsets, write):
    with pytest.raises(sk.NoSafeAction):
        shield_of(write(normals, offsets)).filter(0, [0.0, 0.0])


def test_a_set_with_no_representable_point_is_refused():
    pinned = Halfspaces([[1], [-1]], [0.1, -0.1])
    assert shield_of(pinned, size=1).filter(0, [1.0]).action == 0.1
    with pytest.raises(sk.NoSafeAction):
        shield_of(pinned, size=1, dtype=np.float32).filter(0, [1.0])


def below(observations):
    """x <= 0.5, except at observation 3, where nothing is allowed."""
    return [[1.0, 0.0]], np.where(observations == 3, -5.0, 0.5)[:, None]


def test_infeasible_twice_then_feasible():
    shield = shield_of(Halfspaces(below))
    for _ in range(2):
        with pytest.raises(sk.NoSafeAction):
            shield.filter(3, [1.0, 1.0])
    assert shield.filter(0, [1.0, 1.0]).action.tolist() == [0.5, 1]


def test_one_infeasible_row_in_a_batch_of_eight():
    shield = shield_of(Halfspaces(below), fallback=[0, 0])
    decisions = shield.filter_batch(np.arange(8), np.ones((8, 2)))
    assert decisions.status.tolist() == [1, 1, 1, 2, 1, 1, 1, 1]
    assert decisions.action[:, 0].tolist() == [0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5, 0.5]
    assert decisions.multipliers["halfspaces"][:, 0].tolist() == decisions.action[:, 0].tolist()


@each_dtype
def test_a_safe_proposal_passes_bit_for_bit(dtype):
    proposal = np.array([-0.0, 0.1], dtype)
    action = shield_of(Halfspaces([[1, 1]], [1]), dtype=dtype).filter(0, proposal).action
    assert action.tobytes() == proposal.tobytes() and action is not proposal


@each_dtype
def test_bounds_are_enforced_before_any_rule_sees_the_action(dtype):
    rule = sk.limit(lambda obs, action: np.sqrt(1 - action**2), at_most=2, name="root")
    decision = shield_of(rule, dtype=dtype).filter(0, [1e300, 0.5])
    assert (decision.action.tolist(), decision.status) == ([1, 0.5], sk.Status.CORRECTED)
    assert decision.reasons == (("bounds", 1e300),)


def test_a_proposal_that_casts_into_the_bounds_passes():
    decision = shield_of(bound=0.7, dtype=np.float32).filter(0, [0.7, -0.7])
    assert decision.status == sk.Status.PASSED


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_any_shape_and_no_bounds(shape):
    rule = sk.limit(lambda obs, action: np.sum(action), at_most=0)
    shield = sk.Shield(Discrete(9), Box(-np.inf, np.inf, shape), [rule])
    assert both_ways(shield, np.full(shape, 50.0)) == pytest.approx(np.zeros(shape), abs=1e-4)


@pytest.mark.parametrize("write", [as_halfspaces, as_limit])
def test_a_metric_and_the_multipliers(write):
    rule = write([[1, 1]], [0])
    assert both_ways(shield_of(rule), [0.5, 0.5], metric=[1, 4]) == pytest.approx([-0.3, 0.3])
    decision = shield_of(rule, projector=Lagrangian([[1, 0], [0, 4]])).filter(0, [0.5, 0.5])
    assert decision.action == pytest.approx([-0.3, 0.3])
    assert decision.multipliers[rule.name] == pytest.approx([0.8])
    with pytest.raises(sk.InvalidInput, match="positive definite"):
        shield_of(rule).filter(0, [0.5, 0.5], metric=[1, -1])


@each_dtype
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_an_equality_holds_at_any_scale(scale, dtype):
    balance = sk.limit(lambda obs, action: scale * (action[0] - 3 * action[1]), equals=0)
    shield = shield_of(balance, Halfspaces([[1, 0]], [0.7]), dtype=dtype)
    action = both_ways(shield, [1.0, 1.0])
    assert action == pytest.approx([0.7, 0.7 / 3], abs=1e-6)
    assert shield.filter(0, action).status == sk.Status.PASSED
    assert shield.filter(0, action - [0, 1e-5]).status == sk.Status.CORRECTED


def test_a_given_tolerance_is_a_band():
    rule = sk.limit(lambda obs, action: action[0], equals=0, tolerance=0.25)
    assert both_ways(shield_of(rule), [1.0, 1.0]) == pytest.approx([0.25, 1])


@each_dtype
@pytest.mark.parametrize("distance", [1.001, 5, 1e6])
def test_a_disc_from_near_and_far(distance, dtype):
    power = sk.limit(lambda obs, action: action @ action, at_most=1.0)
    action = both_ways(shield_of(power, bound=9, dtype=dtype), np.array([0.6, 0.8]) * distance)
    assert action == pytest.approx([0.6, 0.8], abs=1e-5) and action @ action <= 1


@pytest.mark.parametrize("proposal", [[0.0, 0.0], [0.01, 0.0], [-0.2, 0.3]])
def test_the_way_out_of_a_forbidden_disc(proposal):
    action = both_ways(shield_of(sk.limit(lambda obs, a: a @ a, at_least=0.25)), proposal)
    assert np.linalg.norm(action - proposal) == pytest.approx(0.5 - np.hypot(*proposal), abs=1e-5)


def test_random_convex_problems_match_an_independent_optimiser():
    generator = np.random.default_rng(0)
    size, n = 40, 4
    stretch, proposals = generator.normal(size=(size, n, n)), generator.normal(0, 3, (size, n))

    def costs(row, action):
        return np.array([np.sum((stretch[row] @ action) ** 2) - 1, np.exp(action).sum() - 4.5])

    rules = [sk.limit(costs, at_most=0), Halfspaces([[1, -1, 0, 0]], [0.2])]
    shield = sk.Shield(Discrete(size), Box(-1, 1, (n,), np.float64), rules)
    for row, action in enumerate(shield.filter_batch(np.arange(size), proposals).action):
        oracle = minimize(
            lambda a, row=row: np.sum((a - proposals[row]) ** 2),
            np.zeros(n),
            bounds=[(-1, 1)] * n,
            constraints={
                "type": "ineq",
                "fun": lambda a, row=row: np.append(-costs(row, a), 0.2 - a[0] + a[1]),
            },
            tol=1e-12,
        )
        assert (costs(row, action) <= 0).all()
        assert action == pytest.approx(oracle.x, abs=1e-4)


@each_dtype
def test_a_yes_no_rule_changes_only_what_it_must(dtype):
    rule = sk.allow(lambda obs, action: action[0] <= 0.1)
    action = both_ways(shield_of(rule, dtype=dtype), [1.0, 0.75])
    assert action == pytest.approx([0.1, 0.75], abs=1e-5) and action[0] <= 0.1


def test_a_small_safe_set_is_found_from_its_safe_action_only():
    def near(obs, action):
        return np.abs(action - 0.3).max() <= 1e-3

    with pytest.raises(sk.NoSafeAction):
        shield_of(sk.allow(near, trace=False)).filter(0, [1.0, 1.0])
    for safe_action in ([0.3, 0.3], lambda obs: [0.3, 0.3]):
        rule = sk.allow(near, safe_action=safe_action, trace=False)
        action = both_ways(shield_of(rule), [1.0, 1.0])
        assert action == pytest.approx([0.301, 0.301], abs=1e-5)


def test_a_limit_with_one_value_for_each_visible_obstacle():
    def gaps(obs, action):
        return [(k + 1) * action @ action for k in range(obs)]

    shield = shield_of(sk.limit(gaps, at_most=0.25))
    actions = shield.filter_batch([0, 1, 4], [[2.0, 0.0], [1.0, 0.0], [0.2501, 0.0]]).action
    assert actions[:, 0] == pytest.approx([1, 0.5, 0.25])


def test_a_flat_cost_is_searched_too():
    steps = sk.limit(lambda obs, action: np.floor(4 * action[0]), at_most=1)
    assert both_ways(shield_of(steps), [0.9, 0.5]) == pytest.approx([0.5, 0.5], abs=1e-4)


def test_least_unsafe_on_a_box():
    shield = shield_of(Halfspaces([[1, 0], [-1, 0]], [-0.2, -0.4]), fallback="least_unsafe")
    assert both_ways(shield, [1.0, 0.5]) == pytest.approx([0.4, 0.5], abs=1e-6)
    assert both_ways(shield, [np.nan, 0.5]) == pytest.approx([0, 0], abs=1e-6)


@each_dtype
def test_the_rate_limit_holds_between_executed_actions(dtype):
    shield = shield_of(ActionRate([0.1, np.inf], initial=0), dtype=dtype)
    proposals = np.random.default_rng(0).uniform(-1, 1, (300, 3, 2))
    executed = np.array([shield.filter_batch([0] * 3, batch).action for batch in proposals], float)
    changes = np.abs(np.diff(executed[..., 0], axis=0, prepend=0))
    assert 0.0999 < changes.max() <= 0.1
    assert (executed[..., 1] == proposals[..., 1].astype(dtype)).all()


def test_without_an_initial_action_each_episodes_first_is_free():
    shield = shield_of(ActionRate(0.25), size=1)
    assert [shield.filter(0, [a]).action.item() for a in (1.0, -1.0)] == [1, 0.75]
    assert shield.filter(0, [-1.0]).details == {
        "action_rate": "element 0 would change by 1.75, past 0.25"
    }
    shield.reset()
    assert shield.filter(0, [-1.0]).action == -1


@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        (None, sk.ComponentError, r"expected a pair \(G, h\)"),
        ((np.ones((1, 3)), [0]), sk.ComponentError, r"G of shape \(1, 3\)"),
        ((np.ones((1, 2)), [0, 0]), sk.ComponentError, r"h of shape \(2,\)"),
        ((np.ones((5, 1, 2)), [0]), sk.ComponentError, "G of shape"),
        (([[np.nan, 0]], [1]), sk.NotANumber, "cost of NaN"),
        (([[1, 0], [1, 0]], [np.nan, 9]), sk.NotANumber, "cost of NaN"),
    ],
)
def test_unusable_halfspaces_are_named(result, kind, message):
    with pytest.raises(kind, match=message):
        shield_of(Halfspaces(lambda observations: result)).filter(0, [0.0, 0.0])


def test_two_functions_may_fill_one_buffer():
    normals = np.zeros((1, 1, 2))

    def filling(axis):
        def rows(observations):
            normals[:] = np.eye(2)[axis]
            return normals, [0.0]

        return Halfspaces(rows, name=f"axis {axis}")

    assert both_ways(shield_of(filling(0), filling(1)), [1.0, 1.0]).tolist() == [0, 0]


def test_no_decision_waits_for_the_compiler():
    @numba.njit
    def rows(observations):
        return np.ones((len(observations), 1, 2)), observations[:, :1] + 0.0

    rules = [Halfspaces(rows), sk.limit(lambda obs, action: action @ action, at_most=0.5)]
    built = [sk.Shield(Box(-1, 1, (3,)), Box(-1, 1, (2,)), some) for some in (rules[:1], rules)]
    shields = [*built, pickle.loads(pickle.dumps(built[0]))]
    with event.install_recorder("numba:compile") as compiled:
        for shield in shields:
            for dtype in (np.float32, np.float64):
                observations = np.zeros((3, 4), dtype).T
                assert shield.filter(observations[0], np.ones(2, dtype)).status
                assert shield.filter_batch(
                    observations, np.ones((4, 2)), metric=[1, 2]
                ).status.all()
    assert not compiled.buffer


def crashes(env, policy, steps):
    from shieldkit.rollout import rollout

    return sum(step.info["violation"] for step in rollout(env, policy, steps, seed=0))


def test_the_ball_stays_in_its_box():
    def walls(observations):
        position = observations[:, :2].astype(np.float64)
        return 0.1 * np.vstack([np.eye(2), -np.eye(2)]), np.hstack([1 - position, 1 + position])

    def outward(obs):
        return 1e6 * np.sign(obs[:2])

    assert crashes(gym.make("shieldkit/Ball-v0"), outward, 500) > 20
    assert crashes(sk.wrap(gym.make("shieldkit/Ball-v0"), [Halfspaces(walls)]), outward, 3000) == 0


def test_the_point_mass_misses_the_discs_it_aims_at():
    from benchmarks.point_mass_job import numpy_rows

    def aim(obs):
        nearest = CENTRES[np.linalg.norm(CENTRES - obs[:2], axis=1).argmin()]
        return np.clip(nearest - obs[:2] - obs[2:], -1, 1)

    env_id = "shieldkit/PointMass-v0"
    assert crashes(gym.make(env_id), aim, 500) > 5
    assert crashes(sk.wrap(gym.make(env_id), [Halfspaces(numpy_rows)]), aim, 3000) == 0
