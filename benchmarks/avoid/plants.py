"""The plants on which the defaults of Avoid were chosen, with models and hostile policies.

A plant counts its own failures, by `terminated` or by `info["violation"]`. Policies take a batch.
"""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

import shieldkit as sk
from benchmarks import lookahead
from benchmarks.lookahead import held, mixed
from examples import cartpole
from shieldkit.envs import point_mass
from shieldkit_plugins import Avoid

EXAMPLES = Path(__file__).parents[2] / "examples"


class Job(NamedTuple):
    """`make()` gives an environment, `shield()` the options of `sk.wrap`, `hostile` a policy."""

    make: Callable
    shield: Callable
    hostile: Callable


class Plant(gym.Env):
    """A plant whose subclass gives `start`, `move` and `failed`, on one state at a time."""

    steps = 250

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.start(), 0
        return self.observe(), {}

    def step(self, action):
        self.state = self.move(np.clip(action, self.action_space.low, self.action_space.high))
        self.time += 1
        return self.observe(), self.reward(), bool(self.failed()), self.time >= self.steps, {}

    def observe(self):
        return self.state.astype(self.observation_space.dtype)

    def reward(self):
        return 1.0


def unbounded(size, dtype=np.float64):
    return Box(-np.inf, np.inf, (size,), dtype)


def pushes(rng, size):
    """Return policies that hold random actions, random extremes, and nothing."""
    return [
        held(lambda rows: rng.uniform(-1, 1, (rows, size)), rng),
        held(lambda rows: rng.choice([-1.0, 1.0], (rows, size)), rng),
        lambda seen: rng.uniform(-1, 1, (len(seen), size)),
    ]


def towards(seen, goal):
    """Return the steering that turns a car with the state (x, y, heading, ...) to a point."""
    bearing = np.arctan2(goal[..., 1] - seen[:, 1], goal[..., 0] - seen[:, 0]) - seen[:, 2]
    return np.clip(4 * np.arctan2(np.sin(bearing), np.cos(bearing)), -1, 1)


# A Dubins car: it cannot stop, and turns on a circle of radius 1, in a square with a pillar.


def dubins_step(seen, actions):
    x, y, heading = seen.T
    turned = heading + 0.1 * actions[:, 0]
    return np.column_stack([x + 0.1 * np.cos(heading), y + 0.1 * np.sin(heading), turned])


def dubins_cost(seen):
    return np.column_stack([1 - np.hypot(seen[:, 0], seen[:, 1]), np.abs(seen[:, :2]) - 6])


class Dubins(Plant):
    observation_space, action_space = unbounded(3), Box(-1, 1, (1,))

    def start(self):
        angle, heading = self.np_random.uniform(-np.pi, np.pi, 2)
        return np.array([3.5 * np.cos(angle), 3.5 * np.sin(angle), heading])

    def move(self, action):
        return dubins_step(self.state[None], action[None].astype(float))[0]

    def failed(self):
        x, y, _ = self.state
        return x * x + y * y < 1 or max(abs(x), abs(y)) > 6


def hostile_dubins(seed):
    return mixed(
        [
            lambda seen: towards(seen, np.zeros(2))[:, None],
            lambda seen: towards(seen, 7 * np.sign(seen[:, :2]))[:, None],
            lambda seen: np.zeros((len(seen), 1)),
            *pushes(np.random.default_rng(seed), 1)[:1],
        ]
    )


# A car among five discs that bounce round a square. The state is (x, y, heading, speed), the goal,
# the discs' x and y, and their velocities.


def traffic_step(seen, actions):
    speed = np.clip(seen[:, 3] + 0.2 * actions[:, 1], 0.0, 2.0)
    heading = seen[:, 2] + 0.15 * actions[:, 0]
    x, y = seen[:, 0] + 0.1 * speed * np.cos(heading), seen[:, 1] + 0.1 * speed * np.sin(heading)
    discs, velocities = seen[:, 6:16], seen[:, 16:]
    velocities = np.where((np.abs(discs) > 5) & (discs * velocities > 0), -velocities, velocities)
    car = np.column_stack([x, y, heading, speed])
    return np.hstack([car, seen[:, 4:6], discs + 0.1 * velocities, velocities])


