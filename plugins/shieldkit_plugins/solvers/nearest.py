"""The nearest safe action under any constraints: descend, check, and search if that fails."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shieldkit import Constraint, Problem, Projection, SingleProblem
from shieldkit.constraint import is_linear
from shieldkit.correction.graphs import OfferedGraph
from shieldkit.correction.masks import all_hold
from shieldkit.deadline import COUNTDOWN, time_is_up, was_cut
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.solvers.correction import Correction, OutOfTime
from shieldkit_plugins.solvers.descents import Descents, Programmes
from shieldkit_plugins.solvers.rows import by_name, of_rows, stacked
from shieldkit_plugins.solvers.search.branches import BACK, branch, flagged
from shieldkit_plugins.solvers.search.stages import search
from shieldkit_plugins.solvers.sequential.state import IMPOSSIBLE, NEAREST, SAFE, STUCK

# Each row holds a few square matrices, and a search tries some tens of points along each axis.
_NUMBERS_AT_ONCE = 2**23


class Nearest:
    """Corrects `Box` or mixed actions. Everything is compiled and linked when it is made."""

    def __init__(self, box: BoxActions, constraints: Sequence[Constraint]) -> None:
        self._box = box
        self._descents = Descents(box)
        nonlinear = [c for c in constraints if not is_linear(c)]
        self._linear = [c.name for c in constraints if is_linear(c)]
        self._smooth = frozenset(c.name for c in nonlinear if c.graded)
        self._yes_no = [c.name for c in nonlinear if not c.graded]
        # The nearest action under one plan is not worth many rollouts, as there are other plans.
        self._planned = any(c.certificate_size for c in constraints)
        self._limits = self._inward(box.low[None], box.high[None])
        self._no_rows = stacked([], box.size)
        self._status = np.empty(1, np.int8)  # written to, and never read
        self._stride = max(1, _NUMBERS_AT_ONCE // (box.size * (20 * box.size + 70)))
        with suppress(Exception):  # a constraint that fails here is named when it is next asked
            graphs = {c.name: graph for c in nonlinear if (graph := c.graph()) is not None}
            plain = {name: graph for name, graph in graphs.items() if name in self._smooth}
            split = {
                n: cases.graph for n, g in graphs.items() if (cases := self._descents.cases(g))
            }
            self._descents.linked(tuple(plain.values()))
            self._descents.linked(tuple((plain | split).values()))

    def solve(
        self,
        problem: Problem,
        low: Array | None = None,
        high: Array | None = None,
        *,
        traced: bool = True,
    ) -> Projection:
        """Return flat actions [B, n] in float64, which rows have one, and the multipliers.

        Args:
            low, high: Bounds [B or 1, n] within the space's. Where they meet, nothing moves.
            traced: False leaves out the graphs that are only hints.
        """
        limits = self._limits if low is None or high is None else self._inward(low, high)
        if len(problem) > self._stride:
            parts = np.array_split(np.arange(len(problem)), -(-len(problem) // self._stride))
            within = [[of_rows(bound, rows) for bound in limits] for rows in parts]
            return _joined(
                [
                    self.solve(problem.take(rows), *bounds, traced=traced)
                    for rows, bounds in zip(parts, within, strict=True)
                ]
            )
        with np.errstate(all="ignore"):
            return self._solve(self._correction(problem, limits, traced))

    def solve_one(
        self, problem: SingleProblem, metric: Array | None
    ) -> tuple[Any, dict[str, Any] | None] | bool:
        """Correct one row if its graphs suffice. If not, return whether they may still guide."""
        box, descents, graded = self._box, self._descents, problem.graphs()
        yes_no = {}
        for name in self._yes_no:
            cases = (offer := graded.pop(name, None)) and descents.cases(offer.graph)
            if not (offer and cases) or cases.groups:
                return True
            yes_no[name] = flagged(offer, cases, cases.required[None])
        graphs, pairs = graded | yes_no if yes_no else graded, problem.halfspaces()
        # Half-spaces may stand for a graph whose constraint has given way.
        narrowed = len(pairs) - len(self._linear)
        if len(graded) + narrowed != len(self._smooth):
            return True
        linked, observations, extras = descents.prepared(graphs)
        if linked.chooses:
            return True
        target = problem.proposal.reshape(1, -1)
        halfspaces = stacked(pairs, box.size) if pairs else self._no_rows
        low, high = self._limits
        if COUNTDOWN.get() is None:
            points = np.empty(target.shape)
            reached, prices = descents.finish(
                linked, target, low, high, halfspaces, metric,
                observations, extras, target, points, self._status,
            )  # fmt: skip
        else:
            programmes = Programmes(target, low, high, halfspaces, metric)
            points, status, prices, _ = descents.run(programmes, target, graphs)
            if (reached := status.item()) != NEAREST and was_cut():
                return (points.reshape(box.shape) if reached <= SAFE else None), None
        if reached != NEAREST:
            certain = reached >= STUCK and all(offer.defines for offer in graphs.values())
            if not (certain and linked.linear):
                return True
            for graph, observations, extras, _ in graphs.values():
                if not graph.tape.largest(observations[0], extras[0], points[0]) < math.inf:
                    return True  # as in `Correction.graphs_are_linear`
            return None, None
        for offer in graphs.values():
            if not offer.defines:
                if isinstance(confirmed := self._confirmed(problem, graded, points, target), bool):
                    return confirmed
                points = confirmed
                break
        counts: Iterable[tuple[str, int]] = zip(graphs, linked.counts, strict=False)
        if pairs and not narrowed:
            counts = [*zip(self._linear, [h.size for _, h in pairs], strict=True), *counts]
        multipliers = None if narrowed else by_name(prices[0], counts, box.limit)
        if yes_no:
            pressed = [multipliers is None or multipliers.pop(name).any() for name in yes_no]
            if any(pressed):  # as in `branch`, since a stale graph may allow too little
                prices.fill(0.0)
                back = np.minimum(np.maximum(points + BACK * (target - points), low), high)
                if _all_safe(problem.costs(back.reshape(box.shape))):
                    return True
        return points.reshape(box.shape), multipliers

    def _confirmed(
        self, problem: SingleProblem, graded: dict[str, OfferedGraph], points: Array, target: Array
    ) -> Array | bool:
        """Return the points as the real functions accept them, or whether the graphs may guide."""
        costs = problem.costs(action := points.reshape(self._box.shape))
        if not problem.graphs_agree(graded, action, costs):
            return False
        if _all_safe(costs):
            return points
        points = self._descents.nudged(points, target, *self._limits)
        return points if _all_safe(problem.costs(points.reshape(self._box.shape))) else True

    def _correction(
        self, problem: Problem, limits: tuple[Array, Array], traced: bool
    ) -> Correction:
        smooth = self._smooth - {c.name for c in problem._blueprint.constraints if c.linear}
        correction = Correction(problem, self._box, self._descents, smooth, limits)
        for name, offer in problem.graphs().items():
            if traced or offer.defines:
                if name in self._smooth:
                    correction.graphs[name] = offer
                if cases := self._descents.cases(offer.graph):
                    correction.chosen[name] = offer, cases
        return correction

    def _solve(self, correction: Correction) -> Projection:
        graphs, box = correction.graphs, self._box
        if len(graphs) < len(self._smooth) and time_is_up():  # even one step asks Python often
            return Projection(correction.best, correction.found, {})
        reached = correction.descend(None, correction.targets)
        points, status = reached.points, reached.status
        linear = [(name, offsets.shape[1]) for name, (_, offsets) in correction.linear.items()]
        hints = {name: offer for name, offer in graphs.items() if not offer.defines}
        safe = status <= SAFE
        if hints or len(graphs) < len(self._smooth) or self._yes_no or box.mixed:
            if box.mixed:
                points = box.settle(points, None)[0]
            costs = correction.problem.costs(points.reshape(-1, *box.shape))
            if hints:
                correction.graphs = {n: offer for n, offer in graphs.items() if offer.defines}
                if not correction.problem.graphs_agree(hints, points, costs):
                    correction.chosen = {
                        n: c for n, c in correction.chosen.items() if n not in hints
                    }
                    return self._solve(correction)
                missed = safe & ~all_hold([costs[name] for name in hints], safe.shape)
                if len(rows := missed.nonzero()[0]):
                    with suppress(OutOfTime):
                        points[rows], status[rows] = _mended(correction, rows, points, status)
                        costs = correction.problem.costs(points.reshape(-1, *box.shape))
                else:
                    correction.graphs = graphs
            safe = all_hold(costs.values(), safe.shape) & (status != IMPOSSIBLE)

        # A descent sees one side of a choice, and another may be nearer.
        finished = safe & (status == NEAREST) & self._smooth.isdisjoint(correction.chosen)
        if np.count_nonzero(finished) < len(finished):
            unfinished = ~finished & (status != IMPOSSIBLE)
            if len(correction.graphs) == len(self._smooth) and correction.graphs_are_linear():
                unfinished &= status != STUCK
            correction.best[safe], correction.found[safe] = points[safe], True
            with suppress(OutOfTime):
                if correction.chosen and len(rows := unfinished.nonzero()[0]):
                    unfinished[rows] = ~branch(correction, rows)
                if len(rows := unfinished.nonzero()[0]):
                    kinds = bool(self._yes_no), self._planned
                    search(correction, rows, points[rows], status[rows], *kinds)
            # Multipliers that priced a point that was not taken say nothing.
            reached.prices[(correction.best != points).any(axis=1)] = 0
            points, safe = correction.best, correction.found
        return Projection(points, safe, reached.multipliers(linear, box.limit))

    def _inward(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Return bounds that the solver's dtype can hold, in the kind of array that it takes."""
        low, high = (np.array(bound, np.float64, order="C", ndmin=2) for bound in (low, high))
        if self._descents.dtype == np.float32:
            with np.errstate(over="ignore"):
                least, most = low.astype(np.float32), high.astype(np.float32)
            least = np.where(least < low, np.nextafter(least, np.float32(np.inf)), least)
            most = np.where(most > high, np.nextafter(most, np.float32(-np.inf)), most)
            low, high = least.astype(np.float64), most.astype(np.float64)
        return low, high


