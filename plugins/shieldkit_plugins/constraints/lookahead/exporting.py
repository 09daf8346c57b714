"""A model, its rollouts and its check of outcomes, as the tapes that an export prints.

Python widens its bounds after an error and goes on. C keeps the bounds that are in force as it is
exported, and takes any outcome that would widen them for a contradiction.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shieldkit.export.offers import Prediction
from shieldkit.graphs import Graph
from shieldkit.tracing.traces import Program, tape_of
from shieldkit_plugins.constraints.lookahead import loops
from shieldkit_plugins.constraints.lookahead.compiled import CompiledRollouts
from shieldkit_plugins.constraints.lookahead.errors import Errors
from shieldkit_plugins.constraints.lookahead.extremes import worst_case
from shieldkit_plugins.constraints.lookahead.symbolic import SymbolicModel
from shieldkit_plugins.constraints.lookahead.watching import Watch


def prediction(model: SymbolicModel, watch: Watch, stored: int, delayed: bool) -> Prediction:
    """The constraint has `stored` numbers of state, of which the first are the recent actions."""
    n, m = model.sizes
    twin: Any = copy.copy(model.model)
    twin.advance, twin.costs = _row_by_row(model.advance), _row_by_row(model.costs)

    on_symbols = copy.copy(watch)
    on_symbols._model = twin

    def last_step(last: Any) -> tuple[Any, Any]:
        acting = last[n + m :][m : 2 * m] if delayed else last[n : n + m]
        return last[None, :n], acting[None]

    def contradicts(last: Any, seen: Any) -> Any:
        return on_symbols.surprised(*last_step(last), seen[None])

    expected = tape_of(lambda last, _: twin.advance(*last_step(last)), n + m + stored)
    return Prediction(expected, tape_of(contradicts, n + m + stored, n))


def following(sizes: tuple[int, int], recent: int, stored: int, extras: int) -> Graph | None:
    """Return the state after an action: it joins the recent ones, and any plan stays as it is."""
    n, m = sizes

    def written(given: Any, action: Any, _: bool) -> tuple[Any, None]:
        state = given[n : n + stored]
        return np.concatenate([state[m:recent], action, state[recent:]]), None

    return Program(written, sizes, stored, extras) if stored else None


def own_action(compiled: CompiledRollouts, sizes: tuple[int, int], extras: int) -> Graph:
    def written(given: Any, *_: Any) -> tuple[Any, None]:
        return compiled.traced.asked(_begun(compiled, given, 1.0)[0]), None

    return Program(written, sizes, sizes[1], extras)


def in_worst_case(
    compiled: CompiledRollouts, errors: Errors, sizes: tuple[int, int], extras: int
) -> Graph:
    """Return `Recovering.cost` under errors. Each cost's slope is that of its worst case."""

    def written(given: Any, action: Any, slopes: bool) -> tuple[Any, Any]:
        own = compiled.traced.asked(_begun(compiled, given, 1.0)[0])
        room = True if slopes else (own != action).any()
        gradients: list[Any] = []

        def judged(starts: Any, _: Any, slopes: bool = False) -> tuple[Any, Any]:
            found = _each_case(compiled, starts, action, slopes)
            gradients.append(found.get("gradients"))
            return found["costs"], found["reserves"]

        start = _begun(compiled, given, room)
        how = partial(judged, slopes=slopes)
        bare, reserve = worst_case(compiled.course, errors, start, action[None], how, judged)
        return bare[0] + np.where(room, reserve[0], 0.0), gradients[-1]

    return Program(written, sizes, compiled.count, extras)


def _each_case(compiled: CompiledRollouts, starts: Any, action: Any, slopes: bool) -> Any:
    """Write one loop over the cases, so that the code holds a rollout only once."""
    count, width = len(starts), compiled.count
    numbers = np.arange(1.0, count + 1)[:, None]
    before = {
        "state": action,
        "costs": np.zeros((count, width)),
        "reserves": np.zeros((count, width)),
    }
    if slopes:
        before |= {"highest": np.full(width, -np.inf), "gradients": np.zeros((width, len(action)))}
    # Only the exact case, which is the first, must arrive.
    arrival = np.arange(width) >= width - bool(compiled.course.recovery.dwell)

    def one_case(old: Any, turn: Any) -> tuple[dict[str, Any], Any]:
        start = starts[0]
        for case in range(1, count):
            start = np.where(turn == case + 1, starts[case], start)
        rolled, reserve, _ = compiled.rolled(start, action, slopes=slopes)
        new = {"state": action, "costs": np.where(turn == numbers, rolled.costs, old["costs"])}
        new["reserves"] = np.where(turn == numbers, reserve, old["reserves"])
        if slopes:
            rose = (rolled.costs > old["highest"]) & ((turn == 1) | ~arrival)
            new["highest"] = np.where(rose, rolled.costs, old["highest"])
            new["gradients"] = np.where(rose[:, None], rolled.gradients, old["gradients"])
        return new, turn < count

    return loops.repeated(before, one_case, count)


def _begun(compiled: CompiledRollouts, given: Any, room: Any) -> Any:
    n = compiled.course.model.size
    return compiled.course.begin(given[None, :n], given[None, n:], room)


def _row_by_row(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *batches: np.stack([method(*row) for row in zip(*batches, strict=True)])
