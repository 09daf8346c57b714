"""From observations to the numbers that a learner reads its values from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from shieldkit import ConfigError
from shieldkit.spaces import trees
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.images import image_of

#: The most weights in a network's first dense layer.
MAX_WEIGHTS = 2**28
# Channels, kernel, stride and padding. Frames shrink quickly; small planes keep every cell.
_FOR_FRAMES = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_FOR_PLANES = ((16, 3, 1, 1), (32, 3, 1, 1))
_SMALLEST_FRAME = 36


def _scale(space: spaces.Space[Any]) -> float:
    """Return the factor that brings bytes into 0 to 1. Other numbers are left as they are."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return 1 / max(float(space.high.max()), 1) if is_bytes else 1.0  # type: ignore[attr-defined]


class Network(nn.Module):
    """Convolutions if the observation is an image, then dense ReLU layers, then the outputs."""

    def __init__(
        self, space: spaces.Space[Any], hidden: Sequence[int], outputs: int, encoder: str
    ) -> None:
        super().__init__()
        self._layout = layout = Layout(space, "a network", one_hot=True)
        self._scale, self._image = _scale(space), image_of(space, encoder)
        self._states = int(space.n) if isinstance(space, spaces.Discrete) else 0
        self.convolutions, width = None, layout.size
        if self._image is not None:
            self.convolutions, width = _convolutions(*self._image[:3])
        if max(a * b for a, b in pairwise([width, *hidden, outputs])) > MAX_WEIGHTS:
            raise ConfigError(
                f"{width:,} inputs and hidden={list(hidden)} need a layer of more than "
                f"{MAX_WEIGHTS:,} weights; shrink the observation or the layers"
            )
        self.layers = nn.ModuleList(
            nn.Linear(*s, dtype=torch.float32) for s in pairwise([width, *hidden, outputs])
        )
        # Looked up once: at these sizes, a module's bookkeeping costs as much as its arithmetic.
        self._dense: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]
        self._rescaled = False

    def features(self, observations: Any) -> Array:
        """Return a batch of observations as one new array, in the form that replay stores.

        Images keep their dtype, and a `Discrete` observation is an index until `forward`.
        """
        space = self._layout.space
        if isinstance(space, spaces.Box):
            return np.array(observations, np.float32 if space.dtype == np.float64 else space.dtype)
        if isinstance(space, spaces.Discrete):
            return np.asarray(observations, np.int64) - int(space.start)
        rows = self._layout.flatten(trees.moved(observations, None))
        return np.multiply(rows, self._column_scales, dtype=np.float32)

    @cached_property
    def _column_scales(self) -> Array:
        return self._layout.per_column(map(_scale, self._layout.leaves.values()))

    def rescale(self, shift: Array, gain: Array) -> None:
        """Read a vector observation as `(observation - shift) * gain` from now on."""
        for name, values in (("shift", shift), ("gain", gain)):
            self.register_buffer(name, self._dense[0][0].new_tensor(values))
        self._rescaled = True

    def forward(self, batch: Tensor) -> Tensor:
        if self._states:
            batch = nn.functional.one_hot(batch, self._states)
        if self._rescaled:
            batch = (batch - self.get_buffer("shift")) * self.get_buffer("gain")
        else:
            batch = batch.float() if self._scale == 1 else batch.float() * self._scale
        if self._image is not None and self.convolutions is not None:
            batch = self.convolutions(self._image.planes(batch))
        if batch.ndim != 2:
            batch = batch.reshape(len(batch), -1)
        for weight, bias in self._dense[:-1]:
            batch = nn.functional.linear(batch, weight, bias).relu_()
        return nn.functional.linear(batch, *self._dense[-1])


def _convolutions(channels: int, *sides: int) -> tuple[nn.Sequential, int]:
    """Return the layers, and how many numbers come out of them."""
    layers: list[nn.Module] = []
    plan = _FOR_FRAMES if min(sides) >= _SMALLEST_FRAME else _FOR_PLANES
    for width, kernel, stride, padding in plan:
        convolution = nn.Conv2d(channels, width, kernel, stride, padding, dtype=torch.float32)
        layers += [convolution, nn.ReLU(inplace=True)]
        channels, sides = width, tuple((s + 2 * padding - kernel) // stride + 1 for s in sides)
    return nn.Sequential(*layers), channels * math.prod(sides)


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Make seeded layers on the CPU, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield
