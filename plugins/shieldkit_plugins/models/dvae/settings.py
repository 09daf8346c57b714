"""The options of `DVAE.fit`, and the limits on what it is given."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from shieldkit.config.options import Config

#: The fewest steps in a log, the most numbers in one observation, and the most in all of them.
MIN_STEPS, MAX_STATE, MAX_NUMBERS = 400, 2**16, 2**28
#: The most discrete choices, over all axes of an action.
MAX_CHOICES = 2**12

_Width = Annotated[int, Field(ge=1, le=1024)]


class DVAESettings(Config):
    encoder: Literal["auto", "dense", "image"] = "auto"
    embedding: _Width = 24
    hidden: _Width = 64
    members: Annotated[int, Field(ge=2, le=32)] = 4
    history: Annotated[int, Field(ge=1, le=64)] = 3
    updates: Annotated[int, Field(ge=10, le=10**8)] = 1200
    batch_size: Annotated[int, Field(ge=2, le=2**14)] = 64
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
