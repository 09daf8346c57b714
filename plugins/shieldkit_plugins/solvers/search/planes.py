"""Solving on a model of the safe set: pieces along the axes, and planes learnt from yes and no.

Each round solves the model in the current choice of pieces and in each choice that differs on one
axis, and tries the nearest solution. If a yes/no rule refuses it, the edge on the way there is
found by bisection, and its tilt by bisecting along nearby rays; that plane joins the model. For a
convex rule this is the cutting-plane method, and it ends at the nearest action.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction, least_by_row
from shieldkit_plugins.solvers.search.boundary import crossing
from shieldkit_plugins.solvers.search.pieces import Pieces
from shieldkit_plugins.solvers.sequential.state import SAFE

_MOST_ROUNDS = 16
# A plane takes a ray for each axis, and this many rays are spent on a row.
_MOST_RAYS = 256
# A round must promise this share of the squared distance.
_WORTHWHILE = 1e-3
# How far apart the rays are, as a share of their length.
_FAN = 2e-3
_SAME = 5e-7


def follow_planes(
    task: Correction, rows: Array, pieces: Pieces | None, inside: Array, yes_no: bool
) -> None:
    """Improve the best actions. Planes are seen from the points `inside` the rules, [R, n]."""
    size, n = inside.shape
    pieces = pieces or Pieces(*(bound[..., None] for bound in task.limits(rows)))
    chosen = pieces.holding(task.targets[rows])
    most = min(_MOST_ROUNDS, _MOST_RAYS // (n + 1)) if yes_no else 0
    normals, offsets = np.zeros((size, most, n)), np.full((size, most), np.inf)
    learnt, live = np.zeros(size, int), np.arange(size)
    for _ in range(_MOST_ROUNDS):
        at, choices = _neighbours(pieces, live, chosen, pieces.holding(task.best[rows]))
        low, high = (np.take_along_axis(ends[at], choices[..., None], 2)[..., 0] for ends in pieces)
        cuts = normals[at, : learnt.max()], offsets[at, : learnt.max()]
        points, status, _, _ = task.descend(rows[at], task.targets[rows[at]], (low, high), cuts)
        usable = ((status <= SAFE) & task.nearer(rows[at], points, _WORTHWHILE)).nonzero()[0]
        if not len(usable):
            return
        # A plane can only be seen from a point that is allowed, in the same piece.
        eyes = np.clip(inside[at], low, high)
        safe = task.offer(rows[at[usable]], points[usable])
        usable = usable[safe | task.allows(rows[at[usable]], eyes[usable], False)]
        picked = usable[least_by_row(at[usable], task.distances(rows[at[usable]], points[usable]))]
        live = at[picked]
        chosen[live] = choices[picked]
        refused = task.nearer(rows[live], points[picked])
        stopped = refused & (learnt[live] == most)
        if len(seen := picked[refused & ~stopped]):
            normal, offset = _plane(
                task, rows[at[seen]], eyes[seen], points[seen], low[seen], high[seen]
            )
            sound = np.isfinite(normal).all(axis=1) & ((normal * points[seen]).sum(axis=1) > offset)
            stopped[refused & ~stopped] = ~sound
            slot = at[seen[sound]], learnt[at[seen[sound]]]
            normals[slot], offsets[slot] = normal[sound], offset[sound]
            learnt[slot[0]] += 1
        if not len(live := live[~stopped]):
            return


def _neighbours(pieces: Pieces, live: Array, chosen: Array, held: Array) -> tuple[Array, Array]:
    """Return rows and choices of pieces: those `chosen` or `held`, and those one step from them."""
    n = chosen.shape[1]
    if pieces.low.shape[2] == 1:
        return live, chosen[live]
    steps = np.vstack([np.zeros(n, int), np.eye(n, dtype=int), -np.eye(n, dtype=int)])
    choices = np.stack([chosen[live], held[live]], axis=1)[:, :, None] + steps
    at, choices = live.repeat(2 * len(steps)), choices.reshape(-1, n)
    exist = ((choices >= 0) & (choices < (pieces.low < np.inf).sum(axis=2)[at])).all(axis=1)
    distinct = np.unique(np.column_stack([at, choices])[exist], axis=0)
    return distinct[:, 0], distinct[:, 1:]


def _plane(
    task: Correction, rows: Array, eyes: Array, refused: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """Return the normals [R, n] and offsets [R] of the edge between the `eyes` and the `refused`.

    On a plane `g @ (a - eye) = 1`, the ray along u meets it at 1 / (g @ u) times u. So each ray
    that is turned along one axis gives that element of g.
    """
    size, n = eyes.shape
    holds, unit = partial(task.allows, smooth=False), task.box.unit
    edge = crossing(holds, rows, eyes, refused, unit)
    task.offer(rows, edge)
    ray = edge - eyes
    turn = np.minimum(_FAN * np.linalg.norm(ray, axis=1, keepdims=True), (high - low) / 8)
    turn = np.where(edge - low > high - edge, -turn, turn)
    rays = (ray[:, None] + turn[:, None] * np.eye(n)).reshape(-1, n)
    each, starts = rows.repeat(n), eyes.repeat(n, axis=0)
    least, most = low.repeat(n, axis=0), high.repeat(n, axis=0)

    def within(at: Array, points: Array) -> Array:
        return holds(each[at], np.clip(points, least[at], most[at]))

    # A rule that ignores an axis, as most do some, is crossed at the same share of that axis's ray.
    every, shares = np.arange(size * n), np.ones(size * n)
    astride = np.concatenate([starts + (1 - _SAME) * rays, starts + (1 + _SAME) * rays])
    before, beyond = within(np.tile(every, 2), astride).reshape(2, -1)
    if len(at := every[~before | beyond]):
        rays, starts = rays[at], starts[at]
        met = crossing(
            lambda i, x: within(at[i], x), every[: len(at)], starts, starts + 2 * rays, unit
        )
        shares[at] = ((met - starts) * rays).sum(axis=1) / (rays * rays).sum(axis=1)
    normal = np.where(turn != 0, (1 / shares.reshape(size, n) - 1) / turn, 0.0)
    # Where the normal is a little off, the plane still passes just inside the edge.
    return normal, (normal * edge).sum(axis=1) - 1e-5
