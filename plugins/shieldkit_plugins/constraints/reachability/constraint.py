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
from shieldkit.export.offers import Offer
from shieldkit.foresight import Other
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability import environments, rules
from shieldkit_plugins.constraints.reachability.budget import SPENT
from shieldkit_plugins.constraints.reachability.danger import Danger
from shieldkit_plugins.constraints.reachability.exporting import offer_of
from shieldkit_plugins.constraints.reachability.memory import Memory
from shieldkit_plugins.constraints.reachability.outcomes import OutcomeMonitor
from shieldkit_plugins.constraints.reachability.product import Product
from shieldkit_plugins.constraints.reachability.solution import Situations, Solution, Task
from shieldkit_plugins.constraints.reachability.starts import (
    plan_indices,
    require_safe_start,
    shortfall,
    start_indices,
)
from shieldkit_plugins.constraints.reachability.table import TransitionTable

_ACCOUNT = len(SPENT)  # under a budget, the state starts with its account


class Reachability(Constraint, ReadOnly):
    """Keeps clear of unsafe transitions, and of every state from which they cannot be avoided.

    At `max_risk=0` it allows exactly the actions after which safety is certain for ever. Above 0,
    no policy can make an episode unsafe with a greater probability than that, however long it is.

    At `max_risk=0` an allowed action costs 0. A blocked one costs 1/k plus its probability of harm
    on this step, where bad luck can force harm in k steps. Above 0, the cost is the action's risk
    less the budget that is left. So `fallback="least_unsafe"` holds out longest, or risks least.

    Args:
        env: An environment or vector environment with a table `P`, which is copied; or a table of
            your own, as a `TransitionTable` or in the form of `P`. Your own table is used as it is,
            even where the shield's environment has a `P`.
        unsafe: `unsafe(state, action, next_state, reward) -> bool`, asked once of each transition.
            CliffWalking never shows a cliff cell, so test `reward == -100` there.
        max_risk: The most probability, from 0 up to but not including 1, that an episode may have
            of containing an unsafe transition.
        starts: The states in which episodes begin. The default is what the environment's
            `initial_state_distrib` says. If they are unknown, a start that cannot meet `max_risk`
            raises `NoSafeAction` at its first step.
        plan: The policy for which the budget is saved up: each state's action, or a function of
            the state. It is never blocked if its own risk is within `max_risk`, and safety does
            not depend on it. The default seeks the table's rewards, at a discount of 0.99.
        batched: `unsafe` takes arrays and returns an array, which is quicker for large tables.
        name: The constraint's name in decisions and logs.

    Raises:
        UnsafeSetup: `unsafe` matches nothing that can happen, a start cannot meet `max_risk`, the
            shield's environment has another `P` or a wrapper that changes its meaning, or the
            shield has a hard constraint that cannot be planned around.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import Reachability
        >>> def in_hole(state, action, next_state, reward):
        ...     return next_state in (5, 7, 11, 12)
        >>> lake = gym.make("FrozenLake-v1")
        >>> env = sk.wrap(lake, [Reachability(lake, in_hole, max_risk=0.2)])
        >>> _ = env.reset(seed=0)
        >>> env.shield.filter(1, 1, commit=False).details["reachability"]
        'its risk is 0.333 under the safest play, and the episode has 0.2 left; ...'
        >>> Reachability(lake, in_hole).findings()
        ['at max_risk=0, the shield makes reward 1 at state 15 unreachable (1 of 1 rewards)']
    """

    looks_ahead = composes = True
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
        with self._named():
            self._plan = plan if plan is None or callable(plan) else copy.copy(plan)
            self._copied = isinstance(env, gym.Env | gym.vector.VectorEnv)
            self._reader = environments.Reader()
            table = _read(env, self._reader)
            self._declared = starts is not None
            if starts is None and self._copied:
                starts = environments.own_starts(env)
            self._unsafe = self._danger.label(table)
            self._solve(table, {}, (), ())
            self._begin_at(starts)

    @property
    def static(self) -> bool:  # type: ignore[override]
        return not self.max_risk and self._memory is None

    @property
    def table(self) -> TransitionTable:
        """The table that it was given, or that it read from the environment."""
        return self._table

    @property
    def safe_states(self) -> Array:
        """The states from which safety is certain for ever, in an episode that starts there."""
        solution = self._solution
        return np.flatnonzero(solution.game.winning[solution.table.openings]) + self._first_state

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
            masks, remembering = rules.read(context, self, table)
            peers = self._peers(context, table, bool(remembering))
            composed = masks or peers or remembering or self._solution.game.rules
            if composed or table is not self.table:
                bound._solve(table, masks | peers, tuple(peers), remembering)
            elif np.array_equal(start_indices(table, starts), self._starts):  # type: ignore[arg-type]
                return bound
            bound._begin_at(starts)
        return bound

    def initial_state(self) -> ArrayLike | None:
        if self._solution.budget is not None:
            return self._solution.budget.opening
        return None if self._memory is None else ()

    def borrows(self) -> Mapping[str, int]:
        return {} if self._memory is None else self._memory.borrowed

    def basis(self) -> Any:
        """An account holds shares of each state's risks, which differ in another game."""
        if self._solution.budget is None:
            return None
        table, game = self._solution.table, self._solution.game
        return table.offsets, table.successor, table.probability, table.reward, game.usable

    def cost(self, observations: Any, actions: Array) -> Array:
        solution, states = self._locate(observations)
        actions = actions - self._first_action if self._first_action else actions
        if solution.budget is None:
            costs: Array = solution.costs.take(states * self._table.action_count + actions)
            return costs
        return solution.budget.shortfalls(self._accounts(), states, actions)

    def lasting_cost(self, observations: Any, actions: Array) -> Array:
        """Where no action is sure, the lowest cost holds out longest."""
        return self.cost(observations, actions)

    def cost_all(self, observations: Any) -> Array:
        solution, states = self._locate(observations)
        costs: Array = solution.game.by_state(solution.costs).take(states, axis=0)
        if solution.budget is not None:
            costs -= solution.budget.held(self._accounts(), states)[:, None]
        return costs

    def commit(self, observations: Any, actions: Array) -> Array | None:
        if not self.max_risk:
            return None
        accounts = self._accounts()
        if observations.dtype.kind == "f":
            # A fallback acts even where the observation is NaN, at a risk that nobody knows.
            blind = np.isnan(observations)
            accounts[blind] = 0.0
            observations = np.where(blind, self._first_state, observations).astype(np.int64)
        solution, states = self._locate(observations)
        actions = actions - self._first_action if self._first_action else actions
        budget = solution.budget
        assert budget is not None
        accounts = budget.split(accounts, states, actions)
        return accounts if self._memory is None else np.hstack([accounts, self._remembered()])

    def observe(self, outcome: Outcome) -> Array | None:
        fields = outcome.observation, outcome.action, outcome.next_observation, outcome.reward
        going_on = np.empty(len(outcome.done), bool)
        for row, seen in enumerate(
            zip(*[f.tolist() for f in (*fields, outcome.done)], strict=True)
        ):
            going_on[row], error = self._monitor.judge(*seen)
            if error:
                outcome.report(error, row)
        if not self.max_risk or going_on.all():
            return None
        self._accounts()[~going_on] = SPENT
        return self.state

    def exported(self) -> Offer:
        return offer_of(self._solution, self._table)

    def explain(self, observation: Any, action: Any) -> str | None:
        solution, states = self._locate(np.array([observation]))
        game, choice = solution.game, action - self._first_action
        pair = states.item() * game.table.action_count + choice
        if game.sure[pair]:
            return None
        threat = game.threat(pair)
        if self._memory is not None and game.sure[self._table.pair(observation, action)]:
            threat += f"; without {self._memory.names} there would be a way out"
        if solution.budget is None or not game.known[pair]:
            return threat
        held = solution.budget.held(self._accounts(), states).item()
        return (
            f"its risk is {solution.costs[pair]:.3g} under the safest play, and the episode has "
            f"{held:.3g} left; {threat}"
        )

    def findings(self) -> list[str]:
        """Name the positive rewards, or best-paid endings, that the shield puts out of reach."""
        solution = self._solution
        game, budget, openings = solution.game, solution.budget, solution.table.openings
        starts = openings[solution.meets[openings] if self._starts is None else self._starts]
        allowed = game.sure if budget is None else budget.ever_allowed(game, starts)
        warning = game.lost_rewards(allowed, starts)
        return [] if warning is None else [f"at max_risk={self.max_risk:g}, {warning}"]

    def unsafe_start(self, observation: Any) -> str | None:
        state = self._solution.table.openings.item(observation - self._first_state)
        return None if self._solution.meets[state] else shortfall(self._solution, state)

    def _solve(
        self,
        table: TransitionTable,
        masks: Mapping[str, Array],
        peers: tuple[str, ...],
        remembering: Sequence[Other],
    ) -> None:
        self._table, self._memory = table, Memory(remembering) if remembering else None
        self._first_state, self._first_action = table.first_state, table.first_action
        self._monitor = OutcomeMonitor(table, self._unsafe, self._danger)
        plan = plan_indices(table, self._plan) if self.max_risk else None
        task = Task(self._unsafe, masks, peers, self.max_risk, plan)
        whole = table if self._memory is None else Product(table, self._memory, masks)
        self._solution = Solution(task, whole)

    def _begin_at(self, starts: ArrayLike | None) -> None:
        self._starts = start_indices(self.table, starts)
        self._solution = copy.copy(self._solution)
        require_safe_start(self._solution, self._starts)
        self._solution.cap_at(self._starts)
        self._situations = Situations(self._solution, self._starts)

    def _locate(self, observations: Array) -> tuple[Solution, Array]:
        """Return the solution to read, and each row's state in it, by index."""
        states = observations - self._first_state if self._first_state else observations
        if self._memory is None:
            return self._solution, states
        return self._situations.locate(states, self._remembered())

    def _accounts(self) -> Array:
        return self.state if self._memory is None else self.state[:, :_ACCOUNT]

    def _remembered(self) -> Array:
        return self.state[:, _ACCOUNT if self.max_risk else 0 :]

    def _peers(self, context: Context, table: TransitionTable, remembers: bool) -> dict[str, Array]:
        """Return for each other `Reachability` at `max_risk=0` the pairs with no harm at once.

        One with a budget plans around this one, and so does a rollout.
        """
        masks = {}
        for other in rules.looking_ahead(context, self):
            why = None
            if other.rolls_out:
                if self.max_risk or remembers:
                    why = (
                        "its rollouts can obey only a Reachability that has no risk budget, and no "
                        "rule with state beside it. Name its bad outcomes in `unsafe` instead"
                    )
            elif not isinstance(other, Reachability):
                why = (
                    "it looks ahead in a way of its own. Name its bad outcomes in `unsafe` instead"
                )
            elif other.max_risk and self.max_risk:
                why = (
                    "both have a budget of risk, and each may forbid what the other has saved up "
                    "for. Name both dangers in one `unsafe`, or give one of them max_risk=0"
                )
            elif not other.max_risk:
                theirs = other.table.within(table.states, table.actions)
                if (place := table.disagreement(theirs)) is None:
                    harmful = np.bincount(theirs.owners(), other._unsafe, len(theirs.offsets) - 1)
                    masks[other.name] = harmful == 0
                else:
                    why = f"the two tables differ on what may follow {place}. Give both the same"
            if why:
                rules.refuse(context, self, other.name, why)
        return masks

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
