"""How a config spells `LearnedLinear`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from shieldkit import Constraint
from shieldkit.config.options import Config, ConfigPath, Function


class LearnedLinearConfig(Config):
    """Keeps cost(next observation) <= 0, by a model that `shieldkit fit` learned from a log."""

    model: ConfigPath
    cost: Function


def learned_linear(model: Path, cost: Any) -> Constraint:
    from shieldkit_plugins.constraints.learned_linear.constraint import LearnedLinear

    return LearnedLinear.load(model, cost)
