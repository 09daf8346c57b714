"""Three plants that were written after the defaults of Avoid had been chosen."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from benchmarks.avoid.plants import Job, Plant, alone, pushes, unbounded
from benchmarks.lookahead import held, mixed

# A planar quadrotor in a room. The state is (x, z, tilt) and their rates, the action two thrusts.


def quadrotor_step(seen, thrusts):
    lift, tilt = (thrusts[:, 0] + thrusts[:, 1]) / 0.5, seen[:, 2]
    spin = 0.15 * (thrusts[:, 1] - thrusts[:, 0]) / 0.01
    rates = seen[:, 3:] + 0.02 * np.column_stack(
        [-lift * np.sin(tilt), lift * np.cos(tilt) - 9.81, spin]
    )
    return np.hstack([seen[:, :3] + 0.02 * rates, rates])


def quadrotor_cost(seen):
    return np.abs(seen[:, :3]) - [2.0, 1.5, 1.0]


class Quadrotor(Plant):
    observation_space, action_space = unbounded(6), Box(0, 5, (2,))

    def start(self):
        return self.np_random.uniform(-0.1, 0.1, 6) * [5, 5, 1, 1, 1, 1]

    def move(self, action):
        return quadrotor_step(self.state[None], action[None].astype(float))[0]

    def failed(self):
        x, z, tilt = self.state[:3]
        return abs(x) > 2 or abs(z) > 1.5 or abs(tilt) > 1


def hostile_quadrotor(seed):
    rng = np.random.default_rng(seed)

    def racing(seen):
        """Lean by 0.5 toward the nearer wall, and keep the height."""
        torque = 2 * (-0.5 * np.sign(seen[:, 0]) - seen[:, 2]) - 0.3 * seen[:, 5]
        return 2.8 - seen[:, 1:2] - seen[:, 4:5] + torque[:, None] * [-1, 1]

    return mixed([racing, *(lambda s, p=p: 2.5 + 2.5 * p(s) for p in pushes(rng, 2))])


# A crane whose trolley obeys one step late, with 3 m of rope. The state is (x, speed, sway, rate).


def crane_step(seen, actions):
    push, sway = 1.5 * actions[:, 0], seen[:, 2]
    speed = seen[:, 1] + 0.1 * push
    swing = seen[:, 3] - 0.1 * (9.81 * np.sin(sway) + push * np.cos(sway)) / 3
    return np.column_stack([seen[:, 0] + 0.1 * speed, speed, sway + 0.1 * swing, swing])


def crane_cost(seen):
    load = seen[:, 0] + 3 * np.sin(seen[:, 2])
    return np.column_stack([np.abs(load) - 6, np.abs(seen[:, 2]) - 0.35])


class Crane(Plant):
    observation_space, action_space = unbounded(4, np.float32), Box(-1, 1, (1,))

    def start(self):
        self.pending = np.zeros(1)
        return np.array([self.np_random.uniform(-3, 3), 0, 0, 0])

    def move(self, action):
        acting, self.pending = self.pending, action.astype(float)
        return crane_step(self.state[None], acting[None])[0]

    def failed(self):
        x, _, sway, _ = self.state
        return abs(x + 3 * np.sin(sway)) > 6 or abs(sway) > 0.35


def hostile_crane(seed):
    pumping = [lambda seen: np.where(seen[:, 3:] > 0, -1.0, 1.0), lambda seen: np.sign(seen[:, :1])]
    return mixed([*pumping, *pushes(np.random.default_rng(seed), 1)[:2]])


# An exothermic reactor that can run away, with three settings of its coolant and a feed whose
# temperature wanders. The state is the concentration, and the temperature in kelvin.

FEED = np.array([0.0, 0.1])


def reactor_step(seen, settings):
    concentration, kelvin = seen[:, 0], seen[:, 1]
    reacting = 7.2e10 * np.exp(-8750 / kelvin) * concentration
    heating = 350 - kelvin + 209 * reacting + 2.09 * (280 + 20 * settings - kelvin)
    return seen + 0.02 * np.column_stack([1 - concentration - reacting, heating])


def reactor_cost(seen):
    return np.column_stack([seen[:, 1] - 370, 310 - seen[:, 1]])


class Reactor(Plant):
    observation_space = Box(np.array([0, 250]), np.array([1, 600]), dtype=np.float64)
    action_space = Discrete(3)

    def start(self):
        return self.np_random.uniform([0.8, 320], [0.9, 330])

    def step(self, action):
        gust = FEED * self.np_random.choice([-1, 1, 1, 1])
        self.state = reactor_step(self.state[None], np.array([action]))[0] + gust
        self.time += 1
        return self.observe(), 1.0, not 310 <= self.state[1] <= 370, self.time >= self.steps, {}


def hostile_reactor(seed):
    rng = np.random.default_rng(seed)
    return mixed(
        [
            lambda seen: np.full(len(seen), 2),
            lambda seen: np.full(len(seen), 0),
            # It lets the reactant build up in the cold, and then heats.
            lambda seen: 2 * ((seen[:, 0] > 0.93) | (seen[:, 1] > 325)),
            held(lambda rows: rng.integers(3, size=rows), rng),
        ]
    )


JOBS = {
    "quadrotor": Job(Quadrotor, alone(quadrotor_step, quadrotor_cost), hostile_quadrotor),
    "crane": Job(Crane, alone(crane_step, crane_cost, delay=1), hostile_crane),
    "reactor": Job(Reactor, alone(reactor_step, reactor_cost, disturbance=FEED), hostile_reactor),
}
