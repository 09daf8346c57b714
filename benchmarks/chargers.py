"""Six chargers, each off or from 6 to 32 A, with 60 A in all: a safe set in 64 pieces."""

import itertools

import numpy as np
from gymnasium.spaces import Box, Discrete

import shieldkit as sk
from shieldkit_plugins import Halfspaces

COUNT, LEAST, MOST, TOTAL = 6, 6, 32, 60


def off_or_enough(observation, currents):
    return bool(((currents == 0) | (currents >= LEAST)).all())


#: The ways in which a user might write it.
WRITINGS = {
    "one yes/no rule": lambda: [sk.allow(lambda o, a: off_or_enough(o, a) and a.sum() <= TOTAL)],
    "an untraced yes/no rule and a half-space": lambda: [
        sk.allow(off_or_enough, trace=False),
        Halfspaces(np.ones((1, COUNT)), [TOTAL]),
    ],
    "one untraced yes/no rule": lambda: [
        sk.allow(lambda o, a: off_or_enough(o, a) and a.sum() <= TOTAL, trace=False)
    ],
    "two limits": lambda: [
        sk.limit(lambda o, a: np.minimum(a, LEAST - a), at_most=0, name="off or enough"),
        sk.limit(lambda o, a: a.sum(), at_most=TOTAL, name="total"),
    ],
}


def shield(writing):
    return sk.Shield(Discrete(1), Box(0, MOST, (COUNT,)), WRITINGS[writing]())


def proposals(count, seed=0):
    """Return unsafe proposals, from light demands to heavy ones."""
    random = np.random.default_rng(seed)
    drawn = random.uniform(0, MOST, (2 * count, COUNT)) * random.uniform(0.3, 1, (2 * count, 1))
    return np.array([a for a in drawn if not off_or_enough(0, a) or a.sum() > TOTAL][:count])


def least_distances(wishes):
    """Try every choice of chargers. Those that are on give up the same, found by bisection."""
    on = np.array(list(itertools.product([0, 1], repeat=COUNT)))
    wishes = wishes[:, None]
    low, high = np.zeros((len(wishes), len(on), 1)), np.full((len(wishes), len(on), 1), MOST)
    for _ in range(50):
        cut = (low + high) / 2
        over = (on * np.clip(wishes - cut, LEAST, MOST)).sum(axis=2, keepdims=True) > TOTAL
        low, high = np.where(over, cut, low), np.where(over, high, cut)
    return np.linalg.norm(on * np.clip(wishes - high, LEAST, MOST) - wishes, axis=2).min(axis=1)


def excess_distances(writing, wishes):
    """Return how much further than the nearest safe action each correction is, as a share."""
    actions = shield(writing).filter_batch(np.zeros(len(wishes), int), wishes).action
    return np.linalg.norm(actions - wishes, axis=1) / least_distances(wishes) - 1
