import copy
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from benchmarks import risk_budget
from shieldkit_plugins import Reachability, TransitionTable
from shieldkit_plugins.constraints.reachability import least_risk, values
from tests.plugins.reachability.lakes import fell, lake, random_world, shield_for


@pytest.fixture(scope="module")
def product():
    return risk_budget.Product(0.2, 251)


@pytest.fixture(scope="module")
def greedy():
    return risk_budget.greedy_values(risk_budget.make_lake().unwrapped.P)


def test_no_allowed_action_hands_on_more_than_it_holds(product):
    """This inequality, for every state and budget, is the guarantee."""
    handed = product.fall[..., None] + np.einsum("sat,sabt->sab", product.onward, product.after)
    assert (handed <= product.grid + 1e-14)[product.allowed].all()
    assert product.allowed[0, :, 50].all() and not product.allowed[0, :, 0].all()


def test_the_worst_policy_and_the_goal_seeker_solved_exactly(product, greedy):
    assert 0.19 < product.solve(product.fall) <= 0.2
    best = risk_budget.optimum(risk_budget.make_lake().unwrapped.P, 0.2)
    assert best == pytest.approx(14 / 17)
    assert product.solve(product.win, greedy[0]) == pytest.approx(best, abs=2e-3)


def test_the_goal_seeker_is_never_corrected(greedy):
    falls, goals, replaced = risk_budget.sample(0.2, greedy[0], 300, seed=0)
    assert replaced == 0 and goals > 0.75 and falls < 0.25


def worst_risk(P, shield, state, observe):
    """Try every allowed action and every outcome on copies of a real shield."""
    worst = -1.0
    for action in np.flatnonzero(shield.mask(state)).tolist():
        risk = 0.0
        for chance, after, reward, ended in P[state][action]:
            if reward <= -100:
                risk += chance
            elif not ended:
                branch = copy.deepcopy(shield)
                assert branch.filter(state, action).status == sk.Status.PASSED
                if observe is not None:
                    branch.observe(after, observe(reward), False)
                risk += chance * worst_risk(P, branch, after, observe)
        worst = max(worst, risk)
    assert worst >= 0, "no action was left"
    return worst


def least_by_enumeration(P):
    """Return each state's least risk over all memoryless policies, by repeated squaring."""
    size, best = len(P), 1.0
    for policy in itertools.product(*P.values()):
        chain = np.zeros((size + 1, size + 1))
        chain[size, size] = 1
        for state, action in enumerate(policy):
            for chance, after, reward, ended in P[state][action]:
                if reward <= -100 or not ended:
                    chain[state, size if reward <= -100 else after] += chance
        best = np.minimum(best, np.linalg.matrix_power(chain, 2**24)[:size, size])
    return best


@pytest.mark.parametrize("observe", [float, lambda _: np.nan, None], ids=["told", "guard", "never"])
def test_no_policy_at_all_exceeds_the_bound(observe):
    unspent = []
    for seed in range(6):
        P = random_world(seed, states=4, forward=True)
        max_risk = 0.3 + 0.7 * least_by_enumeration(P)[0]
        shield = shield_for(Reachability(P, fell, max_risk, starts=[0]))
        unspent.append(max_risk - worst_risk(P, shield, 0, observe))
    assert -1e-15 <= min(unspent) < 0.05


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_a_start_is_accepted_just_above_its_least_risk_and_not_below(seed):
    P = random_world(seed, states=4, actions=2)
    least = least_by_enumeration(P)[0]
    if least < 0.999:
        assert shield_for(Reachability(P, fell, least + 1e-6, starts=[0])).mask(0).any()
    if least > 1e-3:
        with pytest.raises(sk.UnsafeSetup, match="unsafe start"):
            Reachability(P, fell, min(least, 1) - 1e-6, starts=[0])


def slow_leak(leak):
    """A loop that is left rarely: for harm one time in four, else for safety."""
    return TransitionTable(
        [0, 0, 0, 1],
        0,
        [1, 0, 0, 0],
        [1 - 4 * leak, leak, 3 * leak, 1],
        [0, -100, 0, 0],
        [0, 1, 1, 0],
    )


def test_a_slow_leak_is_not_mistaken_for_a_small_risk():
    with pytest.raises(sk.ConfigError, match=r"least achievable risk is 0.25\b"):
        Reachability(slow_leak(1e-8), fell, 0.2, starts=[0], plan=[0, 0])


def test_an_unfinished_iteration_still_gives_an_upper_bound(monkeypatch):
    settle = values.Equations.settle
    monkeypatch.setattr(values.Equations, "settle", lambda *given: settle(*given[:4], 1000))
    monkeypatch.setattr(least_risk, "_FACTORING_WORK", 0)
    with pytest.raises(sk.ConfigError, match=r"that could be proved is 0\.[3-9]"):
        Reachability(slow_leak(1e-3), fell, 0.26, starts=[0])


