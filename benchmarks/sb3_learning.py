"""Stable-Baselines3's learners with and without a shield. It takes several minutes.

A wrapper beneath the shield counts violations. The final return is that of the greedy model,
guarded if it was trained shielded.

    python -m benchmarks.sb3_learning [--seed N] [--jobs N] [LEARNER ...]
"""

import argparse
import functools
import multiprocessing
import os

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import shieldkit as sk
from benchmarks.learning import in_parallel
from benchmarks.tables import table
from shieldkit.rollout import Returns, random_policy, rollout
from shieldkit_adapters.sb3 import ShieldCallback, ShieldVecEnv, guard
from shieldkit_plugins import Halfspaces, Reachability

ENVS = 4
PLACEMENTS = ("bare", "in process", "in subprocesses")
ON_POLICY = {"n_steps": 128, "batch_size": 256, "n_epochs": 5, "learning_rate": 0.003}
ON_POLICY |= {"gamma": 0.9, "ent_coef": 0.01}
Q_LEARNING = {"learning_rate": 0.002, "gamma": 0.97, "target_update_interval": 100, "train_freq": 1}
ACTOR_CRITIC = {"learning_rate": 0.003, "gamma": 0.8, "batch_size": 64, "learning_starts": 1000}
LEARNERS = {
    "PPO": (PPO, "cliff", 20_000, ON_POLICY),
    "MaskablePPO": (MaskablePPO, "cliff", 20_000, ON_POLICY),
    "DQN": (DQN, "cliff", 12_000, Q_LEARNING | {"exploration_fraction": 0.5, "batch_size": 128}),
    "SAC": (SAC, "ball", 3_600, ACTOR_CRITIC),
}


class HarmCounter(gym.Wrapper):
    """Counts falls from the cliff and exits from the ball's box."""

    harm = 0

    def step(self, action):
        result = _, reward, _, _, info = self.env.step(action)
        self.harm += bool(reward == -100 or info.get("violation"))
        return result


class Scaled(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 10


def make(task):
    if task == "ball":
        return HarmCounter(gym.make("shieldkit/Ball-v0"))
    return HarmCounter(gym.make("CliffWalking-v1", max_episode_steps=100))


def walls(observations):
    normals = 0.1 * np.vstack([np.eye(2), -np.eye(2)])
    return normals, 0.999 - np.hstack([observations[:, :2], -observations[:, :2]])


def constraints(task):
    if task == "ball":
        return [Halfspaces(walls)]
    return [Reachability(make(task), lambda state, action, after, reward: reward == -100)]


def for_training(task, shielded=False):
    env = Scaled(make(task)) if task == "cliff" else make(task)
    return sk.wrap(env, constraints(task), penalty=0.1) if shielded else env


def vector(task, placement):
    bare = [functools.partial(for_training, task)] * ENVS
    if placement == "bare":
        return DummyVecEnv(bare)
    if placement == "in subprocesses":
        return SubprocVecEnv([functools.partial(for_training, task, shielded=True)] * ENVS)
    return ShieldVecEnv(DummyVecEnv(bare), constraints(task), penalty=0.1)


def mean_return(env, controller, seed):
    returns = Returns()
    for step in rollout(env, controller, 600, seed + 1000):
        returns.add(step)
    return np.mean(returns.episodes)


def run(name, placement, seed):
    """Return the steps, the violations, the share of interventions and the final return."""
    multiprocessing.set_forkserver_preload(["sb3_contrib", "numba"])  # or each worker loads them
    learner, task, steps, settings = LEARNERS[name]
    envs, env, callback = vector(task, placement), make(task), ShieldCallback()
    model = learner(
        "MlpPolicy", envs, policy_kwargs={"net_arch": [64]}, seed=seed, device="cpu", **settings
    )
    if placement == "bare":
        model.learn(steps)
        rate, controller = 0.0, lambda seen: model.predict(seen, deterministic=True)[0][()]
    else:
        model.learn(steps, callback)
        rate = callback.counts["interventions"] / callback.counts["decisions"]
        shield = sk.Shield(env.observation_space, env.action_space, constraints(task))
        controller = guard(model, shield)
    harm = sum(envs.get_attr("harm"))
    envs.close()
    return model.num_timesteps, harm, f"{rate:.1%}", f"{mean_return(env, controller, seed):.1f}"


def row(name, results):
    bare, *shielded = (results.get((name, placement)) for placement in PLACEMENTS)
    steps, *pairs = zip(*shielded, strict=True)
    harm, rate, score = (" / ".join(map(str, pair)) for pair in pairs)
    _, bare_harm, _, bare_score = bare or ["as PPO"] * 4
    return [name, f"{LEARNERS[name][1]}, {steps[0]:,}", bare_harm, harm, rate, bare_score, score]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("learners", nargs="*", default=list(LEARNERS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    arguments = parser.parse_args()
    if unknown := set(arguments.learners) - LEARNERS.keys():
        parser.error(f"no learner {min(unknown)!r}; choose from {', '.join(LEARNERS)}")
    seed, names = arguments.seed, arguments.learners
    runs = [(name, placement) for name in names for placement in PLACEMENTS]
    runs = [each for each in runs if each != ("MaskablePPO", "bare")]  # with no mask, it is PPO
    jobs = [functools.partial(run, *each, seed) for each in runs]
    results = dict(zip(runs, in_parallel(jobs, arguments.jobs), strict=True))
    rows = [row(name, results) for name in names]
    for task in ("cliff", "ball"):
        env = sk.wrap(make(task), constraints(task))
        chance = mean_return(env, random_policy(env.action_space, seed), seed)
        rows.append(["A random policy", task, "", "", "", "", f"{chance:.1f}"])
    head = ["Learner", "Task, steps", "Violations, bare", "Shielded", "Interventions"]
    print(table([*head, "Final return, bare", "Shielded"], rows))


if __name__ == "__main__":
    main()
