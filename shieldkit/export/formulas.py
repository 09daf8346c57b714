"""The part of shield.c that is one shield's own: its sizes, its tables and its formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shieldkit.correction.alternatives import MAX_COMBINATIONS
from shieldkit.errors import ConfigError
from shieldkit.export import tables
from shieldkit.export.offers import Prediction, Successors, Table
from shieldkit.export.parts import Part
from shieldkit.export.plan import Plan
from shieldkit.export.printer import array, elements, function, number, statements
from shieldkit.export.translation import translated
from shieldkit.graphs import Graph
from shieldkit.graphs.assembler import Assembler, Registers
from shieldkit.kernel import clock, windows
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit.tracing.traces import Trace, tape_of

#: The most slopes, of all the costs together, that the solver holds on the stack.
MAX_SLOPES = 2**15
# Up to this many settings of whole numbers are all tried, where costs are not linear in them.
_FEW = 4096

_GIVEN = "const double *observation, const double *memory"
_ACTED = f"{_GIVEN}, const double *action"


class Formulas:
    """Writes the C. If the costs are `linear` in the action's numbers, corrections are exact."""

    def __init__(self, plan: Plan) -> None:
        self._plan, actions = plan, plan.actions
        self._sizes = plan.observations.size, plan.memory.size, actions.size
        self._ways = list(self._smooth_ways()) if len(actions.numbers) else []
        self._exact = [graph.linear & (not plan.parts[k].guessed) for k, _, graph, _ in self._ways]
        self.linear = all(rows.all() for rows in self._exact)

    def source(self) -> str:
        blocks = [*self._spaces(), *self._costs(), *self._slopes(), *self._state()]
        return "\n\n".join([*blocks, *self._choosing(), *self._watching()])

    def _spaces(self) -> Iterator[str]:
        plan, actions, memory = self._plan, self._plan.actions, self._plan.memory
        declared = "LEAST_UNSAFE" if isinstance(plan.fallback, str) else "DECLARED"
        yield _defined(
            OBSERVED="SHIELD_OBSERVATION_SIZE",
            ACTED="SHIELD_ACTION_SIZE",
            SWITCHES=int(actions.switches.sum()),
            SETTINGS=f"{plan.settings}L",
            NUMBERS=len(actions.numbers),
            MIXED=not isinstance(plan.spaces.actions, DiscreteActions),
            HARD=sum(not part.soft for part in plan.parts),
            STATES=memory.states,
            PARAMETERS=memory.parameters,
            MEMORY=memory.size,
            WATCHED=plan.watched,
            RECALLED=plan.recalled_states,
            TABLED=any(isinstance(part.costs, Table) for part in plan.parts),
            SCORED=bool(plan.scorers),
            FALLBACK="NO_FALLBACK" if plan.fallback is None else declared,
            SEED=f"UINT64_C({clock.Clock(plan.seed).origin(0):#x})",
        )
        low, high = plan.whole_bounds()
        yield _arrays(
            "double",
            observation_low=low,
            observation_high=high,
            action_low=actions.low,
            action_high=actions.high,
            initial_memory=memory.initial,
        )
        yield _arrays("unsigned char", action_kind=actions.kinds)

    def _costs(self) -> Iterator[str]:
        plan = self._plan
        judged: list[tuple[Part, Any]] = [
            (part, part.costs.costs if isinstance(part.costs, Table) else part.costs)
            for part in plan.parts
        ]
        ranked = list(plan.ranked)
        for k in plan.ranked:
            if (lasting := getattr(plan.parts[k].costs, "lasting", None)) is not None:
                judged.append((plan.parts[k], lasting))
                ranked.append(k)
        counts = [each.count if isinstance(each, Graph) else each.shape[1] for _, each in judged]
        first = np.cumsum([0, *counts]).tolist()
        graded = [part.graded or k >= len(plan.parts) for k, (part, _) in enumerate(judged)]
        yield _defined(JUDGED=len(judged), COSTS=max(first[-1], 1))
        yield _arrays("int", first_cost=first, graded=graded, ranked=ranked)

        if any(isinstance(p.costs, Table) or isinstance(p.model, Successors) for p in plan.parts):
            yield tables.pair_function(plan)
        lookups, places, graphs = [], list[int](), []
        for k, (part, costs) in enumerate(judged):
            if isinstance(part.costs, Table):
                yield from tables.look_up(
                    f"table{k}", part.costs, costs, plan.memory.reads[part.name]
                )
                lookups.append(
                    f"table{k}(pair_of(observation, action), memory, costs + {first[k]});"
                )
            else:
                places += range(first[k], first[k + 1])
                graphs.append((part, costs))
        body = self._printed(graphs, elements("costs", places))
        yield function(f"void evaluate({_ACTED}, double *costs)", body + lookups)

    def _smooth_ways(self) -> Iterator[tuple[int, int, Graph, Array]]:
        """Yield each part's position and way, with that way's pieces and the cost of each."""
        combinations, switches = 1, self._plan.actions.switches
        for k, part in enumerate(self._plan.parts):
            assert isinstance(part.costs, Graph)
            fits = combinations * len(part.ways) <= MAX_COMBINATIONS
            combinations *= len(part.ways) if fits else 1
            for way, graph in enumerate(part.ways if fits else [part.costs]):
                yield k, way, *graph.with_fixed(switches).smooth

    def _slopes(self) -> Iterator[str]:
        if not self._ways:
            return
        plan, actions, parts = self._plan, self._plan.actions, self._plan.parts
        owners = np.array([k for k, _, graph, _ in self._ways for _ in range(graph.count)], int)
        if len(owners) * len(actions.numbers) > MAX_SLOPES:
            raise ConfigError(
                f"cannot export the constraints: their {len(owners):,} costs have more than the "
                f"limit of {MAX_SLOPES:,} slopes in all"
            )
        counts = np.bincount([k for k, *_ in self._ways]).tolist()
        refuges = [(part, part.refuge) for part in parts if part.refuge is not None]
        yield _defined(
            ROWS=len(owners),
            WAYS=math.prod(counts),
            WHOLES=int(actions.whole.sum()),
            FEW=not self.linear and actions.count(actions.whole) <= _FEW,
            LINEAR=self.linear,
            WEIGHTED=bool((plan.metric != np.diag(plan.metric.diagonal())).any()),
            REFUGES=len(refuges),
        )
        yield _arrays(
            "int",
            number_at=actions.numbers,
            way_count=counts,
            first_row=np.searchsorted(owners, range(len(parts) + 1)),
            row_owner=owners,
        )
        yield _arrays(
            "unsigned char",
            row_way=[way for _, way, graph, _ in self._ways for _ in range(graph.count)],
            row_linear=np.concatenate(self._exact),
            row_ends_cost=np.concatenate([np.diff(of, append=-1) != 0 for *_, of in self._ways]),
        )
        typical = np.where(actions.typical > 0, actions.typical, 1.0)
        inverse = np.linalg.inv(plan.metric)
        yield _arrays("double", typical=typical, metric=plan.metric, inverse_metric=inverse)

        def in_numbers(gradients: Registers) -> Registers:
            kept: Registers = (
                np.reshape(gradients, (-1, actions.size))[:, actions.numbers].ravel().tolist()
            )
            return kept

        outputs = elements("linear", len(owners) * (1 + len(actions.numbers)))
        body = self._printed([(parts[k], g) for k, _, g, _ in self._ways], outputs, in_numbers)
        yield function(f"void evaluate_slopes({_ACTED}, double *linear)", body)
        outputs = elements("refuges", len(refuges) * actions.size)
        body = self._printed(refuges, outputs, action=["0.0"] * actions.size)
        yield function(f"void evaluate_refuges({_GIVEN}, double *refuges)", body)

    def _state(self) -> Iterator[str]:
        plan, memory = self._plan, self._plan.memory
        graphs = [(part, part.following) for part in plan.parts if part.following is not None]
        body = self._printed(graphs, elements("following", memory.states))
        yield function(f"void evaluate_following({_ACTED}, double *following)", body)
        if memory.windows:
            kinds = ["double *", "int64_t", "double"]
            yield translated(windows.slide_window, "slide_window", "double", kinds, "int64_t")
        body = [
            f"memory[{place + 1}] = slide_window(windows + {start}, {length}, memory[{place}]);"
            for place, length, start in memory.windows
        ]
        if memory.leaving:
            kinds = ["const double *", "int64_t", "int64_t"]
            yield translated(windows.leaving_value, "leaving_value", "double", kinds, "int64_t")
        for place, count, window in memory.leaving:
            _, length, start = memory.windows[window]
            body.append(f"for (long i = 0; i < {count}; i++)")
            body.append(f"    memory[{place} + i] = leaving_value(windows + {start}, {length}, i);")
        yield function("void slide_windows(double *windows, double *memory)", body)

    def _choosing(self) -> Iterator[str]:
        plan, (observed, _, acted) = self._plan, self._sizes
        yield translated(clock.scramble, "scramble", "uint64_t", ["uint64_t"] * 2, "uint64_t")

        def risk(given: Any, action: Any) -> Any:
            return sum((scorer(given, action) for scorer in plan.scorers), np.zeros(1))

        inputs = elements("observation", observed) + elements("worst", len(plan.parts))
        tape = tape_of(risk, len(inputs), acted)
        yield function(
            "void evaluate_risk(const double *observation, const double *worst, "
            "const double *action, double *risk)",
            statements(tape, inputs + elements("action", acted), ["*risk"]),
        )

        def fallback(observation: Any, _: Any) -> Any:
            if isinstance(plan.fallback, Trace):
                return plan.fallback(observation)
            return (
                plan.fallback if isinstance(plan.fallback, np.ndarray) else np.full(acted, np.nan)
            )

        body = statements(tape_of(fallback, observed), inputs[:observed], elements("action", acted))
        yield function("void evaluate_fallback(const double *observation, double *action)", body)

    def _watching(self) -> Iterator[str]:
        """`last` is the last observation, the action that followed it, and the states then."""
        (observed, _, acted), checks = self._sizes, []
        arguments = "const double *last, const double *observation"
        for k, part in enumerate(self._plan.parts):
            if isinstance(part.model, Successors):
                yield from tables.impossible(f"contradicts{k}", part.model)
            elif isinstance(part.model, Prediction):
                own = self._plan.memory.reads[part.name][: len(part.initial)]
                places = [*range(observed + acted), *(observed + acted + at for at in own)]
                inputs = elements("last", places) + elements("observation", observed)
                body = statements(part.model.contradicts, inputs, ["const double wrong"])
                yield function(f"int contradicts{k}({arguments})", [*body, "return wrong != 0.0;"])
            if part.model is not None:
                checks.append(f"if (contradicts{k}(last, observation)) return {k};")
        yield function(f"int contradicted({arguments})", [*checks, "return -1;"])

    def _printed(
        self,
        graphs: Iterable[tuple[Part, Graph]],
        outputs: Sequence[str],
        slopes: Callable[[Registers], Registers] | None = None,
        action: Sequence[str] = (),
    ) -> list[str]:
        """Return C for the graphs' results, and then their slopes. What they share is done once."""
        assembler, results, gradients = Assembler(*self._sizes), [], []
        observation, memory, acted = assembler.inputs
        for part, graph in graphs:
            extra = [memory[at] for at in self._plan.memory.reads[part.name]]
            own = graph.assemble(assembler, (observation, extra, acted), slopes is not None)
            results += own[0]
            gradients += own[1]
        tape = assembler.tape(results + (slopes(gradients) if slopes else []))
        inputs = elements("observation", len(observation)) + elements("memory", len(memory))
        return statements(tape, inputs + list(action or elements("action", len(acted))), outputs)


def _defined(**values: Any) -> str:
    return "\n".join(f"#define {name} {number(value)}" for name, value in values.items())


def _arrays(kind: str, **arrays: Any) -> str:
    return "\n".join(array(kind, name, values) for name, values in arrays.items())
