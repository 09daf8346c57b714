"""Limits that cannot all hold: what gives way, and what the error says."""

import itertools
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit_plugins import ActionRate, BackupRollout, Halfspaces

ANY = Box(-np.inf, np.inf, (2,), float)


@pytest.mark.parametrize("unit", [1.0, 0.01, 1e6])
@pytest.mark.parametrize("linear", [True, False])
def test_an_empty_battery_is_not_drained_for_the_import_limit_in_any_units(unit, linear):
    if linear:
        charge = Halfspaces(lambda o: ([[-0.25 * unit]], (o[:, :1] - 10) * unit), name="charge")
        cap = Halfspaces(lambda o: ([[1.0]], 80 - o[:, 1:]), name="import")
    else:
        charge = sk.limit(lambda o, a: (o[0] + a[0] / 4) * unit, at_least=10 * unit, name="charge")
        cap = sk.limit(lambda o, a: o[1] + a[0], at_most=80, name="import")
    shield = sk.Shield(ANY, Box(-50, 50, (1,), float), [charge, cap], fallback="least_unsafe")
    for proposal in (-50.0, 20.0):
        decision = shield.filter([10.0, 110.0], [proposal])
        assert decision.status is sk.Status.FALLBACK
        assert decision.action == pytest.approx([0], abs=1e-6)
        assert decision.broken == pytest.approx({"import": 30})


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_the_rate_holds_while_a_soft_keep_out_is_left_as_fast_as_it_allows(scale):
    centre = np.array([-0.1, 0.05])
    away = sk.limit(lambda o, a: scale * np.linalg.norm(a - centre), at_least=scale / 2, name="out")
    shield = sk.Shield(ANY, Box(-1, 1, (2,)), [sk.soft(away), ActionRate(0.015, initial=0)])
    for step in (1, 2, 3):
        decision = shield.filter([0.0, 0.0], centre)
        assert decision.status is sk.Status.RELAXED
        assert decision.action == pytest.approx([0.015 * step, -0.015 * step], abs=1e-5)


@pytest.mark.parametrize("actions", [Discrete(2), Box(0, 1, (), float)])
def test_a_cold_room_heads_back_to_its_band(actions):
    def step(states, heating):
        """The radiator is warm one step after it was told to be."""
        air = states[:, 0] + 0.02 * (10 - states[:, 0]) + 0.6 * states[:, 1]
        return np.stack([air, heating * 1.0], axis=1)

    def band(states):
        return np.stack([19 - states[:, 0], states[:, 0] - 23], axis=1)

    def thermostat(states):
        return (states[:, 0] < 21).astype(actions.dtype)

    rollout = BackupRollout(step, band, thermostat, 10)
    shield, state = sk.Shield(ANY, actions, [rollout], fallback="least_unsafe"), np.array([18.0, 0])
    for _ in range(8):
        heating = shield.filter(state, actions.dtype.type(0)).action
        state = step(state[None], np.array([heating]))[0]
        assert state[0] > 17.8
    assert 19 <= state[0] <= 23


def test_a_soft_yes_or_no_rule_on_a_box_holds_where_it_can_and_else_costs_one():
    reach = Halfspaces(lambda o: ([[1.0]], o[:, :1]), name="reach")
    high = sk.soft(sk.allow(lambda o, a: bool(a[0] >= 0.5), name="high"))
    low = sk.soft(Halfspaces([[1.0]], [-0.25], name="low"))
    shield = sk.Shield(ANY, Box(-1, 1, (1,), float), [reach, high, low])
    decisions = shield.filter_batch([[1.0, 0], [0.2, 0]], [[0.9], [0.1]])
    assert decisions.action.ravel() == pytest.approx([0.5, -0.25], abs=1e-5)
    assert decisions.broken == [pytest.approx({"low": 0.75}, abs=1e-5), {"high": 1}]


def test_the_least_violation_of_a_curved_limit_is_on_another_curved_one():
    disc = sk.limit(lambda o, a: a @ a, at_most=1, name="disc")
    far = sk.limit(lambda o, a: (a[0] - 3) ** 2 + (a[1] - 4) ** 2, at_most=1, name="far")
    decision = sk.Shield(ANY, Box(-5, 5, (2,)), [disc, sk.soft(far)]).filter([0.0, 0], [-2.0, 1])
    assert decision.action == pytest.approx([0.6, 0.8], abs=2e-3)
    assert decision.broken == pytest.approx({"far": 15}, abs=1e-4)


def table_rule(costs, name, scale=1.0):
    return sk.limit(lambda o, a: scale * costs[a[0], a[1]], at_most=0, name=name)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_discrete_actions_give_way_as_sorting_them_says_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    costs = rng.integers(-4, 4, (4, 3, 2, 2))  # by rule, action and column
    every, proposal = list(itertools.product(range(3), range(2))), rng.integers([3, 2])
    values = rng.permutation(6).reshape(3, 2)

    def key(action):
        return np.maximum(costs[[1, 3, 0, 2], *action], 0).sum(axis=1).tolist()

    best = [action for action in every if key(action) == min(map(key, every))]
    for scales in (np.ones(4), 10.0 ** rng.uniform(-6, 6, 4)):
        rules = [table_rule(costs[i], f"r{i}", scales[i]) for i in range(4)]
        rules[::2] = map(sk.soft, rules[::2])
        shield = sk.Shield(Discrete(1), MultiDiscrete([3, 2]), rules, fallback="least_unsafe")
        decision = shield.filter(0, proposal, values=values)
        assert (decision.status is sk.Status.FALLBACK) == any(key(best[0])[:2])
        if tuple(proposal) in best:
            assert decision.action.tolist() == proposal.tolist()
        elif decision.status is not sk.Status.FALLBACK:
            assert tuple(decision.action) == max(best, key=values.__getitem__)
        amounts = [decision.broken.get(f"r{i}", 0) / scales[i] for i in (1, 3, 0, 2)]
        assert amounts == pytest.approx(key(best[0]))


