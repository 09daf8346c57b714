"""Holding out whole episodes, since neighbouring steps are too alike to test each other."""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array

#: An episode that is longer than this share of the log is cut into stretches.
LONGEST_SHARE = 1 / 20


def split_episodes(episodes: Array, held_out: int, seed: int) -> tuple[Array, Array]:
    """Return the rows to train on and at least `held_out` others, each in the log's order.

    `episodes` numbers each row's episode, as `Transitions.episodes` does. A very long episode is
    cut into stretches, which are kept whole, so that a log of one run can be split too.
    """
    size = len(episodes)
    longest = max(1, int(size * LONGEST_SHARE))
    age = np.arange(size) - np.searchsorted(episodes, episodes)
    stretches = np.cumsum(age % longest == 0) - 1
    lengths = np.bincount(stretches)
    order = np.random.default_rng(seed).permutation(len(lengths))
    count = np.searchsorted(np.cumsum(lengths[order]), held_out) + 1
    held = np.isin(stretches, order[:count])
    return np.flatnonzero(~held), np.flatnonzero(held)
