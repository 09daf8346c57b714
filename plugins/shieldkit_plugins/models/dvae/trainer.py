"""Fitting the network's weights in torch: first the dynamics, then the small decoders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shieldkit.spaces import tensors
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.decoders import fit_habits, fit_outcomes
from shieldkit_plugins.models.dvae.descent import Descent, Losses
from shieldkit_plugins.models.dvae.linear import fit_linear
from shieldkit_plugins.models.dvae.network import Network, Shape
from shieldkit_plugins.models.dvae.settings import DVAESettings
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.dvae.weights import DECODERS, initial_weights

_RECONSTRUCTION, _DIVERGENCE = 0.1, 0.001
# Each element of an embedding may carry this many nats for free.
_FREE_NATS = 1.0
# An element that the linear part predicts exactly still gets a scale, in deviations.
_LEAST_SCALE = 1e-5
# Beyond this many scales, an error in one step counts as a jump, and its loss grows in a line.
_JUMP = 0.1
_SCALE_WINDOWS = 4096


class Trainer:
    """One fit. `run` trains, and `weights` then gives the best that validation saw.

    Attributes:
        curve: The update and the validation loss at each check of the dynamics.
    """

    def __init__(
        self,
        coding: Coding,
        shape: Shape,
        settings: DVAESettings,
        steps: tuple[Steps, Steps],
        seed: int,
        device: torch.device,
    ) -> None:
        self._coding, self._settings, self._device = coding, settings, device
        self._generator = torch.Generator().manual_seed(seed)
        self._random = np.random.default_rng([seed, 4])
        self._steps = steps
        self.curve: list[tuple[int, float]] = []

        train = steps[0]
        before, after = (coding.standard(s[train.regular]) for s in (train.states, train.following))
        bounds = np.array([np.nan_to_num(coding.standard(b), nan=0.0) for b in _finite(coding)])
        fixed = (
            fit_linear(before, train.controls[train.regular], after, *bounds)
            if shape.direct
            else {}
        )
        self._bounds = self._tensor(bounds)
        initial = initial_weights(coding, shape, settings, seed)
        self._trained = {name: self._tensor(w).requires_grad_() for name, w in initial.items()}
        frozen = {name: self._tensor(weight) for name, weight in fixed.items()}
        self._network = Network(self._trained | frozen, shape)
        self._fixed = fixed
        self._columns = [
            (
                self._tensor(coding.standard(part.states)),
                self._tensor(part.controls),
                self._tensor(coding.standard(part.following)),
            )
            for part in steps
        ]
        self._scales = self._linear_errors()
        self._network.weights["change.scale"] = self._scales[0]

    def run(self, reward_unit: tuple[float, float], progress: Callable[[float], None]) -> None:
        """Train. `progress` is given the share that is done."""
        settings, network = self._settings, self._network
        descent = Descent(settings, [len(part) for part in self._steps], self._random)
        weights = [w for name, w in self._trained.items() if not name.startswith(DECODERS)]
        self.curve = descent.minimise(
            weights, self._dynamics_loss, settings.batch_size, lambda share: progress(0.6 * share)
        )
        fit_habits(network, descent, self._coding, self._columns)
        progress(0.8)
        levels = fit_outcomes(network, descent, self._steps, self._columns, reward_unit)
        self._fixed["rewards.levels"] = levels
        progress(1.0)

    def weights(self) -> dict[str, Array]:
        learnt = {name: w.numpy(force=True).copy() for name, w in self._network.weights.items()}
        return learnt | self._fixed

    def _dynamics_loss(self, part: int, starts: Array) -> Losses:
        """The multi-step bound: see the first few steps of each window, then dream the rest."""
        network, history, training = self._network, self._settings.history, not part
        rows, valid = self._steps[part].windows(starts, history + 1)
        index = self._index(rows)
        states, controls, following = (column[index] for column in self._columns[part])
        # Each head weighs the windows differently, as in a bootstrap, so that the heads differ.
        shares = self._tensor(valid & self._steps[part].regular[rows])[:, None]
        if training:
            draw = self._random.exponential(size=(self._settings.members, len(starts)))
            shares = shares * self._tensor(0.5 + 0.5 * draw)
        seen = int(self._random.integers(1, history + 1)) if training else (history + 2) // 2
        terms, memory, dreamt = [], None, states[0]
        for step in range(history + 1):
            state, ahead = (states[step], 0) if step < seen else (dreamt, step - seen + 1)
            encoded = network.encoded(state)
            embedding = network.dense("embedding", encoded)
            if not step:
                losses, embedding = self._autoencoder_loss(state, encoded, embedding, training)
            heads = network.heads(network.view(state, embedding), controls[step], memory)
            members = state + network.baseline(state, controls[step]) + network.corrections(heads)
            errors = (members - following[step]) / self._scales[ahead]
            # With no linear part, every change would look like a jump.
            sharp = network.shape.direct and not ahead
            error = functional.smooth_l1_loss(
                errors, torch.zeros_like(errors), reduction="none", beta=_JUMP if sharp else 1.0
            )
            terms.append((error.mean(2) * shares[step]).mean())
            if step < history:
                memory = network.remember(embedding, controls[step], memory)
                dreamt = members.mean(0).clamp(*self._bounds)
        # The first step has no history. A shield relies on that one, so it counts as the others do.
        return losses | {"first step": terms[0], "later steps": torch.stack(terms[1:]).mean()}

    def _autoencoder_loss(
        self, states: Tensor, encoded: Tensor, mean: Tensor, sample: bool
    ) -> tuple[Losses, Tensor]:
        """Return the reconstruction and divergence terms, and embeddings from the posterior."""
        spread = self._network.dense("spread", encoded).clamp(max=2)
        embedding = mean
        if sample:
            noise = torch.randn(
                mean.shape, generator=self._generator, dtype=mean.dtype, device="cpu"
            )
            embedding = mean + spread.exp() * tensors.sent(noise, self._device)
        nats = 0.5 * (mean.square() + (2 * spread).exp() - 1) - spread
        error = functional.mse_loss(self._network.reconstruct(embedding), states)
        return {
            "reconstruction": _RECONSTRUCTION * error,
            "divergence": _DIVERGENCE * nats.mean(0).clamp(min=_FREE_NATS).mean(),
        }, embedding

    def _linear_errors(self) -> Tensor:
        """Return how far the linear part alone is off after each number of steps, [steps, n]."""
        steps, (states, controls, following) = self._steps[0], self._columns[0]
        starts = self._random.permutation(len(steps))[:_SCALE_WINDOWS]
        rows, valid = steps.windows(starts, self._settings.history + 1)
        state, scales = states[self._index(rows[0])], [torch.full_like(states[0], _LEAST_SCALE)]
        for index, counted in zip(
            self._index(rows), self._tensor(valid & steps.regular[rows]), strict=True
        ):
            state = (state + self._network.baseline(state, controls[index])).clamp(*self._bounds)
            squares = counted @ (state - following[index]).square() / counted.sum().clamp(min=1)
            scales.append(torch.maximum(squares.sqrt(), scales[-1]))
        return torch.stack(scales[1:])

    def _tensor(self, array: Any) -> Tensor:
        return tensors.moved(np.asarray(array, np.float32), self._device)  # type: ignore[no-any-return]

    def _index(self, rows: Array) -> Tensor:
        return tensors.moved(rows, self._device)  # type: ignore[no-any-return]


def _finite(coding: Coding) -> list[Array]:
    """Return the bounds, with a missing one put far from the log."""
    reach = 1e6 * coding.deviation
    return [np.clip(bound, coding.mean - reach, coding.mean + reach) for bound in coding.bounds]
