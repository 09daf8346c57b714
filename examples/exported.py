"""A battery driven through its shield as compiled C, with no shieldkit in the loop. It needs cc."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.export import export


class CompiledShield:
    """Builds an exported folder as a shared library, and calls it as a C program would."""

    def __init__(self, folder, action_size, flags=("-std=c99", "-O2")):
        library = Path(folder, "libshield.so")
        flags = *flags, "-shared", "-fPIC"
        subprocess.run(["cc", *flags, Path(folder, "shield.c"), "-lm", "-o", library], check=True)
        self.c = ctypes.CDLL(str(library))
        self.state = (ctypes.c_double * (self.c.shield_state_size() // 8 + 1))()
        self.action = (ctypes.c_double * action_size)()
        self.c.shield_reset(self.state)

    def restart(self):
        self.c.shield_restart(self.state)

    def set(self, name, *values):
        return bool(
            self.c.shield_set_parameter(self.state, name.encode(), doubles(values), len(values))
        )

    def filter(self, observation, proposal):
        """Return the status, and the action unless it was refused."""
        status = self.c.shield_filter(
            self.state, doubles(observation), doubles(proposal), self.action
        )
        return sk.Status(status), None if status == sk.Status.REFUSED else np.array(self.action)


def doubles(values):
    return np.ascontiguousarray(values, np.float64).ctypes


def main(steps=2_000, seed=0):
    config, breaches = Path(__file__).with_name("battery.toml"), {}
    with tempfile.TemporaryDirectory() as folder:
        export(sk.Shield.from_config(config, gym.make("shieldkit/Battery-v0")), folder)
        shield = CompiledShield(folder, action_size=1)
    shield.set("cap", 70.0)
    for name in ("bare", "shielded"):
        env, random = gym.make("shieldkit/Battery-v0"), np.random.default_rng(seed)
        observation, _ = env.reset(seed=seed)
        for _ in range(steps):
            action = random.uniform(-80, 80, 1)
            if name == "shielded":
                status, action = shield.filter(observation, action)
                if status == sk.Status.REFUSED:
                    raise SystemExit("no action is safe; a real plant would stop here")
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()
                shield.restart()
        breaches[name] = env.unwrapped.breaches.total()
        print(f"{name}: {breaches[name]} breaches of the charge and ramp limits")
    return breaches


if __name__ == "__main__":
    main()
