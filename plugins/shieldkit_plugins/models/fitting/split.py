"""Holding out whole episodes, since neighbouring steps are too alike to test each other."""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array


def split_episodes(
    episodes: Array, held_out: int, seed: int, longest: int | None = None
) -> tuple[Array, Array]:
    """Return the rows to train on and at least `held_out` others, each in the log's order.

    `episodes` numbers each row's episode, as `Transitions.episodes` does. An episode of more than
    `longest` steps, by default a twentieth of the log, is cut into stretches. These are kept whole,
    so that a log of one run can be split too.
    """
    size = len(episodes)
    longest = longest or max(1, size // 20)
    age = np.arange(size) - np.searchsorted(episodes, episodes)
    stretches = np.cumsum(age % longest == 0) - 1
    lengths = np.bincount(stretches)
    order = np.random.default_rng(seed).permutation(len(lengths))
    count = np.searchsorted(np.cumsum(lengths[order]), held_out) + 1
    held = np.isin(stretches, order[:count])
    return np.flatnonzero(~held), np.flatnonzero(held)
