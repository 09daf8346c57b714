"""Gathering the linear rows of ranked constraints, from their half-spaces and their graphs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shieldkit.correction.graphs import OfferedGraph
from shieldkit.correction.ranks.ranking import Ranking
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces.trees import Array


class Layout(NamedTuple):
    """The simplex's `levels` and `variables`, and where `best_sets` puts each rank's rows."""

    levels: Array
    variables: Array
    parts: list[slice]


class LinearRows:
    """The rows of a ranking's constraints, in its order."""

    def __init__(self, ranking: Ranking, size: int) -> None:
        self._constraints = (*ranking.required, *ranking.ranked)
        self._required, self._zero = len(ranking.required), np.zeros((1, size))
        self._graphed = [c for c in self._constraints if not c.linear]
        self._last: tuple[Any, ...] = (), None, None, None
        with suppress(AttributeError):  # a graph that is only a hint may change, so it waits
            forms: list[Any] = [c.form for c in self._graphed]
            self._link(tuple([form.graph for form in forms]))

    def gather(
        self, inputs: Case | Batch, offers: Mapping[str, OfferedGraph]
    ) -> tuple[Array, Array, Layout] | None:
        """Return G, h and their layout, or None if some constraint is not known to be linear."""
        if any(c.name not in offers for c in self._graphed):
            return None
        offered = [offers[c.name] for c in self._graphed]
        graphs, tape, origins, layouts = self._last
        if (current := tuple([offer.graph for offer in offered])) != graphs or origins is None:
            graphs, tape, origins, layouts = self._link(current)
        if offered:
            if tape is None:
                return None
            extras = stacked([offer.extras for offer in offered])
            both = tape(offered[0].observations, extras, self._zero)
            count = tape.outputs // (1 + self._zero.size)
            G = np.ascontiguousarray(both[:, count:]).reshape(len(both), count, self._zero.size)
            h = -both[:, :count]
        counts: tuple[int, ...] = ()
        if len(offered) < len(self._constraints):
            pairs, end = [], 0
            for c in self._constraints:
                form: Any = c.form
                if c.linear:
                    pairs.append(inputs.halfspaces.get(c.name) or form.halfspaces(inputs, None))
                else:
                    part = slice(end, end := end + len(origins[c.name]))
                    pairs.append((G[:, part], h[:, part]))
            G, h = stacked([pair[0] for pair in pairs]), stacked([pair[1] for pair in pairs])
            counts = tuple([pair[1].shape[1] for pair in pairs])
        if counts not in layouts:
            if len(layouts) > 64:  # a constraint may give another number of rows each time
                layouts.clear()
            layouts[counts] = self._layout(origins, counts)
        return G, h, layouts[counts]

    def _link(self, graphs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keep one tape for the graphs, or None if they are not linear, and each row's cost."""
        tape, origins = None, {}
        if graphs and all(not g.equality and g.smooth[0].linear.all() for g in graphs):
            from shieldkit.graphs.graph import link  # CasADi is loaded by now

            tape = link([graph.smooth[0] for graph in graphs], slopes=True)
            origins = {c.name: g.smooth[1] for c, g in zip(self._graphed, graphs, strict=True)}
        self._last = linked = graphs, tape, origins, dict[Any, Layout]()
        return linked

    def _layout(self, origins: Mapping[str, Array], counts: tuple[int, ...]) -> Layout:
        levels, variables, parts, used = list[int](), list[int](), [], 0
        for at, constraint in enumerate(self._constraints):
            costs = np.arange(counts[at]) if constraint.linear else origins[constraint.name]
            level = max(at + 1 - self._required, 0)
            if level:
                start = len(levels) + level - 1
                parts.append(slice(start, start + len(costs) + 1))
            levels += [level] * len(costs)
            for pieces in np.bincount(costs).tolist():
                several = level > 0 and pieces > 1
                variables += [used if several else -1] * pieces
                used += several
        return Layout(np.array(levels, np.int64), np.array(variables, np.int64), parts)


def stacked(arrays: list[Array]) -> Array:
    """Join arrays along the second axis, where a first axis of 1 stands for all rows."""
    if (size := max(map(len, arrays))) > 1:
        arrays = [np.broadcast_to(array, (size, *array.shape[1:])) for array in arrays]
    return np.ascontiguousarray(np.concatenate(arrays, axis=1))
