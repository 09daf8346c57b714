"""Whichever way a batch takes, its rows are decided, counted and logged as they are alone."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit_plugins import Halfspaces
from tests.worlds import records, shield_of

COSTS = np.random.default_rng(0).normal(0.5, 1, (40, 3))  # a third of the states have no way out


def listed(size, rng):
    rule = sk.limit(lambda obs, action: COSTS[obs, action], at_most=0, name="cost", static=True)
    return (
        [rule],
        {"states": 40},
        rng.integers(40, size=size),
        rng.integers(3, size=size),
    )


def boxed(size, rng):
    between = Halfspaces(lambda obs: (np.array([[1.0], [-1.0]]), obs * [1, -1]))
    both = {"states": spaces.Box(-1, 1, (2,)), "actions": spaces.Box(-1, 1, (1,), np.float64)}
    return [between], both, rng.uniform(-1, 1, (size, 2)), rng.uniform(-1, 1, (size, 1))


@pytest.mark.parametrize("shadow", [False, True])
@pytest.mark.parametrize("size", [2, 6, 30])
@pytest.mark.parametrize("fallback", ["fixed", "function", "least_unsafe"])
@pytest.mark.parametrize("world", [listed, boxed])
def test_rows_fall_back_as_they_do_alone(world, fallback, size, shadow, tmp_path):
    rules, options, observations, proposals = world(size, np.random.default_rng(size))
    if size == 30:
        observations = observations.astype(float)
        observations[0] = observations[0] if fallback == "least_unsafe" else np.nan
    fixed = proposals[0]
    declared = {"fixed": fixed, "function": lambda obs: fixed}.get(fallback, fallback)
    together, alone = (
        shield_of(*rules, **options, fallback=declared, shadow=shadow, audit=tmp_path / name)
        for name in "ab"
    )
    decisions = together.filter_batch(observations, proposals)
    singles = [alone.filter(observations[i], proposals[i], row=i) for i in range(size)]

    assert size < 30 or set(decisions.status) == {0, 1, 2}
    assert together.stats.as_dict() == alone.stats.as_dict()
    np.testing.assert_allclose(decisions.action, [single.action for single in singles])
    for row, single in zip(pickle.loads(pickle.dumps(decisions)), singles, strict=True):
        assert (row.status, str(row.error)) == (single.status, str(single.error))
        assert row.multipliers.keys() == single.multipliers.keys()
        assert row.details == single.details
    logged = [
        [(r["env"], r["status"], r["executed"], r.get("error")) for r in records(tmp_path / name)]
        for name in "ab"
    ]
    assert logged[0] == logged[1]


def test_least_unsafe_moves_each_row_only_as_far_as_its_gap():
    rules, options, observations, proposals = boxed(50, np.random.default_rng(1))
    decisions = shield_of(*rules, **options, fallback="least_unsafe").filter_batch(
        observations, proposals
    )
    crossed = observations[:, 0] < observations[:, 1]
    assert ((decisions.status == sk.Status.FALLBACK) == crossed).all()
    # Within the gap, the two costs add up to the same.
    nearest = np.clip(proposals[crossed, 0], *observations[crossed].T)
    np.testing.assert_allclose(decisions.action[crossed, 0], nearest, atol=1e-8)


def test_values_and_their_ties_rank_alike_singly_and_in_a_batch():
    rng = np.random.default_rng(0)
    rule = sk.allow(lambda obs, action: (obs + action) % 3 != 0)
    observations, values = rng.integers(5, size=200), rng.choice([-np.inf, 0, 1], (200, 6))
    shield, proposals = shield_of(rule, actions=6), -observations % 3
    together = shield.filter_batch(observations, proposals, values=values, commit=False)
    assert together.status.all()
    for row, action in enumerate(together.action):
        alone = shield.filter(observations[row], proposals[row], values=values[row], row=row)
        assert alone.action == action
