"""A barrier against errors that are chosen to hurt. The plant counts its own violations."""

import itertools
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit_plugins import Barrier

each_way = pytest.mark.parametrize(
    "way", [{}, {"static": True}, {"trace": False}], ids=["default", "static", "untraced"]
)
LINE, NUDGE = spaces.Box(-5.0, 5.0, (1,), np.float64), spaces.Box(-1.0, 1.0, (1,), np.float64)
ERRORS = {"delay": 2, "disturbance": [0.0005, 0.01], "noise": [0.004, 0.02]}
SIGNS = np.array(list(itertools.product([-1.0, 1.0], repeat=2)))


def swing(states, torques):
    speeds = states[:, 1] + 0.05 * (15 * np.sin(states[:, 0]) + 6 * torques[:, 0])
    return np.stack([states[:, 0] + 0.05 * speeds, speeds], axis=1)


def lean(states):
    """An ellipse around the upright, which reaches an angle of 0.3."""
    return states[:, 0] ** 2 + 0.25 * (states[:, 0] + 0.5 * states[:, 1]) ** 2 - 0.09


class Pendulum(gym.Env):
    """Its gusts raise the cost as far as they can. Its sensors hide that, or mislead at random."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-2, 2, (1,))

    def __init__(self, delay, disturbance, noise):
        self.delay, self.gusts, self.noise = delay, SIGNS * disturbance, SIGNS * noise
        self.violations, self.worst = 0, -np.inf

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.queue, self.steps = np.zeros(2), [np.zeros(1)] * self.delay, 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.queue.append(np.array(action, float))
        blown = swing(self.state[None], self.queue.pop(0)[None]) + self.gusts
        self.state, cost = blown[lean(blown).argmax()], lean(blown).max()
        self.violations, self.worst = self.violations + (cost > 0), max(self.worst, cost)
        readings, self.steps = self.state + self.noise, self.steps + 1
        chosen = lean(readings).argmin() if self.steps % 60 < 40 else self.np_random.integers(4)
        return readings[chosen].astype(np.float32), 0.0, False, False, {}


def pushed(env, steps):
    env.reset(seed=0)
    for step in range(steps):
        env.step(np.array([2.0 if step // 50 % 2 else -2.0], np.float32))
    return env.unwrapped


@each_way
def test_declared_errors_cause_no_violation_and_no_dead_end(way):
    env = sk.wrap(Pendulum(**ERRORS), [Barrier(swing, lean, 0.2, **ERRORS, **way)])
    plant = pushed(env, 200)
    assert plant.violations == env.shield.stats.model_errors == 0 and plant.worst > -0.03
    assert env.shield.compilations()[0].defines == ("static" in way)


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
@pytest.mark.parametrize("left_out", ["everything", *ERRORS])
def test_each_kind_of_error_does_harm_if_it_is_not_allowed_for(left_out):
    alone = dict.fromkeys(ERRORS, 0) | {left_out: ERRORS.get(left_out)}
    if left_out == "everything":
        assert pushed(Pendulum(**ERRORS), 50).violations > 30
        return
    blind = Barrier(swing, lean, 0.2, tolerance=np.inf, static=True)
    assert pushed(sk.wrap(Pendulum(**alone), [blind], fallback=[0.0]), 200).violations
    told = Barrier(swing, lean, 0.2, static=True, **alone)
    assert not pushed(sk.wrap(Pendulum(**alone), [told]), 200).violations


@each_way
def test_margins_are_those_worked_out_by_hand(way):
    def shield(rate, **errors):
        return sk.Shield(
            LINE, NUDGE, [Barrier(np.add, lambda x: 2 * (x - 1), rate, **errors, **way)]
        )

    # One reading and three steps can err, and a tenth is added.
    delayed = shield(1, delay=2, disturbance=0.01, noise=0.02)
    actions = [delayed.filter([0.0], [0.4]).action[0] for _ in range(3)]
    assert actions == pytest.approx([0.4, 0.4, 0.2 - 1.1 * (0.02 + 3 * 0.01)], abs=1e-6)
    details = delayed.filter([0.4], [1.0], commit=False).details["barrier"]
    assert "in 3 steps, when the action acts" in details and "estimate" in details
    # A reading at the limit calls for the rate's share of the noise, and not for all of it.
    noisy = shield(0.1, noise=0.02)
    assert noisy.filter([1.0], [0.4]).action == pytest.approx([-1.1 * 0.1 * 0.02], abs=1e-6)
    assert noisy.filter([0.0], [0.4]).action == pytest.approx([0.1], abs=1e-6)


@each_way
def test_an_error_widens_the_bound_for_every_later_decision(way):
    shield = sk.Shield(LINE, NUDGE, [Barrier(np.add, lambda x: x - 1, 1.0, **way)])
    assert shield.filter([0.5], [1.0]).action == pytest.approx([0.5], abs=1e-6)
    with pytest.warns(sk.ShieldWarning, match="allows for is now"):
        shield.observe([1.05], 0.0, False)
    shield.reset()
    for each in (shield, pickle.loads(pickle.dumps(shield))):
        assert each.filter([0.5], [0.45], commit=False).status == sk.Status.CORRECTED
        actions = each.filter_batch([[0.5]] * 2, [[1.0]] * 2, commit=False).action
        assert actions == pytest.approx(0.5 - 1.1 * 2 * 0.05, abs=1e-6)
    shield.filter([0.0], [0.5])
    with warnings.catch_warnings(action="ignore"):
        shield.observe([3.0], 0.0, False)
    with pytest.raises(sk.WrongModel):
        shield.filter([0.0], [0.0])


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
@pytest.mark.parametrize("static", [False, True])
def test_gusts_that_nobody_declared_are_learnt_before_they_do_harm(static):
    plant = Pendulum(0, ERRORS["disturbance"], 0)
    env = sk.wrap(plant, [Barrier(swing, lean, 0.2, static=static)])
    assert pushed(env, 200).violations == 0 and 0 < env.shield.stats.model_errors < 5


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
def test_a_widened_graph_that_is_too_large_leaves_the_functions_to_verify(monkeypatch):
    shield = sk.Shield(LINE, NUDGE, [Barrier(np.add, lambda x: x - 1, 1.0, static=True)])
    monkeypatch.setattr("shieldkit_plugins.constraints.lookahead.barrier._MOST_OPERATIONS", 1)
    shield.filter([0.0], [0.5])
    shield.observe([0.55], 0.0, False)
    assert shield.filter([0.5], [0.45]).action == pytest.approx([0.39], abs=1e-6)


@each_way
@pytest.mark.parametrize("soft", [False, True])
def test_mixed_and_discrete_actions(way, soft):
    def step(x, action):
        return x + action["push"] * (1 + action["gear"][:, None])

    rule = Barrier(step, lambda x: x - 1, 1.0, delay=1, disturbance=0.05, **way)
    actions = spaces.Dict(gear=spaces.Discrete(2), push=NUDGE)
    shield = sk.Shield(LINE, actions, [sk.soft(rule) if soft else rule])
    assert not shield.filter([0.0], {"gear": 1, "push": [0.2]}).status
    decision = shield.filter([0.0], {"gear": 1, "push": [1.0]})
    assert (
        decision.action["push"] == pytest.approx([(0.6 - 0.11) / 2], abs=1e-5) and decision.details
    )
    if soft:
        assert shield.filter([4.0], {"gear": 1, "push": [1.0]}).action["push"] < -0.999

    rule = Barrier(lambda x, a: x + 0.1 * a[:, None], lambda x: x - 1, 1.0, noise=0.15, **way)
    assert sk.Shield(LINE, spaces.Discrete(9), [rule]).mask([0.4]).sum() == 5
