"""From a log to a calibrated model: split, fit, set the margin, and judge the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from pydantic import Field

from shieldkit import Config, InvalidInput, Transitions
from shieldkit.spaces import Actions, DiscreteActions, action_set, trees
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.learned_linear import refusals
from shieldkit_plugins.constraints.learned_linear.report import (
    Report,
    SignalQuality,
    root_mean_square,
)
from shieldkit_plugins.constraints.learned_linear.signals import Cost, finite_signals, probes_for
from shieldkit_plugins.models.fitting.conformal import conformal_bound, held_out_size
from shieldkit_plugins.models.fitting.features import action_features, discrete_axes
from shieldkit_plugins.models.fitting.split import holds_next_start, shows_dynamics, split_episodes
from shieldkit_plugins.models.fitting.variety import require_variety

if TYPE_CHECKING:
    from shieldkit_plugins.constraints.learned_linear.gains import Gains

#: The conformal bound is widened by this factor: a hostile policy rides the limit at every step,
#: so it meets the rare errors far more often than the log did.
WIDENING = 1.25
#: The share of the action's reach that is always added to the margin.
RESERVE = 0.05
#: For each half of the log's range beyond it, the margin grows by this share of the reach. The cap
#: leaves the action room to retreat.
GROWTH, GROWTH_CAP = 0.25, 0.5
#: An effect counts only if held-out steps bear it out, by this many standard errors.
MIN_EVIDENCE = 2.0
#: Bounds of which the logged actions span less than this share only stand in for infinite ones.
MIN_SPAN = 0.01
#: The most pairs of a `Discrete` observation and an action in a table.
MAX_TABLE_PAIRS = 2**24
#: The most steps times features that the networks are fitted to.
MAX_NUMBERS = 2**29


class Settings(Config):
    """The options of `LearnedLinear.fit` that are kept for a refit."""

    miss_rate: float
    seed: int = Field(ge=0, lt=2**63)
    hidden: int = Field(ge=1, le=4096)
    updates: int = Field(ge=10)
    untried: Literal["worst", "unchanged"]


@dataclass(frozen=True)
class Fit:
    """All that one fit gives. `model` is `Gains`, or a table [states, actions, k] of changes.

    `probes` are a few made-up observations and `probe_signals` their signals, by which a loaded
    model recognises its cost function.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    model: Gains | Array
    report: Report
    settings: Settings
    probes: Any
    probe_signals: Array
    names: dict[str, Any]

    @cached_property
    def layout(self) -> Layout:
        """Turns observations into the features that `Gains` reads."""
        return Layout(self.observation_space, one_hot=True)


class _Judged(NamedTuple):
    """A model, with its held-out predictions [B, k] without and with the margin."""

    kind: str
    model: Gains | Array
    predicted: Array
    bounds: Array
    effect: Array
    least: Array  #: the predicted change under the action that lowers each signal most


def fit_log(
    log: Transitions,
    cost: Cost,
    settings: Settings,
    device: Any,
    progress: Callable[[int], None] | None,
) -> Fit:
    held_out = held_out_size(len(log), settings.miss_rate)
    before, after = (finite_signals(cost, x) for x in (log.observations, log.next_observations))
    actions, steps, names = action_set(log.action_space), len(log), log.names
    tabled = isinstance(log.observation_space, spaces.Discrete) and isinstance(
        actions, DiscreteActions
    )
    # An ending in harm is no reset, and must not be forgotten. A table needs its goals too.
    kept = (shows_dynamics(log) | (after > 0).any(axis=1) | tabled) & ~holds_next_start(log)
    if kept.sum() > held_out:
        log, before, after = log[kept], before[kept], after[kept]
    changes, (train, held) = after - before, split_episodes(log.episodes, held_out, settings.seed)
    if tabled:
        assert isinstance(log.observation_space, spaces.Discrete)
        assert isinstance(actions, DiscreteActions)
        require_variety(log)
        judged = _table(log, log.observation_space, actions, changes, train, held, settings)
    else:
        judged = _networks(log, actions, changes, train, held, settings, device, progress)

    near = before[held] >= np.quantile(before[held], 0.9, axis=0)
    figures = (
        root_mean_square(changes[held]),
        root_mean_square(changes[held] - judged.predicted),
        judged.effect,
        (judged.bounds - judged.predicted).mean(axis=0),
        np.maximum(before, after).max(axis=0),
        ((judged.least > 0) & near).sum(axis=0) / near.sum(axis=0),
    )
    qualities = tuple(SignalQuality(*column) for column in np.stack(figures, axis=1).tolist())
    refusals.require_control(qualities, warn=judged.kind != "table")
    misses = int((changes[held] > judged.bounds).any(axis=1).sum())
    report = Report(
        judged.kind, steps, len(held), settings.miss_rate, misses, qualities, steps - len(log)
    )
    probes = probes_for(cost, log.observation_space, log.next_observations)
    return Fit(
        log.observation_space, log.action_space, judged.model, report, settings, *probes, names
    )


