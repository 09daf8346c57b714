"""Adam with a limit on the gradient's norm, over all of a network's weights as one vector."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from shieldkit import NotANumber
from shieldkit.spaces.trees import Array

_FLUSH_EVERY, _NEGLIGIBLE = 100, 1e-30


class Adam:
    """Runs torch's fused Adam kernel without `torch.optim.Optimizer`.

    For a small network, that class and `clip_grad_norm_` spend longer on each tensor's bookkeeping
    than the update takes. The network's parameters become views of one vector instead.
    """

    def __init__(self, network: nn.Module, learning_rate: float, max_norm: float | None) -> None:
        self._parameters = list(network.parameters())
        self.learning_rate, self._max_norm = learning_rate, max_norm or math.inf
        self._weights = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self._weights, self._parameters)
        self._steps = 0
        self._state = {
            "mean": torch.zeros_like(self._weights),
            "square": torch.zeros_like(self._weights),
            "count": self._weights.new_zeros(()),
        }

    def descend(self, loss: Tensor) -> None:
        """Take one step down the loss. If its gradient is not finite, raise and change nothing."""
        gradient = torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, self._parameters)])
        norm = math.sqrt(torch.dot(gradient, gradient))
        if not math.isfinite(norm):
            raise NotANumber(
                "the gradient is not finite; scale the observations and rewards down, or lower "
                "learning_rate"
            )
        if norm > self._max_norm:
            gradient *= self._max_norm / norm
        mean, square, count = self._state.values()
        adam(
            [self._weights],
            [gradient],
            [mean],
            [square],
            [],
            [count],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        self._steps += 1
        if not self._steps % _FLUSH_EVERY:
            # A dead unit's moments decay into denormal numbers, which a CPU is very slow at.
            for moment in (mean, square):
                moment.masked_fill_(moment.abs() < _NEGLIGIBLE, 0.0)

    def arrays(self) -> dict[str, Array]:
        return {name: tensor.numpy(force=True) for name, tensor in self._state.items()}

    def restore(self, arrays: dict[str, Array]) -> None:
        for name, tensor in self._state.items():
            tensor.copy_(torch.from_numpy(np.asarray(arrays[name])))
        self._steps = int(arrays["count"])

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        # Pickling gives each view memory of its own.
        nn.utils.vector_to_parameters(self._weights, self._parameters)
