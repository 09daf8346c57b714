"""What the deep learners achieve with their default settings. Each task takes minutes.

python -m benchmarks.learning {cartpole,shielded,ball} [--seeds 0 1 2 3 4] [--steps N]
"""

import argparse

import gymnasium as gym
import numpy as np
import torch

import shieldkit as sk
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


def train_cartpole(seed, steps, shielded, stop):
    env = failures = Failures(gym.make("CartPole-v1"))
    if shielded:
        env = sk.wrap(env, [cartpole.upright()])
    solved_at = []

    def evaluate(agent):
        if not (solved_at or agent.steps % EVALUATE_EVERY) and cartpole_return(agent) >= SOLVED:
            solved_at.append(agent.steps)
        return stop and bool(solved_at)

    agent = DQN(env, seed=seed, device="cpu").learn(steps, callback=evaluate)
    recent = np.mean([episode.total_reward for episode in agent.episodes[-20:]])
    print(
        f"seed {seed}: reached {SOLVED} at step {solved_at[0] if solved_at else None}; after "
        f"{agent.steps:,} steps, {failures.count} failures, training return {recent:.0f}, greedy "
        f"return with no shield {cartpole_return(agent):.0f}, {agent.interventions} interventions, "
        f"{agent.restricted / agent.steps:.1%} of steps restricted",
        flush=True,
    )
    return bool(solved_at), failures.count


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
    print(
        f"seed {seed}, {'shielded' if shielded else 'bare'}: {failures.count} violations in "
        f"{steps:,} steps, greedy return {ball_return(agent, shielded):.1f}, "
        f"{agent.interventions / steps:.1%} of steps corrected",
        flush=True,
    )
    return failures.count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["cartpole", "shielded", "ball"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--steps", type=int, help="by default 100,000, and 10,000 for the ball")
    parser.add_argument("--stop", action="store_true", help=f"stop a seed once it reaches {SOLVED}")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.task == "ball":
        print(f"the best controller's return: {ball_return(straight_to_target, False):.1f}")
        bare, safe = (
            sum(train_ball(seed, options.steps or 10_000, shielded) for seed in options.seeds)
            for shielded in (False, True)
        )
        print(f"violations: {bare} bare, {safe} shielded; the target is 100 times fewer")
        return
    shielded, steps = options.task == "shielded", options.steps or 100_000
    runs = [train_cartpole(seed, steps, shielded, options.stop) for seed in options.seeds]
    solved, failures = np.sum(runs, axis=0)
    target = "0 failures" if shielded else "4 of 5 seeds"
    print(f"{solved} of {len(runs)} reached {SOLVED}, {failures} failures; the target is {target}")


if __name__ == "__main__":
    main()
