"""What is known to be linear in an action's numbers, once its switches are given."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from shieldkit import Problem
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit.graphs.tape import Tape

_KEPT = 256  # graphs or tapes, since an update of the rules may bring new ones for ever


class Pieces:
    """Splits graphs into smooth pieces, each graph only once."""

    def __init__(self, space: MixedActions) -> None:
        self._space = space
        self._smooth: dict[Graph, Graph] = {}
        self._tapes: dict[tuple[Graph, ...], Tape | None] = {}

    def tape(self, graphs: tuple[Graph, ...]) -> Tape | None:
        """Return one tape for the costs and gradients of all pieces, unless one is not linear."""
        if graphs not in self._tapes:
            from shieldkit.graphs.graph import link

            pieces = [self._split(graph) for graph in graphs]
            if len(self._tapes) == _KEPT:
                self._tapes.clear()
            linear = all(piece.linear.all() and not piece.equality for piece in pieces)
            self._tapes[graphs] = link(pieces, slopes=True) if linear else None
        return self._tapes[graphs]

    def planes(self, problem: Problem, action: Array) -> tuple[tuple[Array, Array], set[str]]:
        """Return G [m, n] and h [m] that hold in one row at this action's switches.

        With them come the names of the constraints that they describe in full.
        """
        pairs = problem.halfspaces()
        normals = [np.empty((0, self._space.size)), *(g[0] for g, _ in pairs.values())]
        offsets, covered = [np.empty(0), *(h[0] for _, h in pairs.values())], set(pairs)
        for name, (graph, observations, extras, defines) in problem.graphs().items():
            if defines:
                piece = self._split(graph)
                g, h = piece.halfspaces(observations, extras, action[None])
                normals.append(g[0, piece.linear])
                offsets.append(h[0, piece.linear])
                covered |= {name} if piece.linear.all() else set()
        return (np.vstack(normals), np.hstack(offsets)), covered

    def _split(self, graph: Graph) -> Graph:
        if graph not in self._smooth:
            if len(self._smooth) == _KEPT:
                self._smooth.clear()
            self._smooth[graph] = graph.with_fixed(self._space.switches).smooth[0]
        return self._smooth[graph]
