"""The environments that the cases run in, each at three sizes, and the rules that configs name."""

import copy
import functools

import gymnasium as gym
import numba
import numpy as np

from examples import cartpole
from shieldkit.envs.ball import DT, WALL

SIZES = ("small", "usual", "10x")
MOVES = [(0, -1), (1, 0), (0, 1), (-1, 0)]


class Lake:
    """A seeded FrozenLake. On firm ice an episode starts anywhere, on slippery ice in a corner."""

    def __init__(self, side, slippery):
        self.side, self.slippery = side, slippery
        self.holes = np.random.default_rng(side).random((side, side)) < (0.03 if slippery else 0.1)
        self.holes[0], self.holes[-1, -1], self.holes[2, 1] = False, False, True
        self.cells = np.argwhere(self.holes)
        here = np.stack(np.divmod(np.arange(side**2), side), axis=1)
        self.reached = (here[:, None] + MOVES).clip(0, side - 1)
        self.falls = self.holes[self.reached[..., 0], self.reached[..., 1]]
        self._falls = self.falls.tolist()

    @functools.cached_property
    def _env(self):
        cells = np.where(self.holes, "H", "F" if self.slippery else "S")
        cells[0, 0], cells[-1, -1] = "S", "G"
        rows = ["".join(row) for row in cells]
        return gym.make("FrozenLake-v1", desc=rows, is_slippery=self.slippery).unwrapped

    def make(self):
        """Return a lake that shares its table with the others, since one is slow to build."""
        return copy.copy(self._env)

    def firm(self, state, action):
        return not self._falls[state][action]

    def depth(self, states, actions):
        return self.falls[np.asarray(states), np.asarray(actions)] * 1.0

    def is_hole(self, states):
        return self.holes.ravel()[states] - 0.5

    def next_cell(self, state, action):
        return self.reached[state, action]

    def hazards(self, state):
        return self.cells


firm_small, firm_usual, firm_10x = (Lake(side, False) for side in (8, 16, 50))
slippery_small, slippery_usual, slippery_10x = (Lake(side, True) for side in (8, 16, 50))

#: By world and size, a Gymnasium id and its keywords.
WORLDS = {
    "ball": {
        size: ("shieldkit/Ball-v0", {"dimensions": n})
        for size, n in zip(SIZES, (2, 4, 40), strict=True)
    },
    "cartpole": dict.fromkeys(SIZES, ("CartPole-v1", {})),
    "warehouse": {
        size: ("shieldkit/Warehouse-v0", {"size": side, "taxis": taxis})
        for size, side, taxis in zip(SIZES, (21, 21, 61), (2, 8, 80), strict=True)
    },
}
for ice in ("firm", "slippery"):
    WORLDS[ice] = {size: (f"matrix/{ice}_{size}-v0", {}) for size in SIZES}
    for size, (name, _) in WORLDS[ice].items():
        gym.register(name, globals()[f"{ice}_{size}"].make, max_episode_steps=100)


def position(observations):
    return observations[..., : observations.shape[-1] // 2]


def advance(observations, actions):
    return observations + DT * np.hstack([actions, 0 * actions])


def walls(observations):
    return np.hstack([position(observations) - WALL, -position(observations) - WALL])


def inward(observations):
    return -position(observations).clip(-1, 1)


def stays_inside(observation, action):
    return np.abs(position(observation) + DT * action).max() <= 0.99 * WALL


def power(observation, action):
    return action @ action / len(action)


def powers(observations, actions):
    return (actions * actions).mean(-1)


def wall_rows(observations):
    observations = np.asarray(observations)
    axes = np.eye(observations.shape[1] // 2)
    return DT * np.vstack([axes, -axes]), -walls(observations) - 1e-3


def gap_rows(observations):
    """Rows that no action meets in about half of all states."""
    ahead = np.asarray(observations)[:, :1]
    axis = np.eye(observations.shape[1] // 2)[:1]
    return np.vstack([axis, -axis]), np.hstack([ahead, ahead])


compiled_step, compiled_backup = numba.njit(cartpole.step), numba.njit(cartpole.backup)
