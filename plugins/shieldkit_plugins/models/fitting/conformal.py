"""Split conformal bounds: how large an error to expect, from errors on held-out steps."""

from __future__ import annotations

import math

import numpy as np

from shieldkit import InvalidInput
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The share of a log that is held out, and the most that a small rate can raise it to.
HELD_OUT_SHARE = 0.25
MAX_HELD_OUT_SHARE = 0.5


def scores_needed(rate: float, name: str = "miss_rate") -> int:
    """Return the fewest held-out scores that can support a rate."""
    if not isinstance(rate, float | np.floating) or not 1e-12 <= rate < 1:
        raise InvalidInput(f"{name} must be between 0 and 1, such as 0.001; received {show(rate)}")
    return max(1, math.ceil(1 / float(rate) - 1 - 1e-9))


def held_out_size(steps: int, rate: float, name: str = "miss_rate") -> int:
    """Return how many of a log's steps to hold out, or raise if it is too short for the rate."""
    needed, most = scores_needed(rate, name), int(steps * MAX_HELD_OUT_SHARE)
    if needed > most:
        raise InvalidInput(
            f"{name}={rate:g} needs {needed:,} held-out steps, so a log of "
            f"{math.ceil(needed / MAX_HELD_OUT_SHARE):,}, and this one has {steps:,}; log more "
            f"steps, or raise {name} above 1/{most + 1}"
        )
    return max(needed, int(steps * HELD_OUT_SHARE))


def conformal_bound(scores: Array, rate: float) -> float:
    """Return a value that a new score exceeds with probability at most `rate`.

    It is the ceil((n + 1)(1 - rate))-th smallest of the n scores. The new score must be
    exchangeable with them, so none of them may have been trained on. NaN counts as the largest.
    """
    if len(scores) < (needed := scores_needed(rate)):
        raise InvalidInput(
            f"a rate of {rate:g} needs {needed:,} held-out steps; there are {len(scores):,}"
        )
    rank = math.ceil((len(scores) + 1) * (1 - rate) - 1e-9)
    return float(np.sort(scores)[min(max(rank, 1), len(scores)) - 1])
