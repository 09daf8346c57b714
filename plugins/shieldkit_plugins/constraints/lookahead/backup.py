"""Allow an action if a backup controller could keep things safe after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import Context, Projector
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import BoxActions
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.course import Course
from shieldkit_plugins.constraints.lookahead.model import Model
from shieldkit_plugins.constraints.lookahead.predictive import BATCH, whole_steps
from shieldkit_plugins.constraints.lookahead.recovering import MAX_HORIZON, Recovering
from shieldkit_plugins.constraints.lookahead.retreat import Retreat
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.constraints.lookahead.rules import Rules

_MOST_SOLVED, _HALVINGS = 4, 5


class _Backup:
    """The recovery that a user's `backup` and `terminal` make."""

    plan_size, latest, sure = 0, math.inf, math.inf

    def __init__(self, dwell: int) -> None:
        self.dwell = dwell

    def wanted(self, model: Model, states: Array, plans: Array, turns: Array) -> Array:
        return model.backup(states)

    def distance(self, model: Model, states: Array) -> Array:
        return model.away(states)

    def busy(self, plans: Array) -> float:
        return 0.0


class BackupRollout(Recovering):
    """Allows an action if `backup`, taking over one step later, stays safe for the horizon.

    Every function takes a batch of observations, in float64 and int64. The backup's actions are cut
    short as the shield's other hard constraints demand.

    Args:
        step: `step(observations, actions)` predicts the next observations. It may also have the
            members of a `Dynamics`, which give the defaults of `margin` and `tolerance`.
        cost: `cost(observations)` gives [B] or [B, k]; `<= 0` is safe.
        backup: `backup(observations)` gives actions. `Box` actions are clipped to the bounds.
        horizon: How many observations ahead are judged; 1 is the next one alone.
        terminal: A set from which the backup stays safe for ever, as costs (`<= 0` is inside) or as
            bools (True is inside). A rollout must reach it within the horizon, and ends there.
        delay: How many steps pass before an action acts, where observations do not hold the pending
            actions. The backup is given the observation that is predicted for that moment.
        disturbance: A bound on each element's error in one step: a number, or one for each.
        noise: A bound on each element's error as it is observed.
        max_disturbance: How far outcomes may widen the disturbance before the model is wrong.
        margin: How far below zero the costs are to stay along a rollout: a number, or one for each
            cost. Only the backup's own action may use this reserve.
        tolerance: How far an observation may be from its prediction with no effect on the bounds: a
            number, or one for each element. Infinity ignores an element.
        rounding: The relative error of observations to allow for. The default suits their dtype.
        labels: A name for each cost, for explanations.
        static: Promises that the functions depend on their arguments alone. Their graph is then
            the definition, if they can be traced. Otherwise they confirm every rollout.
        trace: False never traces them.
    """

    _rescuer = "the backup"

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        backup: Callable[[Any], Any],
        horizon: int,
        *,
        terminal: Callable[[Any], Any] | None = None,
        delay: int = 0,
        disturbance: ArrayLike = 0.0,
        noise: ArrayLike = 0.0,
        max_disturbance: ArrayLike | None = None,
        margin: ArrayLike | None = None,
        tolerance: ArrayLike | None = None,
        rounding: float | None = None,
        labels: Sequence[str] | None = None,
        name: str = "backup_rollout",
        static: bool = False,
        trace: bool = True,
    ) -> None:
        check = OptionChecks("constraint", name)
        self.horizon = whole_steps(check, "horizon", horizon, 1, MAX_HORIZON)
        self._backup = check.function("backup", backup, BATCH)
        self._terminal = None if terminal is None else check.function("terminal", terminal, BATCH)
        errors = delay, disturbance, noise, max_disturbance
        super().__init__(
            step, cost, margin, tolerance, rounding, labels, name, static, trace, *errors
        )

    def projector(self) -> Projector | None:
        # Under errors a solver needs as many rollouts as the state's size times the action's.
        space = self._model.actions
        wide = isinstance(space, BoxActions) and not space.mixed and space.size > _MOST_SOLVED
        return Retreat(self.name, _HALVINGS) if wide and self._errors.any else None

    def findings(self) -> list[str]:
        """Test the promise of the terminal set, where rollouts from sampled states reach it."""
        if self._terminal is None:
            return []
        model, alone = self._model, Rules([], self._model.layout, 0)
        rollouts = Rollouts(Course(model, _Backup(1), alone, 0, False, 0), 0, self._margins)
        count = max(4, min(256, 2**20 // (self.horizon * model.layout.size)))
        with np.errstate(all="ignore"):
            starts = model.layout.flatten(self._samples(count), count)
            starts = rollouts.course.begin(starts, self._fresh_lent().repeat(count, 0), False)
            path = np.concatenate([starts[None], rollouts.follow(starts, 2 * self.horizon)])
            path = path[..., : model.layout.size]
            flat = path.reshape(-1, model.layout.size)
            costs = model.costs(flat).max(axis=1).reshape(-1, count)
            inside = (model.away(flat).reshape(-1, count) <= 0) & (costs <= 0)
        broken = np.logical_or.accumulate(inside) & (costs > 0)
        for step, row in np.argwhere(broken)[:1].tolist():
            entry = int(np.flatnonzero(inside[:step, row])[-1])
            return [
                f"the backup does not keep the terminal set safe: from {show(path[entry, row])}, "
                f"inside it, the model is unsafe {step - entry} step(s) later; make the set smaller"
            ]
        return []

    def _fit(self, context: Context) -> None:
        super()._fit(context)
        # A rollout may end only once the pending actions, and the last one, are the backup's.
        remembering = any(rule.other.initial.size for rule in self._others)
        dwell = 0 if self._terminal is None else 1 + self.delay + remembering
        self._follow(_Backup(dwell), self.horizon)