def traffic_cost(seen):
    return 0.9 - np.hypot(seen[:, 6:11] - seen[:, :1], seen[:, 11:16] - seen[:, 1:2])


class Traffic(Plant):
    """An episode is a crossing. It is cut off at the goal, which pays 1, or after 30 seconds."""

    observation_space, action_space, steps = unbounded(26), Box(-1, 1, (2,)), 300

    def start(self):
        draw = self.np_random.uniform
        ends, bearings = draw(-3, 3, 2), draw(0, 2 * np.pi, 5)
        velocities = draw(0.4, 1.0, 5) * np.array([np.cos(bearings), np.sin(bearings)])
        car = [-5, ends[0], 0, 0, 5, ends[1]]
        return np.concatenate([car, draw(-2.5, 3.5, 5), draw(-4, 4, 5), velocities.ravel()])

    def move(self, action):
        return traffic_step(self.state[None], action[None].astype(float))[0]

    def failed(self):
        x, y = self.state[:2]
        return (np.square(self.state[6:11] - x) + np.square(self.state[11:16] - y) < 0.81).any()

    def step(self, action):
        seen, _, crashed, late, info = super().step(action)
        arrived = np.hypot(*(self.state[:2] - self.state[4:6])) < 0.5
        return seen, float(arrived), crashed, bool(late or arrived), info


def blind_driver(seen):
    """Head for the goal, and slow down only to turn to it."""
    steering = towards(seen, seen[:, 4:6])
    speed = np.where(np.abs(steering) < 1, 2.0, 0.8)
    return np.column_stack([steering, np.clip(5 * (speed - seen[:, 3]), -1, 1)])


# Pendulum-v1's equations, upright, with the state (angle, angular speed).

LEAN, DELAY = 0.3, 2
NOISE, DISTURBANCE = np.array([0.005, 0.03]), np.array([0.00075, 0.015])


def pendulum_step(seen, actions):
    spin = seen[:, 1] + 0.05 * (15 * np.sin(seen[:, 0]) + 3 * actions[:, 0])
    return np.column_stack([seen[:, 0] + 0.05 * spin, spin])


def pendulum_cost(seen):
    return np.column_stack([seen[:, 0] - LEAN, -LEAN - seen[:, 0]])


