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

ID = "shieldkit/Warehouse-v0"
ROOM = ["P......", ".......", "....#..", ".......", "......D"]


def scene(cells, velocities=None, rules=(), priority=None, shield=None, **options):
    """Return a shield and the observation of taxis on these cells."""
    env = gym.make(ID, map=ROOM, taxis=len(cells), **options)
    start = {"cells": cells, "velocities": velocities or [(0, 0)] * len(cells)}
    observation, _ = env.reset(seed=0, options=start)
    return sk.wrap(env, [Clearance(env, priority), *rules], **(shield or {})).shield, observation


def indices(*names):
    return np.array([ACTIONS.index(name) for name in names])


def named(action):
    return [ACTIONS[index] for index in np.ravel(action)]


def traffic(env, driver, steps=25):
    """Yield observations, proposals and what the shield made of them."""
    before, _ = env.reset(seed=3)
    for _ in range(steps):
        proposals = driver(before)
        after, _, _, _, info = env.step(proposals)
        assert not info["crashed"].any()
        yield before, proposals, info["shield"]["action"]
        before = after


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


@pytest.mark.parametrize("mode", MODES)
def test_only_taxis_that_need_it_are_changed(mode):
    env = warehouses(8, layout="aisle", taxis=8, **MODES[mode])
    clearance, changes = Clearance(env), 0
    for before, proposals, executed in traffic(shielded(env), random_driver(env), 10):
        for taxi in range(8):
            changed = (proposals != executed)[:, taxi].reshape(8, -1).any(axis=1)
            restored = executed.copy()
            restored[:, taxi] = proposals[:, taxi]
            assert (clearance.cost(before, restored)[changed] > 0).all()
            changes += changed.sum()
    assert 0 < changes < 8 * 8 * 10 * 0.8


@pytest.mark.parametrize(
    ("priority", "executed"), [(None, ["right", "coast"]), ([1, 0], ["coast", "left"])]
)
def test_priority_decides_who_gives_way(priority, executed):
    shield, observation = scene([(0, 1), (0, 3)], priority=priority)
    assert named(shield.filter(observation, indices("right", "left")).action) == executed


def test_a_move_that_leaves_no_room_to_stop_is_blocked_early():
    shield, observation = scene([(0, 4)], [(0, 1)])
    assert not oracle.step(shield.constraints[0].site, observation, indices("right"))[1]
    assert named(shield.filter(observation, 3).action) == ["coast"]
    assert named(np.flatnonzero(shield.mask(observation))) == [
        *("coast", "down", "down-left", "left")
    ]


def test_thrusters_are_eased_off_on_the_one_axis_that_needs_it():
    shield, observation = scene([(0, 1), (4, 1)], control="continuous")
    proposal = np.array([[0.9, 0.1, 0.2, 0.7], [0.3, 0.1, 0.2, 0.7]], np.float32)
    expected = proposal.copy()
    expected[0, :2] = 0.25, 0
    np.testing.assert_array_equal(shield.filter(observation, proposal).action, expected)


def test_thrusters_out_of_bounds_are_clipped():
    shield, observation = scene([(1, 1)], control="continuous")
    assert shield.filter(observation, [0, 0, -3, 1e300]).action.tolist() == [0, 0, 0, 1]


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


def test_a_fleet_of_256_is_settled_without_listing_joint_actions():
    env = warehouses(2, size=41, taxis=256)
    assert run(shielded(env), random_driver(env), 10)["crashes"] == 0


def test_values_and_masks_steer_one_taxi():
    shield, observation = scene([(0, 0)])
    assert named(shield.filter(observation, 1, values=np.arange(9.0)).action) == ["down"]
    only_down_right = np.arange(9) == 4
    assert named(shield.filter(observation, 1, mask=only_down_right).action) == ["down-right"]


def test_a_mask_is_honoured_for_a_fleet():
    shield, observation = scene([(0, 0), (3, 3)])
    decision = shield.filter(observation, indices("up", "left"), mask=np.arange(18) != 0)
    assert named(decision.action) == ["right", "left"]


@pytest.mark.parametrize("mode", MODES)
def test_a_keep_out_zone_holds_together_with_clearance(mode):
    env = warehouses(3, taxis=5, **MODES[mode])
    site, zone = env.site, list(itertools.product(range(4, 7), repeat=2))
    keep_out = ManhattanHazard(zone, site.braking_cells, batched=True)
    start = {"cells": [(0, 0), (0, 10), (10, 0), (10, 10), (2, 5)]}

    def intrusions(env):
        (batch, _), count = env.reset(seed=0, options=start), 0
        for _ in range(8):
            batch, _, _, _, info = env.step(site.actions(np.sign(5 - site.fleet(batch)[..., :2])))
            assert not info["crashed"].any()
            cells = np.floor(site.fleet(batch)[..., :2] + 0.5)
            count += (np.abs(cells - 5) <= 1).all(axis=2).sum()
        assert np.abs(cells - 5).max() < 5  # and they did drive
        return count

    assert intrusions(shielded(env)) > 0
    assert intrusions(sk.wrap(env, [keep_out, Clearance(env)])) == 0


def test_a_rule_that_forbids_braking_changes_only_its_own_taxi():
    moving = sk.allow(lambda observation, action: action[1] != 0, name="keep moving")
    shield, observation = scene([(1, 1), (0, 5), (4, 3)], rules=[moving])
    action = named(shield.filter(observation, indices("down", "up", "left")).action)
    assert (action[0], action[2]) == ("down", "left") and action[1] in ("left", "right")


def test_a_limit_on_the_fleets_power_is_shared_out_by_priority():
    power = sk.limit(lambda observation, action: action.sum(), at_most=1.5, name="power")
    shield, observation = scene([(0, 1), (4, 1)], rules=[power], control="continuous")
    action = shield.filter(observation, [[0, 0, 0, 1], [0, 0, 0, 1]]).action
    assert action.tolist() == [[0, 0, 0, 1], [0, 0, 0, 0.5]]


def test_rules_that_nothing_satisfies_are_refused():
    never = sk.allow(lambda observation, action: False, name="never")
    shield, observation = scene([(1, 1), (3, 3)], rules=[never])
    with pytest.raises(sk.NoSafeAction):
        shield.filter(observation, indices("coast", "coast"))


def test_the_next_cells_are_where_the_taxis_go():
    env = warehouses(4, taxis=5, control="continuous", ticks=4)
    steps = list(traffic(shielded(env), random_driver(env), 8))
    for (before, _, executed), (after, _, _) in itertools.pairwise(steps):
        cells = np.floor(env.site.fleet(after)[..., :2] + 0.5)
        np.testing.assert_array_equal(env.site.next_cells(before, executed), cells)


def test_guarded_traffic_and_a_shielded_agent_never_meet():
    def guarded(site):
        shield = sk.Shield(site.observation_space(), site.action_space(), [Clearance(site)])
        ram = ramming_driver(site)
        return lambda batch: shield.filter_batch(batch, ram(batch)).action

    env = warehouses(8, taxis=8, traffic=guarded, layout="aisle")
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


@pytest.mark.parametrize("mode", MODES)
def test_single_decisions_agree_with_the_batch(mode):
    env = shielded(warehouses(3, taxis=8, **MODES[mode]))
    for step in traffic(env, random_driver(env), 5):
        for observation, proposal, executed in zip(*step, strict=True):
            decision = env.shield.filter(observation, proposal, commit=False)
            np.testing.assert_array_equal(decision.action, executed)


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
