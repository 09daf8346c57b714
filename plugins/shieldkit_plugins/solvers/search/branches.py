"""Branch and bound over the cases of graphs that choose, as `min`, `where` and yes/no rules do.

The first descent has only the rows that every case needs. Where its answer breaks a group, a
descent follows for each of that group's cases. If the cases are convex, the best answer is exact.
"""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from shieldkit.correction.graphs import OfferedGraph
from shieldkit.graphs.cases import Cases
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction
from shieldkit_plugins.solvers.rows import of_rows, side_by_side
from shieldkit_plugins.solvers.sequential.state import NEAREST, SAFE

#: At each level, this many of a row's nearest branches go on.
MOST_BRANCHES = 64
# A function may be a rounding off its graph. Then its answer moves on by this share of the way.
_NUDGE = 1e-5
#: An answer is on the edge if the point that is this share of the way back is refused.
BACK = 1e-3


def flagged(
    offer: OfferedGraph, cases: Cases, flags: Array, rows: Array | None = None
) -> OfferedGraph:
    """Return the graph of a constraint's cases, with the rows of `flags` [B, R] turned on."""
    _, observations, extras, _ = offer
    if rows is not None:
        observations, extras = of_rows(observations, rows), of_rows(extras, rows)
    return OfferedGraph(cases.graph, observations, side_by_side([extras, flags]), False)


def branch(task: Correction, rows: Array) -> Array:
    """Improve `task.best` in these rows, and return in which of them there is no more to find."""
    chosen = task.chosen
    ends = [0, *accumulate(cases.graph.count for _, cases in chosen.values())]
    parts = dict(zip(chosen, map(slice, ends, ends[1:]), strict=True))
    groups = []
    for name, (_, cases) in chosen.items():
        for group in cases.groups:
            groups.append(np.zeros((len(group), ends[-1]), bool))
            groups[-1][:, parts[name]] = group

    def graphs(at: Array, flags: Array) -> dict[str, OfferedGraph]:
        return {
            name: flagged(offer, cases, flags[:, parts[name]], at)
            for name, (offer, cases) in chosen.items()
        }

    required = np.concatenate([cases.required for _, cases in chosen.values()])
    at, flags, doubted = rows, required[None].repeat(len(rows), axis=0), np.zeros_like(task.found)
    while len(at):
        points, status, _, _ = task.descend(at, task.targets[at], cases=graphs(at, flags))
        kept = (status <= SAFE) & (~task.found[at] | task.nearer(at, points))
        at, flags, points, status = at[kept], flags[kept], points[kept], status[kept]
        doubted[at[status != NEAREST]] = True
        group = np.full(len(at), -1)  # one that the point breaks
        if groups and len(at):
            every = graphs(at, np.ones_like(flags)).values()
            costs = np.hstack(
                [graph.costs(seen, extras, points) for graph, seen, extras, _ in every]
            )
            broken = ~(costs <= 0) & ~flags
            for number, members in enumerate(groups):
                group[(broken @ members.T).all(axis=1)] = number
        leaves = group < 0
        doubted[_refused(task, at[leaves], points[leaves])] = True
        if leaves.all():
            break
        order = np.lexsort((task.distances(at, points), at))
        order = order[~leaves[order]]
        order = order[np.arange(len(order)) - np.searchsorted(at[order], at[order]) < MOST_BRANCHES]
        children = [flags[each] | groups[group[each]] for each in order.tolist()]
        at, flags = at[order].repeat(list(map(len, children))), np.concatenate(children)

    settled: Array = task.found[rows] & ~doubted[rows]
    if chosen.keys() - task.smooth and len(at := rows[settled]):
        # A yes/no rule cannot say how far off its graph is, and a stale one may allow too little.
        back = task.executable(at, task.best[at] + BACK * (task.targets[at] - task.best[at]))
        nearer = task.nearer(at, back, BACK)
        settled[settled.nonzero()[0][nearer]] = ~task.offer(at[nearer], back[nearer])
    return settled


def _refused(task: Correction, rows: Array, points: Array) -> Array:
    """Offer points, and return the rows in which one that is nearer than the best was refused."""
    refused = ~task.offer(rows, points)
    if refused.any():
        rows, points = rows[refused], points[refused]
        refused = ~task.offer(rows, points + _NUDGE * (points - task.targets[rows]))
        refused &= ~task.found[rows] | task.nearer(rows, points, 1e-6)
    return rows[refused]
