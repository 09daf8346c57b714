"""Projection under nonlinear constraints: linearise, solve, repeat.

This is sequential quadratic programming, with a damped BFGS estimate of the Lagrangian's curvature
and an L1 merit function. Without the curvature, a distant proposal would make the steps diverge.
It finds the nearest action where the safe set is convex, and a locally nearest one elsewhere.
"""

from __future__ import annotations

import copy

import numpy as np

from shieldkit import Linearization, Problem
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.cuts import Cuts
from shieldkit_plugins.solvers.rows import Rows, excess, squared_distances

_ITERATIONS = 60
_SETTLING_STEPS = 12
# Smooth problems converge in this many steps once they are near; at a kink, more only circle.
_NEAR_STEPS = 4
_EARLY_STEPS = 3


def nearest_nonlinear(
    problem: Problem, box: BoxActions, start: Array, graded: frozenset[str]
) -> tuple[Array, dict[str, Array]]:
    """Return flat actions [B, n] and multipliers. The constraints may still reject some."""
    descent = _Descent(problem, box, start)
    live = np.arange(len(problem))
    for _ in range(_ITERATIONS):
        live = descent.step(live)
        if not len(live):
            break
    multipliers = descent.layout.by_name(descent.multipliers)
    return _settle(problem, box, descent.points, graded), multipliers


def _rows_at(
    problem: Problem, box: BoxActions, points: Array, counts: dict[str, int] | None = None
) -> Rows:
    """Linearise. A constraint that gives fewer rows than `counts` is filled up with idle ones."""
    linearized = problem.linearize(points)
    for name, (costs, gradients, equality) in linearized.items():
        if counts is not None and (missing := counts[name] - costs.shape[1]) > 0:
            padding = (0, 0), (0, missing), (0, 0)
            padded = np.pad(costs, padding[:2]), np.pad(gradients, padding)
            linearized[name] = Linearization(*padded, equality)
    return Rows(box, problem.halfspaces(), linearized, points)


