"""Constraints that have given way, as a projector sees them.

A stand-in has the name of its constraint, so that any projector can work with it. It
is never given to the kernel, which verifies by the constraint itself.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from shieldkit.constraint import Linearization
from shieldkit.correction import hints
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.kernel.forms import Form
from shieldkit.kernel.inputs import Batch
from shieldkit.kernel.violations import violation
from shieldkit.spaces.numbers import returned_numbers
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.graphs import Graph

# A sum of m positive parts is bounded by the sum of each subset, and there are 2**m of those.
_MOST_ROWS_IN_SUBSETS = 8
_LOOSENED_GRAPHS: WeakKeyDictionary[Graph, Graph | None] = WeakKeyDictionary()


def dropped(constraint: BoundConstraint) -> BoundConstraint:
    """Return a stand-in that allows everything."""
    # Mixed actions have an exact search, which needs to know that every constraint is linear.
    linear = constraint.linear or constraint.form._actions.mixed
    return _standing_in(constraint, _Dropped(constraint), linear=linear)


def loosened(constraint: BoundConstraint, allowances: Array, near: Array) -> BoundConstraint:
    """Return a stand-in that allows each row of a batch a violation, `near` its best action."""
    if (own := _graph_of(constraint)) is not None:
        if own not in _LOOSENED_GRAPHS:
            _LOOSENED_GRAPHS[own] = _loosened_graph(own, constraint.form._actions)
        if (graph := _LOOSENED_GRAPHS[own]) is not None:
            form = _LoosenedGraph(constraint, allowances, near, graph)
            offer = constraint.graph and (lambda: own)
            return _standing_in(constraint, form, graph=offer, graph_inputs=constraint.graph_inputs)
    return _standing_in(constraint, _Loosened(constraint, allowances, near))


def _graph_of(constraint: BoundConstraint) -> Graph | None:
    """Return the graph that defines a constraint, or else, on a plain `Box`, its hint."""
    form: Any = constraint.form
    if constraint.graph_inputs is None or (constraint.graph and form._actions.mixed):
        return None
    graph: Graph | None = form.call(None, constraint.graph) if constraint.graph else form.graph
    return graph


def _loosened_graph(graph: Graph, space: Any) -> Graph | None:
    """Return the violation less one more extra number, which spares a search finite differences.

    The exact search of mixed actions takes it only if its pieces are linear in the numbers.
    """
    import casadi as ca  # it is loaded, as there is a graph

    from shieldkit.graphs import Graph, exact

    if not hasattr(graph, "function") or graph.equality:  # a bare tape has no expressions
        return None
    with exact():
        (observation, extra, action), costs, valid = graph.expressions()
        allowance = ca.SX.sym("allowance")
        total = reduce(ca.plus, [ca.fmax(cost, 0.0) for cost in costs.nonzeros()], ca.SX(0.0))
        inputs = observation, ca.vertcat(extra, allowance), action
        if not space.mixed:  # the same costs as `_Loosened.linearized`
            parts = [*costs.nonzeros(), *[total] * (graph.count > 1)]
            return Graph(inputs, [part - allowance for part in parts], valid)
        graph = Graph(inputs, [total - allowance], valid)
    return graph if graph.with_fixed(space.switches).smooth[0].linear.all() else None


def narrowed(constraint: BoundConstraint) -> BoundConstraint:
    """Return a linear stand-in, whose half-spaces must have been put into the inputs."""
    from shieldkit.kernel.halfspaces import HalfspaceForm  # loads numba

    form = HalfspaceForm.__new__(HalfspaceForm)
    vars(form).update(vars(_StandIn(constraint)))
    return _standing_in(constraint, form, linear=True)


def listed(constraint: BoundConstraint, costs: Array) -> BoundConstraint:
    """Return a stand-in with these costs for each row of a batch and each discrete action."""
    return _standing_in(constraint, _Listed(constraint, costs))


def lasting(constraint: BoundConstraint) -> BoundConstraint:
    """Return a constraint whose cost is this one's `lasting_cost`."""
    form = _Lasting(constraint)
    form.name = f"{constraint.name} (lasting)"
    return _standing_in(constraint, form, graded=True, linear=False, safe_action=None)


def _standing_in(constraint: BoundConstraint, form: Form, **changed: Any) -> BoundConstraint:
    kept = {key: getattr(constraint, key) for key in ("source", "graded", "linear", "safe_action")}
    none: dict[str, Any] = dict.fromkeys(
        ("initial", "commit", "observe", "explain")
    ) | dict.fromkeys(("cost_all", "linearize", "graph", "graph_inputs", "retrace"))
    return BoundConstraint(
        form.name, form=form, tabled=False, learns=False, **(none | kept | changed)
    )


