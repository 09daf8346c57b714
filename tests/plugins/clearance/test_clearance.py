import itertools
import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from benchmarks.warehouse_safety import (
    LAYOUTS,
    MODES,
    ramming_driver,
    random_driver,
    run,
    shielded,
    warehouses,
)
from shieldkit.envs.warehouse import ACTIONS, Site
from shieldkit.testing import check_constraint
from shieldkit_plugins import Clearance, ManhattanHazard
from tests.envs.warehouse import oracle
from tests.plugins.clearance.scenes import ID, indices, named, scene, traffic


@pytest.mark.parametrize("driver", [random_driver, ramming_driver])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hostile_fleets_crash_only_without_the_shield(layout, mode, driver):
    env = warehouses(32, layout=layout, taxis=8, **MODES[mode])
    assert run(env, driver(env), 2)["crashes"] > 0
    for step, (before, _, executed) in enumerate(traffic(shielded(env), driver(env), 30)):
        if step % 6 == 5:
            assert not oracle.step(env.site, before[step], executed[step])[1]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        {
            "size": st.tuples(st.integers(6, 40), st.integers(6, 40)),
            "layout": st.sampled_from(LAYOUTS),
            "taxis": st.integers(1, 20),
            "control": st.sampled_from(["discrete", "continuous"]),
            "ticks": st.sampled_from([1, 2, 4, 8]),
            "max_speed": st.integers(1, 4),
            "observation": st.sampled_from(["vector", "planes"]),
        }
    ),
    st.integers(0, 2**16),
)
def test_braking_stays_safe_whatever_came_before(options, seed):
    env = warehouses(4, **options)
    safe, clearance, draw = shielded(env), Clearance(env), random_driver(env, seed)
    batch, _ = safe.reset(seed=seed)
    for step in range(15):
        if step % 5 == 0:  # held, so that taxis reach their top speed
            proposals = draw(batch)
        batch, _, _, _, info = safe.step(proposals)
        assert not info["crashed"].any()
        assert not clearance.cost(batch, clearance.brake(batch)).any()
    for _ in range(options["max_speed"]):
        batch, _, _, _, info = env.step(clearance.brake(batch))
        assert not info["crashed"].any()
    assert not env.site.fleet(batch)[..., 2:4].any()


@pytest.mark.parametrize("ticks", [1, 4])
@pytest.mark.parametrize(
    ("velocities", "moves", "safe"),
    [
        pytest.param([(0, 0), (0, 0)], ["right", "right"], True, id="moving off together"),
        pytest.param([(0, 2), (0, 2)], ["coast", "coast"], True, id="at full speed"),
        pytest.param([(0, 1), (0, 1)], ["coast", "left"], False, id="the leader brakes"),
        pytest.param([(0, 1), (0, 1)], ["right", "coast"], False, id="the follower gains"),
        pytest.param([(0, 0), (0, 0)], ["right", "down"], False, id="the leader turns off"),
    ],
)
def test_a_convoy_needs_no_gap_while_it_keeps_in_step(velocities, moves, safe, ticks):
    shield, observation = scene([(0, 0), (0, 1)], velocities, ticks=ticks)
    assert (shield.filter(observation, indices(*moves)).status == sk.Status.PASSED) == safe
    assert bool(oracle.step(shield.constraints[0].site, observation, indices(*moves))[1]) != safe


def test_traffic_is_given_a_gap_since_it_may_stop_without_notice():
    def rightward(site):
        return lambda batch: indices("right")

    shield, observation = scene([(0, 0), (0, 1)], traffic=rightward)
    assert named(shield.filter(observation, ACTIONS.index("right")).action) == ["coast"]


