"""The heat pump under its rules in words: its breaches in long runs.

Under `benchmarks.matrix`, it times a correction in their place.
"""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.tables import table
from benchmarks.timing import TARGETS_ONLY, clock, target
from examples.heat_pump import CONTROLLERS, PLANT, RULES, erratic, glutton, run
from shieldkit.spaces import trees

STEPS, PLANTS = 100_000, 50  # so each plant runs into a second day


def times(controller):
    """Return the microseconds of each committed `filter` through a day, by status."""
    env, rng = gym.make(PLANT), np.random.default_rng(0)
    shield = sk.Shield.from_config(RULES, env)
    observation, taken = env.reset(seed=0)[0], {status: [] for status in sk.Status}
    for _ in range(1440):
        proposal = trees.row(controller(observation[None], np.zeros(1, bool), rng), 0)
        start = clock()
        decision = shield.filter(observation, proposal)
        taken[decision.status].append(1e6 * (clock() - start))
        observation = env.step(decision.action)[0]
    return taken


def time_corrections():
    for controller in (erratic, glutton):
        rounds = [times(controller) for _ in range(5)]
        corrected = min((taken[sk.Status.CORRECTED] for taken in rounds), key=np.median)
        beside = f"p99 {np.percentile(corrected, 99):.0f} µs"
        if rounds[0][sk.Status.PASSED]:
            beside += f"; a pass {min(np.median(t[sk.Status.PASSED]) for t in rounds):.0f} µs"
        job = f"A heat-pump correction, {controller.__name__} controller"
        target(job, np.median(corrected), "µs", at_most=200, beside=beside)


def row(controller):
    bare, shielded = (run(controller, on, STEPS, PLANTS) for on in (False, True))
    stats = shielded["stats"]
    return (
        f"`{controller.__name__}`",
        f"{bare['breaches'].total():,} → {shielded['breaches'].total():,}",
        f"{bare['comfort']:.2f} → {shielded['comfort']:.2f}",
        f"{stats.intervention_rate:.1%}",
        int(stats.by_status["fallback"] + stats.by_status["refused"]),
    )


def main():
    if TARGETS_ONLY:
        time_corrections()
        return
    head = "Controller", "Breaches", "Reward for a step", "Interventions", "Unverified"
    print(table(head, map(row, CONTROLLERS)))


if __name__ == "__main__":
    main()
