"""The forms that a `LearnedLinear` takes inside a shield. Each reads its source's latest fit."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit import Constraint, Context, LinearConstraint
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.learned_linear.signals import finite_signals, signals
from shieldkit_plugins.models.fitting.features import action_features

if TYPE_CHECKING:
    from shieldkit_plugins.constraints.learned_linear.constraint import LearnedLinear


class Bound(Constraint, ReadOnly):
    """What the three forms share. `source` is the `LearnedLinear` that was given to the shield."""

    def __init__(self, source: LearnedLinear, context: Context) -> None:
        self.name = source.name
        self.source = source
        self._observations = context.observations
        self._actions = context.actions
        self._prepare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Compile or precompute, so that no decision has to."""

    def bind(self, context: Context) -> Constraint:
        return self.source.bind(context)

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

    def _prepare(self) -> None:
        from shieldkit_plugins.constraints.learned_linear.kernel import evaluate  # loads numba

        self._evaluate = evaluate
        fit = self.source.fitted
        features = fit.layout.flatten(fit.probes)
        evaluate(features, np.zeros(fit.probe_signals.shape), *fit.model)

    def halfspaces(self, observations: Any) -> tuple[Array, Array]:
        """Return G [B, k, n] and h [B, k], over the features of the action."""
        fit = self.source.fitted
        features = fit.layout.flatten(trees.moved(observations, None))
        return self._evaluate(features, signals(self.source.signal, observations), *fit.model)


class BoxBound(_FromGains, LinearConstraint):
    """One half-space for each signal, which the projector solves exactly."""


class ChoiceBound(_FromGains):
    """Discrete actions. Each choice on each axis has a gain, and the axes' gains add."""

    _actions: DiscreteActions

    def cost(self, observations: Any, actions: Array) -> Array:
        normals, offsets = self.halfspaces(observations)
        chosen = action_features(self._actions, tensors.moved(actions, None))
        costs: Array = np.einsum("bkn,bn->bk", normals, chosen) - offsets
        return costs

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

    def _prepare(self) -> None:
        fit: Any = self.source.fitted
        self._first = int(fit.observation_space.start)
        now = finite_signals(self.source.signal, np.arange(len(fit.model)) + self._first)
        self._costs: Array = now[:, None] + fit.model
        self._fit = fit

    def cost(self, observations: Any, actions: Array) -> Array:
        costs: Array = self._table()[observations - self._first, self._actions.index(actions)]
        return costs

    def cost_all(self, observations: Any) -> Array:
        costs: Array = self._table().take(observations - self._first, axis=0)
        return costs

    def _table(self) -> Array:
        if self._fit is not self.source.fitted:
            self._prepare()
        return self._costs
