"""Some of a log's steps, as arrays that remember which step follows which."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shieldkit import Transitions
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import Coding
from shieldkit_plugins.models.fitting.lags import Series
from shieldkit_plugins.models.fitting.split import ages, shows_dynamics


@dataclass(frozen=True)
class Steps:
    """Rows in the log's order.

    Attributes:
        states, following: Before and after each step, not standardised, [N, n].
        controls: The actions' standardised features.
        run: How many steps, from each row on, follow each other without a break.
        regular: Which steps show the dynamics.
    """

    states: Array
    controls: Array
    following: Array
    rewards: Array
    terminated: Array
    run: Array
    regular: Array

    @classmethod
    def of(cls, log: Transitions, coding: Coding, rows: Array) -> Steps:
        broken = (np.diff(rows) != 1) | (np.diff(log.episodes[rows]) != 0)
        ends, index = np.flatnonzero(np.append(broken, True)), np.arange(len(rows))
        return cls(
            coding.states(trees.take(log.observations, rows)),
            coding.controls(trees.take(log.actions, rows), len(rows)),
            coding.states(trees.take(log.next_observations, rows)),
            log.rewards[rows],
            log.terminated[rows],
            ends[np.searchsorted(ends, index)] - index + 1,
            shows_dynamics(log)[rows],
        )

    def __len__(self) -> int:
        return len(self.run)

    @property
    def age(self) -> Array:
        """How many steps lead up to each without a break."""
        return ages(np.arange(len(self)) + self.run)

    def series(self, coding: Coding) -> Series:
        """Return the steps in the form in which lags are sought."""
        changes = (self.following - self.states) * coding.factor
        return Series(coding.standard(self.states), self.controls, changes, self.age, self.regular)

    def windows(self, starts: Array, length: int) -> tuple[Array, Array]:
        """Return the rows [length, B] from each start on, and which come before a break."""
        ahead, run = np.arange(length)[:, None], self.run[starts]
        return starts + np.minimum(ahead, run - 1), ahead < run
