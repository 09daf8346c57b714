"""`soft`: marking a constraint as one that may give way."""

from __future__ import annotations

from typing import Any, NoReturn

from shieldkit.constraint import Constraint
from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show


class Soft(Constraint):
    """A mark, which the shield takes off. It then binds `constraint` as it would any other."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint

    @property
    def name(self) -> str:
        return self.constraint.name

    @name.setter
    def name(self, name: str) -> None:
        self.constraint.name = name

    def cost(self, observations: Any, actions: Any) -> NoReturn:
        raise ConfigError(
            f"sk.soft({self.name!r}) is inside another constraint, but only a shield can let it "
            "give way; put sk.soft around the outermost one"
        )

    def __repr__(self) -> str:
        return f"soft({self.constraint!r})"


def soft(constraint: Constraint) -> Constraint:
    """Let a constraint give way where it cannot hold together with the others.

    Constraints are hard unless they are marked with this. Where not all can hold, every hard one
    still does, and the status is `RELAXED`. The soft ones are broken as little as possible, and the
    last one listed gives way first. One constraint's units are never weighed against another's.

    `decision.broken` gives each violation. That is the sum of the constraint's positive costs, or 1
    for a yes/no rule. A relaxed step is always logged, and counts as an intervention.

    Args:
        constraint: Any constraint.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> fuse = sk.rule("action <= 2", name="fuse")
        >>> warm = sk.rule("obs + action >= 21", name="warm")
        >>> shield = sk.Shield(Box(0, 40, (1,)), Box(0, 5, (1,)), [fuse, sk.soft(warm)])
        >>> decision = shield.filter([16.0], [0.0])
        >>> decision.status.name, decision.action.tolist(), decision.broken
        ('RELAXED', [2.0], {'warm': 3.0})
    """
    if not isinstance(constraint, Constraint):
        raise ConfigError(
            f"sk.soft takes one sk.Constraint, as in sk.soft(sk.limit(...)); received "
            f"{show(constraint)}"
        )
    return Soft(unmarked(constraint))


def unmarked(constraint: Constraint) -> Constraint:
    return constraint.constraint if isinstance(constraint, Soft) else constraint
