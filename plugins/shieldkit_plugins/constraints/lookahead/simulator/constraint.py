"""`Avoid.in_simulator`: the same search and rollouts, through a copy of the environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import Context, Outcome, Step, UnsafeSetup, time_is_up
from shieldkit.errors import require_arguments
from shieldkit.option_checks import OptionChecks
from shieldkit.running.definitions import definition
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array
from shieldkit.tracing.reports import Compilation
from shieldkit_plugins.constraints.lookahead.avoid import storage
from shieldkit_plugins.constraints.lookahead.avoid.constraint import Avoid
from shieldkit_plugins.constraints.lookahead.avoid.outlook import Outlook
from shieldkit_plugins.constraints.lookahead.avoid.plans import Policy
from shieldkit_plugins.constraints.lookahead.avoid.regulators import linear_fits
from shieldkit_plugins.constraints.lookahead.avoid.search import Effort, Search
from shieldkit_plugins.constraints.lookahead.course import Recovery
from shieldkit_plugins.constraints.lookahead.errors import Errors
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.constraints.lookahead.rules import Rules
from shieldkit_plugins.constraints.lookahead.simulator import rehearsal, trials
from shieldkit_plugins.constraints.lookahead.simulator.chance import Chance
from shieldkit_plugins.constraints.lookahead.simulator.futures import ENDED, OBSERVATION, going_on
from shieldkit_plugins.constraints.lookahead.simulator.model import (
    Simulated,
    SimulatedRollouts,
    half,
)
from shieldkit_plugins.constraints.lookahead.simulator.outcomes import compare
from shieldkit_plugins.constraints.lookahead.simulator.real import Functions
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import Unsuitable
from shieldkit_plugins.constraints.lookahead.wording import why_blocked

_RESETS = 128
_TAKEN = {"factory": (), "get_state": ("env",), "set_state": ("env", "state")}
# A proposal gets few plans, since most that fail with those have none. The way out gets many.
_EFFORT = Effort(
    held=0, varied=3, rounds=1, last_rounds=100, at_once=3, spare_rounds=16, halvings=3
)


class InSimulator(Avoid):
    """What `Avoid.in_simulator` returns. It takes the same arguments.

    It allows an action if, in a private copy of the environment, a way to avoid the harm remains.

    Args:
        env: The environment or vector environment. A shield that is built around another one, as
            `sk.wrap` builds it, follows that one. So one constraint can serve many environments.
        harm: `harm(step)` returns True for harm, or a number that is above 0 for harm. A number
            guides the search better. It is given each simulated `sk.Step` of the unwrapped
            environment, so it sees no reward, ending or `info` that a wrapper adds.
        factory: For anything but MuJoCo and classic control, `factory()` makes another one.
        get_state: `get_state(env)` returns all that the next step depends on, in any form that
            pickles. It is given an unwrapped environment.
        set_state: `set_state(env, state)` puts that back.
        horizon: How many steps a way out must last. By default it is found by trials, and lies
            between 10 and 160. A decision costs about one simulated step for each.
        disturbance: For a stochastic environment, the most that chance moves each element of the
            state in one step. The state is `qpos` and then `qvel` for MuJoCo, `env.state` for
            classic control, and otherwise the numbers that `get_state` returns.
        max_disturbance: How far real errors may widen `disturbance`, as for `Avoid`.
        recovery: A file from `save`, whose policy it takes in place of finding one.
        name: The constraint's name in decisions and logs.
    """

    reads_environment, graded = True, False
    _model: Simulated

    def __init__(
        self,
        env: Any,
        harm: Callable[[Step], Any],
        *,
        factory: Callable[[], Any] | None = None,
        get_state: Callable[[Any], Any] | None = None,
        set_state: Callable[[Any, Any], Any] | None = None,
        horizon: int | None = None,
        disturbance: ArrayLike | None = None,
        max_disturbance: ArrayLike | None = None,
        recovery: str | os.PathLike[str] | None = None,
        name: str = "avoid",
    ) -> None:
        check = OptionChecks("constraint", name)
        if not all(hasattr(env, member) for member in ("step", "reset", "action_space")):
            raise check.refusal("env", "an environment", env)
        self._env, self._harm = env, check.function("harm", harm, "an sk.Step")
        require_arguments(harm, f"constraint {name!r}: harm", "step")
        self._factory, self._get_state, self._set_state = given = factory, get_state, set_state
        for (option, taken), one in zip(_TAKEN.items(), given, strict=True) if any(given) else ():
            function = check.function(option, one, f"({', '.join(taken)}), with the other two")
            require_arguments(function, f"constraint {name!r}: {option}", *taken)
        self._noisy = disturbance is not None
        if max_disturbance is not None and not self._noisy:
            raise check.refusal("max_disturbance", "given with a disturbance", max_disturbance)
        self._rehearsed: dict[tuple[str, ...], rehearsal.Rehearsed] = {}
        super().__init__(
            harm,  # type: ignore[arg-type]
            harm,
            horizon=horizon,
            disturbance=0.0 if disturbance is None else disturbance,
            max_disturbance=max_disturbance,
            recovery=recovery,
            name=name,
            trace=False,
        )

    @property
    def simulated_steps(self) -> int:
        """Once it is bound, how many steps its copies have taken, those of building it included."""
        return self._model.futures.steps

    def bind(self, context: Context) -> Self:
        try:
            return super().bind(context)
        except Unsuitable as error:
            raise UnsafeSetup(
                f"constraint {self.name!r} cannot simulate the environment: {error}"
            ) from error.__cause__

    def certificate(self, observations: Any, proposals: Array) -> Array:
        found = super().certificate(observations, proposals)
        if self._model.futures.ended_unharmed:
            plans, actions = np.hsplit(found, [self._plan.stop - self._plan.start])
            with np.errstate(all="ignore"):
                self._prefer_going_on(observations, self._flat(proposals), plans, actions)
        return found

    def observe(self, outcome: Outcome) -> None:
        with np.errstate(all="ignore"):
            compare(self._model, outcome, self._rows(), self._flat(outcome.action), self._can_act)

    def learnt(self) -> dict[str, Array]:
        return {} if self._model.chance is None else self._model.chance.errors.learnt()

    def relearn(self, learnt: Mapping[str, Array]) -> None:
        if self._model.chance is not None:
            self._model.chance.errors.relearn(learnt)

    def basis(self) -> Any:
        return self._factory, self._get_state, self._set_state

    def explain(self, observation: Any, action: Any) -> str | None:
        """Say when the harm would come, and whether the way out ends the episode.

        It needs the snapshot, which is kept until two more decisions have been made.
        """
        model, rollouts = self._model, self._rollouts()
        moment = model.futures.judged_at(self._rows().item(), model.layout.flatten_one(observation))
        if moment is None:
            return "no way to avoid the harm was found in the simulator"
        course, suggested = rollouts.course, self.state[:, self._suggested]
        proposal = self._flat(np.array([action]))
        with np.errstate(all="ignore"):
            start = course.begin(moment.state[None], self._lent(1), True)
            path, strict = rollouts.path(start, proposal), partial(rollouts.judged, start, proposal)
            told = why_blocked(rollouts, path, strict, self._label, self._rescuer)
            way_out = rollouts.own(start) if np.isnan(suggested).any() else suggested
            taken = rollouts.path(start, way_out)
        told = told or "the disturbance could lead to harm, by an estimate of the worst it can do"
        if len(ended := np.flatnonzero(taken[:, ENDED])) and (course.costs(taken) <= 0).all():
            told += f"; the way out is to end the episode, in {ended[0] + 1} step(s)"
        return told

    def findings(self) -> list[str]:
        if not self._rehearsed[self._setting].ends:
            return []
        return [
            "episodes can end without harm, so its way out may be to end one; if that is a failure "
            "too, make `harm` true for `step.terminated`"
        ]

    def unsafe_start(self, observation: Any) -> None:
        return None  # harm is in steps, and not in states

    def compilations(self) -> list[Compilation]:
        return []

    def _prefer_going_on(
        self, observations: Any, targets: Array, plans: Array, actions: Array
    ) -> None:
        """Replace each correction and its plan, in place, if they end the episode and need not.

        A proposal may well end it, as at a goal, so one that has a way out is left alone.
        """
        states, lent = self._states(observations, len(targets)), self._lent(len(targets))
        guide, states = self._guide(), going_on(states)
        if self._rules:
            targets = guide.allowed(guide.course.begin(states, lent, False), targets)

        def trial(rows: Array, plans: Array, firsts: Array | None, room: bool = True) -> Array:
            return self._trial(states, lent, rows, plans, firsts, True)  # a nicety must have room

        if len(rows := np.flatnonzero((actions != targets).any(axis=1))):
            rows = rows[trial(rows, plans[rows, None], actions[rows])[:, 0] > 0]
        if not len(rows) or time_is_up():
            return
        others = self._search.least_harmful(trial, states, rows, lent[rows, self._plan])
        if not (better := trial(rows, others[:, None], None)[:, 0] <= 0).any():
            return
        rows, others = rows[better], others[better]
        plans[rows] = lent[rows, self._plan] = others
        actions[rows] = guide.own(guide.course.begin(states[rows], lent[rows], False))
        if self._retreats:
            actions[rows] = self._search.nearest(trial, rows, others, actions[rows], targets[rows])

    def _modelled(self, context: Context) -> Simulated:
        # One object may serve the shields of many environments, and each must follow its own.
        self._env = self._env if context.env is None else context.env
        functions = None
        if self._factory and self._get_state and self._set_state:
            functions = Functions(self._factory, self._get_state, self._set_state)
        label = f"constraint {self.name!r}"
        model = Simulated(self._env, self._harm, functions, context, label, self._noisy)
        tried = trials.require_repeatable(model.futures)
        if self._noisy:
            size = len(model.futures.vector(tried[0].before))
            cap = None if self.max_disturbance is None else self._per_state("max_disturbance", size)
            errors = Errors(self._per_state("disturbance", size), np.zeros(size), cap)
            model.chance = Chance(model.futures, errors, tried)
            model.chance.require_covered(model.futures, tried)
        return model

    def _per_state(self, option: str, size: int) -> Array:
        if (value := getattr(self, option)).size not in (1, size):
            wanted = f"a number, or {size} of them like the simulator's state"
            raise OptionChecks("constraint", self.name).refusal(option, wanted, value)
        bounds: Array = np.zeros(size) + value.ravel()
        return bounds

    def _per_element(self, option: str, owner: Any = None) -> Array:
        """Return no error in the observation: a simulator's are in its state, for `Chance`."""
        return np.zeros(self._model.layout.size)

    def _fit(self, context: Context) -> None:
        super()._fit(context)
        self._retreats = isinstance(context.actions, BoxActions)
        # The horizon is remembered with the policy, and a rule that has changed may need another.
        rules = (definition(other.source, portable=False) for other in context.others)
        self._setting = *self._setting, type(self._model.futures.copies[0].real).__name__, *rules

    def _start_states(self, context: Context) -> Array:
        if self._saved is not None:
            storage.require_fit(self._saved, self._model)
        return np.zeros((0, self._model.size))  # they last only while it rehearses

    def _learned(self) -> tuple[Policy, Outlook]:
        if (known := self._rehearsed.get(self._setting)) is None:
            with self._model.practising():
                known = self._rehearse()._replace(ends=self._model.futures.ended_unharmed)
            self._rehearsed[self._setting] = known
        self._lesson = storage.Lesson(known.policy, self._starts)
        horizon = self._asked_horizon or known.horizon
        return known.policy, Outlook(horizon, horizon)

    def _rehearse(self) -> rehearsal.Rehearsed:
        model, space = self._model, self._model.executable
        moments = [trials.started(model.futures, seed) for seed in range(_RESETS)]
        # A policy is better if its episodes go on.
        starts = going_on(np.array([moment.state for moment in moments]))
        lasts = model.costs(model.advance(starts, np.tile(space.neutral, (_RESETS, 1))))[:, 0] <= 0
        starts = starts[lasts] if lasts.any() else starts
        columns = (
            self._moved_by_actions(starts) if self._saved is None else self._saved.policy.columns
        )
        columns = columns[columns >= OBSERVATION.start]
        practice, first = self._practice(starts, columns)
        if self._saved is not None:
            return rehearsal.rehearse(practice, first, [], self._saved.policy.gains)
        fits = linear_fits(model, starts, columns) if len(columns) else []
        return rehearsal.rehearse(practice, first, fits, np.zeros((space.size, len(columns) + 1)))

    def _prepare(self) -> None:
        super()._prepare()
        horizon = self.horizon
        if self._rehearsed[self._setting].outlasts:  # so every plan is to end with the policy
            self._search = Search(self._model.executable, max(1, horizon // 4), False, _EFFORT)
        vars(self)["guarantee"] = (
            f"a proposal passes only if harm can then be avoided for {horizon} steps, and every "
            f"replacement leaves at least {half(horizon)}; an episode that ends without harm "
            "counts as safe; harm that lies further ahead may become unavoidable"
        )

    def _effort(self) -> Effort:
        return _EFFORT

    def _rollouts_of(self, recovery: Recovery, rules: Rules, steps: int, erring: bool) -> Rollouts:
        course = super()._rollouts_of(recovery, rules, steps, erring).course
        return SimulatedRollouts(course, steps, self._margins)

    def _warm(self) -> None:
        return  # `_modelled` has tried the functions, and nothing is compiled

    def _rows(self) -> Array:
        return self.state[:, -1].astype(np.int64)

    def _lent(self, size: int) -> Array:
        return self._with_parameters(self.state[:, :-2])

    def _states(self, observations: Any, size: int) -> Array:
        self._model.futures.enter(int(self.state[:, -2].max(initial=0)))
        return self._model.present(self._rows(), observations)

    def _can_act(self) -> bool:
        start = trials.started(self._model.futures, 0)
        self._first = start.state[None]
        return super()._can_act()
