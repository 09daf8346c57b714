"""The DVAE's arithmetic, over weights that are NumPy arrays or torch tensors.

Training runs it in torch. A dense model on the CPU is stepped in NumPy, which takes a fraction of
the time for the small batches that a shield asks about. All rows are standardised:

    state ─┬─ encoder ─ embedding ─┬─ heads ─ + ─ next state
           │                       └─ LSTM ─┘ │
           └─ linear part ────────────────────┘
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces import tensors
from shieldkit_plugins.models.images import Image

#: States with more elements than this reach the heads through their embedding alone.
MAX_DIRECT = 1024


class Shape(NamedTuple):
    """How a state is read.

    Attributes:
        image: How convolutions read it, if they do.
        direct: Whether the state itself is an input of the heads and of the linear part.
    """

    image: Image | None
    direct: bool


class Network:
    """Layers by name. `name.weight` is [inputs, outputs], and `name.bias` is [outputs]."""

    def __init__(self, weights: Mapping[str, Any], shape: Shape) -> None:
        self.weights, self.shape = dict(weights), shape
        self.device = tensors.device_of(weights["heads.weight"])
        self._numpy = self.device is None

    @property
    def xp(self) -> Any:
        return np if self._numpy else tensors.namespace(self.weights["heads.weight"])

    def dense(self, name: str, inputs: Any) -> Any:
        weight, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return inputs @ weight + bias if self._numpy else bias.addmm(inputs, weight)

    def hidden(self, name: str, inputs: Any) -> Any:
        return self._rectified(self.dense(name, inputs))

    def join(self, *parts: Any) -> Any:
        return self.xp.concat(parts, axis=1)

    def encoded(self, states: Any) -> Any:
        """Return the encoder's last layer, from which an embedding's mean and spread are read."""
        if self.shape.image is not None:
            states = self._convolved(self.shape.image.planes(states))
        return self.hidden("encoder", states)

    def embed(self, states: Any) -> Any:
        return self.dense("embedding", self.encoded(states))

    def reconstruct(self, embeddings: Any) -> Any:
        return self.dense("reconstruction", self.hidden("decoder", embeddings))

    def view(self, states: Any, embeddings: Any) -> Any:
        """Return what the heads are told of a state."""
        return self.join(embeddings, states) if self.shape.direct else embeddings

    def remember(self, embeddings: Any, controls: Any, memory: Any = None) -> Any:
        """Advance the LSTM by one step. Its memory is [B, 2 * width]: output, then cell."""
        xp, gates = self.xp, self.dense("memory", self.join(embeddings, controls))
        width = gates.shape[1] // 4
        if memory is not None:
            gates = gates + memory[:, :width] @ self.weights["memory.loop"]
        gates = xp.tanh(gates)
        opened = 0.5 * gates[:, width:] + 0.5  # the logistic function
        cell = opened[:, :width] * gates[:, :width]
        if memory is not None:
            cell = cell + opened[:, width : 2 * width] * memory[:, width:]
        return self.join(opened[:, 2 * width :] * xp.tanh(cell), cell)

    def baseline(self, states: Any, controls: Any) -> Any:
        """Return the change that the linear part predicts, [B, n]."""
        if not self.shape.direct:
            return 0 * states
        change = self.dense("linear", self.join(states, controls))
        if "saturation.weight" in self.weights:
            (low, high), xp = self.weights["saturation.bounds"], self.xp
            predicted = states + change
            excess = predicted - xp.minimum(xp.maximum(predicted, low), high)
            change = change + excess @ self.weights["saturation.weight"]
        return change

    def heads(self, view: Any, controls: Any, memory: Any = None) -> Any:
        """Return the hidden layers of all heads side by side, [B, members * width]."""
        sums = self.dense("heads", self.join(view, controls))
        if memory is not None:
            sums = sums + memory[:, : memory.shape[1] // 2] @ self.weights["heads.memory"]
        return self._rectified(sums)

    def corrections(self, heads: Any) -> Any:
        """Return each head's correction to the linear part, [members, B, n]."""
        members, width, _ = (weight := self.weights["change.weight"]).shape
        apart = heads.reshape(len(heads), members, width).swapaxes(0, 1)
        return (apart @ weight) * self.weights["change.scale"]

    def correction(self, heads: Any) -> Any:
        """Return the mean of `corrections`, in one product."""
        members, _, size = (weight := self.weights["change.weight"]).shape
        return (heads @ weight.reshape(-1, size)) * (self.weights["change.scale"] / members)

    def readout(self, name: str, inputs: Any) -> Any:
        """Run one of the small decoders: `outcome` or `habit`."""
        return self.dense(name, self.hidden(f"{name}.2", self.hidden(f"{name}.1", inputs)))

    def situation(self, states: Any) -> Any:
        """Return what the habit decoder reads."""
        return states if self.shape.direct else self.embed(states)

    def circumstances(self, states: Any, controls: Any) -> Any:
        """Return what the outcome decoder reads. Rewards often depend on where a step leads."""
        if not self.shape.direct:
            return self.join(self.embed(states), controls)
        return self.join(states, states + self.baseline(states, controls), controls)

    def _rectified(self, sums: Any) -> Any:
        return np.maximum(sums, 0.0, out=sums) if self._numpy else sums.relu()

    def _convolved(self, planes: Any) -> Any:
        import torch

        depth = 0
        while (weight := self.weights.get(f"convolution.{depth}.weight")) is not None:
            bias = self.weights[f"convolution.{depth}.bias"]
            planes = torch.conv2d(planes, weight, bias, stride=2 if depth else 1, padding=1).relu()
            depth += 1
        return planes.flatten(1)
