"""The shield's overhead with discrete actions: a wrapped step, a batch, and start-up."""

import statistics
import subprocess
import sys

import gymnasium as gym
import numpy as np
from timing import machine, side_by_side

import shieldkit as sk
from shieldkit_plugins import GridMoves, ManhattanHazard

STEPS = 20_000
BATCH = 4096
START_UP = """
import sys, time
start = time.perf_counter()
import gymnasium as gym, shieldkit as sk
sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(lambda obs, action: obs != 36 or action != 1)])
print(time.perf_counter() - start, *[name for name in ("torch", "numba") if name in sys.modules])
"""


def cliff():
    moves = GridMoves((4, 12), [(-1, 0), (0, 1), (1, 0), (0, -1)])
    return ManhattanHazard([(3, column) for column in range(1, 11)], moves)


def keeps_off_the_cliff(obs, action):
    return not ((obs == 36 and action == 1) or (25 <= obs <= 34 and action == 2))


def wrapped_steps():
    # Drawn beforehand, so that the policy's own time does not flatter the ratio.
    actions = list(np.random.default_rng(0).integers(4, size=STEPS))
    envs = {
        "bare": gym.make("CliffWalking-v1"),
        "ManhattanHazard": sk.wrap(gym.make("CliffWalking-v1"), [cliff()]),
        "sk.allow": sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(keeps_off_the_cliff)]),
    }

    def job(env):
        def run():
            env.reset(seed=0)
            for action in actions:
                if env.step(action)[2]:
                    env.reset()

        return run

    seconds = side_by_side({name: job(env) for name, env in envs.items()})
    print("A CliffWalking step under a random policy (target: at most 1.8x the bare step)")
    for name, env in envs.items():
        blocked = "" if name == "bare" else f", {env.shield.stats.intervention_rate:.1%} blocked"
        step, ratio = seconds[name] / STEPS * 1e6, seconds[name] / seconds["bare"]
        print(f"  {name:16} {step:6.2f} us  {ratio:.2f}x{blocked}")


def batches():
    env = gym.make("CliffWalking-v1")
    generator = np.random.default_rng(0)
    print(f"A precomputed constraint (target: 20 M rows/s in batches of {BATCH:,})")
    for size in (16, BATCH, 10 * BATCH):
        shield = sk.Shield(env.observation_space, env.action_space, [cliff()])
        inputs = [
            (generator.integers(37, size=size), generator.integers(4, size=size)) for _ in range(50)
        ]
        jobs = {
            "filter_batch": lambda: [shield.filter_batch(*pair) for pair in inputs],  # noqa: B023
            "mask": lambda: [shield.mask(pair[0]) for pair in inputs],  # noqa: B023
        }
        rates = {name: 50 * size / seconds / 1e6 for name, seconds in side_by_side(jobs).items()}
        print(
            f"  batch {size:6,}: filter_batch {rates['filter_batch']:5.1f} M rows/s "
            f"({shield.stats.intervention_rate:.1%} blocked), mask {rates['mask']:5.1f} M rows/s"
        )


def start_up():
    runs = [
        subprocess.run([sys.executable, "-c", START_UP], capture_output=True, text=True, check=True)
        for _ in range(7)
    ]
    seconds = statistics.median(float(run.stdout.split()[0]) for run in runs)
    heavy = " and ".join(runs[0].stdout.split()[1:]) or "neither torch nor numba"
    print(f"Import and wrap with a rule (target: under 0.5 s): {seconds:.2f} s, loading {heavy}")


if __name__ == "__main__":
    print(machine())
    wrapped_steps()
    batches()
    start_up()
