"""A constraint's costs as an expression of the observation, the action and whatever else."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np

from shieldkit.graphs import structure
from shieldkit.graphs.assembler import Assembler, Registers
from shieldkit.graphs.expressions import exact, simplified, vector, where
from shieldkit.graphs.tape import Tape
from shieldkit.spaces.trees import Array


class Graph:
    """A constraint's costs, as expressions of three flat float64 vectors. It never changes.

    The vectors are the observation, whatever `Constraint.extra` gives, and the action. Methods
    take them as rows [B or 1, size], in C order. Gradients and the like are worked out on first
    use, so ask for what you need while the shield is built.

    Args:
        inputs: The three vectors from `symbols`.
        costs: A vector or a list of expressions, built inside `exact()`. Safe means `<= 0`.
        valid: Where this is zero or NaN, every cost is NaN. Arithmetic, `fmax` and `fmin` keep a
            NaN by themselves. Use this for what drops one: comparisons, logic and `where`.
        equality: True if each cost must be zero, and not merely at most zero. A graph that defines
            its constraint may not say so.
        fixed: Bools for the action's elements. Those that are True, such as switches, count as
            given when a cost is tested for being linear.

    Attributes:
        function: The CasADi function, with the results `costs` and `valid`.
        sizes: The lengths of the three inputs.
        count: How many costs there are.

    Examples:
        >>> import numpy as np
        >>> from shieldkit.graphs import Graph, exact, symbols
        >>> with exact():
        ...     observation, extra, action = inputs = symbols(1, 0, 2)
        ...     speed = Graph(inputs, [action[0] ** 2 + action[1] ** 2 - observation[0]])
        >>> speed.costs(np.ones((1, 1)), np.ones((1, 0)), np.array([[3.0, 4.0]])).tolist()
        [[24.0]]
    """

    # If another graph may have to define in its place, as for other dtypes or for wider bounds on
    # errors, `variants.pick(observation)` gives that one, or None to call `cost`.
    variants: Any = None

    def __init__(
        self,
        inputs: Sequence[ca.SX],
        costs: ca.SX | Sequence[Any],
        valid: Any = 1.0,
        *,
        equality: bool = False,
        fixed: Array | None = None,
    ) -> None:
        with exact():
            self.function = ca.Function("graph", list(inputs), [vector(costs), vector([valid])])
        self.sizes: tuple[int, ...] = tuple(each.numel() for each in inputs)
        self.count: int = self.function.nnz_out(0)
        self.equality = equality
        self.fixed: Array = (
            np.zeros(self.sizes[2], bool) if fixed is None else np.array(fixed, bool)
        )

    def with_fixed(self, fixed: Array) -> Graph:
        """Return the same graph, with these elements of the action counted as given."""
        return Graph(*self.expressions(), equality=self.equality, fixed=fixed)

    def costs(self, observations: Array, extras: Array, actions: Array) -> Array:
        """Return the costs, [B, count]."""
        return self.tape(observations, extras, actions)

    def linearize(self, observations: Array, extras: Array, actions: Array) -> tuple[Array, Array]:
        """Return the costs [B, count], and their exact gradients [B, count, n] in the action.

        A gradient is NaN or infinite where there is none, as at the tip of a norm.
        """
        both = self.sloped_tape(observations, extras, actions)
        shape = len(both), self.count, self.sizes[2]
        return both[:, : self.count], both[:, self.count :].reshape(shape)

    def halfspaces(
        self, observations: Array, extras: Array, actions: Array | None = None
    ) -> tuple[Array, Array]:
        """Return G [B, count, n] and h [B, count]. The costs that are `linear` are `G @ a - h`.

        `actions` gives the values of the `fixed` elements, whose columns of G are zero.
        """
        at = np.zeros((1, self.sizes[2])) if actions is None else actions * self.fixed
        costs, gradients = self.linearize(observations, extras, at)
        return np.where(self.fixed, 0.0, gradients), -costs

    @cached_property
    def tape(self) -> Tape:
        return link([self], slopes=False)

    @cached_property
    def sloped_tape(self) -> Tape:
        return link([self], slopes=True)

    @cached_property
    def linear(self) -> Array:
        """Which costs are linear in the action, as bools [count]. Ask `smooth` for `abs(a) - 1`."""
        with exact():
            inputs, costs, _ = self.expressions()
            return np.array(structure.degrees(costs, inputs, self.fixed)) <= structure.LINEAR

    @cached_property
    def smooth(self) -> tuple[Graph, Array]:
        """The same limits with each outer `abs`, `max` and `min` split into a cost for each side.

        With that graph comes the cost of this one that each of its costs is a piece of.
        """
        with exact():
            inputs, costs, valid = self.expressions()
            kinked = not (self.equality or self.linear.all()) and structure.has_kinks(self.function)
            rows = costs.nonzeros() if kinked else []
            free = vector([inputs[2][at] for at in np.flatnonzero(~self.fixed).tolist()])
            split = [structure.pieces(ca.SX(cost), free) for cost in rows]
        if all(len(parts) == 1 for parts in split):
            return self, np.arange(self.count)
        graph = Graph(
            inputs, [piece for parts in split for piece in parts], valid, fixed=self.fixed
        )
        return graph, np.repeat(np.arange(self.count), [len(parts) for parts in split])

    def expressions(self) -> tuple[tuple[ca.SX, ...], ca.SX, ca.SX]:
        """Return the inputs, the costs and `valid`, to build another graph from."""
        with exact():
            inputs = tuple(self.function.sx_in())
            costs, valid = self.function.call(list(inputs))
        return inputs, costs, valid

    def assemble(
        self, assembler: Assembler, inputs: Sequence[Registers], slopes: bool
    ) -> tuple[Registers, Registers]:
        """Append this graph to a tape. Return the registers of its costs and of its gradients."""
        symbols, costs, valid = self.expressions()
        with simplified():
            gradients = vector(ca.jacobian(costs, symbols[2]).T if slopes else [])
        with exact():
            if not valid.is_one():
                # Adding -0.0 changes nothing.
                holds = ca.SX.binary(ca.OP_LT, 0.0, ca.fabs(valid))
                costs = vector(costs + where(holds, -0.0, math.nan))
            function = ca.Function("graph", list(symbols), [costs, gradients])
        cost_registers, gradient_registers = assembler.call(function, *inputs)
        return cost_registers, gradient_registers


def link(graphs: Sequence[Graph], slopes: bool) -> Tape:
    """Return one tape for graphs of the same observation and action, with their extras in a row.

    Its outputs are the costs of all the graphs, and with `slopes` then each cost's gradient in
    turn. What the graphs have in common is worked out once.
    """
    observed, _, acted = graphs[0].sizes
    if any((graph.sizes[0], graph.sizes[2]) != (observed, acted) for graph in graphs):
        raise ValueError(
            f"graphs of the sizes {[graph.sizes for graph in graphs]} cannot be linked"
        )
    assembler = Assembler(observed, sum(graph.sizes[1] for graph in graphs), acted)
    observation, extras, action = assembler.inputs
    costs, gradients = [], []
    for graph in graphs:
        extra, extras = extras[: graph.sizes[1]], extras[graph.sizes[1] :]
        own = graph.assemble(assembler, (observation, extra, action), slopes)
        costs += own[0]
        gradients += own[1]
    return assembler.tape(costs + gradients)
