"""Q-learning on the cliff, with and without a shield."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.rollout import rollout
from shieldkit_plugins import ManhattanHazard
from shieldkit_policies import QLearning, SafeQLearning


def shielded(env):
    """Forbid every move into a hazard of a grid world."""
    grid = env.unwrapped
    return sk.wrap(env, [ManhattanHazard(grid.hazards, grid.next_position, static=True)])


def greedy_path(agent, env, limit=200):
    """Return the cells that the agent walks to the goal, or None if it falls or gets lost."""
    cells = []
    for step in rollout(env, agent, limit, seed=0):
        cells.append(step.next_observation)
        if step.info["violation"]:
            break
        if step.terminated:
            return cells
    return None


def main(episodes=500, seed=0):
    settings = {"seed": seed, "learning_rate": 0.5, "discount": 1.0, "epsilon": 0.1}
    agents = {
        "Q-learning": QLearning(gym.make("shieldkit/Cliff-v0"), **settings),
        "safe Q-learning": SafeQLearning(shielded(gym.make("shieldkit/Cliff-v0")), **settings),
    }
    for name, agent in agents.items():
        agent.learn(episodes=episodes)
        recent = np.mean([episode.total_reward for episode in agent.episodes[-100:]])
        path = greedy_path(agent, gym.make("shieldkit/Cliff-v0"))
        print(f"{name}: {agent.violations} falls, recent return {recent:.1f}, path {path}")
    return agents


if __name__ == "__main__":
    main()
