"""Where taxis are as an episode begins: on random cells, or where `reset` is told."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit.envs.warehouse import motion
from shieldkit.envs.warehouse.site import Site
from shieldkit.errors import InvalidInput, suggest
from shieldkit.spaces.numbers import numbers, outside
from shieldkit.spaces.trees import Array

_OPTIONS = ("cells", "velocities")


def random_cells(free: Array, size: int, taxis: int, generator: np.random.Generator) -> Array:
    """Return [size, taxis, 2]: in each row, distinct cells out of `free`."""
    # Adding each draw's rank to it parts equal draws, at no cost that grows with the floor.
    draws = generator.integers(len(free) - taxis + 1, size=(size, taxis))
    ranks = draws.argsort(axis=1, kind="stable").argsort(axis=1)
    cells: Array = free.take(draws + ranks, axis=0)
    return cells


def given_start(site: Site, options: Mapping[str, Any] | None) -> Array | None:
    """Return the positions and velocities [2, 2, taxis] that `reset`'s options give, if any."""
    if not options:
        return None
    for key in options:
        if key not in _OPTIONS:
            raise InvalidInput(f"reset has no option {key!r}; {suggest(str(key), _OPTIONS)}")
    if "cells" not in options:
        raise InvalidInput("reset needs 'cells' to go with 'velocities'")
    shape, top = (site.taxis, 2), np.array(site.max_speed)
    cells = numbers(options["cells"], shape, "cells")
    velocities = numbers(options.get("velocities", np.zeros(shape)), shape, "velocities")
    if outside(velocities, -top, top) is not None:
        raise InvalidInput(f"velocities must be whole numbers from {-top} to {top}")
    off = outside(cells, np.zeros(2), np.array(site.floor.shape) - 1)
    taken: set[tuple[int, ...]] = set()
    for taxi, cell in enumerate(map(tuple, cells.tolist())):
        if (off is not None and off[taxi].any()) or site.floor.racks[int(cell[0]), int(cell[1])]:
            raise InvalidInput(f"taxi {taxi} cannot start at {cell}, which is no cell of the floor")
        if cell in taken:
            raise InvalidInput(f"taxi {taxi} cannot start at {cell}, where another taxi is")
        taken.add(cell)
    return np.stack([cells.T, velocities.T]).astype(motion.THRUSTS.dtype)
