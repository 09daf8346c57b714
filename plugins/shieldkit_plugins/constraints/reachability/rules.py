"""The shield's other rules, as far as a fixed point may count on them."""

from __future__ import annotations

import numpy as np

from shieldkit import ComponentError, Context, Shield
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.table import TransitionTable

_PAIRS_AT_ONCE = 2**16


def static_masks(context: Context, table: TransitionTable) -> dict[str, Array]:
    """Return which pairs each static rule allows, by name.

    A constraint that looks ahead is left out even if it is static: it counts on actions of its
    own being available later, which this fixed point would not preserve.
    """
    masks = {}
    states = np.arange(table.state_count) + table.first_state
    stride = max(1, _PAIRS_AT_ONCE // table.action_count)
    spaces = context.observations.space, context.actions.space
    for rule in context.constraints:
        if rule.static and not rule.looks_ahead:
            # A shield of its own judges the rule exactly as the real one will.
            alone = Shield(*spaces, [rule], "masking", env=context.env)
            if alone.constraints[0].initial_state() is None:
                parts = np.array_split(states, -(-len(states) // stride))
                masks[rule.name] = np.concatenate([_checked(alone, p, table) for p in parts])
    return masks


def _checked(shield: Shield, states: Array, table: TransitionTable) -> Array:
    """Return a rule's mask. One that fails on all these states is broken, so that is raised."""
    failures: list[ComponentError] = []
    mask = _mask(shield, states, table.action_count, failures)
    if len(failures) == len(states):
        raise failures[0]
    return mask


def _mask(shield: Shield, states: Array, width: int, failures: list[ComponentError]) -> Array:
    """A rule allows nothing in a state on which it fails: the shield could not act there."""
    try:
        return shield.mask(states).ravel()
    except ComponentError as error:
        if len(states) == 1:
            failures.append(error)
            return np.zeros(width, bool)
    halves = np.array_split(states, 2)
    return np.concatenate([_mask(shield, half, width, failures) for half in halves])