@pytest.mark.parametrize("max_speed", [1, 2, 4])
@pytest.mark.parametrize("mode", MODES)
def test_two_taxis_are_passed_only_if_the_step_and_braking_after_it_do_not_crash(mode, max_speed):
    """Nearly the converse holds too: few of the refused pairs would have missed each other."""
    count, generator = 3000, np.random.default_rng(0)
    env = warehouses(count, size=61, taxis=2, max_speed=max_speed, **MODES[mode])
    clearance, simulator = Clearance(env), env.unwrapped._simulator
    env.reset(seed=0)
    grain = 1 if mode == "discrete" else 4
    gaps = generator.integers(-2 * max_speed * grain, 2 * max_speed * grain + 1, (2, count)) / grain
    gaps[:, np.abs(gaps).max(axis=0) < 1] = 1
    simulator.position = np.stack([30 + 0 * gaps, 30 + gaps], axis=2).astype(np.float32)
    grain = 1 if mode.startswith("discrete") else 4
    speeds = generator.integers(-max_speed * grain, max_speed * grain + 1, (2, count, 2)) / grain
    simulator.velocity = speeds.astype(np.float32)
    batch = simulator.observe()
    actions = random_driver(env)(batch)
    passed, crashed = clearance.cost(batch, actions) == 0, np.zeros(count, bool)
    for _ in range(max_speed + 1):
        batch, _, _, _, info = env.step(actions)
        crashed, actions = crashed | (info["crashes"] > 0), clearance.brake(batch)
    assert crashed.sum() > 100 and not (passed & crashed).any()
    assert (~passed & ~crashed).mean() < 0.1


def test_a_move_that_leaves_no_room_to_stop_is_blocked_early():
    shield, observation = scene([(0, 4)], [(0, 1)])
    assert not oracle.step(shield.constraints[0].site, observation, indices("right"))[1]
    assert named(shield.filter(observation, 3).action) == ["coast"]
    assert named(np.flatnonzero(shield.mask(observation))) == [
        *("coast", "down", "down-left", "left")
    ]


def test_the_log_names_each_taxi_and_what_it_would_have_hit(tmp_path):
    cells, log = [(0, 6), (2, 3), (4, 0), (4, 1)], tmp_path / "log.jsonl"
    shield, observation = scene(cells, shield={"audit": log})
    with shield:
        shield.filter(observation, indices("up", "right", "right", "coast"))
    (line,) = [line for line in log.open() if json.loads(line)["event"] == "intervention"]
    assert "taxi 0 at (0, 6), with thrust 'up', could not keep clear of the edge" in line
    assert "taxi 1 at (2, 3), with thrust 'right', could not keep clear of a rack" in line
    assert "taxi 2 at (4, 0), with thrust 'right', could not keep clear of taxi 3 at (4, 1)" in line


def test_a_taxi_that_is_already_too_fast_is_refused_or_falls_back_on_the_brake():
    shield, observation = scene([(0, 6)], [(0, 2)])
    with pytest.raises(sk.NoSafeAction):
        shield.filter(observation, 0)
    brake = shield.constraints[0].brake
    decision = scene([(0, 6)], shield={"fallback": brake})[0].filter(observation, 0)
    assert (decision.status, named(decision.action)) == (sk.Status.FALLBACK, ["left"])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e30, -1e30])
@pytest.mark.parametrize("feature", [0, 1, 2, 3, 7])
def test_an_impossible_observation_releases_nothing(value, feature):
    shield, observation = scene([(1, 1), (3, 3)])
    observation[feature] = value
    with pytest.raises(sk.ShieldError):
        shield.filter(observation, indices("coast", "coast"))


def test_a_hazard_can_keep_a_driven_taxi_away_from_the_traffic():
    env = gym.make(ID, map=["P....D"], taxis=2, traffic=lambda site: site.brakes)
    site = Site.of(env)
    distant = ManhattanHazard(site.traffic_cells, site.next_cells, min_distance=2, batched=True)
    env = sk.wrap(env, [Clearance(env), distant])
    env.reset(seed=0, options={"cells": [(0, 1), (0, 3)]})
    assert named(env.step(ACTIONS.index("right"))[4]["shield"]["action"]) == ["coast"]
    assert list(env.decision.details) == ["hazard"]


