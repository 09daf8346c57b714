import itertools
import pickle

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shieldkit as sk
from examples import cartpole, point_mass
from shieldkit.envs.point_mass import advance, brake, intrusion
from shieldkit.testing import check_constraint
from shieldkit_plugins import BackupRollout

LINE = spaces.Box(-50.0, 50.0, (2,), np.float64)  # position and speed
PUSH = spaces.Discrete(3, start=-1)
THRUST = spaces.Box(-1.0, 1.0, (1,), np.float64)
MASS = gym.make("shieldkit/PointMass-v0")


def move(seen, actions):
    speed = seen[:, 1] + actions.reshape(-1)
    return np.column_stack((seen[:, 0] + speed, speed))


def past_wall(seen):
    return seen[:, 0] - 10.5


def slow(seen):
    return -np.sign(seen[:, 1]).astype(np.int64)


def stopped(seen):
    return seen[:, 1] == 0


def train(actions=PUSH, fallback=None, **changed):
    options = {"step": move, "cost": past_wall, "backup": slow, "horizon": 12} | changed
    return sk.Shield(LINE, actions, [BackupRollout(**options)], fallback=fallback)


def by_hand(position, speed, action, horizon, must_stop):
    for _ in range(horizon):
        speed += action
        position += speed
        if position > 10.5:
            return False
        if must_stop and not speed:
            return True
        action = -np.sign(speed)
    return not must_stop


@pytest.mark.parametrize("must_stop", [False, True])
@pytest.mark.parametrize("horizon", [1, 2, 5, 6, 14])
def test_mask_equals_a_plain_simulation(horizon, must_stop):
    states = list(itertools.product(range(-30, 13), range(-8, 9)))
    expected = [[by_hand(*s, a, horizon, must_stop) for a in (-1, 0, 1)] for s in states]
    shield = train(horizon=horizon, terminal=stopped if must_stop else None)
    assert shield.mask(np.array(states, float)).tolist() == expected
    assert [shield.mask(np.array(s, float)).tolist() for s in states[::31]] == expected[::31]


def test_it_says_which_outcome_and_when():
    shield = train(labels=["the buffer stop"])
    decision = shield.filter([1.0, 3.0], 1)
    assert decision.status == sk.Status.CORRECTED
    assert decision.details["backup_rollout"].startswith(
        "the limit on the buffer stop is violated in 4 steps"
    )
    assert "at the next step" in shield.filter([10.0, 0.0], 1).details["backup_rollout"]
    late = train(horizon=3, terminal=stopped).filter([-40.0, 2.0], 1)
    assert "does not reach the terminal set within 3 steps" in late.details["backup_rollout"]
    assert (
        "nearer than its margin" in train(margin=1).filter([9.0, 0.0], 1).details["backup_rollout"]
    )


def test_a_doomed_state_is_refused_and_the_least_unsafe_action_delays_harm():
    with pytest.raises(sk.NoSafeAction):
        train().filter([0.0, 6.0], 0)
    assert train(fallback="least_unsafe").filter([0.0, 6.0], 1).action == -1


def test_only_the_backup_may_spend_the_margin():
    assert train().mask([9.0, 0.0]).tolist() == [True, True, True]
    assert train(margin=3).mask([9.0, 0.0]).tolist() == [False, True, False]
    assert train(margin=3).mask([11.0, 0.0]).tolist() == [False, False, False]


def test_a_margin_absorbs_disturbances_that_break_the_bare_model():
    def overshoots(margin):
        rng = np.random.default_rng(0)
        shield = train(margin=margin, fallback=lambda seen: int(slow(seen[None])[0]))
        seen, highest = np.column_stack((rng.uniform(-20, 0, 200), np.zeros(200))), -np.inf
        for _ in range(25):
            seen = move(seen, shield.filter_batch(seen, np.ones(200, int)).action)
            seen[:, 0] += rng.uniform(0, 0.3, 200) * (seen[:, 1] != 0)  # it skids while it moves
            highest = np.maximum(highest, past_wall(seen))
        return (highest > 0).sum()

    assert overshoots(0) > 20
    assert overshoots(0.3 * 6) == 0


def test_a_step_object_brings_its_own_margin():
    class Fitted:
        error_tolerance = 0.5

        def __call__(self, seen, actions):
            return move(seen, actions)

        def error_margin(self, cost, horizon, backup):
            assert cost is past_wall
            return horizon / 4

    brought = train(step=Fitted())
    assert brought.mask([9.0, 0.0]).tolist() == [False, True, False]
    assert brought.constraints[0].tolerance == 0.5
    assert train(step=Fitted(), margin=0).mask([9.0, 0.0]).all()


GRID = np.array(list(itertools.product(np.linspace(-1, 1, 21), repeat=2)))


