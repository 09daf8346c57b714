"""The constraint that looks ahead through a transition table."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Constraint, Context, Outcome, UnsafeSetup
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability import environments
from shieldkit_plugins.constraints.reachability.budget import SPENT, Account, Budget
from shieldkit_plugins.constraints.reachability.danger import Danger
from shieldkit_plugins.constraints.reachability.game import Game
from shieldkit_plugins.constraints.reachability.least_risk import LeastRisk, least_risk
from shieldkit_plugins.constraints.reachability.outcomes import OutcomeMonitor
from shieldkit_plugins.constraints.reachability.rules import static_masks
from shieldkit_plugins.constraints.reachability.starts import (
    plan_indices,
    require_safe_start,
    shortfall,
    start_indices,
)
from shieldkit_plugins.constraints.reachability.table import TransitionTable
from shieldkit_plugins.constraints.reachability.values import risk_equations


class Reachability(Constraint, ReadOnly):
    """Keeps clear of unsafe transitions, and of every state from which they cannot be avoided.

    At `max_risk=0` it allows exactly the actions after which safety is certain for ever. Above 0,
    no policy can make an episode unsafe with a greater probability than that. The shield's static
    rules are taken into account, and an outcome that the table calls impossible is reported.

    Args:
        env: An environment or vector environment with a table `P`, which is copied; or a table of
            your own, as a `TransitionTable` or in the form of `P`.
        unsafe: `unsafe(state, action, next_state, reward) -> bool`.
        max_risk: The most probability, from 0 up to but not including 1, that an episode may have
            of containing an unsafe transition.
        starts: The states in which episodes begin. The default is what the environment says.
        plan: The policy for which the budget is saved up: each state's action, or a function of
            the state. It is never blocked if its own risk is within `max_risk`, and safety does
            not depend on it. The default seeks the table's rewards.
        batched: `unsafe` takes arrays and returns an array.
        name: The constraint's name in decisions and logs.

    Raises:
        UnsafeSetup: `unsafe` matches nothing that can happen, or a start cannot meet `max_risk`.
    """

    looks_ahead = True
    learns = False

    def __init__(
        self,
        env: Any,
        unsafe: Callable[[Any, Any, Any, Any], Any],
        max_risk: float = 0.0,
        *,
        starts: ArrayLike | None = None,
        plan: ArrayLike | Callable[[int], int] | None = None,
        batched: bool = False,
        name: str = "reachability",
    ) -> None:
        self.name = name
        check = OptionChecks("constraint", name)
        check.function("unsafe", unsafe, "(state, action, next_state, reward)")
        self._danger = Danger(unsafe, check.flag("batched", batched))
        wanted = "a probability, 0 or more and below 1"
        self.max_risk = check.number("max_risk", max_risk, wanted, lambda x: 0 <= x < 1)
        self.graded = self.max_risk > 0
        self.static = not self.graded
        with self._named():
            self._plan = plan if plan is None or callable(plan) else copy.copy(plan)
            self._copied = isinstance(env, gym.Env | gym.vector.VectorEnv)
            self._reader = environments.Reader()
            table = _read(env, self._reader)
            self._declared = starts is not None
            if starts is None and self._copied:
                starts = environments.own_starts(env)
            self._solve(Game(table, self._danger.label(table), {}))
            self._begin_at(starts)

    @property
    def table(self) -> TransitionTable:
        return self._game.table

    @property
    def safe_states(self) -> Array:
        """The states from which safety is certain for ever."""
        return np.flatnonzero(self._game.winning) + self.table.first_state

    def bind(self, context: Context) -> Reachability:
        bound = copy.copy(self)
        with self._named():
            spaces: Any = context.observations.space, context.actions.space
            table = self.table.within(*spaces)
            starts = None if self._starts is None else self._starts + self.table.first_state
            if context.env is not None:
                self._require_same(table, context.env)
                own = None if self._declared else environments.own_starts(context.env)
                starts = starts if own is None else own
            rules = static_masks(context, table)
            if rules or self._game.rules or table is not self.table:
                bound._solve(Game(table, self._game.unsafe, rules))
            elif np.array_equal(start_indices(table, starts), self._starts):  # type: ignore[arg-type]
                return bound
            bound._begin_at(starts)
        return bound

    def initial_state(self) -> Account | None:
        return None if self._budget is None else self._budget.opening

    def cost(self, observations: Any, actions: Array) -> Array:
        if self._budget is None:
            costs: Array = self._costs.take(self.table.pair(observations, actions))
            return costs
        return self._budget.shortfalls(self.state, *self._indices(observations, actions))

    def lasting_cost(self, observations: Any, actions: Array) -> Array:
        """Where no action is sure, the lowest cost holds out longest."""
        return self.cost(observations, actions)

    def cost_all(self, observations: Any) -> Array:
        states = observations - self._first_state
        costs: Array = self._game.by_state(self._costs).take(states, axis=0)
        return (
            costs
            if self._budget is None
            else costs - self._budget.held(self.state, states)[:, None]
        )

    def commit(self, observations: Any, actions: Array) -> Array | None:
        if self._budget is None:
            return None
        if observations.dtype.kind == "f":
            # A fallback acts even where the observation is NaN, at a risk that nobody knows.
            blind = np.isnan(observations)
            self.state[blind] = 0.0
            observations = np.where(blind, self._first_state, observations).astype(np.int64)
        pairs = self._indices(observations, actions)
        return self._budget.split(self._budget.shortfalls(self.state, *pairs), *pairs)

    def observe(self, outcome: Outcome) -> Array | None:
        fields = outcome.observation, outcome.action, outcome.next_observation, outcome.reward
        going_on = np.empty(len(outcome.done), bool)
        for row, seen in enumerate(
            zip(*[f.tolist() for f in (*fields, outcome.done)], strict=True)
        ):
            going_on[row], error = self._monitor.judge(*seen)
            if error:
                outcome.report(error, row)
        if self._budget is None or going_on.all():
            return None
        return np.where(going_on[:, None], self.state, SPENT)

    def explain(self, observation: Any, action: Any) -> str | None:
        pair = self.table.pair(observation, action)
        if self._game.sure[pair]:
            return None
        threat = self._game.threat(pair)
        if self._budget is None or not self._game.known[pair]:
            return threat
        held = self._budget.held(self.state, np.array([observation - self._first_state])).item()
        return (
            f"its risk is {self._costs[pair]:.3g} under the safest play, and the episode has "
            f"{held:.3g} left; {threat}"
        )

    def findings(self) -> list[str]:
        game, budget = self._game, self._budget
        starts = np.flatnonzero(self._meets) if self._starts is None else self._starts
        allowed = game.sure if budget is None else budget.ever_allowed(game, starts)
        warning = game.lost_rewards(allowed, starts)
        return [] if warning is None else [f"at max_risk={self.max_risk:g}, {warning}"]

    def unsafe_start(self, observation: Any) -> str | None:
        state = observation - self._first_state
        if self._meets[state]:
            return None
        return shortfall(self._game, state, self.max_risk, self._least_risk())

    def _solve(self, game: Game) -> None:
        table = game.table
        self._game = game
        self._first_state, self._first_action = table.first_state, table.first_action
        self._monitor = OutcomeMonitor(game, self._danger)
        self._budget: Budget | None = None
        self._least: LeastRisk | None = None
        if self.max_risk:
            self._budget = Budget(game, self.max_risk, plan_indices(table, self._plan))
            self._least = self._budget.least
            self._costs = np.where(game.known, self._least.of_pair, np.inf)
            self._meets = self._least.of_state <= self.max_risk
        else:
            self._costs, self._meets = game.costs(), game.winning

    def _least_risk(self) -> LeastRisk:
        """At `max_risk=0` only messages need it, so it is solved when the first one does."""
        if self._least is None:
            self._least = least_risk(self._game, risk_equations(self._game))
        return self._least

    def _begin_at(self, starts: ArrayLike | None) -> None:
        self._starts = start_indices(self.table, starts)
        require_safe_start(self._game, self._starts, self._meets, self.max_risk, self._least_risk)
        if self._budget is not None:
            self._budget = self._budget.beginning_at(self._starts)

    def _indices(self, states: Array, actions: Array) -> tuple[Array, Array]:
        if self._first_state or self._first_action:
            return states - self._first_state, actions - self._first_action
        return states, actions

    def _require_same(self, table: TransitionTable, env: Any) -> None:
        """A copy must match the environment's own table. A user's table may well correct it."""
        if not self._copied:
            self._reader.require_alike(env)
            return
        own = self._reader.table(env)
        if own is None:
            return
        environments.require_untranslated(env)
        if difference := table.difference(own):
            raise UnsafeSetup(
                f"wrong model: this environment's table and the one that was copied differ "
                f"{difference}; build a Reachability from this environment"
            )

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise type(error)(f"constraint {self.name!r}: {error}") from error.__cause__


def _read(source: Any, reader: environments.Reader) -> TransitionTable:
    if isinstance(source, TransitionTable):
        return source
    if isinstance(source, Mapping | Sequence) and not isinstance(source, str):
        return TransitionTable.from_nested(source)
    if not isinstance(source, gym.Env | gym.vector.VectorEnv):
        raise ConfigError(f"it needs an environment or a table; received {show(source)}")
    table = reader.table(source)
    if table is None:
        raise ConfigError(
            f"{source.unwrapped} has no transition table `P`; give a TransitionTable in its place, "
            "or use BackupRollout with a dynamics function"
        )
    environments.require_untranslated(source)
    return table
