import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import shieldkit as sk
from benchmarks.warehouse_safety import MODES, random_driver, warehouses
from shieldkit.envs.warehouse import ACTIONS, Scoring, Site, WarehouseEnv
from shieldkit.envs.warehouse import vector as vector_module

ID = "shieldkit/Warehouse-v0"
LANE = ["..P.D", "#####"]
COAST, RIGHT, LEFT = (ACTIONS.index(name) for name in ("coast", "right", "left"))
CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def parked(site):
    return site.brakes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"taxis": 8, "layout": "aisle", "observation": "planes"},
        {"taxis": 3, "control": "continuous", "ticks": 4, "layout": "shuttle", "size": (7, 12)},
        {"taxis": 4, "traffic": parked, "control": "continuous", "observation": "planes"},
        {"taxis": 4, "agents": 2, "traffic": parked, "observation": "local", "reward": "progress"},
    ],
)
def test_gymnasiums_checker_passes(options):
    check_env(gym.make(ID, **options).unwrapped)


def test_an_order_is_fetched_and_then_delivered():
    env = gym.make(ID, map=LANE, render_mode="ansi", episode_steps=5)
    observation, _ = env.reset(seed=0, options={"cells": [(0, 0)]})
    assert observation.tolist() == [0, 0, 0, 0, 0, 2, 0]
    assert env.render() == "o.P.d\n#####\n"
    steps = [env.step(action) for action in (RIGHT, COAST, COAST)]
    assert steps[1][0].tolist() == [0, 2, 0, 1, 0, 2, 1]
    assert env.render() == "..P@D\n#####\n"
    steps += [env.step(COAST), env.step(LEFT)]
    assert [step[1] for step in steps] == pytest.approx([-0.01, 0.99, -0.01, 9.99, -0.01])
    assert [step[4]["pickups"] for step in steps] == [0, 1, 0, 0, 0]
    assert [step[4]["deliveries"] for step in steps] == [0, 0, 0, 1, 0]
    assert [step[3] for step in steps] == [False] * 4 + [True]


def test_the_scheduler_and_the_reward_can_be_replaced():
    def last_point(floor, requests, generator):
        return np.where(requests.loaded[:, None], floor.deliveries[-1], floor.pickups[-1])

    def progress(events):
        return (abs(events.target - events.before) - abs(events.target - events.after)).sum(0)

    env = gym.make(ID, map=["P..PD"], scheduler=last_point, reward=progress)
    for seed in range(5):
        assert env.reset(seed=seed, options={"cells": [(0, 1)]})[0][5] == 2
    assert env.step(RIGHT)[1] == 1
    env = gym.make(ID, map=["P..PD"], reward=Scoring(crash=-3, step=0))
    env.reset(seed=0)
    assert env.step(ACTIONS.index("up"))[1] == -3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": lambda f, r, g: r.cell * 0}, r"sent taxi 0 to \(0, 0\).*pickup point"),
        ({"scheduler": lambda f, r, g: r.cell * 0 + [0, -3]}, r"sent taxi 0 to \(0, -3\)"),
        ({"scheduler": lambda f, r, g: None}, "scheduler returned None"),
        ({"scheduler": lambda f, r, g: 1 / 0}, "scheduler raised ZeroDivisionError"),
        ({"reward": lambda events: 1.0}, r"reward function returned shape \(\)"),
        ({"taxis": 2, "traffic": lambda site: lambda batch: [9]}, "traffic controller.*0 to 8"),
    ],
)
def test_a_faulty_part_is_named(options, message):
    def drive(env):
        env.reset(seed=0)
        env.step(COAST)

    with pytest.raises(sk.ComponentError, match=message):
        drive(WarehouseEnv(map=LANE, **options))


def test_traffic_announces_its_thrust_and_only_driven_taxis_end_the_episode():
    def rightward(site):
        return lambda batch: np.full(len(batch), RIGHT)

    env = gym.make(ID, map=LANE, taxis=2, traffic=rightward)
    assert env.action_space == gym.spaces.Discrete(9)
    observation, _ = env.reset(seed=0, options={"cells": [(0, 0), (0, 3)]})
    assert observation.reshape(2, 9)[:, 7:].tolist() == [[0, 0], [0, 1]]
    assert Site.of(env).traffic_cells(observation[None]).tolist() == [[[0, 4]]]
    env.step(COAST)
    _, reward, terminated, _, info = env.step(COAST)
    assert (info["crashed"].tolist(), info["crashes"], terminated) == ([False, True], 0, False)
    assert reward == pytest.approx(-0.01)


