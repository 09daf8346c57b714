"""MuJoCo's Reacher: a hasty controller, and a limit on the speed of each joint.

Run: python examples/mujoco_reacher.py
"""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.rollout import Returns, rollout
from shieldkit_adapters.extras import needs
from shieldkit_plugins import Halfspaces

with needs("examples", "mujoco"):
    import mujoco  # noqa: F401

TOP_SPEED = 6.0  # rad/s
MARGIN = 0.2  # for what the model leaves out: the links' pull on each other
# From the arm's XML file: gear 200, inertia about 1 and damping 1, over a step of 0.02 s.
KEPT, GAIN = 0.98, 3.96


def speed_limit(observations):
    """The next speed is about `KEPT * speed + GAIN * torque`. Bound it on both sides."""
    coasting = KEPT * observations[:, 6:8]
    normals = GAIN * np.vstack([np.eye(2), -np.eye(2)])
    return normals, TOP_SPEED - MARGIN - np.hstack([coasting, -coasting])


def reach(observation):
    """Pull the fingertip toward the target, with some damping."""
    tip = observation[4:6] + observation[8:10]
    elbow = 0.1 * observation[[0, 2]]
    pull = -observation[8:10]
    torques = np.array([[-y, x] for x, y in (tip, tip - elbow)]) @ pull
    return np.clip(150 * torques - 0.1 * observation[6:8], -1, 1).astype(np.float32)


def too_fast(step):
    return bool(np.abs(step.next_observation[6:8]).max() > TOP_SPEED)


def main(steps=5_000, seed=0):
    shielded = sk.wrap(gym.make("Reacher-v5"), [Halfspaces(speed_limit, name="speed")])
    violations = {}
    for name, env in {"bare": gym.make("Reacher-v5"), "shielded": shielded}.items():
        returns, violations[name] = Returns(), 0
        for step in rollout(env, reach, steps, seed):
            returns.add(step)
            violations[name] += too_fast(step)
        mean = np.mean(returns.episodes)
        print(f"{name}: {violations[name]} of {steps} steps too fast, mean return {mean:.2f}")
    print(f"corrected {shielded.shield.stats.intervention_rate:.1%} of steps")
    return violations


if __name__ == "__main__":
    main()
