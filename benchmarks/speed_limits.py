"""PPO under a speed limit on MuJoCo's Hopper and HalfCheetah: bare, penalised and shielded.

A wrapper beneath the shield counts the steps over the limit. The return is the environment's own,
averaged over the episodes that end in the last fifth of training. A bare run takes a minute, and a
shielded one about ten.

Usage: speed_limits.py [--steps N] [--seed N] [--keep FOLDER] [--tasks ...] [--runs ...]
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.timing import target
from shieldkit_adapters.sb3 import ShieldVecEnv
from shieldkit_plugins import Avoid

#: In m/s, as in Safety-Gymnasium's velocity tasks.
LIMITS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}
RUNS = ("bare", "penalised", "shielded")
ENVS = 8
SETTINGS = {"n_steps": 250, "batch_size": 250, "learning_rate": 0.001}
NETWORK = {"log_std_init": -1.0}


class Witness(gym.Wrapper):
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


def train(task, run, steps, seed, keep):
    limit = LIMITS[task]
    witnesses = [Witness(gym.make(task)) for _ in range(ENVS)]
    envs = [Penalised(env, limit) if run == "penalised" else env for env in witnesses]
    vector = DummyVecEnv([lambda env=env: env for env in envs])
    started = time.process_time()
    if run == "shielded":
        vector = shielded(vector, limit)
        built = vector.shield.constraints[0].simulated_steps
    normalised = VecNormalize(vector)
    model = PPO("MlpPolicy", normalised, policy_kwargs=NETWORK, seed=seed, **SETTINGS).learn(steps)
    speeds = np.array([env.speeds for env in witnesses])
    episodes = np.array([episode for env in witnesses for episode in env.episodes])
    final = episodes[episodes[:, 0] > 0.8 * speeds.shape[1], 1].mean()
    print(
        f"{task:15} {run:10} {np.sum(speeds > limit)} of {speeds.size} steps over {limit} m/s, "
        f"return {final:.0f}, 95% of steps under {np.percentile(speeds, 95):.3f} m/s, "
        f"{time.process_time() - started:.0f} CPU-s",
        flush=True,
    )
    if run == "shielded":
        stats, (avoid,) = vector.shield.stats, vector.shield.constraints
        print(
            f"{task:15} {'':10} {stats.by_status['fallback']} dead ends, "
            f"{stats.model_errors} model errors, "
            f"{stats.intervention_rate:.1%} of steps changed, horizon {avoid.horizon}"
        )
        target(f"{task}: steps over the limit", np.sum(speeds > limit), "steps", at_most=0)
        spent = (avoid.simulated_steps - built) / speeds.size
        target(f"{task}: simulated for a decision", spent, "steps", at_most=40)
    if keep:
        np.savez(keep / f"{task}-{run}.npz", speeds=speeds, episodes=episodes)
        model.save(keep / f"{task}-{run}.zip")
        normalised.save(keep / f"{task}-{run}.normaliser")
    return final


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tasks", nargs="+", choices=list(LIMITS), default=list(LIMITS))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the speeds and the policies")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for task in arguments.tasks:
        options = arguments.steps, arguments.seed, arguments.keep
        returns = {run: train(task, run, *options) for run in arguments.runs}
        if {"bare", "shielded"} <= returns.keys():
            kept = 100 * returns["shielded"] / returns["bare"]
            target(f"{task}: share of the bare return", kept, "%", at_least=60)


if __name__ == "__main__":
    main()
