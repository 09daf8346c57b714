"""A discrete-time control barrier function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.option_checks import OptionChecks
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.predictive import Predictive
from shieldkit_plugins.models.dynamics import UNTRIED

_SAMPLES = 256


class Barrier(Predictive):
    """Lets each cost close at most a share of its distance to zero in one step.

    An action is allowed if `cost(step(obs, action)) <= (1 - rate) * cost(obs)`. Costs that start
    at or below zero then stay there, as long as some action meets the condition. From above zero,
    they must shrink at the same rate.

    Args:
        step: `step(observations, actions)` predicts the next observations, for a batch.
        cost: `cost(observations)` gives [B] or [B, k]; `<= 0` is safe. The action must affect its
            next value, so a limit on position needs a term for velocity.
        rate: Above 0 and at most 1. Lower slows down sooner; 1 only keeps the next step safe.
        margin: How far disturbances and model error may raise the costs in one step: a number, or
            one for each cost. The predicted costs stay that far below zero.
        tolerance, rounding, labels: As for `BackupRollout`.
    """

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        rate: float,
        *,
        margin: ArrayLike | None = None,
        tolerance: ArrayLike | None = None,
        rounding: float | None = None,
        labels: Sequence[str] | None = None,
        name: str = "barrier",
    ) -> None:
        check = OptionChecks("constraint", name)
        self.rate = check.number("rate", rate, "above 0 and at most 1", lambda x: 0 < x <= 1)
        super().__init__(step, cost, margin, tolerance, rounding, labels, name)

    def cost(self, observations: Any, actions: Array) -> Array:
        """Return how far each predicted cost is above its ceiling, [B, k]."""
        _, after, ceiling = self._judged(
            self._model.layout.flatten(observations, len(actions)), actions.copy()
        )
        return self._vouched(_excess(after, ceiling), actions)

    def explain(self, observation: Any, action: Any) -> str:
        if self._dynamics.untried(np.array([action]))[0]:
            return UNTRIED
        now, after, ceiling = self._judged(self._lifted(observation), np.array([action]))
        at = int(_excess(after, ceiling).argmax())
        verb = "is violated" if after[0, at] > 0 else "is neared too fast"
        return (
            f"{self._label(at, now.shape[1])} {verb} at the next step: it goes from "
            f"{now[0, at]:.4g} to {after[0, at]:.4g}, and may go to {ceiling[0, at]:.4g} at most"
        )

    def findings(self) -> list[str]:
        """Name the costs that change in a step, but that no action has any effect on."""
        model = self._model
        space = model.actions.space
        states = model.layout.flatten(self._samples(_SAMPLES), _SAMPLES)
        actions = model.executable(self._drawn(space, _SAMPLES))
        now, first, _ = self._judged(states, actions.copy())
        _, second, _ = self._judged(states, actions[::-1].copy())
        helpless = (first == second).all(axis=0) & (first > now).any(axis=0)
        return [
            f"no action affects {self._label(column, len(helpless))} at the next step, so a "
            "barrier cannot hold it; add a term for its velocity, or use BackupRollout"
            for column in np.flatnonzero(helpless).tolist()
        ]

    def _judged(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Return the costs now, the predicted ones, and the ceiling on those, each [B, k]."""
        model, size = self._model, len(states)
        with np.errstate(all="ignore"):
            both = np.concatenate([states, model.advance(states, actions)])
            costs, rounding = model.costs_and_rounding(both)
            now, rounding, margin = costs[:size], rounding[size:], self._margins(costs.shape[1])
            decayed = (1 - self.rate) * now if self.rate < 1 else np.zeros_like(now)
            # Rounding may carry a cost a little past where it was sent. Standing still there must
            # stay allowed, since there may be no way back.
            edge = np.minimum(np.maximum(now + margin, -rounding), -rounding / 2) - margin
            ceiling = np.where(now > 0, decayed - margin, np.minimum(decayed, edge))
        return now, costs[size:], ceiling


def _excess(after: Array, ceiling: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.where(after == -np.inf, after, after - ceiling)
