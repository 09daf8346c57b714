"""Linear constraints give way exactly as a sequence of linear programmes says."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import shieldkit as sk
from shieldkit_plugins import Halfspaces, Lagrangian

BOUND = 3.0


def programmes(required, ranked, n, bounds=None):
    """Return each ranked constraint's least violation, and a function that minimises over the rest.

    A ranked constraint is a list of costs, each the largest of its rows (G, h). None if infeasible.
    """
    width = n + sum(map(len, ranked))
    rows, limits, sums, column = [np.zeros((0, width))], [np.zeros(0)], [], n
    for G, h in required:
        rows.append(np.pad(G, ((0, 0), (0, width - n))))
        limits.append(h)
    for costs in ranked:
        sums.append(np.zeros(width))
        for G, h in costs:
            rows.append(np.pad(G, ((0, 0), (0, width - n))))
            rows[-1][:, column], sums[-1][column] = -1, 1
            limits.append(h)
            column += 1
    bounds = (bounds or [(-BOUND, BOUND)] * n) + [(0, None)] * (width - n)

    def minimum(objective):
        objective = np.pad(objective, (0, width - len(objective)))
        return linprog(objective, np.vstack(rows), np.concatenate(limits), bounds=bounds).fun

    least = []
    for total in sums:
        if (value := minimum(total)) is None:
            return None
        least.append(value)
        rows.append(total[None])
        limits.append([value + 1e-9])
    return least, minimum


def draw(seed):
    """Small whole numbers make ties, parallel rows and degenerate corners common."""
    rng = np.random.default_rng(seed)
    n, whole = int(rng.integers(1, 5)), rng.random() < 0.6

    def rows(shift):
        m = rng.integers(1, 4)
        G, h = rng.normal(0, 1.3, (m, n)), rng.normal(shift, 2, m)
        return (G.round(), h.round()) if whole else (G, h)

    hard = [rows(1.5) for _ in range(rng.integers(0, 3))]
    soft = [rows(-1.5) for _ in range(rng.integers(1, 4))]
    return rng, n, hard, soft, rng.uniform(-4, 4, (3, n))


def apart(constraint):
    return [(g[None], limit[None]) for g, limit in zip(*constraint, strict=True)]


def violation(costs, action):
    return sum(max((G @ action - h).max(), 0) for G, h in costs)


def shield_of(n, hard, soft, dtype, scales=None, **options):
    scales = np.ones(len(hard + soft)) if scales is None else scales
    made = [
        Halfspaces(G * scale, h * scale, name=f"c{i}")
        for i, ((G, h), scale) in enumerate(zip(hard + soft, scales, strict=True))
    ]
    # Where the soft ones stand among the hard ones does not matter.
    constraints = [*map(sk.soft, made[len(hard) :]), *made[: len(hard)]]
    return sk.Shield(Discrete(1), Box(-BOUND, BOUND, (n,), dtype), constraints, **options)


def assert_best(action, proposal, ranked, solution, tolerance):
    least, minimum = solution
    action = action.astype(float)
    assert [violation(costs, action) for costs in ranked] == pytest.approx(least, abs=tolerance)
    # It is the nearest of the best: none of them lies further toward the proposal.
    assert minimum(action - proposal) >= (action - proposal) @ action - 30 * tolerance


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64]))
def test_ranks_match_a_sequence_of_linear_programmes_at_any_scale(seed, dtype):
    rng, n, hard, soft, proposals = draw(seed)
    ranked, tolerance = list(map(apart, soft)), 1e-3 if dtype is np.float32 else 1e-6
    if (solution := programmes(hard, ranked, n)) is None:
        ranked = list(map(apart, hard)) + ranked
    shield = shield_of(n, hard, soft, dtype, fallback="least_unsafe")
    decisions = shield.filter_batch([0] * 3, proposals)
    single = shield.filter(0, proposals[0])
    scales = 10.0 ** rng.uniform(-6, 6, len(hard + soft))
    scaled = shield_of(n, hard, soft, dtype, scales, fallback="least_unsafe")
    np.testing.assert_allclose(single.action, decisions.action[0], atol=tolerance)
    np.testing.assert_allclose(
        scaled.filter_batch([0] * 3, proposals).action, decisions.action, atol=tolerance
    )
    assert_best(
        single.action, proposals[0], ranked, solution or programmes([], ranked, n), tolerance
    )
    assert single.broken == pytest.approx(decisions[0].broken, abs=tolerance)
    if solution is None:
        assert single.status is sk.Status.FALLBACK
    elif single.status is not sk.Status.FALLBACK:  # which a safe set with no inside may end in
        assert all((G @ single.action <= h).all() for G, h in hard)
        told = [single.broken.get(f"c{len(hard) + i}", 0) for i in range(len(soft))]
        assert told == pytest.approx(solution[0], abs=tolerance)
        assert (single.status is sk.Status.RELAXED) == any(told)


class Unhelpful(sk.Projector):
    name = "unhelpful"

    def project(self, problem):
        return sk.Projection(problem.proposals * 0 + BOUND)


@pytest.mark.parametrize("seed", range(12))
def test_a_projector_that_ignores_the_problem_changes_nothing(seed):
    _, n, hard, soft, proposals = draw(seed)
    if solution := programmes(hard, ranked := list(map(apart, soft)), n):
        action = (
            shield_of(n, hard, soft, float, projector=Unhelpful()).filter(0, proposals[0]).action
        )
        found = [violation(costs, action) for costs in ranked]
        assert found == pytest.approx(solution[0], abs=1e-6)


@pytest.mark.parametrize("brought", [False, True])
def test_the_default_projector_is_not_asked_behind_a_constraints_own(brought, monkeypatch):
    """A constraint brings a projector where the default would take far too long."""

    class OutOfReach(sk.Constraint):
        name = "out of reach"

        def cost(self, observations, actions):
            return np.cosh(actions[:, 0])

        def projector(self):
            return Unhelpful() if brought else None

    asked, project = [], Lagrangian.project
    monkeypatch.setattr(Lagrangian, "project", lambda *given: asked.append(1) or project(*given))
    spaces, own = (Discrete(1), Box(-BOUND, BOUND, (1,))), None if brought else Unhelpful()
    shield = sk.Shield(*spaces, [OutOfReach()], own, fallback="least_unsafe")
    assert shield.filter(0, [1.0]).status is sk.Status.FALLBACK
    assert bool(asked) != brought


def test_a_users_projector_chooses_among_the_best_actions():
    class Highest(sk.Projector):
        name = "highest"

        def project(self, problem):
            grid = np.stack(np.meshgrid(*[np.arange(-3.0, 4)] * 2), -1).reshape(-1, 2)
            safe = problem.take(np.zeros(len(grid), int)).is_safe(grid)
            return sk.Projection([grid[np.where(safe, grid[:, 1], -9).argmax()]], [safe.any()])

    hard, soft = [(np.array([[1.0, 0]]), np.ones(1))], [(np.array([[-1.0, 0]]), np.full(1, -2.0))]
    decision = shield_of(2, hard, soft, float, projector=Highest()).filter(0, [0.0, 0.0])
    assert (decision.action.tolist(), decision.broken) == ([1, 3], {"c1": 1})


def opaque(constraint, name, flat=lambda action: action):
    G, h = constraint

    def rows(observation, action):
        return G @ np.array([float(x) for x in flat(action)]) - h  # `float` stops any tracing

    return sk.limit(rows, at_most=0, name=name)


@pytest.mark.parametrize("seed", range(12))
def test_the_search_finds_the_same_for_functions_that_hide_their_form(seed):
    _, n, hard, soft, proposals = draw(seed)
    if solution := programmes(hard, ranked := list(map(apart, soft)), n):
        constraints = [opaque(c, f"h{i}") for i, c in enumerate(hard)]
        constraints += [sk.soft(opaque(c, f"s{i}")) for i, c in enumerate(soft)]
        shield = sk.Shield(Discrete(1), Box(-BOUND, BOUND, (n,), float), constraints)
        action = shield.filter(0, proposals[0]).action
        found = [violation(costs, action) for costs in ranked]
        assert found == pytest.approx(solution[0], abs=1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_mixed_actions_take_the_best_over_every_setting_of_the_switch(seed):
    _, n, hard, soft, proposals = draw(seed)
    ranked, rest = list(map(apart, soft)), [(-BOUND, BOUND)] * (n - 1)
    each = [programmes(hard, ranked, n, [(gear, gear), *rest]) for gear in (-1, 0, 1)]
    if n > 1 and any(each):
        least = min(np.round(solution[0], 7).tolist() for solution in each if solution)
        space = Dict(gear=Discrete(3, start=-1), power=Box(-BOUND, BOUND, (n - 1,), float))
        constraints = [Halfspaces(*c, name=f"h{i}") for i, c in enumerate(hard)]
        constraints += [sk.soft(Halfspaces(*c, name=f"s{i}")) for i, c in enumerate(soft)]
        proposal = {"gear": 0, "power": proposals[0, 1:]}
        action = sk.Shield(Discrete(1), space, constraints).filter(0, proposal).action
        flat = np.r_[action["gear"], action["power"]]
        assert [violation(costs, flat) for costs in ranked] == pytest.approx(least, abs=1e-6)


def in_words(costs, name):
    def row(g, limit):
        return " + ".join([f"{x} * a{i}" for i, x in enumerate(g)]) + f" - {limit}"

    sides = [[row(*pair) for pair in zip(G, h, strict=True)] for G, h in costs]
    sides = [f"max({', '.join(rows)})" if len(rows) > 1 else rows[0] for rows in sides]
    return sk.rule(" and ".join(f"{side} <= 0" for side in sides), name=name)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64]))
def test_rules_in_words_count_the_largest_of_their_sides_once(seed, dtype):
    _, n, hard, soft, proposals = draw(seed)
    ranked = [[soft[0], *apart(soft[-1])], *([each] for each in soft[1:])]
    solution, tolerance = programmes(hard, ranked, n), 1e-3 if dtype is np.float32 else 1e-6
    assume(solution and all(G.any() for G, _ in hard + soft))
    rules = [in_words([each], f"h{i}") for i, each in enumerate(hard)]
    rules += [sk.soft(in_words(costs, f"s{i}")) for i, costs in enumerate(ranked)]
    names = [f"a{i}" for i in range(n)]
    shield = sk.Shield(Discrete(1), Box(-BOUND, BOUND, (n,), dtype), rules, action_names=names)
    decisions = [shield.filter(0, proposals[0]), *shield.filter_batch([0, 0], proposals[1:])]
    for decision, proposal in zip(decisions, proposals, strict=True):
        assert_best(decision.action, proposal, ranked, solution, tolerance)
        told = [decision.broken.get(f"s{i}", 0) for i in range(len(ranked))]
        assert told == pytest.approx(solution[0], abs=tolerance)


@pytest.mark.parametrize("seed", range(16))
def test_rules_in_words_on_mixed_actions_give_way_exactly_and_with_no_search(seed, monkeypatch):
    from shieldkit_plugins.solvers import nearest

    _, n, hard, soft, proposals = draw(seed)
    ranked, rest = list(map(apart, soft)), [(-BOUND, BOUND)] * (n - 1)
    each = [programmes(hard, ranked, n, [(gear, gear), *rest]) for gear in (-1, 0, 1)]
    if n > 1 and any(each):
        least = min(np.round(solution[0], 7).tolist() for solution in each if solution)
        numbers = {f"a{i}": Box(-BOUND, BOUND, (), float) for i in range(1, n)}
        rules = [in_words([rows], f"h{i}") for i, rows in enumerate(hard)]
        rules += [sk.soft(in_words(costs, f"s{i}")) for i, costs in enumerate(ranked)]
        shield = sk.Shield(Discrete(1), Dict(a0=Discrete(3, start=-1), **numbers), rules)
        # Trying points by the hundred takes a tenth of a second, and linear rules have no need.
        monkeypatch.setattr(nearest, "search", None)
        proposed = {"a0": np.array([-1, 0, 1]), **dict(zip(numbers, proposals.T[1:], strict=True))}
        actions = shield.filter_batch([0, 0, 0], proposed).action
        for flat in np.column_stack(list(actions.values())):
            assert [violation(costs, flat) for costs in ranked] == pytest.approx(least, abs=1e-5)
