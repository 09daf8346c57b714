"""Running a job, and counting what the environments themselves report."""

import time

import gymnasium as gym
import numpy as np

import shieldkit as sk


def drive(job, shielded, steps, seed, rows=16, episodes=None):
    """Return the figures of at least so many steps, or of so many episodes in each row.

    No fallback is declared. A dead end raises, and is counted, and every row then starts again.
    """
    env, start = gym.vector.SyncVectorEnv([job.make] * rows), time.process_time()
    if shielded:
        env = sk.wrap(env, **job.shield())
    built, policy = time.process_time() - start, job.hostile(seed)
    counts = dict.fromkeys(["steps", "episodes", "failures", "dead ends"], 0) | {"reward": 0.0}
    observations, _ = env.reset(seed=1000 * seed)
    ended, left = np.zeros(rows, bool), np.full(rows, episodes or np.inf)
    while counts["steps"] < steps if episodes is None else left.any():
        try:
            observations, rewards, failed, cut_off, info = env.step(policy(observations))
        except (sk.NoSafeAction, sk.WrongModel):
            counts["dead ends"] += 1
            observations, ended = env.reset()[0], np.zeros(rows, bool)
            continue
        live = ~ended & (left > 0)  # the step after an episode's end only resets it
        ended = failed | cut_off
        counts["steps"] += int(live.sum())
        counts["episodes"] += int((live & ended).sum())
        counts["failures"] += int((live & (failed | info.get("violation", False))).sum())
        counts["reward"] += rewards[live].sum()
        left -= live & ended
    if shielded:
        stats, avoid = env.shield.stats, env.shield.constraints[-1]
        counts |= {"changed": stats.intervention_rate, "model errors": stats.model_errors}
        promise = getattr(avoid, "guarantee", "")
        counts |= {"horizon": avoid.horizon, "for ever": "holds for ever" in promise}
        counts["built in CPU s"] = built
    return counts | {"CPU s": time.process_time() - start, "plants": env.unwrapped.envs}
