"""Logged decisions, rebuilt as the arguments that a shield takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shieldkit.audit.encoding import Record, restored_action
from shieldkit.audit.observations import restored
from shieldkit.shield import Shield
from shieldkit.spaces import DiscreteActions

#: What rebuilding raises for values that do not fit the spaces.
MISFITS = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


@dataclass(slots=True)
class LoggedStep:
    """A decision's record, its file and line, its values, and what followed it."""

    record: Record
    where: tuple[str, int]
    observation: Any
    proposed: Any
    executed: Any
    options: dict[str, Any]
    outcome: tuple[Any, float, bool] | None = None
    violated: bool = False


def rebuilt_step(
    shield: Shield, record: Record, where: tuple[str, int], masked: bool
) -> LoggedStep:
    """Raises `NotWhole`, or one of `MISFITS`. `masked` keeps the environment's own mask."""
    options: dict[str, Any] = {}
    observation = _observation(shield, record, "observation")
    executed = _action(shield, record["executed"])
    proposed = executed if record["event"] == "override" else _action(shield, record["proposed"])
    if "draw" in record:
        options["draw"] = float(record["draw"])
    if "values" in record and isinstance(shield.actions, DiscreteActions):
        options["values"] = np.array(record["values"], float).reshape(shield.actions.sizes)
    if "metric" in record:
        options["metric"] = np.array(record["metric"], float)
    if "mask" in record and masked:
        options["mask"] = np.array(record["mask"], bool)
    return LoggedStep(record, where, observation, proposed, executed, options)


def rebuilt_outcome(shield: Shield, record: Record) -> tuple[Any, float, bool]:
    """Return the arguments of `observe`. Raises as `rebuilt_step` does."""
    after = _observation(shield, record, "next_observation")
    return after, float(record["reward"]), bool(record["done"])


def _observation(shield: Shield, record: Record, key: str) -> Any:
    value = restored(record[key], shield.observation_space, record.get("dtype"))
    return shield.observations.one(value)


def _action(shield: Shield, value: Any) -> Any:
    if value is None:
        return None
    space, action = shield.actions, restored_action(value, shield.action_space)
    if space.mixed:
        return space.value_one(space.flatten(action, None, "the action"))
    return space.parse_one(action, "the action")
