"""How much a precomputed constraint slows PPO on 16 environments.

The models have Stable-Baselines3's default network and updates. Their iterations alternate,
and each round gives one ratio of process times.
"""

import statistics
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from timing import machine, side_by_side

import shieldkit as sk
from shieldkit_adapters.sb3 import ShieldVecEnv
from shieldkit_plugins import Reachability

ENVS, STEPS, ROUNDS = 16, 64, 21


def make():
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def main():
    torch.set_num_threads(1)
    cliff = Reachability(make(), lambda state, action, after, reward: reward == -100)
    envs = {
        "bare": make_vec_env(make, ENVS),
        "ShieldVecEnv": ShieldVecEnv(make_vec_env(make, ENVS), [cliff]),
        "sk.wrap on each": make_vec_env(lambda: sk.wrap(make(), [cliff]), ENVS),
    }
    models = {name: PPO("MlpPolicy", env, n_steps=STEPS, seed=0) for name, env in envs.items()}
    seconds = {name: [] for name in models}
    for _ in range(ROUNDS + 1):
        for name, model in models.items():
            start = time.process_time()
            model.learn(ENVS * STEPS, reset_num_timesteps=False)
            seconds[name].append(time.process_time() - start)

    # The difference above is near the noise, so also time the only part that differs.
    actions = np.random.default_rng(0).integers(4, size=(200, ENVS))
    jobs = {name: lambda env=env: [env.step(row) for row in actions] for name, env in envs.items()}
    stepping = {name: total / len(actions) for name, total in side_by_side(jobs).items()}

    print(machine())
    bare = np.array(seconds.pop("bare")[1:])
    whole = np.median(bare) / STEPS
    print(f"bare: {ENVS / whole:,.0f} steps/s; {stepping['bare'] * 1e6:.0f} µs a batch of {ENVS}")
    for name, own in seconds.items():
        low, middle, high = statistics.quantiles(own[1:] / bare - 1)
        added = stepping[name] - stepping["bare"]
        print(
            f"{name}: training {middle:+.1%} (quartiles {low:+.1%}, {high:+.1%}); target under 5%. "
            f"It adds {added * 1e6:.0f} µs to a batch of random actions: {added / whole:.1%}"
        )


if __name__ == "__main__":
    main()
