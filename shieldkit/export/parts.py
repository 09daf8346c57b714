"""Reading each component of a shield as graphs and tables, or saying why that cannot be done."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from shieldkit.constraint import Context, offered
from shieldkit.correction.alternatives import MAX_COMBINATIONS
from shieldkit.correction.projector import RiskScorer
from shieldkit.correction.ranks import stand_ins
from shieldkit.export.offers import (
    MAX_PAIRS,
    NOT_STATIC,
    Offer,
    Prediction,
    Successors,
    Table,
    too_large,
)
from shieldkit.graphs import Graph, exact, symbols
from shieldkit.graphs.cases import cases_of
from shieldkit.graphs.expressions import vector
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.kernel.inputs import Batch
from shieldkit.spaces import BoxActions, DiscreteActions
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit.step_graphs import asked, step_graphs
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.tracer import trace
from shieldkit.tracing.traces import Program, Trace
from shieldkit.tracing.upkeep import Stop, Untraceable
from shieldkit.tracing.variants import has_narrow_floats

_MEASURED = Stop("the default tolerance of `equals` is measured by calls; give tolerance=")
_OBSERVES = Stop("only its own Python code can follow outcomes, or search as it does")
_LASTING = Stop(
    "where it gives way, Python ranks actions by its `lasting_cost`, which has no graph; make it "
    "hard, and declare another fallback than 'least_unsafe'"
)


@dataclass(frozen=True)
class Part:
    """One constraint. Its costs are a graph or a table.

    Attributes:
        ways: Graphs for each way of being safe, or just the one.
        guessed: Whether they may be wrong, so that a search must go on where they find nothing.
        planned: Whether its table was solved for the other hard constraints as they are now.
        parameters, borrows: What its graphs read after the state, the borrowed first.
    """

    name: str
    soft: bool
    graded: bool
    costs: Graph | Table
    model: Successors | Prediction | None = None
    planned: bool = False
    ways: Sequence[Graph] = ()
    guessed: bool = False
    following: Graph | None = None
    refuge: Graph | None = None
    initial: Array = field(default_factory=lambda: np.zeros(0))
    windows: Mapping[int, int] = field(default_factory=dict)
    borrows: Mapping[str, int] = field(default_factory=dict)
    parameters: tuple[int, ...] = ()


def read_part(constraint: BoundConstraint, spaces: Context, gives_way: bool) -> Part:
    """Raise `Untraceable` if the constraint cannot be exported."""
    source, form = constraint.source, constraint.form
    if all(offered(source, "exported", describing=each) for each in ("cost", "observe", "commit")):
        offer = asked(constraint, source.exported)
    elif constraint.observe or constraint.certificate:
        raise Untraceable({"observe": _OBSERVES})
    else:
        offer = Offer()
    common = constraint.name, constraint.soft, constraint.graded
    lasts = gives_way and constraint.lasting_cost is not None
    definition = offer.definition
    if definition is None and _is_a_table(constraint, spaces):
        lasting = _table(stand_ins.lasting(constraint), spaces) if lasts else None
        definition = Table(_table(constraint, spaces), lasting)
    if isinstance(definition, Table):
        table = definition if lasts else definition._replace(lasting=None)
        return Part(*common, table, offer.model, source.looks_ahead, borrows=constraint.borrows)
    if lasts:
        raise Untraceable({"lasting_cost": _LASTING})
    graphs = definition or step_graphs(constraint)
    if graphs.rounded is not None:
        graphs = graphs._replace(costs=asked(constraint, graphs.rounded))
    elif not graphs.defines:
        raise Untraceable({"function": _MEASURED if graphs.costs.equality else NOT_STATIC})
    ways: Sequence[Graph] = ()
    refuge, guessed = offer.refuge, False
    if isinstance(spaces.actions, BoxActions):
        if hasattr(form, "with_graph") and offered(source, "alternatives", describing="cost"):
            ways = form.call(None, source.alternatives)
        # Cases say whether a constraint holds, but not by how much it is broken.
        if not ways and not (gives_way and constraint.graded):
            guessed = bool(ways := _cases(graphs.costs, spaces.actions))
        if refuge is None and constraint.initial is None:
            refuge = _refuge(constraint, spaces)
    initial = constraint.initial
    return Part(
        *common,
        graphs.costs,
        offer.model,
        ways=ways or (graphs.costs,),
        guessed=guessed,
        following=graphs.following,
        refuge=refuge,
        initial=np.zeros(0) if initial is None else initial.ravel(),
        windows=constraint.windows,
        borrows=constraint.borrows,
        parameters=graphs.parameters,
    )


def read_fallback(function: Callable[[Any], Any], spaces: Context) -> Trace:
    """Return the trace of a function from one observation to an action."""
    sides, read = [spaces.observations.space], _action_reader(spaces)
    # Nobody has promised that it is static, and the export is about to call it on made-up values.
    options = _options(batched=False) | {"nearly": has_narrow_floats(sides[0]), "stateless": True}
    return trace("function", function, sides, read, Readings(), **options)


def read_scorer(scorer: RiskScorer, spaces: Context, names: Sequence[str]) -> Trace:
    """Return the trace of a scorer. Its observation is followed by each constraint's worst cost."""
    if not scorer.static:
        raise Untraceable({"score": Stop("it does not promise, by `static = True`, to be pure")})

    def score(given: Any, actions: Any) -> Any:
        return scorer.score(given[0], actions, {n: given[1][:, k] for k, n in enumerate(names)})

    def read(result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        return as_array(result).astype(float).reshape(size, 1)

    costs = gym_spaces.Box(-np.inf, 0.0, (len(names),), np.float64)
    sides = [gym_spaces.Tuple([spaces.observations.space, costs]), spaces.actions.space]
    return trace("score", score, sides, read, Readings(), **_options(batched=True))


def _options(batched: bool) -> dict[str, bool]:
    return {"batched": batched, "static": True, "layers": True}


def _is_a_table(constraint: BoundConstraint, spaces: Context) -> bool:
    return (
        constraint.source.static
        and constraint.initial is None
        and not hasattr(constraint.form, "graph")
        and isinstance(spaces.observations.space, gym_spaces.Discrete)
        and isinstance(spaces.actions, DiscreteActions)
    )


def _table(constraint: BoundConstraint, spaces: Context) -> Array:
    space: Any = spaces.observations.space
    actions: Any = spaces.actions
    if (pairs := int(space.n) * actions.count) > MAX_PAIRS:
        raise too_large(pairs)
    index = np.arange(space.n)
    every = np.tile(actions.every, (len(index), *[1] * len(actions.shape)))
    batch = Batch(spaces, index + int(space.start), index)
    costs = constraint.form.costs(batch, index.repeat(actions.count), every)
    return np.array(costs, np.float64).reshape(pairs, -1) if costs.size else np.zeros((pairs, 1))


def _cases(graph: Graph, space: BoxActions) -> list[Graph]:
    """Return a graph for each combination of the choices that a graph makes, if they are few."""
    cases = cases_of(graph, getattr(space, "switches", np.zeros(space.size, bool)))
    if cases is None or math.prod(map(len, cases.groups)) > MAX_COMBINATIONS:
        return []
    with exact():
        inputs = observation, extra, action = symbols(*graph.sizes)
        flagged = vector([extra, *[1.0] * cases.graph.count])
        rows = cases.graph.function.call([observation, flagged, action])[0]
        chosen = (np.any([cases.required, *each], axis=0) for each in product(*cases.groups))
        return [Graph(inputs, [rows[at] for at in np.flatnonzero(on).tolist()]) for on in chosen]


def _refuge(constraint: BoundConstraint, spaces: Context) -> Graph | None:
    """Return a rule's `safe_action`, without which a search may well find nothing."""
    hint, space = constraint.safe_action, spaces.observations.space
    declared = getattr(constraint.source, "declared_safe_action", hint)
    if hint is None or declared is None:
        return None
    sizes = Layout(space).size, Layout(spaces.actions.space).size
    if not callable(declared):
        fixed = spaces.actions.flatten(declared, None, "the safe action").ravel()
        return Program(lambda *_: (fixed.astype(np.float64), None), sizes, sizes[1])
    batched = declared is hint or getattr(constraint.source, "batched", False)
    read = _action_reader(spaces)
    traced = trace("safe_action", declared, [space], read, Readings(), **_options(batched))
    return Program(lambda observation, *_: (traced(observation), None), sizes, sizes[1])


def _action_reader(spaces: Context) -> Callable[..., Any]:
    layout = Layout(spaces.actions.space)

    def read(result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        blocks = []
        for part, leaf in zip(layout.split(result), layout.leaves.values(), strict=True):
            block, shape = as_array(part), leaf.shape or ()
            chosen = isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete)
            if block.shape not in (shape, (size, *shape)) or (chosen and block.dtype.kind == "f"):
                raise ValueError(f"expected an action in {layout.space}")
            blocks.append(block.astype(float).reshape(size, -1))
        return np.concatenate(blocks, axis=1)

    return read
