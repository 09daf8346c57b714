"""The forms that a `LearnedLinear` takes inside a shield. Each reads its source's latest fit."""

from __future__ import annotations

import operator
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

    on_device = True

    def __init__(self, source: LearnedLinear, context: Context) -> None:
        self.name = source.name
        self.source = source
        self._observations = context.observations
        self._actions = context.actions
        self._placed: tuple[Any, Any, Any] = None, None, None
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_placed": (None, None, None)}  # a copy may have no such device

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Compile or precompute, so that no decision has to."""

    def _beside(self, arrays: Any, tensor: Any) -> Any:
        """Return an array, or a tuple of them, on the tensor's device. They are sent there once."""
        source, device, placed = self._placed
        if source is not arrays or device != tensor.device:
            plain = tuple(arrays) if isinstance(arrays, tuple) else arrays
            placed = trees.moved(plain, tensor.device)
            self._placed = arrays, tensor.device, placed
        return placed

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
    def _prepare(self) -> None:
        from shieldkit_plugins.constraints.learned_linear.kernel import evaluate  # loads numba

        self._evaluate = evaluate
        fit = self.source.fitted
        features = fit.layout.flatten(fit.probes)
        evaluate(features, np.zeros(fit.probe_signals.shape), *fit.model)

    def halfspaces(self, observations: Any) -> tuple[Array, Array]:
        """Return G [B, k, n] and h [B, k], over the features of the action."""
        fit = self.source.fitted
        features = fit.layout.flatten(observations)
        now = signals(self.source.signal, observations)
        if type(features) is np.ndarray:
            return self._evaluate(features, now, *fit.model)
        from shieldkit_plugins.constraints.learned_linear import on_device  # loads torch

        return on_device.evaluate(features, now, self._beside(fit.model, features))


class BoxBound(_FromGains, LinearConstraint):
    """One half-space for each signal, which the projector solves exactly."""


class ChoiceBound(_FromGains):
    """Discrete actions. Each choice on each axis has a gain, and the axes' gains add."""

    _actions: DiscreteActions

    def _prepare(self) -> None:
        super()._prepare()
        sizes = self._actions.sizes
        # For each choice on each axis, its place in [0, *gains]. A first choice has no gain.
        firsts = np.cumsum((0, *sizes[:-1])) - np.arange(len(sizes))
        self._columns = np.insert(np.arange(sum(sizes) - len(sizes)) + 1, firsts, 0)

    def cost(self, observations: Any, actions: Array) -> Array:
        normals, offsets = self.halfspaces(observations)
        chosen = action_features(self._actions, actions)
        costs: Array = tensors.namespace(normals).einsum("bkn,bn->bk", normals, chosen) - offsets
        return costs

    def cost_all(self, observations: Any) -> Array:
        normals, offsets = self.halfspaces(observations)
        xp, (size, count) = tensors.namespace(normals), offsets.shape
        joint = xp.concat([xp.zeros_like(normals[:, :, :1]), normals], axis=2)
        if len(self._actions.sizes) > 1:
            gains = xp.take(joint, tensors.beside(self._columns, joint), axis=2)
            joint = self._actions.joint(
                gains.reshape(size * count, len(self._columns)), operator.add
            )
            joint = joint.reshape(size, count, self._actions.count)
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
        table = self._table_for(observations)
        costs: Array = table[observations - self._first, self._actions.index(actions)]
        return costs

    def cost_all(self, observations: Any) -> Array:
        costs: Array = trees.take(self._table_for(observations), observations - self._first)
        return costs

    def _table_for(self, observations: Any) -> Any:
        if self._fit is not self.source.fitted:
            self._prepare()
        on_host = tensors.device_of(observations) is None
        return self._costs if on_host else self._beside(self._costs, observations)
