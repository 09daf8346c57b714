"""A fitted network as a function of states: predictions, with or without history."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces import tensors, trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.network import Network, Shape

# Large batches go through the network in pieces of about this many state elements.
_PIECE = 2**20
# With fewer multiplications than this in a batch, NumPy is done before a GPU has started.
_WORTH_A_DEVICE = 2**23


class History(NamedTuple):
    """The buffer of recent embeddings, oldest first.

    Attributes:
        embeddings, controls: [B, length, ...].
        known: Which entries have been filled, [B, length]. Clearing a row starts an episode.
    """

    embeddings: Array
    controls: Array
    known: Array

    def push(self, embeddings: Array, controls: Array) -> None:
        for buffer, latest in zip(self, (embeddings, controls, True), strict=True):
            buffer[:, :-1], buffer[:, -1] = buffer[:, 1:], latest


class Forecast(NamedTuple):
    """One step of the ensemble.

    Attributes:
        states: The mean of the heads, [B, n].
        disagreement: The heads' variance, in units of the linear part's squared error, [B].
    """

    states: Array
    disagreement: Array


class Predictor:
    """Takes and returns NumPy arrays in float64. `device` None computes in NumPy.

    A dense network does so for small batches whatever the device.
    """

    def __init__(
        self, coding: Coding, weights: Mapping[str, Array], shape: Shape, device: Any
    ) -> None:
        self.coding, self.weights = coding, dict(weights)
        wide = {name: weight.astype(np.float64) for name, weight in weights.items()}
        self._network = self._for_few = Network(trees.moved(wide, device), shape)
        if device is not None and shape.image is None:
            self._for_few = Network(wide, shape)
        self._work = sum(weight.size for weight in wide.values())

    def history(self, size: int, length: int) -> History:
        embedding, controls = len(self.weights["embedding.bias"]), len(self.coding.action_mean)
        return History(
            np.zeros((size, length, embedding)),
            np.zeros((size, length, controls)),
            np.zeros((size, length), bool),
        )

    def step(self, states: Array, controls: Array) -> Array:
        """Return the next states, with no history. A rollout spends all its time here."""
        network, now, controls = self._placed(states, controls)
        heads = network.heads(network.view(now, network.embed(now)), controls)
        change = network.baseline(now, controls) + network.correction(heads)
        return self.coding.moved(states, tensors.moved(change, None))

    def forecast(self, states: Array, controls: Array, history: History | None = None) -> Forecast:
        """Step every head. A history is read, and then has this step added to it."""
        if history is None and len(states) > 1 and states.size > _PIECE:
            pieces = zip(*(np.array_split(a, 2) for a in (states, controls)), strict=True)
            halves = [self.forecast(*piece) for piece in pieces]
            return Forecast(*map(np.concatenate, zip(*halves, strict=True)))
        network, now, given = self._placed(states, controls)
        embeddings = network.embed(now)
        heads = network.heads(network.view(now, embeddings), given, _recalled(network, history))
        corrections = network.corrections(heads)
        mean = corrections.mean(0)
        apart = (corrections - mean) / network.weights["change.scale"]
        change, disagreement, embeddings = (
            tensors.moved(each, None)
            for each in (network.baseline(now, given) + mean, (apart**2).mean((0, 2)), embeddings)
        )
        if history is not None:
            history.push(embeddings, controls)
        return Forecast(self.coding.moved(states, change), disagreement)

    def outcomes(self, states: Array, controls: Array) -> Array:
        """Return the outcome decoder's outputs."""
        network, now, given = self._placed(states, controls)
        inputs = network.circumstances(now, given)
        outputs: Array = tensors.moved(network.readout("outcome", inputs), None)
        return outputs

    def habits(self, states: Array) -> Array:
        """Return the logits of each choice; or a `Box` action's means, then log deviations."""
        network, now, _ = self._placed(states, None)
        inputs = network.situation(now)
        outputs: Array = tensors.moved(network.readout("habit", inputs), None)
        return outputs

    def _placed(self, states: Array, controls: Array | None) -> tuple[Network, Any, Any]:
        """Return the network for a batch, with the standardised states and the controls."""
        network = self._for_few if len(states) * self._work < _WORTH_A_DEVICE else self._network
        now, device = self.coding.standard(states), network.device
        return network, tensors.moved(now, device), tensors.moved(controls, device)


def _recalled(network: Network, history: History | None) -> Any:
    if history is None:
        return None
    memory, (embeddings, controls, known) = None, trees.moved(tuple(history), network.device)
    for step in np.flatnonzero(history.known.any(axis=0)).tolist():
        memory = network.remember(embeddings[:, step], controls[:, step], memory)
        memory = memory * known[:, step, None]
    return memory
