"""Binding a shield's components to its spaces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from shieldkit.config import registry
from shieldkit.constraint import Constraint, Context, is_linear
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.errors import ComponentError, ConfigError, ShieldError, blame
from shieldkit.pipeline.checks import Check, returned_numbers
from shieldkit.pipeline.clock import Clock
from shieldkit.pipeline.table import TableCheck, tabulated
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

Component = TypeVar("Component", Constraint, Projector, RiskScorer)

_KINDS: dict[type, tuple[str, str]] = {
    Constraint: ("constraint", "an sk.Constraint; wrap a function in sk.allow or sk.limit"),
    Projector: ("projector", "an sk.Projector or the name of one"),
    RiskScorer: ("scorer", "an sk.RiskScorer or the name of one"),
}


class Parts:
    """The spaces, the bound components and the clock of one shield.

    `names` labels a list of costs: first the action space's own limit, then each constraint.
    """

    def __init__(
        self,
        context: Context,
        projector: Projector | str | None,
        scorers: Iterable[RiskScorer | str],
        seed: int,
    ) -> None:
        self.observations = context.observations
        self.actions = context.actions
        self.device: Any = None
        self.clock = Clock(seed)
        self.checks = [_check(constraint, context) for constraint in context.constraints]
        self.names = (self.actions.limit, *(check.name for check in self.checks))
        self.linear = [index for index, check in enumerate(self.checks) if check.linear]
        _require_distinct("constraint", self.names)
        context = replace(context, constraints=tuple(check.constraint for check in self.checks))
        if projector is None:
            projector = _brought_projector(context.constraints) or self.actions.default_projector
        self.projector = _bind(projector, Projector, context)  # type: ignore[type-abstract]
        self.scorers = [_bind(s, RiskScorer, context) for s in scorers]  # type: ignore[type-abstract]
        _require_distinct("scorer", [scorer.name for scorer in self.scorers])
        #: Whether one row is corrected in microseconds, by look-ups alone.
        self.quick_singly = (
            all(type(check) is TableCheck for check in self.checks)
            and not (self.scorers or self.actions.shape)
            and type(self.projector).project_one is not Projector.project_one
        )

    def work_on(self, device: Any) -> None:
        """Have the constraints that can take tensors get them on this device; None for NumPy."""
        self.device = device
        for check in self.checks:
            check.device = device if check.on_device else None

    def frames(self, observations: Any, rows: Array) -> list[Any]:
        return [check.frame(observations, rows) for check in self.checks]

    def listed(self, costs: dict[str, Array], index: int) -> list[float | None]:
        """Return one row of a batch's costs in the order of `names`."""
        return [trees.figures(costs[name], index) if name in costs else None for name in self.names]

    def scores(
        self, observations: Any, actions: Array, costs: dict[str, Array]
    ) -> dict[str, Array]:
        """Return each scorer's risk for these safe actions, [B]."""
        scores = {}
        if self.scorers:
            observations, actions, costs = trees.moved((observations, actions, costs), None)
            actions = actions.astype(self.actions.argument_dtype, copy=False)
        for scorer in self.scorers:
            label = f"scorer {scorer.name!r}"
            try:
                risk = scorer.score(*trees.copy((observations, actions, costs)))
                scores[scorer.name] = returned_numbers(risk, (len(actions),), label, columns=False)
            except Exception as error:
                raise blame(label, error)  # noqa: B904 (`blame` sets the cause)
            if np.isnan(scores[scorer.name]).any():
                raise ComponentError(f"{label} returned NaN")
        return scores


def _check(constraint: Constraint, context: Context) -> Check:
    constraint = _bind(constraint, Constraint, context)  # type: ignore[type-abstract]
    if is_linear(constraint):
        from shieldkit.pipeline.linear import LinearCheck  # loads numba

        return LinearCheck(constraint, context)
    return tabulated(Check(constraint, context), context)


def _bind(component: Component | str, kind: type[Component], context: Context) -> Component:
    word, expected = _KINDS[kind]
    if isinstance(component, str) and kind is not Constraint:
        component = registry.find(word, component).create({}, context.env)
    if isinstance(component, type):
        title = component.__name__
        raise ConfigError(f"{title} is a class; give an instance, as in {title}(...)")
    if not isinstance(component, kind):
        raise ConfigError(f"a {word} must be {expected}; received {show(component)}")
    name = getattr(component, "name", None)
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{word} {type(component).__name__} needs a `name`, a string")
    try:
        bound = component.bind(context)
    except ShieldError:
        raise
    except Exception as error:
        raise blame(f"{word} {name!r}", error)  # noqa: B904
    if not isinstance(bound, kind):
        raise ConfigError(f"{word} {name!r}: bind() returned {show(bound)}, and not the {word}")
    return bound


def _brought_projector(constraints: Sequence[Constraint]) -> Projector | None:
    brought = {c.name: p for c in constraints if (p := c.projector()) is not None}
    if len({type(projector) for projector in brought.values()}) > 1:
        raise ConfigError(
            f"constraints {list(brought)} bring different projectors; choose one with projector="
        )
    return next(iter(brought.values()), None)


def _require_distinct(word: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"the {word} name {name!r} is taken; give each its own with name=")
