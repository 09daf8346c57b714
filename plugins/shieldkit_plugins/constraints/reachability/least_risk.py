"""A proved upper bound on the least probability of ever being unsafe.

V is 0 on the winning states and starts at 1 elsewhere, where `min Q <= V` holds. Value iteration
from there keeps that inequality, in floating point too, since rounding is monotone. So it gives a
bound wherever it stops. It also converges to the least risk itself: any set of states that a policy
could stay in for ever is winning, so the fixed point is unique.

Where it crawls, policy iteration proposes values, which are used only if the inequality holds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.game import Game
from shieldkit_plugins.constraints.reachability.values import Equations

_SETTLED = 1e-15
_FIRST_WORK = 2**24  # transitions visited before policy iteration is tried
_FACTORING_WORK = 2e10  # arithmetic that it may spend, by a banded matrix's estimate
_ROUNDS = 60


class LeastRisk(NamedTuple):
    """V over states and Q over pairs. In a state with a usable pair, some usable Q is at most V.

    That inequality is the proof: a policy that keeps to such pairs has a risk of at most V.

    Attributes:
        tight: Whether V is the least risk itself, and not only a bound on it.
    """

    of_state: Array
    of_pair: Array
    tight: bool


def least_risk(game: Game, equations: Equations) -> LeastRisk:
    bound = np.where(game.winning, 0.0, 1.0)
    undecided = game.usable & np.repeat(~game.winning, game.table.action_count)
    tight = equations.settle(bound, undecided, _SETTLED, _FIRST_WORK)
    tight = tight or _leap(equations, game.by_state(undecided), bound)
    tight = tight or equations.settle(bound, undecided, _SETTLED)
    return LeastRisk(bound, equations.backup(bound), tight)


def _leap(equations: Equations, undecided: Array, bound: Array) -> bool:
    """Lower `bound` in place by policy iteration. Return whether it is now the least risk."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    count, width = undecided.shape
    states = np.flatnonzero(undecided.any(axis=1))
    columns = equations.weight, equations.successor, equations.offsets
    moves = sparse.csr_array(columns, shape=(count * width, count))
    settled = bound.copy()
    settled[states] = 0.0
    now, moves = equations.backup(settled), moves[:, states]

    def risks(values: Array) -> Array:
        return np.where(undecided, equations.backup(values).reshape(count, width), np.inf)[states]

    rows = np.arange(len(states))
    choice = risks(bound).argmin(axis=1)
    values, tight = bound.copy(), False
    for _ in range(_affordable_rounds(moves, states, width)):
        pairs = states * width + choice
        try:
            solve = splu(sparse.csc_array(sparse.eye_array(len(states)) - moves[pairs])).solve
        except RuntimeError:  # singular, as far as floating point can tell
            break
        exact = np.clip(np.nan_to_num(solve(now[pairs]), nan=1.0), 0.0, 1.0)
        # Charge a little for each step, so that the inequality survives rounding.
        charge = np.abs(np.nan_to_num(solve(exact), nan=np.inf))
        tight = False
        for rate in (1e-15, 1e-13, 1e-11):
            values[states] = np.minimum(exact + rate * charge, bound[states])
            if (risks(values).min(axis=1) <= values[states]).all():
                bound[:] = values
                tight = np.allclose(values[states], exact, rtol=1e-7, atol=0.0)
                break
        values[states] = exact
        offered = risks(values)
        better = offered.min(axis=1) < offered[rows, choice] * (1 - 1e-13)
        if not better.any():
            return tight
        choice = np.where(better, offered.argmin(axis=1), choice)
    return False


def _affordable_rounds(moves: Any, states: Array, width: int) -> int:
    """Return how often a policy's matrix may be factored. A tangled graph's factors are dense."""
    from scipy import sparse
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    source, target = moves[(states[:, None] * width + np.arange(width)).ravel()].nonzero()
    source = source // width
    links = sparse.csr_array((np.ones(len(source)), (source, target)), shape=(len(states),) * 2)
    place = np.argsort(reverse_cuthill_mckee(links))
    band = float(np.abs(place[source] - place[target]).max(initial=0)) + 10.0
    return min(_ROUNDS, int(_FACTORING_WORK / (len(states) * band**2)))
