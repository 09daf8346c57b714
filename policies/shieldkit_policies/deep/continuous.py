"""Safe Q-learning for continuous states and actions (Ge et al. 2019, Eq. 19 and 20)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shieldkit import ConfigError, Decisions, ShieldError, Status
from shieldkit.spaces import BoxActions, action_set, trees
from shieldkit.spaces.layout import from_numbered, numbered
from shieldkit.spaces.trees import Array
from shieldkit_policies.choices import for_mixed
from shieldkit_policies.deep.drivers import driver_for
from shieldkit_policies.deep.off_policy import OffPolicyLearner, States
from shieldkit_policies.deep.replay import Sample
from shieldkit_policies.settings import ContinuousSettings

#: The most elements that an action may have. The network gives a matrix over them.
MAX_ELEMENTS = 256
_LEAST_CURVATURE = 1e-3


class ContinuousQLearning(OffPolicyLearner[ContinuousSettings]):
    """Q-learning over a `Box`, with `Q(x, u) = V(x) - (u - μ(x))ᵀ M(x) (u - μ(x)) / 2`.

    M is positive definite, so the best safe action is the projection of μ onto the safe set in the
    metric M. The shield's projector finds it, exactly if the constraints are linear. It does so for
    each step and for each TD target, so rules are also called on replayed observations. If a
    constraint has state, the target's action is instead found when the step is taken.

    An action has finite bounds, and up to 256 elements. A shield with a `penalty` is refused.
    """

    kind = "continuous-q"
    settings_model = ContinuousSettings

    def __call__(self, observation: Any) -> Array:
        """Return μ, the best action if nothing were forbidden."""
        _, peaks, _ = self._quadratic(self._predict(self._inputs_for(observation)))
        return self._action(peaks).reshape(self._box.shape)

    def metric(self, observation: Any) -> Array:
        """Return M. As the shield's `metric=`, it makes a correction the best safe action."""
        _, _, factors = self._quadratic(self._predict(self._inputs_for(observation)))
        return self._metric(factors).squeeze(axis=0)

    def value(self, observation: Any, action: Any) -> float:
        """Return Q for one observation and action."""
        actions = self._scaled(self._box.parse_one(action, "the action")[None])
        return float(self._q(self._predict(self._inputs_for(observation)), actions)[0])

    def _outputs(self) -> int:
        box = action_set(self.action_space)
        if not isinstance(box, BoxActions) or box.mixed:
            remedy = for_mixed(box) if box.mixed else "use DQN"
            raise ConfigError(
                f"{type(self).__name__} needs Box actions of floats, not {box.space}; {remedy}"
            )
        if not np.isfinite(box.high - box.low).all() or box.size > MAX_ELEMENTS:
            raise ConfigError(
                f"{type(self).__name__} needs an action of at most {MAX_ELEMENTS} elements with "
                f"finite bounds; received {box.space}"
            )
        self._box = box
        self._centre = (box.high + box.low) / 2
        self._reach = np.where(box.high > box.low, (box.high - box.low) / 2, 1.0)
        return 1 + box.size + box.size**2

    def _connect(self, env: Any) -> None:
        driver = driver_for(env)
        if driver.shielded and driver.wrapper is None:
            raise ConfigError(
                f"{type(self).__name__} projects whole batches, so it needs one shield for all "
                "sub-environments; call sk.wrap on the vector environment"
            )
        if driver.shielded and driver.wrapper.penalty:
            raise ConfigError(
                f"{type(self).__name__} learns from the executed action, which the shield's "
                f"penalty of {driver.wrapper.penalty} would punish for being safe; pass penalty=0"
            )
        super()._connect(env)
        constraints = driver.wrapper.shield.constraints if driver.shielded else ()
        self._stateful = any(each.initial_state() is not None for each in constraints)

    def _quadratic(self, outputs: Any) -> tuple[Any, Any, Any]:
        """Return V [B], μ [B, n] and L [B, n, n] from a network's outputs: array or tensor.

        L is a factor of `M = L Lᵀ + εI`. All are for actions that are scaled to ±1.
        """
        n, tanh = self._box.size, torch.tanh if isinstance(outputs, Tensor) else np.tanh
        identity: Any = np.eye(n, dtype=np.float32)
        identity = self._tensor(identity) if isinstance(outputs, Tensor) else identity
        factors = outputs[:, 1 + n :].reshape(-1, n, n) + identity
        return outputs[:, 0], tanh(outputs[:, 1 : 1 + n]), factors

    def _q(self, outputs: Any, actions: Any) -> Any:
        values, peaks, factors = self._quadratic(outputs)
        gaps = actions - peaks
        turned = (gaps[:, :, None] * factors).sum(1)
        return values - (turned * turned + _LEAST_CURVATURE * gaps * gaps).sum(1) / 2

    def _action(self, scaled: Array) -> Array:
        box = self._box
        actions: Array = np.clip(self._centre + self._reach * scaled, box.low, box.high)
        return actions.astype(box.dtype).reshape(-1, *box.shape)

    def _scaled(self, actions: Array) -> Array:
        flat: Array = (actions.reshape(-1, self._box.size) - self._centre) / self._reach
        return flat.astype(np.float32)

    def _metric(self, factors: Array) -> Array:
        """Return M for actions in the environment's own units."""
        wide = factors.astype(np.float64)
        scaled = wide @ wide.swapaxes(1, 2) + _LEAST_CURVATURE * np.eye(self._box.size)
        metric: Array = scaled / np.outer(self._reach, self._reach)
        return metric

    def _best_safe(self, seen: Any, outputs: Array, rows: Array | None = None) -> Array:
        """Return the scaled maximisers of Q over the safe sets at the observations `seen`."""
        _, peaks, factors = self._quadratic(outputs)
        try:
            decisions = self._driver.wrapper.shield.filter_batch(
                seen, self._action(peaks), metric=self._metric(factors), commit=False, rows=rows
            )
        except ShieldError as error:
            # A state with no safe action stops training only if a step is taken from it.
            if not isinstance(error.decision, Decisions):
                raise
            decisions = error.decision
        found = decisions.status != Status.REFUSED
        return np.where(found[:, None], self._scaled(decisions.action), peaks)

    def _practise(self, seed: int) -> Iterator[None]:
        self._noise = np.zeros((self._driver.size, self._box.size))
        return super()._practise(seed)

    def _ask_shield(self, inputs: Array, terminated: Array) -> States:
        driver = self._driver
        states = {"judged": np.full(len(inputs), driver.shielded and not self._stateful)}
        states["settled"] = np.full(len(inputs), self._stateful)
        if not driver.shielded:
            return states
        seen = driver.shield_view()
        if not self._stateful:
            return states | numbered("seen", seen)
        # The safe set depends on a state that will be gone by the time of the replay.
        best = np.zeros((len(inputs), self._box.size), np.float32)
        if len(rows := np.flatnonzero(~terminated)):
            best[rows] = self._best_safe(trees.take(seen, rows), self._predict(inputs[rows]), rows)
        return states | {"best": best}

    def _explore(self, states: States) -> Array:
        _, peaks, factors = self._quadratic(self._predict(states["features"]))
        memory = self.settings.noise_memory
        fresh = self.random.standard_normal(peaks.shape)
        self._noise = memory * self._noise + np.sqrt(1 - memory**2) * fresh
        if self._driver.shielded:
            self._driver.advise(self._metric(factors))
        return self._action(peaks + self.settings.noise_at(self.steps) * self._noise)

    def _remember(self, slots: Array, executed: Array) -> Array:
        return self._scaled(executed)

    def _estimates(self, sample: Sample) -> tuple[Tensor, Tensor, None]:
        columns, reached = self.replay.columns, sample.reached
        outputs = self._predict(columns["features"][reached], target=True)
        best = self._quadratic(outputs)[1]
        if len(rows := np.flatnonzero(columns["settled"][reached])):
            best[rows] = columns["best"][reached[rows]]
        rows = np.flatnonzero(columns["judged"][reached] & (sample.discounts > 0))
        if len(rows) and self._driver.shielded and not self._stateful:
            seen = from_numbered(self._driver.wrapper.shield.observation_space, "seen", columns)
            best[rows] = self._best_safe(trees.take(seen, reached[rows]), outputs[rows])
        targets = sample.returns + sample.discounts * self._q(outputs, best)
        estimates = self.network.forward(self._tensor(columns["features"][sample.slots]))
        actions = self._tensor(columns["action"][sample.slots])
        return self._q(estimates, actions), self._tensor(targets), None
