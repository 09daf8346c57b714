"""A few small networks, trained side by side in torch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shieldkit.spaces.devices import torch_device
from shieldkit.spaces.tensors import sent
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.fitting.optimiser import Adam, one_thread, rate_at

_BATCH = 128
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.01


class Ensemble:
    """ReLU networks with two hidden layers, which differ in their starts and in their batches.

    It draws from a generator of its own, and leaves torch's global one alone.
    """

    def __init__(
        self, members: int, inputs: int, hidden: int, outputs: int, seed: int, device: Any
    ) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._members, self._device = members, torch_device(device)
        self._layers = [
            (self._initial(wide, narrow, wide), self._initial(1, narrow, wide))
            for wide, narrow in pairwise((inputs, hidden, hidden, outputs))
        ]

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map [members, B, inputs] to [members, B, outputs]."""
        for depth, (weight, bias) in enumerate(self._layers):
            inputs = torch.baddbmm(bias, inputs.relu() if depth else inputs, weight)
        return inputs

    @one_thread()
    def train(
        self,
        errors: Callable[..., torch.Tensor],
        columns: list[Array],
        updates: int,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """Minimise the mean square of `errors(*batch)`, over batches [members, B, ...] of rows."""
        tensors = [self._tensor(column) for column in columns]
        weights = [tensor for layer in self._layers for tensor in layer]
        optimiser = Adam(weights, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, memory=0.99)
        for update in range(1, updates + 1):
            shape = self._members, _BATCH
            rows = torch.randint(len(columns[0]), shape, generator=self._generator, device="cpu")
            rows = sent(rows, self._device)
            optimiser.learning_rate = rate_at(update, updates, _LEARNING_RATE)
            with torch.enable_grad():
                batch = (tensor[rows] for tensor in tensors)
                optimiser.descend(errors(*batch).square().mean())
            if progress is not None and not update % 50:
                progress(update)

    def predict(self, inputs: Array) -> Array:
        """Return [members, B, outputs] for inputs [B, inputs]."""
        with torch.no_grad():
            return self(self._tensor(inputs).expand(self._members, -1, -1)).cpu().numpy()

    def weights(self) -> list[Array]:
        """Return each layer as [members, inputs + 1, outputs] in float64, with the bias last."""
        joined = [torch.cat(layer, dim=1).detach().cpu().numpy() for layer in self._layers]
        return [layer.astype(np.float64) for layer in joined]

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._device)

    def _initial(self, rows: int, columns: int, fan_in: int) -> torch.Tensor:
        shape = self._members, rows, columns
        drawn = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.mul(2).sub(1).div(fan_in**0.5).to(self._device).requires_grad_()
