"""The optimiser of every fitted model and every learner."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.adamw import adamw

from shieldkit import NotANumber
from shieldkit.spaces.trees import Array

_FLUSH_EVERY, _NEGLIGIBLE = 100, 1e-30


class Adam:
    """Torch's AdamW update over all of a model's weights as one vector, with a clipped gradient.

    It calls torch's function, and not `torch.optim.AdamW`. Making that class imports torch's
    compiler, which takes longer than a small fit, and for a small network it and `clip_grad_norm_`
    spend longer on each tensor's bookkeeping than the update takes.

    Args:
        max_norm: The limit on the gradient's norm.
        memory: Adam's β₂, the share of the mean squared gradient that an update keeps.

    Attributes:
        weights: The vector, of which the parameters become views.
        learning_rate: It may be changed between updates.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        max_norm: float | None = None,
        weight_decay: float = 0.0,
        memory: float = 0.999,
    ) -> None:
        self._parameters = list(parameters)
        self.learning_rate, self._max_norm = learning_rate, max_norm or math.inf
        self._weight_decay, self._memory = weight_decay, memory
        self.weights = parameters_to_vector(self._parameters).detach()
        vector_to_parameters(self.weights, self._parameters)
        self._fused = self.weights.device.type in ("cpu", "cuda")
        self._steps = 0
        self._state = {
            "mean": torch.zeros_like(self.weights),
            "square": torch.zeros_like(self.weights),
            "count": self.weights.new_zeros(()),
        }

    def descend(self, loss: Tensor) -> None:
        """Take one step down the loss. If its gradient is not finite, raise and change nothing."""
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts])
        norm = math.sqrt(torch.dot(gradient, gradient))
        if not math.isfinite(norm):
            raise NotANumber(
                "training diverged: the gradient is not finite; look for extreme observations or "
                "rewards and scale them down, or lower learning_rate"
            )
        if norm > self._max_norm:
            gradient *= self._max_norm / norm
        mean, square, count = self._state.values()
        adamw(
            [self.weights],
            [gradient],
            [mean],
            [square],
            [],
            [count],
            fused=self._fused,
            amsgrad=False,
            beta1=0.9,
            beta2=self._memory,
            lr=self.learning_rate,
            weight_decay=self._weight_decay,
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
            tensor.copy_(torch.from_numpy(arrays[name]))
        self._steps = int(arrays["count"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # Pickling gives each view memory of its own.
        vector_to_parameters(self.weights, self._parameters)


@contextmanager
def one_thread(small: bool = True) -> Iterator[None]:
    """Keep torch to one thread. On small tensors more gain nothing, and crawl on a busy machine."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1 if small else usual)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def rate_at(update: int, updates: int, peak: float) -> float:
    """Return a learning rate that rises quickly, and falls in a line to zero."""
    done = update / updates
    return peak * min(10 * done, 1 - done)
