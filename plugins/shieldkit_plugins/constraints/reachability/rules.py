"""The shield's other rules, as far as a fixed point may count on them."""

from __future__ import annotations

import numpy as np

from shieldkit import Context, Shield
from shieldkit.kernel.isolation import failing_rows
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
                masks[rule.name] = np.concatenate([_mask(alone, p, table) for p in parts])
    return masks


def _mask(shield: Shield, states: Array, table: TransitionTable) -> Array:
    """Return a rule's mask. It allows nothing where it fails: the shield could not act there."""
    mask = np.zeros((len(states), table.action_count), bool)

    def fill(rows: Array) -> None:
        mask[rows] = shield.mask(states[rows])

    failures = failing_rows(fill, np.arange(len(states)), len(states))
    if len(failures) == len(states):  # then the rule itself is broken
        raise failures[0]
    return mask.ravel()
