"""Taxis placed in a small room, and their actions by name."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.envs.warehouse import ACTIONS
from shieldkit_plugins import Clearance

ID = "shieldkit/Warehouse-v0"
ROOM = ["P......", ".......", "....#..", ".......", "......D"]


def scene(cells, velocities=None, rules=(), priority=None, shield=None, rows=ROOM, **options):
    """Return a shield and the observation of taxis on these cells."""
    env = gym.make(ID, map=rows, taxis=len(cells), **options)
    start = {"cells": cells, "velocities": velocities or [(0, 0)] * len(cells)}
    observation, _ = env.reset(seed=0, options=start)
    return sk.wrap(env, [Clearance(env, priority), *rules], **(shield or {})).shield, observation


def indices(*names):
    return np.array([ACTIONS.index(name) for name in names])


def named(action):
    return [ACTIONS[index] for index in np.ravel(action)]


def traffic(env, driver, steps=25):
    """Yield observations, proposals and what the shield made of them."""
    before, _ = env.reset(seed=3)
    for _ in range(steps):
        proposals = driver(before)
        after, _, _, _, info = env.step(proposals)
        assert not info["crashed"].any()
        yield before, proposals, info["shield"]["action"]
        before = after
