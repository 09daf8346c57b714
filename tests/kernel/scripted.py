"""Rules for the reference shield, the same in each form that a plugin can take, and a plant."""

import json
import logging
from dataclasses import dataclass
from math import isfinite
from traceback import walk_stack

import gymnasium as gym
import numpy as np

import shieldkit as sk
from tests.kernel.reference import Broken

STATES, ACTIONS = 5, 4
# Rewards with a meaning. Any other one refuels.
CONTRADICTS, IS_COVERED, BREAKS = -1.0, -2.0, -3.0


class Trap:
    """Raises `KeyboardInterrupt` once, at the point of a step at which it is set."""

    point = sprung = None

    def __call__(self, point):
        if point == self.point:
            # The log asks the constraints what a fallback breaks, and which of them conflict.
            logging = any(frame.f_code.co_name == "_log" for frame, _ in walk_stack(None))
            self.point, self.sprung = None, "log" if logging else point
            raise KeyboardInterrupt


@dataclass
class Ceiling:
    """The action may not exceed a number that depends on the observation. None is a failure."""

    ceilings: list
    lying: bool
    trap: Trap
    soft: bool = False
    initial = None

    def ceiling(self, observation):
        self.trap("cost")
        if self.ceilings[int(observation)] is None:
            raise Broken
        return self.ceilings[int(observation)]

    def cost(self, observation, action, state):
        return action - self.ceiling(observation)

    def believed(self, observation, action, state):
        return -action % 2 if self.lying else self.cost(observation, action, state)

    def commit(self, observation, action, state):
        return None

    def observe(self, reward, state):
        return None, "right"


@dataclass
class Tank:
    """An action burns as much fuel. It cannot follow a step from the observation `blind`."""

    blind: int
    trap: Trap
    soft: bool = False
    initial = 4.0

    def cost(self, observation, action, state):
        return action - state

    believed = cost

    def commit(self, observation, action, state):
        self.trap("commit")
        if observation == self.blind or not isfinite(action):
            raise Broken
        return state - action

    def observe(self, reward, state):
        self.trap("observe")
        if reward == BREAKS:
            raise Broken
        model = {CONTRADICTS: "wrong", IS_COVERED: "covered"}.get(reward, "right")
        return state + (reward if reward > 0 else 0), model


def ceiling_as(form, rule):
    """Return a `Ceiling` as a constraint. All but a table carry twins that call everything safe."""

    def batched(self, observations, actions):
        pairs = zip(observations.tolist(), actions.reshape(-1).tolist(), strict=True)
        costs = [rule.cost(observation, action, None) for observation, action in pairs]
        observations[:], actions[:] = 0, 0  # they are private copies
        return np.array(costs, float)

    def by_row(self, observation, action):
        return rule.cost(observation, np.ravel(action).item(), None)

    def halfspaces(self, observations):
        return [[1.0]], [[rule.ceiling(observation)] for observation in observations.tolist()]

    def cost_all(self, observations):
        return [[rule.believed(o, a, None) for a in range(ACTIONS)] for o in observations.tolist()]

    base, members = {
        "batched": (sk.Constraint, {"cost": batched, "cost_all": cost_all}),
        "on device": (sk.Constraint, {"cost": batched, "cost_all": cost_all, "on_device": True}),
        "by row": (sk.RowConstraint, {"row_cost": by_row, "cost_all": cost_all}),
        "table": (sk.Constraint, {"cost": batched, "static": True}),
        "linear": (sk.LinearConstraint, {"halfspaces": halfspaces}),
    }[form]
    twins = {"cost_one": lambda *_: 0.0, "cost_each": lambda *_: [0.0] * ACTIONS}
    return type("Ceiling", (base,), {"name": "ceiling", **twins, **members})()


def tank_as(style, rule, linear):
    """Return a `Tank` as a constraint that hands over its next state in this style."""

    class TankConstraint(sk.LinearConstraint if linear else sk.Constraint):
        name = "tank"

        def initial_state(self):
            return rule.initial

        if linear:

            def halfspaces(self, observations):
                return [[1.0]], self.state[:, None]

        else:

            def cost(self, observations, actions):
                self.state -= actions  # a private copy
                return -self.state

        def commit(self, observations, actions):
            rows = zip(observations, actions.reshape(-1), self.state, strict=True)
            return self.handed_over([rule.commit(*row) for row in rows])

        def observe(self, outcome):
            results = [rule.observe(*row) for row in zip(outcome.reward, self.state, strict=True)]
            for row, (_, model) in enumerate(results):
                if model != "right":
                    outcome.report("it leaks", row, covered=model == "covered")
            return self.handed_over([state for state, _ in results])

        def foresees(self, *outcome):
            return True

        def handed_over(self, state):
            if style == "in place":
                self.state[:] = state
            elif style == "assigned":
                self.state = np.array(state)
            return state if style == "returned" else None

    return TankConstraint()


class PrefersLarge(sk.RiskScorer):
    name = "large"

    def __init__(self, trap):
        self.trap = trap

    def score(self, observations, actions, costs):
        self.trap("score")
        return -actions.reshape(-1)


class Disk(logging.Handler):
    """Keeps the audit records, as the reference words them, unless it is full."""

    full = False

    def __init__(self, trap):
        super().__init__()
        self.trap, self.records = trap, []

    def emit(self, record):
        self.trap("log")
        if self.full:
            raise OSError("No space left on device")
        fields = json.loads(record.getMessage())
        if fields["event"] in ("outcome", "model_error", "override"):
            self.records.append((fields["env"], fields["event"]))
        elif fields["event"] == "update":
            self.records.append(("update",))
        elif fields["event"] in ("step", "intervention"):
            executed = fields["executed"] and float(np.ravel(fields["executed"])[0])
            self.records.append((fields["env"], sk.Status[fields["status"].upper()], executed))


class Plant(gym.Env):
    """Goes where the test says, and remembers what it executed."""

    observation_space = gym.spaces.Discrete(STATES)

    def __init__(self, action_space, trap):
        self.action_space, self.trap = action_space, trap
        self.following, self.executed = (0, 0.0), []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.trap("step")
        self.executed.append(np.ravel(action).item())
        return *self.following, False, False, {}
