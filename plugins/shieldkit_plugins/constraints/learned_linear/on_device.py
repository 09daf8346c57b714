"""The fitted model where a batch of tensors is: what `kernel.evaluate` gives, in torch."""

from __future__ import annotations

from typing import Any

import torch

from shieldkit_plugins.models.fitting.ensemble import forward


def evaluate(features: Any, signals: Any, model: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return G [B, k, n] and h [B, k]. `model` holds the fields of `Gains` as tensors."""
    linear, *layers, (centre, scale), (fixed, factor, reserve, caution, cap) = model
    if signals.shape[1] != len(fixed):
        raise ValueError("the signals are not shaped as they were in the fit")
    shape = len(fixed), len(scale) + 1
    terms = torch.addmm(linear[-1], features, linear[:-1]).unflatten(-1, shape)
    doubt = torch.zeros_like(signals)
    if members := len(layers[0]):
        networks = [(layer[:, :-1], layer[:, -1:]) for layer in layers]
        each = forward(networks, features.expand(members, -1, -1)).unflatten(-1, shape)
        mean = each.mean(0)
        terms, doubt = terms + mean, (each - mean).square().mean(0).sum(-1).sqrt()
    gains, drift = terms[..., :-1], terms[..., -1]
    normals, reach = gains * scale, gains.abs().amax(-1)
    calibrated = fixed + factor * doubt + reserve * reach
    margin = torch.maximum(calibrated, torch.minimum(caution * doubt, cap * reach))
    return normals, normals @ centre - signals - drift - margin
