"""Choosing the model that a shield rolls out, and bounding its error on steps that it never saw."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.predictor import Predictor
from shieldkit_plugins.models.dvae.step_model import Bounds, StepModel, Stepper
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.fitting.conformal import conformal_bound
from shieldkit_plugins.models.fitting.coverage import Coverage
from shieldkit_plugins.models.fitting.lags import (
    MAX_PAST_STATES,
    Series,
    find_timing,
    history_needed,
    thinned,
)
from shieldkit_plugins.models.fitting.terms import NEGLIGIBLE, Terms, fit_terms

#: Up to this many elements and action features, there is a polynomial and bounds have slopes.
MAX_VARIABLES = 96
#: A bound is this many times the error that all but this share of unseen steps stay within.
WIDENING, MISS_RATE = 1.5, 0.002
#: However exact the fit, a lasting error of this share of a step's usual change is allowed for.
FLOOR = 0.002
#: For each half of the log's range beyond it, a bound grows by this share of the element's usual
#: change in a step, and by this share of itself.
GROWTH, OWN_GROWTH = 0.05, 0.1
# The errors that last are measured as means over this many steps.
_RUN = 10
# The network, which is far slower, and history, must each bring the errors down to this share.
_WORTH_A_NETWORK, _WORTH_A_HISTORY = 0.85, 0.97
# This share of a bound is the same everywhere, since its slopes are only an estimate.
_FLAT = 0.25
# Each typical state is the mean of a few logged ones, so that none is a row of the log.
_TYPICAL, _BLENDED = 64, 4
_MOST_PAIRED = 64

TRAINING, VALIDATION, HELD_OUT = range(3)


class _Log(NamedTuple):
    """Steps, the part that each belongs to, and the same in the form that finds lags."""

    steps: Steps
    parts: Array
    series: Series

    def rows(self, stepper: Stepper, *parts: int) -> Array:
        """Return the usable steps of these parts that have all the past that a stepper reads."""
        old = self.series.age >= stepper.steps_read
        return thinned(np.flatnonzero(self.series.usable & old & np.isin(self.parts, parts)))

    def inputs(self, stepper: Stepper, rows: Array, age: int | None = None) -> tuple[Array, ...]:
        """Return the states, the controls that act, and the memory of the last `age` steps."""
        states, controls = self.steps.states, self.steps.controls
        memory = np.zeros((len(rows), stepper.memory_size))
        for back in range(stepper.history if age is None else age, 0, -1):
            memory = stepper.remember(
                states[rows - back], controls[rows - back - stepper.delay], memory
            )
        return states[rows], controls[rows - stepper.delay], memory

    def errors(self, stepper: Stepper, rows: Array, age: int | None = None) -> Array:
        """Return the errors in the elements of the observation, where nothing is one-hot."""
        predicted = stepper.step(*self.inputs(stepper, rows, age))
        return _elements(stepper, self.steps.following[rows]) - _elements(stepper, predicted)


def fit_step_model(predictor: Predictor, steps: Steps, parts: Array) -> StepModel:
    """Fit to steps in the log's order. `parts` says which train, validate and are held out."""
    coding = predictor.coding
    log = _Log(steps, parts, steps.series(coding))
    stepper = _chosen(predictor, log)

    amounts = (coding.action_mean + steps.controls / coding.action_factor)[:, ~coding.choices]
    rows = np.flatnonzero(steps.age >= stepper.delay)
    visited = np.hstack([steps.states[rows], amounts[rows - stepper.delay]])
    whole = np.append(coding.whole, np.zeros(amounts.shape[1], bool))
    drawn = np.random.default_rng(0).integers(len(steps), size=(_BLENDED, _TYPICAL))
    typical = steps.states[drawn].mean(axis=0)
    return StepModel(stepper, _bounds(stepper, log), Coverage.of(visited, whole), typical)


def _chosen(predictor: Predictor, log: _Log) -> Stepper:
    """Return the simplest stepper that no other clearly beats on the validation steps."""
    coding, series = predictor.coding, log.series
    columns = np.hstack([series.states[:1], series.controls[:1]]).shape[1]
    bare = Stepper(coding, predictor, Terms.none(len(coding.mean)), np.zeros(columns))
    if columns > MAX_VARIABLES:
        return bare
    variables = np.hstack([series.states, series.controls])
    low, high = variables.min(axis=0), variables.max(axis=0)
    switches = ((variables == low) | (variables == high)).all(axis=0) & (high > low)
    bare = replace(bare, origin=np.where(switches, low, 0.0))
    floor = NEGLIGIBLE * series.size

    def left_by(stepper: Stepper, rows: Array) -> Array:
        predicted = stepper.step(*log.inputs(stepper, rows))
        left: Array = (log.steps.following[rows] - predicted) * coding.factor
        return left

    def fitted(stepper: Stepper) -> Stepper:
        stepper = replace(stepper, terms=bare.terms)
        rows = log.rows(stepper, TRAINING, VALIDATION)
        inputs, unseen = stepper.variables(*log.inputs(stepper, rows)), log.parts[rows] != TRAINING
        terms = fit_terms(inputs, left_by(stepper, rows), unseen, switches, floor)
        return replace(stepper, terms=terms)

    def better(new: Stepper, old: Stepper, share: float) -> Stepper:
        rows = log.rows(new, VALIDATION)
        if not len(rows) or not series.size.any():
            return old
        after, before = (
            (np.abs(left_by(each, rows)).mean(axis=0) + 10 * floor)[series.size > 0]
            for each in (new, old)
        )
        gains = after / before
        return new if np.log(gains).mean() < np.log(share) or gains.min() < share / 2 else old

    delay = find_timing(series).delay
    best = fitted(replace(bare, network=None, delay=delay))
    if not delay:
        best = better(fitted(bare), best, _WORTH_A_NETWORK)
    explained = np.zeros_like(series.changes)
    explained[series.rows] = series.changes[series.rows] - left_by(best, series.rows)
    if history := history_needed(series, explained, delay):
        past = {"past_states": min(history, MAX_PAST_STATES), "past_actions": history}
        best = better(_trimmed(fitted(replace(best, **past))), best, _WORTH_A_HISTORY)  # type: ignore[arg-type]
    return best