def _all_safe(costs: dict[str, float]) -> bool:
    return all(cost <= 0.0 for cost in costs.values())


def _mended(
    correction: Correction, rows: Array, points: Array, status: Array
) -> tuple[Array, Array]:
    """Mend the rows that a function refuses by a hair: by a nudge, or by descending on itself."""
    points, status = points[rows], status[rows]
    nudged = correction.descents.nudged(points, correction.targets[rows], *correction.limits(rows))
    mended = correction.accepts(rows, nudged)
    points[mended] = correction.executable(rows, nudged)[mended]
    if len(rest := (~mended).nonzero()[0]):
        points[rest], status[rest] = correction.descend(rows[rest], points[rest])[:2]
    return points, status


def _joined(parts: list[Projection]) -> Projection:
    """Return the answers to the parts of a batch as one. Rows of multipliers are filled with 0."""
    actions, found, priced = zip(*parts, strict=True)
    multipliers = {}
    for name in priced[0] if all(priced) else ():  # a part that was out of time has none
        width = max(part[name].shape[1] for part in priced)
        padded = [np.pad(part[name], [(0, 0), (0, width - part[name].shape[1])]) for part in priced]
        multipliers[name] = np.concatenate(padded)
    return Projection(np.concatenate(actions), np.concatenate(found), multipliers)
