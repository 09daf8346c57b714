"""A fast and reckless controller, to show what a shield is for."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.envs.warehouse import motion
from shieldkit.envs.warehouse.observations import LOADED, OFFSET, POSITION, VELOCITY
from shieldkit.envs.warehouse.site import Site
from shieldkit.envs.warehouse.timetable import NEVER, THRUSTS, Timetable
from shieldkit.spaces.trees import Array

# How little a blocked taxi likes each turn, in eighths clockwise, and last, standing still.
_TURNS = np.array([9, 0, 0.5, 3, 2.5, 3, 1.5, 1, 5])
_BACK, _STAND = 4, 8
_FURTHEST = 8  # steps added to a detour
# The chance that a blocked taxi waits instead. Of two that meet head on, just one is heading down
# or right; and a blocker that is moving will soon be gone.
_WAITS_DOWN_OR_RIGHT, _WAITS_FOR_MOVER = 0.8, 0.9


class Racer:
    """Drives each taxi along its quickest route at full speed, as if it had the floor to itself.

    It looks at other taxis only once it has been blocked: when it asked to move and is still in the
    same cell. Then it steps aside, to the right if it can, or backs out of the lane. Call it with
    one observation or with a batch.

    Args:
        env: A warehouse environment, or its `Site`.
        seed: Seeds the steps aside, and the choice among equally quick routes.
    """

    _cell: Array
    _asked: Array
    _heading: Array
    _detour: Array
    _best: Array
    _loaded: Array
    _stuck: Array

    def __init__(self, env: Any, seed: int = 0) -> None:
        self._site = Site.of(env)
        self._timetable = Timetable(self._site)
        self._generator = np.random.default_rng(seed)
        self._aside = (
            1 if self._site.ticks == 1 else 2
        )  # with ticks, a cell takes two steps to leave
        self.reset()

    def reset(self) -> None:
        """Forget who was blocked."""
        self._forget(0)

    def __call__(self, observation: ArrayLike) -> Any:
        site = self._site
        batch, single = site.batch(observation)
        fleet = site.known_fleet(batch)
        driven = fleet[:, site.agents].reshape(-1, fleet.shape[2])
        if len(driven) != len(self._cell):
            self._forget(len(driven))
        velocity = driven[:, VELOCITY]
        place = driven[:, POSITION] + motion.lag(site.ticks) * velocity
        cell, speed = motion.nearest_cell(np, place), motion.nearest_cell(np, velocity)
        target = motion.nearest_cell(np, driven[:, POSITION] + driven[:, OFFSET])
        times = self._timetable.after(cell, speed, target)
        options = speed[:, None] + THRUSTS
        costs = times + self._generator.random(times.shape) / 2

        self._note_progress(times.min(axis=1), driven[:, LOADED])
        blocked = (self._asked != 0) & (cell == self._cell).all(axis=1)
        if blocked.any() or self._detour.any():
            self._step_aside(fleet, cell, options, blocked, costs)
        wanted = options[np.arange(len(cell)), costs.argmin(axis=1)]
        wanted[times.min(axis=1) == NEVER] = 0
        self._cell, self._asked = cell, motion.action_of(np.sign(wanted))
        # After backing out of a lane it goes further aside, so as not to re-enter it at once.
        backing = (self._detour > 0) & (_turn(self._heading, self._asked) == _BACK)
        self._detour = np.maximum(self._detour - 1, backing * (2 * self._aside + 1))
        actions = site.actions((cell + wanted - place - velocity).reshape(len(batch), -1, 2))
        return actions[0] if single else actions

    def _forget(self, taxis: int) -> None:
        self._cell = np.zeros((taxis, 2), np.int64)
        # The direction last asked for, the one that was blocked, and the steps aside still to go.
        self._asked, self._heading, self._detour = np.zeros((3, taxis), np.int64)
        # The least time to go so far on this leg, which leg it is, and the steps since that time.
        self._best, self._loaded, self._stuck = np.full((3, taxis), -1)

    def _note_progress(self, to_go: Array, loaded: Array) -> None:
        gained = (to_go < self._best) | (loaded != self._loaded)
        self._best, self._loaded = np.where(gained, to_go, self._best), loaded.copy()
        self._stuck = np.where(gained, 0, self._stuck + 1)

    def _step_aside(
        self, fleet: Array, cell: Array, options: Array, blocked: Array, costs: Array
    ) -> None:
        """Begin detours for blocked taxis, and rewrite the `costs` [taxis, 9] of all on one."""
        taxis, draw = np.flatnonzero(blocked), self._generator.random
        way = THRUSTS[self._asked[taxis]]
        standing = np.asarray(~fleet[..., VELOCITY].any(axis=2))
        held_up = self._occupied(fleet, standing, taxis, cell[taxis], way[:, None])[:, 0]
        patience = (2 * way[:, 0] + way[:, 1] > 0) * _WAITS_DOWN_OR_RIGHT
        taxis = taxis[draw(len(taxis)) >= np.where(held_up, patience, _WAITS_FOR_MOVER)]
        # The longer a taxi has gained nothing, the further it may go, which breaks up jams.
        further = draw(len(taxis)) * np.minimum(self._stuck[taxis] // 2, _FURTHEST)
        self._heading[taxis], self._detour[taxis] = self._asked[taxis], self._aside + further

        taxis = np.flatnonzero(self._detour)
        ways = np.sign(options[taxis])
        dislike = _TURNS[_turn(self._heading[taxis, None], motion.action_of(ways))]
        ruled_out = self._occupied(fleet, np.ones_like(standing), taxis, cell[taxis], ways)
        ruled_out = (ruled_out & ways.any(axis=2)) | (ways != options[taxis]).any(axis=2)
        costs[taxis] = costs[taxis] / 2 + dislike + 20 * ruled_out + draw(dislike.shape)

    def _occupied(
        self, fleet: Array, counted: Array, taxis: Array, cell: Array, ways: Array
    ) -> Array:
        """Return whether one of the `counted` taxis is next to each cell, in each way [K, n, 2]."""
        shape = np.array(self._site.floor.shape)
        there = np.zeros((len(fleet), *(shape + 2)), bool)
        rows, columns = (motion.nearest_cell(np, fleet[..., POSITION]).clip(0, shape - 1) + 1).T
        there[np.arange(len(fleet)), rows, columns] = counted.T
        env = taxis[:, None] // len(self._site.driven)
        row, column = (cell.clip(0, shape - 1) + 1).T[..., None]
        next_row, next_column = row + ways[..., 0], column + ways[..., 1]
        corners = there[env, row, next_column] | there[env, next_row, column]
        occupied: Array = there[env, next_row, next_column] | (corners & ways.all(axis=2))
        return occupied


def _turn(heading: Array, direction: Array) -> Array:
    """Return the index in `_TURNS` of going from one discrete action's direction to another's."""
    return np.where(direction == 0, _STAND, (direction - heading) % 8)
