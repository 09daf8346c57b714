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
from shieldkit_plugins.constraints.lookahead.options import BATCH, whole_steps
from shieldkit_plugins.constraints.lookahead.pace import Pace
from shieldkit_plugins.constraints.lookahead.recovering import MAX_HORIZON, Recovering
from shieldkit_plugins.constraints.lookahead.retreat import Retreat
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.constraints.lookahead.rules import Rules

_MOST_SOLVED, _HALVINGS = 4, 5


class _Backup:
    """The recovery that a user's `backup` and `terminal` make."""

    plan_size, latest, sure = 0, math.inf, math.inf
    pace: Pace | None = None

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

    Every function takes a batch of observations, as private copies in float64 and int64. An
    observation must hold the plant's whole state. The functions may be asked about states past a
    failure, and must not raise there. NaN in a rollout is an error, unless harm came first.

    A blocked `Box` action becomes the nearest safe one. Where the safe actions are not a convex
    set, it is the locally nearest. With model errors and more than four elements in an action, it
    lies between the proposal and the backup's action.

    Args:
        step: `step(observations, actions)` predicts the next observations. It may also be a fitted
            `DVAE`, or a `Dynamics`.
        cost: `cost(observations)` gives [B] or [B, k], where `<= 0` is safe. Give each harm a
            column of its own. No columns, as when no obstacle is in view, is safe.
        backup: `backup(observations)` gives actions. `Box` actions are clipped to the bounds.
        horizon: How many observations ahead are judged, from 1 to 100,000.
        terminal: A set from which the backup stays safe for ever, as costs (`<= 0` is inside) or as
            bools (True is inside). A rollout must reach it within the horizon, and ends there. Only
            the rollout without errors must reach it, so the backup must keep it in spite of them.
        delay: How many steps pass before an action acts, up to 100, where observations do not hold
            the pending actions. Those start as the shield's `initial`, or else nearest to 0. The
            backup is given the observation that is predicted for the moment when its action acts.
        disturbance: A bound on each element's error in one step, in the observation's units: a
            number, or one for each element. A single number below 1 leaves out whole numbers.
        noise: A bound on each element's error as it is observed, in the same form.
        max_disturbance: How far outcomes may widen the disturbance before the model is wrong. By
            default it is four times `disturbance`, or half the most that the model has moved the
            element in one step, whichever is more.
        margin: How far below zero the costs are to stay along a rollout: a number, or one for each
            cost. Only the backup's own action may use this reserve, so the backup takes over until
            it is regained. An error that raises no cost by more than this is always covered.
        tolerance: How far an observation may be from its prediction with no effect on the bounds: a
            number, or one for each element. It lapses for a step that raises a cost by more than
            the margin. Infinity ignores an element, such as a price that no cost reads.
        rounding: The relative error of observations to allow for. The default suits their dtype.
            It leaves a cost of exactly 0 to the backup alone, and 0 turns that off.
        labels: A name for each cost, for explanations.
        name: Its name in decisions and logs.
        static: Promises that the functions depend on their arguments alone. Their graph is then
            the definition, if they can be traced. Otherwise they confirm every rollout.
        trace: False never traces them.

    Examples:
        The mass is heading for a wall. It brakes just enough, and on one axis.

        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit.envs.point_mass import advance, brake, intrusion
        >>> from shieldkit_plugins import BackupRollout
        >>> can_stop = BackupRollout(advance, intrusion, brake, horizon=100)
        >>> env = sk.wrap(gym.make("shieldkit/PointMass-v0"), [can_stop])
        >>> env.shield.filter([4.0, 1.5, 1.38, 0.0], [1.0, 0.5]).action.round(1).tolist()
        [-0.3, 0.5]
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
