"""Fitting the two small decoders: a step's outcome, and the logged controller's habits.

Rewards and habits often hang on a few elements of a wide observation, and a log is too short to
learn to ignore the rest. So a decoder is trained in rounds with a price on every input, and each
round drops the less used half. The set that validates best is then trained freely.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.tensors import moved
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.dvae.descent import Descent, Loss, Losses
from shieldkit_plugins.models.dvae.network import Network
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.dvae.weights import LAST_REWARD, LEVELS, REWARD, SPREAD, TERMINATION

#: For the training and the validation steps: standardised states, controls and next states.
Columns = Sequence[tuple[Tensor, Tensor, Tensor]]

_PRICE = 0.005
# Up to this many inputs are all kept, and no fewer than the second number are tried.
_FEW, _FEWEST = 32, 9
# Fewer inputs are preferred if their loss is within this share of the least.
_AS_GOOD = 0.01
_BATCHES = 4
_PIECE = 1024


def fit_outcomes(
    network: Network,
    descent: Descent,
    steps: Sequence[Steps],
    columns: Columns,
    reward_unit: tuple[float, float],
) -> Array:
    """Learn the reward, the termination, and the size of the dynamics' error. Habits come first.

    Return the levels that a predicted reward is a mix of.
    """

    def prepared(states: Tensor, controls: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        heads = network.heads(network.view(states, network.embed(states)), controls)
        change = network.baseline(states, controls) + network.correction(heads)
        errors = ((states + change - following) / network.weights["change.scale"]).abs().mean(1)
        return network.circumstances(states, controls), (errors + 1e-6).log()

    levels, tables = _reward_levels(steps[0], reward_unit[0]), []
    for part, tensors in zip(steps, columns, strict=True):
        facts = (tensors[0].new_tensor(f) for f in _outcomes(part, levels, *reward_unit))
        tables.append([*_in_pieces(prepared, *tensors), *facts])
    typical = tables[0][1].mean()

    def losses(outputs: Tensor, *targets: Tensor) -> Losses:
        spread, shares, last, paid_last, ended = targets
        return {
            "reward": functional.cross_entropy(outputs[:, REWARD][:, : len(levels)], shares),
            "last reward": ((outputs[:, LAST_REWARD] - last).square() * paid_last).mean(),
            "ending": functional.binary_cross_entropy_with_logits(outputs[:, TERMINATION], ended),
            "spread": 0.05 * functional.smooth_l1_loss(outputs[:, SPREAD], spread - typical),
        }

    # What the controller attends to probably bears on the outcome, however rarely.
    heeded = network.weights["habit.1.weight"].any(1)
    favoured = heeded.nonzero()[:, 0] if network.shape.direct and heeded.sum() <= _FEW else None
    if favoured is not None:
        favoured = torch.cat([favoured, favoured + len(heeded)])
    _fit(network, descent, "outcome", tables, losses, favoured)
    return levels


def _reward_levels(steps: Steps, mean: float) -> Array:
    """Return the values that a predicted reward is a mix of.

    A regression would pay a little everywhere, and a learner would find that and sit on it.
    """
    usual = steps.rewards[np.isfinite(steps.rewards) & ~steps.terminated]
    levels = np.unique(usual if len(usual) else [mean])
    if len(levels) > LEVELS:
        levels = np.unique(np.quantile(levels, np.linspace(0, 1, LEVELS)))
    return levels


def _outcomes(steps: Steps, levels: Array, mean: float, deviation: float) -> list[Array]:
    """Return each reward's shares of the levels, an ending's reward, where that is, and endings."""
    known, rewards = np.isfinite(steps.rewards), np.nan_to_num(steps.rewards)
    place = np.interp(rewards, levels, np.arange(len(levels)))
    shares = np.maximum(1 - np.abs(place[:, None] - np.arange(len(levels))), 0)
    shares *= (known & ~steps.terminated)[:, None]
    paid_last = known & steps.terminated
    last = np.where(paid_last, rewards - mean, 0) / (deviation or 1)
    return [shares, last, paid_last, steps.terminated]


def fit_habits(network: Network, descent: Descent, coding: Coding, columns: Columns) -> None:
    """Learn the distribution of the logged action, given the state."""
    tables = [
        [*_in_pieces(lambda some: (network.situation(some),), states), controls]
        for states, controls, _ in columns
    ]
    # A standardised one-hot is positive where it was 1, unless it never varies.
    always = torch.tensor(coding.action_mean == 1, device=columns[0][0].device)

    def losses(outputs: Tensor, taken: Tensor) -> Losses:
        if isinstance(coding.actions, DiscreteActions):
            axes = [axis.log_softmax(1) for axis in outputs.split(coding.actions.sizes, 1)]
            chosen = torch.cat(axes, 1) * ((taken > 0) | always)
            return {"habit": -chosen.sum(1).mean() / len(axes)}
        mean, spread = outputs.chunk(2, 1)
        spread = spread.clamp(-5, 5)
        return {"habit": (0.5 * ((taken - mean) / spread.exp()).square() + spread).mean()}

    _fit(network, descent, "habit", tables, losses)


def _fit(
    network: Network,
    descent: Descent,
    name: str,
    tables: list[list[Tensor]],
    losses: Callable[..., Losses],
    favoured: Tensor | None = None,
) -> None:
    """Train one decoder on tables whose first column is its input, and the others its targets.

    The `favoured` inputs are the last to be dropped.
    """
    first, size = f"{name}.1.weight", _BATCHES * descent.settings.batch_size
    names, whole = [n for n in network.weights if n.startswith(name)], network.weights[first]

    def use(kept: Tensor, weights: dict[str, Tensor], price: float) -> tuple[list[Tensor], Loss]:
        """Make the network read only the kept inputs. Return its weights, and its loss."""
        narrow = [[table[0][:, kept], *table[1:]] for table in tables]
        network.weights |= {n: weights[n].detach().clone().requires_grad_() for n in names}

        def loss(part: int, rows: Array) -> Losses:
            index = moved(rows, whole.device)
            inputs, *targets = (column[index] for column in narrow[part])
            terms = losses(network.readout(name, inputs), *targets)
            if price and not part:
                terms["inputs"] = price * network.weights[first].norm(dim=1).sum()
            return terms

        return [network.weights[n] for n in names], loss

    kept, weights = torch.arange(len(whole), device=whole.device), dict(network.weights)
    best, least = (kept, weights), math.inf
    while network.shape.direct and len(whole) > _FEW and len(kept) >= _FEWEST:
        error = descent.settle(*use(kept, weights, _PRICE), size)
        weights = dict(network.weights)
        if error <= least + _AS_GOOD * abs(least):
            best, least = (kept, weights), min(error, least)
        sizes = weights[first].detach().norm(dim=1)
        if favoured is not None:
            sizes += sizes.max() * torch.isin(kept, favoured)
        used = sizes.topk(len(kept) // 2).indices
        kept, weights = kept[used], weights | {first: weights[first][used]}
    descent.minimise(*use(*best, 0.0), size)
    network.weights[first] = torch.zeros_like(whole).index_put(best[:1], network.weights[first])


def _in_pieces(function: Callable[..., tuple[Tensor, ...]], *columns: Tensor) -> list[Tensor]:
    """Apply a function to a whole log, without holding all of its activations."""
    with torch.no_grad():
        pieces = zip(*(column.split(_PIECE) for column in columns), strict=True)
        return [torch.cat(parts) for parts in zip(*(function(*p) for p in pieces), strict=True)]
