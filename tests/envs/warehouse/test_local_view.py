"""The local observation, judged by the vector one of the same trajectory."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from benchmarks.warehouse_safety import LAYOUTS, random_driver, run, shielded, warehouses
from shieldkit.envs.warehouse import ACTIONS, Racer, Scoring, Site
from shieldkit_plugins import Clearance
from shieldkit_policies import WarehouseExpert

ID = "shieldkit/Warehouse-v0"
RIGHT, LEFT, UP = (ACTIONS.index(name) for name in ("right", "left", "up"))


def test_a_window_shows_the_edge_racks_and_the_room_that_others_need():
    floor = ["P.......", ".#......", "........", "........", ".......D"]
    env = gym.make(
        ID,
        map=floor,
        taxis=3,
        agents=2,
        traffic=lambda site: lambda batch: np.full(len(batch), RIGHT),
        observation="local",
    )
    start = {"cells": [(2, 2), (4, 1), (1, 3)], "velocities": [(0, -1), (0, 2), (0, 0)]}
    first, second = env.reset(seed=0, options=start)[0].reshape(2, 56)
    assert first[:7].tolist() == [2 / 8, 2 / 8, 0, -1, -2, -2, 0]
    drawn = ["".join(".+#"[int(2 * cell)] for cell in row) for row in first[7:].reshape(7, 7)]
    assert drawn == ["#######", "#......", "#.#.##.", "#......", "#......", "#.++...", "#######"]
    assert second[7:].reshape(7, 7)[3].tolist() == [1, 1, 0, 0, 0, 0, 0]  # its own room is free


def test_its_size_depends_on_neither_the_floor_nor_the_traffic():
    for size, taxis in ((11, 8), (41, 64)):
        env = gym.make(ID, size=size, taxis=taxis, traffic=WarehouseExpert, observation="local")
        assert env.observation_space.shape == (56,)
        assert pickle.loads(pickle.dumps(env)).reset(seed=0)[0] in env.observation_space


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        {
            "layout": st.sampled_from(LAYOUTS),
            "agents": st.sampled_from([1, 3, 10]),
            "control": st.sampled_from(["discrete", "continuous"]),
            "ticks": st.sampled_from([1, 1, 4]),
            "max_speed": st.integers(1, 4),
        }
    )
)
def test_clearance_allows_no_more_than_with_the_whole_state_and_on_cells_the_same(options):
    options |= {"taxis": 10, "traffic": WarehouseExpert if options["agents"] < 10 else None}
    whole, local = warehouses(8, **options), warehouses(8, observation="local", **options)
    exact, sensed, draw = Clearance(whole), Clearance(local), random_driver(whole)
    safe = shielded(local)
    state, views = whole.reset(seed=0)[0], safe.reset(seed=0)[0]
    on_cells = options["control"] == "discrete" and options["ticks"] == 1
    for step in range(16):
        for _ in range(4):
            trial = draw(state)
            costs = exact.cost(state, trial), sensed.cost(views, trial)
            assert (costs[0] == costs[1] if on_cells else costs[0] <= costs[1]).all()
        assert not sensed.cost(views, sensed.brake(views)).any()
        if step % 4 == 0:  # held, so that taxis reach their top speed
            proposals = trial
        views, *_, info = safe.step(proposals)
        state = whole.step(info["shield"]["action"])[0]
        assert views in local.observation_space and not info["crashed"].any()
        driven = whole.site.agents
        assert (local.site.fleet(views)[:, driven] == whole.site.fleet(state)[:, driven]).all()


@pytest.mark.parametrize("layout", ["grid", "aisle"])
def test_the_controllers_deliver_nearly_as_much_as_with_the_whole_state(layout):
    options = {"taxis": 8, "layout": layout, "traffic": WarehouseExpert}
    whole, local = warehouses(8, **options), warehouses(8, observation="local", **options)
    usual = run(whole, WarehouseExpert(whole), 200)["deliveries"]
    for figures in (
        run(local, WarehouseExpert(local), 200),
        run(shielded(local), Racer(local), 200),
    ):
        assert figures["crashes"] == 0 and figures["deliveries"] > 0.85 * usual
    assert run(local, Racer(local), 20)["crashes"] > 0


def test_a_block_names_the_traffic_and_a_blind_sensor_blocks_everything():
    bare = gym.make(ID, taxis=2, traffic=lambda site: site.brakes, observation="local")
    env = sk.wrap(bare, [Clearance(bare)])
    observation, _ = env.reset(seed=0, options={"cells": [(5, 5), (5, 6)]})
    assert "the traffic at (5, 6)" in env.shield.filter(observation, RIGHT).details["clearance"]
    observation[20] = np.nan
    assert np.isnan(Clearance(bare).cost(observation[None], np.array([LEFT])))
    with pytest.raises(sk.ConfigError, match='observation="vector"'):
        Site.of(bare).traffic_cells(observation[None])


def test_progress_is_paid_by_the_cell_and_a_round_trip_gains_nothing():
    env = gym.make(ID, map=["....P.D"], reward="progress", max_speed=1)
    env.reset(seed=0, options={"cells": [(0, 1)]})
    paid = [env.step(action)[1] + 0.01 for action in (RIGHT, LEFT, LEFT, RIGHT, RIGHT, 0, 0, 0, 0)]
    assert paid == pytest.approx([1, 0, -1, 0, 1, 1, 2, 1, 11], abs=1e-5)
    assert env.step(UP)[1] == pytest.approx(-10.01)
    half = gym.make(ID, map=["....P.D"], reward=Scoring(progress=0.5, step=0))
    half.reset(seed=0, options={"cells": [(0, 1)]})
    assert half.step(RIGHT)[1] == 0.5
    with pytest.raises(sk.ConfigError, match="'progress'"):
        gym.make(ID, reward="progres")
