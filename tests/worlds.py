"""Small worlds and components that several test files use."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import MAPS

import shieldkit as sk
from shieldkit_plugins import GridMoves, ManhattanHazard

CLIFF_MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]
LAKE_MOVES = [(0, -1), (1, 0), (0, 1), (-1, 0)]
LAKE = MAPS["8x8"]
TAXI = next(name for name in ("Taxi-v4", "Taxi-v3") if name in gym.registry)

CLIFF_TOML = """\
format = 1
seed = 3

[[constraints]]
type = "manhattan_hazard"
name = "cliff"
hazards = [[3, 1], [3, 2], [3, 3], [3, 4], [3, 5], [3, 6], [3, 7], [3, 8], [3, 9], [3, 10]]
grid = { shape = [4, 12], moves = [[-1, 0], [0, 1], [1, 0], [0, -1]] }
"""


def cliff_hazard(**options):
    cells = [(3, column) for column in range(1, 11)]
    return ManhattanHazard(cells, GridMoves((4, 12), CLIFF_MOVES), **options)


def lake_hazard():
    holes = [(r, c) for r, row in enumerate(LAKE) for c, cell in enumerate(row) if cell == "H"]
    return ManhattanHazard(holes, GridMoves((8, 8), LAKE_MOVES))


def shield_of(*constraints, states=5, actions=3, **options):
    """A shield on small `Discrete` spaces. Either space may be given whole instead."""
    spaces = [gym.spaces.Discrete(s) if isinstance(s, int) else s for s in (states, actions)]
    return sk.Shield(*spaces, constraints, **options)


def forbid(*actions, name="forbid", **options):
    return sk.allow(lambda obs, action: action not in actions, name=name, **options)


def records(path, event="intervention"):
    """Read a log with a parser that accepts strict JSON only."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = [
        json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()
    ]
    return [line for line in lines if line["event"] == event]


class Fuel(sk.Constraint):
    """Action a burns a units, and an episode has `tank` of them. A reward refuels."""

    name = "fuel"

    def __init__(self, tank=3):
        self.tank = tank

    def initial_state(self):
        return self.tank

    def cost(self, observations, actions):
        return actions - self.state

    def commit(self, observations, actions):
        return self.state - actions

    def observe(self, outcome):
        return self.state + np.nan_to_num(outcome.reward)


class Counter(gym.Env):
    """Observes its step count, ends after `length` steps, and remembers what it executed."""

    def __init__(self, length=3, actions=None, reward=0.0):
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.action_space = actions or gym.spaces.Discrete(3)
        self.length, self.reward, self.episodes = length, reward, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append([])
        return 0, {}

    def step(self, action):
        self.episodes[-1].append(np.asarray(action).tolist())
        count = len(self.episodes[-1])
        return count, self.reward, count == self.length, False, {}
