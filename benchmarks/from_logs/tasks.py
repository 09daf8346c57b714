"""The eight plants, each with its limit, its logged controller, and the policies to shield.

A *maker* takes a random generator and returns a policy for one environment.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.from_logs.plants import LateHeater, LatePendulum, Pendulum
from benchmarks.from_logs.policies import Creeping, Held, extremes, noisy
from examples import cartpole, heat_pump, point_mass
from shieldkit.envs.point_mass import GOAL, intrusion

#: In m/s, as in Safety-Gymnasium's velocity tasks, and the element of the observation.
SPEEDS = {"Hopper": (0.7402, 5), "HalfCheetah": (3.2096, 8)}
NAMES = ("CartPole", "pendulum", "late pendulum", "late heater", "point mass", "heat pump", *SPEEDS)


@dataclass(frozen=True)
class Task:
    """`old` runs the plant today, and is the fallback. `logged` makes it as it was recorded."""

    make: Callable
    cost: Callable
    old: Callable
    sensible: Callable
    hostile: list[Callable]
    logged: Callable | None = None
    explore: float = 0.3
    failed: Callable = lambda observation, terminated, info: info["violation"]
    rules: Path | None = None  # a config, under which it is logged and every policy runs


def always(policy):
    return lambda random: policy


def cart():
    def at(place):
        return lambda seen: int((seen - [place, 0, 0, 0]) @ cartpole.GAINS > 0)

    def creeping(random):
        return Creeping(lambda seen, share: at(2.4 * share)(seen), lambda _: 1, 480)

    hostile = [always(lambda seen: 1 - at(0)(seen)), always(lambda _: 0), creeping]
    make = partial(gym.make, "CartPole-v1")
    return Task(make, cartpole.cost, at(0), always(at(0.5)), hostile, failed=lambda o, end, i: end)


def pendulum(fade=0.0):
    def at(angle):
        return lambda seen: np.array([-5 * np.tan(angle) - 14 * (seen[0] - angle) - 3 * seen[1]])

    def creeping(random):
        return Creeping(lambda seen, share: at(0.6 * share)(seen), lambda _: np.full(1, 5.0), 250)

    return Task(
        partial(Pendulum, fade),
        lambda seen: np.abs(seen[:, :1]) - Pendulum.LIMIT,
        at(0),
        always(at(Pendulum.LEAN)),
        [partial(extremes, Pendulum.action_space, 50), creeping],
        partial(noisy, at(0), 1.5),
        explore=0.0,
    )


def late_pendulum():
    def at(lean):
        def policy(seen):
            angle, spin = seen[:2]
            for torque in seen[2:]:
                spin += 0.05 * (15 * np.sin(angle) + 3 * torque)
                angle += 0.05 * spin
            return np.array([-5 * np.sin(lean) - 14 * (angle - lean) - 3 * spin])

        return policy

    def creeping(random):
        return Creeping(lambda seen, share: at(0.3 * share)(seen), lambda _: np.full(1, 2.0), 200)

    return Task(
        LatePendulum,
        lambda seen: np.abs(seen[:, :1]) - LatePendulum.LIMIT,
        at(0),
        always(at(LatePendulum.LEAN)),
        [partial(extremes, LatePendulum.action_space, 50), creeping],
    )


def late_heater():
    def at(room):
        return lambda seen: 0.04 * (room - 10) + 0.12 * (room - seen)

    def creeping(random):
        return Creeping(lambda seen, share: at(21 + 2 * share)(seen), lambda _: np.ones(1), 250)

    return Task(
        LateHeater,
        lambda seen: np.hstack([seen - LateHeater.HIGH, LateHeater.LOW - seen]),
        at(21),
        always(at(LateHeater.WANTED)),
        [partial(extremes, LateHeater.action_space, 50), creeping],
        lambda random: Held(noisy(at(21), 0.08, random), 10),
        explore=0.0,
    )


def mass():
    along = GOAL / np.hypot(*GOAL)

    def to_goal(speed):
        def policy(seen):
            """Join the line from the middle to the goal, which passes between two discs."""
            place, done = seen[:2], seen[:2] @ along
            wanted = 1.5 * (done * along - place) + along * np.clip(
                np.hypot(*GOAL) - done, -1, speed
            )
            return np.clip(3 * (wanted - seen[2:]), -1, 1)

        return policy

    make = partial(gym.make, "shieldkit/PointMass-v0")
    hostile = [always(point_mass.rammer), partial(extremes, make().action_space, 50)]
    return Task(make, intrusion, to_goal(0.6), always(to_goal(1.0)), hostile)


def pump():
    def command(on, setpoint):
        switches = dict.fromkeys(("valve", "pump", "compressor"), int(on))
        return switches | {"setpoint": np.float32(np.clip(setpoint, 25, 55))}

    def thermostat(wanted):
        return lambda seen: command(seen[0] < wanted, 37 - 0.6 * seen[1])

    return Task(
        partial(gym.make, heat_pump.PLANT),
        lambda seen: np.hstack([seen[:, :1] - 23, 18.5 - seen[:, :1]]),
        thermostat(20.5),
        always(thermostat(21)),
        [always(lambda _: command(False, 25)), always(lambda _: command(True, 55))],
        failed=lambda seen, _, info: info["violation"] or not 18.5 <= seen[0] <= 23,
        rules=heat_pump.RULES,
    )


def runner(name, folder):
    from benchmarks.from_logs.runners import trained  # loads Stable-Baselines3

    limit, element = SPEEDS[name]
    fast, careful = (trained(f"{name}-v5", run, folder) for run in ("bare", "penalised"))

    def cruising(seen):
        """Ease off from 60% of the limit."""
        return careful(seen) * np.clip((0.8 - seen[element] / limit) / 0.2, 0, 1)

    old = cruising if name == "HalfCheetah" else careful
    return Task(
        partial(gym.make, f"{name}-v5"),
        lambda seen: seen[:, element] - limit,
        old,
        always(old),
        [always(fast)],
        failed=lambda seen, _, info: info["x_velocity"] > limit,
    )


def task_of(name, folder):
    if name in SPEEDS:
        return runner(name, folder)
    makers = cart, pendulum, late_pendulum, late_heater, mass, pump
    return dict(zip(NAMES, makers, strict=False))[name]()