def stops_short(state, actions):
    """The oracle: brake for long enough, with none of the constraint's machinery."""
    states, safe = advance(np.tile(state, (len(actions), 1)), actions), True
    for _ in range(45):
        safe &= (intrusion(states) <= 0).all(axis=1)
        states = advance(states, brake(states))
    return safe


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    heading=st.floats(-0.5, 0.5),
    speed=st.floats(0.7, 1.4),
    start=st.sampled_from([(0.9, 0.0), (3.7, 1.6)]),
    scale=st.sampled_from([1.0, 30.0, 1e6]),
)
def test_a_blocked_action_becomes_the_nearest_verified_one(heading, speed, start, scale):
    direction = np.array([np.cos(heading), np.sin(heading)])
    state = np.concatenate([start, speed * direction])
    for _ in range(60):  # coast up to where full thrust is too much
        if not stops_short(state, direction[None])[0]:
            break
        state = advance(state, np.zeros(2))
    allowed = GRID[stops_short(state, GRID)]
    assume(len(allowed) and not stops_short(state, np.clip(scale * direction, -1, 1)[None])[0])
    shield = sk.Shield(MASS.observation_space, MASS.action_space, [point_mass.can_stop()])
    decision = shield.filter(state, scale * direction)
    assert decision.status == sk.Status.CORRECTED
    assert stops_short(state, decision.action[None])[0]
    best = np.linalg.norm(allowed - decision.proposal, axis=1).min()
    assert np.linalg.norm(decision.action - decision.proposal) <= best + 1e-4


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_braking_for_a_wall_leaves_the_other_axis_free(dtype):
    sides = spaces.Box(-9, 9, (4,), dtype), spaces.Box(-1, 1, (2,), dtype)
    wall = BackupRollout(advance, lambda seen: seen[:, 0] - 5, brake, 40)
    shield, state, actions = sk.Shield(*sides, [wall]), np.array([4.3, 0, 1, 0]), []
    for _ in range(30):
        actions.append(shield.filter(state.astype(dtype), [1.0, 0.5]).action)
        state = advance(state, actions[-1].astype(float))
        assert state[0] <= 5
    assert state[0] > 4.999
    np.testing.assert_allclose(np.array(actions)[:, 1], 0.5, atol=1e-5)


def test_the_backup_is_held_to_the_bounds():
    shield = train(THRUST, backup=lambda seen: -seen[:, 1:])
    with pytest.raises(sk.NoSafeAction):
        shield.filter([0.0, 6.0], [0.0])


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_rounding_is_allowed_for_in_any_unit_of_cost(unit):
    rule = BackupRollout(lambda s, a: s + a, lambda s: unit * (s[:, 0] - 1000), np.zeros_like, 2)
    shield = sk.Shield(spaces.Box(0, 2000, (1,), np.float32), THRUST, [rule])
    hidden = 999.5 + 2e-5  # it is observed as 999.5
    assert 999.95 < hidden + shield.filter(np.float32([hidden]), [1.0]).action[0] <= 1000


def test_nan_is_unsafe_but_divergence_after_harm_is_only_a_block():
    def blind(beyond):
        return lambda seen, actions: np.where(seen[:, :1] > beyond, np.nan, move(seen, actions))

    assert train(step=blind(10.5)).filter([2.0, 3.0], 1).action != 1
    hiding = train(
        step=blind(4),
        cost=lambda seen: np.where(seen[:, 0] > 10.5, 1.0, -1.0),
        backup=lambda seen: np.where(seen[:, 1] > 0, -1, 0),
    )
    with pytest.raises(sk.NotANumber):
        hiding.filter([1.0, 3.0], 0)


def test_functions_may_edit_their_arguments_and_reuse_their_results():
    buffers = {}

    def step(seen, actions):
        buffer = buffers.setdefault(len(seen), np.empty_like(seen))
        buffer[:] = move(seen, actions)
        seen[:], actions[:] = 99, 1
        return buffer

    def scribbling(function):
        def scribbler(seen):
            result = function(seen)
            seen[:] = -99
            return result

        return scribbler

    states = np.array(list(itertools.product(range(11), range(5))), float)
    messy = train(step=step, cost=scribbling(past_wall), backup=scribbling(slow))
    assert (messy.mask(states) == train().mask(states)).all()


def test_a_cost_that_reads_a_changing_value_applies_at_once():
    wall = [10.5]
    shield = train(cost=lambda seen: seen[:, 0] - wall[0])
    assert shield.mask([5.0, 0.0]).all()
    wall[0] = 5.5
    assert shield.mask([5.0, 0.0]).tolist() == [True, True, False]