def _trimmed(stepper: Stepper) -> Stepper:
    """Return the same stepper with no more of a memory than its terms read."""
    n, m, factors = len(stepper.coding.mean), len(stepper.coding.action_mean), stepper.terms.factors
    end = n + m * (1 + stepper.past_actions)  # of the controls, among the variables
    past_actions = max(0, math.ceil((factors[factors <= end].max(initial=0) - n - m) / m))
    past_states = max(0, math.ceil((factors.max(initial=0) - end) / n))
    factors = np.where(factors > end, factors - m * (stepper.past_actions - past_actions), factors)
    terms = Terms(factors, stepper.terms.weights)
    return replace(stepper, terms=terms, past_states=past_states, past_actions=past_actions)


def _bounds(stepper: Stepper, log: _Log) -> Bounds:
    seen, unseen = log.rows(stepper, TRAINING, VALIDATION), log.rows(stepper, HELD_OUT)
    if len(unseen) < _RUN:  # no held-out episode is long enough for the history
        unseen = seen
    least, slopes = _error_scale(stepper, log, seen)
    rate = max(MISS_RATE, 1 / (len(unseen) + 1))

    def largest(values: Array) -> Array:
        return np.array([conformal_bound(column, rate) for column in np.abs(values).T])

    scale = least + _features(stepper, log, unseen)[:, : len(slopes)] @ slopes
    ratios = log.errors(stepper, unseen) / scale
    once, means = largest(ratios), ratios.copy()
    for later in range(1, _RUN):
        means += np.roll(ratios, -later, axis=0)
    factor, usual = WIDENING * once, WIDENING * once * scale.mean(axis=0)
    lasting = np.divide(largest(means / _RUN), once, out=np.ones_like(once), where=once > 0)
    lasting = np.minimum(lasting, 1.0)
    opening = [WIDENING * largest(log.errors(stepper, unseen, a)) for a in range(stepper.history)]
    before, after = (_elements(stepper, s[seen]) for s in (log.steps.states, log.steps.following))
    change = np.sqrt(np.square(after - before).mean(axis=0))
    # Whole numbers cannot be a little off.
    floor = FLOOR * change * (before != np.rint(before)).any(axis=0)
    lasting = np.divide(lasting * usual + floor, usual + floor, out=lasting, where=floor > 0)
    return Bounds(
        factor * least + floor,
        factor * slopes,
        usual + floor,
        np.maximum(np.reshape(opening, (-1, len(least))) - usual, 0.0),
        lasting,
        GROWTH * change + OWN_GROWTH * usual,
        _apart(stepper, log),
    )


def _error_scale(stepper: Stepper, log: _Log, rows: Array) -> tuple[Array, Array]:
    """Fit the size of the error to those of the variables. No weight is below 0."""
    sizes, features = np.abs(log.errors(stepper, rows)), _features(stepper, log, rows)
    mean = sizes.mean(axis=0)
    # An element that was never wrong here may be so in the held-out steps.
    mean += 1e-12 * (1 + np.abs(_elements(stepper, log.steps.states[rows])).mean(axis=0))
    if features.shape[1] > MAX_VARIABLES:
        return mean, np.zeros((0, len(mean)))
    basis, triangle = np.linalg.qr(np.hstack([np.ones((len(rows), 1)), features]))
    weights = np.array([nnls(triangle, each @ basis)[0] for each in (sizes / mean).T]).T
    weights *= (1 - _FLAT) * mean
    return weights[0] + _FLAT * mean, weights[1:]


def _features(stepper: Stepper, log: _Log, rows: Array) -> Array:
    return np.abs(stepper.variables(*log.inputs(stepper, rows)[:2]))


def _elements(stepper: Stepper, states: Array) -> Array:
    coding = stepper.coding
    return Layout(coding.observation_space).flatten(coding.observations(states))


def _apart(stepper: Stepper, log: _Log) -> Array:
    """Return which choices of different axes were never made together, or never at all."""
    coding = stepper.coding
    if not 0 < coding.choices.sum() <= _MOST_PAIRED:
        return np.zeros((0, 0))
    features = coding.action_mean + log.steps.controls / coding.action_factor
    chosen = np.rint(features[:, coding.choices])
    axes = np.repeat(np.arange(len(coding.actions.sizes)), coding.actions.sizes)
    possible = (axes[:, None] != axes) | np.eye(len(axes), dtype=bool)
    apart: Array = (chosen.T @ chosen == 0) & possible
    return apart.astype(np.float64) if apart.any() else np.zeros((0, 0))
