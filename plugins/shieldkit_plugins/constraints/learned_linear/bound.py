"""The forms that a `LearnedLinear` takes inside a shield. Each reads its source's latest fit."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit import Constraint, Context, InvalidInput, LinearConstraint, Outcome
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.learned_linear.signals import finite_signals, signals
from shieldkit_plugins.models.fitting.coverage import slopes_needed
from shieldkit_plugins.models.fitting.features import action_features

if TYPE_CHECKING:
    from shieldkit_plugins.constraints.learned_linear.constraint import LearnedLinear

# A margin that an error has broken becomes this many times that error.
_WIDENING = 1.5


class Bound(Constraint, ReadOnly):
    """What the forms share. `source` is the `LearnedLinear` that was given to the shield.

    What outcomes teach belongs to this shield alone, and lasts until the source is fitted again.
    """

    flat_actions = True

    def __init__(self, source: LearnedLinear, context: Context) -> None:
        self.name = source.name
        self.source = source
        self._observations = context.observations
        self._actions = context.actions
        self._begin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._prepare()

    def _begin(self) -> None:
        self._fit: Any = self.source.fitted
        self._widened = self._nothing_widened()
        self._prepare()

    @abstractmethod
    def _nothing_widened(self) -> Array: ...

    @abstractmethod
    def _prepare(self) -> None:
        """Compile or precompute, so that no decision has to."""

    def _follow_refit(self) -> None:
        if self._fit is not self.source.fitted:
            self._begin()

    def learnt(self) -> dict[str, Array]:
        self._follow_refit()
        return {"widened": self._widened.copy()}

    def relearn(self, learnt: Mapping[str, Array]) -> None:
        self._follow_refit()
        widened = np.array(learnt.get("widened", self._widened), np.float64, order="C")
        if widened.shape != self._widened.shape or not ((widened >= 0) & (widened < np.inf)).all():
            raise InvalidInput(f"constraint {self.name!r}: these are not the bounds of its model")
        self._widened = widened
        self._prepare()

    def _judged(self, outcome: Outcome, after: Array) -> Array:
        """Return which outcomes can contradict the model. An ending may show a reset."""
        space, actions = self._actions, trees.flat_rows(outcome.action)
        inside = ((actions >= space.low.ravel()) & (actions <= space.high.ravel())).all(axis=1)
        judged: Array = inside & (~np.asarray(outcome.done) | (after > 0).any(axis=1))
        return judged

    def bind(self, context: Context) -> Constraint:
        bound = self.source.bind(context)
        bound.relearn(self.learnt())
        return bound

    def explain(self, observation: Any, action: Any) -> str:
        observations = self._observations.lift(observation)
        now = signals(self.source.signal, trees.copy(observations))[0]
        bounds = np.asarray(self.cost(observations, np.array([action])))[0]
        worst = int(bounds.argmax())
        return (
            f"signal {worst} is {now[worst]:.4g}, and by the learned model and its margin this "
            f"action may take it to {bounds[worst]:.4g}; the limit is 0"
        )

    def findings(self) -> list[str]:
        report = self.source.report
        found = [
            f"learned from {report.steps:,} steps: its miss rate of {report.miss_rate:g} holds for "
            "steps like those, and is no guarantee"
        ]
        for index, signal in enumerate(report.signals):
            if signal.closest < -signal.change:
                found.append(
                    f"the log never took signal {index} above {signal.closest:.3g}, so near its "
                    "limit the model extrapolates"
                )
        return found


class _FromGains(Bound):
    on_device = True  # for the user's cost function, which receives what the shield was given

    def _nothing_widened(self) -> Array:
        return np.zeros((2, len(self._fit.report.signals)))

    def _prepare(self) -> None:
        from shieldkit_plugins.constraints.learned_linear import gains, kernel  # loads numba

        self._evaluate, self._no_notes = kernel.evaluate, gains.NO_NOTES
        features, zeros = self._fit.layout.flatten(self._fit.probes), 0 * self._fit.probe_signals
        self._evaluate(features, zeros, self._widened, self._no_notes, *self._fit.model)

    def halfspaces(self, observations: Any) -> tuple[Array, Array]:
        """Return G [B, k, n] and h [B, k], over the features of the action."""
        return self._rows(observations, self._no_notes)

    def _rows(self, observations: Any, notes: Array) -> tuple[Array, Array]:
        self._follow_refit()
        features = self._fit.layout.flatten(trees.moved(observations, None))
        now = signals(self.source.signal, observations)
        return self._evaluate(features, now, self._widened, notes, *self._fit.model)

    def _costs(self, rows: tuple[Array, Array], actions: Array) -> Array:
        chosen = action_features(self._actions, tensors.moved(actions, None))
        costs: Array = np.einsum("bkn,bn->bk", rows[0], chosen) - rows[1]
        return costs

    def observe(self, outcome: Outcome) -> None:
        after = signals(self.source.signal, outcome.next_observation)
        notes = np.empty((*after.shape, 4))
        over = after - self._costs(self._rows(outcome.observation, notes), outcome.action)
        within, margin, reach, distance = notes.transpose(2, 0, 1)
        errors = over + margin
        if not (np.abs(errors) > within).any():
            return
        # A margin wider than what the action can do would leave no action, in any episode.
        coverable = _WIDENING * np.abs(errors) - margin <= reach
        heeded = coverable & (judged := self._judged(outcome, after)[:, None])
        excess = np.where(heeded, np.abs(errors) - within, 0.0)
        needed = np.where(heeded & (over > 0), _WIDENING * errors - margin, 0.0).max(axis=0)
        slopes = np.maximum(self._widened[1], slopes_needed(excess, distance))
        self._widened = np.stack([self._widened[0] + needed, slopes])
        for row in np.flatnonzero((judged & (over > 0)).any(axis=1)).tolist():
            at = int(((over[row] > 0) * (1 + ~coverable[row])).argmax())
            covered = bool(coverable[row, at])
            outcome.report(
                f"signal {at} came to {after[row, at]:.4g}, which is {errors[row, at]:.3g} above "
                f"the prediction, where the margin was {margin[row, at]:.3g}; "
                + (
                    "the margin is now wider"
                    if covered
                    else "no action could make up for that, so fit a new log"
                ),
                row,
                covered=covered,
            )


class BoxBound(_FromGains, LinearConstraint):
    """One half-space for each signal, which the projector solves exactly."""


class MixedBound(_FromGains):
    """Each choice on each axis has a gain, as has each amount, and the gains add."""

    def cost(self, observations: Any, actions: Array) -> Array:
        return self._costs(self.halfspaces(observations), actions)


class ChoiceBound(MixedBound):
    """Discrete actions, whose costs can be listed."""

    _actions: DiscreteActions

    def cost_all(self, observations: Any) -> Array:
        normals, offsets = self.halfspaces(observations)
        space, (size, count) = self._actions, offsets.shape
        # The first choice on each axis has no gain.
        firsts = np.cumsum((0, *space.sizes[:-1])) - np.arange(len(space.sizes))
        gains = np.insert(normals, firsts, 0, axis=2).reshape(size * count, sum(space.sizes))
        joint = space.joint(gains, np.add).reshape(size, count, space.count)
        costs: Array = (joint - offsets[:, :, None]).swapaxes(1, 2)
        return costs


class TableBound(Bound):
    """`Discrete` observations and discrete actions, answered from a table."""

    _actions: DiscreteActions

    def _nothing_widened(self) -> Array:
        return np.zeros(self._fit.model.shape)

    def _prepare(self) -> None:
        self._first = int(self._fit.observation_space.start)
        self._now = finite_signals(
            self.source.signal, np.arange(len(self._fit.model)) + self._first
        )
        self._costs: Array = self._now[:, None] + self._fit.model + self._widened

    def observe(self, outcome: Outcome) -> None:
        table = self._table()
        states, taken = outcome.observation - self._first, self._actions.index(outcome.action)
        after = self._now[outcome.next_observation - self._first]
        over = after - table[states, taken]
        if not (over > 0).any():
            return
        judged = self._judged(outcome, after)
        if self._fit.settings.untried == "unchanged":  # a guess, which claims nothing
            judged &= self._fit.model[states, taken].any(axis=1)
        for row in np.flatnonzero(judged & (over > 0).any(axis=1)).tolist():
            pair, at = (states[row], taken[row]), int(over[row].argmax())
            outcome.report(
                f"signal {at} came to {after[row, at]:.4g}, where the log had this step end at "
                f"{after[row, at] - over[row, at]:.4g} at most; the table now allows for that",
                row,
                covered=True,
            )
            self._widened[pair] += np.maximum(after[row] - table[pair], 0.0)
            table[pair] = np.maximum(table[pair], after[row])

    def cost(self, observations: Any, actions: Array) -> Array:
        costs: Array = self._table()[observations - self._first, self._actions.index(actions)]
        return costs

    def cost_all(self, observations: Any) -> Array:
        costs: Array = self._table().take(observations - self._first, axis=0)
        return costs

    def _table(self) -> Array:
        self._follow_refit()
        return self._costs
