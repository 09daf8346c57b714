import itertools

import numpy as np
import pytest

import shieldkit as sk
from benchmarks.warehouse_safety import MODES, random_driver, run, shielded, warehouses
from shieldkit_plugins import Clearance, ManhattanHazard
from tests.plugins.clearance.scenes import indices, named, scene, traffic

RAIL = ["P.....D"]


@pytest.mark.parametrize(
    ("priority", "executed"), [([0, 1], ["right", "coast"]), ([1, 0], ["coast", "left"])]
)
def test_priority_decides_who_gives_way(priority, executed):
    shield, observation = scene([(0, 1), (0, 3)], priority=priority)
    assert named(shield.filter(observation, indices("right", "left")).action) == executed


def test_without_a_priority_the_taxi_nearest_its_target_goes_first():
    shield, observation = scene([(0, 3), (0, 1)])  # both are sent to (0, 0)
    assert named(shield.filter(observation, indices("left", "right")).action) == ["coast", "right"]


@pytest.mark.parametrize("ticks", [1, 4])
def test_on_a_rail_a_line_of_taxis_backs_up_for_the_one_with_right_of_way(ticks):
    cells, proposal = [(0, 1), (0, 2), (0, 3), (0, 6)], indices("right", "left", "left", "coast")
    shield, observation = scene(cells, priority=[0, 1, 2, 3], rows=RAIL, ticks=ticks)
    assert named(shield.filter(observation, proposal).action) == [*["right"] * 3, "coast"]


def test_where_there_is_room_a_taxi_makes_way_to_the_side():
    shield, observation = scene([(0, 1), (0, 2)], priority=[0, 1])
    assert named(shield.filter(observation, indices("right", "left")).action) == ["coast", "down"]


def test_a_taxi_whose_own_proposal_is_clear_is_never_moved_for_another():
    shield, observation = scene([(0, 1), (0, 2)], priority=[0, 1])
    assert named(shield.filter(observation, indices("right", "coast")).action) == ["coast"] * 2


def test_making_way_at_a_junction_does_not_hand_it_to_a_third_taxi():
    # If taxi 1 left to the left, taxi 2 would follow it into the junction, ahead of taxi 0.
    rows, cells = ["##P##", ".....", "##D##"], [(2, 2), (1, 2), (1, 3)]
    shield, observation = scene(cells, priority=[0, 1, 2], rows=rows)
    action = shield.filter(observation, indices("up", "down", "left")).action
    assert named(action) == ["up", "up", "coast"]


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


def test_thrusters_are_eased_off_on_the_one_axis_that_needs_it():
    shield, observation = scene([(0, 1), (4, 1)], control="continuous")
    proposal = np.array([[0.9, 0.1, 0.2, 0.7], [0.3, 0.1, 0.2, 0.7]], np.float32)
    expected = proposal.copy()
    expected[0, :2] = 0.25, 0
    np.testing.assert_array_equal(shield.filter(observation, proposal).action, expected)


def test_thrusters_out_of_bounds_are_clipped():
    shield, observation = scene([(1, 1)], control="continuous")
    assert shield.filter(observation, [0, 0, -3, 1e300]).action.tolist() == [0, 0, 0, 1]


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


@pytest.mark.parametrize("mode", MODES)
def test_single_decisions_agree_with_the_batch(mode):
    env = shielded(warehouses(3, taxis=8, **MODES[mode]))
    for step in traffic(env, random_driver(env), 5):
        for observation, proposal, executed in zip(*step, strict=True):
            decision = env.shield.filter(observation, proposal, commit=False)
            np.testing.assert_array_equal(decision.action, executed)


def test_a_search_that_is_out_of_time_keeps_to_what_was_accepted():
    env = warehouses(1, taxis=4).unwrapped
    batch, _ = env.reset(seed=0, options={"cells": [(5, 3), (0, 0), (2, 0), (8, 0)]})
    spill = ManhattanHazard([(5, 5)], env.site.braking_cells, min_distance=2, batched=True)
    spaces, rules = (env.single_observation_space, env.single_action_space), [Clearance(env), spill]
    unhurried, late = (
        sk.Shield(*spaces, rules, deadline=deadline).filter(batch[0], indices(*["right"] * 4))
        for deadline in (None, 1e-6)
    )
    assert named(unhurried.action)[1:] == ["right"] * 3
    assert late.status == sk.Status.CORRECTED and named(late.action) == ["coast"] * 4
