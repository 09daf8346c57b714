"""Compiled look-ahead against the plain NumPy loop, which has tests of its own."""

import pickle

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from examples import cartpole, point_mass
from shieldkit.envs.point_mass import advance, brake, intrusion
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.spaces import action_set, observation_set
from shieldkit_plugins import BackupRollout, Barrier

POLE = gym.make("CartPole-v1").observation_space, spaces.Discrete(2)
MASS = spaces.Box(-6, 6, (4,), np.float64), spaces.Box(-1, 1, (2,), np.float64)
SINGLE = spaces.Box(-6, 6, (4,)), spaces.Box(-1, 1, (2,))
INNER, OUTER = np.random.default_rng(0).normal(size=(2, 40, 6)) / 20


def network(x, a):
    return advance(x, a) + np.tanh(np.hstack([x, a]) @ INNER.T) @ OUTER[:, :4]


def blind(x, a):
    return np.where(x[:, :1] > 2.6, np.nan, advance(x, a))


def rollout(*functions, **given):
    return lambda **options: BackupRollout(*functions, **given, **options)


ON_POLE = cartpole.step, cartpole.cost, cartpole.backup
JOBS = {
    "cartpole": (POLE, rollout(*ON_POLE, 60, terminal=cartpole.calm)),
    "no terminal": (POLE, rollout(*ON_POLE, 9, margin=0.05)),
    "one step": (POLE, rollout(*ON_POLE, 1, terminal=lambda x: x[:, 0] > 0)),
    "mass": (MASS, rollout(advance, intrusion, brake, 25, terminal=point_mass.at_rest)),
    "float32": (SINGLE, rollout(advance, intrusion, lambda x: -0.7 * x[:, 2:], 20, margin=0.3)),
    "network": (MASS, rollout(network, intrusion, brake, 8)),
    "diverging": (MASS, rollout(blind, intrusion, brake, 20)),
    "barrier": (SINGLE, lambda **options: Barrier(network, intrusion, 0.2, margin=0.01, **options)),
}


def bound(sides, constraint):
    return constraint.bind(sk.Context(observation_set(sides[0]), action_set(sides[1])))


def drawn(sides, count):
    generator = np.random.default_rng(0)
    if sides is POLE:
        x = generator.uniform(-1, 1, (count, 4)) * [2.4, 1, 0.2, 1.5]
        return x, generator.integers(2, size=count)
    x = generator.uniform(-1, 1, (count, 4)) * [4, 4, 1.5, 1.5]
    actions = generator.uniform(-1, 1, (count, 2))
    actions[::3] = (-0.7 * x[::3, 2:]).clip(-1, 1)  # one backup's own
    return x, actions.astype(sides[1].dtype).astype(float)


@pytest.mark.parametrize("job", JOBS)
def test_all_three_ways_give_the_same_costs(job):
    sides, make = JOBS[job]
    x, actions = drawn(sides, 90)
    plain, default, static = (
        bound(sides, make(**o)) for o in ({"trace": False}, {}, {"static": True})
    )
    assert all(each.compiled for each in default.compilations() + static.compilations())
    expected = plain.cost(x, actions)
    assert 0 < (expected <= 0).all(axis=1).mean() < 1
    for costs in (
        pickle.loads(cloudpickle.dumps(static)).cost(x, actions),
        np.vstack([default.cost(x[at : at + 3], actions[at : at + 3]) for at in range(0, 90, 3)]),
    ):
        unknown = np.isnan(expected).any(axis=1)
        assert (np.isnan(costs).any(axis=1) == unknown).all()
        np.testing.assert_allclose(costs[~unknown], expected[~unknown], rtol=1e-9, atol=1e-12)
    assert default.graph() is not None


@pytest.mark.parametrize("job", ["mass", "network", "barrier"])
def test_gradients_match_differences(job):
    rule = bound(MASS, JOBS[job][1](static=True))
    x, actions = drawn(MASS, 30)
    _, gradients = rule.graph().linearize(x, NO_EXTRA, actions)
    for axis, move in enumerate(1e-6 * np.eye(2)):
        with np.errstate(invalid="ignore"):
            slopes = (rule.cost(x, actions + move) - rule.cost(x, actions - move)) / 2e-6
        np.testing.assert_allclose(gradients[..., axis], np.nan_to_num(slopes), atol=1e-5)


def test_one_call_of_each_function_confirms_a_rollout():
    calls = []

    def step(x, a):
        calls.append(len(x))
        return cartpole.step(x, a)

    rule = bound(POLE, BackupRollout(step, cartpole.cost, cartpole.backup, 30))
    calls.clear()
    rule.cost(np.zeros((1, 4)), np.array([1]))
    assert calls == [30]


@pytest.mark.parametrize("changed", ["step", "cost", "backup", "terminal"])
@pytest.mark.parametrize("size", [1e-11, 0.2])
def test_a_change_in_any_function_applies_at_once(changed, size):
    shift = dict.fromkeys(["step", "cost", "backup", "terminal"], 0.0)
    make = rollout(
        lambda x, a: advance(x, a) + shift["step"],
        lambda x: intrusion(x) + 100 * shift["cost"],
        lambda x: 0.5 * brake(x) + shift["backup"],
        12,
        terminal=lambda x: abs(x[:, 2:]) - 0.3 + shift["terminal"],
    )
    plain, traced = bound(MASS, make(trace=False)), bound(MASS, make())
    x, actions = drawn(MASS, 8)
    for turn in range(1, 7):
        shift[changed] = turn * size
        np.testing.assert_array_equal(traced.cost(x, actions), plain.cost(x, actions))
        np.testing.assert_allclose(traced.cost(x, actions), plain.cost(x, actions), atol=1e-13)
    assert traced.compilations()[0].compiled is (size < 0.1)


def test_a_lying_trace_lets_no_pole_fall():
    def optimistic(x, a):
        """Its trace says that the pole stays put where the cart is at -0.125."""
        following = cartpole.step(x, a)
        return (
            np.where(x[:, :1] == -0.125, x * [1, 0, 0, 0], following)
            if hasattr(x, "registers")
            else following
        )

    make = rollout(optimistic, cartpole.cost, cartpole.backup, 100, terminal=cartpole.calm)
    shield, fooled = (sk.Shield(*POLE, [make(static=static)]) for static in (False, True))
    leaning = [-0.125, 0, 0.12, 0.9]
    assert fooled.mask(leaning).all()
    for _ in range(6):
        assert shield.filter(leaning, 0).action == 1


def test_one_untraceable_function_is_named_and_the_rollout_still_works():
    sorting = BackupRollout(cartpole.step, lambda x: np.sort(cartpole.cost(x)), cartpole.backup, 50)
    shield = sk.Shield(*POLE, [sorting])
    reasons = {each.function: each.reason for each in shield.compilations()}
    assert "sort" in reasons["cost"] and "only together with its cost" in reasons["step"]
    assert shield.filter([0, 0, 0.12, 0.9], 0).action == 1