class _StandIn(Form):
    def __init__(self, constraint: BoundConstraint) -> None:
        self._original = constraint
        form = constraint.form
        self.name, self.label, self.on_device = form.name, form.label, form.on_device
        self._borrowers, self._actions = form._borrowers, form._actions
        self.argument = form.argument


class _Dropped(_StandIn):
    def costs(self, batch: Batch, index: Any, actions: Array) -> Array:
        return np.full(len(actions), -1.0)

    def halfspaces(self, batch: Batch, index: Array) -> tuple[Array, Array]:
        return np.zeros((1, 1, math.prod(self._actions.shape))), np.ones((1, 1))


class _Listed(_StandIn):
    def __init__(self, constraint: BoundConstraint, costs: Array) -> None:
        super().__init__(constraint)
        self._table = costs

    def costs(self, batch: Batch, index: Any, actions: Array) -> Array:
        space: Any = self._actions
        costs: Array = self._table[index, space.index(actions)]
        return costs

    def worst_all(self, batch: Batch, index: Array) -> Array:
        return self._table.take(index, axis=0)


class _Lasting(_StandIn):
    def costs(self, batch: Batch, index: Any, actions: Array) -> Array:
        form, hint = self._original.form, self._original.lasting_cost
        assert hint is not None
        given = batch.observed(index), form.argument(actions)
        result = form.call(batch.state(form.name, index), hint, *given)
        return returned_numbers(result, (len(actions),), form.label)


class _Loosened(_StandIn):
    def __init__(self, constraint: BoundConstraint, allowances: Array, near: Array) -> None:
        super().__init__(constraint)
        self._allowances, self._near = allowances, near

    def costs(self, batch: Batch, index: Any, actions: Array) -> Array:
        costs: Array = violation(self._original, batch, index, actions) - self._allowances[index]
        return costs

    def halfspaces(self, batch: Batch, index: Array) -> tuple[Array, Array]:
        """With many rows, only the subsets near the best action are given, which allows more."""
        form: Any = self._original.form
        normals, offsets = form.halfspaces(batch, index)
        off, count = np.isposinf(offsets), offsets.shape[1]
        if count <= _MOST_ROWS_IN_SUBSETS:
            subsets = (np.arange(1, 2**count)[None, :, None] >> np.arange(count) & 1) * 1.0
        else:
            near = self._near[index].reshape(len(index), -1, 1)
            broken = ((normals @ near)[..., 0] > offsets)[:, None]
            subsets = np.hstack([np.maximum(broken, np.eye(count)), broken])
            subsets = np.hstack([subsets, np.eye(count)[None].repeat(len(index), axis=0)])
        subsets = subsets * ~off[:, None]
        limits = (subsets @ np.where(off, 0.0, offsets)[..., None])[..., 0]
        return subsets @ normals, limits + self._allowances[index, None]

    def linearized(self, batch: Batch, index: Array, *arguments: Any) -> Linearization:
        """Return each cost less the allowance, which is smooth, and then the violation less it."""
        costs, gradients, equality = hints.linearize(self._original, batch, index, *arguments)
        if equality:
            costs, gradients = np.hstack([costs, -costs]), np.hstack([gradients, -gradients])
        if costs.shape[1] > 1:
            slopes = np.where(costs[..., None] > 0, gradients, 0.0).sum(axis=1, keepdims=True)
            costs = np.hstack([costs, np.maximum(costs, 0.0).sum(axis=1, keepdims=True)])
            gradients = np.hstack([gradients, slopes])
        return Linearization(costs - self._allowances[index, None], gradients)


class _LoosenedGraph(_Loosened):
    """`graph` is the constraint's own, which says what to read. `loosen` gives what is offered."""

    def __init__(
        self, constraint: BoundConstraint, allowances: Array, near: Array, graph: Graph
    ) -> None:
        super().__init__(constraint, allowances, near)
        self._loosened = graph
        if constraint.graph is None:
            form: Any = constraint.form
            self.graph, self.graph_for = form.graph, form.graph_for

    def loosen(self, extras: Array, index: Array) -> tuple[Graph, Array]:
        extras = np.broadcast_to(extras, (len(index), extras.shape[1]))
        return self._loosened, np.ascontiguousarray(np.c_[extras, self._allowances[index]])
