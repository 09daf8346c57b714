"""A budget of risk for each episode, which no policy can overspend.

An episode in state s holds a budget b. Action a is allowed if `Q(s, a) <= b`, and then hands each
safe next state t a budget `b(t) >= V(t)`, such that

    P(unsafe now) + sum over t of P(t) * b(t) <= b.

The budget is thus a supermartingale that reaches 1 on failure, so the episode fails with
probability at most the first b, and an allowed action always remains.

Any such split is sound, but it decides what a policy can get done. The spare `b - Q(s, a)` goes
first where the *plan* will need it, `need(t) = the plan's risk from t - V(t)`, and the rest in
equal parts. A plan whose risk is within the first budget is therefore never blocked.

The split is kept as an *account* (floor, share, extra), meaning
`b(t) = floor * V(t) + share * need(t) + extra`. It is settled when the action is committed, so it
does not depend on anyone reporting the outcome. In a start state b is capped at the first budget,
so an episode that begins without a `reset` cannot inherit more than that.
"""

from __future__ import annotations

import copy

import numpy as np

from shieldkit.compiling import njit
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.game import Game
from shieldkit_plugins.constraints.reachability.least_risk import least_risk
from shieldkit_plugins.constraints.reachability.values import best_plan, plan_risk, risk_equations

Account = tuple[float, float, float]

#: Nothing is spare: only the actions of least risk are allowed.
SPENT: Account = (1.0, 0.0, 0.0)

# The search for the most that a state can hold ignores gains below this part of its budget.
_NOTICED = 1e-3


@njit(inline="always")
def _held(account: Array, of_state: Array) -> float:
    (floor, share, extra), (least, need, cap) = account, of_state
    held: float = min(floor * least + share * need + extra, cap)
    return held


@njit(["f8[::1](f8[:, :], i8[:], f8[:, ::1])"], boundscheck=True)
def _all_held(accounts: Array, states: Array, of_state: Array) -> Array:
    held = np.empty(len(states))
    for row, state in enumerate(states):
        held[row] = _held(accounts[row], of_state[state])
    return held


@njit(["f8[::1](f8[:, :], i8[:], i8[:], f8[:, ::1], f8[:, :, ::1])"], boundscheck=True)
def _shortfalls(
    accounts: Array, states: Array, actions: Array, of_state: Array, of_pair: Array
) -> Array:
    short = np.empty(len(states))
    for row, state in enumerate(states):
        short[row] = of_pair[state, actions[row], 0] - _held(accounts[row], of_state[state])
    return short


@njit(["f8[:, ::1](f8[:, :], i8[:], i8[:], f8[:, ::1], f8[:, :, ::1])"], boundscheck=True)
def _split(
    accounts: Array, states: Array, actions: Array, of_state: Array, of_pair: Array
) -> Array:
    after = np.ones((len(states), 3))
    for row, state in enumerate(states):
        risk, need, survival = of_pair[state, actions[row]]
        spare = max(_held(accounts[row], of_state[state]) - risk, 0.0)
        after[row, 1] = min(spare, need) / need if need > 0 else 0.0
        after[row, 2] = min(max(spare - need, 0.0), survival) / survival if survival > 0 else 0.0
    return after


class Budget:
    """The arithmetic of accounts. States and actions are int64 indices, and accounts [B, 3]."""

    def __init__(self, game: Game, max_risk: float, plan: Array | None) -> None:
        equations = risk_equations(game)
        self.least = least_risk(game, equations)
        self.opening: Account = (0.0, 0.0, max_risk)
        if plan is None:
            plan = best_plan(game, self.least.of_pair)
        need = np.maximum(plan_risk(game, equations, plan) - self.least.of_state, 0.0)
        table, onward, self._risk = game.table, game.onward(), self.least.of_pair
        need_after, survival = (
            table.expected(onward * need[table.successor]),
            table.expected(onward),
        )
        self._of_state = np.stack([self.least.of_state, need, np.ones(len(need))], axis=1)
        of_pair = np.where(game.known, self._risk, np.inf), need_after, survival
        self._of_pair = np.stack(of_pair, axis=1).reshape(table.state_count, -1, 3)

    def beginning_at(self, starts: Array | None) -> Budget:
        """Return this budget for episodes that begin in these states."""
        budget = copy.copy(self)
        budget._of_state = self._of_state.copy()
        caps = budget._of_state[:, 2]
        caps[:] = 1.0
        if starts is not None:
            # Later in an episode, what the rules remember may make a start state riskier.
            caps[starts] = np.maximum(self.opening[2], self.least.of_state[starts])
        return budget

    def keep(self, earlier: Budget) -> None:
        """Take the figures of the states that an earlier game had, as accounts rest on them."""
        self._of_state[: len(earlier._of_state)] = earlier._of_state
        self._of_pair[: len(earlier._of_pair)] = earlier._of_pair

    def held(self, accounts: Array, states: Array) -> Array:
        return _all_held(accounts, states, self._of_state)

    def shortfalls(self, accounts: Array, states: Array, actions: Array) -> Array:
        """Return by how much each action's risk exceeds what its account holds."""
        return _shortfalls(accounts, states, actions, self._of_state, self._of_pair)

    def split(self, accounts: Array, states: Array, actions: Array) -> Array:
        """Return the accounts after these actions. One that overspends leaves nothing spare."""
        return _split(accounts, states, actions, self._of_state, self._of_pair)

    def ever_allowed(self, game: Game, starts: Array) -> Array:
        """Return the pairs that some run from these states can afford."""
        table, width = game.table, game.table.action_count
        onward = game.onward()
        most = np.full(table.state_count, -np.inf)
        most[starts] = self.opening[2]
        richer = starts
        while len(richer):
            pairs = table.pairs_of(richer)
            pairs = pairs[game.usable[pairs] & (self._risk[pairs] <= most[pairs // width])]
            which, transitions = table.transitions_of(pairs)
            which, transitions = which[onward[transitions]], transitions[onward[transitions]]
            reached = table.successor[transitions]
            states, actions = np.divmod(pairs, width)
            accounts = self.split(np.outer(most[states], [0, 0, 1]), states, actions)[which]
            held = self.held(accounts, reached.astype(np.int64))
            gain = held > most[reached] * (1 + _NOTICED)
            np.maximum.at(most, reached[gain], held[gain])
            richer = np.unique(reached[gain])
        allowed: Array = self._risk <= np.repeat(most, width)
        return allowed
