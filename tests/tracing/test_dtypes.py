"""A `static` function's graph gives the function's own verdict, in any dtype of observation."""

import math
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import shieldkit as sk
from shieldkit_plugins import Halfspaces

PUSH = Box(-1, 1, (1,), np.float64)
# Each is a cap on the action. The first ones are reproduced in float32, and the rest cannot be.
REPRODUCED = [
    lambda x: 0.0 if x[0] >= 0.7 else 1.0,
    lambda x: np.where(x[0] + x[1] > 0.9, 0.0, 1.0),
    lambda x: 1 - x[0] / 3,
    lambda x: x[1] * float(x[0]) * math.cos(x[0]),
    lambda x: x[1] * max(x[0], 0.7),
    lambda x: (x**2).sum() / 2,
]
INEXACT = [
    lambda x: np.cos(x[0]),
    lambda x: x @ x / 2,
    lambda x: x[0] ** 2,
    lambda x: np.tile(x, 6).mean(),
    lambda x: x[1] * min(float(x[0]), np.float64(0.7)),
]


def observations(dtype):
    drawn = np.random.default_rng(0).uniform(0, 1, (20, 2))
    return np.vstack([[0.7, 0.2], [0.6, 0.3], np.float32([0.7, 0.2]), drawn]).astype(dtype)


@pytest.mark.parametrize("declared", [np.float32, np.float64])
@pytest.mark.parametrize("cap", REPRODUCED + INEXACT)
def test_a_static_limit_has_the_functions_own_costs(cap, declared):
    def excess(x, a):
        return a[0] - cap(x)

    rule = sk.limit(excess, at_most=0, static=True)
    shield = sk.Shield(Box(0, 1, (2,), declared), PUSH, [rule])
    (report,) = shield.compilations()
    defines = declared == np.float64 or cap in REPRODUCED
    assert report.compiled and report.defines == defines
    assert defines or (__file__ in report.line and "still verifies" in str(report))
    shield = pickle.loads(pickle.dumps(shield))
    for dtype in (np.float16, np.float32, np.float64):
        seen, full = observations(dtype), np.ones(1)
        batch = shield.filter_batch(seen, np.ones((len(seen), 1)))
        for x, cost, action in zip(seen, batch.costs["excess"], batch.action, strict=True):
            decision = shield.filter(x, full)
            assert decision.costs["excess"] == cost == pytest.approx(excess(x, full), abs=1e-15)
            assert -1e-6 < excess(x, decision.action) <= 1e-15 and excess(x, action) <= 1e-15


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_is_reproduced_without_calling_the_function(dtype):
    calls = []

    def heat(x, a):
        calls.append(0)
        return a * (x["level"][0] * x["gear"] >= 2.1)

    seen = Dict(gear=Discrete(4), level=Box(0, 1, (1,)))
    shield = sk.Shield(seen, Discrete(2), [sk.limit(heat, at_most=0, static=True)])
    given = [{"gear": 3, "level": np.array([level], dtype)} for level in (0.7, np.float32(0.7))]
    expected = [[True, heat(x, 1) <= 0] for x in given]
    calls.clear()
    assert [shield.mask(x).tolist() for x in given] == expected and not calls
    assert expected[1][1] == (dtype == np.float64)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("cap", [lambda x: 1 - x / 3, lambda x: 1.0 * (x < 0.7), np.cos])
def test_static_halfspaces_have_the_functions_own_rows(cap, dtype):
    def rows(x):
        return np.ones((1, 1)), cap(x[:, :1])

    plain, static = (
        sk.Shield(Box(0, 1, (2,)), PUSH, [Halfspaces(rows, static=s)]) for s in (False, True)
    )
    assert static.compilations()[0].defines == (cap is not np.cos)
    seen = observations(dtype)
    ours, theirs = (each.filter_batch(seen, np.ones((len(seen), 1))) for each in (static, plain))
    np.testing.assert_array_equal(ours.action, theirs.action)
