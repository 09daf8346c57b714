"""The starts and the plan that a user names, and whether the bound can be met from there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, InvalidInput, UnsafeSetup
from shieldkit.errors import blame
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.solution import Solution
from shieldkit_plugins.constraints.reachability.table import TransitionTable


def start_indices(table: TransitionTable, starts: ArrayLike | None) -> Array | None:
    if starts is None:
        return None
    return np.unique(_indices(starts, None, table.states, "starts"))


def plan_indices(
    table: TransitionTable, plan: ArrayLike | Callable[[int], int] | None
) -> Array | None:
    if callable(plan):
        try:
            plan = [plan(table.first_state + state) for state in range(table.state_count)]
        except Exception as error:
            raise blame("the plan", error)  # noqa: B904 (`blame` sets the cause)
    return None if plan is None else _indices(plan, (table.state_count,), table.actions, "plan")


def require_safe_start(solution: Solution, starts: Array | None) -> None:
    """Raise unless danger can be reached, and `max_risk` can be met from every start.

    If the starts are not known, it must be from some state.
    """
    game, meets, openings = solution.game, solution.meets, solution.table.openings
    if starts is None:
        if not meets[openings].any():
            state = openings.item(solution.least.of_state[openings].argmin())
            raise UnsafeSetup(f"no state can meet max_risk; at best, {shortfall(solution, state)}")
        return
    starts = openings[starts]
    if not (game.reachable(game.known, starts) & game.unsafe).any():
        raise UnsafeSetup(
            "`unsafe` matches only transitions that no episode can reach, such as one from "
            f"{game.table.place(game.table.owner(int(game.unsafe.argmax())))}, so the shield would "
            "protect nothing. Danger lies in the step into a bad state: test next_state or reward"
        )
    if len(failing := starts[~meets[starts]]):
        state = failing.item(solution.least.of_state[failing].argmax())
        raise UnsafeSetup(f"unsafe start: {shortfall(solution, state)}")


def shortfall(solution: Solution, state: int) -> str:
    """Say how a state, by index, fails to meet `max_risk`."""
    game, least, max_risk = solution.game, solution.least, solution.task.max_risk
    risk = least.of_state.item(state)
    figure = f"{risk:.6g}" if float(f"{risk:.6g}") > max_risk else repr(risk)
    bound = f"the least achievable risk is {figure}"
    if not least.tight:
        bound = f"the least achievable risk that could be proved is {figure}"
    if game.rules:
        bound += f" under the rules {list(game.rules)}"
    return (
        f"max_risk={max_risk:g} cannot be met from state {game.table.state_at(state)}: {bound} "
        f"({game.plight(state)}). Raise max_risk above that, or change the start or the rules"
    )


def _indices(values: Any, shape: tuple[int] | None, space: Any, what: str) -> Array:
    try:
        array = numbers(sorted(values) if isinstance(values, set) else values, shape, what).ravel()
    except InvalidInput as error:
        raise ConfigError(str(error)) from None
    wrong = outside(array, np.array(space.start), np.array(space.start + space.n - 1))
    if wrong is not None or not array.size or array.dtype.kind not in "iu":
        # Floats or bools are likely a distribution or a mask, which would read as states 0 and 1.
        received = values if wrong is None else array[wrong][0]
        raise ConfigError(f"{what} must be integers in {space}; received {show(received)}")
    indices: Array = array.astype(np.int64) - int(space.start)
    return indices
