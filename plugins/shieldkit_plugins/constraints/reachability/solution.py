"""One fixed point, over a table and all that the shield's other constraints ask."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shieldkit import UnsafeSetup
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.budget import Budget
from shieldkit_plugins.constraints.reachability.game import Game
from shieldkit_plugins.constraints.reachability.least_risk import LeastRisk, least_risk
from shieldkit_plugins.constraints.reachability.product import Product
from shieldkit_plugins.constraints.reachability.table import TransitionTable
from shieldkit_plugins.constraints.reachability.values import risk_equations

# Situations that may be added as they are met, beyond a doubling, before all those are dropped.
_SPARE = 2**12


class Task(NamedTuple):
    """What is to be solved, in terms of the user's own table.

    Attributes:
        unsafe: Which transitions are.
        masks: Which pairs each rule without state allows, by name.
        peers: The names of those masks that stand for another `Reachability`, at `max_risk=0`.
        plan: Each state's action by index, for a budget.
    """

    unsafe: Array
    masks: Mapping[str, Array]
    peers: tuple[str, ...]
    max_risk: float
    plan: Array | None


class Solution:
    """A task, solved over the table or its `Product`. Arrays are over that one's states and pairs.

    Attributes:
        costs: Each pair's cost; under a budget, its risk.
        meets: The states from which `max_risk` can be met.
    """

    def __init__(self, task: Task, table: TransitionTable) -> None:
        self.task, self.table = task, table
        unsafe, masks, plan = task.unsafe, task.masks, task.plan
        if isinstance(table, Product):
            unsafe, masks = unsafe[table.source], table.masks()
            plan = None if plan is None else plan[table.origin]
        if task.max_risk and task.peers:
            # A budget may risk a dead end, which the peers will not. So it gets their own verdict.
            sure = Game(table, np.zeros_like(unsafe), masks).sure
            masks = {name: m & sure if name in task.peers else m for name, m in masks.items()}
        self.game = game = Game(table, unsafe, masks)
        self.budget = Budget(game, task.max_risk, plan) if task.max_risk else None
        if self.budget is None:
            self.costs, self.meets = game.costs(), game.winning
        else:
            self.costs = np.where(game.known, self.least.of_pair, np.inf)
            self.meets = self.least.of_state <= task.max_risk

    @cached_property
    def least(self) -> LeastRisk:
        """At `max_risk=0` only messages need it, so it is solved when the first one does."""
        if self.budget is not None:
            return self.budget.least
        return least_risk(self.game, risk_equations(self.game))

    def cap_at(self, starts: Array | None) -> None:
        """Let no episode hold more than the first budget in these states of the user's table."""
        if self.budget is not None:
            if isinstance(self.table, Product) and starts is not None:
                starts = np.flatnonzero(np.isin(self.table.origin, starts))
            self.budget = self.budget.beginning_at(starts)


class Situations:
    """Finds where each environment is in a solved `Product`.

    Verified actions never leave the product. A fallback, shadow mode or an override may, and then
    the fixed point is solved again, with what follows from there.
    """

    def __init__(self, solution: Solution, starts: Array | None) -> None:
        self._first = self._latest = solution
        self._starts = starts

    def locate(self, states: Array, rows: Array) -> tuple[Solution, Array]:
        """Return a solution that has these states, by index, with these memories; and where."""
        solution = self._latest
        if (found := _product(solution).find(states, rows)) is None:
            self._latest = solution = self._widened(solution, states, rows)
            found = _product(solution).find(states, rows)
        assert found is not None
        return solution, found

    def _widened(self, latest: Solution, states: Array, rows: Array) -> Solution:
        first, product = self._first, None
        if (
            first.table.state_count
            < latest.table.state_count
            < 2 * first.table.state_count + _SPARE
        ):
            with suppress(UnsafeSetup):
                product = _product(latest).including(states, rows)
        wider = Solution(first.task, product or _product(first).including(states, rows))
        wider.cap_at(self._starts)
        if wider.budget is not None and first.budget is not None:
            wider.budget.keep(first.budget)
        return wider


def _product(solution: Solution) -> Product:
    assert isinstance(solution.table, Product)
    return solution.table
