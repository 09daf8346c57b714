"""The point-mass job: twelve second-order barrier rows, and a controller that aims at obstacles.

For a barrier b(position) >= 0 with both gains 1, a row reads b'' + 2 b' + b >= 0.
"""

import gymnasium as gym
import numba
import numpy as np

import shieldkit as sk
from shieldkit.envs.point_mass import CENTRES, RADIUS, WALL
from shieldkit_plugins import Halfspaces


def _coefficients():
    """Each entry of G and h is a polynomial in the state: return its weights on the monomials.

    The monomials are x, y, vx, vy, the shared quadratic term, and 1.
    """
    normals, offsets = np.zeros((6, 12, 2)), np.zeros((6, 12))
    normals[0, :8, 0] = normals[1, :8, 1] = -2
    normals[5] = np.vstack([2 * CENTRES, np.eye(2), -np.eye(2)])
    offsets[:2] = np.hstack([-2 * CENTRES.T, -np.eye(2), np.eye(2)])
    offsets[2:4] = 2 * offsets[:2]
    offsets[4, :8] = 1
    offsets[5] = np.concatenate([(CENTRES**2).sum(axis=1) - RADIUS**2, np.full(4, WALL)])
    return np.hstack([normals.reshape(6, 24), offsets])


_WEIGHTS = _coefficients()
_LINEAR, _SHARED, _CONSTANT = _WEIGHTS[:4].copy(), _WEIGHTS[4], _WEIGHTS[5]
_QUADRATIC = np.kron([[1.0, 2.0], [2.0, 2.0]], np.eye(2))
_SUMMED = np.tile(_SHARED, (4, 1))


def numpy_rows(states):
    rows = states.dot(_LINEAR) + (states.dot(_QUADRATIC) * states).dot(_SUMMED) + _CONSTANT
    return rows[:, :24].reshape(-1, 12, 2), rows[:, 24:]


@numba.njit
def numba_rows(states):
    normals, offsets = np.zeros((len(states), 12, 2)), np.empty((len(states), 12))
    for i in range(len(states)):
        x, y, vx, vy = states[i, 0], states[i, 1], states[i, 2], states[i, 3]
        for k in range(8):
            dx, dy = x - CENTRES[k, 0], y - CENTRES[k, 1]
            normals[i, k, 0], normals[i, k, 1] = -2 * dx, -2 * dy
            barrier = dx * dx + dy * dy - RADIUS * RADIUS
            offsets[i, k] = 2 * (vx * vx + vy * vy) + 4 * (dx * vx + dy * vy) + barrier
        for axis in range(2):
            ahead = states[i, axis] + 2 * states[i, 2 + axis]
            normals[i, 8 + axis, axis], offsets[i, 8 + axis] = 1, WALL - ahead
            normals[i, 10 + axis, axis], offsets[i, 10 + axis] = -1, WALL + ahead
    return normals, offsets


def visited(steps, seed=0):
    """Return the states and proposals of a shielded run, and the crashes in it."""
    env = sk.wrap(gym.make("shieldkit/PointMass-v0"), [Halfspaces(numba_rows)])
    generator = np.random.default_rng(seed)
    states, proposals, crashes = [], [], 0
    state, _ = env.reset(seed=seed)
    for step in range(steps):
        if not step % 100:
            target = CENTRES[generator.integers(8)] + generator.uniform(-0.3, 0.3, 2)
        proposal = np.clip(target - state[:2] - state[2:], -1, 1)
        states.append(state)
        proposals.append(proposal)
        state, _, terminated, truncated, _ = env.step(proposal)
        crashes += terminated
        if terminated or truncated:
            state, _ = env.reset()
    return np.array(states), np.array(proposals), crashes
