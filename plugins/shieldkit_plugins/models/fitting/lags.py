"""When actions take effect, and how much of the past a prediction needs.

A controller's action follows from what it has seen, and so does the plant's next step. Only the
part of an action that nothing earlier predicts can tell an effect from a habit. So regressors are
taken oldest first, and each is credited only with what the earlier ones leave unexplained.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shieldkit import Transitions
from shieldkit.spaces import action_set
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.fitting.features import action_features, standardised
from shieldkit_plugins.models.fitting.split import ages, shows_dynamics
from shieldkit_plugins.models.fitting.terms import NEGLIGIBLE

#: The most earlier actions and earlier observations that are looked at.
MAX_PAST_ACTIONS, MAX_PAST_STATES = 32, 4
_MOST_ROWS, _MOST_COLUMNS, _ROWS_PER_COLUMN = 6000, 400, 8
# Of an observation too wide to look back in, this many elements are kept. It may have the second
# number of them.
_TELLING, _WIDEST = 8, 1024
# An effect counts at this many standard errors, if it is also this share of a step's change.
_EVIDENCE, _LEAST_EFFECT = 4.5, 0.02
# A standardised regressor with a deviation below this, beside the earlier ones, repeats them.
_REPEATED = 1e-5
# History is needed if it explains this share of the remaining variance on average, or the second
# share of one element's. As little is kept as comes within the third factor of the least error.
_USUAL_GAIN, _SINGLE_GAIN, _NEARLY = 0.1, 0.5, 1.1


@dataclass(frozen=True)
class Series:
    """Steps in the log's order.

    Attributes:
        states, controls: Standardised observations [N, n] and features of the actions [N, m].
        changes: What is to be predicted, [N, k].
        age: How many steps lead up to each without a break.
        usable: Which steps show the dynamics.
    """

    states: Array
    controls: Array
    changes: Array
    age: Array
    usable: Array

    @classmethod
    def of(cls, log: Transitions) -> Series | None:
        """Return the changes of a log's observation, or None if it is too wide to look back in."""
        layout = Layout(log.observation_space, one_hot=True)
        if layout.size > _WIDEST:
            return None
        before, after = layout.flatten(log.observations), layout.flatten(log.next_observations)
        states, _, factor = standardised(before)
        controls = standardised(action_features(action_set(log.action_space), log.actions))[0]
        changes = (after - before) * factor
        return cls(states, controls, changes, ages(log.episodes), shows_dynamics(log)).narrowed()

    def narrowed(self) -> Series:
        """If the states are too wide to look back in, keep the elements that the actions follow."""
        rows = thinned(np.flatnonzero(self.usable & (self.age > 0)))
        if self.depth or self.states.shape[1] <= _TELLING or len(rows) < 2 * _TELLING:
            return self
        basis, kept = _Basis(len(rows)), list[int]()
        basis.add(self.controls[rows - 1])
        now, before = self.states[rows], self.states[rows - 1]
        left, readings = basis.residual(self.controls[rows]), [now, now - before]
        readings = [standardised(basis.residual(each))[0] for each in readings]
        for _ in range(_TELLING):
            overlap = np.sum([np.square(each.T @ left).sum(axis=1) for each in readings], axis=0)
            overlap[kept] = -1
            kept.append(int(overlap.argmax()))
            basis.add(np.column_stack([now[:, kept[-1]], before[:, kept[-1]]]))
            left = basis.residual(left)
        return replace(self, states=self.states[:, kept])

    @cached_property
    def depth(self) -> int:
        """How many steps back can be looked, with most rows kept and enough for each column."""
        count = min(int(self.usable.sum()), _MOST_ROWS)
        room = min(_MOST_COLUMNS, count // _ROWS_PER_COLUMN)
        depth = min(MAX_PAST_ACTIONS, int(np.quantile(self.age, 0.3)))
        n, m = self.states.shape[1], self.controls.shape[1]
        while depth and n * (1 + min(depth, MAX_PAST_STATES)) + m * (1 + depth) > room:
            depth -= 1
        return depth

    @cached_property
    def rows(self) -> Array:
        """The usable steps that have that much of a past."""
        return thinned(np.flatnonzero(self.usable & (self.age >= self.depth)))

    @cached_property
    def size(self) -> Array:
        """The root mean square of each change, [k]."""
        size: Array = np.sqrt(np.square(self.changes[self.usable]).mean(axis=0))
        return size


class Timing(NamedTuple):
    """What the unforeseeable part of the actions shows.

    Attributes:
        variety: That part's share of the actions' deviation, in the direction where it is least.
        delays: After how many steps it first shows in each change, [k]; -1 if it never does.
        evidence: By how many standard errors it shows at the shortest of those delays.
    """

    variety: float
    delays: Array
    evidence: float = 0.0

    @property
    def delay(self) -> int:
        return int(min(self.delays[self.delays >= 0], default=0))


def thinned(rows: Array) -> Array:
    """Return as many of the rows as a regression needs."""
    if len(rows) <= _MOST_ROWS:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))


