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

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.game import Game
from shieldkit_plugins.constraints.reachability.least_risk import least_risk
from shieldkit_plugins.constraints.reachability.values import best_plan, plan_risk, risk_equations

Account = tuple[float, float, float]

#: Nothing is spare: only the actions of least risk are allowed.
SPENT: Account = (1.0, 0.0, 0.0)

# The search for the most that a state can hold ignores gains below this part of its budget.
_NOTICED = 1e-3
_REMEMBERED = 2**16


class _Rows(dict[int, tuple[float, ...]]):
    """The rows of some columns as Python floats, which a single step reads far faster."""

    def __init__(self, *columns: Array) -> None:
        self._columns = columns

    def __missing__(self, index: int) -> tuple[float, ...]:
        if len(self) == _REMEMBERED:
            self.clear()
        row = self[index] = tuple([column.item(index) for column in self._columns])
        return row


class Budget:
    """The arithmetic of accounts. States and pairs are indices, and accounts are [B, 3]."""

    def __init__(self, game: Game, max_risk: float, plan: Array | None) -> None:
        equations = risk_equations(game)
        self.least = least_risk(game, equations)
        self.opening: Account = (0.0, 0.0, max_risk)
        if plan is None:
            plan = best_plan(game, self.least.of_pair)
        self._need: Array = np.maximum(plan_risk(game, equations, plan) - self.least.of_state, 0.0)
        table, onward = game.table, game.onward()
        self._need_after = table.expected(onward * self._need[table.successor])
        self._survival = table.expected(onward)
        self._bound, self._risk = self.least.of_state, self.least.of_pair
        self._cap: Array = np.ones(table.state_count)
        self._of_state = _Rows(self._bound, self._need, self._cap)
        self._of_pair = _Rows(self._risk, self._need_after, self._survival)

    def beginning_at(self, starts: Array | None) -> Budget:
        """Return this budget for episodes that begin in these states."""
        budget = copy.copy(self)
        budget._cap = np.ones(len(self._cap))
        if starts is not None:
            budget._cap[starts] = self.opening[2]
        budget._of_state = _Rows(self._bound, self._need, budget._cap)
        return budget

    def held(self, accounts: Array, states: Array) -> Array:
        floor, share, extra = accounts.T
        held = floor * self._bound[states] + share * self._need[states] + extra
        return np.asarray(np.minimum(held, self._cap[states]))

    def held_one(self, account: Array, state: int) -> float:
        floor, share, extra = account.tolist()[0]
        bound, need, cap = self._of_state[state]
        held: float = floor * bound + share * need + extra
        return held if held < cap else cap

    def split(self, held: Array, pairs: Array) -> Array:
        """Return the accounts after these pairs. One that overspends leaves nothing spare."""
        spare = np.maximum(held - self._risk[pairs], 0.0)
        need, survival = self._need_after[pairs], self._survival[pairs]
        accounts = np.zeros((len(pairs), 3))
        accounts[:, 0] = 1.0
        np.divide(np.minimum(spare, need), need, out=accounts[:, 1], where=need > 0)
        np.divide(np.clip(spare - need, 0, survival), survival, accounts[:, 2], where=survival > 0)
        return accounts

    def split_one(self, held: float, pair: int) -> Account:
        risk, need, survival = self._of_pair[pair]
        spare = held - risk
        if spare <= 0.0:
            return SPENT
        if spare <= need:
            return 1.0, spare / need, 0.0
        return 1.0, float(need > 0), min(spare - need, survival) / survival if survival else 0.0

    def ever_allowed(self, game: Game, starts: Array) -> Array:
        """Return the pairs that some run from these states can afford."""
        table, width = game.table, game.table.action_count
        onward = game.onward()
        most = np.full(table.state_count, -np.inf)
        most[starts] = self.opening[2]
        richer = starts
        while len(richer):
            pairs = (richer[:, None] * width + np.arange(width)).ravel()
            pairs = pairs[game.usable[pairs] & (self._risk[pairs] <= most[pairs // width])]
            which, transitions = table.transitions_of(pairs)
            which, transitions = which[onward[transitions]], transitions[onward[transitions]]
            reached = table.successor[transitions]
            accounts = self.split(most[pairs // width], pairs)[which]
            held = self.held(accounts, reached)
            gain = held > most[reached] * (1 + _NOTICED)
            np.maximum.at(most, reached[gain], held[gain])
            richer = np.unique(reached[gain])
        allowed: Array = self._risk <= np.repeat(most, width)
        return allowed
