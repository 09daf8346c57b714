"""Stay where the model is sure, and trust it less once the world has left it behind."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit import Constraint, Outcome
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import observation_set
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.model import DVAE
from shieldkit_plugins.models.dvae.plugin import UsesModel
from shieldkit_plugins.models.dynamics import UNTRIED
from shieldkit_plugins.models.fitting.conformal import conformal_bound

# A step is surprising if its error is this many times the held-out 99th percentile.
_SURPRISING = 2.0
# Evidence of drift rises by 1 with each surprising step, and falls by `_FADING` with any other.
_FADING, _ALARM, _MOST_EVIDENCE = 0.25, 5.0, 10.0
_EVIDENCE, _DRIFTED, _PAST = range(3)  # the places in its state
# A state this share of the whole log's range outside that range is always blocked.
_FAR = 0.25


class Uncertainty(UsesModel, Constraint):
    """Blocks steps about which the model is less sure than it was on nearly all held-out ones.

    It also blocks any state that is a quarter of the log's range outside that range. In an
    unfamiliar state it blocks every action, so the shield needs a fallback.

    After each step the prediction is compared with the outcome. Five surprising steps in close
    succession are logged as a model error. The threshold then falls to that of a typical step,
    until the errors have ceased or the episode ends. It never raises `WrongModel`. An error that
    the fitted delay or lag explains is no surprise, and nor are the steps before those are known.

    Args:
        model: A fitted DVAE.
        false_alarm_rate: The share of steps like the log's that may be blocked. It needs at least
            its inverse in held-out steps. It holds only if the log has enough episodes to show how
            they differ, as in their set points.
        name: The constraint's name in decisions and in the audit log.
    """

    watches = True

    def __init__(
        self, model: DVAE, false_alarm_rate: float = 0.01, name: str = "uncertainty"
    ) -> None:
        super().__init__(model, name)
        self.false_alarm_rate = OptionChecks("constraint", name).number(
            "false_alarm_rate", false_alarm_rate, "between 0 and 1", lambda x: 0 < x < 1
        )
        self.threshold = model.threshold(self.false_alarm_rate)
        calibration = model.calibration
        self.cautious_threshold = min(self.threshold, conformal_bound(calibration.doubts, 0.5))
        low, high = calibration.seen
        self._covered = (low + high) / 2, np.where(high > low, (0.5 + _FAR) * (high - low), np.inf)
        self._surprising = _SURPRISING**2 * float(calibration.rare_surprise)

    def cost(self, observations: Any, actions: Array) -> Array:
        model, (middle, reach) = self.model, self._covered
        states, controls = model.inputs(observations, actions)
        doubts = model.doubt(states, controls, model.predictor.forecast(states, controls))
        # One odd held-out episode can raise the threshold a long way, but not this far.
        far = (np.abs(states - middle) / reach).max(axis=1)
        costs: Array = np.maximum(doubts / self._thresholds(), np.where(far > 1, far, 0.0)) - 1
        return costs

    def initial_state(self) -> Array:
        stepper = self.model.step_model.stepper
        kept = stepper.memory_size + stepper.delay * len(self.model.coding.action_mean)
        return np.zeros(_PAST + (1 + kept if kept else 0))

    def observe(self, outcome: Outcome) -> Array:
        surprise, past = self._surprise(outcome, self.state[:, _PAST:])
        # An episode's last observation often shows a reset or a wreck, and not the dynamics.
        weight = np.where(surprise <= max(self._surprising, 1.0), -_FADING, 1.0) * ~outcome.done
        evidence = np.clip(self.state[:, _EVIDENCE] + weight, 0, _MOST_EVIDENCE)
        before = self.state[:, _DRIFTED] > 0
        drifted = (evidence >= _ALARM) | (before & (evidence > 0))
        for row in np.flatnonzero(drifted & ~before).tolist():
            outcome.report(
                f"the world has drifted from the model: its errors are {_times(surprise[row])} "
                "their usual size. The shield now allows only familiar steps; fit a new log",
                row,
                covered=True,
            )
        return np.column_stack([evidence, drifted, past])

    def explain(self, observation: Any, action: Any) -> str:
        coding = self.model.coding
        batch = observation_set(coding.observation_space).lift(observation)
        state, doubt = coding.states(batch), self.model.uncertainty(batch, np.array([action]))[0]
        limit = self._thresholds()[0]
        words = f"the model is {doubt:.3g} times as unsure as usual, and {limit:.3g} is the limit"
        if self.model.untried(np.array([action]))[0]:
            return UNTRIED
        if self.state[0, _DRIFTED]:
            words += " since the world drifted"
        beyond = coding.beyond(state)[0]
        if beyond[at := int(beyond.argmax())] > 0:
            words += (
                f"; element {at} of the observation is {state[0, at]:.4g}, and the log covers "
                f"{coding.least[at]:.4g} to {coding.most[at]:.4g}"
            )
        return words

    def _surprise(self, outcome: Outcome, past: Array) -> tuple[Array, Array]:
        """Return the outcome's surprise, and the past that follows it.

        The network reads no earlier step, so on a plant with a delay or a lag it errs under any new
        controller. There a step is only as surprising as the stepper finds it too. The past is the
        number of steps so far, the stepper's memory, and the controls that have yet to act.
        """
        model, stepper = self.model, self.model.step_model.stepper
        given = outcome.observation, outcome.action
        surprise = model.surprise(*given, outcome.next_observation)
        if not past.shape[1]:
            return surprise, past
        states, controls = model.inputs(*given)
        age, memory, pending = np.hsplit(past, [1, 1 + stepper.memory_size])
        acting, pending = np.hsplit(np.hstack([pending, controls]), [controls.shape[1]])
        predicted = stepper.step(states, acting, memory)
        errors = model.coding.states(outcome.next_observation) - predicted
        errors[age[:, 0] < stepper.steps_read] = 0.0
        if stepper.history:
            memory = stepper.remember(states, acting, memory)
        surprise = np.minimum(surprise, model.calibration.surprise(errors))
        return surprise, np.hstack([age + 1, memory, pending])

    def _thresholds(self) -> Array:
        return np.where(self.state[:, _DRIFTED] > 0, self.cautious_threshold, self.threshold)


def _times(surprise: float) -> str:
    return f"{np.sqrt(2 * surprise):,.0f} times"
