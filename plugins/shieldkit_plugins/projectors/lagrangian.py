"""The default projector for continuous actions."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Context, Problem, Projection, Projector, SingleProblem
from shieldkit.constraint import is_linear
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins import qp
from shieldkit_plugins.projectors.metric import checked_metric, metric_matrix
from shieldkit_plugins.solvers.rows import by_name, stacked

if TYPE_CHECKING:
    from shieldkit_plugins.solvers.nearest import Nearest


class Lagrangian(Projector, ReadOnly):
    """Picks the nearest action that satisfies all constraints and the bounds together.

    It is the default projector for a `Box` of floats. The squared distance is `d @ M @ d`, where d
    is the action less the proposal (Ge et al. 2019, Eq. 19 and 20).

    The decision's `multipliers` are those of minimising half of that. Each constraint has one for
    each of its costs. Under `"bounds"` there is one for each element, which is positive at the
    upper bound and negative at the lower.

    Args:
        metric: M [n, n], or its diagonal. The default is the identity. Raise an element's weight
            to have it changed less. `metric=` in a call of `filter` replaces it.
    """

    name = "lagrangian"
    _box: BoxActions
    _equal: Array
    _metric: Array
    _status: Array
    _nearest: Nearest | None = None  # None if every constraint is linear

    def __init__(self, metric: ArrayLike | None = None) -> None:
        self.metric = checked_metric(self.name, metric)

    def bind(self, context: Context) -> Lagrangian:
        box = context.actions
        if box.mixed:
            raise ConfigError(
                f"projector {self.name!r} needs a Box of floats, not {box.space}; use "
                f"{box.default_projector!r}"
            )
        if not isinstance(box, BoxActions):
            raise ConfigError(
                f"projector {self.name!r} needs Box actions, not {box.space}; for discrete "
                "actions, use 'lagrangian_argmax'"
            )
        bound = copy.copy(self)
        bound._fit(box, context)
        return bound

    def project(self, problem: Problem, traced: bool = True) -> Projection:
        """Correct a batch. Without `traced`, graphs that are only hints are left out."""
        box, size = self._box, len(problem)
        if problem.metric is None and len(self._metric):
            problem = problem.with_metric(self._metric[0])
        if self._nearest is not None:
            actions, found, multipliers = self._nearest.solve(problem, traced=traced)
            return Projection(np.reshape(actions, (size, *box.shape)), found, multipliers)
        linear = problem.halfspaces()
        normals, offsets = stacked(linear.values(), box.size)
        count, metric = offsets.shape[1], problem.metric
        actions, flat = np.empty((size, box.size), box.dtype), np.empty((size, count + box.size))
        status = np.empty(size, np.int8)
        qp.project(
            *(normals, offsets, np.zeros(count, bool), box.low, box.high),
            np.ascontiguousarray(problem.proposals.reshape(size, -1), np.float64),
            self._metric if metric is None else np.ascontiguousarray(metric),
            *(actions, flat, status),
        )
        counts = [(name, pair[1].shape[1]) for name, pair in linear.items()]
        multipliers = by_name(flat, counts, box.limit)
        return Projection(actions.reshape(size, *box.shape), status == qp.SOLVED, multipliers)

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        if not problem.plain:
            return super().project_one(problem)
        if self._nearest is not None:
            answer = self._nearest.solve_one(problem, self._metric if len(self._metric) else None)
            if isinstance(answer, bool):
                return self.project(problem.batch(), answer).only_row()
            return answer
        box, pairs = self._box, problem.halfspaces()
        normals, offsets = pairs[0] if len(pairs) == 1 else stacked(pairs, box.size)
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
        if "_box" in state and self._nearest is None:
            qp.warm(self._box.dtype)

    def _fit(self, box: BoxActions, context: Context) -> None:
        self._box = box
        self._names = [constraint.name for constraint in context.constraints]
        self._equal = np.zeros(0, bool)
        self._status = np.empty(1, np.int8)  # written to, and never read
        matrix = metric_matrix(self.name, self.metric, box)
        self._metric = np.empty((0, box.size, box.size)) if matrix is None else matrix[None].copy()
        # Only the solver that is needed is compiled, and now, so that no decision has to wait.
        if all(map(is_linear, context.constraints)):
            qp.warm(box.dtype)
        else:
            from shieldkit_plugins.solvers.nearest import Nearest  # loads CasADi

            self._nearest = Nearest(box, context.constraints)
