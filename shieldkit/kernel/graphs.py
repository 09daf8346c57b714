"""A constraint's graph: what it reads, and the form in which it is the definition."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from shieldkit.constraint import Constraint, Context, offered
from shieldkit.errors import ComponentError, ConfigError
from shieldkit.graphs import Graph
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.kernel.forms import FEW_ACTIONS, Form
from shieldkit.kernel.inputs import Batch, Case, Index
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

_NOTHING = NO_EXTRA[0]


class GraphInputs:
    """Flattens the inputs of decisions for one constraint's graph."""

    def __init__(self, form: Form, constraint: Constraint, spaces: Context) -> None:
        self._form, self._extra = form, offered(constraint, "extra")
        self._layout = Layout(spaces.observations.space, form.label)
        self._sizes = self._layout.size, Layout(spaces.actions.space, form.label).size

    def checked(self, graph: Any) -> Graph:
        if not isinstance(graph, Graph) or graph.sizes[::2] != self._sizes:
            raise ComponentError(
                f"{self._form.label} offered {show(getattr(graph, 'sizes', graph))}; expected a "
                f"Graph of {self._sizes[0]} observed numbers and {self._sizes[1]} of the action"
            )
        return graph

    def observation(self, case: Case) -> Array:
        if (row := case.flat_observation) is None:
            row = case.flat_observation = self._layout.flatten_one(case.observation)
        return row

    def observations(self, batch: Batch, index: Index) -> Array:
        return self._layout.flatten(batch.observed(index))

    def extras(self, state: Array | None, graph: Graph) -> Array:
        """Return [B or 1, e], given the constraint's state in those rows."""
        if not graph.sizes[1]:
            return NO_EXTRA
        extras = state if self._extra is None else self._form.call(state, self._asked)
        rows = 1 if state is None else len(state)
        if (
            extras is None
            or len(extras) not in (1, rows)
            or (extras.size != len(extras) * graph.sizes[1])
        ):
            raise ComponentError(
                f"{self._form.label} has a graph that reads {graph.sizes[1]} extra numbers for "
                f"each row, but `extra` gave {show(extras)}"
            )
        return extras if extras.ndim == 2 else extras.reshape(len(extras), graph.sizes[1])

    def _asked(self) -> Array:
        assert self._extra is not None
        return np.array(self._extra(), np.float64, order="C", ndmin=2)


class GraphForm(Form):
    """A graph, run by the compiled machine in place of the constraint's `cost`.

    That is called only for an observation in dtypes for which a traced function has no graph.
    """

    def __init__(
        self,
        constraint: Constraint,
        spaces: Context,
        held: tuple[Any, ...],
        graph: Any,
        initial: Array | None,
    ) -> None:
        super().__init__(constraint, spaces, held)
        self.inputs = GraphInputs(self, constraint, spaces)
        self.graph = self.inputs.checked(graph)
        if self.graph.equality:
            raise ConfigError(f"{self.label}: a graph with `equality` can only be a hint")
        _ = self.graph.tape  # now, so that no decision has to write it
        following = offered(constraint, "commit_graph", describing="commit")
        if following and initial is not None and (found := self.call(None, following)) is not None:
            after = self.inputs.checked(found)
            if (after.sizes, after.count) != (self.graph.sizes, initial.size):
                raise ConfigError(
                    f"{self.label}: commit_graph turns {after.sizes} numbers into {after.count}; "
                    f"it must read the {self.graph.sizes} of `graph`, and give a state of "
                    f"{initial.size}"
                )
            self._following, self._shape, self.follows = after.tape, initial.shape, True
        actions = spaces.actions
        self._listed = None
        if isinstance(actions, DiscreteActions) and actions.count <= FEW_ACTIONS:
            self._listed = list(actions.every.reshape(actions.count, -1).astype(np.float64))

    def with_graph(self, graph: Graph) -> GraphForm:
        """Return a stand-in with another graph of the same inputs, for a search to use."""
        other = copy.copy(self)
        other.graph = self.inputs.checked(graph)
        _ = graph.tape
        return other

    def graph_for(self, inputs: Case | Batch) -> Graph | None:
        if (variants := self.graph.variants) is None:
            return self.graph
        seen = inputs.observation if isinstance(inputs, Case) else inputs.observed(np.zeros(0, int))
        graph: Graph | None = variants.pick(seen)
        return graph

    def costs(self, batch: Batch, index: Index, actions: Array) -> Array:
        if (graph := self.graph_for(batch)) is None:
            return super().costs(batch, index, actions)
        return graph.tape(*self._rows(batch, index, actions))

    def _rows(self, batch: Batch, index: Index, actions: Array) -> tuple[Array, Array, Array]:
        extras = self.inputs.extras(batch.state(self.name, index), self.graph)
        flat = np.ascontiguousarray(actions, np.float64).reshape(len(actions), self.graph.sizes[2])
        return self.inputs.observations(batch, index), extras, flat

    def extras_of(self, case: Case) -> Array:
        """Return what else the graph reads, [1, e]. It is asked for once in a decision."""
        if (known := case.extras) is None:
            known = case.extras = {}
        if (extras := known.get(self.name)) is None:
            extras = known[self.name] = self.inputs.extras(case.states.get(self.name), self.graph)
        return extras

    def worst_one(self, case: Case, action: Any) -> float:
        graph = self.graph if self.graph.variants is None else self.graph_for(case)
        if graph is None:
            return super().worst_one(case, action)
        extra = self.extras_of(case)[0] if graph.sizes[1] else _NOTHING
        flat = np.ascontiguousarray(action, np.float64).ravel()
        return graph.tape.largest(self.inputs.observation(case), extra, flat)

    def worst_each(self, case: Case) -> list[float]:
        if self._listed is None or (graph := self.graph_for(case)) is None:
            return super().worst_each(case)
        extra = self.extras_of(case)[0]
        observation, largest = self.inputs.observation(case), graph.tape.largest
        return [largest(observation, extra, action) for action in self._listed]

    def state_after(self, inputs: Case | Batch, actions: Any) -> Array:
        if isinstance(inputs, Batch):
            states = self._following(*self._rows(inputs, None, actions))
        else:
            extras = self.extras_of(inputs)
            flat = np.ascontiguousarray(actions, np.float64).reshape(1, -1)
            states = self._following(self.inputs.observation(inputs)[None], extras, flat)
        return states.reshape(len(states), *self._shape)
