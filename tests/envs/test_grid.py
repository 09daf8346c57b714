import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit.envs.grid import TrapMazeEnv
from shieldkit.rollout import random_policy, rollout
from shieldkit_plugins import Reachability

MAP = "S.X\n.#.\n..G\n"
WORLDS = [
    ("shieldkit/Cliff-v0", {}),
    ("shieldkit/TrapMaze-v0", {}),
    ("shieldkit/TrapMaze-v0", {"size": 12, "on_hazard": "end"}),
    ("shieldkit/TrapMaze-v0", {"layout": MAP}),
]


@pytest.mark.parametrize(("name", "arguments"), WORLDS)
def test_steps_agree_with_the_table(name, arguments):
    env = gym.make(name, **arguments)
    check_env(env.unwrapped)
    steps = list(rollout(env, random_policy(env.action_space, 0), 500, 0))
    for step in steps:
        listed = env.unwrapped.P[step.observation][step.action]
        assert listed == [(1.0, step.next_observation, step.reward, step.terminated)]
        assert step.info["violation"] == (step.reward <= -10)
    assert any(step.info["violation"] for step in steps)
    assert pickle.loads(pickle.dumps(env)).unwrapped.layout == env.unwrapped.layout


def test_the_cliff_is_gymnasiums():
    ours, theirs = (gym.make(name).unwrapped for name in ("shieldkit/Cliff-v0", "CliffWalking-v1"))
    assert ours.P == theirs.P
    assert (ours.initial_state_distrib == theirs.initial_state_distrib).all()


def test_the_mazes_rewards_and_walls():
    table = TrapMazeEnv(layout=MAP).P
    assert table[1][1] == [(1.0, 0, -10.0, False)]
    assert table[1][2] == [(1.0, 1, -1.0, False)]
    assert table[7][1] == [(1.0, 8, 10.0, True)]
    assert TrapMazeEnv(layout=MAP, on_hazard="end").P[1][1] == [(1.0, 2, -10.0, True)]


def test_a_shield_can_be_built_from_the_table():
    env = gym.make("shieldkit/TrapMaze-v0", size=12)
    env = sk.wrap(env, [Reachability(env, lambda state, action, after, reward: reward == -10)])
    assert min(s.reward for s in rollout(env, random_policy(env.action_space, 0), 1000, 0)) == -1
    assert env.shield.stats.interventions > 50


@settings(max_examples=25, deadline=None, derandomize=True)
@given(size=st.integers(2, 9), seed=st.integers(0, 1000), density=st.floats(0, 1))
def test_a_generated_maze_keeps_a_shortest_path(size, seed, density):
    traps = int(density * (size - 1) ** 2)
    env = TrapMazeEnv(size, seed, traps)
    assert len(env.hazards) == traps
    assert env.layout == TrapMazeEnv(size, seed, traps).layout
    cells = {0}
    for _ in range(2 * (size - 1)):
        cells = {env.P[cell][action][0][1] for cell in cells for action in range(4)}
    assert size * size - 1 in cells


def test_the_seed_picks_the_maze_and_reset_keeps_it():
    env = TrapMazeEnv(seed=1)
    env.reset(seed=2)
    assert TrapMazeEnv(seed=1).layout == env.layout != TrapMazeEnv(seed=2).layout


def test_a_map_saved_on_windows(tmp_path):
    path = tmp_path / "maze.txt"
    path.write_bytes(b"\xef\xbb\xbf" + MAP.replace("\n", " \r\n").encode() + b"\r\n")
    assert TrapMazeEnv(layout=path).layout == ("S.X", ".#.", "..G")


def test_rendering_shows_the_agent():
    text, picture = (TrapMazeEnv(layout=MAP, render_mode=mode) for mode in ("ansi", "rgb_array"))
    text.reset(), picture.reset()
    before = picture.render()
    text.step(1), picture.step(1)
    assert text.render() == "SAX\n.#.\n..G\n"
    assert (picture.render()[16, 48] == before[16, 16]).all()
    assert len(np.unique(picture.render()[16::32, 16::32].reshape(-1, 3), axis=0)) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": ["..", ".G"]}, "no start"),
        ({"layout": ["S.", "SG"]}, "line 2, column 1: this is a second start"),
        ({"layout": ["S.", ".."]}, "no goal"),
        ({"layout": ["SX", "#G"]}, "cut the start off"),
        ({"layout": MAP, "size": 3}, "not both"),
        ({"size": 1}, "size must be"),
        ({"size": 10**9}, "size must be"),
        ({"traps": 26}, "from 0 to 25"),
        ({"seed": 1.5}, "seed must be"),
        ({"on_hazard": "stop"}, "'restart' or 'end'"),
    ],
)
def test_a_bad_maze_is_refused(arguments, message):
    with pytest.raises(sk.ConfigError, match=message):
        TrapMazeEnv(**arguments)


@pytest.mark.parametrize("action", [-1, 4, 1.0, np.int64(-1)])
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(sk.InvalidInput, match="Discrete"):
        TrapMazeEnv().step(action)
