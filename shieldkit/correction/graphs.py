"""Asking constraints for their graphs, and noticing when one has parted from its definition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.graphs import Graph

# A function may work in float32, where its graph works in float64.
_ROUNDING = 2.0**-21


class OfferedGraph(NamedTuple):
    """A constraint's graph with what it reads in some rows. Do not edit the arrays.

    Attributes:
        observations: [B, size], flat.
        extras: [B or 1, size].
        defines: True if it is the definition, and so cannot disagree with the verdict.
    """

    graph: Graph
    observations: Array
    extras: Array
    defines: bool


def offered_graphs(
    blueprint: Blueprint, inputs: Case | Batch, index: Index
) -> dict[str, OfferedGraph]:
    """Return the graphs that constraints offer now, by name. A retraced one is a new object."""
    offers, observations = {}, None
    for constraint in blueprint.constraints:
        if (reader := constraint.graph_inputs) is None:
            continue
        form: Any = constraint.form
        if defines := constraint.graph is None:
            if (graph := form.graph_for(inputs)) is None:
                graph, defines = form.graph, False
        elif (graph := form.call(None, constraint.graph)) is None:
            continue
        if observations is None and isinstance(inputs, Case):
            observations = reader.observation(inputs)[None].copy()
        elif observations is None:
            observations = reader.observations(inputs, index)  # type: ignore[arg-type]
        if not (graph if defines else reader.checked(graph)).sizes[1]:
            extras = reader.extras(None, graph)
        elif isinstance(inputs, Case) and constraint.graph is None:
            extras = form.extras_of(inputs).copy()
        else:
            state = inputs.states.get(constraint.name)
            extras = reader.extras(None if state is None else trees.pick(state, index), graph)
        if hasattr(form, "loosen"):  # it stands in for a constraint that has given way
            graph, extras = form.loosen(extras, index)
        offers[constraint.name] = OfferedGraph(graph, observations, extras, defines)
    return offers


def graphs_agree(
    blueprint: Blueprint,
    offers: Mapping[str, OfferedGraph],
    actions: Array,
    costs: Mapping[str, Any],
) -> bool:
    """Return whether the graphs give the worst `costs` that `verify` found for cast actions.

    Each constraint whose graph does not is asked to `retrace`.
    """
    agree = True
    for constraint in blueprint.constraints:
        if (offer := offers.get(constraint.name)) is None or offer.defines:
            continue
        if not _gives(offer, np.ascontiguousarray(actions, np.float64), costs[constraint.name]):
            agree = False
            if constraint.retrace is not None:
                constraint.form.call(None, constraint.retrace)
    return agree


def _gives(offer: OfferedGraph, actions: Array, expected: Any) -> bool:
    graph, observations, extras, _ = offer
    if len(observations) == 1:  # the usual case, which these few calls settle
        real = expected if type(expected) is float else expected.item()
        largest = graph.tape.largest
        observation, extra, action = observations[0], extras[0], actions.ravel()
        worst = largest(observation, extra, action)
        if abs(worst - real) <= 1e-13 or abs(worst - real) <= (
            abs(largest(observation * (1 + _ROUNDING), extra, action) - worst)
            + abs(largest(observation, extra, action * (1 + _ROUNDING)) - worst)
        ):
            return True
    return _gives_within_rounding(offer, actions.reshape(len(observations), -1), expected)


def _gives_within_rounding(offer: OfferedGraph, actions: Array, expected: Any) -> bool:
    graph, observations, extras, _ = offer

    def worst_at(observed: Array, acted: Array) -> Array:
        costs = graph.costs(observed, extras, acted)
        worst: Array = (abs(costs) if graph.equality else costs).max(axis=1, initial=-np.inf)
        return worst

    with np.errstate(all="ignore"):
        found = worst_at(observations, actions)
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        if graph.equality:  # its real cost has a tolerance that the graph does not know
            same |= expected <= 0
        gap = abs(found - expected)
        if (same | (gap <= 1e-13)).all():
            return True
        # What rounding can do to a cost is measured, so that it suits any unit.
        allowed = _ROUNDING * abs(found)
        for column in np.eye(observations.shape[1]) if observations.shape[1] <= 64 else [1.0]:
            moved = observations + _ROUNDING * column * np.maximum(abs(observations), 1.0)
            allowed += abs(worst_at(moved, actions) - found)
        for column in np.eye(actions.shape[1]) if actions.shape[1] <= 64 else [1.0]:
            moved = actions + _ROUNDING * column * np.maximum(abs(actions), 1.0)
            allowed += abs(worst_at(observations, moved) - found)
        return bool((same | (gap <= 4 * allowed)).all())
