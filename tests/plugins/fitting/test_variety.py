import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from examples.learned_ball import follow
from shieldkit_plugins.models.fitting.variety import require_variety


@pytest.mark.parametrize(
    ("env", "controller"),
    [
        ("shieldkit/Ball-v0", follow),
        ("shieldkit/Ball-v0", lambda o: np.sign(o[2:] - o[:2])),
        ("CartPole-v1", lambda o: int(o @ [0.02, 0.05, 1, 0.3] > 0)),
        ("CartPole-v1", lambda o: 1),
        ("FrozenLake-v1", lambda o: o % 2 + 1),
    ],
)
def test_a_deterministic_controller_is_refused_until_it_explores(env, controller):
    with pytest.raises(sk.InvalidInput, match="explore=0.3"):
        require_variety(sk.record(gym.make(env), controller, 2000))
    require_variety(sk.record(gym.make(env), controller, 2000, explore=0.1))


def test_elements_that_move_together_are_refused():
    draw = np.random.default_rng(0).uniform
    log = sk.record(gym.make("shieldkit/Ball-v0"), lambda _: np.full(2, draw(-1, 1)), 600)
    with pytest.raises(sk.InvalidInput, match="from each other"):
        require_variety(log)


def test_elements_that_move_together_are_refused_on_a_grid_too():
    cells, moves = np.random.default_rng(0).integers(3, size=(2, 100))
    with pytest.raises(sk.InvalidInput, match="from each other"):
        require_variety(sk.Transitions(cells, np.outer(moves, [1.0, 1.0]), cells + moves))


@pytest.mark.parametrize("seed", [4, 6, 7])
def test_a_log_of_two_box_observations_is_judged_by_its_actions(seed):
    sides, coins = np.random.default_rng(seed).integers(2, size=(2, 300))
    seen, choices = sides[:, None] - 0.5, gym.spaces.Discrete(2)
    require_variety(sk.Transitions(seen, coins, -seen, action_space=choices))
    with pytest.raises(sk.InvalidInput, match="no variety"):
        require_variety(sk.Transitions(seen, sides, -seen, action_space=choices))
