"""A model, its rollouts and its check of outcomes, as the tapes that an export prints.

Python widens its bounds after an error and goes on. C keeps the bounds that are in force as it is
exported, and takes any outcome that would widen them for a contradiction.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit.export.offers import Prediction
from shieldkit.graphs import Graph
from shieldkit.tracing.traces import Program, tape_of
from shieldkit_plugins.constraints.lookahead.compiled import CompiledRollouts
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
        return compiled.traced.asked(compiled.begun(given, 1.0)[0]), None

    return Program(written, sizes, sizes[1], extras)


def _row_by_row(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *batches: np.stack([method(*row) for row in zip(*batches, strict=True)])
