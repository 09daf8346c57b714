"""Which of a log's steps to learn from, and which to hold out."""

from __future__ import annotations

import numpy as np

from shieldkit import Transitions
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array


def shows_dynamics(log: Transitions) -> Array:
    """Return which steps show the dynamics. What follows an ending is often a wreck or a reset."""
    restarts = holds_next_start(log)
    for ends in (restarts | log.terminated | log.truncated, restarts):
        if ends.mean() <= 0.5:
            return ~ends
    return np.ones(len(log), bool)


def holds_next_start(log: Transitions) -> Array:
    """Return which steps end an episode, and give the next one's start as their outcome."""
    last = np.flatnonzero(np.diff(log.episodes))
    after, start = trees.take(log.next_observations, last), trees.take(log.observations, last + 1)
    found = np.zeros(len(log), bool)
    found[last] = (trees.flat_rows(after) == trees.flat_rows(start)).all(axis=1)
    return found


def ages(episodes: Array) -> Array:
    """Return how many steps of its episode come before each."""
    return np.arange(len(episodes)) - np.searchsorted(episodes, episodes)


def split_episodes(
    episodes: Array, held_out: int, seed: int, longest: int | None = None
) -> tuple[Array, Array]:
    """Return the rows to train on and at least `held_out` others, each in the log's order.

    Whole episodes are held out, since neighbouring steps are too alike to test each other.
    `episodes` numbers each row's episode, as `Transitions.episodes` does. An episode of more than
    `longest` steps, by default a twentieth of the log, is cut into stretches. These are kept whole,
    so that a log of one run can be split too.
    """
    size = len(episodes)
    longest = longest or max(1, size // 20)
    stretches = np.cumsum(ages(episodes) % longest == 0) - 1
    lengths = np.bincount(stretches)
    order = np.random.default_rng(seed).permutation(len(lengths))
    count = np.searchsorted(np.cumsum(lengths[order]), held_out) + 1
    held = np.isin(stretches, order[:count])
    return np.flatnonzero(~held), np.flatnonzero(held)
