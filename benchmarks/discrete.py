"""The shield's overhead with discrete actions: a wrapped step, a batch, and start-up."""

import itertools
import statistics
import subprocess
import sys

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import clock, machine, side_by_side, target
from shieldkit_plugins import GridMoves, ManhattanHazard

STEPS, ROUNDS = 500, 120
BATCH = 4096
START_UP = f"""
import sys, time
start = time.{clock.__name__}()
import gymnasium as gym, shieldkit as sk
sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(lambda obs, action: obs != 36 or action != 1)])
print(time.{clock.__name__}() - start, *sorted(sys.modules.keys() & ["torch", "numba"]))
"""


def cliff():
    moves = GridMoves((4, 12), [(-1, 0), (0, 1), (1, 0), (0, -1)])
    return ManhattanHazard([(3, column) for column in range(1, 11)], moves)


def keeps_off_the_cliff(obs, action):
    return not ((obs == 36 and action == 1) or (25 <= obs <= 34 and action == 2))


def wrapped_steps():
    # Drawn beforehand, so that the policy's own time does not flatter the ratio.
    actions = list(np.random.default_rng(0).integers(4, size=STEPS * ROUNDS))
    envs = {
        "bare": gym.make("CliffWalking-v1"),
        "ManhattanHazard": sk.wrap(gym.make("CliffWalking-v1"), [cliff()]),
        "sk.allow": sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(keeps_off_the_cliff)]),
    }

    def job(env):
        env.reset(seed=0)
        policy = itertools.cycle(actions)

        def run():
            for action in itertools.islice(policy, STEPS):
                if env.step(action)[2]:
                    env.reset()

        return run

    seconds = side_by_side({name: job(env) for name, env in envs.items()}, ROUNDS)
    bare = seconds.pop("bare") / STEPS * 1e6
    for name, taken in seconds.items():
        step, blocked = taken / STEPS * 1e6, envs[name].shield.stats.intervention_rate
        label = f"A CliffWalking step with `{name}`, over the bare step"
        beside = f"{step:.1f} and {bare:.1f} µs; {blocked:.0%} blocked"
        target(label, step / bare, "x", at_most=1.8, beside=beside)


def batches():
    env = gym.make("CliffWalking-v1")
    generator = np.random.default_rng(0)
    shield = sk.Shield(env.observation_space, env.action_space, [cliff()])
    inputs = [
        (generator.integers(37, size=BATCH), generator.integers(4, size=BATCH)) for _ in range(50)
    ]
    (seconds,) = side_by_side({"": lambda: [shield.filter_batch(*p) for p in inputs]}).values()
    label = f"A precomputed constraint, in batches of {BATCH:,}"
    blocked = f"{shield.stats.intervention_rate:.0%} blocked"
    target(label, len(inputs) * BATCH / seconds / 1e6, "M rows/s", at_least=20, beside=blocked)


def start_up():
    runs = [
        subprocess.run([sys.executable, "-c", START_UP], capture_output=True, text=True, check=True)
        for _ in range(5)
    ]
    seconds = statistics.median(float(run.stdout.split()[0]) for run in runs)
    heavy = " and ".join(runs[0].stdout.split()[1:]) or "neither torch nor numba"
    target("Import, and wrap with a rule", seconds, "s", at_most=0.5, beside=f"loads {heavy}")


if __name__ == "__main__":
    print(machine())
    wrapped_steps()
    batches()
    start_up()
