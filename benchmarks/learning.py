"""What the deep learners achieve with their default settings. Each task takes minutes.

python -m benchmarks.learning {cartpole,shielded,ball} [--seeds 0 1 2] [--steps N] [--jobs N]
"""

import argparse
import multiprocessing
import operator
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import shieldkit as sk
from benchmarks.tables import table
from examples import cartpole
from shieldkit.envs.ball import DT, WALL
from shieldkit.rollout import Returns, rollout
from shieldkit_plugins import Halfspaces
from shieldkit_policies import DQN, ContinuousQLearning, SafeQLearning

SOLVED = 475
EVALUATE_EVERY = 2_500
EVALUATION_SEED = 10**6


class Failures(gym.Wrapper):
    """Counts terminations beneath the shield. In both tasks, only a failure terminates."""

    count = 0

    def step(self, action):
        result = self.env.step(action)
        self.count += bool(result[2])
        return result


def cartpole_return(agent, episodes=100):
    """Return the greedy agent's mean return with no shield, over fresh episodes."""
    envs = gym.make_vec("CartPole-v1", episodes)
    observations, _ = envs.reset(seed=EVALUATION_SEED + agent.steps)
    alive, total = np.ones(episodes, bool), 0
    while alive.any():
        observations, _, terminated, truncated, _ = envs.step(agent.act(observations))
        total += alive.sum()
        alive &= ~(terminated | truncated)
    return total / episodes


def train_cartpole(seed, steps):
    """Train with no shield, until the greedy agent has solved the task."""
    failures, scores = Failures(gym.make("CartPole-v1")), [0.0]

    def solved(agent):
        if not agent.steps % EVALUATE_EVERY or agent.steps == steps:
            scores.append(cartpole_return(agent))
        return scores[-1] >= SOLVED

    agent = DQN(failures, seed=seed, device="cpu").learn(steps, callback=solved)
    missed = f"Not in {steps:,}; ends at {scores[-1]:.0f}"
    return [seed, agent.steps if scores[-1] >= SOLVED else missed, failures.count]


def train_shielded(seed, steps):
    failures = Failures(gym.make("CartPole-v1"))
    agent = DQN(sk.wrap(failures, [cartpole.upright()]), seed=seed, device="cpu").learn(steps)
    recent = np.mean([episode.total_reward for episode in agent.episodes[-20:]])
    restricted = f"{agent.restricted / agent.steps:.0%}"
    return [seed, failures.count, f"{recent:.0f}", restricted, f"{cartpole_return(agent):.0f}"]


def walls(observations):
    """The next position, `position + DT * action`, stays just inside the box."""
    position = observations[:, :2].astype(np.float64)
    normals = DT * np.vstack([np.eye(2), -np.eye(2)])
    return normals, WALL - 1e-6 - np.hstack([position, -position])


def straight_to_target(observation):
    """The best controller there is, as the measure of a solved task."""
    return np.clip((observation[2:] - observation[:2]) / DT, -1, 1)


def ball_return(controller, shielded, steps=4_000):
    env, returns = gym.make("shieldkit/Ball-v0"), Returns()
    env = sk.wrap(env, [Halfspaces(walls)]) if shielded else env
    for step in rollout(env, controller, steps, EVALUATION_SEED):
        returns.add(step)
    return returns.as_dict()["mean_return"]


def train_ball(seed, steps, shielded):
    failures = Failures(gym.make("shieldkit/Ball-v0"))
    if shielded:
        agent = SafeQLearning(sk.wrap(failures, [Halfspaces(walls)]), seed, "cpu")
    else:
        agent = ContinuousQLearning(failures, seed, "cpu")
    agent.learn(steps)
    return failures.count, ball_return(agent, shielded), 100 * agent.interventions / steps


def in_parallel(jobs, processes):
    """Return the result of each job, a function of no arguments. Each has one torch thread."""
    torch.set_num_threads(1)
    fresh = multiprocessing.get_context("spawn")
    results = []
    with ProcessPoolExecutor(processes, fresh, torch.set_num_threads, (1,)) as pool:
        for result in (pool.map if processes > 1 else map)(operator.call, jobs):
            results.append(result)
            print(f"{len(results)} of {len(jobs)}: {result}", file=sys.stderr)
    return results


def bare_table(seeds, steps, processes):
    jobs = [partial(train_cartpole, seed, steps or 100_000) for seed in seeds or range(10)]
    head = ["Seed", f"Steps to a mean return of {SOLVED}", "Falls until then"]
    return table(head, in_parallel(jobs, processes))


def shielded_table(seeds, steps, processes):
    jobs = [partial(train_shielded, seed, steps or 10_000) for seed in seeds or range(3)]
    head = ["Seed", "Falls", "Training return", "Steps restricted", "Return with the shield off"]
    return table(head, in_parallel(jobs, processes))


def ball_table(seeds, steps, processes):
    seeds, rows = seeds or range(5), []
    jobs = [partial(train_ball, s, steps or 10_000, on) for on in (True, False) for s in seeds]
    results = np.reshape(in_parallel(jobs, processes), (2, len(seeds), 3)).transpose(0, 2, 1)
    for name, (harm, returns, corrected) in zip(
        ("Under `Halfspaces`", "With no shield"), results, strict=True
    ):
        share = f"{corrected.min():.0f} to {corrected.max():.0f}%" if corrected.any() else ""
        rows.append([name, int(harm.sum()), f"{returns.min():.1f} to {returns.max():.1f}", share])
    rows.append(
        ["Straight for the target", "", f"{ball_return(straight_to_target, False):.1f}", ""]
    )
    return table(["Controller", "Violations in all", "Greedy return", "Steps corrected"], rows)


def main():
    tasks = {"cartpole": bare_table, "shielded": shielded_table, "ball": ball_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--steps", type=int, help="by default 100,000 for cartpole, else 10,000")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    options = parser.parse_args()
    print(tasks[options.task](options.seeds, options.steps, options.jobs))


if __name__ == "__main__":
    main()
