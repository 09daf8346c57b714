"""How configs spell `BackupRollout` and `Barrier`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import StrictFloat, StrictInt

from shieldkit import ConfigError, Constraint
from shieldkit.config.options import Config, ConfigPath, Function
from shieldkit_plugins.constraints.lookahead.backup import BackupRollout
from shieldkit_plugins.constraints.lookahead.barrier import Barrier
from shieldkit_plugins.models.dvae.config import load


class _ModelConfig(Config):
    step: Function | None = None
    model: ConfigPath | None = None
    cost: Function
    margin: StrictFloat | list[StrictFloat] | None = None
    tolerance: StrictFloat | list[StrictFloat] | None = None
    rounding: StrictFloat | None = None
    labels: list[str] | None = None


class BackupRolloutConfig(_ModelConfig):
    """Allows an action if a backup controller, taking over after it, stays safe in a model."""

    backup: Function
    horizon: StrictInt
    terminal: Function | None = None


class BarrierConfig(_ModelConfig):
    """A control barrier: cost(step(observation, action)) <= (1 - rate) * cost(observation)."""

    rate: StrictFloat


def backup_rollout(**options: Any) -> Constraint:
    return BackupRollout(**_with_step(**options))


def barrier(**options: Any) -> Constraint:
    return Barrier(**_with_step(**options))


def _with_step(step: Any, model: Path | None, **options: Any) -> dict[str, Any]:
    if (step is None) == (model is None):
        raise ConfigError("give one of step, a function, and model, the file of a DVAE")
    return {"step": step if model is None else load(model), **options}
