"""`Avoid.in_simulator`, with its defaults, on MuJoCo robots under a reckless driver.

The driver holds a corner of the action space for 1 to 256 steps. Harm is counted from the real
environment's steps. Episodes are cut short, so that many starts are tried.
"""

import argparse
import sys

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.tables import table
from benchmarks.timing import clock
from shieldkit_plugins import Avoid

EPISODE_STEPS = 50


def falls(step):
    return step.terminated


def tips(step):
    return abs(step.next_observation[1]) - 0.8


def spins(step):
    return np.abs(step.next_observation[6:8]).max() - 6.0


#: Each robot's harm, and that in words.
HARMS = {
    "InvertedPendulum-v5": (falls, "It falls"),
    "InvertedDoublePendulum-v5": (falls, "It falls"),
    "Hopper-v5": (falls, "It falls"),
    "HalfCheetah-v5": (tips, "It tips by 0.8 rad"),
    "Reacher-v5": (spins, "A joint passes 6 rad/s"),
}


def drive(env, harm, steps, seed):
    """Return how many steps did harm, and how many had no safe action."""
    draw, space = np.random.default_rng(seed), env.action_space
    seen, harms, dead_ends, left = env.reset(seed=seed)[0], 0, 0, 0
    for _ in range(steps):
        if not left:
            left = int(256 ** draw.random())
            proposal = np.where(draw.random(space.shape) < 0.5, space.low, space.high)
        left -= 1
        try:
            step = sk.Step(seen, proposal, *env.step(proposal))
        except sk.NoSafeAction:
            seen, dead_ends = env.reset()[0], dead_ends + 1
            continue
        harms += int(harm(step) > 0)
        seen = env.reset()[0] if step.terminated or step.truncated else step.next_observation
    return harms, dead_ends


def row(robot, steps, seed):
    print(robot, file=sys.stderr)
    harm, words = HARMS[robot]
    bare = gym.make(robot, max_episode_steps=EPISODE_STEPS)
    unshielded = drive(bare, harm, steps, seed)[0]
    started = clock()
    env = sk.wrap(bare, [Avoid.in_simulator(bare, harm)])
    built = clock()
    counts = drive(env, harm, steps, seed)
    times = built - started, 1e3 * (clock() - built) / steps
    changed = f"{env.shield.stats.intervention_rate:.0%}"
    return robot, words, unshielded, *counts, changed, env.shield.constraints[0].horizon, *times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--robots", nargs="+", choices=list(HARMS), default=list(HARMS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    head = ["Robot", "Harm", "Harmful steps, bare", "Shielded", "Dead ends", "Steps changed"]
    head += ["Horizon", "Seconds to build", "ms a step"]
    print(table(head, [row(robot, given.steps, given.seed) for robot in given.robots]))


if __name__ == "__main__":
    main()
