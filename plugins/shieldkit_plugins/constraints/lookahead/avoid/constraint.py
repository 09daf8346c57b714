"""The user names the harm, and this finds the way out."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Context, Linearization, Projector, Step
from shieldkit.config.hookspecs import resolved
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit.tracing.upkeep import Stop, Untraceable
from shieldkit_plugins.constraints.lookahead.avoid import learning, storage
from shieldkit_plugins.constraints.lookahead.avoid.outlook import PUNCTUAL, Outlook, outlook_of
from shieldkit_plugins.constraints.lookahead.avoid.plans import (
    STAGES,
    Planned,
    Policy,
    plan_size,
    policy_alone,
)
from shieldkit_plugins.constraints.lookahead.avoid.practice import LONGEST, Practice
from shieldkit_plugins.constraints.lookahead.avoid.rough import within_errors
from shieldkit_plugins.constraints.lookahead.avoid.search import Effort, Search
from shieldkit_plugins.constraints.lookahead.avoid.starts import start_states
from shieldkit_plugins.constraints.lookahead.options import whole_steps
from shieldkit_plugins.constraints.lookahead.outside_inputs import effect_of_actions
from shieldkit_plugins.constraints.lookahead.recovering import MAX_HORIZON, Recovering
from shieldkit_plugins.constraints.lookahead.retreat import Retreat
from shieldkit_plugins.constraints.lookahead.rules import Rules

if TYPE_CHECKING:
    from shieldkit.graphs import Graph

#: The most elements of an observation that the policy reads.
_MOST_READ = 64
# A round of the search takes about this many operations, if that is 4 rollouts or more.
_OPERATIONS_IN_A_ROUND = 300_000
_MOST_STRESSED = 3  # plans of one row and round that are rolled out against the errors
#: For an export, the policy alone must save this share of the states that learning set out from.
_SAVED_ALONE = 0.9


class Avoid(Recovering):
    """Allows an action if a way to stay clear of the harm remains after it, and finds that way.

    You give a model and the harm, and write no backup controller. When the shield is built, it
    learns a linear policy in the model, and tests how far ahead it must look. That takes some
    seconds, once for all the shields that share this object. In each decision it searches for a
    *plan*: up to three held actions, and then that policy. A rollout verifies every action.

    A corrected `Box` action is the nearest one under the plan that came closest to saving the
    proposal. With mixed actions or model errors, it lies between the proposal and the plan's own
    action. The policy reads the first 64 elements of the observation that actions can move.

    Args:
        step: `step(observations, actions)` predicts a batch of next observations. It may also be a
            fitted `DVAE`, or a `Dynamics`.
        cost: `cost(observations)` gives [B] or [B, k], where `<= 0` is safe.
        horizon: How many steps a way out may take. By default it finds out how many are needed.
            One that you give is kept, even if it is too short for the plant to stop.
        starts: Where learning sets out: a batch of observations, or an environment that it may
            reset. By default it resets a pickled copy of the shield's environment. If the copy
            cannot be made, or tries to use a socket, start a program or write a file, it samples
            the observation space instead. It cannot see what a compiled driver does, so give
            `starts` if your environment reaches a real plant through one.
        recovery: A file from `save`, whose policy it takes in place of learning one. The policy is
            tested again, so a file that is out of date may block more, but is not unsafe.
        delay: As for `BackupRollout`, and so are `disturbance`, `noise`, `max_disturbance`,
            `margin`, `tolerance`, `rounding`, `labels`, `name`, `static` and `trace`.

    Attributes:
        guarantee: A sentence that says what it can promise. Read it on `shield.constraints[i]`.

    Examples:
        A cart is at 17 with a speed of 2, and the track ends at 20.5. It must not speed up.

        >>> import numpy as np
        >>> import shieldkit as sk
        >>> from gymnasium import spaces
        >>> from shieldkit_plugins import Avoid
        >>> def step(seen, pushes):
        ...     speed = seen[:, 1] + pushes
        ...     return np.column_stack([seen[:, 0] + speed, speed])
        >>> track = Avoid(step, lambda seen: abs(seen[:, 0]) - 20.5, starts=[[0, 0], [5, 0]])
        >>> shield = sk.Shield(spaces.Box(-50, 50, (2,)), spaces.Discrete(3, start=-1), [track])
        >>> shield.mask([17, 2]).tolist()
        [True, True, False]
    """

    _rescuer = "the best way out that was found"
    exported = Recovering.exported
    guarantee: str

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        *,
        horizon: int | None = None,
        delay: int = 0,
        disturbance: ArrayLike = 0.0,
        noise: ArrayLike = 0.0,
        max_disturbance: ArrayLike | None = None,
        starts: Any = None,
        recovery: str | os.PathLike[str] | None = None,
        margin: ArrayLike | None = None,
        tolerance: ArrayLike | None = None,
        rounding: float | None = None,
        labels: Sequence[str] | None = None,
        name: str = "avoid",
        static: bool = False,
        trace: bool = True,
    ) -> None:
        if horizon is not None:
            horizon = whole_steps(
                OptionChecks("constraint", name), "horizon", horizon, 1, MAX_HORIZON
            )
        self.horizon = self._asked_horizon = horizon
        self._given_starts = starts
        self._saved = None if recovery is None else storage.load(recovery)
        # Shields that share this object, and updates of one, need not learn the same thing again.
        self._lessons: dict[tuple[str, ...], storage.Lesson] = {}
        self._outlooks: dict[tuple[Any, ...], Outlook] = {}
        errors = delay, disturbance, noise, max_disturbance
        super().__init__(
            step, cost, margin, tolerance, rounding, labels, name, static, trace, *errors
        )

    @staticmethod
    def in_simulator(env: Any, harm: Callable[[Step], Any], **options: Any) -> Avoid:
        """Return an `Avoid` whose model is a private copy of the environment.

        `harm` is given each simulated `sk.Step`. The reference on simulators has the options.
        """
        # By name, since the subclass imports this module.
        kind = resolved("shieldkit_plugins.constraints.lookahead.simulator.constraint:InSimulator")
        made: Avoid = kind(env, harm, **options)
        return made

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to `path`, for `recovery=`. Call it on `shield.constraints[i]`."""
        if not hasattr(self, "_lesson"):
            raise ConfigError(
                f"constraint {self.name!r} learns when a shield is built; save the one in "
                "`shield.constraints`"
            )
        storage.save(path, self._lesson)

    def initial_state(self) -> Array:
        """Return the recent actions, and then the certificate: a plan and an action it saves."""
        space = self._model.executable
        return np.concatenate([self._kept, policy_alone(space), np.full(space.size, np.nan)])

    def certificate(self, observations: Any, proposals: Array) -> Array:
        states, lent = self._states(observations, len(proposals)), self._lent(len(proposals))
        guide, trial = self._guide(), partial(self._trial, states, lent)
        with np.errstate(all="ignore"):
            targets = self._flat(proposals).copy()
            if self._rules:
                targets = guide.allowed(guide.course.begin(states, lent, False), targets)
            plans, passed, lost = self._search(trial, states, lent[:, self._plan], targets)
            if len(lost) and self._rollouts().smooth:  # `least_unsafe` will weigh the whole rollout
                whole = partial(trial, hasty=False)
                plans[lost] = self._search.least_harmful(whole, states, lost, plans[lost])
            if len(rows := np.flatnonzero(~passed)):
                lent[:, self._plan] = plans
                safe = self._own(guide.course.begin(states[rows], lent[rows], False))
                if self._retreats:
                    safe = self._search.nearest(trial, rows, plans[rows], safe, targets[rows])
                targets[rows] = safe
        return np.concatenate([plans, targets], axis=1)

    def safe_action(self, observations: Any) -> Any:
        suggested = self.state[:, self._suggested]
        if np.isnan(suggested).any():
            return super().safe_action(observations)
        return self._as_given(suggested)

    def commit(self, observations: Any, actions: Array) -> Array:
        state = super().commit(observations, actions)
        ends = slice(self._plan.stop - STAGES, self._plan.stop)
        state[:, ends], state[:, self._suggested] = np.maximum(state[:, ends] - 1, 0.0), np.nan
        return state

    def graph(self) -> Graph | None:
        return None if self._retreats else super().graph()

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        if self._retreats:
            # With no way out, the search has offered its least harmful action. Slopes under that
            # one plan would add little, for many rollouts each.
            states = self._states(observations, len(actions))
            starts = self._rollouts().course.begin(states, self._lent(len(states)), False)
            with np.errstate(all="ignore"):
                lost = (self._estimated(starts, self._own(starts))[0] > 0).any(axis=1).all()
            if lost:
                costs = self.cost(observations, actions)
                return Linearization(costs, np.zeros((*costs.shape, self._model.executable.size)))
        return super().linearize(observations, actions)

    def projector(self) -> Projector | None:
        return Retreat(self.name) if self._retreats else None

    def _fit(self, context: Context) -> None:
        super()._fit(context)
        space = self._model.executable
        # An exact projection onto bounds that are only estimates is not worth its many rollouts.
        rough = self._known is not None or bool(np.any(self.disturbance) or np.any(self.noise))
        self._retreats = isinstance(context.actions, BoxActions) and (
            context.actions.mixed or rough
        )
        if self._dynamics.action_range is not None:
            space.keep_to(*np.reshape(self._dynamics.action_range, (2, space.size)))
        self._plan = slice(len(self._kept), len(self._kept) + plan_size(space))
        self._suggested = slice(self._plan.stop, self._plan.stop + space.size)
        vars(self)["certificate_size"] = self._suggested.stop - self._plan.start
        spaces = context.observations.space, context.actions.space
        self._setting = *map(repr, spaces), *(other.name for other in context.others)
        self._starts = self._start_states(context)
        self._follow(Planned(space, np.zeros(0, np.int64), np.zeros((space.size, 1))), 1)

    def _for_export(self) -> tuple[Graph, Graph | None, tuple[int, ...]]:
        """C does not search, so its plan stays empty, and the policy is a plain backup."""
        costs, own, parameters = super()._for_export()
        assert own is not None
        starts, lent = np.ascontiguousarray(self._lesson.starts), self._fresh_lent()
        actions = own.costs(starts, lent, self._model.executable.neutral[None])
        saved = (costs.costs(starts, lent, actions) <= 0).all(axis=1).mean()
        if not self._recovery.dwell:
            why = "its learned policy holds no set for ever"
        elif saved < _SAVED_ALONE:
            why = f"its learned policy saves only {saved:.0%} of its `starts`"
        else:
            return costs, own, parameters
        why += ", and C cannot search for plans; write a backup for BackupRollout"
        raise Untraceable({"recovery": Stop(why)})

    def _start_states(self, context: Context) -> Array:
        if (lesson := self._saved or getattr(self, "_lesson", None)) is not None:
            storage.require_fit(lesson, self._model)
            return lesson.starts[:, : self._model.size - self._model.memory]
        given = self._dynamics.starts if self._given_starts is None else self._given_starts
        return start_states(given, context, self._model.layout, self._model.label)

    def _prepare(self) -> None:
        with np.errstate(all="ignore"):
            policy, outlook = self._learned()
            if self._known and self._asked_horizon is None:
                passing, free = partial(self._passing, policy), not self._rules.borrowed
                outlook = within_errors(
                    self._model, self._known, self._starts, outlook, passing, free
                )
        space = self._model.executable
        self._adopt(policy, outlook)
        guarantee = outlook.guarantee
        if self._known and outlook.holding is not None:
            guarantee += "; those states lie near the model's log, and the known region may grow"
        vars(self).update(horizon=outlook.horizon, guarantee=guarantee)
        super()._prepare()
        self._search = Search(space, outlook.longest, outlook.holding is None, self._effort())
        if self._compiled.built is not None:  # this writes the search's tapes
            start = self._rollouts().course.begin(self._starts[:1], self._fresh_lent(), True)
            self._guide().judged(start, self._guide().allowed(start, space.neutral[None]), True)

    def _adopt(self, policy: Policy, outlook: Outlook) -> None:
        space, latest = self._model.executable, PUNCTUAL * (outlook.horizon + self.delay)
        used = np.append(policy.gains[:, :-1].any(axis=0), True)
        columns, gains = policy.columns[used[:-1]], policy.gains[:, used]
        sure = outlook.sure + self.delay
        recovery = Planned(space, columns, gains, outlook.holding, latest, sure, outlook.pace_limit)
        self._follow(recovery, outlook.horizon)

    def _passing(self, policy: Policy, outlook: Outlook, states: Array) -> float:
        """Return the share of these states from which the policy alone is a way out with room."""
        self._adopt(policy, outlook)
        lent = self._fresh_lent().repeat(len(states), axis=0)
        starts = self._rollouts().course.begin(states, lent, True)
        return float((self._estimated(starts, self._own(starts))[0] <= 0).all(axis=1).mean())

    def _effort(self) -> Effort:
        if (weight := getattr(self._guide(), "weight", None)) is None:
            return Effort()
        count = int(np.clip(_OPERATIONS_IN_A_ROUND // (weight * self._steps), 4, Effort().varied))
        return Effort(varied=count)

    def _learned(self) -> tuple[Policy, Outlook]:
        """Learn a policy unless one is known, and test what it can promise."""
        model, known = self._model, self._saved or self._lessons.get(self._setting)
        starts = self._starts if known is None else known.starts[:, : model.size - model.memory]
        if not len(starts := starts[(model.costs(starts) <= 0).all(axis=1)]):
            raise ConfigError(
                f"{model.label} knows no safe state to learn from, where every cost is at or below "
                "0; give some observations as starts="
            )
        columns = self._moved_by_actions(starts) if known is None else known.policy.columns
        practice, first = self._practice(starts, columns)
        policy = Policy(columns, learning.fit(practice, first)) if known is None else known.policy
        self._lesson = self._lessons[self._setting] = storage.Lesson(policy, model.blank(starts))
        # A fitted model never changes, and testing one with a network takes many seconds.
        tested = self._outlooks if self._known and not self._others else {}
        if (key := (*self._setting, self._errors.disturbance.tobytes())) not in tested:
            tested[key] = outlook_of(practice, first, policy.gains, self._asked_horizon)
        return policy, tested[key]

    def _practice(self, starts: Array, columns: Array) -> tuple[Practice, Array]:
        """Return a way to try policies out, and these starts as the states of its course."""
        rules = Rules(self._others, self._model.layout, LONGEST)

        def runner(recovery: Planned) -> Any:
            return self._guide(self._rollouts_of(recovery, rules, LONGEST, self._errors.any))

        practice = Practice(runner, self._model.executable, columns, self._errors)
        stored = np.append(self._kept, np.zeros(practice.course.recovery.plan_size))
        lent = self._with_parameters(np.append(stored, rules.fresh)[None]).repeat(len(starts), 0)
        first = practice.course.begin(starts, lent, True)
        if self._known:
            first[:, practice.course.knowledge] = self._known.for_practice()
        return practice, first

    def _moved_by_actions(self, starts: Array) -> Array:
        """Return the elements that depend on the actions, which are those that the policy reads."""
        return np.flatnonzero(effect_of_actions(self._model, starts))[:_MOST_READ]

    def _trial(
        self,
        states: Array,
        lent: Array,
        rows: Array,
        plans: Array,
        firsts: Array | None,
        room: bool,
        hasty: bool = True,
    ) -> Array:
        """Score plans by the rollouts that verify them. If `hasty`, those end at the first harm."""
        guide, count = self._guide(), plans.shape[1]
        each = rows.repeat(count)
        given = lent[each]
        given[:, self._plan] = plans.reshape(len(each), -1)
        starts = guide.course.begin(states[each], given, room)
        starts[:, guide.course.breach] = 0.0  # the other rules count at the first step too
        actions = guide.own(starts) if firsts is None else firsts.repeat(count, axis=0)
        judged = partial(guide.judged, hasty=hasty)

        def scored(bare: Array, reserve: Array) -> Array:
            scores: Array = np.fmin((bare + reserve if room else bare).max(axis=1), np.inf)
            return scores

        scores = scored(*judged(starts, actions))
        scores = self._vouched(scores, actions).reshape(len(rows), count)
        if self._errors.any:
            # Only the best of the plans that are safe without errors go on, and the rest rank last.
            best = np.argsort(scores, axis=1)[:, :_MOST_STRESSED]
            at = best + count * np.arange(len(rows))[:, None]
            at = at[scores.flat[at] <= 0]
            scores = np.maximum(scores, 0.0) + 2.0 * self._steps
            if len(at):
                scores.flat[at] = scored(*self._in_worst_case(starts[at], actions[at], judged))
        return scores