class _Descent:
    """Each row's current point, with the linearisation and the curvature estimate there."""

    def __init__(self, problem: Problem, box: BoxActions, start: Array) -> None:
        size, n = start.shape
        self.problem, self.box = problem, box
        self.targets = problem.proposals.reshape(size, n).astype(np.float64)
        self.metric = np.tile(np.eye(n), (size, 1, 1)) if problem.metric is None else problem.metric
        self.points = start.astype(np.float64)
        self.layout = _rows_at(problem, box, self.points)
        self.normals, self.offsets = self.layout.normals.copy(), self.layout.offsets.copy()
        self.curvature = self.metric.copy()
        self.multipliers = np.zeros((size, len(self.layout.equal) + n))
        self.weights = np.zeros_like(self.offsets)  # of each row's violation in the merit
        self.reach = np.ones(size)  # the share of the full step to try next
        self.tolerance = max(float(np.finfo(box.dtype).eps), 1e-9)
        self.steps, self.near_steps = 0, np.zeros(size, int)
        self.cuts = Cuts(size, n)

    def step(self, live: Array) -> Array:
        """Advance these rows, and return those that are not finished."""
        points, (goals, solved) = self.points[live], self._goals(live)
        scale = np.maximum(np.abs(points), self.box.unit)
        arrived = solved & (np.abs(goals - points) <= self.tolerance * scale).all(axis=1)
        self.points[live[arrived]] = goals[arrived]
        moving = (
            solved & ~arrived & (self.reach[live] > 1e-6) & (self.near_steps[live] < _NEAR_STEPS)
        )
        live, points, goals = live[moving], points[moving], goals[moving]
        if not len(live):
            return live

        trials = points + self.reach[live, None] * (goals - points)
        there = _rows_at(self.problem.take(live), self.box, trials, self.layout.counts)
        prices = self.multipliers[live, : len(self.layout.equal)]
        # Weights that kept falling would let two points each seem better than the other.
        self.steps += 1
        held = self.weights[live] / (4 if self.steps <= _EARLY_STEPS else 1)
        self.weights[live] = np.maximum(1.1 * np.abs(prices), held)
        moved = trials - points
        bent = np.einsum("bm,bmn->bn", prices, there.normals - self.normals[live])
        change = np.einsum("bij,bj->bi", self.metric[live], moved) + bent

        before = self._merit(live, points, self.normals[live], self.offsets[live])
        after = self._merit(live, trials, there.normals, there.offsets)
        # Near the answer the merit is all rounding, and a full step is the right one.
        near = (np.abs(goals - points) <= 1e-4 * scale[moving]).all(axis=1) & np.isfinite(after)
        better = (after <= before) | near
        self.near_steps[live] += near
        cut = self.cuts.add(live, points, self._excess(live), trials, there, ~better)
        self._learn(live[~cut], moved[~cut], change[~cut])
        kept = live[better]
        self.points[kept] = trials[better]
        self.normals[kept], self.offsets[kept] = there.normals[better], there.offsets[better]
        self.reach[live] = np.where(
            better, np.minimum(4 * self.reach[live], 1), self.reach[live] / np.where(cut, 1, 3)
        )
        return live

    def _goals(self, live: Array) -> tuple[Array, Array]:
        """Solve each row's quadratic model. Where it has no solution, ask for less progress."""
        points, curvature = self.points[live], self.curvature[live]
        normals, offsets = self.cuts.planes(live, points, self._excess(live))
        rows = copy.copy(self.layout)
        rows.normals = np.hstack([self.normals[live], normals])
        rows.offsets = np.hstack([self.offsets[live], offsets])
        rows.equal = np.concatenate([rows.equal, np.zeros(offsets.shape[1], bool)])
        pull = np.einsum("bij,bj->bi", self.metric[live], self.targets[live] - points)
        targets = points + np.linalg.solve(curvature, pull[..., None])[..., 0]
        goals, solved, multipliers = rows.nearest(targets, curvature, rounded=False)
        for forgiven in (1e-5, 1e-3, 0.03, 0.5, 0.9, 0.99):
            if solved.all():
                break
            over = excess(rows.normals, rows.offsets, points)
            over = np.where(rows.equal, over, np.maximum(over, 0))
            over[:, : rows.exact] = 0
            eased, now, prices = rows.nearest(
                targets, curvature, False, rows.offsets + forgiven * over
            )
            now &= ~solved
            goals[now], multipliers[now], solved = eased[now], prices[now], solved | now
        multipliers = self.cuts.folded(live, multipliers, len(self.layout.equal))
        self.multipliers[live[solved]] = multipliers[solved]
        return goals, solved

    def _excess(self, live: Array) -> Array:
        return excess(self.normals[live], self.offsets[live], self.points[live])

    def _merit(self, live: Array, points: Array, normals: Array, offsets: Array) -> Array:
        over = excess(normals, offsets, points)
        violation = np.where(self.layout.equal, np.abs(over), np.maximum(over, 0))
        distance = squared_distances(points, self.targets[live], self.metric[live]) / 2
        merit: Array = distance + (self.weights[live] * violation).sum(axis=1)
        return merit

    def _learn(self, live: Array, moved: Array, change: Array) -> None:
        """Update the curvature from the change in the Lagrangian's gradient (Powell's damping)."""
        curvature = self.curvature[live]
        expected = np.einsum("bij,bj->bi", curvature, moved)
        predicted = (moved * expected).sum(axis=1, keepdims=True)
        seen = (moved * change).sum(axis=1, keepdims=True)
        share = np.where(seen < 0.2 * predicted, 0.8 * predicted / (predicted - seen), 1.0)
        change = share * change + (1 - share) * expected
        seen = (moved * change).sum(axis=1, keepdims=True)
        curvature += (change / seen)[:, :, None] * change[:, None, :]
        curvature -= (expected / predicted)[:, :, None] * expected[:, None, :]
        curvature = (curvature + curvature.swapaxes(1, 2)) / 2
        sound = np.isfinite(curvature).all(axis=(1, 2))
        spectrum = np.linalg.eigvalsh(curvature[sound])
        sound[sound] = spectrum[:, 0] > 1e-13 * spectrum[:, -1]
        self.curvature[live[sound]] = curvature[sound]


def _settle(problem: Problem, box: BoxActions, points: Array, graded: frozenset[str]) -> Array:
    """Round the points, stepping further inside until the true functions accept them."""
    actions = points.copy()
    live = np.arange(len(points))
    for attempt in range(_SETTLING_STEPS):
        part, at = problem.take(live), actions[live]
        rows = _rows_at(part, box, at)
        rounding = np.einsum("bmn,bn->bm", np.abs(rows.normals), np.maximum(np.abs(at), box.unit))
        margin = (3.0**attempt - 1) * float(np.finfo(box.dtype).eps) * rounding
        margin[:, : rows.exact] = margin[:, rows.equal] = 0
        rounded, solved, _ = rows.nearest(at, part.metric, True, rows.offsets - margin)
        actions[live[solved]] = rounded[solved]
        costs = part.costs(actions[live].reshape(-1, *box.shape))
        accepted = np.all([cost <= 0 for name, cost in costs.items() if name in graded], axis=0)
        live = live[solved & ~accepted]
        if not len(live):
            break
    return actions
