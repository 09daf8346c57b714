import pickle

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from benchmarks.warehouse_safety import (
    LAYOUTS,
    MODES,
    best_rate,
    random_driver,
    run,
    shielded,
    warehouses,
)
from shieldkit.envs.warehouse import Racer
from shieldkit_policies import WarehouseExpert
from shieldkit_policies.warehouse_expert import routes

ID = "shieldkit/Warehouse-v0"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_neither_crashes_nor_deadlocks(layout, mode):
    env = warehouses(8, layout=layout, taxis=8, **MODES[mode])
    totals = run(env, WarehouseExpert(env), 120)
    assert totals["crashes"] == 0
    assert totals["longest lull"] < 35 and totals["deliveries"] > 8 * 10


def test_it_keeps_a_floor_moving_that_is_half_full():
    env = warehouses(4, layout="shuttle", taxis=40)
    totals = run(env, WarehouseExpert(env), 200)
    assert totals["crashes"] == 0 and totals["longest lull"] < 40


@pytest.mark.parametrize("layout", LAYOUTS)
def test_alone_it_is_a_fair_baseline(layout):
    env = warehouses(32, layout=layout)
    rate = run(env, WarehouseExpert(env), 200)["deliveries"] / (32 * 200)
    assert 0.7 < rate / best_rate(env.site) < 1


def test_the_best_rate_of_a_corridor_is_as_worked_out_by_hand():
    # Six cells each way at speeds 1, 2, 2, 1, and then a step at rest to turn round.
    assert best_rate(warehouses(1, map=["P.....D"]).site) == pytest.approx(1 / 10)


@pytest.mark.parametrize(
    ("layout", "mode"),
    [("grid", "discrete"), ("aisle", "thrusters, 4 ticks"), ("shuttle", "discrete")],
)
def test_a_shielded_racer_delivers_more(layout, mode):
    env = warehouses(24, layout=layout, taxis=8, **MODES[mode])
    expert, racer = run(env, WarehouseExpert(env), 120), run(shielded(env), Racer(env), 120)
    assert racer["crashes"] == 0 and racer["deliveries"] > expert["deliveries"]


@pytest.mark.parametrize("ticks", [1, 4])
def test_a_blocked_racer_waits_and_then_backs_up_to_where_it_can_step_aside(ticks):
    rows = [".......", ".#####.", ".....PD"]
    env = gym.make(ID, map=rows, taxis=2, ticks=ticks, traffic=lambda site: site.brakes)
    env, racer = shielded(env), Racer(env)
    observation, _ = env.reset(seed=0, options={"cells": [(2, 2), (2, 3)]})
    places = []
    for _ in range(12):
        observation = env.step(racer(observation))[0]
        places.append(tuple(observation[:2].tolist()))
    assert places[:3] == [(2, 2)] * 3 and (1, 0) in places


@pytest.mark.parametrize("mode", MODES)
def test_a_racer_alone_does_not_crash(mode):
    env = warehouses(8, layout="shuttle", **MODES[mode])
    totals = run(env, Racer(env), 60)
    assert totals["crashes"] == 0 and totals["deliveries"] > 8


@pytest.mark.parametrize("mode", MODES)
def test_it_takes_over_from_any_safe_state_and_needs_no_shield(mode):
    env = warehouses(8, layout="shuttle", taxis=8, **MODES[mode])
    safe, expert, scramble = shielded(env), WarehouseExpert(env), random_driver(env)
    batch, _ = safe.reset(seed=0)
    for _ in range(10):
        batch = safe.step(scramble(batch))[0]
    deliveries = []
    for _ in range(100):
        batch, _, _, _, info = safe.step(expert(batch))
        assert not info["shield"]["status"].any()
        deliveries.append(info["deliveries"])
    assert np.sum(deliveries[50:], axis=0).all()


@pytest.mark.parametrize("control", ["discrete", "continuous"])
def test_it_does_not_crash_taxis_that_earlier_crashes_left_between_cells(control):
    env = warehouses(16, layout="aisle", taxis=8, control=control, ticks=4)
    (batch, _), scramble, expert = env.reset(seed=0), random_driver(env), WarehouseExpert(env)
    for driver in [scramble] * 6 + [env.site.brakes] * 2:
        batch = env.step(driver(batch))[0]
    assert (batch % 1).any()
    deliveries = 0
    for _ in range(40):
        batch, _, _, _, info = env.step(expert(batch))
        assert not info["crashed"].any()
        deliveries += info["deliveries"].sum()
    assert deliveries > 16


def test_split_into_an_agent_and_traffic_it_drives_as_one_fleet():
    whole = gym.make(ID, layout="shuttle", taxis=8)
    split = gym.make(ID, layout="shuttle", taxis=8, traffic="shieldkit_policies:WarehouseExpert")
    experts = WarehouseExpert(whole), pickle.loads(pickle.dumps(WarehouseExpert(split)))
    one, other = whole.reset(seed=0)[0], split.reset(seed=0)[0]
    for _ in range(60):
        one, other = whole.step(experts[0](one))[0], split.step(experts[1](other))[0]
        np.testing.assert_array_equal(one.reshape(8, 7), other.reshape(8, 9)[:, :7])


@pytest.mark.parametrize("mode", MODES)
def test_as_traffic_it_leaves_a_shielded_learner_room(mode):
    env = warehouses(16, taxis=8, traffic=WarehouseExpert, **MODES[mode])
    assert run(shielded(env), random_driver(env), 40)["crashes"] == 0
    assert run(env, random_driver(env), 10)["crashes"] > 0


def test_forgetting_routes_changes_nothing(monkeypatch):
    env = warehouses(1, taxis=3)
    expected = run(env, WarehouseExpert(env), 80)
    monkeypatch.setattr(routes, "MAX_DISTANCES", 3 * 13 * 13)
    assert run(env, WarehouseExpert(env), 80) == expected


def test_bad_input_is_explained():
    env = gym.make(ID, taxis=2)
    with pytest.raises(sk.ConfigError, match="caution must be from 0 to 7"):
        WarehouseExpert(env, caution=-1)
    for controller in (WarehouseExpert(env), Racer(env)):
        with pytest.raises(sk.InvalidInput, match=r"shape \(14,\)"):
            controller(np.zeros(7))
        with pytest.raises(sk.NotANumber):
            controller(np.full(14, np.nan))
