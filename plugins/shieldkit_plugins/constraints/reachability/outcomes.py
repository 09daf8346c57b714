"""Holding what really happened against the table."""

from __future__ import annotations

from math import isclose, isnan

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.danger import Danger
from shieldkit_plugins.constraints.reachability.table import TransitionTable

_LISTED = 6  # next states that a report names
_ROUNDING = 2.0**-23  # of a reward that has passed through float32


class OutcomeMonitor:
    """Reports the outcomes that the table calls impossible.

    A reward that differs from the table's is no error in itself, since wrappers rescale rewards.
    It is one if it makes unsafe a transition that the table has as safe.
    """

    def __init__(self, table: TransitionTable, unsafe: Array, danger: Danger) -> None:
        self._table, self._unsafe, self._danger = table, unsafe, danger

    def judge(
        self, state: float, action: int, reached: float, reward: float, done: bool
    ) -> tuple[bool, str | None]:
        """Return whether one episode went on safely, and how the table is wrong if it is."""
        if isnan(state) or isnan(reached):
            return False, None
        table, unsafe = self._table, self._unsafe
        pair, reached = table.pair(int(state), action), int(reached)
        listed = range(table.offsets.item(pair), table.offsets.item(pair + 1))
        same = [t for t in listed if table.successor.item(t) + table.first_state == reached]
        if not same:
            known = sorted({int(table.next_states(t)) for t in listed})
            named = ", ".join(map(str, known[:_LISTED])) + ", ..." * (len(known) > _LISTED)
            return False, (
                f"{table.place(pair)} reached state {reached}, which the table calls impossible; "
                f"it lists {named or 'nothing'}"
            )
        if isnan(reward):  # nor, then, is the end of the episode known
            return not done and any(not (unsafe[t] or table.terminated[t]) for t in same), None
        exact = [t for t in same if table.reward.item(t) == reward]
        exact = exact or [t for t in same if isclose(table.reward[t], reward, rel_tol=_ROUNDING)]
        if exact:
            same, harmed = exact, unsafe.item(exact[0])
        else:
            columns = (np.array([value]) for value in (int(state), action, reached, reward))
            harmed = self._danger.ask(*columns).item()
            if harmed and not unsafe[same].any():
                return False, (
                    f"{table.place(pair)} reached state {reached} with the unsafe reward "
                    f"{reward:g}; the table has {table.reward[same[0]]:g}"
                )
        if not done and all(table.terminated.item(t) for t in same):
            return False, (
                f"{table.place(pair)} reached state {reached} and the episode went on; the table "
                "says that it ends there"
            )
        return not (done or harmed), None
