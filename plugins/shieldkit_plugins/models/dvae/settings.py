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
    """The settings of `DVAE.fit`. `shieldkit fit` takes them as `--set KEY=VALUE`."""

    encoder: Literal["auto", "dense", "image"] = "auto"
    """With "auto", a `Box` of three axes, or of two axes of bytes, is read as an image."""
    embedding: _Width = 24
    """The size of a state's embedding."""
    hidden: _Width = 64
    """The width of the layers."""
    members: Annotated[int, Field(ge=2, le=32)] = 4
    """The number of heads, whose disagreement is the uncertainty."""
    history: Annotated[int, Field(ge=1, le=64)] = 3
    """The steps that the LSTM reads in a dream. A shield's own history is found from the log."""
    updates: Annotated[int, Field(ge=10, le=10**8)] = 1200
    """The batches that train the dynamics, and then each decoder."""
    batch_size: Annotated[int, Field(ge=2, le=2**14)] = 64
    """The stretches of steps in a batch."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The size of the optimiser's steps."""
