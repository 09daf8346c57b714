"""The default projector for continuous actions."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import (
    ConfigError,
    Context,
    InvalidInput,
    Problem,
    Projection,
    Projector,
    SingleProblem,
)
from shieldkit.constraint import is_linear
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins import qp
from shieldkit_plugins.solvers.rows import Rows, squared_distances
from shieldkit_plugins.solvers.search import searched
from shieldkit_plugins.solvers.sequential import nearest_nonlinear


class Lagrangian(Projector, ReadOnly):
    """Picks the nearest `Box` action that satisfies all constraints and the bounds together.

    It minimises `(a - proposal) @ M @ (a - proposal) / 2` (Ge et al. 2019, Eq. 19 and 20). Linear
    constraints are solved exactly, smooth ones by repeated linearisation, and what is left by a
    search from a known-safe action. The decision's multipliers have one entry for each row of a
    constraint, and under `"bounds"` one for each element: positive at high, negative at low.

    Args:
        metric: The default M, or its diagonal. `metric=` in a call replaces it.
    """

    name = "lagrangian"
    _box: BoxActions
    _equal: Array
    _metric: Array
    _status: Array

    def __init__(self, metric: ArrayLike | None = None) -> None:
        if metric is not None:
            check = OptionChecks("projector", self.name)
            metric = check.numbers("metric", metric, "finite numbers", np.isfinite)
        self.metric = metric

    def bind(self, context: Context) -> Lagrangian:
        box = context.actions
        if not isinstance(box, BoxActions):
            raise ConfigError(
                f"projector {self.name!r} needs Box actions, not {box.space}; for discrete "
                "actions, use 'lagrangian_argmax'"
            )
        bound = copy.copy(self)
        bound._fit(box, context)
        return bound

    def project(self, problem: Problem) -> Projection:
        box, size = self._box, len(problem)
        if problem.metric is None and len(self._metric):
            problem = problem.with_metric(self._metric[0])
        rows = Rows(box, problem.halfspaces())
        targets = problem.proposals.reshape(size, -1)
        actions, found, flat = rows.nearest(targets, problem.metric, rounded=True)
        multipliers = rows.by_name(flat)
        if not self._all_linear and found.any():
            # Where the linear constraints alone cannot be met, no search can succeed.
            index = np.flatnonzero(found)
            with np.errstate(all="ignore"):
                actions[index], found[index], priced = self._refine(
                    problem.take(index), actions[index].astype(np.float64)
                )
            for name, values in priced.items():
                multipliers[name] = np.zeros((size, values.shape[1]))
                multipliers[name][index] = values
        return Projection(actions.reshape(size, *box.shape), found, multipliers)

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        if not (self._all_linear and problem.plain):
            return super().project_one(problem)
        box, pairs = self._box, problem.halfspaces()
        if len(pairs) == 1:
            normals, offsets = pairs[0]
        else:
            normals = np.concatenate([self._no_rows[0], *[pair[0] for pair in pairs]], axis=1)
            offsets = np.concatenate([self._no_rows[1], *[pair[1] for pair in pairs]], axis=1)
        count = offsets.shape[1]
        if len(self._equal) != count:
            self._equal = np.zeros(count, bool)
        action, flat = np.empty((1, box.size), box.dtype), np.empty((1, count + box.size))
        target = problem.proposal.ravel()[None]
        rows = normals, offsets, self._equal, box.low, box.high
        if qp.project(*rows, target, self._metric, action, flat, self._status):
            return None, None
        multipliers, start = {}, 0
        for index, name in enumerate(self._names):
            multipliers[name] = flat[0, start : (start := start + pairs[index][1].size)]
        multipliers[box.limit] = flat[0, count:]
        return action.reshape(box.shape), multipliers

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_box" in state:
            self._warm()

    def _fit(self, box: BoxActions, context: Context) -> None:
        self._box = box
        self._names = [constraint.name for constraint in context.constraints]
        self._graded = frozenset(c.name for c in context.constraints if c.graded)
        self._all_linear = all(map(is_linear, context.constraints))
        self._smooth = any(c.graded and not is_linear(c) for c in context.constraints)
        self._no_rows = np.empty((1, 0, box.size)), np.empty((1, 0))
        self._equal = np.zeros(0, bool)
        self._status = np.empty(1, np.int8)  # written to, and never read
        self._metric = np.empty((0, box.size, box.size))
        if self.metric is not None:
            try:
                self._metric = box.parse_metric(self.metric, None)[None].copy()
            except InvalidInput as error:
                raise ConfigError(f"projector {self.name!r}: {error}") from None
        self._warm()

    def _warm(self) -> None:
        """Compile now, so that no decision has to."""
        qp.warm(self._box.dtype)

    def _refine(self, problem: Problem, starts: Array) -> tuple[Array, Array, dict[str, Array]]:
        """From the solution under the linear constraints, satisfy the others too."""
        box = self._box
        actions = starts
        multipliers: dict[str, Array] = {}
        if self._smooth:
            actions, multipliers = nearest_nonlinear(problem, box, starts, self._graded)
        found = problem.is_safe(actions.reshape(-1, *box.shape))
        if len(rest := np.flatnonzero(~found)):
            actions[rest], found[rest] = self._search(
                problem.take(rest), actions[rest], starts[rest]
            )
            for values in multipliers.values():
                values[rest] = 0  # they priced a point that was not taken
        return actions, found, multipliers

    def _search(self, problem: Problem, reached: Array, starts: Array) -> tuple[Array, Array]:
        box = self._box
        costs = problem.costs(reached.reshape(-1, *box.shape))
        # Where the descent failed, it may have stopped anywhere: aim at the proposal instead.
        solved = np.all([np.ones(len(problem)), *(costs[n] <= 0 for n in self._graded)], axis=0)
        actions, found = searched(problem, box, np.where(solved[:, None], reached, starts))
        if len(rows := np.flatnonzero(found & ~solved)):
            # From a safe point, the descent may succeed where it failed from the proposal.
            part = problem.take(rows)
            again, _ = nearest_nonlinear(part, box, actions[rows], self._graded)
            targets = part.proposals.reshape(again.shape).astype(np.float64)
            new, old = (squared_distances(a, targets, part.metric) for a in (again, actions[rows]))
            gained = (new < old) & part.is_safe(again.reshape(-1, *box.shape))
            actions[rows[gained]] = again[gained]
        return actions, found