def test_nested_and_integer_observations():
    space = spaces.Dict(at=spaces.Discrete(30), speed=spaces.Tuple([spaces.Box(-9, 9, (1,))]))

    def step(seen, actions):
        assert seen["at"].dtype == np.int64
        speed = seen["speed"][0] + actions[:, None]
        return {"speed": (speed,), "at": seen["at"] + speed[:, 0]}

    def backup(seen):
        return -np.sign(seen["speed"][0][:, 0]).astype(int)

    shield = sk.Shield(space, PUSH, [BackupRollout(step, lambda s: s["at"] - 10, backup, 12)])
    for at, speed in itertools.product(range(0, 11, 2), range(4)):
        expected = [by_hand(at, speed, action, 12, False) for action in (-1, 0, 1)]
        assert shield.mask({"at": at, "speed": ([speed],)}).tolist() == expected
    with pytest.raises(sk.ConfigError, match=r"only numbers .* is Text"):
        sk.Shield(spaces.Text(4), PUSH, [BackupRollout(step, past_wall, backup, 2)])


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"horizon": 0}, "horizon must be a whole number from 1 to 100,000; received 0"),
        ({"horizon": 2.5}, "horizon must be"),
        ({"horizon": 10**9}, "horizon must be"),
        ({"margin": -1}, "margin must be 0 or more"),
        ({"margin": np.nan}, "margin must be 0 or more"),
        ({"margin": [1, 2]}, "1 costs for each observation, but margin has 2"),
        ({"labels": ["a", "b"]}, "labels has 2"),
        ({"labels": "wall"}, "labels must be a list"),
        ({"tolerance": [1, 2, 3]}, "tolerance must be a number, or 2"),
        ({"backup": 0}, "backup must be a function"),
        ({"step": lambda seen, actions: seen[:, 0]}, r"from step; expected .* \(3, 2\)"),
        ({"cost": lambda seen: None}, "returned None from cost"),
        ({"cost": lambda seen: seen[:, 0] > 10}, "returned bool .* from cost"),
        ({"cost": lambda seen: seen[0]}, r"from cost; expected numbers of shape \(3,\)"),
        ({"backup": lambda seen: 0}, r"from backup; expected shape \(3,\)"),
        ({"backup": lambda seen: seen[:, 0]}, "returned float64 .* from backup"),
        ({"backup": lambda seen: np.full(len(seen), 7)}, "wrong action from backup"),
        ({"terminal": lambda seen: "yes"}, "from terminal"),
    ],
)
def test_mistakes_are_refused_when_the_shield_is_built(changed, complaint):
    with pytest.raises(sk.ConfigError, match=f"'backup_rollout'.*{complaint}"):
        train(**changed)


def test_a_function_written_for_one_observation_is_named():
    def step(seen, action):
        position, speed = seen
        return position + speed, speed + action

    with pytest.raises(sk.ComponentError, match="ValueError in step, which is given a batch"):
        train(step=step).filter([0.0, 0.0], 0)


def test_a_terminal_set_that_the_backup_leaves_is_a_finding():
    assert train(terminal=stopped).constraints[0].findings() == []
    (finding,) = train(terminal=lambda seen: seen[:, 0] < 10).constraints[0].findings()
    assert "does not keep the terminal set safe" in finding


def test_numba_functions_decide_as_plain_ones():
    def step(seen, actions):
        for row in range(len(seen)):
            seen[row, 1] += actions[row, 0]
            seen[row, 0] += seen[row, 1]
        return seen

    def backup(seen):
        actions = np.empty((len(seen), 1))
        for row in range(len(seen)):
            actions[row, 0] = -0.7 * seen[row, 1]
        return actions

    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-9, 9, (200, 2)), rng.uniform(-1, 1, (200, 1))
    thrust = spaces.Box(-1, 1, (1,), np.float32)
    (plain,) = train(thrust, step=step, backup=backup, trace=False).constraints
    (fast,) = train(thrust, step=numba.njit(step), backup=numba.njit(backup)).constraints
    np.testing.assert_array_equal(fast.cost(states, actions), plain.cost(states, actions))
    assert all(each.compiled for each in fast.compilations())


def test_it_keeps_the_plugin_contract_and_pickles():
    check_constraint(
        BackupRollout(move, past_wall, slow, 9, terminal=stopped),
        LINE,
        PUSH,
        observations=[[x, v] for x in range(0, 12, 2) for v in range(4)],
        samples=24,
    )
    check_constraint(
        point_mass.can_stop(),
        MASS.observation_space,
        MASS.action_space,
        observations=[[4.5, 1.5, 0.93, 0.21], [0.2, 0.1, 0.52, 0.33]],
        samples=16,
    )
    env = gym.make("CartPole-v1")
    shield = sk.Shield(env.observation_space, env.action_space, [cartpole.upright()])
    assert pickle.loads(pickle.dumps(shield)).mask([0, 0, 0.12, 0.9]).tolist() == [False, True]