def find_timing(series: Series) -> Timing:
    rows, depth = series.rows, series.depth
    delays = np.full(series.changes.shape[1], -1)
    if not depth:
        return Timing(1.0, delays)
    basis = _Basis(len(rows))
    for back in range(min(depth, MAX_PAST_STATES) + 1):
        basis.add(series.states[rows - back])
    controls = _whitened(series.controls, rows)
    news = [basis.add(controls[rows - back]) for back in range(depth, -1, -1)][::-1]
    changes = series.changes[rows]
    left = np.square(basis.residual(changes)) + np.square(NEGLIGIBLE * series.size)
    evidence = 0.0
    for back, (directions, deviations) in reversed(list(enumerate(news))):
        overlap, error = np.abs(directions.T @ changes), np.sqrt(np.square(directions).T @ left)
        large = overlap / np.sqrt(len(rows)) > _LEAST_EFFECT * np.outer(deviations, series.size)
        if (shown := large & (overlap > _EVIDENCE * error)).any():
            delays[shown.any(axis=0)] = back
            evidence = float((overlap[shown] / error[shown]).max())
    deviations = news[0][1]
    variety = deviations.min(initial=1.0) * (len(deviations) == controls.shape[1])
    return Timing(variety, delays, evidence)


def history_needed(series: Series, explained: Array, delay: int) -> int:
    """Return how many earlier steps tell more about the changes than `explained` [N, c] does."""
    rows, basis = series.rows, _Basis(len(series.rows))
    if series.depth <= delay:
        return 0
    basis.add(np.hstack([explained[rows], series.states[rows], series.controls[rows - delay]]))
    floor, errors = np.square(10 * NEGLIGIBLE * series.size) + 1e-300, []
    for back in range(series.depth - delay + 1):
        if back:
            basis.add(series.controls[rows - delay - back])
        if 0 < back <= MAX_PAST_STATES:
            basis.add(series.states[rows - back])
        left = np.square(basis.residual(series.changes[rows])).sum(axis=0)
        errors.append(left / max(1, len(rows) - basis.rank) + floor)
    gains = (1 - errors[-1] / errors[0])[errors[0] > 2 * floor]
    if not len(gains) or (gains.mean() < _USUAL_GAIN and gains.max() < _SINGLE_GAIN):
        return 0
    return next(back for back, each in enumerate(errors) if (each <= _NEARLY**2 * errors[-1]).all())


def late_effects(series: Series) -> tuple[Array, Array]:
    """Return the share of the actions' effect on each change that comes late, and until when.

    It compares what only the earlier actions explain with what only the latest one does. Those
    also tell how far off a noisy sensor is now, which is no lag. So they must explain as much
    beside the reading that the past foretells, which is free of that noise.
    """
    rows, depth, count = series.rows, series.depth, series.changes.shape[1]
    if not depth:
        return np.zeros(count), np.zeros(count, int)
    controls, changes = _whitened(series.controls, rows), series.changes[rows]

    def explained(states: Array, order: range) -> Array:
        """Return the sum of squares that each lag explains after those before, if beyond chance."""
        basis = _Basis(len(rows))
        basis.add(states)
        news = [basis.add(controls[rows - back])[0] for back in order]
        noise = np.square(basis.residual(changes)).mean(axis=0) + np.square(
            NEGLIGIBLE * series.size
        )
        squares = np.array([np.square(new.T @ changes).sum(axis=0) for new in news])
        real: Array = np.where(squares > (_EVIDENCE**2 + controls.shape[1]) * noise, squares, 0.0)
        return real

    read, past = series.states[rows], _Basis(len(rows))
    for back in range(1, depth + 1):
        past.add(controls[rows - back])
        if back <= MAX_PAST_STATES:
            past.add(series.states[rows - back])
    now = np.sqrt(explained(read, range(depth, -1, -1))[-1])
    sums, filtered = (
        explained(states, range(depth + 1))[1:].cumsum(axis=0)
        for states in (read, read - past.residual(read))
    )
    sums = np.where(filtered[-1] < sums[-1], filtered, sums)
    late = np.sqrt(sums[-1])
    return late / (now + late + 1e-300), 1 + (sums < 0.99 * sums[-1]).sum(axis=0)


def _whitened(controls: Array, rows: Array) -> Array:
    """Return independent directions of unit deviation. One-hot features have one too many."""
    centred = controls - controls[rows].mean(axis=0)
    _, sizes, directions = np.linalg.svd(centred[rows] / np.sqrt(len(rows)), full_matrices=False)
    whitened: Array = centred @ directions[sizes > _REPEATED].T / sizes[sizes > _REPEATED]
    return whitened


class _Basis:
    """Orthonormal columns that span a constant and the regressors that have been added."""

    def __init__(self, size: int) -> None:
        self._blocks = [np.full((size, 1), size**-0.5)]
        self.rank = 1

    def residual(self, columns: Array) -> Array:
        for block in self._blocks:
            columns = columns - block @ (block.T @ columns)
        return columns

    def add(self, columns: Array) -> tuple[Array, Array]:
        """Return what is new in the columns: unit directions [N, d], and their deviations."""
        directions, sizes, _ = np.linalg.svd(self.residual(columns), full_matrices=False)
        deviations = sizes / np.sqrt(len(columns))
        new = deviations > _REPEATED
        self._blocks.append(directions[:, new])
        self.rank += int(new.sum())
        return directions[:, new], deviations[new]
