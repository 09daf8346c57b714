"""Fitting the network's weights in torch: first the dynamics, then the small decoders."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.dvae.coding import Coding
from shieldkit_plugins.dvae.linear import fit_linear
from shieldkit_plugins.dvae.network import Network, Shape
from shieldkit_plugins.dvae.settings import DVAESettings
from shieldkit_plugins.dvae.steps import Steps
from shieldkit_plugins.dvae.weights import (
    DECODERS,
    LAST_REWARD,
    REWARD,
    SPREAD,
    TERMINATION,
    initial_weights,
)
from shieldkit_plugins.fitting.descent import Descent, rate_at

Losses = dict[str, Tensor]

_WEIGHT_DECAY = 0.01
_WEIGHTS = {"reconstruction": 0.1, "divergence": 0.001}
# Each element of an embedding may carry this many nats for free.
_FREE_NATS = 1.0
# An element that the linear part predicts exactly still gets a scale, in deviations.
_LEAST_SCALE = 1e-5
# Beyond this many scales, an error in one step counts as a jump, and its loss grows in a line.
_JUMP = 0.1
# The price of each input that a small decoder uses. It makes them ignore the irrelevant ones.
_SPARSITY = 0.002
_CHECKS, _PATIENCE = 20, 8
# A loss that has fallen to this share of its first value may only be waiting for a lower rate.
_GOOD = 0.8
_MOST_CHECKED = 1024
_DECODER_BATCHES = 4


class Training:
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
        before, after = coding.standard(train.states), coding.standard(train.following)
        bounds = np.array([np.nan_to_num(coding.standard(b), nan=0.0) for b in _finite(coding)])
        fixed = fit_linear(before, train.controls, after, *bounds) if shape.direct else {}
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

    def run(self, reward_unit: tuple[float, float], progress: Callable[[int], None]) -> None:
        """Train. `progress` is given the updates so far, of three times `settings.updates`."""
        updates = self._settings.updates
        with torch.enable_grad():
            dynamics = [name for name in self._trained if not name.startswith(DECODERS)]
            self.curve = self._descend(dynamics, self._dynamics_loss, 1, progress)
            losses = self._outcome_loss(*reward_unit), self._habit_loss()
            for stage, (decoder, loss) in enumerate(zip(DECODERS, losses, strict=True), 1):
                names = [name for name in self._trained if name.startswith(decoder)]
                self._descend(
                    names,
                    loss,
                    _DECODER_BATCHES,
                    lambda done, stage=stage: progress(stage * updates + done),  # type: ignore[misc]
                )

    def weights(self) -> dict[str, Array]:
        learnt = {name: w.numpy(force=True).copy() for name, w in self._network.weights.items()}
        return learnt | self._fixed

    def _descend(
        self,
        names: list[str],
        losses: Callable[[int, Array], Losses],
        batches: int,
        progress: Callable[[int], None],
    ) -> list[tuple[int, float]]:
        """Minimise `losses(0, rows)`, and stop once `losses(1, rows)` has ceased to fall."""
        settings, curve = self._settings, []
        descent = Descent([self._trained[name] for name in names], _WEIGHT_DECAY, max_norm=1.0)
        checked = self._random.permutation(len(self._steps[1]))[:_MOST_CHECKED]
        best, kept, waited = math.inf, descent.weights.clone(), 0
        for update in range(1, settings.updates + 1):
            rows = self._random.integers(len(self._steps[0]), size=batches * settings.batch_size)
            rate = rate_at(update, settings.updates + 1, settings.learning_rate)
            descent.step(_total(losses(0, rows)), rate)
            if update % max(1, settings.updates // _CHECKS):
                continue
            with torch.no_grad():
                loss = float(_total(losses(1, checked)))
            curve.append((update, loss))
            progress(update)
            if loss < best:
                best, kept, waited = loss, descent.weights.clone(), 0
            elif (waited := waited + 1) >= _PATIENCE and loss > _GOOD * curve[0][1]:
                break
        descent.weights.copy_(kept)
        return curve

    def _dynamics_loss(self, part: int, starts: Array) -> Losses:
        """The multi-step bound: see the first few steps of each window, then dream the rest."""
        network, history, training = self._network, self._settings.history, not part
        rows, valid = self._steps[part].windows(starts, history + 1)
        states, controls, following = (c[self._index(rows)] for c in self._columns[part])
        # Each head weighs the windows differently, as in a bootstrap, so that the heads differ.
        shares = self._tensor(valid)[:, None]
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
            error = functional.smooth_l1_loss(
                errors, torch.zeros_like(errors), reduction="none", beta=1.0 if ahead else _JUMP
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
            noise = torch.randn(mean.shape, generator=self._generator).to(self._device)
            embedding = mean + spread.exp() * noise
        nats = 0.5 * (mean.square() + (2 * spread).exp() - 1) - spread
        return {
            "reconstruction": functional.mse_loss(self._network.reconstruct(embedding), states),
            "divergence": nats.mean(0).clamp(min=_FREE_NATS).mean(),
        }, embedding

    def _outcome_loss(self, mean: float, deviation: float) -> Callable[[int, Array], Losses]:
        network = self._network

        def prepared(states: Tensor, controls: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
            heads = network.heads(network.view(states, network.embed(states)), controls)
            change = network.baseline(states, controls) + network.correction(heads)
            errors = ((states + change - following) / self._scales[0]).abs().mean(1)
            return network.circumstances(states, controls), (errors + 1e-6).log()

        tables = []
        for steps, columns in zip(self._steps, self._columns, strict=True):
            known = np.isfinite(steps.rewards)
            rewards = np.where(known, (steps.rewards - mean) / (deviation or 1.0), 0.0)
            facts = map(self._tensor, (rewards, known, steps.terminated))
            tables.append((*_in_pieces(prepared, *columns), *facts))
        typical = tables[0][1].mean()

        def losses(part: int, rows: Array) -> Losses:
            index = self._index(rows)
            inputs, spread, rewards, known, terminated = (column[index] for column in tables[part])
            outputs = network.readout("outcome", inputs)
            ends = functional.binary_cross_entropy_with_logits(outputs[:, TERMINATION], terminated)
            paid = torch.where(terminated > 0, outputs[:, LAST_REWARD], outputs[:, REWARD])
            return {
                "reward": ((paid - rewards).square() * known).mean(),
                "termination": ends,
                "spread": 0.05 * functional.smooth_l1_loss(outputs[:, SPREAD], spread - typical),
            } | self._sparsity("outcome", part)

        return losses

    def _habit_loss(self) -> Callable[[int, Array], Losses]:
        network, coding = self._network, self._coding
        views = [_in_pieces(lambda s: (network.situation(s),), c[0])[0] for c in self._columns]

        def losses(part: int, rows: Array) -> Losses:
            index = self._index(rows)
            outputs, taken = network.readout("habit", views[part][index]), self._columns[part][1]
            if isinstance(coding.actions, DiscreteActions):
                axes = [axis.log_softmax(1) for axis in outputs.split(coding.actions.sizes, 1)]
                # A standardised one-hot is positive where it was 1, unless it never varies.
                chosen = (taken[index] > 0) | self._tensor(coding.action_mean == 1).bool()
                surprise = -(torch.cat(axes, 1) * chosen).sum(1).mean() / len(axes)
            else:
                mean, spread = outputs.chunk(2, 1)
                spread = spread.clamp(min=-5)
                surprise = (0.5 * ((taken[index] - mean) / spread.exp()).square() + spread).mean()
            return {"habit": surprise} | self._sparsity("habit", part)

        return losses

    def _sparsity(self, decoder: str, part: int) -> Losses:
        if part:
            return {}
        return {"sparsity": _SPARSITY * self._trained[f"{decoder}.1.weight"].norm(dim=1).sum()}

    def _linear_errors(self) -> Tensor:
        """Return how far the linear part alone is off after each number of steps, [steps, n]."""
        steps, (states, controls, following) = self._steps[0], self._columns[0]
        starts = self._random.permutation(len(steps))[: 4 * _MOST_CHECKED]
        rows, valid = steps.windows(starts, self._settings.history + 1)
        state, scales = states[self._index(rows[0])], [torch.full_like(states[0], _LEAST_SCALE)]
        for index, counted in zip(self._index(rows), self._tensor(valid), strict=True):
            state = (state + self._network.baseline(state, controls[index])).clamp(*self._bounds)
            squares = counted @ (state - following[index]).square() / counted.sum().clamp(min=1)
            scales.append(torch.maximum(squares.sqrt(), scales[-1]))
        return torch.stack(scales[1:])

    def _tensor(self, array: Any) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._device)

    def _index(self, rows: Array) -> Tensor:
        return torch.from_numpy(rows).to(self._device)


def _in_pieces(function: Callable[..., tuple[Tensor, ...]], *columns: Tensor) -> list[Tensor]:
    """Apply a function to a whole log, without holding all of its activations."""
    with torch.no_grad():
        pieces = zip(*(column.split(_MOST_CHECKED) for column in columns), strict=True)
        return [torch.cat(parts) for parts in zip(*(function(*p) for p in pieces), strict=True)]


def _total(losses: Losses) -> Tensor:
    return torch.stack([_WEIGHTS.get(name, 1.0) * loss for name, loss in losses.items()]).sum()


def _finite(coding: Coding) -> list[Array]:
    """Return the bounds, with a missing one put far from the log."""
    reach = 1e6 * coding.deviation
    return [np.clip(bound, coding.mean - reach, coding.mean + reach) for bound in coding.bounds]
