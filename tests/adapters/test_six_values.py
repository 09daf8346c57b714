import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import shieldkit as sk
from shieldkit_adapters import six_values
from tests.adapters.tasks import Levers, hot_lever


class CostlyLevers(Levers):
    """The hot lever costs 2, and the jammed one, which no rule covers, costs 0.5."""

    def step(self, action):
        cost = [2.0, 0.0, 0.5, 0.0][(action - self.state) % 4]
        state, reward, *rest = super().step(action)
        return state, reward, cost, *rest


class CostlyVector(gym.vector.VectorWrapper):
    def step(self, actions):
        costs = np.array([0.5 * ((a - e.state) % 4 == 2) for a, e in zip(actions, self.env.envs)])  # noqa: B905
        states, rewards, *rest = self.env.step(actions)
        return states, rewards, costs, *rest


def test_the_cost_survives_and_is_the_violation_signal():
    env = six_values.wrap(CostlyLevers(), [hot_lever()], violation=six_values.costly, penalty=1)
    state, _ = env.reset(seed=0)
    total = 0.0
    for _ in range(50):
        assert not env.action_masks()[state]
        state, reward, cost, terminated, _, info = env.step(state)
        assert cost == info["cost"] and info["shield"]["violation"] == (cost > 0) and reward <= 0
        total += cost
        state = env.reset()[0] if terminated else state
    assert env.unwrapped.harm == 0
    assert env.shield.stats.violations == env.unwrapped.jams == total / 0.5 > 0
    values = np.roll([9, 5, 0, 0], state)
    assert env.step(state, values=values)[5]["shield"]["action"] == (state + 1) % 4


class FinalInfoByRow(gym.vector.VectorWrapper):
    """Keeps the last infos in an array of dicts, as Gymnasium did before 1.0."""

    def step(self, actions):
        *rest, infos = self.env.step(actions)
        if "final_info" in infos:
            infos["final_info"] = np.array([{} if end else None for end in infos["_final_info"]])
        return *rest, infos


@pytest.mark.parametrize("infos", [gym.vector.VectorWrapper, FinalInfoByRow])
def test_an_episodes_last_cost_counts_in_a_vector(infos):
    vector = SyncVectorEnv([Levers] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    envs = six_values.wrap(infos(CostlyVector(vector)), [hot_lever()], violation=six_values.costly)
    states, _ = envs.reset(seed=0)
    for _ in range(20):
        states, _, costs, _, _, infos = envs.step(states)
        assert (infos["shield"]["violation"] == (costs > 0)).all()
    assert envs.shield.stats.violations == sum(vector.get_attr("jams")) > 0
    assert sum(vector.get_attr("harm")) == 0


def test_an_unknown_cost_is_a_violation_and_five_values_are_refused():
    assert six_values.costly(sk.Step(*[None] * 6, {"cost": np.nan}))
    with pytest.raises(sk.ComponentError, match="six_values.wrap"):
        six_values.costly(sk.Step(*[None] * 6, {}))
    env = six_values.wrap(Levers(), [hot_lever()])
    env.reset(seed=0)
    with pytest.raises(sk.InvalidInput, match="5 values.*use sk.wrap"):
        env.step(0)