@pytest.mark.parametrize("mode", MODES)
def test_planes_hold_the_same_state_as_the_vector(mode):
    options = {"taxis": 20, "layout": "aisle", "agents": 5, "traffic": parked} | MODES[mode]
    flat, image = warehouses(3, **options), warehouses(3, observation="planes", **options)
    driver, (vectors, _) = random_driver(flat), flat.reset(seed=0)
    image.reset(seed=0)
    for _ in range(10):
        actions = driver(vectors)
        vectors, planes = flat.step(actions)[0], image.step(actions)[0]
        np.testing.assert_array_equal(image.site.fleet(planes), flat.site.fleet(vectors))
    assert (planes[:, 0] == flat.site.floor.racks).all()
    assert planes[0, 1:3].sum(axis=(1, 2)).tolist() == [5, 15]


def test_the_single_and_the_vector_environment_are_one():
    options = {"taxis": 6, "layout": "aisle", "on_crash": "continue"}
    single, vector = gym.make(ID, **options), gym.make_vec(ID, 1, **options)
    driver, (batch, _) = random_driver(vector), vector.reset(seed=4)
    np.testing.assert_array_equal(single.reset(seed=4)[0], batch[0])
    for _ in range(100):
        actions = driver(batch)
        batch, rewards, *_ = vector.step(actions)
        observation, reward, *_ = single.step(actions[0])
        np.testing.assert_array_equal(observation, batch[0])
        assert reward == pytest.approx(rewards[0], abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (3, {"taxis": 3, "layout": "shuttle", "on_crash": "end", "episode_steps": 7}),
        (90, {"taxis": 12, "layout": "aisle", "control": "continuous", "ticks": 2}),
        (4, {"taxis": 9, "agents": 4, "traffic": parked, "observation": "planes", "ticks": 8}),
        (9, {"taxis": 9, "agents": 4, "traffic": parked, "observation": "local", "ticks": 2}),
        (9, {"taxis": 5, "observation": "local", "reward": "progress", "control": "continuous"}),
    ],
)
@pytest.mark.parametrize("stepped_there", [True, False])
def test_numpy_and_torch_give_the_same_trajectories(
    device, count, options, stepped_there, monkeypatch
):
    monkeypatch.setattr(vector_module, "_WORTH_A_DEVICE", 0 if stepped_there else np.inf)
    arrays, tensors = warehouses(count, **options), warehouses(count, device=device, **options)
    driver, (batch, _) = random_driver(arrays), arrays.reset(seed=5)
    np.testing.assert_array_equal(tensors.reset(seed=5)[0].cpu(), batch)
    crashes = pickups = 0
    for _ in range(40):
        actions = driver(batch)
        batch, rewards, *flags, info = arrays.step(actions)
        *theirs, their_info = tensors.step(torch.as_tensor(actions, device=device))
        assert {value.device.type for value in [*theirs, *their_info.values()]} == {device}
        np.testing.assert_allclose(theirs.pop(1).cpu(), rewards, atol=1e-4)
        for ours, tensor in zip([batch, *flags], theirs, strict=True):
            np.testing.assert_array_equal(tensor.cpu(), ours)
        np.testing.assert_array_equal(their_info["crashed"].cpu(), info["crashed"])
        crashes, pickups = crashes + info["crashes"].sum(), pickups + info["pickups"].sum()
    assert crashes and pickups


def test_a_row_restarts_on_the_step_after_its_end():
    env, up = gym.make_vec(ID, 2, map=LANE, max_episode_steps=3), ACTIONS.index("up")
    env.reset(seed=0, options={"cells": [(0, 0)]})
    assert env.step([up, COAST])[2].tolist() == [True, False]
    _, rewards, terminated, _, info = env.step([up, COAST])
    assert (rewards[0], info["crashes"][0], terminated[0], info["_crashes"][0]) == (0, 0, 0, 0)
    assert env.step([COAST, COAST])[3].tolist() == [False, True]


