"""A traced function, and building tapes and graphs out of such functions with NumPy code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np

from shieldkit.graphs import Graph, Tape, exact, symbols
from shieldkit.graphs.assembler import Assembler, Registers, expressions_of
from shieldkit.graphs.expressions import simplified, vector
from shieldkit.spaces.trees import Array
from shieldkit.tracing import algebra  # noqa: F401 (it registers its rules)
from shieldkit.tracing.arrays import Traced, lifted
from shieldkit.tracing.recorder import Recorder
from shieldkit.tracing.upkeep import Stop, Untraceable

#: The most operations that gradients may take, by an estimate that is made beforehand.
MAX_GRADIENT_OPERATIONS = 500_000
TOO_STEEP = Stop(f"its gradients would take more than {MAX_GRADIENT_OPERATIONS:,} operations")


class Trace:
    """A function of a flat observation and a flat action, which may be empty.

    Args:
        tape: Gives the results, whether they hold, and the vector that goes into each layer. Its
            middle input is what comes out of the layers.
        count: How many results there are.
        layers: The matrix of each large product, in order.
    """

    def __init__(self, tape: Tape, count: int, layers: Sequence[Array]) -> None:
        self._tape, self.count, self._layers = tape, count, layers
        self.sizes = tape.sizes[0], tape.sizes[2]
        self.units = sum(matrix.shape[1] for matrix in layers)
        #: Roughly how many single operations one evaluation is worth.
        self.weight = len(tape) + sum(matrix.size for matrix in layers) // 6

    def __call__(self, observation: Any, action: Any = None) -> Any:
        """Apply it to symbols. Where it does not hold, the results are NaN."""
        outputs = self.unguarded(observation, action)
        return outputs[:-1] + np.where(outputs[-1:] != 0, -0.0, math.nan)

    @cached_property
    def reads(self) -> Array:
        """Which elements of the observation it depends on, as bools."""
        instructions, outputs = self._tape.listing()
        read = [register for *_, x, y in instructions for register in (x, y)] + outputs
        return np.isin(np.arange(self.sizes[0]), read)

    def same_as(self, other: Trace) -> bool:
        return self._bytes() == other._bytes()

    def _bytes(self) -> list[bytes]:
        arrays: list[Array] = [self._tape.code, self._tape.registers, *self._layers]
        return [array.tobytes() for array in arrays]

    def unguarded(self, observation: Any, action: Any = None) -> Any:
        """Return the results, and then whether they hold."""
        outputs, _ = self._through(self._tape, [], observation, action)
        return Traced(observation.recorder, outputs[: self.count + 1])

    def tangents(self, point: tuple[Any, Any], directions: tuple[Any, Any]) -> Any:
        """Return how the results move, [d, count], as the arguments do in d directions."""
        _, values = self._through(self._tape, [], *point)
        observed, acted = directions
        rows = [
            self._through(
                self._tangent_tape, values, observed[at], None if acted is None else acted[at]
            )[0]
            for at in range(len(observed))
        ]
        return Traced(observed.recorder, [row[: self.count] for row in rows])

    def graph(self, part: str, costs_of: Callable[[Any], Any], equality: bool = False) -> Graph:
        """Return the graph of `costs_of(results)`, which is NumPy code."""

        def costs_and_validity(observation: Any, action: Any) -> Any:
            outputs = self.unguarded(observation, action)
            observation.recorder.valid = outputs.registers.item(-1)
            costs = costs_of(outputs[:-1])
            return np.append(costs, Traced(observation.recorder, observation.recorder.valid))

        tape = tape_of(costs_and_validity, *self.sizes)
        with exact():
            inputs = symbols(*tape.sizes)
            *costs, valid = expressions_of(tape, inputs)
            if min(len(costs), self.sizes[1]) * len(tape) > MAX_GRADIENT_OPERATIONS:
                pattern = ca.jacobian_sparsity(vector(costs), inputs[2])
                sweeps = min(each.uni_coloring().size2() for each in (pattern, pattern.T))
                if sweeps * len(tape) > MAX_GRADIENT_OPERATIONS:
                    raise Untraceable({part: TOO_STEEP})
            return Graph(inputs, costs, valid, equality=equality)

    @cached_property
    def _tangent_tape(self) -> Tape:
        """Takes the inputs of the tape and then their tangents, and gives its outputs' tangents."""
        size = sum(self._tape.sizes)
        with exact():
            point, direction = ca.SX.sym("point", size), ca.SX.sym("direction", size)
            outputs = vector(expressions_of(self._tape, [point]))
        with simplified():
            moved = vector(ca.jtimes(outputs, point, direction))
            function = ca.Function("tangents", [point, direction], [moved])
        assembler = Assembler(size, 0, size)
        return assembler.tape(assembler.call(function, *assembler.inputs[::2])[0])

    def _through(
        self, tape: Tape, before: Registers, observation: Any, action: Any
    ) -> tuple[Registers, Registers]:
        """Append the tape, or its tangents', with the layers. Return its outputs and its inputs.

        A product is its own derivative. The tape is appended once more for each layer, and the
        assembler drops what that repeats or leaves unused.
        """
        assembler: Assembler = observation.recorder.assembler
        inputs = observation.registers.tolist() + [assembler.constant(0)] * self._tape.sizes[1]
        inputs += [] if action is None else action.registers.tolist()
        read, written = self.count + 1, self.sizes[0]
        multiply = observation.recorder.layer if observation.recorder.spare else assembler.product
        outputs = assembler.inline(tape, before + inputs)
        for matrix in self._layers:
            rows, columns = matrix.shape
            inputs[written : written + columns] = multiply(outputs[read:][:rows], matrix)
            read, written = read + rows, written + columns
            outputs = assembler.inline(tape, before + inputs)
        return outputs, inputs