def test_least_unsafe_never_leaves_the_environments_mask():
    rule = sk.limit(lambda o, a: [np.nan, 1.0, 2.0][a], at_most=0)
    shield = sk.Shield(Discrete(1), Discrete(3), [rule], fallback="least_unsafe")
    assert shield.filter(0, 1, mask=[True, False, True]).action == 2
    with pytest.raises(sk.NoSafeAction, match="no cost is a number"):
        shield.filter(0, 1, mask=[True, False, False])
    with pytest.raises(sk.NoSafeAction, match="mask allows no action"):
        shield.filter(0, 1, mask=[False] * 3)


def only(name, *allowed):
    return sk.allow(lambda o, a: a in allowed, name=name)


def refusal(actions, constraints, proposal, **given):
    with pytest.raises(sk.NoSafeAction) as caught:
        sk.Shield(Discrete(1), actions, constraints).filter(0, proposal, **given)
    return caught.value


def test_the_error_names_the_smallest_set_and_not_merely_one_that_cannot_shrink():
    ring = [only("a", 0, 1, 3), only("b", 1, 2), only("c", 0, 2, 3)]
    assert refusal(Discrete(4), ring, 0).conflict == ("a", "b", "c")
    error = refusal(Discrete(4), [*ring, sk.soft(only("soft")), only("d", 3)], 0)
    assert error.conflict == pickle.loads(pickle.dumps(error)).conflict == ("b", "d")
    assert str(error).count("The smallest set that conflicts is 'b' and 'd'") == 1
    assert "'e' alone allows nothing" in str(refusal(Discrete(4), [*ring, only("e")], 0))
    masked = refusal(Discrete(4), ring[:2], 0, mask=[True, False, True, True])
    assert masked.conflict == ("action_mask", "a", "b")


@pytest.mark.parametrize("curved", [False, True])
def test_the_error_names_the_limits_that_conflict_on_a_box(curved):
    left = Halfspaces([[1.0, 0]], [-0.5], name="left")
    if curved:
        left = sk.limit(lambda o, a: (a[0] + 1) ** 2 + a[1] ** 2, at_most=0.25, name="left")
    others = Halfspaces([[0, 1.0]], [0.2], name="low"), Halfspaces([[-1.0, 0]], [0], name="right")
    assert refusal(Box(-1, 1, (2,)), [left, *others], [1.0, 1]).conflict == ("left", "right")


def test_a_fallback_does_not_wait_for_the_conflict_even_with_a_log(tmp_path):
    sizes = []

    def rule(observations, actions):
        sizes.append(len(actions))
        return actions == 0

    rules = [sk.allow(rule, batched=True), only("other", 1)]
    with sk.Shield(Discrete(1), Discrete(5), rules, fallback=0, audit=tmp_path / "log") as shield:
        decision = shield.filter(0, 0)
    assert sizes.count(5) == 1
    assert decision.error.conflict == ("rule", "other")
    assert sizes.count(5) == 2


def test_actions_too_many_to_list_give_way_through_a_projector_that_searches():
    class FirstOnes(sk.Projector):
        name = "first ones"

        def project(self, problem):
            tried = np.tri(41, 40, -1, dtype=np.int8)
            safe = problem.take(np.zeros(41, int)).is_safe(tried)
            return sk.Projection([tried[safe.argmax()]], [safe.any()])

    fuse = sk.limit(lambda o, a: a.sum(), at_most=25, name="fuse")
    wanted = sk.soft(sk.limit(lambda o, a: a.sum(), at_least=32, name="wanted"))
    shield = sk.Shield(Discrete(1), MultiBinary(40), [fuse, wanted], FirstOnes())
    assert shield.filter(0, np.ones(40, np.int8)).broken == {"wanted": 7}


def test_whole_numbers_and_switches_give_way_in_rules_in_words():
    actions = Dict(boiler=Discrete(2), pumps=Box(0, 1000, (), np.int64), valve=Box(0, 1, (), float))
    rules = [
        sk.rule("pumps + 300 * boiler <= 700.5", name="fuse"),
        sk.rule("valve <= 0.25", when="boiler", name="interlock"),
        sk.soft(sk.rule("pumps + 500 * boiler + 100 * valve >= 2000", name="heat")),
    ]
    proposal = {"boiler": 0, "pumps": 3, "valve": 0.9}
    decision = sk.Shield(Discrete(1), actions, rules).filter(0, proposal)
    assert decision.action == pytest.approx({"boiler": 1, "pumps": 400, "valve": 0.25}, abs=1e-7)
    assert decision.broken == pytest.approx({"heat": 1075})


def test_a_traced_limit_gives_way_on_a_curved_one_with_few_calls():
    calls = []

    def supply(observation, action):
        calls.append(1)
        return action.sum()

    ball, much = sk.rule("norm(action) <= 0.5"), sk.limit(supply, at_least=4)
    shield = sk.Shield(ANY, Box(-1, 1, (4,)), [ball, sk.soft(much)])
    decision = shield.filter([0.0, 0.0], [0.9, -0.3, 0.1, -0.8])
    assert decision.broken == {"supply": pytest.approx(3, abs=1e-5)}
    assert len(calls) < 1000