def test_a_partial_reset_leaves_the_other_rows():
    env = warehouses(2, taxis=5)
    before, _ = env.reset(seed=0)
    after, _ = env.reset(options={"reset_mask": np.array([True, False])})
    assert (after[1] == before[1]).all() and (after[0] != before[0]).any()


def test_a_full_floor_starts_with_no_two_taxis_in_a_cell():
    env = warehouses(20, size=5, taxis=25)
    cells = env.site.fleet(env.reset(seed=0)[0])[..., :2]
    assert {len(np.unique(row, axis=0)) for row in cells} == {25}


def test_a_reward_function_that_edits_its_events_moves_no_taxi():
    def careless(events):
        gap = events.after
        gap -= events.target
        return -abs(gap).sum(0)

    env = WarehouseEnv(map=LANE, reward=careless)
    env.reset(seed=0, options={"cells": [(0, 0)]})
    observation, reward, *_ = env.step(RIGHT)
    assert (observation[:2].tolist(), reward) == ([0, 1], -1)


def test_a_device_for_the_single_environment_points_to_the_vector_one():
    with pytest.raises(sk.ConfigError, match=r"use gym\.make_vec"):
        gym.make(ID, device="cpu")


def test_editing_what_a_step_returned_changes_nothing():
    env, twin = WarehouseEnv(), WarehouseEnv()
    env.reset(seed=0)[0][:] = 99
    twin.reset(seed=0)
    env.step(COAST)[0][:] = 99
    twin.step(COAST)
    twin = pickle.loads(pickle.dumps(twin))
    np.testing.assert_array_equal(env.step(COAST)[0], twin.step(COAST)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "isle"}, "did you mean 'aisle'"),
        ({"taxi": 3}, "did you mean 'taxis'"),
        ({"size": 4}, "size must be a whole number from 5 to 1,000"),
        ({"size": 10**6}, "size must be"),
        ({"taxis": 122}, "from 1 to 121 on this floor"),
        ({"taxis": 2.5}, "taxis must be a whole number"),
        ({"ticks": 3}, "ticks must be one of"),
        ({"max_speed": 0}, "max_speed must be"),
        ({"control": "continous"}, "did you mean 'continuous'"),
        ({"map": LANE, "size": 11}, "either it or those"),
        ({"taxis": 3, "agents": 1}, "nobody drives 2"),
        ({"traffic": parked}, "traffic has no taxi"),
        ({"taxis": 2, "traffic": lambda observation: 0}, "take a Site and return a controller"),
        ({"device": "abacus"}, "torch cannot use the device 'abacus'"),
        ({"num_envs": 10**9}, "num_envs must be"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(sk.ConfigError, match=message):
        gym.make_vec(ID, **options)


@pytest.mark.parametrize(
    ("control", "action"),
    [
        *[("discrete", action) for action in (9, -1, 1.0, "up", None, [1, 2], True)],
        *[("continuous", action) for action in ([0, np.nan, 0, 0], [0, 1], list("abcd"))],
    ],
)
def test_a_wrong_action_is_refused(control, action):
    env = WarehouseEnv(control=control)
    env.reset(seed=0)
    with pytest.raises(sk.InvalidInput, match="must"):
        env.step(action)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": [(0, 0), (1, 0)]}, "no cell of the floor"),
        ({"cells": [(0, 0), (0, -1)]}, "no cell of the floor"),
        ({"cells": [(0, 0), (0, 0)]}, "where another taxi is"),
        ({"cells": [(0, 0), (0, 1)], "velocities": [(0, 3), (0, 0)]}, "from -2 to 2"),
        ({"cell": []}, "did you mean 'cells'"),
    ],
)
def test_a_wrong_start_is_refused(options, message):
    with pytest.raises(sk.InvalidInput, match=message):
        WarehouseEnv(map=LANE, taxis=2).reset(options=options)


def test_the_numpy_path_loads_neither_torch_nor_numba():
    program = (
        "import sys, gymnasium as gym, shieldkit\n"
        f"env = gym.make_vec({ID!r}, 2, taxis=3)\n"
        "env.reset(); env.step(env.action_space.sample())\n"
        "sys.exit(bool({'torch', 'numba'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
