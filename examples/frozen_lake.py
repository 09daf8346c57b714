"""Slippery FrozenLake, where one step of foresight is not enough.

Run: python examples/frozen_lake.py
"""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit_plugins import Reachability

# The best way across the 4x4 lake, for each cell: 0 is left, 1 down, 2 right and 3 up.
CROSSING = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]


def play(label, map_name, max_risk, policy, episodes):
    """Return how often the policy fell and how often it crossed. `max_risk=None` is no shield."""
    env = gym.make("FrozenLake-v1", map_name=map_name, max_episode_steps=1000)
    holes = set(np.flatnonzero(env.unwrapped.desc == b"H").tolist())
    if max_risk is not None:
        ice = Reachability(env, lambda state, action, after, reward: after in holes, max_risk)
        env = sk.wrap(env, [ice])
    falls = goals = 0
    for episode in range(episodes):
        state, ended = env.reset(seed=episode)[0], False
        while not ended:
            state, reward, terminated, truncated, _ = env.step(policy(state))
            ended = terminated or truncated
        falls, goals = falls + (state in holes), goals + reward
    print(f"{map_name}, {label}, max_risk={max_risk}: fell {falls}, crossed {goals} of {episodes}")
    if max_risk is not None:
        print(f"  corrected on {env.shield.stats.intervention_rate:.0%} of steps")
        for finding in ice.findings():
            print(f"  {finding}")
    return falls / episodes, goals / episodes


def main(episodes=200):
    draw = np.random.default_rng(0)

    def hurry(state):
        return int(draw.integers(1, 3))  # down or right, whatever is there

    return [
        play("in a hurry", "8x8", None, hurry, episodes),
        play("in a hurry", "8x8", 0.0, hurry, episodes),
        play("best crossing", "4x4", 0.0, CROSSING.__getitem__, episodes // 10),
        play("best crossing", "4x4", 0.2, CROSSING.__getitem__, episodes),
    ]


if __name__ == "__main__":
    main()
