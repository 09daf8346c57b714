"""Descent on batches of a log, which stops when the validation steps no longer gain."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.settings import DVAESettings
from shieldkit_plugins.models.fitting.optimiser import Adam, rate_at

Losses = dict[str, Tensor]
#: Takes the part of the log, 0 to train or 1 to validate, and some rows of it.
Loss = Callable[[int, Array], Losses]

_WEIGHT_DECAY = 0.01
_CHECKS, _PATIENCE = 20, 8
# A loss that has fallen to this share of its first value may only be waiting for a lower rate.
_GOOD = 0.8
_MOST_CHECKED = 1024


class Descent:
    """Trains weights on random batches. `sizes` are those of the two parts of the log."""

    def __init__(
        self, settings: DVAESettings, sizes: list[int], random: np.random.Generator
    ) -> None:
        self.settings, self._size, self._random = settings, sizes[0], random
        self._checked = random.permutation(sizes[1])[:_MOST_CHECKED]

    def minimise(
        self,
        weights: list[Tensor],
        losses: Loss,
        batch_size: int,
        progress: Callable[[float], None] = lambda share: None,
    ) -> list[tuple[int, float]]:
        """Leave the weights at their best, and return the validation loss at each check."""
        optimiser, updates = _adam(weights, _WEIGHT_DECAY), self.settings.updates
        curve: list[tuple[int, float]] = []
        best, kept, waited = math.inf, optimiser.weights.clone(), 0
        for update in range(1, updates + 1):
            self._step(optimiser, losses, batch_size, update, updates)
            if update % max(1, updates // _CHECKS):
                continue
            loss = self._validated(losses)
            curve.append((update, loss))
            progress(update / updates)
            if loss < best:
                best, kept, waited = loss, optimiser.weights.clone(), 0
            elif (waited := waited + 1) >= _PATIENCE and loss > _GOOD * curve[0][1]:
                break
        optimiser.weights.copy_(kept)
        return curve

    def settle(self, weights: list[Tensor], losses: Loss, batch_size: int) -> float:
        """Run a third as many updates to the end, and return the validation loss."""
        optimiser, updates = _adam(weights, 0.0), self.settings.updates // 3
        for update in range(1, updates + 1):
            self._step(optimiser, losses, batch_size, update, updates)
        return self._validated(losses)

    def _validated(self, losses: Loss) -> float:
        with torch.no_grad():
            return float(_total(losses(1, self._checked)))

    def _step(self, optimiser: Adam, losses: Loss, size: int, update: int, updates: int) -> None:
        optimiser.learning_rate = rate_at(update, updates + 1, self.settings.learning_rate)
        with torch.enable_grad():
            optimiser.descend(_total(losses(0, self._random.integers(self._size, size=size))))


def _adam(weights: list[Tensor], decay: float) -> Adam:
    return Adam(weights, 0.0, max_norm=1.0, weight_decay=decay, memory=0.99)


def _total(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()
