"""Handing a problem to the compiled search, where that can take it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shieldkit.correction.graphs import OfferedGraph
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.mixed.linear import search
from shieldkit_plugins.solvers.mixed.pieces import Pieces
from shieldkit_plugins.solvers.mixed.switches import Switches
from shieldkit_plugins.solvers.quadratic.batch import warm
from shieldkit_plugins.solvers.rows import side_by_side

_NO_TAPE = np.zeros(1, np.uint32), np.zeros(1), 0, np.empty((1, 0)), np.empty((1, 0))


class LinearSearch:
    """For actions whose numbers are all real and of one dtype."""

    def __init__(self, space: MixedActions, switches: Switches, pieces: Pieces) -> None:
        reals, n = np.flatnonzero(~space.switches), space.size
        self._pieces, self._width = pieces, n + 1
        self._plan: tuple[Array, ...] = (
            *(switches.columns, switches.first, switches.sizes, switches.shifts),
            *(reals, space.low[reals], space.high[reals]),
            np.empty((1, len(reals)), space.precision),
        )
        self._no_planes, self._no_metric = (
            (np.empty((1, 0, n)), np.empty((1, 0))),
            np.empty((0, n, n)),
        )
        self._warm()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Arrays from shared memory are read-only, for which the search would be compiled anew.
        self.__dict__ = state | {"_plan": tuple(map(np.array, state["_plan"]))}
        self._warm()

    def solve(
        self,
        offers: Mapping[str, OfferedGraph],
        halfspaces: Sequence[tuple[Array, Array]],
        proposals: Array,
        metric: Array | None,
    ) -> tuple[Array, Array] | None:
        """Return the actions [B, n] and their outcomes, or None if a graph is not linear."""
        read: tuple[Array, Array, int, Array, Array] = _NO_TAPE
        if offers:
            graphs, observations, extras, _ = zip(*offers.values(), strict=True)
            if (tape := self._pieces.tape(graphs)) is None:
                return None
            pieces = tape.outputs // self._width
            read = tape.code, tape.registers, pieces, observations[0], _side_by_side(extras)
        normals, offsets = self._no_planes
        if halfspaces:
            normals, offsets = map(_side_by_side, zip(*halfspaces, strict=True))
        actions, outcomes = np.zeros(proposals.shape), np.empty(len(proposals), np.int8)
        metric = self._no_metric if metric is None else np.array(metric)
        search(*read, normals, offsets, proposals, metric, self._plan, actions, outcomes)
        return actions, outcomes

    def _warm(self) -> None:
        """Compile now, so that no decision has to."""
        warm(self._plan[-1].dtype)
        self.solve({}, [], np.empty((0, self._width - 1)), None)


def _side_by_side(arrays: Sequence[Array]) -> Array:
    """A read-only array would have the search compiled anew, so a lone one is copied."""
    return side_by_side(arrays) if len(arrays) > 1 else np.array(arrays[0], order="C")
