"""The untrained network for given spaces and settings."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.network import MAX_DIRECT, Shape
from shieldkit_plugins.models.dvae.settings import DVAESettings
from shieldkit_plugins.models.images import image_of

_CHANNELS = 16
# Convolutions halve an image until no side is longer than this.
_SMALL_SIDE = 8
#: The small decoders, which are trained once the dynamics are.
DECODERS = ("outcome", "habit")
#: What the outcome decoder gives for a step.
LAST_REWARD, TERMINATION, SPREAD = range(3)
#: After those come the logits of the reward's levels, of which there are this many.
REWARD, LEVELS = slice(3, None), 16


def shape_of(coding: Coding, encoder: str) -> Shape:
    image = image_of(coding.observation_space, encoder)
    return Shape(image, direct=image is None and len(coding.mean) <= MAX_DIRECT)


def initial_weights(
    coding: Coding, shape: Shape, settings: DVAESettings, seed: int
) -> dict[str, Array]:
    """Return every weight that is trained by descent."""
    random, weights = np.random.default_rng([seed, 3]), {}

    def drawn(fan_in: int, *size: int) -> Array:
        return random.uniform(-1, 1, size) / math.sqrt(fan_in)

    def layer(name: str, inputs: int, outputs: int) -> None:
        weights[f"{name}.weight"] = drawn(inputs, inputs, outputs)
        weights[f"{name}.bias"] = drawn(inputs, outputs)

    size = width = len(coding.mean)
    if shape.image is not None:
        channels, *sides = shape.image[:3]
        depth = 0
        while not depth or max(sides) > _SMALL_SIDE:
            weights[f"convolution.{depth}.weight"] = drawn(channels * 3, _CHANNELS, channels, 3, 3)
            weights[f"convolution.{depth}.bias"] = np.zeros(_CHANNELS)
            sides = [(side + 1) // 2 for side in sides] if depth else sides
            channels, depth = _CHANNELS, depth + 1
        width = channels * math.prod(sides)

    hidden, embedding, controls = settings.hidden, settings.embedding, len(coding.action_mean)
    memory, heads = max(1, hidden // 2), settings.members * hidden
    direct = size * shape.direct
    layer("encoder", width, hidden)
    layer("embedding", hidden, embedding)
    layer("spread", hidden, embedding)
    weights["spread.bias"] -= 4  # the logarithm of a deviation
    layer("decoder", embedding, hidden)
    layer("reconstruction", hidden, size)
    layer("memory", embedding + controls, 4 * memory)
    weights["memory.loop"] = drawn(memory, memory, 4 * memory)
    layer("heads", embedding + direct + controls, heads)
    weights["heads.memory"] = 0.1 * drawn(memory, memory, heads)
    weights["change.weight"] = drawn(hidden, settings.members, hidden, size)

    habits = controls if isinstance(coding.actions, DiscreteActions) else 2 * controls
    for name, inputs, outputs in (
        ("outcome", (2 * direct or embedding) + controls, 3 + LEVELS),
        ("habit", direct or embedding, habits),
    ):
        names, widths = (f"{name}.1", f"{name}.2", name), (inputs, hidden, hidden, outputs)
        for each, sizes in zip(names, pairwise(widths), strict=True):
            layer(each, *sizes)
    return weights
