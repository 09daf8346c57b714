"""Value iteration on a game: the least risk, the best reward, and the risk of one policy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.compiling import njit
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.game import Game

#: An iteration stops after visiting about this many transitions, if it has not settled by then.
WORK = 2**28
#: The discount under which the default plan seeks reward.
DISCOUNT = 0.99


class Equations(NamedTuple):
    """`Q = min(now + sum(weight * V[successor]), ceiling)`, and V is a state's least Q."""

    offsets: Array
    successor: Array
    weight: Array
    now: Array
    ceiling: float

    def backup(self, values: Array) -> Array:
        """Return every Q, rounded exactly as `settle` rounds it."""
        backed: Array = _backup(self, values)
        return backed

    def settle(self, values: Array, chosen: Array, tolerance: float, work: int = WORK) -> bool:
        """Iterate in place over the `chosen` pairs; a state with none keeps its value.

        Returns whether it settled: no value moved by more than `tolerance` of itself.
        """
        sweeps = max(64, work // (len(self.successor) + len(chosen)))
        return bool(_settle(self, values, chosen, tolerance, sweeps))


def risk_equations(game: Game) -> Equations:
    """Q is the probability of an unsafe transition or a dead end, now or later."""
    table = game.table
    now = np.where(game.known, table.expected(game.unsafe), 1.0)
    return Equations(table.offsets, table.successor, table.probability * game.onward(), now, 1.0)


def best_plan(game: Game, risks: Array) -> Array:
    """Return each state's usable action with the best discounted reward, by index.

    Ties go to the least of `risks`, which is over pairs.
    """
    table = game.table
    weight = DISCOUNT * table.probability * ~table.terminated
    now = -table.expected(table.reward)
    regret = Equations(table.offsets, table.successor, weight, now, np.inf)
    values = np.zeros(table.state_count)
    regret.settle(values, game.usable, 1e-12)
    costs = game.by_state(np.where(game.usable, regret.backup(values), np.inf))
    least = costs.min(axis=1, keepdims=True)
    tied = costs <= least + 1e-9 * np.abs(least)
    plan: Array = np.where(tied, game.by_state(risks), np.inf).argmin(axis=1)
    return plan


def plan_risk(game: Game, equations: Equations, plan: Array) -> Array:
    """Return the risk, from each state, of always taking the action that `plan` gives by index."""
    chosen = (np.arange(game.table.action_count) == plan[:, None]).ravel()
    risk = np.where(game.by_state(game.usable).any(axis=1), 0.0, 1.0)
    equations.settle(risk, chosen & np.repeat(risk == 0, game.table.action_count), 1e-13)
    return risk


@njit(inline="always")
def _one(equations: Equations, values: Array, pair: int) -> float:
    total: float = equations.now[pair]
    for transition in range(equations.offsets[pair], equations.offsets[pair + 1]):
        total += equations.weight[transition] * values[equations.successor[transition]]
    return min(total, equations.ceiling)


@njit
def _backup(equations: Equations, values: Array) -> Array:
    backed = np.empty(len(equations.now))
    for pair in range(len(backed)):
        backed[pair] = _one(equations, values, pair)
    return backed


@njit
def _settle(
    equations: Equations, values: Array, chosen: Array, tolerance: float, sweeps: int
) -> bool:
    states = len(values)
    width = len(chosen) // states
    for sweep in range(sweeps):
        settled = True
        for step in range(states):
            state = step if sweep % 2 else states - 1 - step  # news travels both ways
            least = np.inf
            for pair in range(state * width, (state + 1) * width):
                if chosen[pair]:
                    least = min(least, _one(equations, values, pair))
            if least < np.inf:
                if abs(least - values[state]) > tolerance * abs(least):
                    settled = False
                values[state] = least
        if settled:
            return True
    return False