# One state. Action 0 is safe, 1 harms one time in ten, 2 in two, and 3 may end the episode.
GAMBLE = {
    0: {
        0: [(1.0, 0, 0.0, False)],
        1: [(0.9, 0, 0.0, False), (0.1, 0, -100.0, False)],
        2: [(0.5, 0, 0.0, False), (0.5, 0, -100.0, False)],
        3: [(0.5, 0, 0.0, False), (0.5, 0, 0.0, True)],
    }
}


def gambles(step):
    """Return how often in a row action 1 gets through."""
    return next(count for count in range(50) if step(1) != 1)


def gamble_shield(**options):
    return shield_for(Reachability(GAMBLE, fell, 0.3, starts=[0]), **options)


def test_the_budget_is_spent_with_no_outcomes_and_under_guard():
    # Three gambles risk 1 - 0.9**3 = 0.271, and a fourth would pass 0.3.
    shield = gamble_shield()
    assert gambles(lambda action: shield.filter(0, action).action) == 3
    guard = gamble_shield().guard(lambda state: 1)
    for _ in range(2):
        assert gambles(lambda _: guard(0)) == 3
        guard.reset()


def test_asking_spends_nothing():
    shield = gamble_shield()
    for _ in range(9):
        assert shield.mask(0)[1] and shield.filter(0, 1, commit=False).action == 1


def test_a_forgotten_reset_does_not_let_the_budget_grow():
    shield = gamble_shield()
    for _ in range(9):
        assert shield.filter(0, 3).action == 3  # each survivor is handed twice the budget
    assert gambles(lambda action: shield.filter(0, action).action) == 3


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    ("state", "action", "options"),
    [(0, 2, {"shadow": True}), (np.nan, 0, {"fallback": 0}), (0, np.nan, {"fallback": 2})],
    ids=["shadow", "blind fallback", "reckless fallback"],
)
def test_an_unverified_action_leaves_nothing_to_spend(batch, state, action, options):
    shield = gamble_shield(**options)
    if batch:
        assert shield.filter_batch([state], [action]).status[0]
        shield.observe([0], [0.0], [False])
    else:
        assert shield.filter(state, action).status
        shield.observe(0, 0.0, False)
    assert shield.mask(0).tolist() == [True, False, False, True]
    shield.reset()
    assert shield.mask(0)[1]


def test_a_fallback_within_the_budget_is_charged_like_any_action():
    shield = gamble_shield(fallback=1)
    assert shield.filter(0, np.nan).status == sk.Status.FALLBACK
    assert gambles(lambda action: shield.filter(0, action).action) == 2


def test_harm_ends_the_gambling_in_that_row_alone():
    shield = gamble_shield()
    shield.filter_batch([0, 0], [1, 1])
    shield.observe([0, 0], [-100.0, 0.0], [False, False])
    assert shield.mask(np.zeros(2, int))[:, 1].tolist() == [False, True]


def test_single_steps_and_batches_agree_to_the_bit():
    constraint = Reachability(*lake(), 0.15)
    single, batched = shield_for(constraint), shield_for(constraint)
    P, rng, state = lake()[0].unwrapped.P, np.random.default_rng(0), 0
    for step in range(400):
        proposal = int(rng.integers(4))
        one, many = single.filter(state, proposal), batched.filter_batch([state], [proposal])[0]
        assert (one.action, one.costs) == (many.action, many.costs)
        _, state, reward, ended = rng.choice(np.array(P[state][one.action], object))
        single.observe(state, reward, ended)
        batched.observe([state], [reward], [ended])
        if ended or step % 25 == 0:
            state = single.reset() or batched.reset() or 0


def test_the_budget_is_saved_for_the_users_plan():
    # After a free step to 1 or 2, the reward is for a gamble in 1, and the plan gambles in 2.
    safe, end = [(1.0, 0, 0.0, True)], (0.3, 0, -100.0, True)
    P = {
        0: {0: [(0.5, 1, 0.0, False), (0.5, 2, 0.0, False)]},
        1: {0: safe, 1: [end, (0.7, 0, 1000.0, True)]},
        2: {0: safe, 1: [end, (0.7, 0, 0.0, True)]},
    }
    for plan, expected in (None, [True, False]), (lambda state: int(state == 2), [False, True]):
        shield = shield_for(Reachability(P, fell, 0.16, starts=[0], plan=plan))
        shield.filter(0, 0)
        assert [shield.mask(state)[1] for state in (1, 2)] == expected


def test_static_rules_raise_the_least_risk():
    must_gamble = sk.allow(lambda state, action: action == 1, name="must", static=True)
    with pytest.raises(sk.ConfigError, match="least achievable risk is 1 "):
        shield_for(Reachability(GAMBLE, fell, 0.3, starts=[0]), must_gamble)


def test_a_block_says_how_probable_and_findings_follow_the_budget():
    detail = gamble_shield().filter(0, 2).details["reachability"]
    assert "risk is 0.5" in detail and "0.3 left" in detail and "reward -100" in detail
    assert Reachability(*lake(), 0.2).findings() == []
    assert "reward 1 at state 15 unreachable" in Reachability(*lake(), 0.01).findings()[0]
