"""What a `LearnedLinear` learns inside a shield, and the steps that it must not learn from."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from examples.learned_ball import follow, walls
from shieldkit.model_files import load_model
from shieldkit.rollout import rollout
from shieldkit_plugins import LearnedLinear
from tests.plugins.learned_linear.test_learned_linear import PLANE, STICK, drawn, straight, top
from tests.plugins.learned_linear.test_table import lake, near_hole


@pytest.fixture(scope="module")
def line():
    return LearnedLinear.fit(drawn(straight, size=400), top, 0.01)


def stepped(shield, x, change):
    action = shield.filter([x, 0.1], [4.0]).action
    shield.observe([x + change(x, action[None])[0], 0.1], 0.0, False)


def allowed(shield):
    return shield.filter([0.45, 0.1], [4.0], commit=False).action[0]


def test_an_error_past_the_margin_widens_it_in_that_shield_alone(line):
    shield, other, restored = (sk.Shield(PLANE, STICK, [line]) for _ in range(3))
    stepped(shield, 0.0, straight)
    assert allowed(shield) == allowed(other) and shield.stats.model_errors == 0
    with pytest.warns(sk.ShieldWarning, match="0.04 above the prediction.*now wider"):
        stepped(shield, 0.0, lambda x, u: straight(x, u) + 0.04)
    # 0.45 + 0.1 (u - 2) + 0.009, with 1.5 times that error, is at most 0.5.
    assert (allowed(shield), allowed(other)) == pytest.approx((1.81, 2.31), abs=1e-6)
    restored.constraints[0].relearn(shield.constraints[0].learnt())
    assert allowed(restored) == allowed(shield)


def test_an_error_that_no_action_could_make_up_for_is_a_wrong_model(line):
    shield = sk.Shield(PLANE, STICK, [line])
    with pytest.warns(sk.ShieldWarning, match="fit a new log"):
        stepped(shield, -0.5, lambda x, u: straight(x, u) + 0.5)
    with pytest.raises(sk.WrongModel):
        shield.filter([0.2, 0.1], [0.0])
    shield.reset()
    assert allowed(shield) == pytest.approx(2.31, abs=1e-6)


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
def test_a_policy_that_creeps_into_a_drift_beyond_the_log_stays_inside():
    log = drawn(straight)
    shield = sk.Shield(
        PLANE, STICK, [LearnedLinear.fit(log[abs(log.observations[:, 0]) < 0.1], top, 0.05)]
    )

    def drifting(x, u):
        return straight(x, u) + 0.35 * max(0.0, x - 0.1)

    x, path = 0.0, []
    for _ in range(200):
        action = shield.filter([x, 0.1], [2.05]).action
        path.append(x := x + drifting(x, action[None])[0])
        shield.observe([x, 0.1], 0.0, False)
    assert 0.25 < max(path) <= 0.5


def test_a_table_learns_a_slip_that_its_log_lacked():
    learned = LearnedLinear.fit(sk.record(lake(), lambda _: 0, 2000, explore=1.0), near_hole)
    shield = sk.Shield(lake().observation_space, lake().action_space, [learned])
    assert shield.filter(1, 2).status == sk.Status.PASSED
    with pytest.warns(sk.ShieldWarning, match="the table now allows for that"):
        shield.observe(5, 0.0, True)
    shield.reset()
    assert shield.mask(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("flag", ["terminated", "truncated", "episodes"])
def test_rows_that_hold_the_next_episodes_start_are_left_out(flag):
    log = sk.record(gym.make("shieldkit/Ball-v0", max_episode_steps=100), follow, 2000, 0, 0.3)
    chained = np.vstack([log.observations[1:], log.next_observations[-1:]])
    ends = {flag: log.episodes if flag == "episodes" else log.truncated | log.terminated}
    spoilt = sk.Transitions(log.observations, log.actions, chained, **ends)
    clean, report = (LearnedLinear.fit(each, walls).report for each in (log, spoilt))
    assert report.model == "linear" and 19 <= report.left_out <= 20
    assert report.signals[0].margin == pytest.approx(clean.signals[0].margin, rel=0.1)


def test_a_saved_model_holds_no_row_of_its_log(line, tmp_path):
    line.save(tmp_path / "model")
    probes = load_model(tmp_path / "model", "learned_linear", 2).arrays["probes.0"]
    assert not np.isin(probes[:, 0], drawn(straight, size=400).next_observations).any()


class Boiler(gym.Env):
    observation_space = spaces.Box(-9, 9, (1,), np.float64)
    action_space = spaces.Dict(burner=spaces.Discrete(2), fan=spaces.Box(0, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        self.heat = np.zeros(1)
        return self.heat, {}

    def step(self, action):
        self.heat = 0.95 * self.heat + 0.2 * action["burner"] - 0.2 * action["fan"]
        return self.heat, 0.0, False, False, {}


def test_mixed_actions_have_a_gain_for_each_choice_and_amount():
    def flat_out(_):
        return {"burner": 1, "fan": np.zeros(1, np.float32)}

    learned = LearnedLinear.fit(sk.record(Boiler(), flat_out, 400, explore=1.0), top, 0.01)

    def hottest(env):
        return max(step.next_observation[0] for step in rollout(env, flat_out, 20, 0))

    assert hottest(Boiler()) > 2 and 0.48 < hottest(sk.wrap(Boiler(), [learned])) <= 0.5
