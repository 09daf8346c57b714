"""From observations to the numbers that a learner reads its values from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from shieldkit import ConfigError
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.fitting.features import observation_features

#: The most weights in a network's first dense layer.
MAX_WEIGHTS = 2**28
# Channels, kernel, stride and padding. Frames shrink quickly; small planes keep every cell.
_FOR_FRAMES = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_FOR_PLANES = ((16, 3, 1, 1), (32, 3, 1, 1))
_SMALLEST_FRAME = 36


def features(space: spaces.Space[Any], observations: Any) -> Array:
    """Return a batch of observations as one new array, in the form that replay stores.

    Images keep their dtype, and a `Discrete` observation is an index until it reaches the network.
    """
    if isinstance(space, spaces.Box):
        return np.array(observations, np.float32 if space.dtype == np.float64 else space.dtype)
    if isinstance(space, spaces.Discrete):
        return np.asarray(observations, np.int64) - int(space.start)
    return _flattened(space, observations)


def _flattened(space: spaces.Space[Any], batch: Any) -> Array:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.hstack([_flattened(part, batch[key]) for key, part in parts])
    flat = observation_features(space, np.asarray(batch))
    return np.multiply(flat, _scale(space), dtype=np.float32)


def _scale(space: spaces.Space[Any]) -> float:
    """Return the factor that brings bytes into 0 to 1. Other numbers are left as they are."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return 1 / max(float(space.high.max()), 1) if is_bytes else 1.0  # type: ignore[attr-defined]


class Network(nn.Module):
    """Convolutions if the observation is an image, then dense ReLU layers, then `outputs` numbers.

    With `encoder="auto"`, a `Box` of three axes is an image, and so is one of two axes of bytes.
    Its channels are the shorter of its first and last axes.
    """

    def __init__(
        self, space: spaces.Space[Any], hidden: Sequence[int], outputs: int, encoder: str
    ) -> None:
        super().__init__()
        shape = space.shape if isinstance(space, spaces.Box) else ()
        if encoder == "image" and len(shape) not in (2, 3):
            raise ConfigError(f"encoder='image' needs a Box of two or three axes, not {space}")
        pictured = len(shape) == 3 or (len(shape) == 2 and space.dtype == np.uint8)
        self._scale = _scale(space)
        self._states = int(space.n) if isinstance(space, spaces.Discrete) else 0
        self._channels_last = len(shape) == 3 and shape[2] < shape[0]
        self.convolutions, width = None, _width(space)
        if encoder == "image" or (encoder == "auto" and pictured):
            planes = (shape[2], *shape[:2]) if self._channels_last else (1, *shape)[-3:]
            self.convolutions, width = _convolutions(*planes)
        if max(a * b for a, b in pairwise([width, *hidden, outputs])) > MAX_WEIGHTS:
            raise ConfigError(
                f"{width:,} inputs and hidden={list(hidden)} need a layer of more than "
                f"{MAX_WEIGHTS:,} weights; shrink the observation or the layers"
            )
        self.layers = nn.ModuleList(nn.Linear(*s) for s in pairwise([width, *hidden, outputs]))
        # Looked up once: at these sizes, a module's bookkeeping costs as much as its arithmetic.
        self._dense: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]
        self._rescaled = False

    def rescale(self, shift: Array, gain: Array) -> None:
        """Read a vector observation as `(observation - shift) * gain` from now on."""
        for name, values in (("shift", shift), ("gain", gain)):
            self.register_buffer(name, torch.tensor(values).to(self._dense[0][0]))
        self._rescaled = True

    def forward(self, batch: Tensor) -> Tensor:
        if self._states:
            batch = nn.functional.one_hot(batch, self._states)
        if self._rescaled:
            batch = (batch - self.get_buffer("shift")) * self.get_buffer("gain")
        else:
            batch = batch.float() if self._scale == 1 else batch * self._scale
        if self.convolutions is not None:
            if self._channels_last:
                batch = batch.permute(0, 3, 1, 2)
            batch = self.convolutions(batch if batch.ndim == 4 else batch[:, None])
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
        layers += [nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU(inplace=True)]
        channels, sides = width, tuple((s + 2 * padding - kernel) // stride + 1 for s in sides)
    return nn.Sequential(*layers), channels * math.prod(sides)


def _width(space: spaces.Space[Any]) -> int:
    """Return how many numbers a dense layer is given for one observation."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_width, space.values() if isinstance(space, spaces.Dict) else space))
    if space.shape is None:
        raise ConfigError(
            f"a network reads only numbers of a fixed shape, not {space}; leave that part out, as "
            "gymnasium.wrappers.FilterObservation does"
        )
    return int(space.n) if isinstance(space, spaces.Discrete) else math.prod(space.shape)


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Seed the layers made inside, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
