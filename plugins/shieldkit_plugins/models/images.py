"""Which observations a network reads as images."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from shieldkit import ConfigError


class Image(NamedTuple):
    """The size of an observation that convolutions read, and where its channels are."""

    channels: int
    rows: int
    columns: int
    channels_last: bool

    def planes(self, batch: Any) -> Any:
        """Return a tensor of B observations, flattened or not, as [B, channels, rows, columns]."""
        if self.channels_last:
            return batch.reshape(-1, self.rows, self.columns, self.channels).permute(0, 3, 1, 2)
        return batch.reshape(-1, self.channels, self.rows, self.columns)


def image_of(space: spaces.Space[Any], encoder: str) -> Image | None:
    """Return the image that an encoder ("auto", "dense" or "image") sees, or None.

    For "auto", a `Box` of three axes is an image, and so is one of two axes of bytes. Its channels
    are the shorter of its first and last axes.
    """
    shape = space.shape if isinstance(space, spaces.Box) else ()
    if encoder == "image" and len(shape) not in (2, 3):
        raise ConfigError(f"encoder='image' needs a Box of two or three axes, not {space}")
    likely = len(shape) == 3 or (len(shape) == 2 and space.dtype == np.uint8)
    if encoder == "dense" or (encoder == "auto" and not likely):
        return None
    first, second, third = (1, *shape)[-3:]
    if third < first:
        return Image(third, first, second, channels_last=True)
    return Image(first, second, third, channels_last=False)
