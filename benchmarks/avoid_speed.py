"""The time of one Avoid decision, for a car that drives blindly among five moving discs."""

import numpy as np

import shieldkit as sk
from benchmarks.avoid import plants
from benchmarks.timing import clock, machine, target
from shieldkit_plugins import Avoid


def decisions(steps, **options):
    """Return each decision's milliseconds, and whether it was a correction."""
    env, avoid = plants.Traffic(), Avoid(plants.traffic_step, plants.traffic_cost, **options)
    shield = sk.Shield(env.observation_space, env.action_space, [avoid], env=env)
    times, corrected = [], []
    seen, _ = env.reset(seed=0)
    for _ in range(steps):
        proposal, start = plants.blind_driver(seen[None])[0], clock()
        decision = shield.filter(seen, proposal)
        times.append(1e3 * (clock() - start))
        corrected.append(decision.status != sk.Status.PASSED)
        seen, reward, crashed, over, _ = env.step(decision.action)
        shield.observe(seen, reward, crashed or over)
        if crashed or over:
            seen, _ = env.reset()
            shield.reset()
    return np.array(times), np.array(corrected)


def main():
    print(machine(), "seed 0")
    for how, static in ("traced", False), ("static", True):
        times, corrected = decisions(4000, static=static)
        passes, corrections = np.median(times[~corrected]), np.median(times[corrected])
        split = f"passes {passes:.3f}, corrections {corrections:.2f} ({corrected.mean():.0%})"
        job = f"An Avoid decision on the car, {how}"
        target(f"{job}, median", np.median(times), "ms", at_most=0.2, beside=split)
        target(f"{job}, p99", np.percentile(times, 99), "ms", at_most=2)


if __name__ == "__main__":
    main()
