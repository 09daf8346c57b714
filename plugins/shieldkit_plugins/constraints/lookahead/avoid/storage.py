"""What `Avoid` learns, on disk. It only proposes, so a file that is out of date is still safe."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from shieldkit import ConfigError
from shieldkit.model_files import load_model, reading, save_model
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.plans import Policy
from shieldkit_plugins.constraints.lookahead.model import Model

KIND, FORMAT = "recovery", 1


class Lesson(NamedTuple):
    """A policy, and the states [B, n] from which it was learned."""

    policy: Policy
    starts: Array


def save(path: str | os.PathLike[str], lesson: Lesson) -> None:
    save_model(path, KIND, FORMAT, lesson.policy._asdict() | {"starts": lesson.starts}, {})


def load(path: str | os.PathLike[str]) -> Lesson:
    arrays = load_model(path, KIND, FORMAT).arrays
    with reading(path, fault="is not a recovery that `Avoid.save` wrote"):
        columns = arrays["columns"].astype(np.int64, casting="safe")
        gains, starts = (arrays[name].astype(np.float64) for name in ("gains", "starts"))
        (size,), (_, width), (_, n) = columns.shape, gains.shape, starts.shape
        if width != size + 1 or ((columns < 0) | (columns >= n)).any():
            raise ValueError("its arrays do not fit together")
    return Lesson(Policy(columns, gains), starts)


def require_fit(lesson: Lesson, model: Model) -> None:
    theirs = lesson.starts.shape[1], len(lesson.policy.gains)
    if theirs != (ours := (model.size, model.executable.size)):
        raise ConfigError(
            f"{model.label} was given a recovery for {theirs[0]} observed numbers and {theirs[1]} "
            f"of the action, but the shield has {ours[0]} and {ours[1]}"
        )
