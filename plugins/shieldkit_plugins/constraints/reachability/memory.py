"""What the rules with state remember, as one row of numbers, and how an action changes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shieldkit import UnsafeSetup
from shieldkit.foresight import Other
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.rules import allows

#: The most numbers that the rules may remember at once. A window has one for each of its steps.
MAX_WIDTH = 2**12

# The shield adds a window up in an order of its own. Its sum is well within this share of ours.
_ROUNDING = 1e-11
_EXACT = 2.0**-10  # multiples of this add up with no rounding, unless they are vast


class _Window(NamedTuple):
    newest: int  # the column in which a commit leaves this step's value
    total: int
    values: slice  # oldest first


class _Part(NamedTuple):
    rule: Other
    state: slice
    windows: list[_Window]


class Memory:
    """The states and windows of some rules, laid out as the shield lends them.

    Attributes:
        borrowed: What to ask the shield for, as `Constraint.borrows`.
        initial: The row as an episode starts.
    """

    def __init__(self, rules: Sequence[Other]) -> None:
        self.borrowed = {rule.name: max(rule.windows.values(), default=0) for rule in rules}
        self._parts, width = [], 0
        for rule in rules:
            state = slice(width, width := width + rule.initial.size)
            windows = []
            for place, length in rule.windows.items():
                values = slice(width, width := width + length)
                windows.append(_Window(state.start + place, state.start + place + 1, values))
            self._parts.append(_Part(rule, state, windows))
        if width > MAX_WIDTH:
            raise self.too_much(f"{width:,} numbers at once, where the limit is {MAX_WIDTH:,}")
        self._windows = [window for part in self._parts for window in part.windows]
        self.initial: Array = np.zeros(width)
        for rule, state, _ in self._parts:
            self.initial[state] = rule.initial

    @property
    def names(self) -> str:
        return " and ".join(map(repr, self.borrowed))

    def too_much(self, amount: str) -> UnsafeSetup:
        return UnsafeSetup(
            f"it cannot plan around {self.names}, as there is too much to remember: {amount}. "
            "Shorten windows, stop a count where it no longer matters, make the count a part of "
            "the table's state, or let a rule give way, with sk.soft"
        )

    def keys(self, rows: Array) -> list[bytes]:
        """Return for each row the bytes that all rows of the same meaning share."""
        rows = rows + 0.0  # a copy, with no negative zero
        rows[np.isnan(rows)] = np.nan
        for _, total, values in self._windows:
            ours = rows[:, values].sum(axis=1)
            same = np.abs(rows[:, total] - ours) <= _ROUNDING * np.abs(rows[:, values]).sum(axis=1)
            rows[same, total] = ours[same] + 0.0
        keys: list[bytes] = np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}")[:, 0].tolist()
        return keys

    def telling_columns(self) -> Array:
        """Return the columns that tell rows apart. A sum follows from its window's values."""
        return np.delete(np.arange(len(self.initial)), [window.total for window in self._windows])

    def rows(self, keys: Sequence[bytes]) -> Array:
        return np.frombuffer(b"".join(keys)).reshape(len(keys), -1)

    def verdicts(self, observations: Array, rows: Array, actions: Array) -> tuple[Array, Array]:
        """Return which actions each rule is sure to allow, [B, rules], and which all may, [B].

        The two differ only where a verdict hangs on the rounding of a window's sum.
        """
        surely, perhaps = [], []
        for part in self._parts:
            found = [allows(part.rule, observations, s, actions) for s in _readings(part, rows)]
            surely.append(np.all(found, axis=0))
            perhaps.append(np.any(found, axis=0))
        return np.transpose(surely), np.asarray(np.all(perhaps, axis=0))

    def following(self, observations: Array, rows: Array, actions: Array) -> Array:
        """Return the rows once these actions have been executed."""
        after = np.empty_like(rows)
        for rule, state, _ in self._parts:
            after[:, state] = rule.following(observations, rows[:, state], actions)
        for newest, total, values in self._windows:
            after[:, values] = np.column_stack([rows[:, values][:, 1:], after[:, newest]])
            after[:, total] = after[:, values].sum(axis=1)
        return after


def _readings(part: _Part, rows: Array) -> Iterator[Array]:
    """Yield a rule's state, and then the same with each inexact sum a little higher and lower."""
    yield rows[:, part.state]
    for _, total, values in part.windows:
        size = np.abs(rows[:, values]).sum(axis=1)
        inexact = (rows[:, values] % _EXACT > 0).any(axis=1) | (size > 2**53 * _EXACT)
        for sign in (1, -1) if inexact.any() else ():
            moved = rows.copy()
            moved[inexact, total] += sign * _ROUNDING * size[inexact]
            yield moved[:, part.state]
