"""The ways of setting an action's switches, in order of how many they change."""

from __future__ import annotations

import math

import numpy as np

from shieldkit import ConfigError
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array

#: The most combinations of switches, in an action with numbers to solve for and in one without.
MAX_COMBINATIONS, MAX_WITHOUT_NUMBERS = 2**12, 2**16
#: What became of a row in the compiled search. An undecided one needs the general search.
FOUND, NONE, UNDECIDED = 0, 1, 2


class Switches:
    """Every combination, as a shift of each switch from the proposal's, round its choices.

    Attributes:
        columns: The elements that are switches with a choice to make, [s].
        first, sizes: Their first choices and their numbers of choices, [s].
        shifts: [combinations, s], those that change fewer switches first.
        levels: The shifts that change no switch, those that change one, and so on.
    """

    def __init__(self, space: MixedActions, user: str) -> None:
        limit = MAX_WITHOUT_NUMBERS if space.switches.all() else MAX_COMBINATIONS
        if (count := space.combinations) > limit:
            many = f"{count:,}" if count < 10**12 else f"about 1e{math.log10(count):.0f}"
            raise ConfigError(
                f"{user} may try every combination of the switches, and this action has {many}; "
                f"the limit is {limit:,}. Make an amount an integer Box, which is solved for, or "
                "use one shield for each group of switches"
            )
        self.columns = np.flatnonzero(space.switches & (space.high > space.low))
        self.first = space.low[self.columns]
        self.sizes = space.high[self.columns] - self.first + 1
        shifts = np.indices(self.sizes.astype(int)).reshape(len(self.columns), count).T
        changed = np.count_nonzero(shifts, axis=1)
        self.shifts = np.ascontiguousarray(shifts[np.argsort(changed, kind="stable")], np.float64)
        self.levels = np.split(self.shifts, np.cumsum(np.bincount(changed))[:-1])

    def shifted(self, actions: Array, shifts: Array) -> Array:
        """Return each flat action [B, n] under each shift [c, s], as [B * c, n]."""
        tried = actions.repeat(len(shifts), axis=0)
        places = tried[:, self.columns] - self.first + np.tile(shifts, (len(actions), 1))
        tried[:, self.columns] = self.first + places % self.sizes
        return tried
