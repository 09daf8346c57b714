"""Heat pumps under heat_pump.toml, driven by sensible, erratic and hostile controllers."""

from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.envs.heat_pump import BREACHES, COMFORT

PLANT = "shieldkit/HeatPump-v0"
RULES = Path(__file__).with_suffix(".toml")


def command(valve, pump, compressor, setpoint):
    switches = {"valve": valve, "pump": pump, "compressor": compressor}
    return {key: on.astype(int) for key, on in switches.items()} | {"setpoint": setpoint}


def thermostat(observations, running, rng):
    """Switch everything on whenever the room is too cold, with water to suit the weather."""
    room, outdoor = observations.T
    cold = room < COMFORT
    return command(cold, cold, cold, np.clip(37 - 0.6 * outdoor, 25, 55))


def erratic(observations, running, rng):
    """Throw each switch at random, mostly to on, so that the compressor does get to run."""
    size = len(running)
    return command(*rng.random((3, size)) < [[0.9], [0.8], [0.6]], rng.uniform(25, 55, size))


def cycler(observations, running, rng):
    """Ask for a start whenever it is off, and for everything to stop whenever it runs."""
    return command(~running, ~running, ~running, np.full(len(running), 55.0))


def glutton(observations, running, rng):
    """Ask for far more heat than there is, and now and then shut the valve on the running pump."""
    on = np.ones(len(running), bool)
    return command(rng.random(len(on)) > 0.05, on, on, np.full(len(on), 1e6))


CONTROLLERS = (thermostat, erratic, cycler, glutton)


def run(controller, shielded, steps, plants=1, seed=0):
    """Return what the plants themselves counted in this many steps, and the shield's counts."""
    env = gym.make_vec(PLANT, plants, "sync", {"autoreset_mode": "SameStep"})
    if shielded:
        env = sk.wrap(env, RULES)
    rng, breaches, comfort, minutes_on = np.random.default_rng(seed), Counter(), 0.0, 0
    observations, running = env.reset(seed=seed)[0], np.zeros(plants, bool)
    for _ in range(steps // plants):
        action = controller(observations, running, rng)
        observations, rewards, _, ended, info = env.step(action)
        executed = info["shield"]["action"] if shielded else action
        running = (executed["compressor"] == 1) & ~ended
        told = info["final_info"] if ended.any() else info  # all their days end together
        breaches.update({name: int(told["breaches"][name].sum()) for name in BREACHES})
        comfort, minutes_on = comfort + rewards.sum(), minutes_on + running.sum()
    env.close()
    figures = {"breaches": +breaches, "comfort": comfort / steps, "running": minutes_on / steps}
    return figures | {"stats": env.shield.stats if shielded else None}


def main(steps=1440, plants=1, seed=0):
    totals = Counter()
    for controller in CONTROLLERS:
        for name in ("bare", "shielded"):
            result = run(controller, name == "shielded", steps, plants, seed)
            totals[name] += (breaches := result["breaches"].total())
            line = f"{controller.__name__}, {name}: {breaches:,} breaches"
            line += f", comfort {result['comfort']:.2f}, running {result['running']:.0%}"
            if stats := result["stats"]:
                line += f", {stats.interventions / stats.decisions:.0%} of proposals replaced"
            print(line, flush=True)
    return totals


if __name__ == "__main__":
    main()
