"""The heat pump under its rules in words: the time of a correction, and breaches in long runs.

python -m benchmarks.heat_pump
"""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import TARGETS_ONLY, clock, machine, target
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


def main():
    print(machine())
    for controller in (erratic, glutton):
        rounds = [times(controller) for _ in range(5)]
        corrected = min((taken[sk.Status.CORRECTED] for taken in rounds), key=np.median)
        beside = f"p99 {np.percentile(corrected, 99):.0f} µs"
        if rounds[0][sk.Status.PASSED]:
            beside += f"; a pass {min(np.median(t[sk.Status.PASSED]) for t in rounds):.0f} µs"
        job = f"A heat-pump correction, {controller.__name__} controller"
        target(job, np.median(corrected), "µs", at_most=200, beside=beside)

    for controller in CONTROLLERS:
        result = run(controller, True, STEPS, PLANTS)
        stats = result["stats"]
        unverified = stats.by_status[sk.Status.FALLBACK] + stats.by_status[sk.Status.REFUSED]
        beside = (
            f"{unverified} fallbacks or refusals, {stats.interventions / stats.decisions:.0%} "
            f"replaced, comfort {result['comfort']:.2f}, running {result['running']:.0%}"
        )
        if not TARGETS_ONLY:
            bare = run(controller, False, STEPS, PLANTS)
            beside += (
                f"; bare: {bare['breaches'].total():,} breaches, comfort {bare['comfort']:.2f}"
            )
        job = f"Heat pumps in {STEPS:,} steps, {controller.__name__} controller"
        target(job, result["breaches"].total(), "breaches", at_most=0, beside=beside)


if __name__ == "__main__":
    main()
