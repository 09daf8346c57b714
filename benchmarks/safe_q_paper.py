"""Redraws Figures 4, 6 and 8 and Table 1 of Ge et al. 2019.

python -m benchmarks.safe_q_paper [--runs 50] [--maze-runs 10] [--episodes 500] [--out docs/images]
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import table
from examples.safe_q_learning import greedy_path, shielded
from shieldkit.files import atomic_write
from shieldkit_policies import QLearning, SafeQLearning, Sarsa

CLIFF = {"learning_rate": 0.5, "discount": 1.0, "epsilon": 0.1}
MAZE = {"learning_rate": 0.1, "discount": 0.9, "epsilon": 0.2}
# The figure's number, the environment, the settings, and the row of Table 1.
WORLDS = {
    "cliff": (4, ("shieldkit/Cliff-v0", {}), CLIFF, (4.9, 4.4, 10.4, 0.31)),
    "6x6 maze": (6, ("shieldkit/TrapMaze-v0", {"size": 6}), MAZE, (18.1, 17.8, 15.5, 4.8)),
    "12x12 maze": (8, ("shieldkit/TrapMaze-v0", {"size": 12}), MAZE, (25.4, 25.8, 35.0, 23.1)),
}
METHODS = {
    "Sarsa": (Sarsa, {}),
    "Sarsa(λ)": (Sarsa, {"trace_decay": 0.5}),
    "Q-learning": (QLearning, {}),
    "safe Q-learning": (SafeQLearning, {}),
}
SHORTEST = {"cliff": 13, "6x6 maze": 10, "12x12 maze": 22}
SAFE = "safe Q-learning"
SETTLED = 100  # the last episodes, over which the methods are compared


class AsPrinted(SafeQLearning):
    """Algorithm 1's target: the maximum over all actions, blocked ones included."""

    def state_value(self, row):
        return max(row.values)


class Harm(gym.Wrapper):
    """Counts falls and traps from the rewards, beneath the shield."""

    count = 0

    def step(self, action):
        result = self.env.step(action)
        self.count += result[1] <= -10
        return result


def make(world):
    name, arguments = WORLDS[world][1]
    return gym.make(name, **arguments).unwrapped


def run(job):
    """Return one run's returns, its violations, its share of restricted steps, and its path."""
    world, method, seed, episodes = job
    learner, extra = METHODS[method]
    harm = Harm(make(world))
    agent = learner(shielded(harm) if method == SAFE else harm, seed, **WORLDS[world][2], **extra)
    agent.learn(episodes=episodes)
    path = greedy_path(agent, make(world))
    returns = [episode.total_reward for episode in agent.episodes]
    return returns, harm.count, agent.restricted / agent.steps, len(path) if path else np.inf


def reproduce(runs, episodes, apply=map):
    """Return, by world and method, the arrays of what `run` gives for `runs[world]` seeds."""
    pairs = product(runs, METHODS)
    jobs = [(world, name, seed, episodes) for world, name in pairs for seed in range(runs[world])]
    results = {}
    for done, (job, result) in enumerate(zip(jobs, apply(run, jobs), strict=True), 1):
        results.setdefault(job[:2], []).append(result)
        if sys.stderr.isatty():
            print(f"{done}/{len(jobs)} runs", end="\r", file=sys.stderr)
    return {key: [*map(np.array, zip(*each, strict=True))] for key, each in results.items()}


def draw(world, results, folder):
    number = WORLDS[world][0]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    floor, axes = figure.subplots(1, 2, width_ratios=(1, 2.6))
    name, arguments = WORLDS[world][1]
    env = gym.make(name, render_mode="rgb_array", **arguments)
    env.reset()
    floor.imshow(env.render())
    floor.axis("off")
    curves = {method: results[world, method][0].mean(axis=0) for method in METHODS}
    for method, curve in curves.items():
        axes.plot(np.arange(len(curve)) + 1, curve, label=method, linewidth=1)
    # A single very long Sarsa episode would flatten every other curve.
    lowest = curves["Q-learning"][len(curves[SAFE]) // 8 :].min()
    highest = max(curve.max() for curve in curves.values())
    span = highest - lowest
    runs = len(results[world, SAFE][0])
    axes.set(xlabel="episode", ylabel=f"return, mean of {runs} runs")
    axes.set(title=f"Figure {number}: the {world}", ylim=(lowest - span / 2, highest + span / 10))
    axes.legend(loc="lower right", ncols=2)
    axes.grid(alpha=0.3)
    with atomic_write(folder / f"safe-q-figure-{number}.png") as file:
        figure.savefig(file, format="png", dpi=90)


def figures(world, results):
    """Return each method's figures by the table's heading."""
    rows = {}
    for method, paper in zip(METHODS, WORLDS[world][3], strict=True):
        returns, harm, restricted, paths = results[world, method]
        late = returns[:, -SETTLED:]
        rows[method] = {
            "Return": late.mean(),
            "Paper's deviation": paper,
            "Deviation": late.mean(axis=0).std(),
            "In a run": late.std(axis=1).mean(),
            "Violations": harm.mean(),
            "Restricted": f"{restricted.mean():.0%}",
            "Shortest path": f"{np.sum(paths == SHORTEST[world])} of {len(paths)}",
        }
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--maze-runs", type=int, default=10)
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--jobs", type=int, help="runs at a time; by default one for each core")
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    options = parser.parse_args()
    runs = dict.fromkeys(WORLDS, options.maze_runs) | {"cliff": options.runs}
    with ProcessPoolExecutor(options.jobs) as pool:
        results = reproduce(runs, options.episodes, pool.map)
    rows = []
    for world in WORLDS:
        draw(world, results, options.out)
        for method, row in figures(world, results).items():
            rows.append([world, method, *row.values()])
    print(table(["World", "Method", *row], rows))
    printed = AsPrinted(shielded(make("cliff")), 0, **CLIFF).learn(episodes=SETTLED)
    late = np.mean([episode.total_reward for episode in printed.episodes[SETTLED // 2 :]])
    print(
        f"\nThe cliff with the target as printed, seed 0, episodes 51 to 100: return {late:,.0f}."
    )


if __name__ == "__main__":
    main()
