"""Changing what a running shield is. All that can fail is done first, and then it is swapped."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shieldkit.errors import ConfigError, suggest
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.gate import Gate
from shieldkit.rules.words.rule import Rule
from shieldkit.running.definitions import basis_of, definition
from shieldkit.running.recall import Recall
from shieldkit.running.setup import Setup
from shieldkit.softness import Soft, soft, unmarked
from shieldkit.spaces.parameters import Pin, Values


def update(
    gate: Gate, old: Setup, new: Setup, values: Values, env: Any, swapped: Callable[[], None]
) -> None:
    """Put another setup or other parameters in force, or raise and change nothing.

    `swapped` is called before the next decision can begin.
    """
    before = gate.blueprint
    parameters = before.spaces.names.parameters
    if new is old:
        after = with_parameters(before, old, values, env)
        changed: list[str] = []
    else:
        _require_sound_names(before, new, values)
        after = _as_bound(new, old, before).bind(before.spaces, values, env, {})
        changed = _changed(old, before, new, after)
    previous = {c.name: c for c in before.constraints}
    same = {c.name: previous[c.name] for c in after.constraints if c.name in previous}
    same = {name: c for name, c in same.items() if name not in changed}
    joining = [c for c in after.constraints if _has_state(c) and not _fits(c, same)]
    recall = Recall(gate, after, joining) if joining else None
    teachers = {c.name: same.get(c.name) or _alike(c, before) for c in after.constraints}
    history = None if new is old else new.history_for(after)
    with Pin(parameters, values):
        if recall is not None:
            recall.catch_up()
        with gate.lock:
            if recall is not None:
                recall.catch_up()
            for constraint in after.constraints:
                _pass_on_learnt(teachers[constraint.name], constraint)
            if gate.log is not None:
                gate.write(gate.log.update, after, new.metadata, _changes(before, after, changed))
            recalled = {c.name: recall.standing for c in joining if recall is not None}
            gate.swap(after, recalled)
            swapped()
            gate.standing.keep_history(history)
            gate.stats.updates += 1


def with_parameters(before: Blueprint, setup: Setup, values: Values, env: Any) -> Blueprint:
    """Return the blueprint for other values. Only what was built on the old ones is bound again."""
    stale = {c.name for c in before.constraints if c.source.looks_ahead and not c.source.rolls_out}
    if not (stale := stale | before.built_on_parameters):
        return replace(before, parameters=values)
    kept = {
        at: c
        for at, c in enumerate(before.constraints)
        if not (c.name in stale or c.source.looks_ahead or c.source.rolls_out)
    }
    return _as_bound(setup, setup, before).bind(before.spaces, values, env, kept)


def as_given(constraints: tuple[Any, ...], old: Setup, before: Blueprint) -> tuple[Any, ...]:
    """Return the constraints, with the original in place of any that is the shield's bound copy."""
    originals = {
        id(bound.source): given
        for given, bound in zip(old.constraints, before.constraints, strict=True)
        if bound.source is not unmarked(given)
    }
    return tuple(_marked(originals.get(id(unmarked(c)), c), c) for c in constraints)


def _as_bound(new: Setup, old: Setup, before: Blueprint) -> Setup:
    """One that rolls out is bound again from its bound copy, which holds what it has worked out."""
    copies = {
        id(unmarked(given)): bound.source
        for given, bound in zip(old.constraints, before.constraints, strict=True)
        if bound.source.rolls_out
    }
    constraints = (_marked(copies.get(id(unmarked(c)), c), c) for c in new.constraints)
    return replace(new, constraints=tuple(constraints))


def _marked(constraint: Any, like: Any) -> Any:
    return soft(constraint) if isinstance(like, Soft) else constraint


def _changed(old: Setup, before: Blueprint, new: Setup, after: Blueprint) -> list[str]:
    """Return the names that stay, but stand for another definition."""
    names = ([c.name for c in blueprint.constraints] for blueprint in (before, after))
    was, now = (
        dict(zip(named, map(unmarked, setup.constraints), strict=True))
        for named, setup in zip(names, (old, new), strict=True)
    )
    return [
        name
        for name, given in now.items()
        if was.get(name, given) is not given
        and definition(was[name], portable=False) != definition(given, portable=False)
    ]


def _has_state(constraint: BoundConstraint) -> bool:
    return constraint.initial is not None and constraint.initial.size > 0  # it may only borrow


def _fits(constraint: BoundConstraint, same: Mapping[str, BoundConstraint]) -> bool:
    """Return whether the state that is stored under its name is one that it can take."""
    old = same.get(constraint.name)
    if old is None or old.initial is None or constraint.initial is None:
        return False
    return old is constraint or (
        (old.initial.shape, old.windows, basis_of(old, False))
        == (constraint.initial.shape, constraint.windows, basis_of(constraint, False))
    )


def _alike(constraint: BoundConstraint, before: Blueprint) -> BoundConstraint | None:
    """Return an earlier constraint with the same basis, and of the same name if there is one."""
    if (basis := basis_of(constraint, False)) is None:
        return None
    earlier = sorted(before.constraints, key=lambda old: old.name != constraint.name)
    return next((old for old in earlier if basis_of(old, False) == basis), None)


def _pass_on_learnt(old: BoundConstraint | None, new: BoundConstraint) -> None:
    if old is None or old.source is new.source:
        return
    if learnt := old.form.call(None, old.source.learnt):
        new.form.call(None, new.source.relearn, learnt)


def _require_sound_names(before: Blueprint, new: Setup, values: Values) -> None:
    names, known = before.spaces.names, before.parameters.columns
    texts = [f"{c.holds} {c.when}" for c in map(unmarked, new.constraints) if isinstance(c, Rule)]
    words = set(re.findall(r"\w+", " ".join(texts)))
    for name in values.columns.keys() - known.keys():
        names.require_free(name)
        # A misspelt name would leave the old value in force.
        if name not in words and (hint := suggest(name, known)).endswith("?"):
            raise ConfigError(f"update: no rule reads the new parameter {name!r}; {hint}")


def _changes(before: Blueprint, after: Blueprint, changed: list[str]) -> dict[str, Any]:
    """Return what the log says is different."""
    was, now = ({c.name: c.soft for c in each.constraints} for each in (before, after))
    changes = {
        "parameters": parameter_changes(before.parameters, after.parameters),
        "added": [name for name in now if name not in was],
        "removed": [name for name in was if name not in now],
        "changed": [
            name for name in now if name in changed or was.get(name, now[name]) != now[name]
        ],
    }
    return {key: value for key, value in changes.items() if value}


def parameter_changes(before: Values, after: Values) -> dict[str, Any]:
    was, now = before.named(), after.named()
    return {
        name: {"from": was.get(name), "to": to} for name, to in now.items() if was.get(name) != to
    }
