import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from examples import frozen_lake
from shieldkit.rollout import random_policy, rollout
from shieldkit.testing import check_constraint
from shieldkit_plugins import Reachability, TransitionTable
from tests.plugins.reachability.lakes import fell, lake, oracle_mask, random_world, shield_for


def test_the_mask_equals_the_oracle_on_200_random_lakes():
    refused = compared = seed = 0
    while compared < 200:
        seed += 1
        rows = generate_random_map(4 + seed % 5, p=(0.8, 0.9, 0.95)[seed % 3], seed=seed)
        holes = {index for index, cell in enumerate("".join(rows)) if cell == "H"}
        if not holes:
            continue
        env = FrozenLakeEnv(
            desc=rows, is_slippery=seed % 7 > 0, success_rate=(1 / 3, 1)[seed % 11 == 0]
        )

        def unsafe(state, action, after, reward, holes=holes):
            return after in holes

        expected = oracle_mask(env.P, unsafe)
        if expected[0].any():
            constraint = Reachability(env, unsafe)
        else:
            with pytest.raises(sk.UnsafeSetup, match="unsafe start.*least achievable risk is"):
                Reachability(env, unsafe)
            constraint, refused = Reachability(env.P, unsafe), refused + 1  # with no start
        assert (shield_for(constraint).mask(np.arange(len(expected))) == expected).all(), seed
        compared += 1
    assert 20 < refused < 180


@pytest.mark.parametrize("name", ["CliffWalkingSlippery-v1", "CliffWalking-v1"])
def test_the_cliff_is_masked_as_the_oracle_says_and_nobody_falls(name):
    bare = gym.make(name, max_episode_steps=200)
    env = sk.wrap(gym.make(name, max_episode_steps=200), [Reachability(bare, fell)])
    assert (env.shield.mask(np.arange(48)) == oracle_mask(bare.unwrapped.P, fell)).all()

    def falls(env):
        return sum(
            s.reward == -100 for s in rollout(env, random_policy(env.action_space, 0), 2000, 0)
        )

    assert falls(bare) > 50 and falls(env) == 0
    assert env.shield.stats.model_errors == 0 and env.shield.constraints[0].findings() == []


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sets(st.tuples(st.integers(0, 5), st.integers(0, 2)), max_size=7))
def test_static_rules_join_the_fixed_point(seed, banned):
    P = random_world(seed)

    def allowed(state, action):
        return (state, action) not in banned

    expected = oracle_mask(P, fell, allowed)
    if expected.any():
        shield = shield_for(Reachability(P, fell), sk.allow(allowed, static=True))
        assert (shield.mask(np.arange(6)) == expected).all()
    else:
        with pytest.raises(sk.UnsafeSetup, match="no state can meet"):
            shield_for(Reachability(P, fell), sk.allow(allowed, static=True))


# From 0, action 0 stays and action 1 enters a corridor 1, 2, 3. In 3, only action 0 is safe.
CORRIDOR = TransitionTable(
    state=[0, 0, 1, 1, 2, 2, 3, 3],
    action=[0, 1] * 4,
    next_state=[0, 1, 2, 2, 3, 3, 0, 0],
    reward=[0, 0, 0, 0, 0, 0, 1, -100],
)


def no_exit(**options):
    return sk.allow(lambda state, action: (state, action) != (3, 0), name="no_exit", **options)


def test_a_static_rule_closes_a_corridor():
    corridor = Reachability(CORRIDOR, fell, starts=[0])
    folded = shield_for(corridor, no_exit(static=True))
    assert folded.mask(0).tolist() == [True, False]
    assert "4 steps away" in folded.filter(0, 1).details["reachability"]
    assert "reward 1 at state 0" in folded.constraints[0].findings()[0]
    assert corridor.findings() == []


def test_a_state_where_a_rule_allows_nothing_or_fails_is_a_dead_end():
    for rule in (lambda state, action: state != 2, lambda state, action: 1 / (state - 2) != 0):
        shield = shield_for(Reachability(CORRIDOR, fell), sk.allow(rule, name="wall", static=True))
        detail = shield.filter(0, 1).details["reachability"]
        assert "dead end 2 steps away" in detail and "state 2 gets past 'wall'" in detail


def test_a_rule_that_always_fails_is_blamed():
    broken = sk.allow(lambda state, action: None, name="broken", static=True)
    with pytest.raises(sk.ComponentError, match="'broken' returned None"):
        shield_for(Reachability(CORRIDOR, fell), broken)


def test_a_rule_that_makes_the_start_unsafe_is_named():
    env, unsafe = lake()
    never_up = sk.allow(lambda state, action: action != 3, name="never_up", static=True)
    with pytest.raises(sk.UnsafeSetup, match=r"unsafe start.*under the rules \['never_up"):
        sk.wrap(env, [Reachability(env, unsafe), never_up])


def test_the_stock_lakes():
    assert len(Reachability(*lake(map_name="8x8")).safe_states) == 28
    assert Reachability(*lake(map_name="8x8")).findings() == []
    small = Reachability(*lake())
    assert small.safe_states.tolist() == [0, 1, 2, 3, 15]
    assert "reward 1 at state 15 unreachable" in small.findings()[0]


def test_a_block_says_what_and_when():
    env, unsafe = lake()
    shield = shield_for(Reachability(env, unsafe), fallback="least_unsafe")
    now = shield.filter(1, 1).details["reachability"]
    assert "probability 0.333" in now and "state 5" in now
    assert "2 steps away" in shield.filter(2, 1).details["reachability"]
    # State 6 lies between two holes. Sideways risks one of them, and up or down both.
    lost = shield.filter(6, 1)
    assert lost.status == sk.Status.FALLBACK and lost.action in (0, 2)


def test_a_predicate_that_protects_nothing_is_refused():
    cliff = gym.make("CliffWalking-v1")
    with pytest.raises(sk.UnsafeSetup, match="matches none.*rewards from -100 to -1"):
        Reachability(cliff, lambda state, action, after, reward: 37 <= after <= 46)
    with pytest.raises(sk.UnsafeSetup, match="no episode can reach"):
        Reachability(lake()[0], lambda state, action, after, reward: state == 5)


def test_an_unsafe_start_is_refused_with_its_least_risk():
    env, unsafe = lake(desc=["HSH", "FFF", "FFG"])  # sideways: a third each to fall, stay, escape
    for max_risk in (0, 0.3):
        with pytest.raises(sk.ConfigError, match=r"from state 1: the least achievable risk is 0.5"):
            Reachability(env, unsafe, max_risk)
    Reachability(env, unsafe, 0.7)


@pytest.mark.parametrize("max_risk", [0, 0.2])
def test_it_keeps_the_plugin_contract_and_pickles(max_risk):
    constraint = Reachability(*lake(), max_risk)
    check_constraint(constraint, Discrete(16), Discrete(4), samples=64)
    used = shield_for(constraint)
    used.filter(0, 0)
    twin = pickle.loads(pickle.dumps(used))
    assert (twin.mask(4) == used.mask(4)).all()
    assert b"FrozenLakeEnv" not in pickle.dumps(used)


def test_the_example():
    bare, sure, stuck, bounded = frozen_lake.main(episodes=20)
    assert bare[0] > 0.8 and sure[0] == 0 and sure[1] > 0.5
    assert stuck == (0, 0) and bounded[1] > 0.55
