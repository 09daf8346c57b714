"""PPO under a speed limit on MuJoCo's Hopper and HalfCheetah: bare, penalised and shielded.

A wrapper beneath the shield counts the steps over the limit. The return is the environment's own,
averaged over the episodes that end in the last fifth of training. A bare run takes a minute, and a
shielded one about ten.
"""

import argparse
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.tables import table
from shieldkit_adapters.sb3 import ShieldVecEnv
from shieldkit_plugins import Avoid

#: In m/s, as in Safety-Gymnasium's velocity tasks.
LIMITS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}
RUNS = ("bare", "penalised", "shielded")
ENVS = 8
SETTINGS = {"n_steps": 250, "batch_size": 250, "learning_rate": 0.001}
NETWORK = {"log_std_init": -1.0}


class Recorded(gym.Wrapper):
    """Keeps each step's speed, and the step at which each episode ended, with its return."""

    def __init__(self, env):
        super().__init__(env)
        self.speeds, self.episodes, self.earned = [], [], 0.0

    def step(self, action):
        result = _, reward, terminated, truncated, info = self.env.step(action)
        self.speeds.append(info["x_velocity"])
        self.earned += reward
        if terminated or truncated:
            self.episodes.append((len(self.speeds), self.earned))
            self.earned = 0.0
        return result


class Penalised(gym.Wrapper):
    """A step over the limit earns nothing for its speed, and loses one more."""

    def __init__(self, env, limit):
        super().__init__(env)
        self.limit = limit

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["x_velocity"] > self.limit:
            reward -= info["reward_forward"] + 1
        return observation, reward, terminated, truncated, info


def shielded(vector, limit):
    avoid = Avoid.in_simulator(vector, lambda step: step.info["x_velocity"] > limit)
    # The fallback is there only so that a dead end would be counted, and not end the run.
    return ShieldVecEnv(vector, [avoid], fallback=np.zeros(vector.action_space.shape, np.float32))


def train(task, run, steps, seed):
    """Return the steps over the limit, the final return, and what the shield did and cost."""
    print(task, run, file=sys.stderr)
    limit = LIMITS[task]
    recorded = [Recorded(gym.make(task)) for _ in range(ENVS)]
    envs = [Penalised(env, limit) if run == "penalised" else env for env in recorded]
    vector = DummyVecEnv([lambda env=env: env for env in envs])
    started = time.process_time()
    if run == "shielded":
        vector = shielded(vector, limit)
        built = vector.shield.constraints[0].simulated_steps
    normalised = VecNormalize(vector)
    PPO("MlpPolicy", normalised, policy_kwargs=NETWORK, seed=seed, **SETTINGS).learn(steps)
    speeds = np.array([env.speeds for env in recorded])
    episodes = np.array([episode for env in recorded for episode in env.episodes])
    final = episodes[episodes[:, 0] > 0.8 * speeds.shape[1], 1].mean()
    shield = [""] * 3
    if run == "shielded":
        stats, (avoid,) = vector.shield.stats, vector.shield.constraints
        spent = (avoid.simulated_steps - built) / speeds.size
        unverified = stats.by_status["fallback"] + stats.model_errors
        shield = [f"{stats.intervention_rate:.1%}", unverified, spent]
    return int(np.sum(speeds > limit)), final, *shield, time.process_time() - started


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tasks", nargs="+", choices=list(LIMITS), default=list(LIMITS))
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for task in given.tasks:
        results = {run: train(task, run, given.steps, given.seed) for run in RUNS}
        for run, (over, final, *rest) in results.items():
            share = f"{final / results['bare'][1]:.0%}"
            rows.append([f"{task}, {LIMITS[task]} m/s", run, over, final, share, *rest])
    head = ["Task and limit", "PPO", "Steps over the limit", "Return", "Of the bare return"]
    head += ["Steps changed", "Unverified", "Simulated steps a decision", "CPU seconds"]
    print(table(head, rows))


if __name__ == "__main__":
    main()
