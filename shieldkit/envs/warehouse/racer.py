"""A fast and reckless controller, to show what a shield is for."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.envs.warehouse import motion
from shieldkit.envs.warehouse.features import OFFSET, POSITION, VELOCITY
from shieldkit.envs.warehouse.site import Site
from shieldkit.envs.warehouse.timetable import NEVER, THRUSTS, Timetable
from shieldkit.spaces.trees import Array

# A blocked taxi waits this many steps, and from then on tosses a coin for whether to step aside.
_PATIENCE = 2
# Having stepped aside, it stays out of the lane that it left for at least, and at most, this long.
_LEAST_STAY, _MOST_STAY = 3, 6
# Costs, in steps. The first two only choose among routes that are equally quick.
_CHANCE, _DIAGONAL = 0.2, 0.3
_STOP_TO_TURN, _BACK, _STAND, _RULED_OUT = 1.5, 5.0, 9.0, 50.0


class Racer:
    """Drives each taxi along its quickest route at full speed, as if it had the floor to itself.

    A taxi is *blocked* if it asked to move and is still in the same cell. Once it has been for a
    few steps, it steps aside, or backs up until it can. Only then does it look at other taxis, and
    only at the cells beside its own. Its tables limit it to floors of about 130 by 130 at the
    default speed.

    Args:
        env: A warehouse environment, or its `Site`.
        seed: Seeds the steps aside, and the choice among equally quick routes.
    """

    _heading: Array
    _side: Array

    def __init__(self, env: Any, seed: int = 0) -> None:
        self._site = Site.of(env)
        self._timetable = Timetable(self._site)
        self._generator = np.random.default_rng(seed)
        self._walls = np.pad(self._site.floor.racks, 1, constant_values=True)
        self._forget(0)

    def reset(self) -> None:
        """Forget who was blocked."""
        self._forget(0)

    def __call__(self, observation: ArrayLike) -> Any:
        site = self._site
        batch, single = site.batch(observation)
        fleet = site.known_fleet(batch)
        places = fleet[..., POSITION] + motion.lag(site.ticks) * fleet[..., VELOCITY]
        cells = motion.nearest_cell(np, places)
        driven, place, cell = (
            part[:, site.agents].reshape(-1, part.shape[2]) for part in (fleet, places, cells)
        )
        speed = motion.nearest_cell(np, driven[:, VELOCITY])
        target = motion.nearest_cell(np, driven[:, POSITION] + driven[:, OFFSET])
        times = self._timetable.after(cell, speed, target)
        options = speed[:, None] + THRUSTS  # the velocities within reach, [taxis, 9, 2]
        # A diagonal takes up two lanes, so it is driven only where it saves time.
        costs = times + _DIAGONAL * (options[..., 0] * options[..., 1] != 0)
        costs += _CHANCE * self._generator.random(times.shape)

        self._note_moves(cell)
        costs += _RULED_OUT * (_dot(options, self._side[:, None]) < 0)
        if len(taxis := np.flatnonzero(_dot(self._heading, self._heading))):
            costs[taxis] = times[taxis] / 2 + self._aside_costs(cells, taxis, speed[taxis])
        wanted = options[np.arange(len(cell)), costs.argmin(axis=1)]
        wanted[times.min(axis=1) == NEVER] = 0
        # A taxi that is boxed in goes back to asking for what it wanted.
        boxed_in = _dot(wanted, wanted) + _dot(speed, speed) == 0
        wanted[boxed_in], self._heading[boxed_in] = self._heading[boxed_in], 0
        self._cell, self._asked = cell, np.sign(wanted)
        thrusts = cell + wanted - place - driven[:, VELOCITY]
        actions = site.actions(thrusts.reshape(len(batch), -1, 2))
        return actions[0] if single else actions

    def _forget(self, taxis: int) -> None:
        # Each taxi's last cell and direction; the direction that it is stepping aside from, if it
        # is; and the side to which it stepped, while it stays there.
        self._cell, self._asked, self._heading, self._side = np.zeros((4, taxis, 2), np.int64)
        # The steps for which it has been blocked, and those that it has yet to stay.
        self._blocked, self._stay = np.zeros((2, taxis), np.int64)

    def _note_moves(self, cell: Array) -> None:
        """Begin and end steps aside, given the cells that the taxis have come to."""
        if len(cell) != len(self._cell):
            self._forget(len(cell))
        moved, generator = cell - self._cell, self._generator
        self._stay -= 1
        if (aside := _cross(moved, self._heading) != 0).any():
            self._heading[aside], self._side[aside] = 0, np.sign(moved[aside])
            self._stay[aside] = generator.integers(_LEAST_STAY, _MOST_STAY + 1, aside.sum())
        blocked = (_dot(moved, moved) == 0) & (_dot(self._asked, self._asked) != 0)
        self._blocked = (self._blocked + 1) * blocked
        gives_up = (self._blocked > _PATIENCE) & (generator.random(len(cell)) < 0.5)
        self._heading[gives_up], self._stay[gives_up] = self._asked[gives_up], 0
        self._side[self._stay <= 0] = 0

    def _aside_costs(self, cells: Array, taxis: Array, speed: Array) -> Array:
        """Return what each action costs these taxis, [K, 9]: least if it leaves their lane."""
        shape = np.array(self._site.floor.shape)
        anywhere, cells = cells.clip(-1, shape) + 1, cells.clip(0, shape - 1) + 1
        taken = np.repeat(self._walls[None], len(cells), axis=0)
        taken[np.arange(len(cells))[:, None], anywhere[..., 0], anywhere[..., 1]] = True
        env, agent = np.divmod(taxis[:, None], len(self._site.driven))
        row, column = np.moveaxis(cells[:, self._site.agents][env, agent], -1, 0)

        def is_free(ways: Array) -> Array:
            down, right = ways[..., 0], ways[..., 1]
            corners = taken[env, row + down, column] | taken[env, row, column + right]
            free: Array = ~(taken[env, row + down, column + right] | corners & (down * right != 0))
            return free

        heading, options = self._heading[taxis, None], speed[:, None] + THRUSTS
        sides = heading[..., ::-1] * np.array([(1, -1), (-1, 1)])
        # With several ticks, a taxi cannot turn off a rail without stopping first.
        can_turn = is_free(sides).any(axis=1) & speed.any(axis=1)
        ways = np.sign(options)
        costs = np.select(
            [
                ~options.any(axis=2),
                (ways != options).any(axis=2) | ~is_free(ways),
                _cross(options, heading) != 0,
                _dot(options, heading) < 0,
            ],
            [np.where(can_turn, _STOP_TO_TURN, _STAND)[:, None], _RULED_OUT, 0, _BACK],
            _RULED_OUT,
        )
        blurred: Array = costs + self._generator.random(costs.shape) / 2
        return blurred


def _dot(one: Array, other: Array) -> Array:
    product: Array = one[..., 0] * other[..., 0] + one[..., 1] * other[..., 1]
    return product


def _cross(one: Array, other: Array) -> Array:
    product: Array = one[..., 0] * other[..., 1] - one[..., 1] * other[..., 0]
    return product