def _own_recorder(assembler: Assembler) -> Recorder:
    """Return a recorder for our own code, which has no limit and may round to float32."""
    recorder = Recorder(assembler, math.inf)
    recorder.narrow = True
    return recorder


def tape_of(function: Callable[[Any, Any], Any], first: int, second: int = 0) -> Tape:
    """Return the tape of our own NumPy code, which takes two vectors of these sizes."""
    recorder = _own_recorder(assembler := Assembler(first, 0, second))
    with np.errstate(all="ignore"):
        result = function(*(Traced(recorder, each) for each in assembler.inputs[::2]))
    return assembler.tape(lifted(recorder, result).registers.ravel().tolist())


def composed(function: Callable[[Any, Any], Any], first: int, second: int, units: int) -> Trace:
    """Return the trace of our own NumPy code, which may apply traces of so many `units`."""
    recorder = _own_recorder(assembler := Assembler(first, units, second))
    recorder.spare = assembler.inputs[1]
    with np.errstate(all="ignore"):
        result = function(*(Traced(recorder, each) for each in assembler.inputs[::2]))
    results = [*lifted(recorder, result).registers.ravel().tolist(), assembler.constant(1.0)]
    tape = assembler.tape(results + [each for vector, _ in recorder.layers for each in vector])
    return Trace(tape, len(results) - 1, [matrix for _, matrix in recorder.layers])


def graph_of(function: Callable[[Any, Any], Any], observed: int, acted: int) -> Graph:
    """Return the graph of our own NumPy code, which gives costs for an observation and action."""
    tape = tape_of(function, observed, acted)
    with exact():
        inputs = symbols(*tape.sizes)
        return Graph(inputs, expressions_of(tape, inputs))


class Program(Graph):
    """A graph that is written straight to a tape, as one with a loop or with layers must be.

    It has no CasADi `function`, and none of its costs counts as linear.

    Args:
        write: `write(observation, action, slopes)` takes flat symbols, and returns the costs
            [count] and with `slopes` their gradients [count, n].
        extras: How many extra numbers it reads. `write` gets them at the end of the observation.
    """

    def __init__(
        self,
        write: Callable[[Any, Any, bool], tuple[Any, Any]],
        sizes: tuple[int, int],
        count: int,
        extras: int = 0,
    ) -> None:
        self._write, self.count, self.equality = write, count, False
        self.sizes = sizes[0], extras, sizes[1]
        self.fixed, self.linear = np.zeros(sizes[1], bool), np.zeros(count, bool)
        self.smooth = self, np.arange(count)

    def with_fixed(self, fixed: Array) -> Graph:
        return self

    def expressions(self) -> Any:
        raise NotImplementedError("this graph has only tapes, and no CasADi expressions")

    def assemble(
        self, assembler: Assembler, inputs: Sequence[Registers], slopes: bool
    ) -> tuple[Registers, Registers]:
        recorder = _own_recorder(assembler)
        with np.errstate(all="ignore"):
            given = Traced(recorder, inputs[0] + inputs[1]), Traced(recorder, inputs[2])
            costs, gradients = self._write(*given, slopes)
        flat = lifted(recorder, gradients).registers.ravel().tolist() if slopes else []
        return lifted(recorder, costs).registers.tolist(), flat