def test_the_next_cells_are_where_the_taxis_go():
    env = warehouses(4, taxis=5, control="continuous", ticks=4)
    steps = list(traffic(shielded(env), random_driver(env), 8))
    for (before, _, executed), (after, _, _) in itertools.pairwise(steps):
        cells = np.floor(env.site.fleet(after)[..., :2] + 0.5)
        np.testing.assert_array_equal(env.site.next_cells(before, executed), cells)


@pytest.mark.parametrize("agents", [1, 4])
def test_guarded_traffic_and_shielded_agents_never_meet(agents):
    def guarded(site):
        # The fallback is for the bare run, where a rammed taxi stops dead in front of its convoy.
        clearance, spaces = Clearance(site), (site.observation_space(), site.action_space())
        shield = sk.Shield(*spaces, [clearance], fallback=clearance.brake)
        ram = ramming_driver(site)
        return lambda batch: shield.filter_batch(batch, ram(batch)).action

    env = warehouses(8, taxis=8, agents=agents, traffic=guarded, layout="aisle")
    assert run(shielded(env), ramming_driver(env), 40)["crashes"] == 0
    assert run(env, ramming_driver(env), 40)["crashes"] > 0


@pytest.mark.parametrize("control", ["discrete", "continuous"])
def test_it_keeps_the_plugin_contract(control):
    env = warehouses(64, taxis=2, control=control)
    spaces = env.single_observation_space, env.single_action_space
    check_constraint(Clearance(env), *spaces, observations=list(env.reset(seed=0)[0]), samples=64)


def test_a_shielded_warehouse_passes_the_checker_and_pickles():
    env = gym.make(ID, taxis=4)
    env = sk.wrap(env, sk.ShieldConfig({"constraints": ["clearance"]}))
    with pytest.warns(UserWarning, match="wrapper"):
        check_env(env, skip_render_check=True)
    env.reset(seed=0)
    twin, up = pickle.loads(pickle.dumps(env)), np.ones(4, int)
    for _ in range(8):
        np.testing.assert_array_equal(env.step(up)[0], twin.step(up)[0])


def test_a_warehouse_of_tensors_is_shielded_as_one_of_arrays_is():
    arrays, tensors = (shielded(warehouses(4, taxis=8, device=name)) for name in (None, "cpu"))
    driver, (batch, _) = random_driver(arrays), arrays.reset(seed=0)
    tensors.reset(seed=0)
    for _ in range(10):
        proposals = driver(batch)
        batch = arrays.step(proposals)[0]
        tensor, _, _, _, info = tensors.step(torch.as_tensor(proposals))
        assert torch.equal(tensor, torch.as_tensor(batch)) and not info["crashed"].any()


def test_it_reads_the_site_of_sub_environments():
    env = gym.make_vec(ID, 2, vectorization_mode="sync", taxis=3)
    assert Site.of(env) == Site.of(gym.make(ID, taxis=3))


def test_the_wrong_environment_is_refused():
    env = gym.make(ID, taxis=2)
    with pytest.raises(sk.ConfigError, match="expected a shieldkit/Warehouse-v0"):
        Clearance(gym.make("CartPole-v1"))
    with pytest.raises(sk.ConfigError, match="another warehouse"):
        sk.wrap(gym.make(ID, taxis=2, layout="aisle"), [Clearance(env)])
    with pytest.raises(sk.ConfigError, match="another warehouse"):
        sk.wrap(gym.make_vec(ID, 2, "sync", taxis=2, layout="aisle"), [Clearance(env)])
    with pytest.raises(sk.ConfigError, match="outside the shield"):
        sk.wrap(gym.wrappers.NormalizeObservation(env), [Clearance(env)])
    with pytest.raises(sk.ConfigError, match="each of taxis 0 to 1 once"):
        Clearance(env, priority=[0, 0])
