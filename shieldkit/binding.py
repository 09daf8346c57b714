"""Binding the components that a user names or gives into the blueprint of one shield."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar

from shieldkit.config import registry
from shieldkit.constraint import Constraint, Context
from shieldkit.correction.alternatives import with_alternatives
from shieldkit.correction.corrector import Corrector
from shieldkit.correction.fallback import Fallback
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.correction.ranks.relaxer import Relaxer
from shieldkit.errors import ConfigError, ShieldError, blame
from shieldkit.foresight import Other
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint, read_constraint
from shieldkit.softness import Soft, unmarked
from shieldkit.spaces.numbers import show
from shieldkit.spaces.parameters import Pin

Component = TypeVar("Component", Constraint, Projector, RiskScorer)

_KINDS: dict[type, tuple[str, str]] = {
    Constraint: ("constraint", "an sk.Constraint; wrap a function in sk.allow or sk.limit"),
    Projector: ("projector", "an sk.Projector or the name of one"),
    RiskScorer: ("scorer", "an sk.RiskScorer or the name of one"),
}


def bind_components(
    context: Context,
    projector: Projector | str | None,
    scorers: Iterable[RiskScorer | str],
    fallback: Any,
    shadow: bool,
    kept: Mapping[int, BoundConstraint],
) -> Blueprint:
    """Return the blueprint. The constraints at the positions in `kept` are bound already."""
    parameters = context.names.parameters
    with Pin(parameters, parameters.seen) as pin:
        spaces = replace(context, constraints=(), env=None)  # the environment is not kept
        marked = [isinstance(constraint, Soft) for constraint in context.constraints]
        context = _with_constraints(context, tuple(map(unmarked, context.constraints)), marked)
        constraints, readers = _bind_constraints(context, spaces, marked, kept)
        bound = tuple(constraint.source for constraint in constraints)
        context = _with_constraints(context, bound, marked)
        brought = _brought_projector(bound) if projector is None else None
        if projector is None:
            projector = brought or spaces.actions.default_projector
        corrector = Corrector(
            _bind(projector, Projector, context),  # type: ignore[type-abstract]
            [_bind(scorer, RiskScorer, context) for scorer in scorers],  # type: ignore[type-abstract]
        )
        _require_distinct("scorer", [scorer.name for scorer in corrector.scorers])
        name, default = spaces.actions.default_projector, None
        # A constraint brings a projector because the default would take too long over it.
        if brought is None and not (isinstance(projector, str) and projector == name):
            default = partial(_bind, name, Projector, replace(context, env=None))  # type: ignore[type-abstract]
        if corrector.name == name:
            corrector = with_alternatives(corrector, constraints)
        relaxer = Relaxer(spaces.actions, constraints, corrector, default)
        declared = None if fallback is None else Fallback(fallback, spaces.actions, relaxer)
        if context.soft or isinstance(fallback, str):
            relaxer.prepare(constraints)
        hard = tuple(constraint for constraint in constraints if not constraint.soft)
        parts = corrector, declared, shadow, relaxer, hard, context.soft
        blueprint = Blueprint(spaces, constraints, *parts, parameters.seen)
    readers.update([""] if pin.reads else [])  # the projector or a scorer
    return replace(blueprint, built_on_parameters=frozenset(readers))


def _bind_constraints(
    context: Context,
    spaces: Context,
    soft: list[bool],
    kept: Mapping[int, BoundConstraint],
) -> tuple[tuple[BoundConstraint, ...], set[str]]:
    """Return the constraints in their order, and the names of those that read a parameter to bind.

    Those that look ahead are bound last, since they must know the others.
    """
    given, read = context.constraints, dict[int, BoundConstraint]()
    parameters, readers = spaces.names.parameters, set[str]()
    ranks = [
        2 if getattr(c, "rolls_out", False) is True else getattr(c, "looks_ahead", False) is True
        for c in given
    ]
    for rank in sorted(set(ranks)):
        others = tuple(Other(read[at], spaces) for at in sorted(read) if not soft[at])
        for at in (at for at, its in enumerate(ranks) if its == rank):
            if at in kept:
                read[at] = kept[at]
                continue
            with Pin(parameters, parameters.seen) as pin:
                bound = _bind(given[at], Constraint, replace(context, others=others))  # type: ignore[type-abstract]
                read[at] = read_constraint(bound, spaces, soft[at])
            readers.update([bound.name] if pin.reads else [])
        _require_distinct("constraint", [spaces.actions.limit, *(c.name for c in read.values())])
    return tuple(read[at] for at in sorted(read)), readers


def _with_constraints(context: Context, constraints: tuple[Any, ...], soft: list[bool]) -> Context:
    names = frozenset(getattr(c, "name", "") for c in compress(constraints, soft))
    return replace(context, constraints=constraints, soft=names)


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
    brought = {}
    for constraint in constraints:
        try:
            if (projector := constraint.projector()) is not None:
                brought[constraint.name] = projector
        except Exception as error:
            raise blame(f"constraint {constraint.name!r}", error)  # noqa: B904
    if len({type(projector) for projector in brought.values()}) > 1:
        raise ConfigError(
            f"constraints {list(brought)} bring different projectors; choose one with projector="
        )
    return next(iter(brought.values()), None)


def _require_distinct(word: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"the {word} name {name!r} is taken; give each its own with name=")
