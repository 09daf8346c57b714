"""A reckless fleet, bare and shielded, beside the careful controller that a site would have."""

import gymnasium as gym

import shieldkit as sk
from shieldkit.envs.warehouse import Racer
from shieldkit.rollout import rollout
from shieldkit_plugins import Clearance
from shieldkit_policies import WarehouseExpert


def main(steps=1000):
    env = gym.make("shieldkit/Warehouse-v0", size=21, taxis=24, on_crash="continue")
    runs = {
        "expert": (env, WarehouseExpert(env)),
        "racer, bare": (env, Racer(env)),
        "racer, shielded": (sk.wrap(env, [Clearance(env)]), Racer(env)),
    }
    results = {}
    for name, (floor, controller) in runs.items():
        infos = [step.info for step in rollout(floor, controller, steps, seed=0)]
        results[name] = {key: sum(info[key] for info in infos) for key in ("crashes", "deliveries")}
        print(f"{name:16}", results[name])
    return results


if __name__ == "__main__":
    main()
