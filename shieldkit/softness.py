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

    Every hard constraint then still holds, and the status is `RELAXED`. The violations of the soft
    ones are minimised one after another in the shield's order, so the last listed gives way first.
    A violation is the sum of a constraint's positive costs, or 1 for a yes/no rule.
    """
    if not isinstance(constraint, Constraint):
        raise ConfigError(
            f"sk.soft takes one sk.Constraint, as in sk.soft(sk.limit(...)); received "
            f"{show(constraint)}"
        )
    return Soft(unmarked(constraint))


def unmarked(constraint: Constraint) -> Constraint:
    return constraint.constraint if isinstance(constraint, Soft) else constraint
