import numpy as np
import pytest

import shieldkit as sk
from examples import cartpole
from shieldkit_plugins import DVAE, Dream
from tests.plugins.dvae import plants
from tests.plugins.dvae.plants import TINY, cartpole_model


def play(dream, policy, steps):
    observations, _ = dream.reset(seed=0)
    for _ in range(steps):
        before = observations
        observations, *rest = dream.step(policy(before))
        assert observations in dream.observation_space
        yield before, observations, *rest


def test_the_expert_lives_to_the_horizon_and_rows_reset_a_step_later():
    steps = list(play(Dream(cartpole_model(), 8, horizon=10), cartpole.backup, 12))
    rewards, terminated, truncated = (np.array([step[at] for step in steps]) for at in (2, 3, 4))
    assert not terminated.any() and truncated.all(axis=1).tolist() == [False] * 9 + [
        True,
        False,
        False,
    ]
    assert rewards[:, 0].tolist() == [1] * 10 + [0, 1]
    before, after = steps[3][:2]
    assert after == pytest.approx(cartpole.step(before, cartpole.backup(before)), abs=0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "unsure"), ({"false_alarm_rate": None, "cost": cartpole.cost}, "violation")],
)
def test_a_dream_ends_with_a_penalty_where_the_log_shows_no_failure(options, cause):
    dream = Dream(cartpole_model(), 8, penalty=7.0, **options)
    endings = 0
    for *_, rewards, terminated, _, infos in play(dream, lambda o: np.ones(8, int), 20):
        assert (rewards[infos[cause]] == -7).all() and terminated[infos[cause]].all()
        endings += infos[cause].sum()
    assert endings >= 8


def test_a_dreamt_courier_is_given_new_targets_and_cannot_be_paid_for_standing():
    dream = Dream(plants.courier_model(), 32, horizon=100)

    def pay(policy):
        return np.mean([step[2] for step in play(dream, policy, 60)])

    def first_target_only(observations):
        return np.where(observations[:, 2] == 0, -observations[:, 1], 0).astype(int)

    assert 0.1 < pay(lambda observations: np.array([plants.deliver(o) for o in observations])) < 0.4
    assert pay(first_target_only) < 0.05


def test_ending_early_does_not_pay_where_rewards_are_negative():
    assert Dream(cartpole_model()).penalty == 1
    assert Dream(cartpole_model(), reward=lambda o, a, n: -np.ones(len(a))).penalty == 101


def test_a_seed_repeats_and_a_mask_resets_some_rows():
    dream = Dream(plants.ball_model(), 4)
    first, second = ([s[1] for s in play(dream, lambda o: np.full((4, 2), 9.0), 3)] for _ in "ab")
    assert np.array_equal(first, second)
    observations, _ = dream.reset(options={"reset_mask": np.array([True, False, False, False])})
    assert (observations != second[-1]).any(axis=1).tolist() == [True, False, False, False]


def test_mistakes_are_named():
    log = plants.cartpole_log()[:600]
    unpaid = DVAE.fit(sk.Transitions(log.observations, log.actions, log.next_observations), **TINY)
    for model, options, words in [
        (unpaid, {}, "no rewards"),
        (cartpole_model(), {"horizon": 0}, "horizon"),
        (cartpole_model(), {"cost": lambda o: np.ones(len(o))}, "above 0 at every"),
        (cartpole_model(), {"starts": plants.ball_log()}, "was fitted to"),
    ]:
        with pytest.raises(sk.ConfigError, match=words):
            Dream(model, **options)
    with pytest.raises(sk.NotANumber):
        list(play(Dream(plants.ball_model(), 1), lambda o: np.full((1, 2), np.nan), 1))
