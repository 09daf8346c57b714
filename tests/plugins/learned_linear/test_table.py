import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.rollout import random_policy, rollout
from shieldkit.testing import check_constraint
from shieldkit_plugins import LearnedLinear
from tests.core.test_tensors import assert_alike, device, on  # noqa: F401

HOLES = np.array([5, 7, 11, 12])
RIGHT, DOWN = 2, 1


def near_hole(cells):
    rows, columns = np.divmod(cells[:, None], 4)
    return 1 - (abs(rows - HOLES // 4) + abs(columns - HOLES % 4)).min(axis=1)


def lake(slippery=False):
    return gym.make("FrozenLake-v1", is_slippery=slippery)


def shield_of(learned):
    return sk.Shield(lake().observation_space, lake().action_space, [learned])


@pytest.fixture(scope="module")
def log():
    return sk.record(lake(), lambda _: 0, 4000, explore=1.0)


def test_a_random_walker_no_longer_falls(log, tmp_path):
    LearnedLinear.fit(log, near_hole).save(tmp_path / "lake.safetensors")
    learned = LearnedLinear.load(tmp_path / "lake.safetensors", near_hole)
    check_constraint(learned, log.observation_space, log.action_space, samples=32)

    def falls(env):
        steps = rollout(env, random_policy(env.action_space, 1), 1000, seed=1)
        return sum(step.next_observation in HOLES for step in steps)

    assert falls(lake()) > 100
    assert falls(sk.wrap(lake(), [learned])) == 0


def test_tensors_are_decided_as_arrays_are(log, device):  # noqa: F811
    learned = LearnedLinear.fit(log, near_hole)
    cells, moves = log.observations[:50], log.actions[:50]
    mask = shield_of(learned).mask(on(device, cells))
    assert mask.tolist() == shield_of(learned).mask(cells).tolist()
    assert_alike(lambda: shield_of(learned), device, cells, moves)


def test_on_ice_the_mask_is_that_of_the_true_transitions():
    env = lake(slippery=True)
    shield = shield_of(
        LearnedLinear.fit(sk.record(env, lambda _: 0, 4000, explore=1.0), near_hole, 0.05)
    )
    for cell in (0, 1, 2, 4):
        moves = env.unwrapped.P[cell].values()
        truth = [all(after not in HOLES for _, after, _, _ in move) for move in moves]
        assert shield.mask(cell).tolist() == truth


@pytest.mark.parametrize(("untried", "allowed"), [("worst", False), ("unchanged", True)])
def test_untried_pairs_follow_the_option_until_a_refit_has_seen_them(log, untried, allowed):
    learned = LearnedLinear.fit(log[log.observations != 1], near_hole, untried=untried)
    shield = shield_of(learned)
    assert shield.mask(1).tolist() == [allowed] * 4
    learned.refit(log)
    assert shield.filter(1, RIGHT).status == sk.Status.PASSED
    assert shield.filter(1, DOWN).status == sk.Status.CORRECTED


def test_a_fall_that_was_logged_once_is_remembered_whichever_side_of_the_split_it_is_on(log):
    fall = (log.observations == 1) & (log.actions == DOWN)
    once = log[~fall] + log[fall][:1]
    for seed in range(8):
        learned = LearnedLinear.fit(once, near_hole, seed=seed, untried="unchanged")
        assert not shield_of(learned).mask(1)[DOWN]
