"""The shield's other hard constraints: which a fixed point can count on, and what they allow."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit import Constraint, Context, UnsafeSetup
from shieldkit.foresight import Other
from shieldkit.kernel.isolation import Failures, failing_rows
from shieldkit.rules.words.rule import Rule
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.table import TransitionTable

PAIRS_AT_ONCE = 2**16


def read(
    context: Context, planner: Constraint, table: TransitionTable
) -> tuple[dict[str, Array], list[Other]]:
    """Return which pairs each rule without state allows, by name; and the rules with state."""
    masks, remembering = {}, []
    for rule in context.others:
        if why := _obstacle(rule):
            refuse(context, planner, rule.name, why)
        elif not rule.initial.size:
            masks[rule.name] = _mask(rule, table)
        elif _is_member(context, planner):
            remembering.append(rule)
    return masks, remembering


def looking_ahead(context: Context, planner: Constraint) -> list[Constraint]:
    """Return the other hard constraints that look ahead."""
    if not _is_member(context, planner):
        return []
    ahead = [c for c in context.constraints if c.looks_ahead or c.rolls_out]
    return [c for c in ahead if c.name != planner.name and c.name not in context.soft]


def refuse(context: Context, planner: Constraint, name: str, why: str) -> None:
    """Raise, unless the planner is soft. It then promises nothing, and plans around what it can."""
    if planner.name not in context.soft:
        raise UnsafeSetup(
            f"it cannot plan around {name!r}: {why}. Or wrap one of the two in sk.soft"
        )


def _is_member(context: Context, planner: Constraint) -> bool:
    """Otherwise a plugin holds it, and the shield lends it nothing."""
    return any(type(c) is type(planner) and c.name == planner.name for c in context.constraints)


def _obstacle(rule: Other) -> str | None:
    """Say why it cannot be known now what a rule will allow later, and what to do about it."""
    if not rule.foreseeable:
        return (
            "its state follows outcomes, in `observe`. Advance it in `commit`, which sees each "
            "observation too; or set `watches = True` if `observe` changes it only after a surprise"
        )
    # A rule in words reads nothing but its parameters, and an update of those binds anew.
    if not (rule.initial.size or rule.source.static or isinstance(rule.source, Rule)):
        return (
            "it is not static, so it may later forbid the way out. Give it static=True if it "
            "depends on its arguments alone, or write it with sk.rule, and what changes as a "
            "parameter"
        )
    return None


def _mask(rule: Other, table: TransitionTable) -> Array:
    mask = np.zeros((table.state_count, table.action_count), bool)

    def fill(states: Array) -> None:
        observations, actions = table.unpair(table.pairs_of(states))
        allowed = allows(rule, observations, np.zeros((len(actions), 0)), actions)
        mask[states] = allowed.reshape(len(states), -1)

    in_parts(fill, table.state_count, PAIRS_AT_ONCE // table.action_count, every_state=True)
    return mask.ravel()


def allows(rule: Other, observations: Array, states: Array, actions: Array) -> Array:
    return np.asarray((rule.costs(observations, states, actions) <= 0).all(axis=1))


def in_parts(fill: Callable[[Array], None], count: int, stride: int, every_state: bool) -> None:
    """Call `fill` on all rows but those where a rule fails: the shield could not act there.

    A rule that fails in every state is itself broken, so that is raised.
    """
    failures: Failures = {}
    for rows in np.array_split(np.arange(count), -(-count // max(stride, 1))):
        failures |= failing_rows(fill, rows, count)
    if every_state and len(failures) == count:
        raise failures[0]
