"""What a shield was given, which an update binds again and a saved state is checked against."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shieldkit.binding import bind_components
from shieldkit.constraint import Context
from shieldkit.errors import ConfigError
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.history import History
from shieldkit.running.definitions import definition
from shieldkit.softness import unmarked
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import show
from shieldkit.spaces.parameters import Pin, Values

#: Unless it is told otherwise, a shield with a history keeps at least this many steps of it.
DEFAULT_HISTORY = 1024
_WIDEST = 256  # numbers in an observation; copying more in each step has to be asked for


@dataclass(frozen=True)
class Setup:
    """A shield's components before they were bound. It never changes: an update makes another.

    Attributes:
        declared: The parameters as the constructor or the latest config gave them.
        history: The `history` option.
        first: The constructor's `marks`, once an update has replaced its constraints.
    """

    constraints: tuple[Any, ...]
    projector: Any
    scorers: tuple[Any, ...]
    fallback: Any
    shadow: bool
    metadata: Mapping[str, Any]
    declared: Values
    history: int | None
    env: weakref.ref[Any] | None = field(default=None, compare=False)
    first: Mapping[str, str] | None = None

    def bind(
        self, spaces: Context, values: Values, env: Any, kept: Mapping[int, BoundConstraint]
    ) -> Blueprint:
        """Return the blueprint under these parameters. `kept` are bound already, by position."""
        context = replace(spaces, constraints=self.constraints, env=env)
        with Pin(spaces.names.parameters, values):
            return bind_components(
                context, self.projector, self.scorers, self.fallback, self.shadow, kept
            )

    def beside(self, env: Any) -> Setup:
        """Return the same setup, which finds this environment for as long as others keep it."""
        try:
            return replace(self, env=weakref.ref(env))
        except TypeError:
            return replace(self, env=None)

    def history_for(self, blueprint: Blueprint) -> History | None:
        """Return an empty history of the length that these constraints call for, if any."""
        steps = self.history
        if steps is None:
            windows = [c.source.looks_back for c in blueprint.constraints if not c.tabled]
            if not (known := [window for window in windows if window is not None]):
                return None
            try:
                if Layout(blueprint.spaces.observations.space).size > _WIDEST:
                    return None
            except ConfigError:
                return None
            steps = max(DEFAULT_HISTORY, 2 * max(known))
        elif type(steps) is not int or steps < 0:
            raise ConfigError(f"history must be a number of steps, 0 or more: {show(steps)}")
        return History(blueprint.spaces, steps) if steps else None

    @cached_property
    def definitions(self) -> tuple[str, ...]:
        """Each constraint's digest, as another process would find it too."""
        return tuple(definition(unmarked(c), portable=True) for c in self.constraints)

    def marks(self, blueprint: Blueprint, values: Values) -> dict[str, str]:
        """Return a mark of each constraint and parameter that tells more than `definitions`.

        It sees a function's code, so under another Python it differs, and matches nothing.
        """
        return {
            f"constraint {bound.name!r}": f"{bound.soft} {digest}"
            for bound, digest in zip(blueprint.constraints, self._exact, strict=True)
        } | {f"parameter {name!r}": repr(value) for name, value in values.named().items()}

    @cached_property
    def _exact(self) -> tuple[str, ...]:
        return tuple(definition(unmarked(c), portable=False) for c in self.constraints)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"env": None}
