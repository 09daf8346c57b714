"""What tracing adds to building a shield, in CPU time.

python -m benchmarks.tracing
"""

import time
from importlib import import_module

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import machine, target


def builds():
    from examples import cartpole, point_mass
    from shieldkit.envs.point_mass import advance, brake, intrusion
    from shieldkit_plugins import BackupRollout

    pole = cartpole.step, cartpole.cost, cartpole.backup, 200
    jobs = {
        "CartPole-v1": lambda **how: BackupRollout(*pole, terminal=cartpole.calm, **how),
        "shieldkit/PointMass-v0": lambda **how: BackupRollout(
            advance, intrusion, brake, 100, terminal=point_mass.at_rest, **how
        ),
        "shieldkit/Ball-v0": lambda **how: sk.limit(
            lambda seen, push: np.abs(seen[:2] + 0.1 * push), at_most=1, **how
        ),
    }
    added = {}
    for name, constraint in jobs.items():
        env, seconds = gym.make(name), {}
        for trace in (True, False) * 3:  # the last of each counts, when all is loaded
            start = time.process_time()
            sk.Shield(env.observation_space, env.action_space, [constraint(trace=trace)])
            seconds[trace] = time.process_time() - start
        added[name] = seconds[True] - seconds[False]
    beside = ", ".join(f"{name} {1e3 * seconds:.0f} ms" for name, seconds in added.items())
    target(
        "What tracing adds to building a shield", max(added.values()), "s", at_most=1, beside=beside
    )


def loading():
    """Time the imports that tracing needs, in a process that has loaded only the core."""
    start = time.process_time()
    import_module("shieldkit.tracing.tracer")
    import_module("shieldkit_plugins.constraints.lookahead.certificates")
    seconds = time.process_time() - start
    target("Loading CasADi, numba and the tracer, once compiled", seconds, "s", at_most=1)


if __name__ == "__main__":
    print(machine())
    loading()
    builds()
