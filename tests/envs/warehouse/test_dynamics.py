import numpy as np
import pytest

from benchmarks.warehouse_safety import MODES, random_driver, warehouses
from shieldkit.envs.warehouse import ACTIONS, WarehouseEnv
from tests.envs.warehouse import oracle

ROOM = ["P......", ".......", "....#..", ".......", "......D"]


def one_step(cells, moves, velocities=None, **options):
    env = WarehouseEnv(map=ROOM, taxis=len(cells), **options)
    env.reset(seed=0, options={"cells": cells, "velocities": velocities or [(0, 0)] * len(cells)})
    action = np.array([ACTIONS.index(move) for move in moves]).reshape(env.action_space.shape)
    observation, reward, terminated, _, info = env.step(action)
    return observation.reshape(len(cells), -1), reward, terminated, info


@pytest.mark.parametrize(
    ("cells", "moves", "velocities", "crashed"),
    [
        pytest.param([(0, 3)], ["up"], None, [0], id="edge"),
        pytest.param([(2, 3)], ["right"], None, [0], id="rack"),
        pytest.param([(2, 3)], ["coast"], [(0, 2)], [0], id="through a rack"),
        pytest.param([(2, 3)], ["up-right"], None, [0], id="a rack's corner"),
        pytest.param([(2, 3)], ["left"], [(0, 2)], [0], id="too fast to stop"),
        pytest.param([(2, 3)], ["left"], [(0, 1)], [], id="stopping in time"),
        pytest.param([(1, 3)], ["coast"], [(0, 2)], [], id="along a rack"),
        pytest.param([(1, 1), (1, 3)], ["right", "left"], None, [0, 1], id="same cell"),
        pytest.param([(1, 1), (1, 2)], ["right", "left"], None, [0, 1], id="swap"),
        pytest.param([(0, 1), (0, 2)], ["down-right", "down-left"], None, [0, 1], id="crossing"),
        pytest.param([(1, 0), (1, 1)], ["coast"] * 2, [(0, 2), (0, 0)], [0, 1], id="jumping over"),
        pytest.param([(1, 1), (1, 2)], ["right", "right"], None, [], id="convoy"),
        pytest.param([(0, 1), (1, 2)], ["right", "left"], None, [], id="passing"),
        pytest.param([(2, 1), (2, 2), (2, 3)], ["right"] * 3, None, [0, 1, 2], id="pile-up"),
    ],
)
def test_what_counts_as_a_crash(cells, moves, velocities, crashed):
    fleet, reward, terminated, info = one_step(cells, moves, velocities)
    assert np.flatnonzero(info["crashed"]).tolist() == crashed
    assert (info["crashes"], terminated) == (len(crashed), bool(crashed))
    assert reward == pytest.approx(-10 * len(crashed) - 0.01 * len(cells))
    assert [fleet[taxi, :4].tolist() for taxi in crashed] == [[*cells[t], 0, 0] for t in crashed]


def test_taxis_have_momentum_and_a_top_speed():
    env = WarehouseEnv(size=11)
    env.reset(seed=0, options={"cells": [(1, 0)]})
    moves = ["right", "right", "right", "coast", "left", "left"]
    seen = [env.step(ACTIONS.index(move))[0][[1, 3]].tolist() for move in moves]
    assert seen == [[1, 1], [3, 2], [5, 2], [7, 2], [8, 1], [8, 0]]


def test_an_action_is_held_through_the_ticks_of_a_step():
    fleet, *_ = one_step([(1, 1)], ["right"], ticks=4)
    assert fleet[0, :4].tolist() == [1, 1 + (1 + 2 + 3 + 4) / 16, 0, 1]


def test_opposed_thrusters_cancel_and_excess_is_clipped():
    env = WarehouseEnv(map=ROOM, control="continuous")
    env.reset(seed=0, options={"cells": [(1, 1)]})
    assert env.step([0.25, 0.75, 0, 7])[0][:4].tolist() == [1.5, 2, 0.5, 1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {"layout": "aisle", "taxis": 8}),
        (2, {"layout": "shuttle", "taxis": 5, "max_speed": 4}),
        (60, {"layout": "aisle", "size": (9, 14), "taxis": 12}),  # enough to be sorted
    ],
)
def test_steps_agree_with_the_oracle(mode, count, options):
    env = warehouses(count, **options, **MODES[mode])
    driver, (before, _) = random_driver(env), env.reset(seed=1)
    outcomes = set()
    for _ in range(8):
        actions = driver(before)
        after, _, _, _, info = env.step(actions)
        for row in (0, count - 1):
            states, crashed = oracle.step(env.site, before[row], actions[row])
            assert set(np.flatnonzero(info["crashed"][row]).tolist()) == crashed
            assert env.site.fleet(after)[row, :, :4].tolist() == states
        outcomes |= set(info["crashed"].ravel().tolist())
        before = after
    assert outcomes == {False, True}
    assert env.observation_space.contains(after)


def test_a_fleet_of_hundreds_agrees_with_the_oracle():
    env = warehouses(1, size=41, taxis=200)
    driver, (before, _) = random_driver(env), env.reset(seed=2)
    for _ in range(2):
        actions = driver(before)
        after, _, _, _, info = env.step(actions)
        crashed = oracle.step(env.site, before[0], actions[0])[1]
        assert set(np.flatnonzero(info["crashed"]).tolist()) == crashed
        before = after
    assert 20 < len(crashed) < 180
