"""Eight agents drive the warehouse's taxis at random, and a joint shield keeps them apart.

Run: python examples/pettingzoo_warehouse.py
"""

import numpy as np

from shieldkit_adapters.pettingzoo import JointShield, WarehouseParallelEnv
from shieldkit_plugins import Clearance


def make():
    return WarehouseParallelEnv(size=21, taxis=8, on_crash="continue")


def main(steps=2_000, seed=0):
    shielded, crashes = JointShield(make(), [Clearance(make())]), {}
    for name, env in {"bare": make(), "shielded": shielded}.items():
        draw, crashes[name], reward = np.random.default_rng(seed), 0, 0.0
        env.reset(seed=seed)
        for _ in range(steps):
            if not env.agents:
                env.reset()
            _, rewards, _, _, infos = env.step({agent: draw.integers(9) for agent in env.agents})
            crashes[name] += sum(info["crashed"] for info in infos.values())
            reward += sum(rewards.values())
        print(f"{name}: {crashes[name]} crashes, reward {reward:.0f}")
    print(f"corrected some taxi on {shielded.shield.stats.intervention_rate:.1%} of steps")
    return crashes


if __name__ == "__main__":
    main()
