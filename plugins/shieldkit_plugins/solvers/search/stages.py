"""The order in which a search tries things. Each stage can only improve on the last."""

from __future__ import annotations

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction, stop_if_late
from shieldkit_plugins.solvers.search.boundary import approach, may_slide
from shieldkit_plugins.solvers.search.pieces import Scan
from shieldkit_plugins.solvers.search.planes import follow_planes
from shieldkit_plugins.solvers.search.starts import offer_anchors, restart
from shieldkit_plugins.solvers.sequential.state import AT_GAP, NEAREST

# Sliding round a keep-out takes a fresh plane each time.
_SLIDES = 3


def search(
    task: Correction, rows: Array, reached: Array, status: Array, yes_no: bool, brief: bool
) -> None:
    """Improve `task.best` in these rows, whose descents ended at `reached` with this status.

    A `brief` search ends with one look along the way from a constraint's own safe action.
    """
    stop_if_late()
    lost = (status != NEAREST) & (status != AT_GAP)
    # Where the descent failed, it may have stopped anywhere: aim at the proposal instead.
    goals = reached.copy()
    if lost.any():
        goals[lost] = task.projected(rows[lost], task.targets[rows[lost]])
    guided = task.found[rows]
    if not guided.all():
        guided[~guided] = offer_anchors(task, rows[~guided], goals[~guided])
    if brief and guided.any():
        near, shares = task.best[rows[guided], None], np.array([[0.25], [0.5], [0.75]])
        between = near + shares * (goals[guided, None] - near)
        task.offer(rows[guided].repeat(len(shares)), between.reshape(-1, goals.shape[1]))
        rows, goals, status, lost, guided = (
            x[~guided] for x in (rows, goals, status, lost, guided)
        )
    if (moving := task.found[rows] & (status != AT_GAP) | yes_no & task.found[rows]).any():
        approach(task, rows[moving], goals[moving])
    if lost.any():
        restart(task, rows[lost], goals[lost], guided[lost])
    # An action that a constraint offered is usually a backup's, and rollouts are costly.
    kept = task.found[rows] & (yes_no | (status == AT_GAP) | lost & ~guided)
    rows, goals = rows[kept], goals[kept]
    if not len(rows):
        return

    stop_if_late()
    scan = Scan(task, rows, goals)
    if scan.split.any():
        stop_if_late()
        follow_planes(task, rows[scan.split], scan.pieces(), scan.base[scan.split], yes_no)
    at = np.arange(len(rows) if yes_no else 0)
    for attempt in range(_SLIDES):
        if len(at):
            at = at[may_slide(task, rows[at], goals[at], attempt == 0)]
        if not len(at):
            break
        follow_planes(task, rows[at], None, scan.inside(at), yes_no)
