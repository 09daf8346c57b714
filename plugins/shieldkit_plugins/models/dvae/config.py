"""How configs spell the constraints and scorers that rest on a DVAE."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shieldkit.config.hookspecs import resolved
from shieldkit.config.options import Config, ConfigPath, Function


class _ModelConfig(Config):
    model: ConfigPath


class UncertaintyConfig(_ModelConfig):
    """Blocks steps that a DVAE is unsure of, and grows cautious when the world drifts from it."""

    false_alarm_rate: float = 0.01


class UnseenActionsConfig(_ModelConfig):
    """Blocks actions that the logged controller seldom or never took in such a state."""

    share: float | None = None


class CuriosityConfig(_ModelConfig):
    """Prefers the safe action that a DVAE is surest of."""

    preset: str | tuple[float, float] = "balanced"


class RiskDirectedConfig(CuriosityConfig):
    """Prefers the safe action with a predictable outcome and a high return."""

    values: Function | None = None
    policy: Function | None = None


def load(model: Path) -> Any:
    return resolved(f"{__package__}.model:DVAE").load(model)


def _from_file(component: str) -> Callable[..., Any]:
    def build(model: Path, **options: Any) -> Any:
        return resolved(f"{__package__}.{component}")(load(model), **options)

    return build


uncertainty = _from_file("uncertainty:Uncertainty")
unseen_actions = _from_file("unseen:UnseenActions")
risk_directed = _from_file("scorers:RiskDirected")
curiosity = _from_file("scorers:Curiosity")
