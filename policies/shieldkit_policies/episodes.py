"""What a learner remembers of each episode that it finished."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array


class Episode(NamedTuple):
    """One finished episode.

    Attributes:
        step: The learner's steps so far, when it ended.
        length: Its own steps.
        total_reward: Its return, undiscounted.
        terminated: False if it was only truncated.
        violations: Steps flagged by `sk.wrap`'s `violation` function, or else by the
            environment's `info["violation"]`.
        interventions: Steps at which the shield replaced the learner's proposal.
        restricted: Steps at which the shield's mask left the learner fewer than all actions.
    """

    step: int
    length: int
    total_reward: float
    terminated: bool
    violations: int
    interventions: int
    restricted: int


def violation_in(info: Mapping[str, Any]) -> Any:
    """Return a step's verdict, or a vector of them. None means that nobody counts violations."""
    report = info.get("shield")
    return report["violation"] if report and "violation" in report else info.get("violation")


def as_array(episodes: Sequence[Episode]) -> Array:
    return np.array(episodes, np.float64).reshape(-1, len(Episode._fields))


def from_array(array: Array) -> list[Episode]:
    return [
        Episode(int(step), int(length), total, bool(terminated), *map(int, counts))
        for step, length, total, terminated, *counts in array.tolist()
    ]
