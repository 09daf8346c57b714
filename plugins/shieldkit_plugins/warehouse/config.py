"""How configs spell `Clearance`."""

from __future__ import annotations

from typing import Any

from shieldkit import Constraint
from shieldkit.config.options import Config


class ClearanceConfig(Config):
    """Keeps every taxi of a warehouse able to stop short of taxis, racks and the edge."""

    priority: list[int] | None = None


def clearance(env: Any, priority: list[int] | None = None) -> Constraint:
    from shieldkit_plugins.warehouse.constraint import Clearance  # loads numba

    return Clearance(env, priority)
