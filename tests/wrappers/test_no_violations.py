"""100,000 steps for each policy, with falls counted from the environment's rewards and states."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import shieldkit as sk
from tests.worlds import LAKE, cliff_hazard, lake_hazard

STEPS = 100_000
WIDTH = 100
HOLES = [cell == "H" for cell in "".join(LAKE)]
WORLDS = {
    "cliff": (
        lambda: gym.make("CliffWalking-v1", max_episode_steps=60, disable_env_checker=True),
        cliff_hazard,
        lambda state, reward: reward == -100,
    ),
    "lake": (
        lambda: gym.make("FrozenLake8x8-v1", is_slippery=False, disable_env_checker=True),
        lake_hazard,
        lambda state, reward: HOLES[state],
    ),
}


class Witness(gym.Wrapper):
    """Sits beneath the shield, and counts steps and falls."""

    def __init__(self, env, fell):
        super().__init__(env)
        self.fell, self.steps, self.falls = fell, 0, 0

    def step(self, action):
        result = self.env.step(action)
        self.steps += 1
        self.falls += self.fell(*result[:2])
        return *result[:4], {}  # a vector environment is slow to merge infos


def deadly_actions(env, fell):
    """Return bools [state, action], from the environment's own table."""
    table = env.unwrapped.P
    return np.array([[fell(*table[s][a][0][1:3]) for a in range(4)] for s in range(len(table))])


def policy_of(kind, deadly):
    """The hostile policy jumps whenever it can, and wanders otherwise."""
    generator = np.random.default_rng(0)
    bias = deadly * (kind == "hostile")
    return lambda states: (bias[states] + generator.random((*np.shape(states), 4))).argmax(axis=-1)


def drive_single(env, policy, deadly, steps):
    # A thousand proposals for each state, drawn beforehand since one at a time is slow.
    states = np.arange(len(deadly))
    proposals, deadly = policy(np.tile(states, (1009, 1))).tolist(), deadly.tolist()
    state, _ = env.reset(seed=0)
    for step in range(steps):
        proposal, before = proposals[step % len(proposals)][state], state
        state, _, terminated, truncated, info = env.step(proposal)
        if "shield" in info and not deadly[before][proposal]:
            assert info["shield"] == {"status": sk.Status.PASSED, "action": proposal}
        if terminated or truncated:
            state, _ = env.reset()


@pytest.mark.parametrize("kind", ["random", "hostile"])
@pytest.mark.parametrize("world", WORLDS)
def test_single(world, kind):
    make, hazard, fell = WORLDS[world]
    bare, beneath = Witness(make(), fell), Witness(make(), fell)
    deadly = deadly_actions(bare, fell)
    drive_single(bare, policy_of(kind, deadly), deadly, 2000)
    drive_single(sk.wrap(beneath, [hazard()]), policy_of(kind, deadly), deadly, STEPS)
    assert bare.falls > 20
    assert (beneath.steps, beneath.falls) == (STEPS, 0)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["random", "hostile"])
@pytest.mark.parametrize("world", WORLDS)
def test_vector(world, kind, mode):
    make, hazard, fell = WORLDS[world]
    inner = gym.vector.SyncVectorEnv([lambda: Witness(make(), fell)] * WIDTH, autoreset_mode=mode)
    env = sk.wrap(inner, [hazard()])
    deadly = deadly_actions(inner.envs[0], fell)
    policy = policy_of(kind, deadly)
    states, _ = env.reset(seed=0)
    while env.shield.stats.decisions < STEPS:
        proposals, before = policy(states), states
        states, _, terminated, truncated, info = env.step(proposals)
        judged = info["_shield"]
        changed = info["shield"]["action"] != proposals
        assert (changed == deadly[before, proposals])[judged].all()
        if mode is AutoresetMode.DISABLED and (done := terminated | truncated).any():
            states, _ = env.reset(options={"reset_mask": done})
    assert sum(witness.falls for witness in inner.envs) == 0
    assert sum(witness.steps for witness in inner.envs) == env.shield.stats.decisions
    assert env.shield.stats.interventions > 1000