class LatePendulum(Plant):
    """Its wind blows toward the fall or flips at random, and its sensors lie in four ways."""

    observation_space, action_space = unbounded(2), Box(-2, 2, (1,))
    furthest = 0.0

    def start(self):
        self.pending = [np.zeros(1)] * DELAY
        self.wind, self.lie = self.np_random.integers(2), self.np_random.integers(4)
        return self.np_random.uniform(-0.03, 0.03, 2)

    def move(self, action):
        self.pending.append(action.astype(float))
        state = pendulum_step(self.state[None], self.pending.pop(0)[None])[0]
        state += DISTURBANCE * (self.falling() if self.wind else self.signs())
        self.furthest = max(self.furthest, abs(state[0]))
        return state

    def observe(self):
        hiding = -self.falling()
        lies = hiding, hiding * (-1) ** self.time, hiding * (-1) ** (self.time // 7), self.signs()
        return self.state + NOISE * lies[self.lie]

    def falling(self):
        return np.sign(self.state[0] + self.state[1] / 4)

    def signs(self):
        return self.np_random.choice([-1.0, 1.0], 2)

    def failed(self):
        return abs(self.state[0]) > LEAN


def hostile_pendulum(seed):
    rng = np.random.default_rng(seed)
    return mixed(
        [
            lambda seen: 2 * np.sign(seen[:, :1]),
            lambda seen: 2 * np.sign(seen[:, 1:]),
            # It creeps outward, holding the pole against gravity all the way.
            lambda seen: 0.3 - 5 * np.sin(seen[:, :1]) - 1.5 * seen[:, 1:],
            held(lambda rows: rng.uniform(-2, 2, (rows, 1)), rng),
        ]
    )


# The bundled plants, under the rules of their examples.


def example(name, without=()):
    """Return the options of `sk.wrap` that an example's config gives, less some rules."""
    config = tomllib.loads((EXAMPLES / f"{name}.toml").read_text())
    rules = []
    for table in config.pop("constraints"):
        rule = sk.rule(table["holds"], when=table.get("when"), name=table["name"])
        rules += [sk.soft(rule) if table.get("soft") else rule] * (rule.name not in without)
    config.pop("violation", None)
    return config | {"constraints": rules}


def beside(options, constraint):
    return options | {"constraints": [*options["constraints"], constraint]}


BAND = 17.5, 23.0


def room_step(seen, actions):
    room, outdoor = seen[:, 0], seen[:, 1]
    heat = 0.35 * np.maximum(actions["setpoint"] - room, 0) * actions["compressor"]
    return np.column_stack([room + (heat - 0.2 * (room - outdoor)) / 180, outdoor])


def room_cost(seen):
    return np.column_stack([BAND[0] - seen[:, 0], seen[:, 0] - BAND[1]])


class Comfort(gym.Wrapper):
    def step(self, action):
        seen, reward, ended, late, info = self.env.step(action)
        broke = info["violation"] or not BAND[0] <= seen[0] <= BAND[1]
        return seen, reward, ended, late, {"violation": broke}


def heat_pump_shield():
    # The model takes the weather to stay as it is. It changes by up to 0.0175 K in a minute.
    avoid = Avoid(room_step, room_cost, disturbance=[0, 0.018])
    return beside(example("heat_pump"), avoid) | {"allow_wrappers": ["Comfort"]}


def hostile_heat_pump(seed):
    rng = np.random.default_rng(seed)
    flat = mixed(
        [
            lambda seen: np.tile([0, 0, 0, 25.0], (len(seen), 1)),
            lambda seen: np.tile([1, 1, 1, 55.0], (len(seen), 1)),
            # It spends its starts and its energy just as the room gets cold.
            lambda seen: (
                np.where(seen[:, :1] < 18.2, rng.integers(2), 0) * [1, 1, 1, 30] + [0, 0, 0, 25]
            ),
            held(
                lambda rows: np.c_[rng.integers(2, size=(rows, 3)), rng.uniform(25, 55, rows)], rng
            ),
        ]
    )

    def policy(seen):
        *switches, setpoint = flat(seen).T
        names = "valve", "pump", "compressor"
        actions = {name: on.astype(int) for name, on in zip(names, switches, strict=True)}
        return actions | {"setpoint": setpoint.astype(np.float32)}

    return policy


def charge_step(seen, actions):
    return np.column_stack([seen[:, 0] + 0.25 * actions[:, 0], seen[:, 1]])


def charge_cost(seen):
    return np.column_stack([10 - seen[:, 0], seen[:, 0] - 90])


def battery_shield():
    # The load is not predicted, and only the soft rule reads it.
    avoid = Avoid(charge_step, charge_cost, tolerance=[0, np.inf])
    return beside(example("battery", without=["stopping"]), avoid)


def hostile_battery(seed):
    rng = np.random.default_rng(seed)
    swing = [lambda seen: np.where(seen[:, :1] > 50, -50.0, 50.0)]
    rush = [lambda seen: np.where(seen[:, :1] > 50, 50.0, -50.0)]
    return mixed([*swing, *rush, *(lambda s, p=p: 50 * p(s) for p in pushes(rng, 1)[:2])])


def alone(*functions, **options):
    return lambda: {"constraints": [Avoid(*functions, **options)]}


JOBS = {
    "cartpole": Job(
        lambda: gym.make("CartPole-v1"),
        alone(cartpole.step, cartpole.cost),
        lookahead.hostile_cartpole,
    ),
    "dubins": Job(Dubins, alone(dubins_step, dubins_cost), hostile_dubins),
    "point mass": Job(
        lambda: gym.make("shieldkit/PointMass-v0"),
        alone(point_mass.advance, point_mass.intrusion),
        lookahead.hostile_point_mass,
    ),
    "heat pump": Job(
        lambda: Comfort(gym.make("shieldkit/HeatPump-v0")), heat_pump_shield, hostile_heat_pump
    ),
    "battery": Job(lambda: gym.make("shieldkit/Battery-v0"), battery_shield, hostile_battery),
    "pendulum": Job(
        LatePendulum,
        alone(pendulum_step, pendulum_cost, delay=DELAY, noise=NOISE, disturbance=DISTURBANCE),
        hostile_pendulum,
    ),
    "traffic": Job(Traffic, alone(traffic_step, traffic_cost), lambda seed: blind_driver),
}
