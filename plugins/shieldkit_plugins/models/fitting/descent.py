"""AdamW over all of a model's weights as one vector."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shieldkit import NotANumber


class Descent:
    """Written out, because the first use of `torch.optim` imports torch's compiler.

    That takes longer than a small fit. The parameters become views of `weights`.
    """

    def __init__(
        self, parameters: list[torch.Tensor], decay: float, max_norm: float = math.inf
    ) -> None:
        self._parameters, self._decay, self._max_norm = parameters, decay, max_norm
        self.weights = torch.cat([parameter.detach().ravel() for parameter in parameters])
        parts = self.weights.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data = part.view_as(parameter)
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._steps = 0

    def step(self, loss: torch.Tensor, rate: float) -> None:
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([part.ravel() for part in parts])
        if not math.isfinite(norm := float(gradient.norm())):
            raise NotANumber("the fit diverged; look for extreme values in the log")
        if norm > self._max_norm:
            gradient *= self._max_norm / norm
        self._steps += 1
        self._mean.lerp_(gradient, 0.1)
        self._square.lerp_(gradient.square(), 0.01)
        size = (self._square / (1 - 0.99**self._steps)).sqrt_().add_(1e-9)
        self.weights.mul_(1 - rate * self._decay).addcdiv_(self._mean, size, value=-rate)
        if not self._steps % 100:
            # A dead unit's moments decay into denormal numbers, which a CPU is very slow at.
            for moment in (self._mean, self._square):
                moment.masked_fill_(moment.abs() < 1e-30, 0.0)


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
