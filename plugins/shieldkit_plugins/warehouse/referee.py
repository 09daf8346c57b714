"""The compiled rules of `Clearance`, behind NumPy batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shieldkit import ConfigError
from shieldkit.envs.warehouse import Site
from shieldkit.envs.warehouse.features import OFFSET
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse import settling
from shieldkit_plugins.warehouse.claims import Physics, Workspace

# Thrusters are tried in steps of one over this, besides the proposal and the brake on each axis.
_STEPS = 8


class Referee:
    """Judges and settles thrusts [B, driven, 2], for fleets [B, taxis, features] of one site.

    Args:
        priority: The driven taxis' numbers, from the one with right of way down. With None, the
            taxi nearest its target goes first, and then the lowest number.
    """

    def __init__(self, site: Site, priority: Sequence[int] | None = None) -> None:
        self.site, self.physics, self.totals = site, Physics.of(site), site.floor.rack_totals()
        self.priority = None if priority is None else _checked(priority, site.driven)
        self._levels = np.linspace(-1, 1, 3 if site.control == "discrete" else 2 * _STEPS + 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.warm()

    def warm(self) -> None:
        """Compile now, so that no step has to."""
        site = self.site
        fleets = site.fleet(np.empty((0, *site.observation_shape), np.float32))
        nobody = fleets, np.empty((0, len(site.driven), 2))
        self.costs(*nobody)
        self.settle(*nobody)

    def costs(self, fleets: Array, thrusts: Array) -> Array:
        """Return how many paths are not clear, [B]. It is NaN for a fleet that cannot be."""
        costs, work = np.empty(len(fleets)), Workspace.of(self.site, self.physics, fleets.shape[1])
        settling.judge(_exact(fleets), _exact(thrusts), self.totals, self.physics, work, costs)
        return costs

    def refusals(self, fleets: Array, thrusts: Array) -> Array:
        """Return what each taxi's thrust is refused for, by priority, [B, driven], or `CLEAR`."""
        return self._settle(fleets, thrusts, self._levels[:0])[1]

    def settle(self, fleets: Array, thrusts: Array) -> tuple[Array, Array]:
        """Return the thrusts with the refused ones replaced, and which rows are then clear.

        A taxi that has no clear thrust brakes.
        """
        settled, _, clear = self._settle(fleets, thrusts, self._levels)
        return settled, clear

    def _settle(self, fleets: Array, thrusts: Array, levels: Array) -> tuple[Array, Array, Array]:
        size, driven = shape = thrusts.shape[:2]
        fleets, proposals = _exact(fleets), _exact(thrusts)
        results = proposals.copy(), np.empty(shape, np.int64), np.empty(size, bool)
        work = Workspace.of(self.site, self.physics, fleets.shape[1])
        scratch = np.empty(driven, np.int64), np.empty(driven, np.int64), np.empty((driven, 2))
        rules = self._orders(fleets), levels, self.totals, self.physics
        settling.settle(fleets, proposals, *rules, work, *scratch, *results)
        return results

    def _orders(self, fleets: Array) -> Array:
        if self.priority is not None:
            return np.tile(self.priority, (len(fleets), 1))
        if len(self.site.driven) == 1:
            return np.full((len(fleets), 1), self.site.driven.start)
        offsets = np.abs(fleets[:, self.site.agents, OFFSET])
        ranking: Array = (offsets[..., 0] + offsets[..., 1]).argsort(kind="stable")
        return ranking + self.site.driven.start


def _exact(array: Array) -> Array:
    """Return a copy of the one type that the functions are compiled for."""
    return np.array(array, np.float64, order="C")


def _checked(priority: Sequence[int], driven: range) -> Array:
    order = np.asarray(priority)
    if order.ndim != 1 or order.dtype.kind not in "iu" or sorted(order) != list(driven):
        raise ConfigError(
            f"priority must list each of taxis {driven[0]} to {driven[-1]} once; "
            f"received {show(priority)}"
        )
    return order.astype(np.int64)
