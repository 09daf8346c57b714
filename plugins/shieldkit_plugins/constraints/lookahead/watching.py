"""Comparing each outcome with its prediction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit import Outcome
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.errors import CAP_OF_DECLARED, WIDENING, Errors
from shieldkit_plugins.constraints.lookahead.known import Known
from shieldkit_plugins.constraints.lookahead.model import Model, costs_and_rounding


class Watch:
    """Reports the outcomes that break the bounds, and widens those.

    Args:
        tolerance: For each element, the error that the margins are there for.
        margins: Gives the margin of each of so many costs, or is None if all are zero.
    """

    def __init__(
        self,
        model: Model,
        errors: Errors,
        tolerance: Array,
        margins: Callable[[int], Array] | None,
        known: Known | None = None,
    ) -> None:
        self._model, self._errors, self._tolerance = model, errors, tolerance
        self._margins, self._known = margins, known

    def __call__(
        self,
        outcome: Outcome,
        before: Array,
        actions: Array,
        can_act: Callable[[], bool],
        drift: Array | None = None,
    ) -> None:
        """Judge an outcome of the flat `actions`, which under a delay are earlier ones.

        Args:
            before: The model's states.
            drift: The running means of a fitted model's errors, which it brings up to date.
        """
        model, errors, space = self._model, self._errors, self._model.executable
        seen = model.layout.flatten(outcome.next_observation, len(before))
        predicted = model.observed(model.advance(before, executed := space(actions)))
        errors.expect(abs(predicted - (was := model.observed(before))))
        excess, rounding, tolerance, within = self._excess(was, predicted, seen)
        if (known := self._known) is not None:
            doubts = model.doubts(before, executed)
            errors.lift_cap(CAP_OF_DECLARED * doubts[:, : known.size].min(axis=0))
            excess -= known.bound(doubts, known.constants[None])
            rows = ~np.asarray(outcome.done) & (
                (space.low <= actions) & (actions <= space.high)
            ).all(axis=1)
            slack = (rounding + errors.noise + tolerance + errors.disturbance)[rows]
            given = doubts[rows], (seen - predicted)[rows], slack
            if drift is not None:
                drift[rows], lasting = known.drift(*given, drift[rows])
                excess[rows] = np.maximum(excess[rows], lasting)
            known.learn(*given, errors.cap)
        beyond = excess - tolerance > errors.lasting
        for row in np.flatnonzero(beyond.any(axis=1)).tolist():
            # A plant may or may not clip an action outside its bounds, as in shadow mode.
            if ((actions[row] < space.low) | (actions[row] > space.high)).any():
                continue
            # An episode's last observation may show a wreck or a reset, and not the dynamics.
            if outcome.done[row] and not self._harmed_unforeseen(predicted[row], seen[row]):
                continue
            error = excess[row] - model.amplified(before[row], executed[row], errors.noise)
            unexplained = error - np.broadcast_to(tolerance, excess.shape)[row]
            if not (wrong := unexplained > errors.lasting).any():
                continue
            bound, error = errors.disturbance, np.where(wrong, error, 0.0)
            if within is not None and within[row]:  # a margin says that such errors are expected
                errors.lift_cap(WIDENING * error)
            covered = errors.cover(error, can_act)
            if (broke := error > bound).any():
                past_cap = broke & (error > errors.cap)
                at = int((error * (past_cap if past_cap.any() else broke)).argmax())
                action = model.actions.argument(actions[row].reshape(1, *model.actions.shape))
                told = (
                    f"after action {show(trees.row(action, 0))}, element {at} of the observation "
                    f"was {seen[row, at]:.8g}, where step predicted {predicted[row, at]:.8g}; "
                )
                outcome.report(told + self._remedy(covered, error[at], at), row, covered=covered)

    def surprised(self, before: Array, actions: Array, seen: Array) -> Any:
        """Return whether one outcome of a plain model is beyond the bounds. Export traces this."""
        model, errors = self._model, self._errors
        predicted = model.advance(before, actions)
        excess, _, tolerance, _ = self._excess(before, predicted, seen)
        error = excess[0] - model.amplified(before[0], actions[0], errors.noise)
        return (error - tolerance > errors.disturbance).any(keepdims=True)

    def _excess(self, was: Array, predicted: Array, seen: Array) -> tuple[Array, Array, Array, Any]:
        """Return the errors beyond rounding and noise, that rounding, and what is tolerated.

        With them comes `_within_margins`.
        """
        model, real = self._model, self._model.layout.real
        scale = (np.maximum(abs(was), abs(seen)) * real).max(axis=1, keepdims=True)
        rounding = model.rounding * np.maximum(scale, model.unit[: seen.shape[1]]) * real
        tolerance, within = self._tolerance, self._within_margins(predicted, seen)
        if within is not None:  # an error that has used up a whole margin is not tolerated
            tolerance = np.where(within | (tolerance == np.inf), tolerance, 0.0)
        return abs(seen - predicted) - rounding - self._errors.noise, rounding, tolerance, within

    def _remedy(self, covered: bool, error: float, at: int) -> str:
        if covered:
            bounds = show([float(f"{bound:.3g}") for bound in self._errors.disturbance])
            return f"the disturbance that it allows for is now {bounds}"
        cap = self._errors.cap[at]
        why = f"is beyond the cap of {cap:.3g}" if error > cap else "would leave no safe action"
        if self._known is not None:
            return f"such an error {why}. Fit the model to a newer log"
        return (
            f"such an error {why}. Correct the model, or give it the `delay`, `disturbance` and "
            "`noise` that `shieldkit check` measures. If no harm depends on this element, give it "
            "a `tolerance` of inf"
        )

    def _within_margins(self, predicted: Array, seen: Array) -> Array | None:
        """Return the rows [B, 1] whose error raised no cost by more than its margin."""
        if self._margins is None:
            return None
        both, rounding = costs_and_rounding(
            self._model, self._model.blank(np.concatenate([predicted, seen]))
        )
        expected, costs = np.split(both, 2)
        allowed = expected + rounding[: len(seen)] + self._margins(both.shape[1])
        allowed = np.where(expected == -np.inf, 0.0, allowed)  # a new limit need only hold
        within: Array = np.logical_not((costs > allowed).any(axis=1, keepdims=True))
        return within

    def _harmed_unforeseen(self, predicted: Array, seen: Array) -> bool:
        expected, costs = self._model.costs(np.array([predicted, seen]))
        return bool((costs > 0).any() and not (expected > 0).any())
