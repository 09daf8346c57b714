"""How configs spell `BackupRollout` and `Barrier`."""

from __future__ import annotations

from typing import Any

from pydantic import StrictFloat, StrictInt

from shieldkit import Constraint
from shieldkit.options import Config, Function
from shieldkit_plugins.constraints.lookahead.backup import BackupRollout
from shieldkit_plugins.constraints.lookahead.barrier import Barrier


class _ModelConfig(Config):
    step: Function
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
    return BackupRollout(**options)


def barrier(**options: Any) -> Constraint:
    return Barrier(**options)
