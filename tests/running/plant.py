"""A compressor under timing rules, and a constraint that learns. Each test builds its own."""

import gymnasium as gym
import numpy as np

import shieldkit as sk

SPACES = gym.spaces.Box(0, 10, (1,), np.float64), gym.spaces.Discrete(3)
NAMES = {"observation_names": ["heat [kW]"], "action_names": ["speed"]}


def rest(steps=3):
    return sk.rule(f"held(speed == 0, {steps})", when="rose(speed > 0)", name="rest")


def starts(most=2, steps=9):
    return sk.rule(f"count(rose(speed > 0), {steps}) <= {most}", name="starts")


def load():
    return sk.rule("heat + speed <= cap or speed == 0", name="load")


class Margin(sk.Constraint):
    """Keeps below a limit by the largest rise in heat that it has seen, and counts busy steps."""

    name, rise = "margin", 0.0

    def __init__(self, limit=14.0):
        self.limit = limit

    def bind(self, context):
        return Margin(self.limit)

    def initial_state(self):
        return 0.0

    def cost(self, observations, actions):
        return (
            np.where(actions > 0, observations[:, 0] + self.rise + self.state % 3, 0) - self.limit
        )

    def observe(self, outcome):
        self.rise = max(self.rise, (outcome.next_observation - outcome.observation).max())
        return self.state + outcome.action

    def learnt(self):
        return {"rise": np.array(self.rise)}

    def relearn(self, learnt):
        self.rise = float(learnt["rise"])


def shield(*constraints, **options):
    return sk.Shield(*SPACES, constraints, **NAMES | {"parameters": {"cap [kW]": 9}} | options)


def inputs(count, seed=0):
    """Return observations and proposals, which idle often enough for starts to be allowed."""
    random = np.random.default_rng(seed)
    proposals = random.choice([0, 0, 0, 1, 2], count).tolist()
    return list(zip(random.uniform(0, 10, (count, 1)), proposals, strict=True))


def fates(shield, steps, **options):
    return [(d.status, d.action) for d in (shield.filter(*step, **options) for step in steps)]