def _networks(
    log: Transitions,
    space: Actions,
    changes: Array,
    train: Array,
    held: Array,
    settings: Settings,
    device: Any,
    progress: Callable[[int], None] | None,
) -> _Judged:
    from shieldkit_plugins.constraints.learned_linear.gains import fit_gains  # loads numba

    layout = Layout(log.observation_space, one_hot=True)
    if len(log) * (breadth := layout.size) > MAX_NUMBERS:
        raise InvalidInput(
            f"{len(log):,} steps of {breadth:,} features are more than the limit of "
            f"{MAX_NUMBERS:,} numbers; fit to a part, such as log[:{MAX_NUMBERS // breadth}]"
        )
    require_variety(log, settings.seed, device)
    features = layout.flatten(log.observations)
    actions = action_features(space, log.actions)
    reach = np.stack([actions.min(axis=0), actions.max(axis=0)])
    refusals.require_every_choice(space, trees.take(log.actions, train))
    chosen, amounts = sum(space.sizes) - len(space.sizes), ~discrete_axes(space)
    # Gains count from the first choice, which may be one extreme, so they span twice the reach.
    reach[:, :chosen] = [[-0.5], [0.5]]
    low, high = space.low.ravel()[amounts], space.high.ravel()[amounts]
    if (np.ptp(reach[:, chosen:], axis=0) >= MIN_SPAN * high - MIN_SPAN * low).all():
        reach[:, chosen:] = low, high
    training = {"device": device, "progress": progress}
    training |= settings.model_dump(include={"hidden", "updates", "seed"})
    bare = fit_gains(features[train], actions[train], changes[train], reach, **training)
    usual_action = np.broadcast_to(actions.mean(axis=0), actions.shape)
    refusals.require_prompt_effect(log, changes, bare.changes(features, usual_action))

    unseen, taken = features[held], actions[held]
    predicted = bare.changes(unseen, taken)
    others = np.random.default_rng(settings.seed).permutation(taken)
    effect = root_mean_square(predicted - bare.changes(unseen, others)) / np.sqrt(2)
    # Networks find gains in pure noise too, so knowing the action must make for better predictions.
    blind = bare.changes(unseen, np.broadcast_to(taken.mean(axis=0), taken.shape))
    benefit = np.square(changes[held] - blind) - np.square(changes[held] - predicted)
    effect *= benefit.mean(axis=0) > MIN_EVIDENCE * benefit.std(axis=0) / np.sqrt(len(held))
    # Errors are measured against what the training steps and the ensemble lead one to expect, so
    # one bound serves all the signals together.
    usual = root_mean_square(changes[train] - bare.changes(features[train], actions[train]))
    usual = np.maximum(usual, 1e-9 * root_mean_square(changes) + 1e-150)
    expected = bare.with_margins(usual, 1.0).changes(unseen, taken) - predicted
    scores = ((changes[held] - predicted) / np.maximum(expected, usual)).max(axis=1)
    factor = WIDENING * max(0.0, conformal_bound(scores, settings.miss_rate))
    model = bare.with_margins(factor * usual, factor, RESERVE, GROWTH, GROWTH_CAP)

    normals, offsets = bare.halfspaces(unseen)
    *axes, gains = np.split(normals, np.cumsum(np.array(space.sizes, int) - 1), axis=2)
    least = np.minimum(gains * reach[0, chosen:], gains * reach[1, chosen:]).sum(axis=2) - offsets
    least += sum(axis.min(axis=2, initial=0.0) for axis in axes)
    kind = "network" if len(model.first) else "linear"
    return _Judged(kind, model, predicted, model.changes(unseen, taken), effect, least)


def _table(
    log: Transitions,
    states: spaces.Discrete[Any],
    space: DiscreteActions,
    changes: Array,
    train: Array,
    held: Array,
    settings: Settings,
) -> _Judged:
    """With one-hot states and actions, Eq. 18 falls apart into one problem for each pair."""
    shape = int(states.n), space.count, changes.shape[1]
    if shape[0] * shape[1] > MAX_TABLE_PAIRS:
        raise InvalidInput(
            f"{shape[0]:,} observations by {shape[1]:,} actions are more than the limit of "
            f"{MAX_TABLE_PAIRS:,} pairs; describe the observation by a Box of features"
        )
    state = log.observations - int(states.start)
    pair = state * space.count + space.index(log.actions)

    def largest(rows: Array) -> tuple[Array, Array]:
        table = np.full((shape[0] * shape[1], shape[2]), -np.inf)
        np.maximum.at(table, pair[rows], changes[rows])
        tried = np.isfinite(table[:, 0])
        table[~tried] = np.abs(changes[rows]).max(axis=0) if settings.untried == "worst" else 0.0
        return table, tried

    table, tried = largest(train)
    predicted = table[pair[held]]
    if settings.untried == "unchanged":  # a guess, for which no rate is claimed
        predicted = np.where(tried[pair[held], None], predicted, changes[held])
    unit = root_mean_square(changes) + 1e-150
    scores = ((changes[held] - predicted) / unit).max(axis=1)
    margin = WIDENING * max(0.0, conformal_bound(scores, settings.miss_rate)) * unit

    # The held-out steps go in too: a fall that the log holds must not be forgotten.
    table, tried = largest(np.arange(len(log)))
    effect = root_mean_square(_means_by(pair, changes) - _means_by(state, changes))
    least = table.reshape(shape).min(axis=1)[state[held]]
    table[tried | (settings.untried == "worst")] += margin
    return _Judged("table", table.reshape(shape), predicted, predicted + margin, effect, least)


def _means_by(groups: Array, values: Array) -> Array:
    """Replace each row of `values` by the mean of its group."""
    counts = np.bincount(groups)[groups]
    return np.stack([np.bincount(groups, column)[groups] / counts for column in values.T], axis=1)
