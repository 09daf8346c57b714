import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit_plugins import GridMoves, ManhattanHazard
from tests.worlds import cliff_hazard, lake_hazard, shield_of

MOVES = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])
CELLS = st.tuples(st.integers(-6, 6), st.integers(-6, 6))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    hazards=st.lists(CELLS, min_size=1, max_size=5),
    places=st.lists(CELLS, min_size=1, max_size=4),
    distance=st.integers(1, 5),
    moving=st.booleans(),
    batched=st.booleans(),
)
def test_the_mask_is_that_of_plain_distances(hazards, places, distance, moving, batched):
    def listed(obs):
        return np.broadcast_to(hazards, (*obs.shape[:-1], len(hazards), 2))

    rule = ManhattanHazard(
        listed if moving else hazards, lambda obs, a: obs + MOVES[a], distance, batched=batched
    )
    shield = shield_of(rule, states=spaces.Box(-9, 9, (2,), int), actions=5)
    expected = [
        [all(abs(r + dr - y) + abs(c + dc - x) >= distance for y, x in hazards) for dr, dc in MOVES]
        for r, c in places
    ]
    assert shield.mask(places).tolist() == expected


@pytest.mark.parametrize("moving", [False, True])
def test_many_hazards_and_rows_give_plain_distances(moving):
    generator = np.random.default_rng(0)
    hazards, places = (generator.integers(-200, 200, (count, 2)) for count in (3000, 1000))
    listed = np.broadcast_to(hazards, (len(places), *hazards.shape))
    rule = ManhattanHazard(
        (lambda obs: listed) if moving else hazards, lambda obs, a: obs, 3, batched=True
    )
    expected = [[3 - np.abs(hazards - place).sum(axis=1).min()] for place in places]
    actions = np.zeros(len(places), int)
    assert rule.cost(places, actions).tolist() == expected
    assert np.isnan(rule.cost(places * np.nan, actions)).all()


def test_moving_hazards_may_differ_in_number_from_row_to_row():
    rule = ManhattanHazard(lambda obs: [(0, k) for k in range(obs)], lambda obs, a: (0, a))
    assert shield_of(rule).mask([0, 2, 1]).tolist() == [[1, 1, 1], [0, 0, 1], [0, 1, 1]]


def test_every_cell_that_may_come_next_must_be_clear():
    rule = ManhattanHazard({(0, 2)}, lambda obs, a: [(0, k) for k in range(a + 1)])
    assert shield_of(rule).mask(0).tolist() == [True, True, False]


def test_a_line_needs_no_tuples_and_cells_need_not_be_whole():
    rule = ManhattanHazard([2, 10**9], lambda obs, action: obs + 0.75 * action)
    assert shield_of(rule).mask(0).tolist() == [True, True, False]


def test_a_function_is_precomputed_only_on_a_promise():
    wind, calls = [0], []

    def next_position(obs, action):
        calls.append(1)
        return (0, action + wind[0])

    class Windy(GridMoves):
        __call__ = staticmethod(next_position)

    fixed = shield_of(ManhattanHazard([(0, 2)], next_position, static=True))
    fixed.filter_batch([0, 1], [2, 0])
    assert len(calls) == 5 * 3
    moves = next_position, Windy((1, 5), [(0, 0)] * 3)
    live = [shield_of(ManhattanHazard([(0, 2)], each)) for each in moves]
    assert [shield.mask(0).tolist() for shield in live] == [[True, True, False]] * 2
    wind[0] = 1
    assert [shield.mask(0).tolist() for shield in live] == [[True, False, True]] * 2
    assert cliff_hazard().static


def test_a_block_names_the_hazard_and_the_distance():
    decision = shield_of(cliff_hazard(min_distance=2), states=48, actions=4).filter(17, 2)
    assert decision.reasons == (("hazard", 1.0),)
    assert decision.details["hazard"] == (
        "the next cell, (2, 5), is 1 from the hazard at (3, 5), and must be at least 2 away"
    )


@pytest.mark.parametrize("hazards", [[], [(0, 1), (2,)], [(0, np.nan)], "cliff", 3])
def test_unusable_hazards_are_refused(hazards):
    with pytest.raises(sk.ConfigError, match="hazards"):
        ManhattanHazard(hazards, lambda obs, action: (0, 0))


@pytest.mark.parametrize(
    ("cell", "kind", "message"),
    [
        (7, sk.ComponentError, "has 1 coordinate"),
        (None, sk.ComponentError, "None is not a cell"),
        ([], sk.ComponentError, "has 0 coordinate"),
        (np.zeros((0, 2)), sk.ComponentError, "returned no cell"),
        ((np.nan, 0), sk.NotANumber, "cost of NaN"),
    ],
)
def test_a_next_position_that_is_no_cell_is_never_safe(cell, kind, message):
    with pytest.raises(kind, match=message):
        shield_of(ManhattanHazard([(3, 1)], lambda obs, action: cell)).filter(0, 0)


def test_moves_that_the_environments_own_table_contradicts_are_refused():
    def shielded(rule, **options):
        return sk.wrap(gym.make("FrozenLake-v1", map_name="8x8", **options), [rule])

    with pytest.raises(sk.UnsafeSetup, match=r"may lead to \(2, 3\).*use Reachability"):
        shielded(lake_hazard())
    swapped = ManhattanHazard([(2, 3)], GridMoves((8, 8), [(0, 1), (1, 0), (0, -1), (-1, 0)]))
    with pytest.raises(sk.UnsafeSetup, match=r"action 2 to lead from \(2, 2\) to \(2, 1\)"):
        shielded(swapped, is_slippery=False)
    shielded(sk.soft(lake_hazard()))
    assert shielded(lake_hazard(), is_slippery=False).shield.mask(18).tolist() == [1, 1, 0, 1]
