"""Giving way under any constraints, by a descent that the projector checks.

Each row keeps an action that satisfies all that has been settled so far. For the next constraint,
linear programmes lower that action's violation as far as its slopes lead. The projector is then
asked for a smaller violation still, which finds what slopes cannot: other switches and whole
numbers, or the far side of a flat spot. When it finds none, that violation becomes the constraint's
allowance. So the answer is as good as the projector is, and exact where the projector is exact.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shieldkit.correction.corrector import Corrector
from shieldkit.correction.problem import Problem
from shieldkit.correction.ranks import stand_ins
from shieldkit.correction.ranks.ranking import Ranking, accepted_offers, groups
from shieldkit.deadline import time_is_up
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch
from shieldkit.kernel.violations import violation
from shieldkit.spaces import Actions, BoxActions
from shieldkit.spaces.trees import Array

_DESCENT_STEPS, _PROBES = 40, 48
# Shares of a violation: what counts as no gain, and the least gain that the projector is asked for.
_SETTLED, _WORTH_ASKING = 1e-10, 1e-6
_HUGE = 1e300

#: The violation that each constraint may have, by name and row. Infinity drops the constraint.
Allowances = dict[str, Array]


class Search:
    """The search of one batch. `actions` [B, ...] satisfy `allowances` in the rows `found`."""

    def __init__(self, blueprint: Blueprint, batch: Batch, correctors: Sequence[Corrector]) -> None:
        self._blueprint, self._batch, self._correctors = blueprint, batch, correctors
        self._space = space = blueprint.spaces.actions
        self._constraints = list(blueprint.constraints)
        neutral = np.broadcast_to(space.neutral(), batch.proposal.shape)
        offered = Problem(blueprint, batch, np.arange(len(batch))).safe_actions()
        self._guesses = [
            space.settle(finite_or_neutral(actions, space), None)[0]
            for actions in (batch.proposal, *offered, neutral)
        ]
        self.actions = self._guesses[0].copy()
        self.found = np.zeros(len(batch), bool)
        self.allowances: Allowances = {}

    def require(self, required: Sequence[BoundConstraint]) -> Array:
        """Start afresh, from actions that satisfy these constraints. Return which rows have one."""
        size, names = len(self._batch), {constraint.name for constraint in required}
        self.allowances = {
            c.name: np.full(size, 0.0 if c.name in names else np.inf) for c in self._constraints
        }
        self.found = np.zeros(size, bool)
        for guess in self._guesses:
            rows = self._accepted(np.flatnonzero(~self.found), guess)
            self.actions[rows], self.found[rows] = guess[rows], True
        self.found[self._ask(np.flatnonzero(~self.found), self.actions)] = True
        return self.found

    def best(self, ranking: Ranking) -> tuple[Array, Array]:
        """Return actions [B, ...], and which rows have one."""
        rows = np.flatnonzero(self.require(ranking.required))
        for constraint in ranking.ranked:
            # Each action that is kept meets what is settled so far, so it can stop at any rank.
            if len(rows) and constraint is not ranking.ranked[0] and time_is_up():
                break
            self._settle(constraint, rows)
        for name, tie_break in ranking.tie_breaks.items():
            if len(broken := rows[self.allowances[name][rows] > 0]) and not time_is_up():
                self._constraints.append(tie_break)
                self.allowances[tie_break.name] = np.full(len(self._batch), np.inf)
                self._settle(tie_break, broken)
        # Among the best actions the proposal wins, else the projector's choice.
        kept = self._accepted(rows, self._batch.proposal)
        self.actions[kept] = self._guesses[0][kept]
        self._ask(np.setdiff1d(rows, kept), self.actions)
        for constraint in ranking.ranked if len(rows) else ():
            costs = constraint.form.worst(self._batch, rows, self.actions[rows])
            self.found[rows[np.isnan(costs)]] = False
        return self.actions, self.found

    def _settle(self, constraint: BoundConstraint, rows: Array) -> None:
        """Make the constraint's violation least in these rows, and allow it no more from now on."""
        amounts, rounding = np.zeros((2, len(self._batch)))
        amounts[rows] = np.inf
        self._adopt(constraint, rows, self.actions.copy(), amounts)
        for guess in self._guesses:
            self._adopt(constraint, self._accepted(rows[amounts[rows] > 0], guess), guess, amounts)

        def lowered(rows: Array, allowance: Array) -> Array:
            trials = self.actions.copy()
            rows = self._ask(rows, trials, {constraint.name: allowance})
            return self._adopt(constraint, rows, trials, amounts)

        live, floor = rows[amounts[rows] > 0], np.zeros_like(amounts)
        for probe in range(_PROBES if constraint.graded else 0):
            if not len(live) or time_is_up():
                break
            self._descend(constraint, live, amounts, rounding)
            less = np.minimum(amounts, _HUGE) * (1 - _WORTH_ASKING) - 2 * rounding
            live = live[(amounts[live] > 0) & ((floor[live] == 0) | (less[live] > floor[live]))]
            if not len(live := lowered(live, np.maximum(less, 0.0))):
                break
            middle = (floor + amounts) / 2 if probe else floor
            missed = np.setdiff1d(live, lowered(live[amounts[live] > 0], middle))
            floor[missed] = middle[missed]
        if not constraint.graded:
            lowered(live, floor)
        allowed = amounts * (1 + _SETTLED) + rounding if constraint.graded else np.inf
        self.allowances[constraint.name][rows] = np.where(amounts > 0, allowed, 0.0)[rows]

    def _descend(
        self, constraint: BoundConstraint, live: Array, amounts: Array, rounding: Array
    ) -> None:
        """Follow the slopes, within a reach that shrinks when they mislead."""
        if not isinstance(self._space, BoxActions):
            return
        from shieldkit.correction.ranks.slopes import step  # loads numba

        reach, goals = np.ones(len(amounts)), self.actions.astype(np.float64)
        gains = np.zeros(len(amounts))
        for _ in range(_DESCENT_STEPS):
            live = live[(amounts[live] > 0) & (reach[live] > _SETTLED)]
            if len(live) and time_is_up():
                break
            for rows, problem in self._problems(live, self._batch):
                found = step(problem, constraint, self.actions[rows], reach[rows])
                goals[rows], gains[rows], rounding[rows] = found
            live = live[gains[live] > np.maximum(_SETTLED * amounts, rounding / 4)[live]]
            if not len(live):
                break
            trials, before = self._space.settle(goals, None)[0], amounts.copy()
            inside = self._accepted(live, trials)
            brought_back = self._ask(np.setdiff1d(live, inside), trials, targets=goals)
            self._adopt(constraint, np.union1d(inside, brought_back), trials, amounts)
            as_promised = before[live] - amounts[live] > gains[live] / 4
            reach[live] *= np.where(as_promised, 2.0, 0.25)

    def _adopt(
        self, constraint: BoundConstraint, rows: Array, trials: Array, amounts: Array
    ) -> Array:
        """Take the trials that lower the violation, and return their rows."""
        if len(rows):
            theirs = violation(constraint, self._batch, rows, trials[rows])
            rows, theirs = rows[better := theirs < amounts[rows]], theirs[better]
            self.actions[rows], amounts[rows] = trials[rows], theirs
        return rows

    def _accepted(self, rows: Array, actions: Array) -> Array:
        """Return the rows whose action, of `actions` [B, ...], is within the allowances."""
        parts = self._problems(rows, self._batch)
        return np.concatenate([rows[:0], *(at[p.is_safe(actions[at])] for at, p in parts)])

    def _ask(
        self, rows: Array, into: Array, other: Allowances | None = None, targets: Any = None
    ) -> Array:
        """Write the projector's actions for these rows `into` an array, and return those found."""
        batch, found = self._batch, [rows[:0]]
        if not len(rows) or time_is_up():
            return rows[:0]
        if targets is not None:
            batch = copy.copy(batch)
            batch.proposal, batch.metric = targets, None
        for group, problem in self._problems(rows, batch, other):
            for at, offers in accepted_offers(self._correctors, problem):
                into[group[at]] = offers
                found.append(group[at])
        return np.concatenate(found)

    def _problems(
        self, rows: Array, batch: Batch, other: Allowances | None = None
    ) -> Iterator[tuple[Array, Problem]]:
        """Group the rows by which constraints hold, are loosened and are dropped."""
        if not len(rows):
            return
        allowances = self.allowances | (other or {})
        table = np.array([allowances[c.name] for c in self._constraints]).reshape(-1, len(batch))
        for group, kinds in groups(rows, (np.sign(table) + np.isinf(table))[:, rows].T):
            constraints = tuple(
                stand_ins.loosened(c, allowances[c.name], self.actions.copy())
                if kind == 1
                else (stand_ins.dropped(c) if kind else c)
                for c, kind in zip(self._constraints, kinds, strict=True)
            )
            blueprint = replace(self._blueprint, constraints=constraints)
            yield group, Problem(blueprint, batch, group)


def finite_or_neutral(actions: Array, space: Actions) -> Array:
    """Return a batch of actions in which the neutral one replaces any that is not finite."""
    finite = np.isfinite(actions).all(axis=tuple(range(1, actions.ndim)), keepdims=True)
    kept = np.where(finite, actions, space.neutral())
    return kept if isinstance(space, BoxActions) else kept.astype(space.dtype)
