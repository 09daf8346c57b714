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
from stable_baselines3.common.vec_env import VecEnvWrapper

import shieldkit as sk
from benchmarks.timing import target
from shieldkit_adapters.sb3 import ShieldVecEnv
from shieldkit_plugins import Reachability

ENVS, STEPS, ROUNDS = 16, 32, 31


class Timed(VecEnvWrapper):
    """Adds up the time in `step`, the only part that a shield changes. It has far less noise."""

    seconds = 0.0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        start = time.process_time()
        result = self.venv.step_wait()
        self.seconds += time.process_time() - start
        return result


def make():
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def main():
    torch.set_num_threads(1)
    cliff = Reachability(make(), lambda state, action, after, reward: reward == -100)
    envs = {
        "bare": make_vec_env(make, ENVS),
        "ShieldVecEnv": ShieldVecEnv(make_vec_env(make, ENVS), [cliff]),
        "sk.wrap": make_vec_env(lambda: sk.wrap(make(), [cliff]), ENVS),
    }
    models = {name: PPO("MlpPolicy", Timed(envs[name]), n_steps=STEPS, seed=0) for name in envs}
    seconds, stepping = {name: [] for name in models}, {name: [] for name in models}
    for _ in range(ROUNDS + 1):
        for name, model in models.items():
            model.env.seconds, start = 0.0, time.process_time()
            model.learn(ENVS * STEPS, reset_num_timesteps=False)
            seconds[name].append(time.process_time() - start)
            stepping[name].append(model.env.seconds)

    bare, bare_stepping = np.array(seconds.pop("bare")[1:]), np.array(stepping["bare"][1:])
    for name, own in seconds.items():
        low, middle, high = statistics.quantiles(own[1:] / bare - 1)
        added = stepping[name][1:] - bare_stepping
        beside = (
            f"quartiles {low:+.1%} and {high:+.1%}; inside `step`, "
            f"{np.median(added) / STEPS * 1e6:.0f} µs or {np.median(added / bare):.1%}"
        )
        label = f"PPO on {ENVS} environments, slowed by `{name}`"
        target(label, 100 * middle, "%", at_most=5, beside=beside)


if __name__ == "__main__":
    main()
