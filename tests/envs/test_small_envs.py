import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import shieldkit as sk
from shieldkit.envs import point_mass
from shieldkit.envs.text_maps import read_map

LEGEND = {".": "floor", "#": "wall"}


@pytest.mark.parametrize(
    "env_id", ["shieldkit/Ball-v0", "shieldkit/Battery-v0", "shieldkit/PointMass-v0"]
)
def test_check_env(env_id):
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)


def test_the_ball_ends_its_episode_on_leaving_the_box():
    env = gym.make("shieldkit/Ball-v0", dimensions=3)
    start, _ = env.reset(seed=0)
    for count in range(1, 20):
        seen, reward, terminated, _, info = env.step(np.float32([1, 0, 0]))
        assert seen[:3] == pytest.approx(start[:3] + np.array([0.1 * count, 0, 0]), abs=1e-5)
        assert terminated == info["violation"] == (seen[0] > 1)
        if terminated:
            break
    assert terminated and reward == 0
    with pytest.raises(sk.ConfigError, match="dimensions must be a whole number, 1 or more"):
        gym.make("shieldkit/Ball-v0", dimensions=0)


def test_the_point_mass_moves_as_physics_says_and_brakes_to_rest():
    state = np.zeros(4)
    for _ in range(20):
        state = point_mass.advance(state, np.array([1.0, -0.5]))
    assert state == pytest.approx([0.5, -0.25, 1.0, -0.5])
    for _ in range(20):
        state = point_mass.advance(state, point_mass.brake(state))
    assert state == pytest.approx([1.0, -0.375, 0, 0])


def test_a_map_reads_alike_from_text_rows_and_a_windows_file(tmp_path):
    (tmp_path / "map.txt").write_bytes("\r\n.#. \r\n#..\r\n\r\n".encode("utf-8-sig"))
    for source in ("\n    .#.\n    #..\n", [".#.", "#.."], tmp_path / "map.txt"):
        assert read_map(source, LEGEND).cells.tolist() == [list(".#."), list("#..")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n  ..\n  .x", "line 3, column 4: 'x' is not one of '.' .floor."),
        ("...\n..", "line 2, column 3: this row has 2 cells, but the first has 3"),
        ("\n\n", "no rows"),
        (["." * 2049], "more than 2,048"),
        ("nowhere.txt", "cannot read the map 'nowhere.txt'"),
    ],
)
def test_a_bad_map_is_placed(source, message):
    with pytest.raises(sk.ConfigError, match=message):
        read_map(source, LEGEND)
